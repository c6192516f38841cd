//! This module tracks how much of the host's memory one pool uses, and what the budget has lately told that pool.

use std::collections::HashMap;
use std::time::Duration;

use tokio::time::Instant;

use super::state::Slot;
use crate::budget::{ADMISSION_RETRY_INTERVAL, Denial};

/// The memory that a sandbox is assumed to take until one of the pool's has been measured.
const FIRST_ESTIMATE_BYTES: u64 = 32 << 20;
/// The least time between two drains of active sandboxes, as each needs a moment to finish its requests.
const DRAIN_INTERVAL: Duration = Duration::from_millis(500);
/// How long a denial counts. A start that is still waiting is denied again well within this time.
const DENIAL_LIFETIME: Duration = ADMISSION_RETRY_INTERVAL.saturating_mul(5);

/// A pool's part of the host's memory.
#[derive(Default)]
pub(super) struct Footprint {
    /// The memory of each admitted slot: an estimate while its sandbox starts, and then the measured figure.
    pub bytes_by_slot: HashMap<Slot, u64>,
    /// The memory of the newest sandbox when it became ready, or 0 if that is not known.
    pub newest_sandbox_bytes: u64,
    last_denial: Option<(Instant, Denial)>,
    last_drain: Option<Instant>,
}

impl Footprint {
    /// Estimates the memory that one more sandbox would take.
    pub fn bytes_per_sandbox(&self) -> u64 {
        if self.newest_sandbox_bytes > 0 { self.newest_sandbox_bytes } else { FIRST_ESTIMATE_BYTES }
    }

    /// Counts an estimate for a slot that is about to start its sandbox.
    pub fn reserve(&mut self, slot: Slot) {
        self.bytes_by_slot.insert(slot, self.bytes_per_sandbox());
    }

    pub fn record_denial(&mut self, denial: Denial) {
        self.last_denial = Some((Instant::now(), denial));
    }

    /// Returns why an urgent start is waiting for the budget, if one is.
    pub fn current_denial(&self) -> Option<Denial> {
        let (denied_at, denial) = self.last_denial?;
        if denied_at.elapsed() < DENIAL_LIFETIME { Some(denial) } else { None }
    }

    pub fn is_waiting_for_memory(&self) -> bool {
        self.current_denial() == Some(Denial::NoMemory)
    }

    pub fn record_drain(&mut self) {
        self.last_drain = Some(Instant::now());
    }

    pub fn has_just_drained(&self) -> bool {
        self.last_drain.is_some_and(|drained_at| drained_at.elapsed() < DRAIN_INTERVAL)
    }
}
