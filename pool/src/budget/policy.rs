//! This module decides who gets the host's memory. Its functions do no I/O, and refer to consumers by index.
//!
//! - A refill takes only memory that is free.
//! - An urgent start may reclaim memory: first inactive sandboxes, from the function that was called longest ago, and
//!   then active ones, from a function that holds more than the requester would.
//! - Consumers of different orgs are compared by what their orgs hold, so more functions do not get an org more memory.
//! - The last tenth of the memory, or one sandbox's worth if that is more, is kept for functions that have no sandbox,
//!   because a function whose sandboxes are full of endless streams can give none back.

use std::collections::HashMap;

use super::usage::{Decision, Urgency, Usage, choose_reclaim};

/// One part in this many of the limit is kept for functions that have no sandbox.
const HEADROOM_DIVISOR: u64 = 10;

/// Returns the memory that will still be in use once all exiting sandboxes are gone.
pub(super) fn bytes_after_exits(usages: &[Usage]) -> u64 {
    usages.iter().map(|usage| usage.used_bytes.saturating_sub(usage.bytes_per_sandbox * usage.exiting as u64)).sum()
}

/// Decides whether the consumer at the index `requester` may start a sandbox. `orgs` has the org of each consumer.
pub(super) fn decide_start(
    limit: u64,
    usages: &[Usage],
    orgs: &[&str],
    requester: usize,
    urgency: Urgency,
) -> Decision {
    let needed_bytes = usages[requester].bytes_per_sandbox;
    let is_urgent = urgency == Urgency::Urgent;
    let may_use_headroom = is_urgent && usages[requester].used_bytes == 0;
    let holdings = Holdings::new(usages, orgs);

    // A waiting request goes before any refill, and before a further sandbox for a consumer that holds more.
    let has_priority = |other: usize| {
        let (ours, theirs) = holdings.compare(requester, other);
        usages[other].is_waiting_for_memory && (!is_urgent || (!may_use_headroom && theirs < ours))
    };
    if (0..usages.len()).any(has_priority) {
        return Decision::Wait;
    }

    let headroom = if may_use_headroom { 0 } else { needed_bytes.max(limit / HEADROOM_DIVISOR) };
    let ceiling = limit.saturating_sub(headroom);
    // A function must be able to run on an empty host, whatever its estimate.
    let fits_beside = |used_bytes: u64| used_bytes + needed_bytes <= ceiling || (used_bytes == 0 && is_urgent);
    if fits_beside(usages.iter().map(|usage| usage.used_bytes).sum()) {
        return Decision::Admit;
    }
    if !is_urgent || fits_beside(bytes_after_exits(usages)) {
        return Decision::Wait;
    }

    // The other consumer must not end up with less than the requester, or the two would trade a sandbox for ever.
    let can_spare_one = |other: usize| {
        let (ours, theirs) = holdings.compare(requester, other);
        ours == 0 || theirs >= ours + needed_bytes + usages[other].bytes_per_sandbox
    };
    choose_reclaim(usages, |other| other != requester && can_spare_one(other)).unwrap_or(Decision::Wait)
}

/// Decides what to reclaim after running sandboxes have grown. Returns `Wait` if the host is still within its limit, or
/// if no consumer can give a sandbox up.
pub(super) fn decide_after_growth(limit: u64, usages: &[Usage]) -> Decision {
    if bytes_after_exits(usages) <= limit {
        return Decision::Wait;
    }
    // Draining a function's only sandbox would not help, as its next request would start another.
    let holds_two_sandboxes = |index: usize| usages[index].used_bytes >= 2 * usages[index].bytes_per_sandbox;
    choose_reclaim(usages, holds_two_sandboxes).unwrap_or(Decision::Wait)
}

/// The memory that each consumer and each org holds.
struct Holdings<'a> {
    usages: &'a [Usage],
    orgs: &'a [&'a str],
    bytes_by_org: HashMap<&'a str, u64>,
}

impl<'a> Holdings<'a> {
    fn new(usages: &'a [Usage], orgs: &'a [&'a str]) -> Self {
        let mut bytes_by_org = HashMap::new();
        for (usage, &org) in usages.iter().zip(orgs) {
            *bytes_by_org.entry(org).or_default() += usage.used_bytes;
        }
        Self { usages, orgs, bytes_by_org }
    }

    /// Returns the bytes that each of two consumers holds. If their orgs differ, each counts with its org's total.
    fn compare(&self, first: usize, second: usize) -> (u64, u64) {
        if self.orgs[first] == self.orgs[second] {
            (self.usages[first].used_bytes, self.usages[second].used_bytes)
        } else {
            (self.bytes_by_org[self.orgs[first]], self.bytes_by_org[self.orgs[second]])
        }
    }
}
