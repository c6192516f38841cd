//! What all sandboxes of one host share.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use hearth_runtime::{Instance, Runtime};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::budget::Budget;
use crate::disk_share::DiskShares;
use crate::starts::StartQueue;
use crate::{Held, Quota};

/// A layer or an image on disk, which stays there for as long as this is held.
pub type Pinned = Arc<dyn AsRef<Path> + Send + Sync>;

pub struct Host {
    pub(crate) runtime: Box<dyn Runtime>,
    pub(crate) node: String,
    pub(crate) starts: StartQueue,
    pub(crate) budget: Budget,
    pub(crate) disk_shares: Arc<DiskShares>,
    pub(crate) closing: CancellationToken,
    tasks: TaskTracker,
    executor: Handle,
}

impl Host {
    /// The sandboxes' tasks will run on the current tokio runtime, whichever thread asks for them. `memory` is for all
    /// sandboxes together, and defaults to 80% of what there is.
    pub fn open(runtime: Box<dyn Runtime>, node: String, memory: Option<u64>) -> Arc<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Arc::new(Self {
            budget: Budget::new(memory.unwrap_or_else(|| runtime.available_memory() / 10 * 8)),
            runtime,
            node,
            starts: StartQueue::new(cores),
            disk_shares: Arc::default(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
            executor: Handle::current(),
        })
    }

    /// Finds what an earlier server left, by id, and clears all that `is_wanted` does not name. Call it before any start.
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

    /// The memory that sandboxes hold, and the most that they may.
    pub fn memory(&self) -> (u64, u64) {
        (self.budget.used(), self.budget.limit)
    }

    /// It is asked at each start of a sandbox. Only the first call counts.
    pub fn enforce_quotas(&self, quota_of: impl Fn(&str) -> Quota + Send + Sync + 'static) {
        let _ = self.budget.quotas.set(Box::new(quota_of));
    }

    /// Keeps the files of each org's live sandboxes below what `free_bytes` says is free. An org for which it gives `None`
    /// has no such bound. Only the first call counts.
    pub fn share_disk(&self, free_bytes: impl Fn(&str) -> Option<u64> + Send + Sync + 'static) {
        let _ = self.disk_shares.free_bytes.set(Box::new(free_bytes));
    }

    pub fn held_by(&self, org: &str) -> Held {
        self.budget.held_by(org)
    }

    pub fn is_closing(&self) -> bool {
        self.closing.is_cancelled()
    }

    pub(crate) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> tokio::task::JoinHandle<T> {
        self.tasks.spawn_on(task, &self.executor)
    }

    /// For work that a caller's runtime begins and this one may finish, after the other has shut down.
    pub(crate) fn with_own_timers<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        let executor = self.executor.clone();
        let mut work = Box::pin(work);
        std::future::poll_fn(move |cx| {
            let _inside = executor.enter();
            work.as_mut().poll(cx)
        })
    }

    /// Refuses new sandboxes, destroys all that exist but the kept ones, which are left frozen, and returns when that is
    /// done.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        self.runtime.close().await;
    }
}
