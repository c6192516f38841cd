//! The task that works through one function's queue.
//!
//! The worker sleeps until a request arrives, an attempt ends or an invocation comes due. It then runs a round: one
//! transaction that deals with everything that has happened since the last round.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{Admission, AttemptResult, Claim, InvocationKind, NEVER, NewInvocation, Outcome, Queue};
use hearth_model::{FunctionKey, clock};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};
use tokio::task::{self, JoinError, JoinSet};
use tokio_util::sync::CancellationToken;
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::attempt::Attempt;
use super::{Triggers, outcome};
use crate::error::{Code, Error, Result};
use crate::failpoint;
use crate::functions::Function;

/// How many requests may wait for a round to store them.
const INBOX_CAPACITY: usize = 4096;
/// A round takes no more requests from the inbox once it has this many, or this many bytes of them.
const MAX_BATCH_REQUESTS: usize = 512;
const MAX_BATCH_BYTES: i64 = 8 << 20;
const MAX_POOL_ATTEMPTS: usize = 256;
const MAX_SESSION_ATTEMPTS: usize = 16;
/// The total size of the requests that one function's running attempts may hold in memory.
const MAX_LOADED_BYTES_PER_FUNCTION: usize = 64 << 20;
const RENEW_INTERVAL_MILLIS: i64 = 10_000;
const MAX_SLEEP_MILLIS: i64 = 24 * 3_600_000;
const DELAY_AFTER_FAILED_ROUND: Duration = Duration::from_secs(1);
/// Invocations that name a session are claimed and limited separately from those that run in the pool.
const KINDS: [InvocationKind; 2] = [InvocationKind::Pool, InvocationKind::Sessions];
/// A time in the past. In `due_at`, it makes the next round ask the database what is due.
const IMMEDIATELY: i64 = 0;

/// Asks a worker to store an invocation.
pub(super) struct EnqueueRequest {
    pub invocation: NewInvocation,
    /// Gets the result once the round has ended.
    pub reply: oneshot::Sender<Result<Admission>>,
}

/// Controls a running [`QueueWorker`].
#[derive(Clone)]
pub(super) struct WorkerHandle {
    pub inbox: mpsc::Sender<EnqueueRequest>,
    /// Has the worker ask the database what is due.
    pub wake: Arc<Notify>,
    /// Stops the worker and its attempts.
    pub stop: CancellationToken,
}

impl WorkerHandle {
    pub fn is_running(&self) -> bool {
        !self.inbox.is_closed()
    }
}

/// An invocation that this worker has claimed.
struct ClaimedAttempt {
    claim: Claim,
    /// Makes [`Triggers::drain`] wait for this attempt.
    drain_token: TaskTrackerToken,
}

/// The state of one function's worker task.
pub(super) struct QueueWorker {
    triggers: Arc<Triggers>,
    key: FunctionKey,
    inbox: mpsc::Receiver<EnqueueRequest>,
    wake: Arc<Notify>,
    attempt_tasks: JoinSet<Outcome>,
    /// The claim of each task in `attempt_tasks`.
    running: HashMap<task::Id, ClaimedAttempt>,
    /// The outcomes that no round has recorded yet.
    ended: Vec<Outcome>,
    /// The drain tokens of the attempts in `ended`.
    ended_tokens: Vec<TaskTrackerToken>,
    /// Has one permit for each byte of [`MAX_LOADED_BYTES_PER_FUNCTION`].
    loaded_bytes: Arc<Semaphore>,
    /// For each kind of invocation, the time before which nothing is due, as far as this host knows.
    due_at: [i64; KINDS.len()],
    /// The same for the delayed calls.
    delayed_due_at: i64,
    /// When the claims in `running` must next be renewed.
    renew_at: i64,
}

impl QueueWorker {
    /// Starts a worker, which runs until it is stopped or its function is removed.
    pub fn spawn(triggers: &Arc<Triggers>, function: &FunctionKey) -> WorkerHandle {
        let (sender, receiver) = mpsc::channel(INBOX_CAPACITY);
        let handle = WorkerHandle { inbox: sender, wake: Arc::default(), stop: triggers.halted.child_token() };
        let worker = Self {
            triggers: triggers.clone(),
            key: function.clone(),
            inbox: receiver,
            wake: handle.wake.clone(),
            attempt_tasks: JoinSet::new(),
            running: HashMap::new(),
            ended: Vec::new(),
            ended_tokens: Vec::new(),
            loaded_bytes: Arc::new(Semaphore::new(MAX_LOADED_BYTES_PER_FUNCTION)),
            due_at: [IMMEDIATELY; KINDS.len()],
            delayed_due_at: IMMEDIATELY,
            renew_at: IMMEDIATELY,
        };
        triggers.tasks.spawn(handle.stop.clone().run_until_cancelled_owned(Box::pin(worker.run())));
        handle
    }

    async fn run(mut self) {
        while let Ok(function) = self.triggers.functions.get(&self.key) {
            let mut arrivals = Vec::new();
            let mut replies = Vec::new();
            for request in self.wait_for_work(&function).await {
                arrivals.push(request.invocation);
                replies.push(request.reply);
            }

            // The function may have been removed or replaced during the wait.
            let Ok(function) = self.triggers.functions.get(&self.key) else { return };
            match self.run_round(&function, &arrivals).await {
                Ok(admissions) => {
                    for (reply, admission) in replies.into_iter().zip(admissions) {
                        let _ = reply.send(Ok(admission));
                    }
                }
                Err(error) => {
                    let error = self.report_failed_round(&function, error);
                    for reply in replies {
                        let _ = reply.send(Err(error.clone()));
                    }
                    tokio::time::sleep(DELAY_AFTER_FAILED_ROUND).await;
                    self.forget_due_times();
                }
            }
        }
    }

    /// Makes the next round ask the database what is due.
    fn forget_due_times(&mut self) {
        self.due_at.fill(IMMEDIATELY);
        self.delayed_due_at = IMMEDIATELY;
    }

    /// Logs why a round failed, and returns the error for the senders of its requests. That error omits the cause,
    /// because a sender may be a stranger.
    fn report_failed_round(&self, function: &Function, error: Error) -> Error {
        let is_function_removed = error.code() == Code::NotFound;
        if is_function_removed {
            return error;
        }
        if function.telemetry.may_warn() {
            tracing::warn!(org = self.key.org, function = self.key.name, "the queue stands still: {error}");
        }
        Code::Unavailable.because("the request could not be stored; send it again")
    }

    /// Returns how many more attempts of this `kind` may start.
    fn free_slots(&self, function: &Function, kind: InvocationKind) -> usize {
        if !self.triggers.may_start_attempts(&self.key) {
            return 0;
        }
        let settings = &function.current_version().record.settings;
        let slots = match kind {
            // Half of the pool is left for synchronous callers.
            InvocationKind::Pool => (settings.max * settings.concurrency / 2).clamp(1, MAX_POOL_ATTEMPTS),
            InvocationKind::Sessions => MAX_SESSION_ATTEMPTS,
            InvocationKind::Delayed => 0,
        };
        let used = self.running.values().filter(|attempt| attempt.claim.kind() == kind).count();
        slots.saturating_sub(used)
    }

    /// Returns how long the worker may sleep if no request arrives and no attempt ends.
    fn time_until_next_round(&self, function: &Function) -> Duration {
        if !self.ended.is_empty() {
            return Duration::ZERO;
        }
        let renew_at = if self.running.is_empty() { NEVER } else { self.renew_at };
        let mut next_round_at = renew_at.min(self.delayed_due_at);
        for kind in KINDS {
            if self.free_slots(function, kind) > 0 {
                next_round_at = next_round_at.min(self.due_at[kind as usize]);
            }
        }
        Duration::from_millis((next_round_at - clock::now()).clamp(0, MAX_SLEEP_MILLIS) as u64)
    }

    /// Waits until a round has something to do. Returns the requests that the round is to store.
    async fn wait_for_work(&mut self, function: &Function) -> Vec<EnqueueRequest> {
        let sleep_for = self.time_until_next_round(function);
        let mut requests = Vec::new();
        tokio::select! {
            biased;
            () = self.wake.notified() => self.forget_due_times(),
            Some(request) = self.inbox.recv() => requests.push(request),
            Some(joined) = self.attempt_tasks.join_next_with_id() => self.on_attempt_ended(joined, function),
            () = tokio::time::sleep(sleep_for) => {}
        }

        // Whatever else is ready shares the round's commit.
        let mut bytes = 0;
        while requests.len() < MAX_BATCH_REQUESTS
            && bytes < MAX_BATCH_BYTES
            && let Ok(request) = self.inbox.try_recv()
        {
            bytes += request.invocation.request.bytes();
            requests.push(request);
        }
        while let Some(joined) = self.attempt_tasks.try_join_next_with_id() {
            self.on_attempt_ended(joined, function);
        }
        requests
    }

    /// Moves an attempt from `running` to `ended`. A task that panicked counts as a failed attempt.
    fn on_attempt_ended(&mut self, joined: std::result::Result<(task::Id, Outcome), JoinError>, function: &Function) {
        let task_id = match &joined {
            Ok((task_id, _)) => *task_id,
            Err(error) => error.id(),
        };
        let Some(ClaimedAttempt { claim, drain_token }) = self.running.remove(&task_id) else { return };
        self.due_at[claim.kind() as usize] = IMMEDIATELY;

        let outcome = match joined {
            Ok((_, outcome)) => outcome,
            Err(error) => outcome::conclude(function, claim, Err(Code::Unavailable.because(error)), None),
        };
        self.ended.push(outcome);
        self.ended_tokens.push(drain_token);
    }

    /// Runs one round, and returns an admission for each of `arrivals`. If the round fails, `ended` is left for the
    /// next round to record.
    async fn run_round(&mut self, function: &Arc<Function>, arrivals: &[NewInvocation]) -> Result<Vec<Admission>> {
        let Some(mut queue) = self.triggers.db.queue(&self.key, clock::now).await? else {
            return Err(Code::NotFound.because("the function has been removed"));
        };
        let now = queue.now;
        // This comes first, so that a call that is due gets its place in its session before those that arrive now.
        let has_released = self.release_due_calls(&mut queue).await?;
        let admissions = queue.admit(arrivals).await?;
        queue.record_outcomes(&self.ended).await?;

        let must_renew = now >= self.renew_at;
        if must_renew {
            for attempt in self.running.values() {
                queue.renew(&attempt.claim).await?;
            }
        }

        for invocation in arrivals {
            match invocation.kind_at(now) {
                InvocationKind::Delayed => {
                    self.delayed_due_at = self.delayed_due_at.min(invocation.delayed_until.unwrap_or(NEVER))
                }
                kind => self.due_at[kind as usize] = IMMEDIATELY,
            }
        }
        let claimed = self.claim_due(&mut queue, function).await?;
        if !arrivals.is_empty() {
            failpoint::reach("queue-written").await?;
        }
        queue.commit().await?;

        if has_released || arrivals.len() > claimed.len() || self.ended.iter().any(may_leave_work) {
            self.triggers.notify_other_hosts(&self.key);
        }
        if must_renew {
            self.renew_at = now + RENEW_INTERVAL_MILLIS;
        }
        self.ended.clear();
        self.ended_tokens.clear();
        for attempt in claimed {
            self.start_attempt(function, attempt);
        }
        Ok(admissions)
    }

    /// Queues the delayed calls whose time has come, and returns whether there were any.
    async fn release_due_calls(&mut self, queue: &mut Queue) -> Result<bool> {
        if self.delayed_due_at > queue.now {
            return Ok(false);
        }
        let has_released = queue.release_due_calls().await?;
        self.delayed_due_at = queue.next_due(InvocationKind::Delayed).await?;
        // Another host may just have released calls that only this host can run.
        self.due_at.fill(IMMEDIATELY);
        Ok(has_released)
    }

    /// Claims as many due invocations as each kind has free slots.
    async fn claim_due(&mut self, queue: &mut Queue, function: &Function) -> Result<Vec<ClaimedAttempt>> {
        let mut claimed = Vec::new();
        for kind in KINDS {
            let free_slots = self.free_slots(function, kind);
            if free_slots == 0 || self.due_at[kind as usize] > queue.now {
                continue;
            }
            let claims = queue.claim(kind, free_slots).await?;
            let is_nothing_else_due = claims.len() < free_slots;
            if is_nothing_else_due {
                self.due_at[kind as usize] = queue.next_due(kind).await?;
            }
            for claim in claims {
                claimed.push(ClaimedAttempt { claim, drain_token: self.triggers.unrecorded_attempts.token() });
            }
        }
        Ok(claimed)
    }

    fn start_attempt(&mut self, function: &Arc<Function>, claimed: ClaimedAttempt) {
        let attempt =
            Attempt { triggers: self.triggers.clone(), function: function.clone(), claim: claimed.claim.clone() };
        let task = self.attempt_tasks.spawn(attempt.run(self.loaded_bytes.clone()));
        self.running.insert(task.id(), claimed);
    }
}

/// Returns whether an attempt may have left work for another host: a retry, or the next invocation of its session.
fn may_leave_work(outcome: &Outcome) -> bool {
    outcome.result != AttemptResult::Succeeded || !outcome.claim.session.is_empty()
}
