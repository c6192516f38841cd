//! Sends callbacks: the outcomes of queued calls, and the events of subscriptions.
//!
//! The database gets a callback in the transaction of the change that it reports. One task on each host then claims
//! those that are due, in rounds like those of a function's worker. It is not that worker, because an event such as the
//! loss of a sandbox need not belong to a function.

mod post;
mod slots;
mod subscriptions;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{CallbackLane, CallbackOutcome};
use hearth_model::clock;
use tokio::task::{self, JoinError, JoinSet};

use super::Triggers;
use crate::error::Result;

/// How often the database is asked for callbacks that other hosts have added or abandoned.
const POLL_INTERVAL_MILLIS: i64 = 10_000;
/// The pause after a round that has written. Without it, a host would spin while another has locked all that is due.
const DELAY_AFTER_WRITE: Duration = Duration::from_millis(20);
const DELAY_AFTER_FAILED_ROUND: Duration = Duration::from_secs(1);

/// The state of the task that sends this host's callbacks.
pub(super) struct CallbackSender {
    triggers: Arc<Triggers>,
    attempts: JoinSet<CallbackOutcome>,
    /// The lane of each task in `attempts`.
    running: HashMap<task::Id, CallbackLane>,
    /// The outcomes that no round has recorded yet.
    ended: Vec<CallbackOutcome>,
}

impl CallbackSender {
    /// Sends callbacks as they come due. Never returns.
    pub async fn run(triggers: Arc<Triggers>) {
        let mut sender = Self { triggers, attempts: JoinSet::new(), running: HashMap::new(), ended: Vec::new() };
        let mut is_failing = false;
        loop {
            let outcome = sender.run_round().await;
            let was_failing = std::mem::replace(&mut is_failing, outcome.is_err());
            match outcome {
                Ok(pause) => sender.wait_for_work(pause).await,
                Err(error) => {
                    if !was_failing {
                        tracing::warn!("callbacks and events are held up: {error}");
                    }
                    tokio::time::sleep(DELAY_AFTER_FAILED_ROUND).await;
                }
            }
        }
    }

    /// Records the attempts that have ended, and begins those that are due. Returns how long the next round may wait.
    async fn run_round(&mut self) -> Result<Duration> {
        let db = &self.triggers.db;
        let lanes = db.next_callbacks().await?;
        let now = clock::now();
        let mut pause_millis = POLL_INTERVAL_MILLIS;
        let mut due = Vec::new();
        for (lane, due_at) in lanes {
            if due_at <= now {
                due.push(lane);
            } else {
                pause_millis = pause_millis.min(due_at - now);
            }
        }
        // A lane that gets no slot is looked at again when an attempt ends.
        let wanted = slots::share(&due, self.running.values());
        if wanted.is_empty() && self.ended.is_empty() {
            return Ok(Duration::from_millis(pause_millis as u64));
        }

        let claims = db.exchange_callbacks(&self.ended, &wanted, now).await?;
        self.ended.clear();
        for claim in claims {
            let lane = claim.lane.clone();
            let triggers = self.triggers.clone();
            let task = self.attempts.spawn(async move { triggers.attempt_callback(claim).await });
            self.running.insert(task.id(), lane);
        }
        // This round has changed what is due next, so another has to look.
        Ok(DELAY_AFTER_WRITE)
    }

    /// Waits until a callback is added, an attempt ends, or `pause` is over.
    async fn wait_for_work(&mut self, pause: Duration) {
        tokio::select! {
            () = self.triggers.db.new_callbacks() => {}
            Some(joined) = self.attempts.join_next_with_id() => self.on_attempt_ended(joined),
            () = tokio::time::sleep(pause) => {}
        }
        while let Some(joined) = self.attempts.try_join_next_with_id() {
            self.on_attempt_ended(joined);
        }
    }

    /// An attempt that has panicked is not recorded, so it is made again when its lease ends.
    fn on_attempt_ended(&mut self, joined: std::result::Result<(task::Id, CallbackOutcome), JoinError>) {
        self.running.remove(&joined.as_ref().map_or_else(JoinError::id, |(task_id, _)| *task_id));
        self.ended.extend(joined.map(|(_, outcome)| outcome));
    }
}
