//! The durable queue for invocations that no caller waits for: asynchronous calls, webhook deliveries and scheduled
//! runs.
//!
//! # How the queue works
//!
//! The queue lives in the database. Each function has one worker task on each host, which works in rounds. A round is
//! one transaction that stores the requests that have arrived, records the attempts that have ended, and claims the
//! invocations that are due. All of these share one sync to disk, so a busier queue pays less for each invocation.
//!
//! An invocation takes these steps:
//!
//! 1. [`Triggers::enqueue`] hands the request to the function's worker, and returns once a round has stored it. A
//!    delivery first passes the checks in `webhooks`. A tick skips this step: `schedules` stores it directly.
//! 2. A round claims the invocation (`worker`), and starts a task that sends the request to a sandbox (`attempt`).
//! 3. The result decides whether the invocation has succeeded, has failed or is tried again (`outcome`). The next round
//!    records that decision.
//! 4. If the invocation has ended and has a callback, that round adds the callback, and `callbacks` sends it.
//!
//! A delayed call waits between steps 1 and 2. The worker sleeps until the earliest is due, and a round then queues it.
//!
//! Hosts can share the queue, because each transaction first locks the function's row. A claim lasts for 30 s, and its
//! worker renews it every 10 s, so the claims of a dead host expire. An outcome counts only if its attempt is still the
//! latest. In a session, only the oldest unfinished invocation is ever due, which keeps the session's events in order.

mod attempt;
mod callbacks;
mod describe;
mod event;
mod invocations;
mod maintenance;
mod outcome;
mod schedules;
mod signature;
mod webhooks;
mod worker;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{Admission, BacklogLimit, Db, InvocationKind, NewInvocation};
use hearth_fair::{FairSemaphore, Share};
use hearth_model::{FunctionKey, clock};
use hearth_pool::format_size;
use parking_lot::Mutex;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::callbacks::CallbackSender;
pub use self::describe::{InvocationInfo, encode_body};
pub use self::webhooks::{Delivered, Delivery};
use self::worker::{EnqueueRequest, QueueWorker, WorkerHandle};
use crate::cluster::Cluster;
use crate::egress::Egress;
use crate::error::{Code, Result};
use crate::functions::Functions;
use crate::invoke::Invoker;
use crate::sandboxes::Sandboxes;
use crate::secrets::Secrets;
use crate::services::Services;
use crate::tasks::Tasks;

/// The largest body that can be queued. GitHub's largest event has this size.
pub const MAX_BODY_BYTES: u64 = 25 << 20;
const MAX_BACKLOG_BYTES: i64 = 4 << 30;
/// The total size of the requests that running attempts may hold in memory, over all functions.
const MAX_LOADED_BYTES_PER_HOST: usize = 512 << 20;
/// How long a server that is stopping waits for running attempts.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(30);

/// This host's side of the queue: its workers, and the operations on queued invocations.
pub struct Triggers {
    functions: Arc<Functions>,
    sandboxes: Arc<Sandboxes>,
    invoker: Arc<Invoker>,
    db: Db,
    secrets: Arc<Secrets>,
    egress: Arc<Egress>,
    cluster: Option<Arc<Cluster>>,
    tasks: Tasks,
    workers: Mutex<HashMap<FunctionKey, WorkerHandle>>,
    /// The functions that are being removed by force. No attempt starts for them.
    being_removed: Mutex<Vec<FunctionKey>>,
    /// How much each function's backlog may hold.
    pub backlog_limit: BacklogLimit,
    /// Shares [`MAX_LOADED_BYTES_PER_HOST`] among the orgs.
    loaded_bytes: FairSemaphore,
    /// Once this is cancelled, no attempt starts and no schedule ticks.
    draining: CancellationToken,
    /// Holds a token for each attempt, from its claim until its outcome is recorded.
    unrecorded_attempts: TaskTracker,
    /// Cancelling this stops all workers, together with their attempts.
    halted: CancellationToken,
}

impl Triggers {
    /// Starts the queue. `max_backlog` limits how many unfinished or failed invocations each function may have.
    pub(crate) async fn open(
        services: &Services,
        functions: Arc<Functions>,
        sandboxes: Arc<Sandboxes>,
        invoker: Arc<Invoker>,
        max_backlog: i64,
    ) -> Result<Arc<Self>> {
        let triggers = Arc::new(Self {
            functions,
            sandboxes,
            invoker,
            db: services.db.clone(),
            secrets: services.secrets.clone(),
            egress: services.egress.clone(),
            cluster: services.cluster.clone(),
            tasks: services.tasks.clone(),
            workers: Mutex::default(),
            being_removed: Mutex::default(),
            backlog_limit: BacklogLimit { count: max_backlog, bytes: MAX_BACKLOG_BYTES },
            loaded_bytes: FairSemaphore::new(MAX_LOADED_BYTES_PER_HOST, Share::Half),
            draining: CancellationToken::new(),
            unrecorded_attempts: TaskTracker::new(),
            halted: services.tasks.closing.child_token(),
        });
        triggers.release_stale_claims().await?;
        triggers.tasks.spawn(triggers.draining.clone().run_until_cancelled_owned(triggers.clone().run_loops()));
        triggers.tasks.spawn_until_closing(CallbackSender::run(triggers.clone()));
        Ok(triggers)
    }

    async fn run_loops(self: Arc<Self>) {
        tokio::join!(
            self.poll_backlogs(),
            self.delete_old_records(),
            self.run_schedules(),
            self.retry_after_upgrades()
        );
    }

    /// Queues an invocation, and waits until it is on disk.
    ///
    /// Returns its id, and whether this call queued it. A duplicate of an earlier invocation gets that one's id.
    pub async fn enqueue(
        self: &Arc<Self>,
        function: &FunctionKey,
        invocation: NewInvocation,
    ) -> Result<(String, bool)> {
        let limit = invocation.limit;
        let is_delayed = invocation.kind_at(clock::now()) == InvocationKind::Delayed;
        let (reply, admission) = oneshot::channel();
        // If the worker has stopped, the request is dropped here, and the wait below fails.
        if let Err(TrySendError::Full(_)) = self.worker(function).inbox.try_send(EnqueueRequest { invocation, reply }) {
            return Err(Code::Overloaded.because("requests arrive faster than the database takes them; try again"));
        }
        let Ok(admission) = admission.await else {
            return Err(Code::Unavailable.because("the function is being removed, or the server is stopping"));
        };

        match admission? {
            Admission::Queued(id) => Ok((id, true)),
            Admission::Known(id) => Ok((id, false)),
            Admission::SessionDeleted => Err(Code::NotFound.because("the session has been deleted")),
            Admission::Full if is_delayed => Err(Code::Overloaded.because(format!(
                "the function's delayed calls, or its backlog, have reached {} invocations or {}; remove some, or ask the operator",
                limit.count,
                format_size(limit.bytes as u64)
            ))),
            Admission::Full => Err(Code::Overloaded.because(format!(
                "the function's backlog is full, at {} invocations or {}; failed ones count until they are retried or removed",
                limit.count,
                format_size(limit.bytes as u64)
            ))),
        }
    }

    /// Returns the function's worker, and starts one if none is running.
    fn worker(self: &Arc<Self>, function: &FunctionKey) -> WorkerHandle {
        let mut workers = self.workers.lock();
        if let Some(worker) = workers.get(function)
            && worker.is_running()
        {
            return worker.clone();
        }
        let worker = QueueWorker::spawn(self, function);
        workers.retain(|_, other| other.is_running());
        workers.insert(function.clone(), worker.clone());
        worker
    }

    /// Has this host's worker check the function's queue for invocations that are due.
    pub(crate) fn wake_worker(self: &Arc<Self>, function: &FunctionKey) {
        if self.functions.get(function).is_ok() {
            self.worker(function).wake.notify_one();
        }
    }

    /// Has the other hosts check the function's queue, because it may hold due invocations that this host will not run.
    fn notify_other_hosts(&self, function: &FunctionKey) {
        if let Some(cluster) = &self.cluster {
            cluster.notify_queue(function);
        }
    }

    fn may_start_attempts(&self, function: &FunctionKey) -> bool {
        let is_host_draining = self.cluster.as_ref().is_some_and(|cluster| cluster.is_draining());
        !self.draining.is_cancelled() && !is_host_draining && !self.being_removed.lock().contains(function)
    }

    /// Removes a function. With `force`, also removes its sessions and its unfinished or failed invocations.
    pub(crate) async fn remove_function(self: &Arc<Self>, function: FunctionKey, force: bool) -> Result<()> {
        let triggers = self.clone();
        let remove = async move {
            // The worker stops first, or its attempts would create sessions as fast as the removal deletes them.
            if force {
                triggers.being_removed.lock().push(function.clone());
                if let Some(worker) = triggers.workers.lock().remove(&function) {
                    worker.stop.cancel();
                }
            }
            let result = triggers.sandboxes.remove_function(function.clone(), force).await;
            // Only this removal's own entry goes, because another forced removal of the function may still be running.
            let mut being_removed = triggers.being_removed.lock();
            if force && let Some(index) = being_removed.iter().position(|other| *other == function) {
                being_removed.swap_remove(index);
            }
            result
        };
        self.tasks.run_detached(remove).await
    }

    /// Stops starting attempts, and waits up to [`DRAIN_TIMEOUT`] for the running ones. The schedules and the queue's
    /// upkeep stop too. New requests are still queued.
    pub(crate) async fn drain(&self) {
        self.draining.cancel();
        self.unrecorded_attempts.close();
        let _ = tokio::time::timeout(DRAIN_TIMEOUT, self.unrecorded_attempts.wait()).await;
    }

    /// Stops all workers at once. The attempts that this cuts off run again after the server's next start.
    pub(crate) fn halt(&self) {
        self.draining.cancel();
        self.halted.cancel();
    }
}
