//! This module limits an org's share of the host.
//!
//! A sandbox counts with its `memory` setting, which it cannot exceed, so a quota is a hard limit. An org that is at
//! its quota can start a sandbox only by giving up another of its own, and never takes one from a different org.

use std::sync::Arc;

use super::usage::{Decision, Urgency, Usage, choose_reclaim};

/// The limits on one org's sandboxes. A field that is `None` sets no limit.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Quota {
    /// The most sandboxes that the org may have at once.
    pub sandboxes: Option<u64>,
    /// The most bytes that the `memory` settings of those sandboxes may add up to.
    pub memory: Option<u64>,
}

/// What one sandbox counts against a quota.
#[derive(Debug, Clone)]
pub struct QuotaCharge {
    /// The org whose quota is charged.
    pub org: Arc<str>,
    /// The sandbox's memory limit, in bytes.
    pub memory: u64,
}

/// What one org's sandboxes take of the host.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct QuotaUsage {
    pub sandboxes: u64,
    /// The sum of the sandboxes' memory limits, in bytes. The quota applies to this figure.
    pub reserved: u64,
    /// The bytes of memory that the sandboxes really use.
    pub used: u64,
}

impl Quota {
    fn allows(self, sandboxes: u64, memory: u64) -> bool {
        self.sandboxes.is_none_or(|limit| sandboxes <= limit) && self.memory.is_none_or(|limit| memory <= limit)
    }

    /// Decides whether this quota of `org` lets the consumer at the index `requester` start a sandbox. `usages` and
    /// `charges` have one entry for each consumer on the host, whatever its org.
    pub(super) fn decide_start(
        self,
        org: &str,
        usages: &[Usage],
        charges: &[QuotaCharge],
        requester: usize,
        urgency: Urgency,
    ) -> Decision {
        let is_in_org = |index: usize| *charges[index].org == *org;
        // This tells whether the new sandbox fits if each of the org's consumers has as many others as `count` says.
        let fits_beside = |count: fn(&Usage) -> u64| {
            let mut sandboxes = 1;
            let mut memory = charges[requester].memory;
            for index in (0..usages.len()).filter(|&index| is_in_org(index)) {
                sandboxes += count(&usages[index]);
                memory += count(&usages[index]) * charges[index].memory;
            }
            self.allows(sandboxes, memory)
        };

        if fits_beside(|usage| usage.sandboxes) {
            return Decision::Admit;
        }
        let fits_alone = self.allows(1, charges[requester].memory);
        if urgency == Urgency::Refill || !fits_alone {
            return Decision::OverQuota;
        }
        if fits_beside(|usage| usage.sandboxes.saturating_sub(usage.exiting as u64)) {
            return Decision::Wait;
        }

        // Nothing may be reclaimed from other orgs.
        let mut candidates = usages.to_vec();
        for (index, candidate) in candidates.iter_mut().enumerate() {
            if !is_in_org(index) {
                candidate.has_inactive = false;
                candidate.can_drain = false;
            }
        }
        // The other consumer must not end up with fewer than the requester, or the two would trade a sandbox for ever.
        let own_sandboxes = usages[requester].sandboxes;
        let can_spare_one = |other: usize| own_sandboxes == 0 || usages[other].sandboxes > own_sandboxes + 1;
        choose_reclaim(&candidates, |other| other != requester && can_spare_one(other)).unwrap_or(Decision::OverQuota)
    }
}
