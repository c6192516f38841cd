//! This module limits each org's share of the host's disk, for the files of its live sandboxes.
//!
//! The `disk` setting limits one sandbox, and an org may set it far above what the host has. So the files are measured,
//! and an org's sandboxes together may not take more of the disk than remains free.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The least time between two measurements of a sandbox. Its limits may be checked after each request, which would be
/// too often to measure its files.
const MEASURE_INTERVAL: Duration = Duration::from_millis(200);

/// A function that returns the bytes that are free on the disk, or `None` for an org whose share has no limit.
type FreeBytes = Box<dyn Fn(&str) -> Option<u64> + Send + Sync>;

/// The disk usage of all orgs on the host.
#[derive(Default)]
pub(crate) struct DiskShares {
    pub free_bytes: OnceLock<FreeBytes>,
    usage_by_org: Mutex<HashMap<String, DiskUsage>>,
}

/// What one org's live sandboxes take together.
#[derive(Default)]
struct DiskUsage {
    bytes: u64,
    sandboxes: u64,
}

/// One sandbox's part of its org's disk usage. The part counts until the meter is dropped.
pub(crate) struct DiskMeter {
    shares: Arc<DiskShares>,
    org: String,
    /// The size of the sandbox's files when they were last measured, or 0 before that.
    bytes: u64,
    next_measurement_at: Instant,
}

impl DiskMeter {
    pub fn new(shares: Arc<DiskShares>, org: &str) -> Self {
        shares.usage_by_org.lock().entry(org.into()).or_default().sandboxes += 1;
        Self { shares, org: org.into(), bytes: 0, next_measurement_at: Instant::now() }
    }

    /// Returns whether the sandbox must be ended. That is so if its org is over its share, and this sandbox has just
    /// grown and is at least as large as the org's average. `measure` returns the size of the sandbox's files. It is
    /// called at most once in `MEASURE_INTERVAL`, and the answer is false in between.
    pub fn has_outgrown_share(&mut self, measure: impl FnOnce() -> u64) -> bool {
        if Instant::now() < self.next_measurement_at {
            return false;
        }
        self.next_measurement_at = Instant::now() + MEASURE_INTERVAL;
        let Some(free_bytes_for) = self.shares.free_bytes.get() else { return false };
        let Some(free_bytes) = free_bytes_for(&self.org) else { return false };

        let previous_bytes = self.bytes;
        self.bytes = measure();
        let mut usage_by_org = self.shares.usage_by_org.lock();
        let Some(org_usage) = usage_by_org.get_mut(&self.org) else { return false };
        org_usage.bytes = org_usage.bytes - previous_bytes + self.bytes;

        let has_grown = self.bytes > previous_bytes;
        let average_bytes = org_usage.bytes / org_usage.sandboxes;
        has_grown && org_usage.bytes > free_bytes && self.bytes >= average_bytes
    }
}

impl Drop for DiskMeter {
    fn drop(&mut self) {
        let mut usage_by_org = self.shares.usage_by_org.lock();
        let Some(org_usage) = usage_by_org.get_mut(&self.org) else { return };
        org_usage.bytes -= self.bytes;
        org_usage.sandboxes -= 1;
        if org_usage.sandboxes == 0 {
            usage_by_org.remove(&self.org);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns shares with 100 bytes free for each org but `operator`, which has no limit.
    fn shares() -> Arc<DiskShares> {
        let shares = DiskShares::default();
        shares.free_bytes.get_or_init(|| Box::new(|org| (org != "operator").then_some(100)));
        Arc::new(shares)
    }

    /// Measures the sandbox at `bytes`, and returns whether it must be ended.
    fn must_end_at(meter: &mut DiskMeter, bytes: u64) -> bool {
        meter.next_measurement_at = Instant::now();
        meter.has_outgrown_share(|| bytes)
    }

    /// Returns the meter of a sandbox whose files take `bytes`, even if that is over the share.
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
