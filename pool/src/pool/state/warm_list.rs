//! This module stores a pool's warm sandboxes, which are ready and have served no request.
//!
//! It is the only module that uses deadpool. A deadpool `unmanaged::Pool` owns the frozen warm sandboxes, bounds their
//! number, and hands one out when a request needs it. deadpool cannot safely do more of a pool's work:
//!
//! - **Starting.** Its managed pool creates an object inside the caller's `get`, and abandons the work if that caller
//!   leaves. It never creates one ahead of demand, so it cannot keep sandboxes warm.
//! - **Lending.** It lends an object to one holder, and takes the object back on drop, whatever its state. A sandbox
//!   serves several requests at once, and must not be reused after a request that may still be running.
//! - **Limiting.** It frees an object's place as soon as the object is removed, and cannot wait for its destruction. A
//!   sandbox must count against `max` until it is gone, also across a deploy that changes `max`.
//! - **Queueing.** Its waiters have no bound, and a retried request cannot be put first.
//! - **Settling.** Its unmanaged pool is a stack with no timers, while new sandboxes must be frozen oldest first.

use std::collections::VecDeque;
use std::time::Duration;

use deadpool::unmanaged;
use tokio::time::Instant;

use super::event::Slot;

/// How long a new sandbox runs before it is frozen. In that time its overdue timers fire, such as V8's for garbage
/// collection, and gVisor calibrates its clock, without which each reading of the time is a system call. Otherwise the
/// first request would pay for both.
pub(super) const SETTLE_TIME: Duration = Duration::from_millis(1200);

pub(super) struct WarmSandbox<S> {
    pub slot: Slot,
    pub sandbox: S,
    pub is_frozen: bool,
}

/// A warm sandbox that is still running.
struct Settling<S> {
    warm: WarmSandbox<S>,
    freeze_at: Instant,
}

/// The warm sandboxes of one version.
pub(super) struct WarmList<S> {
    frozen: unmanaged::Pool<WarmSandbox<S>>,
    /// The sandboxes that are not frozen yet, oldest first.
    settling: VecDeque<Settling<S>>,
}

impl<S: Clone> WarmList<S> {
    /// Creates an empty list. The caller must never put more than `max` sandboxes in it, so `try_add` cannot fail.
    pub fn new(max: usize) -> Self {
        Self { frozen: unmanaged::Pool::new(max), settling: VecDeque::new() }
    }

    pub fn len(&self) -> usize {
        self.frozen.status().size + self.settling.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Adds a sandbox that has just started.
    pub fn push(&mut self, slot: Slot, sandbox: S, now: Instant) {
        let warm = WarmSandbox { slot, sandbox, is_frozen: false };
        self.settling.push_back(Settling { warm, freeze_at: now + SETTLE_TIME });
    }

    /// Takes out a sandbox that has settled, or else the one that has been settling for longest.
    pub fn take(&mut self) -> Option<WarmSandbox<S>> {
        match self.frozen.try_remove() {
            Ok(warm) => Some(warm),
            Err(_) => self.settling.pop_front().map(|settling| settling.warm),
        }
    }

    /// Returns when the next sandbox is due to be frozen.
    pub fn next_freeze_at(&self) -> Option<Instant> {
        self.settling.front().map(|settling| settling.freeze_at)
    }

    /// Returns a sandbox that is due to be frozen, and lists it as frozen from now on. The caller must freeze it.
    pub fn next_to_freeze(&mut self, now: Instant) -> Option<S> {
        let mut warm = self.settling.pop_front_if(|settling| settling.freeze_at <= now)?.warm;
        warm.is_frozen = true;
        let sandbox = warm.sandbox.clone();
        self.frozen.try_add(warm).ok()?;
        Some(sandbox)
    }

    /// Removes the sandbox of `slot`, and returns whether it was in the list.
    pub fn remove(&mut self, slot: Slot) -> bool {
        let len_before = self.len();
        self.settling.retain(|settling| settling.warm.slot != slot);

        // deadpool cannot remove a chosen object, so all are taken out, and the others are put back in their order.
        let mut others = Vec::new();
        while let Ok(warm) = self.frozen.try_remove() {
            if warm.slot != slot {
                others.push(warm);
            }
        }
        for warm in others.into_iter().rev() {
            let _ = self.frozen.try_add(warm);
        }
        self.len() < len_before
    }
}
