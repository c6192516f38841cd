//! Says whether this host may serve its kept sandboxes at this instant.
//!
//! # Why no two hosts serve the same sandbox
//!
//! A sandbox's record names one host as its owner. Each host has one lease in the database, which covers all the
//! sandboxes that it owns.
//!
//! 1. A sandbox changes owner in only two ways. Its owner suspends it and hands it over, or another host takes it over
//!    after the owner's lease has expired by the database's clock. A takeover locks the owner's row, so it cannot race
//!    with a late renewal.
//! 2. The owner stops serving before that expiry. It counts the lease from just before it asked for the renewal, which
//!    is earlier than the database starts counting. It also uses only two thirds of the lease, in case the two clocks
//!    run at different rates. No wall clocks are compared.
//! 3. The owner reads its clock at every use: each request, each piece of a response and each outgoing connection. It
//!    relies on no timer, so the check is right even just after the process was stopped or the machine slept.
//! 4. A renewal that comes after a lapse does not restore service, because other hosts may have taken sandboxes
//!    meanwhile. The host first reconciles: it compares its sandboxes with the database, and drops those that it lost.
//!
//! One case defeats this. If a hypervisor pauses a machine together with its clocks, that host may answer for a sandbox
//! that it has lost, until it next tries to renew. Even then it cannot overwrite the sandbox's record, because each
//! write is conditional on the owner and the epoch, and a takeover changes both.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use crate::error::{Code, Error, Result};

/// Returns the milliseconds since boot. This clock is never set, and unlike `Instant` it runs while the machine sleeps.
pub(super) fn uptime_millis() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec.unsigned_abs() * 1000 + now.tv_nsec.unsigned_abs() / 1_000_000
}

/// This host's own view of its lease, which ends earlier than the lease in the database.
pub struct HostLease {
    /// When the lease ends, by [`uptime_millis`].
    expires_at: AtomicU64,
    /// How many times the lease was renewed only after it had ended.
    lapses: AtomicU64,
    /// How many lapses this host has reconciled with the database. It serves no sandbox until this equals `lapses`.
    reconciled_lapses: AtomicU64,
    on_lapse: Notify,
}

impl HostLease {
    /// Returns a lease that never ends, which is right for a host that runs alone. Joining a cluster gives it an end.
    pub(crate) fn endless() -> Self {
        Self { expires_at: u64::MAX.into(), lapses: 0.into(), reconciled_lapses: 0.into(), on_lapse: Notify::new() }
    }

    /// Returns whether this host may serve its kept sandboxes now.
    pub fn is_held(&self) -> bool {
        // `extend_to` counts a lapse before it moves the expiry. Reading in the opposite order ensures that a new
        // expiry is never seen without the lapse that came before it.
        uptime_millis() < self.expires_at.load(SeqCst)
            && self.lapses.load(SeqCst) == self.reconciled_lapses.load(SeqCst)
    }

    /// Fails unless the lease is held.
    pub fn check(&self) -> Result<()> {
        if self.is_held() { Ok(()) } else { Err(Self::lost_error()) }
    }

    /// Returns the error for a request that is refused because the lease is not held.
    pub fn lost_error() -> Error {
        Code::Unavailable.because("this host has lost its lease, as it cannot reach the database; try again")
    }

    /// Records a renewal. Returns whether the lease had lapsed before it.
    pub(super) fn extend_to(&self, expires_at: u64) -> bool {
        let had_lapsed = uptime_millis() >= self.expires_at.load(SeqCst);
        if had_lapsed {
            self.lapses.fetch_add(1, SeqCst);
        }
        self.expires_at.store(expires_at, SeqCst);
        had_lapsed
    }

    /// Returns the time until the lease ends, or zero if it has ended.
    pub(super) fn remaining(&self) -> Duration {
        Duration::from_millis(self.expires_at.load(SeqCst).saturating_sub(uptime_millis()))
    }

    /// Returns the time since the lease ended, or zero if it has not ended.
    pub(super) fn expired_for(&self) -> Duration {
        Duration::from_millis(uptime_millis().saturating_sub(self.expires_at.load(SeqCst)))
    }

    pub(crate) fn lapses(&self) -> u64 {
        self.lapses.load(SeqCst)
    }

    /// Records that this host has reconciled its sandboxes. Pass the value that [`Self::lapses`] returned before the
    /// reconciliation began, so that a lapse in the middle of it still counts.
    pub(crate) fn mark_reconciled(&self, lapses: u64) {
        self.reconciled_lapses.store(lapses, SeqCst);
    }

    /// Wakes the tasks that are waiting in [`Self::next_lapse`].
    pub(super) fn announce_lapse(&self) {
        self.on_lapse.notify_waiters();
    }

    /// Waits until the lease next runs out. This only cuts waits short; safety rests on [`Self::is_held`].
    pub async fn next_lapse(&self) {
        self.on_lapse.notified().await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PAST: u64 = 0;
    const FAR_FUTURE: u64 = u64::MAX - 1;

    fn expired_lease() -> HostLease {
        let lease = HostLease::endless();
        assert!(!lease.extend_to(PAST));
        lease
    }

    #[test]
    fn a_lease_that_is_renewed_in_time_stays_held() {
        let lease = HostLease::endless();
        assert!(!lease.extend_to(FAR_FUTURE));
        assert!(lease.is_held());
    }

    #[test]
    fn an_expired_lease_is_not_held() {
        assert!(!expired_lease().is_held());
    }

    #[test]
    fn a_lease_that_is_renewed_late_is_held_only_after_reconciling() {
        let lease = expired_lease();
        assert!(lease.extend_to(FAR_FUTURE));
        assert!(!lease.is_held());

        lease.mark_reconciled(lease.lapses());
        assert!(lease.is_held());
    }

    #[test]
    fn a_lapse_during_reconciling_needs_reconciling_again() {
        let lease = expired_lease();
        lease.extend_to(FAR_FUTURE);
        let lapses_before = lease.lapses();

        lease.extend_to(PAST);
        lease.extend_to(FAR_FUTURE);
        lease.mark_reconciled(lapses_before);
        assert!(!lease.is_held());
    }
}
