//! Sends callbacks: the outcomes of queued calls, and the events of subscriptions.
//!
//! The database gets a callback in the transaction of the change that it reports. One task on each host then claims
//! those that are due, in rounds like those of a function's worker. It is not that worker, because an event such as the
//! loss of a sandbox need not belong to a function.

mod post;
mod subscriptions;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::CallbackOutcome;
use hearth_fair::{FairSemaphore, Share};
use hearth_model::clock;
use tokio::task::JoinSet;

use super::Triggers;
use crate::error::Result;

/// How many callbacks a host sends at once. One org gets at most half of these.
const MAX_ATTEMPTS: usize = 128;
/// How often the database is asked for callbacks that other hosts have added or abandoned.
const POLL_INTERVAL_MILLIS: i64 = 10_000;
/// The pause after a round that has written. Without it, a host would spin while another has locked all that is due.
const DELAY_AFTER_WRITE: Duration = Duration::from_millis(20);
const DELAY_AFTER_FAILED_ROUND: Duration = Duration::from_secs(1);

/// The state of the task that sends this host's callbacks.
pub(super) struct CallbackSender {
    triggers: Arc<Triggers>,
    slots: FairSemaphore,
    attempts: JoinSet<CallbackOutcome>,
    /// The outcomes that no round has recorded yet.
    ended: Vec<CallbackOutcome>,
}

impl CallbackSender {
    /// Sends callbacks as they come due. Never returns.
    pub async fn run(triggers: Arc<Triggers>) {
        let slots = FairSemaphore::new(MAX_ATTEMPTS, Share::Half);
        let mut sender = Self { triggers, slots, attempts: JoinSet::new(), ended: Vec::new() };
        loop {
            match sender.run_round().await {
                Ok(pause) => sender.wait_for_work(pause).await,
                // The functions' workers report a database that fails.
                Err(_) => tokio::time::sleep(DELAY_AFTER_FAILED_ROUND).await,
            }
        }
    }

    /// Records the attempts that have ended, and begins those that are due. Returns how long the next round may wait.
    async fn run_round(&mut self) -> Result<Duration> {
        let db = &self.triggers.db;
        let now = clock::now();
        let mut pause_millis = POLL_INTERVAL_MILLIS;
        let mut free_slots = HashMap::new();
        for (org, due_at) in db.next_callbacks().await? {
            if due_at > now {
                pause_millis = pause_millis.min(due_at - now);
                continue;
            }
            // An org that gets no slot is looked at again when an attempt ends.
            let slots: Vec<_> = std::iter::from_fn(|| self.slots.try_acquire(&org)).collect();
            if !slots.is_empty() {
                free_slots.insert(org, slots);
            }
        }
        if free_slots.is_empty() && self.ended.is_empty() {
            return Ok(Duration::from_millis(pause_millis as u64));
        }

        let wanted: Vec<_> = free_slots.iter().map(|(org, slots)| (org.clone(), slots.len())).collect();
        let claims = db.exchange_callbacks(&self.ended, &wanted, now).await?;
        self.ended.clear();
        for claim in claims {
            let slot = free_slots.get_mut(&claim.org).and_then(Vec::pop);
            let triggers = self.triggers.clone();
            self.attempts.spawn(async move {
                let _slot = slot;
                triggers.attempt_callback(claim).await
            });
        }
        // This round has changed what is due next, so another has to look.
        Ok(DELAY_AFTER_WRITE)
    }

    /// Waits until a callback is added, an attempt ends, or `pause` is over. An attempt that has panicked is not
    /// recorded, so it is made again when its lease ends.
    async fn wait_for_work(&mut self, pause: Duration) {
        tokio::select! {
            () = self.triggers.db.new_callbacks() => {}
            Some(joined) = self.attempts.join_next() => self.ended.extend(joined),
            () = tokio::time::sleep(pause) => {}
        }
        while let Some(joined) = self.attempts.try_join_next() {
            self.ended.extend(joined);
        }
    }
}
