//! This host's membership of a cluster: its lease, and what it knows about the other hosts.
//!
//! Hosts coordinate only through PostgreSQL, where each host has a row. The database and the API call a host a node.
//!
//! | Module | Its job |
//! |---|---|
//! | `host_lease` | Says whether this host may serve its kept sandboxes, and why no two hosts serve the same one. |
//! | `heartbeat` | Joins the cluster, renews the lease, and keeps the [`ClusterView`] up to date. |
//! | `notifications` | Sends and receives PostgreSQL notifications, so that hosts need not wait for their next poll. |
//! | `placement` | Chooses another host for work that this host cannot take. |
//! | `address`, `tls` | Set up the listener on which hosts forward requests to each other. |

pub(crate) mod address;
mod function_set;
mod heartbeat;
mod host_lease;
mod notifications;
mod placement;
pub(crate) mod tls;

use std::collections::BTreeMap;
use std::sync::{Arc, OnceLock};

use hearth_db::{NodeRecord, Phase, Report};
use hearth_model::config::ClusterSettings;
use moka::future::Cache;
use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::function_set::FunctionSet;
pub use self::host_lease::HostLease;
use crate::error::{Code, ForwardTarget, Result};

const MAX_CACHED_OWNERS: u64 = 100_000;

/// The state of the cluster, as this host last read it from the database.
#[derive(Default)]
pub(crate) struct ClusterView {
    /// Every host's row by its id, including this host and the hosts that have gone.
    pub nodes: BTreeMap<String, NodeRecord>,
    /// A counter for each topic that hosts cache, such as "keys". The database raises it at each change.
    pub revisions: BTreeMap<String, i64>,
}

/// Fills in the parts of this host's report that change as it works.
type ReportFiller = Box<dyn Fn(&mut Report) + Send + Sync>;

/// This host, as a member of its cluster.
pub struct Cluster {
    /// This host's id.
    pub node: String,
    pub settings: ClusterSettings,
    pub host_lease: Arc<HostLease>,
    /// The host that was last seen to own each sandbox or session. An entry may be out of date.
    pub owners: Cache<ForwardTarget, String>,
    pub(crate) view: watch::Sender<ClusterView>,
    /// The phase that this host reports. A change makes the heartbeat renew the lease at once.
    phase: watch::Sender<Phase>,
    report_filler: OnceLock<ReportFiller>,
    /// Since when this host has held its lease without a lapse.
    lease_held_since: Mutex<Instant>,
    /// When a connection to each of these hosts last failed.
    unreachable_at: Mutex<BTreeMap<String, Instant>>,
    /// The functions whose queues this host has yet to notify the cluster about.
    outgoing_queue_notices: FunctionSet,
    /// The functions whose queues this host has been notified about.
    incoming_queue_notices: FunctionSet,
    /// Has the heartbeat read the view again without delay.
    refresh_view: Notify,
    /// This is cancelled once the lease has been given up, which stops the cluster's background loops.
    has_left: CancellationToken,
}

/// Returns the parts of this host's report that never change. A host that runs alone has a report too.
pub(crate) fn own_report(name: Option<String>, address: String) -> Report {
    let name = name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into());
    Report { name, address, version: env!("CARGO_PKG_VERSION").into(), ..Report::default() }
}

impl Cluster {
    fn new(node: String, settings: ClusterSettings, host_lease: Arc<HostLease>) -> Self {
        Self {
            node,
            settings,
            host_lease,
            owners: Cache::new(MAX_CACHED_OWNERS),
            view: Default::default(),
            phase: watch::Sender::new(Phase::Starting),
            report_filler: OnceLock::new(),
            lease_held_since: Mutex::new(Instant::now()),
            unreachable_at: Mutex::default(),
            outgoing_queue_notices: FunctionSet::default(),
            incoming_queue_notices: FunctionSet::default(),
            refresh_view: Notify::new(),
            has_left: CancellationToken::new(),
        }
    }

    /// Tells the other hosts that this host takes work. `fill_report` is called before each renewal of the lease.
    pub(crate) fn begin_serving(&self, fill_report: impl Fn(&mut Report) + Send + Sync + 'static) {
        let _ = self.report_filler.set(Box::new(fill_report));
        self.phase.send_replace(Phase::Up);
    }

    /// Tells the other hosts to send this host no new work.
    pub(crate) fn begin_stopping(&self) {
        self.phase.send_replace(Phase::Stopping);
    }

    /// Gives up the lease, so that other hosts can at once take over what this host still owns. Call this only when
    /// none of its sandboxes is running.
    pub(crate) async fn leave(&self) {
        self.phase.send_replace(Phase::Stopped);
        // If the database does not answer, the lease expires by itself, so a longer wait would gain nothing.
        let timeout = self.host_lease.remaining().min(self.settings.lease);
        let _ = tokio::time::timeout(timeout, self.has_left.cancelled()).await;
    }

    pub fn is_stopping(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Stopping | Phase::Stopped)
    }

    /// Returns whether this host is shedding its work, because it is stopping or the operator has drained it.
    pub fn is_draining(&self) -> bool {
        self.is_stopping() || self.view.borrow().nodes.get(&self.node).is_some_and(|own| own.is_drained)
    }

    /// Fails if this host has been without a lease for longer than the `grace` setting. The keys and functions that it
    /// has in memory are then too old to trust.
    pub fn check_grace(&self) -> Result<()> {
        if self.host_lease.expired_for() <= self.settings.grace {
            return Ok(());
        }
        let grace = humantime::format_duration(self.settings.grace);
        Err(Code::Unavailable.because(format!("this host has not reached the database for over {grace}")))
    }

    /// Returns whether this host may try to take over sandboxes from `node`. The database still checks that the lease
    /// of `node` has expired.
    ///
    /// After an outage of the database, every host's lease has expired. So a host takes nothing until it has held its
    /// own lease for a full period, which gives the others time to renew. A host that has stopped needs no such time.
    pub(crate) fn may_take_from(&self, node: &str) -> bool {
        let has_stopped = self.view.borrow().nodes.get(node).is_some_and(|node| node.phase == Phase::Stopped);
        self.host_lease.is_held() && (has_stopped || self.lease_held_since.lock().elapsed() >= self.settings.lease)
    }

    /// Returns the cached owner of a sandbox or session. An owner that no longer takes work is not returned, because it
    /// may be about to close its connections.
    pub async fn known_owner(&self, target: &ForwardTarget) -> Option<String> {
        let owner = self.owners.get(target).await?;
        let takes_work = self.view.borrow().nodes.get(&owner).is_some_and(NodeRecord::takes_work);
        takes_work.then_some(owner)
    }

    /// Returns the `HOST:PORT` at which `node` listens for other hosts.
    pub fn address_of(&self, node: &str) -> Option<String> {
        self.view.borrow().nodes.get(node).map(|node| node.report.address.clone())
    }

    /// Waits until the view shows that `node` has no lease.
    pub async fn wait_until_lost(&self, node: &str) {
        let is_lost = |view: &ClusterView| view.nodes.get(node).is_none_or(|node| !node.is_alive());
        let _ = self.view.subscribe().wait_for(is_lost).await;
    }
}
