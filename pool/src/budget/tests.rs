//! These tests check the host's policy and the orgs' quotas. In each, the consumer at index 0 asks to start a sandbox.

use std::time::Duration;

use tokio::time::Instant;

use super::policy::{decide_after_growth, decide_start};
use super::quota::{Quota, QuotaCharge};
use super::usage::Urgency::{Refill, Urgent};
use super::usage::{Decision, ReclaimScope, Urgency, Usage};

const LIMIT: u64 = 100;
const SANDBOX_BYTES: u64 = 10;
const QUOTA: Quota = Quota { sandboxes: Some(4), memory: Some(500) };

/// Returns the usage of a pool whose sandboxes are all active.
fn active(sandboxes: u64) -> Usage {
    Usage {
        sandboxes,
        used_bytes: sandboxes * SANDBOX_BYTES,
        bytes_per_sandbox: SANDBOX_BYTES,
        exiting: 0,
        has_inactive: false,
        can_drain: sandboxes > 0,
        is_waiting_for_memory: false,
        last_request: Instant::now(),
    }
}

/// Returns the usage of a pool whose sandboxes are all inactive. A higher `called_at_second` is a more recent call.
fn inactive(sandboxes: u64, called_at_second: u64) -> Usage {
    let last_request = Instant::now() + Duration::from_secs(called_at_second);
    Usage { has_inactive: true, can_drain: false, last_request, ..active(sandboxes) }
}

fn reclaim_inactive(consumer: usize) -> Decision {
    Decision::Reclaim { consumer, scope: ReclaimScope::Inactive }
}

fn drain(consumer: usize) -> Decision {
    Decision::Reclaim { consumer, scope: ReclaimScope::Any }
}

/// Decides an urgent start on a host whose pools all belong to one org.
fn urgent_start(pools: &[Usage]) -> Decision {
    decide_start(LIMIT, pools, &vec!["a"; pools.len()], 0, Urgent)
}

fn charge(org: &str, memory: u64) -> QuotaCharge {
    QuotaCharge { org: org.into(), memory }
}

/// Decides a start under `QUOTA` for an org with two pools, beside another org that has many inactive sandboxes.
fn start_under_quota(requester: Usage, sibling: Usage, urgency: Urgency) -> Decision {
    let charges = [charge("a", 100), charge("a", 100), charge("other", 100)];
    QUOTA.decide_start("a", &[requester, sibling, inactive(9, 0)], &charges, 0, urgency)
}

#[test]
fn a_function_may_grow_up_to_the_last_tenth() {
    assert_eq!(urgent_start(&[active(8)]), Decision::Admit);
    assert_eq!(urgent_start(&[active(9)]), Decision::Wait);
}

#[test]
fn a_functions_first_sandbox_may_take_the_last_tenth() {
    assert_eq!(urgent_start(&[active(0), active(9)]), Decision::Admit);
}

#[test]
fn a_refill_may_not_take_the_last_tenth() {
    assert_eq!(decide_start(LIMIT, &[active(0), inactive(9, 0)], &["a"; 2], 0, Refill), Decision::Wait);
}

#[test]
fn an_empty_host_admits_a_sandbox_whatever_its_estimate() {
    assert_eq!(urgent_start(&[Usage { bytes_per_sandbox: 500, ..active(0) }]), Decision::Admit);
}

#[test]
fn the_function_that_was_called_longest_ago_loses_a_sandbox_first() {
    assert_eq!(urgent_start(&[active(1), active(4), inactive(2, 9), inactive(2, 5)]), reclaim_inactive(3));
}

#[test]
fn nothing_is_reclaimed_while_an_exiting_sandbox_will_free_enough() {
    assert_eq!(urgent_start(&[active(1), Usage { exiting: 1, ..inactive(8, 0) }]), Decision::Wait);
}

#[test]
fn a_busy_function_drains_one_that_holds_much_more() {
    assert_eq!(urgent_start(&[active(2), active(7)]), drain(1));
}

#[test]
fn busy_functions_with_nearly_equal_shares_keep_them() {
    assert_eq!(urgent_start(&[active(4), active(5)]), Decision::Wait);
}

#[test]
fn a_waiting_function_that_holds_less_goes_first() {
    assert_eq!(urgent_start(&[active(6), Usage { is_waiting_for_memory: true, ..active(2) }]), Decision::Wait);
}

#[test]
fn a_function_with_no_sandbox_may_drain_anothers_only_one() {
    let decision = decide_start(20, &[active(0), active(1), active(1)], &["a"; 3], 0, Urgent);
    assert!(matches!(decision, Decision::Reclaim { scope: ReclaimScope::Any, .. }));
}

#[test]
fn an_org_with_many_functions_loses_a_sandbox_to_an_org_with_one() {
    let pools = [active(2), active(2), active(2), active(3)];
    assert_eq!(decide_start(LIMIT, &pools, &["one", "many", "many", "many"], 0, Urgent), drain(3));
}

#[test]
fn a_further_function_takes_nothing_from_an_org_that_holds_less() {
    let pools = [active(0), active(4), active(3), active(3)];
    assert_eq!(decide_start(LIMIT, &pools, &["many", "one", "many", "many"], 0, Urgent), drain(3));
}

#[test]
fn an_org_below_its_quota_is_admitted() {
    assert_eq!(start_under_quota(active(1), active(2), Refill), Decision::Admit);
}

#[test]
fn an_org_at_its_quota_takes_nothing_from_another_org() {
    assert_eq!(start_under_quota(active(2), active(2), Urgent), Decision::OverQuota);
}

#[test]
fn a_refill_at_the_quota_reclaims_nothing() {
    assert_eq!(start_under_quota(active(2), inactive(2, 9), Refill), Decision::OverQuota);
}

#[test]
fn an_urgent_start_at_the_quota_reclaims_the_orgs_inactive_sandbox() {
    assert_eq!(start_under_quota(active(2), inactive(2, 9), Urgent), reclaim_inactive(1));
}

#[test]
fn an_urgent_start_at_the_quota_drains_the_orgs_larger_pool() {
    assert_eq!(start_under_quota(active(1), active(3), Urgent), drain(1));
}

#[test]
fn an_urgent_start_at_the_quota_waits_for_an_exiting_sandbox() {
    assert_eq!(start_under_quota(active(1), Usage { exiting: 1, ..active(3) }, Urgent), Decision::Wait);
}

#[test]
fn a_sandbox_larger_than_the_whole_quota_reclaims_nothing() {
    let charges = [charge("a", 501), charge("a", 1)];
    assert_eq!(QUOTA.decide_start("a", &[active(0), inactive(1, 0)], &charges, 0, Urgent), Decision::OverQuota);
}

#[test]
fn growth_up_to_the_limit_reclaims_nothing() {
    assert_eq!(decide_after_growth(LIMIT, &[active(9), inactive(1, 0)]), Decision::Wait);
}

#[test]
fn growth_past_the_limit_reclaims_an_inactive_sandbox_first() {
    assert_eq!(decide_after_growth(LIMIT, &[active(10), inactive(1, 0)]), reclaim_inactive(1));
}

#[test]
fn growth_past_the_limit_drains_the_largest_pool_if_none_is_inactive() {
    assert_eq!(decide_after_growth(LIMIT, &[active(3), active(8)]), drain(1));
}
