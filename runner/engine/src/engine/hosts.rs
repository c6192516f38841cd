//! Operations on this host and on the other hosts of its cluster. The database and the API call a host a node.

use std::sync::Arc;

use hearth_db::{NodeRecord, Phase, Report};
use hearth_pool::Host;

use super::Engine;
use crate::cluster::{Cluster, own_report};
use crate::error::{Code, ForwardTarget, Result};
use crate::functions::Function;

/// How long a host that has gone, and that owns no sandbox, is still listed.
const LISTED_FOR_MILLIS: i64 = 3_600_000;

#[derive(Clone)]
pub struct NodeSummary {
    pub node: NodeRecord,
    /// How many kept sandboxes the host owns.
    pub sandboxes: i64,
}

impl Engine {
    /// Returns `None` on a host that runs alone.
    pub fn cluster(&self) -> Option<&Arc<Cluster>> {
        self.services.cluster.as_ref()
    }

    /// Returns the TLS settings for calling other hosts, or `None` on a host that runs alone.
    pub fn host_tls(&self) -> Option<&Arc<rustls::ClientConfig>> {
        self.host_tls.as_ref()
    }

    /// Fails if a load balancer should send this host no requests.
    pub fn check_ready(&self) -> Result<()> {
        self.services.storage.check_room()?;
        match self.cluster() {
            Some(cluster) if cluster.is_draining() => Err(Code::Unavailable.because("this host is draining")),
            Some(cluster) => cluster.check_grace(),
            None => Ok(()),
        }
    }

    /// Makes sure that even a full disk has room for the database to record a deletion.
    pub fn make_room_for_deletion(&self) {
        self.services.storage.reserve.draw_if_needed();
    }

    /// Returns whether the server has begun to destroy its sandboxes.
    pub fn is_closing(&self) -> bool {
        self.services.host.is_closing()
    }

    /// Fails with [`ForwardTarget::HostWithRoom`] if another host is better placed for a call that has no session: this
    /// host is draining or its pool is full, and the other host has room.
    pub fn check_best_host_for(&self, function: &Function) -> Result<()> {
        let Some(cluster) = self.cluster() else { return Ok(()) };
        if !cluster.is_draining() && !function.pool.is_full() {
            return Ok(());
        }
        match cluster.host_with_room(Some(&function.key)) {
            Some(_) => Err(ForwardTarget::HostWithRoom(Some(function.key.clone())).into()),
            None => Ok(()),
        }
    }

    /// Returns the ids of the running hosts, or none if this host runs alone. Each host has logs and counters of its
    /// own, so a client that wants them all asks each host in turn by naming it as `wanted`.
    ///
    /// Fails with [`ForwardTarget::Host`] if `wanted` is another running host. An empty `wanted` means this host.
    pub fn hosts_to_ask(&self, wanted: String) -> Result<Vec<String>> {
        let mut running = Vec::new();
        if let Some(cluster) = self.cluster() {
            let view = cluster.view.borrow();
            running.extend(view.nodes.values().filter(|node| node.is_alive()).map(|node| node.id.clone()));
        }
        if wanted.is_empty() || wanted == self.services.db.node {
            Ok(running)
        } else if running.contains(&wanted) {
            Err(ForwardTarget::Host(wanted).into())
        } else {
            Err(Code::NotFound.because(format!("no host {wanted:?} is running; `nodes` has those that are")))
        }
    }

    /// Lists the hosts. A host that runs alone lists itself.
    pub async fn nodes(&self) -> Result<Vec<NodeSummary>> {
        let db = &self.services.db;
        let nodes = match self.cluster() {
            Some(_) => db.nodes().await?,
            None => vec![self.lone_node()],
        };
        let counts = db.count_sandboxes().await?;

        let mut listed = Vec::new();
        for node in nodes {
            let sandboxes = counts.iter().find(|(owner, _)| *owner == node.id).map_or(0, |(_, count)| *count);
            let gone_for_millis = -node.lease_left;
            if sandboxes > 0 || gone_for_millis < LISTED_FOR_MILLIS {
                listed.push(NodeSummary { node, sandboxes });
            }
        }
        Ok(listed)
    }

    /// Returns a record for a host that runs alone. Such a host has no lease, and no address for other hosts.
    fn lone_node(&self) -> NodeRecord {
        let id = self.services.db.node.clone();
        let mut report = own_report(None, String::new());
        self.fill_report(&mut report);
        NodeRecord { id, phase: Phase::Up, is_drained: false, lease_left: 0, arrivals: 0, report }
    }

    /// Has a host send its work elsewhere, or take work again.
    pub async fn set_drained(&self, node: &str, is_drained: bool) -> Result<()> {
        Ok(self.services.db.set_drained(node, is_drained).await?)
    }

    /// Returns the name of the runtime that the host `node` uses. For an unknown host, returns this host's.
    pub fn runtime_of(&self, node: &str) -> String {
        if let Some(cluster) = self.cluster()
            && let Some(node) = cluster.view.borrow().nodes.get(node)
            && let Some(fingerprint) = &node.report.fingerprint
        {
            return fingerprint.runtime.clone();
        }
        self.services.host.runtime().fingerprint().runtime.clone()
    }

    /// Fills in the parts of this host's report to the cluster that change as the host works.
    pub(super) fn fill_report(&self, report: &mut Report) {
        let host = &self.services.host;
        report.fingerprint.get_or_insert_with(|| host.runtime().fingerprint().clone());
        (report.memory_used, report.memory_limit) = host.memory();
        report.live_sandboxes = self.sandboxes.states().into_iter().filter(|state| state.is_live()).count();

        let functions = self.functions.all();
        let full = functions.iter().filter(|function| function.pool.is_full());
        report.full = full.map(|function| (function.key.org.clone(), function.key.name.clone())).collect();
    }
}

/// Returns a warning that names the limits which this host cannot enforce, if there are any.
pub fn unenforced_limits(host: &Host) -> Option<String> {
    let enforced = host.runtime().enforcement();
    let limits = [
        ("`cpus`", enforced.cpus),
        ("the bound on host threads", enforced.tasks),
        ("`memory` more closely than by a check four times a second", enforced.memory),
    ];
    let missing: Vec<_> = limits.iter().filter(|(_, is_enforced)| !is_enforced).map(|(name, _)| *name).collect();
    if missing.is_empty() {
        return None;
    }
    Some(format!("with no cgroup of its own, the server cannot enforce {}", missing.join(", or ")))
}
