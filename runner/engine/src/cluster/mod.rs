//! This host among others: its lease, what it knows of them, and which of them gets work that it cannot do itself.

pub mod address;
mod heartbeat;
mod host_lease;
pub mod tls;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hearth_db::{NodeRecord, Phase, Report};
use hearth_model::FunctionKey;
use hearth_model::config::ClusterSettings;
use hearth_runtime::Fingerprint;
use moka::future::Cache;
use parking_lot::Mutex;
use rand::seq::IndexedRandom;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::host_lease::HostLease;
use crate::error::{Code, ForwardTarget, Result};

const MAX_KNOWN_OWNERS: u64 = 100_000;
/// After it has refused a connection.
const SHUNNED_FOR: Duration = Duration::from_secs(2);

/// The database, as it was last read.
#[derive(Default)]
pub struct View {
    pub nodes: BTreeMap<String, NodeRecord>,
    pub(crate) revisions: BTreeMap<String, i64>,
}

type Reporter = Box<dyn Fn(&mut Report) + Send + Sync>;

pub struct Cluster {
    pub node: String,
    pub settings: ClusterSettings,
    pub host_lease: Arc<HostLease>,
    pub view: watch::Sender<View>,
    /// The nodes that were last seen to own sandboxes and sessions.
    pub owners: Cache<ForwardTarget, String>,
    phase: watch::Sender<Phase>,
    reporter: OnceLock<Reporter>,
    /// Since when it has had its lease without a break.
    steady_since: Mutex<Instant>,
    unreachable: Mutex<BTreeMap<String, Instant>>,
    /// Queues that this host has yet to ring for, and those that were rung for.
    to_ring: Mailbox,
    pub(crate) rung: Mailbox,
    look_now: Notify,
    has_left: CancellationToken,
}

/// Holds each function at most once.
#[derive(Default)]
pub(crate) struct Mailbox(Mutex<BTreeSet<FunctionKey>>, Notify);

impl Mailbox {
    fn post(&self, function: FunctionKey) {
        self.0.lock().insert(function);
        self.1.notify_one();
    }

    pub(crate) async fn collect(&self) -> BTreeSet<FunctionKey> {
        self.1.notified().await;
        std::mem::take(&mut self.0.lock())
    }
}

/// What every host says of itself, alone or not.
pub fn own_report(name: Option<String>, address: String) -> Report {
    let name = name.unwrap_or_else(|| rustix::system::uname().nodename().to_string_lossy().into());
    Report { name, address, version: env!("CARGO_PKG_VERSION").into(), ..Report::default() }
}

impl Cluster {
    fn new(node: String, settings: ClusterSettings, host_lease: Arc<HostLease>) -> Self {
        Self {
            node,
            settings,
            host_lease,
            view: Default::default(),
            owners: Cache::new(MAX_KNOWN_OWNERS),
            phase: watch::Sender::new(Phase::Starting),
            reporter: OnceLock::new(),
            steady_since: Mutex::new(Instant::now()),
            unreachable: Mutex::default(),
            to_ring: Mailbox::default(),
            rung: Mailbox::default(),
            look_now: Notify::new(),
            has_left: CancellationToken::new(),
        }
    }

    pub fn begin_serving(&self, reporter: impl Fn(&mut Report) + Send + Sync + 'static) {
        let _ = self.reporter.set(Box::new(reporter));
        self.phase.send_replace(Phase::Up);
    }

    pub fn begin_stopping(&self) {
        self.phase.send_replace(Phase::Stopping);
    }

    /// Gives up the lease, so that what this host still owns passes on at once. Nothing of its own may run any more.
    pub async fn leave(&self) {
        self.phase.send_replace(Phase::Stopped);
        let _ = tokio::time::timeout(self.host_lease.left().min(self.settings.lease), self.has_left.cancelled()).await;
    }

    pub fn is_stopping(&self) -> bool {
        matches!(*self.phase.borrow(), Phase::Stopping | Phase::Stopped)
    }

    pub fn is_draining(&self) -> bool {
        self.is_stopping() || self.view.borrow().nodes.get(&self.node).is_some_and(|own| own.is_drained)
    }

    /// Fails once the keys and functions in memory are too old to trust.
    pub fn check_grace(&self) -> Result<()> {
        if self.host_lease.overdue() <= self.settings.grace {
            return Ok(());
        }
        let grace = humantime::format_duration(self.settings.grace);
        Err(Code::Unavailable.because(format!("this host has not reached the database for over {grace}")))
    }

    /// When the database comes back, every lease is over. The others then get time to renew theirs.
    pub fn may_take_from(&self, node: &str) -> bool {
        let has_stopped = self.view.borrow().nodes.get(node).is_some_and(|node| node.phase == Phase::Stopped);
        self.host_lease.holds() && (has_stopped || self.steady_since.lock().elapsed() >= self.settings.lease)
    }

    pub fn shun(&self, node: &str) {
        let mut unreachable = self.unreachable.lock();
        unreachable.retain(|_, since| since.elapsed() < SHUNNED_FOR);
        unreachable.insert(node.into(), Instant::now());
    }

    /// One of the other hosts that take work and are `fit`. Of two picked at random, the one with more memory free, so
    /// that old figures do not send all work to one.
    fn choose(&self, is_fit: impl Fn(&Report) -> bool) -> Option<String> {
        let view = self.view.borrow();
        let unreachable = self.unreachable.lock();
        let answers = |node: &NodeRecord| unreachable.get(&node.id).is_none_or(|since| since.elapsed() >= SHUNNED_FOR);
        let others = view.nodes.values().filter(|node| node.id != self.node && node.takes_work() && answers(node));
        let fit: Vec<_> = others.filter(|node| is_fit(&node.report)).collect();
        let two = [(); 2].map(|()| fit.choose(&mut rand::rng()));
        let free = |report: &Report| report.memory_limit.saturating_sub(report.memory_used);
        two.into_iter().flatten().max_by_key(|node| free(&node.report)).map(|node| node.id.clone())
    }

    pub fn host_with_room(&self, function: Option<&FunctionKey>) -> Option<String> {
        let is_meant = |(org, name): &(String, String)| function.is_some_and(|it| (&it.org, &it.name) == (org, name));
        let with_room = self.choose(|report| !report.full.iter().any(is_meant));
        with_room.or_else(|| self.is_draining().then(|| self.choose(|_| true)).flatten())
    }

    /// For a sandbox whose memory `needs` such a host, and that takes about `bytes`.
    pub fn host_for(&self, needs: Option<&Fingerprint>, bytes: u64) -> Option<String> {
        self.choose(|report| {
            let can_restore = |needs: &Fingerprint| {
                // The store has the programs that the snapshot was taken with.
                let host = report.fingerprint.clone().map(|host| Fingerprint { build: needs.build.clone(), ..host });
                host.is_some_and(|host| needs.mismatch(&host).is_none())
            };
            needs.is_none_or(can_restore) && (bytes == 0 || report.memory_used + bytes <= report.memory_limit)
        })
    }

    /// Fails with an errand if this host is draining, and another can take the new work.
    pub fn check_open(&self) -> Result<()> {
        match self.is_draining() && self.host_with_room(None).is_some() {
            true => Err(ForwardTarget::HostWithRoom(None).into()),
            false => Ok(()),
        }
    }

    /// It is not trusted for a host that drains, which may be about to close its connections.
    pub async fn known_owner(&self, target: &ForwardTarget) -> Option<String> {
        let owner = self.owners.get(target).await?;
        self.view.borrow().nodes.get(&owner).is_some_and(NodeRecord::takes_work).then_some(owner)
    }

    pub fn address_of(&self, node: &str) -> Option<String> {
        self.view.borrow().nodes.get(node).map(|node| node.report.address.clone())
    }

    /// Returns once the node is seen without a lease.
    pub async fn loss_of(&self, node: &str) {
        let is_lost = |view: &View| view.nodes.get(node).is_none_or(|node| !node.is_alive());
        let _ = self.view.subscribe().wait_for(is_lost).await;
    }

    /// Has every host look at the function's queue.
    pub fn ring_for(&self, function: &FunctionKey) {
        self.to_ring.post(function.clone());
    }
}
