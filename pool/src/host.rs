//! This module holds what all sandboxes of one host share: the runtime, the memory budget, the disk shares, the queue
//! of starts and the background tasks. The methods that start sandboxes are in `launch` and `base_snapshot`.

use std::collections::HashMap;
use std::sync::Arc;

use hearth_fair::{FairSemaphore, Share};
use hearth_runtime::{Instance, Runtime};
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::budget::{Budget, Quota, QuotaUsage};
use crate::core_plan::CorePlan;
use crate::disk_share::DiskShares;
use crate::host_load::HostLoad;
use crate::start_queue::StartQueue;

/// The part of the available memory that sandboxes may use by default, in tenths.
const DEFAULT_MEMORY_TENTHS: u64 = 8;
/// How many sandboxes of a host may overrun their `memory` at once.
const MAX_OVERRUNS: usize = 2;

/// The machine on which sandboxes run. A server has one.
pub struct Host {
    pub(crate) runtime: Box<dyn Runtime>,
    /// This host's name, which is recorded as the owner of each sandbox.
    pub(crate) node: String,
    pub(crate) cores: usize,
    pub(crate) core_plan: Arc<CorePlan>,
    pub(crate) load: HostLoad,
    pub(crate) start_queue: StartQueue,
    pub(crate) budget: Budget,
    /// Bounds the sandboxes that are over their `memory` while a process of theirs is being killed.
    pub(crate) overruns: FairSemaphore,
    pub(crate) disk_shares: Arc<DiskShares>,
    /// The token that `close` cancels.
    pub(crate) closing: CancellationToken,
    tasks: TaskTracker,
    /// The tokio runtime on which `tasks` run.
    pub(crate) executor: Handle,
}

impl Host {
    /// Creates the host. `memory` is the limit for all sandboxes together, and defaults to 80% of the available memory.
    ///
    /// The sandboxes' tasks will run on the current tokio runtime, whichever thread starts a sandbox.
    pub fn open(runtime: Box<dyn Runtime>, node: String, memory: Option<u64>) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let memory_limit = memory.unwrap_or_else(|| runtime.available_memory() / 10 * DEFAULT_MEMORY_TENTHS);
        Arc::new(Self {
            runtime,
            node,
            cores,
            core_plan: CorePlan::new(&hearth_runtime::host_cores()),
            load: HostLoad::new(cores),
            start_queue: StartQueue::new(cores),
            budget: Budget::new(memory_limit),
            overruns: FairSemaphore::new(MAX_OVERRUNS, Share::Half),
            disk_shares: Arc::default(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
            executor: Handle::current(),
        })
    }

    /// Finds the sandboxes that an earlier server left running. Returns, by id, those whose id `is_wanted` accepts, and
    /// destroys the others. Call this before starting any sandbox.
    pub async fn sweep(
        &self,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<HashMap<String, Box<dyn Instance>>, hearth_runtime::Error> {
        let mut wanted = HashMap::new();
        for orphan in self.runtime.adopt().await? {
            let sandbox = orphan.identity().id.clone();
            if is_wanted(&sandbox) {
                wanted.insert(sandbox, orphan);
                continue;
            }
            match orphan.destroy().await {
                Ok(()) => tracing::info!(sandbox, "cleared a sandbox that an earlier server left"),
                Err(error) => tracing::warn!(sandbox, "a sandbox that an earlier server left remains: {error}"),
            }
        }
        Ok(wanted)
    }

    pub fn runtime(&self) -> &dyn Runtime {
        &*self.runtime
    }

    /// Returns the bytes of memory that all sandboxes use, and then their limit.
    pub fn memory(&self) -> (u64, u64) {
        (self.budget.used(), self.budget.limit)
    }

    /// Sets the function that gives an org's quota. It is called before each start of a sandbox, so quotas may change.
    /// Only the first call of this method has an effect.
    pub fn enforce_quotas(&self, quota_of: impl Fn(&str) -> Quota + Send + Sync + 'static) {
        let _ = self.budget.quota_of.set(Box::new(quota_of));
    }

    /// Limits the files of each org's live sandboxes to the free space that `free_bytes` reports for that org. An org
    /// for which it returns `None` has no such limit. Only the first call of this method has an effect.
    pub fn share_disk(&self, free_bytes: impl Fn(&str) -> Option<u64> + Send + Sync + 'static) {
        let _ = self.disk_shares.free_bytes.set(Box::new(free_bytes));
    }

    /// Returns what an org's sandboxes take of this host.
    pub fn quota_usage(&self, org: &str) -> QuotaUsage {
        self.budget.quota_usage(org)
    }

    /// Returns whether more sandboxes are to be started than the CPU can start at once.
    pub fn has_waiting_starts(&self) -> bool {
        self.start_queue.has_backlog()
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_cancelled()
    }

    /// Runs a task on the host's tokio runtime. `close` waits for all such tasks.
    pub(crate) fn spawn<T: Send + 'static>(&self, task: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.tasks.spawn_on(task, &self.executor)
    }

    /// Wraps `work` so that its timers belong to the host's tokio runtime, whichever runtime polls it. The host can
    /// then finish work that a caller began, even after the caller's runtime has shut down.
    pub(crate) fn with_own_timers<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let executor = self.executor.clone();
        let mut work = Box::pin(work);
        std::future::poll_fn(move |context| {
            let _entered = executor.enter();
            work.as_mut().poll(context)
        })
    }

    /// Refuses new sandboxes, freezes the kept sandboxes and destroys all others. Returns when that is done.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.runtime.close().await;
    }
}
