//! The host's memory, shared between pools.
//!
//! - Memory is measured, not reserved: a pool's claim is what its sandboxes hold now.
//! - A refill takes only what is free. A start that a request waits for makes others give way: first sandboxes at
//!   rest, of the function that was called longest ago; then working ones, of a function that holds more than it would.
//! - Pools of different orgs are compared by what their orgs hold, so more functions do not get an org more memory.
//! - The last tenth is kept for functions that have no sandbox, as one full of endless streams can give none back.

use std::collections::HashMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::quota::{Claim, Held, Quota};

/// How often one that was refused asks again.
pub(crate) const ASK_EVERY: Duration = Duration::from_millis(20);

/// A pool or a kept sandbox, as the budget sees it.
pub(crate) trait Tenant: Send + Sync {
    fn claim(&self) -> Claim;
    fn standing(&self) -> Standing;
    fn make_way(self: Arc<Self>, working: bool);
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Standing {
    /// Those that are starting or leaving too.
    pub sandboxes: u64,
    /// With an estimate for each sandbox that is starting.
    pub used: u64,
    /// What one more sandbox would take.
    pub need: u64,
    /// Sandboxes that are being destroyed.
    pub leaving: usize,
    pub has_resting: bool,
    /// It has a working sandbox, and was not asked for one just now.
    pub can_drain: bool,
    /// A request of its own is waiting for memory.
    pub is_wanting: bool,
    pub last_request: Instant,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Admit,
    Wait,
    /// Nothing of its org's can make way.
    OverQuota,
    Squeeze {
        tenant: usize,
        working: bool,
    },
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Refusal {
    NoMemory,
    /// Its org is making room. That holds up nobody else.
    AwaitsOwn,
    OverQuota,
}

pub(crate) type Quotas = Box<dyn Fn(&str) -> Quota + Send + Sync>;

pub(crate) struct Budget {
    pub quotas: OnceLock<Quotas>,
    pub limit: u64,
    /// Held during each decision, so that two starts cannot take the same room.
    tenants: Mutex<Vec<Weak<dyn Tenant>>>,
    was_over: AtomicBool,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self { quotas: OnceLock::new(), limit, tenants: Mutex::default(), was_over: false.into() }
    }

    pub fn join(&self, tenant: Weak<dyn Tenant>) {
        let mut tenants = self.tenants.lock();
        tenants.retain(|tenant| tenant.strong_count() > 0);
        tenants.push(tenant);
    }

    pub fn used(&self) -> u64 {
        self.tenants.lock().iter().filter_map(Weak::upgrade).map(|tenant| tenant.standing().used).sum()
    }

    pub fn held_by(&self, org: &str) -> Held {
        let tenants: Vec<_> = self.tenants.lock().iter().filter_map(Weak::upgrade).collect();
        let mut held = Held::default();
        for (claim, standing) in
            tenants.iter().map(|it| (it.claim(), it.standing())).filter(|(claim, _)| *claim.org == *org)
        {
            held.sandboxes += standing.sandboxes;
            held.reserved += standing.sandboxes * claim.memory;
            held.used += standing.used;
        }
        held
    }

    /// Calls `reserve` if `asker` may start a sandbox. If not, an urgent asker should try again soon.
    pub fn admit(&self, asker: &dyn Tenant, is_urgent: bool, reserve: impl FnOnce()) -> Result<(), Refusal> {
        let org = asker.claim().org;
        let mut refusal = Refusal::NoMemory;
        let quota = self.quotas.get().map(|quota_of| quota_of(&org)).filter(|quota| *quota != Quota::default());
        let judge = |tenants: &[Arc<dyn Tenant>], standings: &[Standing]| {
            let Some(asker) = tenants.iter().position(|tenant| std::ptr::addr_eq(&**tenant, asker)) else {
                return Verdict::Wait;
            };
            let claims = Vec::from_iter(tenants.iter().map(|tenant| tenant.claim()));
            let orgs = Vec::from_iter(claims.iter().map(|claim| &*claim.org));
            let own_claims = claims.iter().map(|claim| (claim.org == org).then_some(claim.memory));
            match quota.map(|quota| quota.judge(standings, &own_claims.collect::<Vec<_>>(), asker, is_urgent)) {
                None | Some(Verdict::Admit) => judge_start(self.limit, standings, &orgs, asker, is_urgent),
                Some(verdict) => {
                    refusal = if verdict == Verdict::OverQuota { Refusal::OverQuota } else { Refusal::AwaitsOwn };
                    verdict
                }
            }
        };
        if self.decide(judge, reserve) { Ok(()) } else { Err(refusal) }
    }

    /// For when sandboxes have grown.
    pub fn relieve(&self) {
        let judge = |_: &[_], standings: &[Standing]| {
            self.was_over.store(totals(standings).1 > self.limit, Ordering::Relaxed);
            judge_growth(self.limit, standings)
        };
        self.decide(judge, || {});
    }

    /// For when another could now make way. It is cheap enough for the path of a request.
    pub fn relieve_if_over(&self) {
        if self.was_over.load(Ordering::Relaxed) {
            self.relieve();
        }
    }

    fn decide(&self, judge: impl FnOnce(&[Arc<dyn Tenant>], &[Standing]) -> Verdict, reserve: impl FnOnce()) -> bool {
        let held = self.tenants.lock();
        let tenants: Vec<_> = held.iter().filter_map(Weak::upgrade).collect();
        let verdict = judge(&tenants, &tenants.iter().map(|tenant| tenant.standing()).collect::<Vec<_>>());
        match verdict {
            Verdict::Admit => reserve(),
            Verdict::Squeeze { tenant, working } => tenants[tenant].clone().make_way(working),
            Verdict::Wait | Verdict::OverQuota => {}
        }
        verdict == Verdict::Admit
    }
}

/// What is held now, and what will still be once the sandboxes that are leaving have gone.
fn totals(pools: &[Standing]) -> (u64, u64) {
    let staying = |pool: &Standing| pool.used.saturating_sub(pool.need * pool.leaving as u64);
    (pools.iter().map(|pool| pool.used).sum(), pools.iter().map(staying).sum())
}

/// `orgs` has the org of each pool.
fn judge_start(limit: u64, pools: &[Standing], orgs: &[&str], asker: usize, is_urgent: bool) -> Verdict {
    let own = &pools[asker];
    let (held, staying) = totals(pools);
    let is_first = is_urgent && own.used == 0;
    let ceiling = if is_first { limit } else { limit.saturating_sub(own.need.max(limit / 10)) };
    // A function must be able to run on an empty host, whatever its estimate.
    let fits = |total: u64| total + own.need <= ceiling || (total == 0 && is_urgent);
    let mut used_by_org = HashMap::<&str, u64>::new();
    for (pool, org) in pools.iter().zip(orgs) {
        *used_by_org.entry(org).or_default() += pool.used;
    }
    // Returns what the asker holds and what another pool holds. Between orgs, each counts with its org's total.
    let holdings = |other: usize| match orgs[other] == orgs[asker] {
        true => (own.used, pools[other].used),
        false => (used_by_org[orgs[asker]], used_by_org[orgs[other]]),
    };
    let goes_first = |other: usize| {
        let (ours, theirs) = holdings(other);
        pools[other].is_wanting && (!is_urgent || !is_first && theirs < ours)
    };
    if (0..pools.len()).any(goes_first) {
        Verdict::Wait
    } else if fits(held) {
        Verdict::Admit
    } else if !is_urgent || fits(staying) {
        Verdict::Wait
    } else {
        // After giving one up, the other must not be the poorer, or the two would trade it for ever.
        let is_richer = |other: usize| {
            let (ours, theirs) = holdings(other);
            ours == 0 || theirs >= ours + own.need + pools[other].need
        };
        squeeze(pools, |other, _| other != asker && is_richer(other))
    }
}

fn judge_growth(limit: u64, pools: &[Standing]) -> Verdict {
    // A function's only sandbox would come straight back.
    if totals(pools).1 > limit { squeeze(pools, |_, pool| pool.used >= 2 * pool.need) } else { Verdict::Wait }
}

pub(crate) fn squeeze(pools: &[Standing], may_drain: impl Fn(usize, &Standing) -> bool) -> Verdict {
    let pools = pools.iter().enumerate();
    let resting = pools.clone().filter(|(_, pool)| pool.has_resting).min_by_key(|(_, pool)| pool.last_request);
    let working =
        || pools.filter(|&(at, pool)| pool.can_drain && may_drain(at, pool)).max_by_key(|(_, pool)| pool.used);
    let chosen = resting.or_else(working);
    chosen.map_or(Verdict::Wait, |(tenant, _)| Verdict::Squeeze { tenant, working: resting.is_none() })
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Each sandbox takes 10, of 100.
    fn busy(sandboxes: u64) -> Standing {
        let last_request = Instant::now();
        Standing {
            sandboxes,
            used: sandboxes * 10,
            need: 10,
            leaving: 0,
            has_resting: false,
            can_drain: sandboxes > 0,
            is_wanting: false,
            last_request,
        }
    }

    fn resting(sandboxes: u64, called_after: u64) -> Standing {
        let last_request = Instant::now() + Duration::from_secs(called_after);
        Standing { has_resting: true, can_drain: false, last_request, ..busy(sandboxes) }
    }

    /// The first pool asks, and all are of one org.
    fn urgent(pools: &[Standing]) -> Verdict {
        judge_start(100, pools, &vec!["a"; pools.len()], 0, true)
    }

    #[test]
    fn the_last_tenth_is_for_a_functions_first_sandbox() {
        assert_eq!(urgent(&[busy(8)]), Verdict::Admit);
        assert_eq!(urgent(&[busy(9)]), Verdict::Wait);
        assert_eq!(urgent(&[busy(0), busy(9)]), Verdict::Admit);
        assert_eq!(judge_start(100, &[busy(0), resting(9, 0)], &["a"; 2], 0, false), Verdict::Wait);
        assert_eq!(urgent(&[Standing { need: 500, ..busy(0) }]), Verdict::Admit);
    }

    #[test]
    fn the_function_that_was_called_longest_ago_makes_way_and_only_as_far_as_needed() {
        let pools = [busy(1), busy(4), resting(2, 9), resting(2, 5)];
        assert_eq!(urgent(&pools), Verdict::Squeeze { tenant: 3, working: false });
        assert_eq!(urgent(&[busy(1), Standing { leaving: 1, ..resting(8, 0) }]), Verdict::Wait);
    }

    #[test]
    fn busy_functions_come_to_equal_shares_and_stay_there() {
        assert_eq!(urgent(&[busy(2), busy(7)]), Verdict::Squeeze { tenant: 1, working: true });
        assert_eq!(urgent(&[busy(4), busy(5)]), Verdict::Wait);
        assert_eq!(urgent(&[busy(6), Standing { is_wanting: true, ..busy(2) }]), Verdict::Wait);
        assert!(matches!(
            judge_start(20, &[busy(0), busy(1), busy(1)], &["a"; 3], 0, true),
            Verdict::Squeeze { working: true, .. }
        ));
    }

    #[test]
    fn an_org_with_many_functions_gives_way_to_an_org_with_one() {
        let pools = [busy(2), busy(2), busy(2), busy(3)];
        let verdict = judge_start(100, &pools, &["one", "many", "many", "many"], 0, true);
        assert_eq!(verdict, Verdict::Squeeze { tenant: 3, working: true });
    }

    #[test]
    fn a_further_function_takes_nothing_from_an_org_that_holds_less() {
        let pools = [busy(0), busy(4), busy(3), busy(3)];
        let verdict = judge_start(100, &pools, &["many", "one", "many", "many"], 0, true);
        assert_eq!(verdict, Verdict::Squeeze { tenant: 3, working: true });
    }

    #[test]
    fn an_org_at_its_quota_takes_only_from_itself() {
        let quota = Quota { sandboxes: Some(4), memory: Some(500) };
        let claims = [Some(100), Some(100), None];
        let judge =
            |pools: [Standing; 2], is_urgent| quota.judge(&[pools[0], pools[1], resting(9, 0)], &claims, 0, is_urgent);
        assert_eq!(judge([busy(1), busy(2)], false), Verdict::Admit);
        assert_eq!(judge([busy(2), busy(2)], true), Verdict::OverQuota);
        assert_eq!(judge([busy(2), resting(2, 9)], false), Verdict::OverQuota);
        assert_eq!(judge([busy(2), resting(2, 9)], true), Verdict::Squeeze { tenant: 1, working: false });
        assert_eq!(judge([busy(1), busy(3)], true), Verdict::Squeeze { tenant: 1, working: true });
        assert_eq!(judge([busy(1), Standing { leaving: 1, ..busy(3) }], true), Verdict::Wait);
        assert_eq!(quota.judge(&[busy(0), resting(1, 0)], &[Some(501), Some(1)], 0, true), Verdict::OverQuota);
    }

    #[test]
    fn growth_past_the_limit_takes_from_the_resting_and_then_from_the_largest() {
        assert_eq!(judge_growth(100, &[busy(9), resting(1, 0)]), Verdict::Wait);
        assert_eq!(judge_growth(100, &[busy(10), resting(1, 0)]), Verdict::Squeeze { tenant: 1, working: false });
        assert_eq!(judge_growth(100, &[busy(3), busy(8)]), Verdict::Squeeze { tenant: 1, working: true });
    }
}
