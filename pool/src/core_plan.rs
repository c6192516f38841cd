//! This module spreads the pinned sandboxes of a host over its cores. `sandbox/pinning.rs` says which are pinned.
//!
//! A sandbox is quickest with two cores: one for gVisor's kernel and one for its programs. Neither core then has to
//! switch between the two at each system call. If there are not that many cores, each sandbox gets one.

use std::collections::BTreeSet;
use std::sync::Arc;

use hearth_runtime::Placement;
use parking_lot::Mutex;

pub(crate) struct CorePlan {
    /// The numbers of the cores that the host may use.
    cores: Vec<usize>,
    /// The number of each [`CoreClaim`] that exists.
    claims: Mutex<BTreeSet<u64>>,
}

/// Counts a sandbox as pinned until this is dropped.
pub(crate) struct CoreClaim {
    plan: Arc<CorePlan>,
    number: u64,
}

impl CorePlan {
    pub fn new(cores: Vec<usize>) -> Arc<Self> {
        Arc::new(Self { cores, claims: Mutex::default() })
    }

    pub fn claim(self: &Arc<Self>) -> CoreClaim {
        let mut claims = self.claims.lock();
        let number = claims.last().map_or(0, |last| last + 1);
        claims.insert(number);
        CoreClaim { plan: self.clone(), number }
    }
}

impl CoreClaim {
    /// Returns where the sandbox should run now. That changes as other claims come and go.
    pub fn placement(&self) -> Placement {
        let cores = &self.plan.cores;
        let claims = self.plan.claims.lock();
        let position = claims.range(..self.number).count();
        if cores.len() < 2 {
            Placement::Anywhere
        } else if 2 * claims.len() <= cores.len() {
            Placement::TwoCores { kernel: cores[2 * position], programs: cores[2 * position + 1] }
        } else {
            Placement::OneCore(cores[position % cores.len()])
        }
    }
}

impl Drop for CoreClaim {
    fn drop(&mut self) {
        self.plan.claims.lock().remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use hearth_runtime::Placement::{Anywhere, OneCore, TwoCores};

    use super::*;

    fn placements(cores: &[usize], sandboxes: usize) -> Vec<Placement> {
        let plan = CorePlan::new(cores.into());
        let claims: Vec<_> = (0..sandboxes).map(|_| plan.claim()).collect();
        claims.iter().map(CoreClaim::placement).collect()
    }

    #[test]
    fn each_sandbox_has_two_cores_of_its_own_while_there_are_enough() {
        let expected = [TwoCores { kernel: 4, programs: 5 }, TwoCores { kernel: 8, programs: 9 }];
        assert_eq!(placements(&[4, 5, 8, 9], 2), expected);
    }

    #[test]
    fn more_sandboxes_are_spread_evenly() {
        assert_eq!(placements(&[4, 5], 4), [OneCore(4), OneCore(5), OneCore(4), OneCore(5)]);
    }

    #[test]
    fn a_sandbox_gets_two_cores_again_when_the_others_leave() {
        let plan = CorePlan::new(vec![0, 1]);
        let first = plan.claim();
        let second = plan.claim();
        drop(first);
        assert_eq!(second.placement(), TwoCores { kernel: 0, programs: 1 });
    }

    #[test]
    fn a_host_with_one_core_pins_nothing() {
        assert_eq!(placements(&[3], 1), [Anywhere]);
    }
}
