//! This module spreads the pinned sandboxes of a host over its cores. `sandbox/pinning.rs` says which are pinned.
//!
//! A sandbox is quickest with two cores: one for gVisor's kernel and one for its programs. Neither core then has to
//! switch between the two at each system call. If no two cores are unclaimed, a sandbox gets the one with the fewest
//! claims. It keeps its cores until it is unpinned, so that one sandbox's trial never moves another.

use std::collections::BTreeMap;
use std::sync::Arc;

use hearth_runtime::Placement;
use parking_lot::Mutex;

pub(crate) struct CorePlan {
    /// How many claims each of the host's cores has.
    claim_counts: Mutex<BTreeMap<usize, usize>>,
}

/// Counts a sandbox as pinned to some cores until this is dropped.
pub(crate) struct CoreClaim {
    plan: Arc<CorePlan>,
    cores: Vec<usize>,
}

impl CorePlan {
    pub fn new(cores: &[usize]) -> Arc<Self> {
        Arc::new(Self { claim_counts: Mutex::new(cores.iter().map(|&core| (core, 0)).collect()) })
    }

    pub fn claim(self: &Arc<Self>) -> CoreClaim {
        let mut claim_counts = self.claim_counts.lock();
        let mut candidates: Vec<usize> = claim_counts.keys().copied().collect();
        // The search begins at a random core, because other servers on this machine have plans of their own.
        let start = rand::random_range(0..=candidates.len());
        candidates.rotate_left(start);
        candidates.sort_by_key(|core| claim_counts[core]);

        let cores = match candidates[..] {
            [first, second, ..] if claim_counts[&second] == 0 => vec![first, second],
            [first, _, ..] => vec![first],
            // On a host with one core, there is nothing to choose.
            _ => Vec::new(),
        };
        for &core in &cores {
            claim_counts.entry(core).and_modify(|count| *count += 1);
        }
        CoreClaim { plan: self.clone(), cores }
    }
}

impl CoreClaim {
    pub fn placement(&self) -> Placement {
        match self.cores[..] {
            [kernel, programs] => Placement::TwoCores { kernel, programs },
            [core] => Placement::OneCore(core),
            _ => Placement::Anywhere,
        }
    }
}

impl Drop for CoreClaim {
    fn drop(&mut self) {
        let mut claim_counts = self.plan.claim_counts.lock();
        for &core in &self.cores {
            claim_counts.entry(core).and_modify(|count| *count -= 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sorted_cores(claims: &[CoreClaim]) -> Vec<usize> {
        let mut cores: Vec<_> = claims.iter().flat_map(|claim| claim.cores.clone()).collect();
        cores.sort();
        cores
    }

    #[test]
    fn each_sandbox_has_two_cores_of_its_own_while_there_are_enough() {
        let plan = CorePlan::new(&[4, 5, 8, 9]);
        assert_eq!(sorted_cores(&[plan.claim(), plan.claim()]), [4, 5, 8, 9]);
    }

    #[test]
    fn later_sandboxes_are_spread_evenly_with_one_core_each() {
        let plan = CorePlan::new(&[4, 5]);
        let claims: Vec<_> = (0..5).map(|_| plan.claim()).collect();
        assert_eq!(sorted_cores(&claims[1..]), [4, 4, 5, 5]);
    }

    #[test]
    fn the_cores_of_a_dropped_claim_are_free_again() {
        let plan = CorePlan::new(&[0, 1]);
        drop(plan.claim());
        assert!(matches!(plan.claim().placement(), Placement::TwoCores { .. }));
    }

    #[test]
    fn a_host_with_one_core_pins_nothing() {
        assert_eq!(CorePlan::new(&[3]).claim().placement(), Placement::Anywhere);
    }
}
