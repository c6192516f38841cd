//! One task for each function's queue. Each of its rounds is one commit, for all that has arrived, ended or come due.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{Admission, Claim, InvocationKind, NEVER, NewInvocation, Outcome};
use hearth_model::{FunctionKey, clock};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};
use tokio::task::{Id, JoinError, JoinSet};
use tokio_util::task::task_tracker::TaskTrackerToken;

use super::Triggers;
use super::attempt::{self, Attempt};
use crate::error::{Code, Result};
use crate::failpoint;
use crate::functions::Function;

const MAX_BATCH: usize = 512;
const MAX_BATCH_BYTES: i64 = 8 << 20;
const MAX_IN_POOL: usize = 256;
const MAX_IN_SESSIONS: usize = 16;
/// Of the requests that are in attempts at once.
const MAX_LOADED_BYTES: usize = 64 << 20;
const RENEW_EVERY_MILLIS: i64 = 10_000;
const AFTER_FAILURE: Duration = Duration::from_secs(1);
const LANES: [InvocationKind; 2] = [InvocationKind::Pool, InvocationKind::Sessions];

pub type Arrival = (NewInvocation, oneshot::Sender<Result<Admission>>);

pub struct QueueWorker {
    all: Arc<Triggers>,
    key: FunctionKey,
    inbox: mpsc::Receiver<Arrival>,
    bell: Arc<Notify>,
    tasks: JoinSet<Outcome>,
    running: HashMap<Id, (Claim, TaskTrackerToken)>,
    /// Not recorded yet.
    ended: Vec<Outcome>,
    ended_tokens: Vec<TaskTrackerToken>,
    loaded: Arc<Semaphore>,
    /// For each lane: nothing is due before this, as far as this host knows.
    due_at: [i64; 2],
    renew_at: i64,
}

impl QueueWorker {
    pub fn new(all: Arc<Triggers>, key: FunctionKey, inbox: mpsc::Receiver<Arrival>, bell: Arc<Notify>) -> Self {
        let (tasks, running, ended, ended_tokens, due_at, renew_at) = Default::default();
        let loaded = Arc::new(Semaphore::new(MAX_LOADED_BYTES));
        Self { all, key, inbox, bell, tasks, running, ended, ended_tokens, loaded, due_at, renew_at }
    }

    /// Until the function is gone.
    pub async fn run(mut self) {
        while let Ok(function) = self.all.functions.get(&self.key) {
            let (arrivals, replies): (Vec<_>, Vec<_>) = self.gather(&function).await.into_iter().unzip();
            let Ok(function) = self.all.functions.get(&self.key) else { return };
            match self.round(&function, &arrivals).await {
                Ok(admissions) => replies.into_iter().zip(admissions).for_each(|(reply, it)| drop(reply.send(Ok(it)))),
                Err(error) => {
                    if error.code() != Code::NotFound && function.telemetry.may_warn() {
                        tracing::warn!(org = self.key.org, function = self.key.name, "the queue stands still: {error}");
                    }
                    // Senders may be strangers.
                    let failed = || Code::Unavailable.because("the request could not be stored; send it again");
                    let refusal = Some(error).filter(|error| error.code() == Code::NotFound).unwrap_or_else(failed);
                    replies.into_iter().for_each(|reply| drop(reply.send(Err(refusal.clone()))));
                    tokio::time::sleep(AFTER_FAILURE).await;
                    self.due_at = [0; 2];
                }
            }
        }
    }

    /// How many more attempts may begin. Half of the pool is left to synchronous callers.
    fn room(&self, function: &Function, lane: InvocationKind) -> usize {
        let settings = &function.current_version().record.settings;
        let share = match lane {
            _ if !self.all.may_begin(&self.key) => 0,
            InvocationKind::Pool => (settings.max * settings.concurrency / 2).clamp(1, MAX_IN_POOL),
            InvocationKind::Sessions => MAX_IN_SESSIONS,
        };
        share.saturating_sub(self.running.values().filter(|(claim, _)| claim.kind() == lane).count())
    }

    /// Waits until there is work for a round.
    async fn gather(&mut self, function: &Function) -> Vec<Arrival> {
        let due =
            LANES.into_iter().filter(|&lane| self.room(function, lane) > 0).map(|lane| self.due_at[lane as usize]);
        let alarm = due.chain((!self.running.is_empty()).then_some(self.renew_at)).min().unwrap_or(NEVER);
        let wait = if self.ended.is_empty() { (alarm - clock::now()).clamp(0, 86_400_000) } else { 0 };
        let mut arrivals = Vec::new();
        tokio::select! {
            biased;
            () = self.bell.notified() => self.due_at = [0; 2],
            Some(arrival) = self.inbox.recv() => arrivals.push(arrival),
            Some(end) = self.tasks.join_next_with_id() => self.note(end, function),
            () = tokio::time::sleep(Duration::from_millis(wait as u64)) => {}
        }
        let mut bytes = 0;
        while arrivals.len() < MAX_BATCH
            && bytes < MAX_BATCH_BYTES
            && let Ok(arrival) = self.inbox.try_recv()
        {
            bytes += arrival.0.request.bytes();
            arrivals.push(arrival);
        }
        while let Some(end) = self.tasks.try_join_next_with_id() {
            self.note(end, function);
        }
        arrivals
    }

    fn note(&mut self, end: std::result::Result<(Id, Outcome), JoinError>, function: &Function) {
        let Some((claim, token)) = self.running.remove(&end.as_ref().map_or_else(JoinError::id, |(id, _)| *id)) else {
            return;
        };
        self.due_at[claim.kind() as usize] = 0;
        let lost = |error| attempt::judge(function, claim, Err(Code::Unavailable.because(error)), None);
        self.ended.push(end.map_or_else(lost, |(_, outcome)| outcome));
        self.ended_tokens.push(token);
    }

    async fn round(&mut self, function: &Arc<Function>, arrivals: &[NewInvocation]) -> Result<Vec<Admission>> {
        let gone = || Code::NotFound.because("the function has been removed");
        let mut queue = self.all.db.queue(&self.key, clock::now).await?.ok_or_else(gone)?;
        let admissions = queue.admit(arrivals).await?;
        queue.record_outcomes(&self.ended).await?;
        let renews = queue.now >= self.renew_at;
        if renews {
            for (claim, _) in self.running.values() {
                queue.renew(claim).await?;
            }
        }
        arrivals.iter().for_each(|new| self.due_at[usize::from(!new.session.is_empty())] = 0);
        let mut claims = Vec::new();
        let now = queue.now;
        for lane in LANES {
            let room = self.room(function, lane);
            if room > 0 && self.due_at[lane as usize] <= now {
                let taken = queue.claim(lane, room).await?;
                if taken.len() < room {
                    self.due_at[lane as usize] = queue.next_due(lane).await?;
                }
                claims.extend(taken.into_iter().map(|claim| (claim, self.all.attempts.token())));
            }
        }
        if !arrivals.is_empty() {
            failpoint::reach("queue-written").await?;
        }
        queue.commit().await?;

        let is_unfinished =
            |ended: &Outcome| ended.result != hearth_db::AttemptResult::Succeeded || !ended.claim.session.is_empty();
        if arrivals.len() > claims.len() || self.ended.iter().any(is_unfinished) {
            self.all.tell_others(&self.key);
        }
        if renews {
            self.renew_at = now + RENEW_EVERY_MILLIS;
        }
        self.ended.clear();
        self.ended_tokens.clear();
        for (claim, token) in claims {
            let attempt = Attempt { all: self.all.clone(), function: function.clone(), claim: claim.clone() };
            self.running.insert(self.tasks.spawn(attempt.run(self.loaded.clone())).id(), (claim, token));
        }
        Ok(admissions)
    }
}
