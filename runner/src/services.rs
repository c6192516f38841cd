//! What functions, sandboxes and builds all need of the server.

use std::sync::Arc;
use std::time::Duration;

use hearth_fair::{FairSemaphore, Share};
use hearth_pool::{Claim, Host, MemoryLease, Quota, format_size};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::cluster::Cluster;
use crate::db::{DEFAULT_ORG, Db, Quotas};
use crate::egress::Egress;
use crate::error::{Code, Error, Result};
use crate::failpoint::hurried;
use crate::storage::Storage;

const MAX_REBUILDS: usize = 8;
const ROOM_TIMEOUT: Duration = Duration::from_secs(60);
/// The memory of a sandbox that starts from nothing, until it has been measured.
const FIRST_ESTIMATE: u64 = 32 << 20;

pub struct Services {
    pub db: Db,
    pub storage: Storage,
    pub host: Arc<Host>,
    pub egress: Arc<Egress>,
    /// A rebuild of a base snapshot holds one, as its sandbox is outside the memory budget.
    pub rebuilds: FairSemaphore,
    /// `None` for a host alone.
    pub cluster: Option<Arc<Cluster>>,
    /// Tasks that never end by themselves end with this, once the host has closed.
    pub closing: CancellationToken,
    tasks: TaskTracker,
    executor: Handle,
}

impl Services {
    pub fn new(db: Db, storage: Storage, host: Arc<Host>, egress: Arc<Egress>, cluster: Option<Arc<Cluster>>) -> Self {
        let orgs = egress.orgs.clone();
        host.enforce_quotas(move |org| {
            let Quotas { sandboxes, memory, .. } = orgs.quotas(org);
            Quota { sandboxes, memory }
        });
        let free_space = storage.free_space.clone();
        host.share_disk(move |org| if org == DEFAULT_ORG { None } else { free_space.bytes().ok() });
        Self {
            db,
            storage,
            host,
            egress,
            rebuilds: FairSemaphore::new(MAX_REBUILDS, Share::Half),
            cluster,
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
            executor: Handle::current(),
        }
    }

    /// Of the runtime and the guest that new sandboxes get.
    pub fn build(&self) -> &str {
        &self.host.runtime().fingerprint().build
    }

    /// Fails with an errand if new work is for another host.
    pub fn check_open(&self) -> Result<()> {
        self.cluster.as_ref().map_or(Ok(()), |cluster| cluster.check_open())
    }

    /// For what would add to the store. What exists can always be saved.
    pub async fn check_storage(&self, org: &str) -> Result<()> {
        match self.egress.orgs.quotas(org).storage {
            Some(quota) if self.db.stored_bytes(org).await?.unsigned_abs() >= quota => Err(Code::TooLarge.because(format!(
                "the org has used its `storage` quota of {}; delete sandboxes, snapshots, functions or templates, or ask the operator",
                format_size(quota)
            ))),
            _ => Ok(()),
        }
    }

    /// Fails for a sandbox that could not start even if its org had no other.
    pub fn check_fit(&self, org: &str, memory: u64) -> Result<()> {
        match self.egress.orgs.quotas(org).memory.filter(|&quota| memory > quota).map(format_size) {
            Some(quota) => Err(Code::Overloaded.because(format!(
                "a sandbox of {} can never fit the org's `memory` quota of {quota}; lower `memory`, or ask the operator",
                format_size(memory)
            ))),
            None => Ok(()),
        }
    }

    /// Waits until the org's quota and the host's memory have room for a sandbox outside any pool.
    pub async fn await_room(&self, claim: Claim, estimate: Option<u64>) -> Result<Arc<MemoryLease>> {
        let org = claim.org.clone();
        self.check_fit(&org, claim.memory)?;
        let room = MemoryLease::await_room(&self.host, claim, estimate.unwrap_or(FIRST_ESTIMATE));
        let room = tokio::time::timeout(hurried(ROOM_TIMEOUT), room).await.map_err(|_| {
            let limit = format_size(self.host.memory().1);
            Code::Overloaded.because(format!(
                "busy sandboxes hold all of the host's {limit}; try again, or raise the server's `limits.memory`"
            ))
        })?;
        room.ok_or_else(|| self.over_quota(&org))
    }

    pub fn over_quota(&self, org: &str) -> Error {
        let Quotas { sandboxes, memory, .. } = self.egress.orgs.quotas(org);
        let sandboxes = sandboxes.map(|count| format!("{count} live sandboxes"));
        let quotas: Vec<_> =
            sandboxes.into_iter().chain(memory.map(|bytes| format!("{} of `memory`", format_size(bytes)))).collect();
        Code::Overloaded.because(format!(
            "busy sandboxes hold the org's quota of {}; let some end, or ask the operator",
            quotas.join(" and ")
        ))
    }

    pub fn start_collecting(self: &Arc<Self>) {
        let services = self.clone();
        self.detach(
            self.closing.clone().run_until_cancelled_owned(async move { services.storage.keep_collecting().await }),
        );
    }

    /// Runs `work` to its end on the main runtime, even if whoever asked for it leaves.
    pub fn detach<T: Send + 'static>(
        &self,
        work: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.tasks.spawn_on(work, &self.executor)
    }

    /// Runs to its end even if the caller leaves, so that nothing is left half made.
    pub async fn see_through<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.detach(work).await.unwrap_or_else(|error| Err(Code::Unavailable.because(error)))
    }

    /// Without sandboxes, deploys and rebuilds soon fail and clear up after themselves.
    pub async fn close(&self) {
        self.host.close().await;
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.db.close().await;
    }
}
