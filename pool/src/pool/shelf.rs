//! A pool's unused sandboxes.

use std::collections::VecDeque;
use std::time::Duration;

use deadpool::unmanaged;
use tokio::time::Instant;

use super::ledger::Slot;

/// A new copy runs for this long before it is frozen. Its overdue timers fire, such as V8's for collecting garbage, and
/// gVisor calibrates its clock, until when each reading is a system call. Otherwise the first request would pay.
pub(super) const SETTLE_FOR: Duration = Duration::from_millis(1200);

pub(super) struct Unused<S> {
    pub slot: Slot,
    pub sandbox: S,
    pub is_frozen: bool,
}

pub(super) struct Shelf<S> {
    frozen: unmanaged::Pool<(Slot, S)>,
    /// Oldest first, each with when it is to be frozen.
    settling: VecDeque<(Slot, S, Instant)>,
}

impl<S: Clone> Shelf<S> {
    /// The ledger puts no more than `max` on it.
    pub fn new(max: usize) -> Self {
        Self { frozen: unmanaged::Pool::new(max), settling: VecDeque::new() }
    }

    pub fn len(&self) -> usize {
        self.frozen.status().size + self.settling.len()
    }

    pub fn put(&mut self, slot: Slot, sandbox: S, now: Instant) {
        self.settling.push_back((slot, sandbox, now + SETTLE_FOR));
    }

    /// One that has settled, or else the nearest to that.
    pub fn take(&mut self) -> Option<Unused<S>> {
        match self.frozen.try_remove() {
            Ok((slot, sandbox)) => Some(Unused { slot, sandbox, is_frozen: true }),
            Err(_) => self.settling.pop_front().map(|(slot, sandbox, _)| Unused { slot, sandbox, is_frozen: false }),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.settling.front().map(|(.., at)| *at)
    }

    /// The next that is to be frozen now.
    pub fn next_settled(&mut self, now: Instant) -> Option<S> {
        let (slot, sandbox, _) = self.settling.pop_front_if(|(.., at)| *at <= now)?;
        self.frozen.try_add((slot, sandbox.clone())).ok().map(|()| sandbox)
    }

    /// Returns whether it was here.
    pub fn remove(&mut self, slot: Slot) -> bool {
        let before = self.len();
        self.settling.retain(|(other, ..)| *other != slot);
        // deadpool has no removal by key.
        let frozen: Vec<_> = std::iter::from_fn(|| self.frozen.try_remove().ok()).collect();
        for entry in frozen.into_iter().rev().filter(|(other, _)| *other != slot) {
            let _ = self.frozen.try_add(entry);
        }
        self.len() < before
    }
}
