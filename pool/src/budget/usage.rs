//! This module has the inputs and outputs of the budget's decisions, and the rule that picks which consumer must give
//! up a sandbox. The host's policy and the orgs' quotas both use that rule.
//!
//! A sandbox is *inactive* if it is unused, or has no request and is known to do no work of its own. Any other of a
//! pool's sandboxes is *active* if it takes requests or lingers.

use tokio::time::Instant;

/// What one consumer uses at one moment, and what it could give up.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Usage {
    /// The number of sandboxes, including those that are starting or exiting.
    pub sandboxes: u64,
    /// The memory of those sandboxes, with an estimate for each that is starting.
    pub used_bytes: u64,
    /// The memory that one more sandbox would take.
    pub bytes_per_sandbox: u64,
    /// The number of sandboxes that are being destroyed.
    pub exiting: usize,
    /// Whether the consumer has an inactive sandbox to give up.
    pub has_inactive: bool,
    /// Whether the consumer has an active sandbox, and has not just been asked to give one up.
    pub can_drain: bool,
    /// Whether one of the consumer's requests is waiting for the host's memory.
    pub is_waiting_for_memory: bool,
    /// When a pool last got a request, or when a kept sandbox became idle. A busy kept sandbox gives the present time.
    pub last_request: Instant,
}

/// Whether anyone is waiting for a start.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// A request is waiting for the sandbox.
    Urgent,
    /// The sandbox is only to refill a warm pool.
    Refill,
}

/// Which sandboxes a consumer must be willing to give up.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ReclaimScope {
    /// Only an inactive sandbox is given up.
    Inactive,
    /// If there is no inactive sandbox, an active one is drained: it finishes its requests, and is then destroyed.
    Any,
}

/// What the budget must do about a start, or about a host that is over its limit.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Decision {
    /// The sandbox may start.
    Admit,
    /// Nothing starts now, and nothing is reclaimed.
    Wait,
    /// The org is at its quota, and none of its sandboxes can be given up.
    OverQuota,
    /// The consumer at this index must give up a sandbox.
    Reclaim { consumer: usize, scope: ReclaimScope },
}

/// Picks the consumer that must give up a sandbox, or returns `None` if none can.
///
/// Inactive sandboxes go first, from the consumer whose last request is the oldest. If there are none, the largest
/// consumer whose index `may_drain` accepts gives up an active sandbox.
pub(super) fn choose_reclaim(usages: &[Usage], may_drain: impl Fn(usize) -> bool) -> Option<Decision> {
    let with_inactive = (0..usages.len()).filter(|&index| usages[index].has_inactive);
    if let Some(consumer) = with_inactive.min_by_key(|&index| usages[index].last_request) {
        return Some(Decision::Reclaim { consumer, scope: ReclaimScope::Inactive });
    }

    let drainable = (0..usages.len()).filter(|&index| usages[index].can_drain && may_drain(index));
    let consumer = drainable.max_by_key(|&index| usages[index].used_bytes)?;
    Some(Decision::Reclaim { consumer, scope: ReclaimScope::Any })
}
