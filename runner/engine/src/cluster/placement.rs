//! Chooses another host for a call or a sandbox, from the reports that the hosts publish with their leases.

use std::time::Duration;

use hearth_db::Report;
use hearth_model::FunctionKey;
use hearth_runtime::Fingerprint;
use rand::seq::IndexedRandom;
use tokio::time::Instant;

use super::Cluster;
use crate::error::{ForwardTarget, Result};

/// How long a host is not chosen after a connection to it has failed.
const AVOID_UNREACHABLE_FOR: Duration = Duration::from_secs(2);

impl Cluster {
    /// Records that a connection to `node` has failed, so that it is not chosen for a short while.
    pub fn mark_unreachable(&self, node: &str) {
        let mut unreachable_at = self.unreachable_at.lock();
        unreachable_at.retain(|_, failed_at| failed_at.elapsed() < AVOID_UNREACHABLE_FOR);
        unreachable_at.insert(node.into(), Instant::now());
    }

    /// Chooses another host on which the pool of `function` is not full. Without a function, any other host will do.
    ///
    /// While this host is draining, it falls back to a host whose pool is full.
    pub fn host_with_room(&self, function: Option<&FunctionKey>) -> Option<String> {
        let host = self.choose_host(|report| function.is_none_or(|function| !is_pool_full(report, function)));
        if host.is_none() && self.is_draining() { self.choose_host(|_| true) } else { host }
    }

    /// Chooses another host for a sandbox.
    ///
    /// The host must be able to restore a snapshot with the fingerprint `snapshot`, if that is given. It must also have
    /// `memory_bytes` free, unless that is 0.
    pub(crate) fn host_for_sandbox(&self, snapshot: Option<&Fingerprint>, memory_bytes: u64) -> Option<String> {
        self.choose_host(|report| {
            let has_memory = memory_bytes == 0 || report.memory_used + memory_bytes <= report.memory_limit;
            has_memory && snapshot.is_none_or(|snapshot| can_restore(report, snapshot))
        })
    }

    /// Fails with [`ForwardTarget::HostWithRoom`] if this host is draining and another host can take new work.
    pub(crate) fn check_takes_new_work(&self) -> Result<()> {
        if self.is_draining() && self.host_with_room(None).is_some() {
            return Err(ForwardTarget::HostWithRoom(None).into());
        }
        Ok(())
    }

    /// Chooses among the other hosts that take work, are reachable and are suitable.
    ///
    /// It picks two at random, and returns the one with more free memory. Reports lag behind, so always taking the
    /// emptiest host would send all work to the same one.
    fn choose_host(&self, is_suitable: impl Fn(&Report) -> bool) -> Option<String> {
        let view = self.view.borrow();
        let unreachable_at = self.unreachable_at.lock();
        let is_reachable =
            |node: &str| unreachable_at.get(node).is_none_or(|failed_at| failed_at.elapsed() >= AVOID_UNREACHABLE_FOR);
        let candidates: Vec<_> = view
            .nodes
            .values()
            .filter(|node| node.id != self.node && node.takes_work() && is_reachable(&node.id))
            .filter(|node| is_suitable(&node.report))
            .collect();

        let first = candidates.choose(&mut rand::rng())?;
        let second = candidates.choose(&mut rand::rng())?;
        let chosen = if free_memory(&first.report) > free_memory(&second.report) { first } else { second };
        Some(chosen.id.clone())
    }
}

fn free_memory(report: &Report) -> u64 {
    report.memory_limit.saturating_sub(report.memory_used)
}

fn is_pool_full(report: &Report, function: &FunctionKey) -> bool {
    report.full.iter().any(|(org, name)| *org == function.org && *name == function.name)
}

fn can_restore(report: &Report, snapshot: &Fingerprint) -> bool {
    let Some(host) = &report.fingerprint else { return false };
    // The host's own build does not matter, because the store has the programs that the snapshot was taken with.
    let host = Fingerprint { build: snapshot.build.clone(), ..host.clone() };
    snapshot.mismatch(&host).is_none()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use hearth_db::testing::function;
    use hearth_db::{NodeRecord, Phase};
    use hearth_model::config::ClusterSettings;

    use super::*;
    use crate::cluster::HostLease;

    /// Returns the host "a" of a cluster whose only other host, "b", has published `report`.
    fn cluster_with_other_host(report: Report) -> Cluster {
        let unused = Duration::ZERO;
        let settings =
            ClusterSettings { name: None, listen: None, advertise: None, lease: unused, grace: unused, linger: unused };
        let cluster = Cluster::new("a".into(), settings, Arc::new(HostLease::endless()));
        for (id, report) in [("a", Report::default()), ("b", report)] {
            let node =
                NodeRecord { id: id.into(), phase: Phase::Up, is_drained: false, lease_left: 1, arrivals: 0, report };
            cluster.view.send_modify(|view| drop(view.nodes.insert(id.into(), node)));
        }
        cluster
    }

    fn report_with_full_pool() -> Report {
        Report { full: [(function().org, function().name)].into(), ..Report::default() }
    }

    #[test]
    fn a_host_whose_pool_is_full_is_not_chosen_for_that_function() {
        let cluster = cluster_with_other_host(report_with_full_pool());
        assert_eq!(cluster.host_with_room(Some(&function())), None);
        assert_eq!(cluster.host_with_room(None).unwrap(), "b");
    }

    #[test]
    fn a_draining_host_sends_calls_even_to_a_full_pool() {
        let cluster = cluster_with_other_host(report_with_full_pool());
        cluster.begin_stopping();
        assert_eq!(cluster.host_with_room(Some(&function())).unwrap(), "b");
    }

    #[test]
    fn a_sandbox_goes_only_to_a_host_with_enough_free_memory() {
        let cluster = cluster_with_other_host(Report { memory_used: 6, memory_limit: 10, ..Report::default() });
        assert_eq!(cluster.host_for_sandbox(None, 4).unwrap(), "b");
        assert_eq!(cluster.host_for_sandbox(None, 5), None);
    }

    #[tokio::test(start_paused = true)]
    async fn an_unreachable_host_is_avoided_for_a_while() {
        let cluster = cluster_with_other_host(Report::default());
        cluster.mark_unreachable("b");
        assert_eq!(cluster.host_with_room(None), None);

        tokio::time::advance(AVOID_UNREACHABLE_FOR).await;
        assert_eq!(cluster.host_with_room(None).unwrap(), "b");
    }
}
