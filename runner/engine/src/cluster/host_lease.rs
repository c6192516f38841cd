//! Whether this host may act for its kept sandboxes, at this instant.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::sync::Notify;

use crate::error::{Code, Error, Result};

/// Milliseconds on a clock that is never set, and that runs on while the machine sleeps.
pub fn uptime() -> u64 {
    let now = clock_gettime(ClockId::Boottime);
    now.tv_sec.unsigned_abs() * 1000 + now.tv_nsec.unsigned_abs() / 1_000_000
}

/// It is judged by the clock at each use, and not by a timer, so it is right even after the process was stopped.
pub struct HostLease {
    until: AtomicU64,
    /// After each, other hosts may have taken sandboxes.
    lapses: AtomicU64,
    /// Those after which that has been checked.
    accounted_for: AtomicU64,
    ended: Notify,
}

impl HostLease {
    /// That of a host alone. A lease shortens it.
    pub fn endless() -> Self {
        Self { until: u64::MAX.into(), lapses: 0.into(), accounted_for: 0.into(), ended: Notify::new() }
    }

    pub fn holds(&self) -> bool {
        // In this order, as `extend` counts a lapse before it moves the end.
        uptime() < self.until.load(SeqCst) && self.lapses.load(SeqCst) == self.accounted_for.load(SeqCst)
    }

    pub fn check(&self) -> Result<()> {
        if self.holds() { Ok(()) } else { Err(Self::refusal()) }
    }

    pub fn refusal() -> Error {
        Code::Unavailable.because("this host has lost its lease, as it cannot reach the database; try again")
    }

    /// Returns whether it had lapsed.
    pub(super) fn extend(&self, until: u64) -> bool {
        let has_lapsed = uptime() >= self.until.load(SeqCst);
        self.lapses.fetch_add(has_lapsed.into(), SeqCst);
        self.until.store(until, SeqCst);
        has_lapsed
    }

    pub(super) fn left(&self) -> Duration {
        Duration::from_millis(self.until.load(SeqCst).saturating_sub(uptime()))
    }

    pub(super) fn overdue(&self) -> Duration {
        Duration::from_millis(uptime().saturating_sub(self.until.load(SeqCst)))
    }

    pub(crate) fn lapses(&self) -> u64 {
        self.lapses.load(SeqCst)
    }

    pub(crate) fn account_for(&self, lapses: u64) {
        self.accounted_for.store(lapses, SeqCst);
    }

    pub(super) fn announce_end(&self) {
        self.ended.notify_waiters();
    }

    /// Returns when it next ends.
    pub async fn end(&self) {
        self.ended.notified().await;
    }
}

#[cfg(test)]
#[test]
fn a_lease_that_is_renewed_late_holds_only_once_the_losses_are_known() {
    let host_lease = HostLease::endless();
    let later = uptime() + 3_600_000;
    assert!(!host_lease.extend(later) && host_lease.holds());
    assert!(!host_lease.extend(uptime()) && !host_lease.holds());
    assert!(host_lease.extend(later) && !host_lease.holds());
    host_lease.account_for(host_lease.lapses());
    assert!(host_lease.holds());
}
