//! Each org's share of the host's disk, for the files of its live sandboxes.
//!
//! `disk` bounds one sandbox, and an org may set it far above what the host has. So the files are measured, and an org
//! may not come to hold more of the disk than it leaves free.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A sandbox is examined after each request, which would be too often for this.
const MEASURE_EVERY: Duration = Duration::from_millis(200);

/// Gives the bytes that are free on the disk, or `None` for an org whose share has no bound.
type FreeBytes = Box<dyn Fn(&str) -> Option<u64> + Send + Sync>;

#[derive(Default)]
pub(crate) struct DiskShares {
    pub free_bytes: OnceLock<FreeBytes>,
    held: Mutex<HashMap<String, Held>>,
}

/// What one org's live sandboxes hold together.
#[derive(Default)]
struct Held {
    bytes: u64,
    sandboxes: u64,
}

/// One sandbox's part of its org's share. It counts until it is dropped.
pub(crate) struct DiskMeter {
    shares: Arc<DiskShares>,
    org: String,
    bytes: u64,
    measure_from: Instant,
}

impl DiskMeter {
    pub fn new(shares: Arc<DiskShares>, org: &str) -> Self {
        shares.held.lock().entry(org.into()).or_default().sandboxes += 1;
        Self { shares, org: org.into(), bytes: 0, measure_from: Instant::now() }
    }

    /// Whether the sandbox must end. Only one that has just grown does, and only if it is among its org's larger ones.
    pub fn has_outgrown_share(&mut self, measure: impl FnOnce() -> u64) -> bool {
        if Instant::now() < self.measure_from {
            return false;
        }
        self.measure_from = Instant::now() + MEASURE_EVERY;
        let Some(free) = self.shares.free_bytes.get().and_then(|free_bytes| free_bytes(&self.org)) else {
            return false;
        };
        let before = std::mem::replace(&mut self.bytes, measure());
        let mut all = self.shares.held.lock();
        let Some(held) = all.get_mut(&self.org) else { return false };
        held.bytes = held.bytes - before + self.bytes;
        self.bytes > before && held.bytes > free && self.bytes >= held.bytes / held.sandboxes
    }
}

impl Drop for DiskMeter {
    fn drop(&mut self) {
        let mut all = self.shares.held.lock();
        let Some(held) = all.get_mut(&self.org) else { return };
        held.bytes -= self.bytes;
        held.sandboxes -= 1;
        if held.sandboxes == 0 {
            all.remove(&self.org);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// 100 bytes are free for each org but `operator`, which has no bound.
    fn shares() -> Arc<DiskShares> {
        let shares = DiskShares::default();
        shares.free_bytes.get_or_init(|| Box::new(|org| (org != "operator").then_some(100)));
        Arc::new(shares)
    }

    fn must_end_at(meter: &mut DiskMeter, bytes: u64) -> bool {
        meter.measure_from = Instant::now();
        meter.has_outgrown_share(|| bytes)
    }

    /// A sandbox that holds this much, whether or not it may.
    fn holding(shares: &Arc<DiskShares>, org: &str, bytes: u64) -> DiskMeter {
        let mut meter = DiskMeter::new(shares.clone(), org);
        must_end_at(&mut meter, bytes);
        meter
    }

    #[test]
    fn an_orgs_sandboxes_count_together() {
        let shares = shares();
        let _other = holding(&shares, "acme", 40);
        let mut growing = holding(&shares, "acme", 0);
        assert!(!must_end_at(&mut growing, 60));
        assert!(must_end_at(&mut growing, 61));
    }

    #[test]
    fn another_orgs_sandboxes_do_not_count() {
        let shares = shares();
        let _other = holding(&shares, "initech", 90);
        assert!(!must_end_at(&mut holding(&shares, "acme", 0), 95));
    }

    #[test]
    fn a_sandbox_that_has_not_grown_goes_on() {
        assert!(!must_end_at(&mut holding(&shares(), "acme", 500), 500));
    }

    #[test]
    fn a_small_sandbox_does_not_end_for_a_large_one() {
        let shares = shares();
        let _large = holding(&shares, "acme", 99);
        assert!(!must_end_at(&mut holding(&shares, "acme", 0), 5));
    }

    #[test]
    fn a_sandbox_that_has_ended_no_longer_counts() {
        let shares = shares();
        let mut growing = holding(&shares, "acme", 0);
        drop(holding(&shares, "acme", 90));
        assert!(!must_end_at(&mut growing, 100));
    }

    #[test]
    fn an_org_with_no_bound_may_take_all() {
        assert!(!must_end_at(&mut holding(&shares(), "operator", 0), 500));
    }
}
