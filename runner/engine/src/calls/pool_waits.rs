//! Finds deadlocks among the pools of one host: requests that wait for places which only their own end would free.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use hearth_model::FunctionKey;
use parking_lot::Mutex;

/// A request from a sandbox that waits for a place in a function's pool.
pub struct PoolWait {
    pub function: FunctionKey,
    /// How many requests that pool can serve at once.
    pub places: usize,
    /// The calls that hold a place in a pool until this request has ended: each one's function, and its id.
    pub holders: Vec<(String, String)>,
}

/// The requests that are waiting, by org.
#[derive(Default)]
pub struct PoolWaits(Mutex<HashMap<String, Vec<Arc<PoolWait>>>>);

/// Counts a request as waiting until it is dropped.
pub struct WaitGuard<'a> {
    waits: &'a PoolWaits,
    wait: Arc<PoolWait>,
}

impl PoolWaits {
    pub fn begin(&self, wait: PoolWait) -> WaitGuard<'_> {
        let wait = Arc::new(wait);
        self.0.lock().entry(wait.function.org.clone()).or_default().push(wait.clone());
        WaitGuard { waits: self, wait }
    }
}

impl WaitGuard<'_> {
    /// Returns whether a call of the request's own chain holds a place in the pool that it waits for.
    pub fn holds_a_place(&self) -> bool {
        self.wait.holders.iter().any(|(function, _)| *function == self.wait.function.name)
    }

    /// Returns whether the request can never get its place.
    ///
    /// A pool can free a place unless all of them are held for waiting requests. The requests for such a pool will end,
    /// which may in turn free other pools. Whatever is left after that is deadlocked.
    pub fn is_deadlocked(&self) -> bool {
        let mut stuck = self.waits.0.lock().get(&self.wait.function.org).cloned().unwrap_or_default();
        loop {
            let mut held: HashMap<String, HashSet<String>> = HashMap::new();
            for (function, id) in stuck.iter().flat_map(|wait| &wait.holders) {
                held.entry(function.clone()).or_default().insert(id.clone());
            }
            let is_stuck = |wait: &PoolWait| held.get(&wait.function.name).is_some_and(|ids| ids.len() >= wait.places);
            if !is_stuck(&self.wait) {
                return false;
            }
            if stuck.iter().all(|wait| is_stuck(wait)) {
                return true;
            }
            stuck.retain(|wait| is_stuck(wait));
        }
    }
}

impl Drop for WaitGuard<'_> {
    fn drop(&mut self) {
        if let Some(waits) = self.waits.0.lock().get_mut(&self.wait.function.org) {
            waits.retain(|wait| !Arc::ptr_eq(wait, &self.wait));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns a request for a pool with this many places, from the call `id` of the function `from`.
    fn wait(from: &str, id: &str, to: &str, places: usize) -> PoolWait {
        let function = FunctionKey { org: "org".into(), name: to.into() };
        PoolWait { function, places, holders: vec![(from.into(), id.into())] }
    }

    #[test]
    fn a_pool_is_stuck_only_while_all_of_its_calls_wait_for_it() {
        let waits = PoolWaits::default();
        let first = waits.begin(wait("a", "1", "a", 2));
        assert!(!waits.begin(wait("a", "1", "a", 2)).is_deadlocked());
        assert!(waits.begin(wait("a", "2", "a", 2)).is_deadlocked());
        drop(first);
        assert!(!waits.begin(wait("a", "2", "a", 2)).is_deadlocked());
    }

    #[test]
    fn two_pools_that_wait_for_each_other_are_stuck() {
        let waits = PoolWaits::default();
        let first = waits.begin(wait("a", "1", "b", 1));
        assert!(!first.is_deadlocked());
        assert!(waits.begin(wait("b", "2", "a", 1)).is_deadlocked());
    }

    #[test]
    fn a_pool_whose_calls_wait_for_a_free_pool_is_not_stuck() {
        let waits = PoolWaits::default();
        let _first = waits.begin(wait("a", "1", "c", 1));
        assert!(!waits.begin(wait("b", "2", "a", 1)).is_deadlocked());
    }
}
