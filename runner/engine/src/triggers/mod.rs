//! Invocations that nobody waits for: asynchronous calls, webhooks and schedules. All pass through one durable queue.

mod attempt;
mod event;
mod schedules;
mod signature;
mod webhooks;
mod worker;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{
    Admission, Backlog, BacklogLimit, Db, InvocationRecord, InvocationState, Message, MessageKind, NewInvocation,
};
use hearth_fair::{FairSemaphore, Share};
use hearth_model::{FunctionKey, clock};
use hearth_pool::format_size;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

pub use self::webhooks::{Delivered, Delivery};
use self::worker::{Arrival, QueueWorker};
use crate::cluster::Cluster;
use crate::error::{Code, Error, Result};
use crate::functions::Functions;
use crate::invoke::Invoker;
use crate::sandboxes::Sandboxes;
use crate::secrets::Secrets;
use crate::services::Services;
use crate::tasks::Tasks;

/// GitHub's largest event.
pub const MAX_BODY_BYTES: u64 = 25 << 20;
const MAX_BACKLOG_BYTES: i64 = 4 << 30;
/// Of the requests that are in attempts at once, for all functions together.
const MAX_ATTEMPT_BYTES: usize = 512 << 20;
/// Requests that may wait for one function's next commit.
const MAX_ARRIVING: usize = 4096;
const SUCCESS_KEPT_MILLIS: i64 = 7 * 24 * 3_600_000;
/// For what other hosts have queued or left.
const LOOK_EVERY: Duration = Duration::from_secs(10);
const MEASURE_TIMEOUT: Duration = Duration::from_secs(2);
const FORGET_EVERY: Duration = Duration::from_secs(60);
/// How long attempts under way may take after SIGTERM.
const DRAIN: Duration = Duration::from_secs(30);

/// The way to a function's clerk.
#[derive(Clone)]
struct WorkerHandle {
    inbox: mpsc::Sender<Arrival>,
    bell: Arc<Notify>,
    /// Ends the clerk and its attempts.
    dismissal: CancellationToken,
}

pub struct Triggers {
    functions: Arc<Functions>,
    sandboxes: Arc<Sandboxes>,
    invoker: Arc<Invoker>,
    db: Db,
    secrets: Arc<Secrets>,
    cluster: Option<Arc<Cluster>>,
    tasks: Tasks,
    desks: Mutex<HashMap<FunctionKey, WorkerHandle>>,
    /// Functions that are being removed, for which nothing is begun.
    leaving: Mutex<Vec<FunctionKey>>,
    pub room: BacklogLimit,
    attempt_bytes: FairSemaphore,
    /// No more attempts or ticks are begun.
    draining: CancellationToken,
    /// Has a token for each attempt, until its outcome is recorded.
    attempts: TaskTracker,
    halted: CancellationToken,
}

impl Triggers {
    /// `backlog` bounds each function's invocations that are unfinished or failed.
    pub(crate) async fn open(
        services: &Services,
        functions: Arc<Functions>,
        sandboxes: Arc<Sandboxes>,
        invoker: Arc<Invoker>,
        backlog: i64,
    ) -> Result<Arc<Self>> {
        let all = Arc::new(Self {
            halted: services.tasks.closing.child_token(),
            functions,
            sandboxes,
            invoker,
            db: services.db.clone(),
            secrets: services.secrets.clone(),
            cluster: services.cluster.clone(),
            tasks: services.tasks.clone(),
            desks: Mutex::default(),
            leaving: Mutex::default(),
            room: BacklogLimit { count: backlog, bytes: MAX_BACKLOG_BYTES },
            attempt_bytes: FairSemaphore::new(MAX_ATTEMPT_BYTES, Share::Half),
            draining: CancellationToken::new(),
            attempts: TaskTracker::new(),
        });
        for (function, _) in all.db.backlogs().await?.into_iter().filter(|(_, backlog)| backlog.running > 0) {
            if let Some(mut queue) = all.db.queue(&function, clock::now).await? {
                queue.release_own().await?;
                queue.commit().await?;
            }
        }
        let chores = all.clone();
        let chores =
            async move { tokio::join!(chores.keep_looking(), chores.keep_forgetting(), chores.keep_ticking()) };
        all.tasks.spawn(all.draining.clone().run_until_cancelled_owned(chores));
        Ok(all)
    }

    fn desk(self: &Arc<Self>, function: &FunctionKey) -> WorkerHandle {
        let mut desks = self.desks.lock();
        if let Some(desk) = desks.get(function).filter(|desk| !desk.inbox.is_closed()) {
            return desk.clone();
        }
        let (inbox, arrivals) = mpsc::channel(MAX_ARRIVING);
        let desk = WorkerHandle { inbox, bell: Arc::default(), dismissal: self.halted.child_token() };
        let clerk = QueueWorker::new(self.clone(), function.clone(), arrivals, desk.bell.clone());
        self.tasks.spawn(desk.dismissal.clone().run_until_cancelled_owned(Box::pin(clerk.run())));
        desks.retain(|_, desk| !desk.inbox.is_closed());
        desks.insert(function.clone(), desk.clone());
        desk
    }

    /// Returns once it is on disk, with its id and whether it has been queued now.
    pub async fn enqueue(self: &Arc<Self>, function: &FunctionKey, new: NewInvocation) -> Result<(String, bool)> {
        let (reply, answer) = oneshot::channel();
        let room = new.limit;
        if let Err(mpsc::error::TrySendError::Full(_)) = self.desk(function).inbox.try_send((new, reply)) {
            return Err(Code::Overloaded.because("requests arrive faster than the database takes them; try again"));
        }
        let gone = |_| Err(Code::Unavailable.because("the function is being removed, or the server is stopping"));
        match answer.await.unwrap_or_else(gone)? {
            Admission::Queued(id) => Ok((id, true)),
            Admission::Known(id) => Ok((id, false)),
            Admission::Full => Err(Code::Overloaded.because(format!(
                "the function's backlog is full, at {} invocations or {}; failed ones count until they are retried or removed",
                room.count,
                format_size(room.bytes as u64)
            ))),
        }
    }

    pub async fn get(&self, org: &str, id: &str) -> Result<InvocationRecord> {
        self.db.invocation(org, id).await?.ok_or_else(|| missing(id))
    }

    /// Returns the invocation, or `None` if it has been removed or forgotten.
    pub async fn find(&self, org: &str, id: &str) -> Result<Option<InvocationRecord>> {
        Ok(self.db.invocation(org, id).await?)
    }

    /// Returns up to `limit` ids of the functions' invocations that are in one of `states`, beginning after `after`.
    pub async fn ids(
        &self,
        functions: &[FunctionKey],
        states: &[InvocationState],
        after: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        Ok(self.db.invocation_ids(functions, states, after, limit).await?)
    }

    /// Returns an invocation's stored request, which is kept until it has succeeded.
    pub async fn request(&self, id: &str) -> Result<Option<Message>> {
        Ok(self.db.message(id, MessageKind::Request, i32::MAX).await?)
    }

    /// Returns an invocation's last response, with at most `body_bytes` of its body.
    pub async fn response(&self, id: &str, body_bytes: i32) -> Result<Option<Message>> {
        Ok(self.db.message(id, MessageKind::Response, body_bytes).await?)
    }

    /// Returns the id of the session's oldest unfinished invocation, which all its others wait for.
    pub async fn first_of_session(&self, function: &FunctionKey, session: &str) -> Result<Option<String>> {
        Ok(self.db.first_of_session(function, session).await?)
    }

    pub async fn backlog(&self, function: &FunctionKey) -> Result<Backlog> {
        Ok(self.db.backlog(function).await?)
    }

    pub async fn retry(self: &Arc<Self>, org: &str, id: &str) -> Result<()> {
        match self.change(org, id, async |queue| queue.retry(id).await).await? {
            InvocationState::Running => Err(Code::Conflict.because("it is running; wait for that attempt to end")),
            InvocationState::Succeeded => Err(Code::Conflict.because("it has succeeded, and its request is not kept")),
            InvocationState::Queued | InvocationState::Failed => Ok(()),
        }
    }

    pub async fn remove(self: &Arc<Self>, org: &str, id: &str) -> Result<()> {
        match self.change(org, id, async |queue| queue.remove(id).await).await? {
            InvocationState::Running => Err(Code::Conflict.because("it is running; wait for that attempt to end")),
            _ => Ok(()),
        }
    }

    async fn change(
        self: &Arc<Self>,
        org: &str,
        id: &str,
        change: impl AsyncFnOnce(&mut hearth_db::Queue) -> hearth_db::Result<Option<InvocationState>>,
    ) -> Result<InvocationState> {
        let function = self.get(org, id).await?.function;
        let mut queue = self.db.queue(&function, clock::now).await?.ok_or_else(|| missing(id))?;
        let state = change(&mut queue).await?.ok_or_else(|| missing(id))?;
        queue.commit().await?;
        self.look_at(&function);
        self.tell_others(&function);
        Ok(state)
    }

    /// With `force`, also its sessions, and the invocations that are unfinished or failed.
    pub async fn remove_function(self: &Arc<Self>, function: FunctionKey, force: bool) -> Result<()> {
        let all = self.clone();
        let remove = async move {
            // Its attempts would make new sessions as fast as those are deleted.
            if force {
                all.leaving.lock().push(function.clone());
                all.desks.lock().remove(&function).inspect(|desk| desk.dismissal.cancel());
            }
            let outcome = all.sandboxes.remove_function(function.clone(), force).await;
            all.leaving.lock().retain(|other| *other != function);
            outcome
        };
        self.tasks.run_detached(remove).await
    }

    /// Sets the gauges of each function's backlog. They stay as they are while the database does not answer.
    pub async fn measure(&self) {
        let Ok(Ok(backlogs)) = tokio::time::timeout(MEASURE_TIMEOUT, self.db.backlogs()).await else { return };
        for (function, backlog) in backlogs {
            let Ok(function) = self.functions.get(&function) else { continue };
            let metrics = &function.telemetry.metrics;
            for (state, count) in [("queued", backlog.queued), ("running", backlog.running), ("failed", backlog.failed)]
            {
                metrics.backlog.with_label_values(&[state]).set(count);
            }
            metrics.backlog_age.set(backlog.since.map_or(0, |since| (clock::now() - since).max(0) / 1000));
        }
    }

    fn may_begin(&self, function: &FunctionKey) -> bool {
        let is_drained = self.cluster.as_ref().is_some_and(|cluster| cluster.is_draining());
        !self.draining.is_cancelled() && !is_drained && !self.leaving.lock().contains(function)
    }

    pub fn look_at(self: &Arc<Self>, function: &FunctionKey) {
        if self.functions.get(function).is_ok() {
            self.desk(function).bell.notify_one();
        }
    }

    /// For invocations that are due, and that this host may not get to.
    fn tell_others(&self, function: &FunctionKey) {
        self.cluster.iter().for_each(|cluster| cluster.ring_for(function));
    }

    async fn keep_looking(self: &Arc<Self>) {
        loop {
            for (function, backlog) in self.db.backlogs().await.unwrap_or_default() {
                if backlog.since.is_some() {
                    self.look_at(&function);
                }
            }
            tokio::time::sleep(LOOK_EVERY).await;
        }
    }

    async fn keep_forgetting(&self) {
        loop {
            for (function, _) in self.db.backlogs().await.unwrap_or_default() {
                while let Ok(true) = self.db.delete_old_successes(&function, clock::now() - SUCCESS_KEPT_MILLIS).await {
                }
            }
            tokio::time::sleep(FORGET_EVERY).await;
        }
    }

    /// Begins no more attempts, and waits for those under way. Requests are still queued.
    pub async fn drain(&self) {
        self.draining.cancel();
        self.attempts.close();
        let _ = tokio::time::timeout(DRAIN, self.attempts.wait()).await;
    }

    /// The next start takes up what is cut off here.
    pub fn halt(&self) {
        self.draining.cancel();
        self.halted.cancel();
    }
}

fn missing(id: &str) -> Error {
    Code::NotFound.because(format!(
        "there is no invocation {id:?}; synchronous calls are not recorded, and one that has succeeded is kept for 7 days"
    ))
}
