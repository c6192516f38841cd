//! The queue's upkeep: recovers after a restart, finds work that no worker was told of, deletes old invocations and
//! updates the gauges.

use std::sync::Arc;
use std::time::Duration;

use hearth_model::clock;

use super::Triggers;
use crate::error::Result;

const POLL_INTERVAL: Duration = Duration::from_secs(10);
/// A worker is told of a delayed call at least this long before it is due. That is more than [`POLL_INTERVAL`].
const DELAY_NOTICE_MILLIS: i64 = 30_000;
const CLEANUP_INTERVAL: Duration = Duration::from_secs(60);
/// How long an invocation is kept after it has succeeded.
const SUCCESS_RETENTION_MILLIS: i64 = 7 * 24 * 3_600_000;
/// How long a scrape of the metrics waits for the database.
const GAUGES_TIMEOUT: Duration = Duration::from_secs(2);

impl Triggers {
    /// Releases the claims that this host held before it restarted, so that its invocations and callbacks need not wait
    /// for them to expire.
    pub(super) async fn release_stale_claims(&self) -> Result<()> {
        for (function, backlog) in self.db.backlogs().await? {
            if backlog.running > 0
                && let Some(mut queue) = self.db.queue(&function, clock::now).await?
            {
                queue.release_own().await?;
                queue.commit().await?;
            }
        }
        Ok(self.db.release_own_callbacks(clock::now()).await?)
    }

    /// Regularly wakes the worker of each function that has unfinished invocations, or a delayed call that is soon due.
    /// This finds what other hosts have queued or abandoned, and what a change of the clock has made due.
    pub(super) async fn poll_backlogs(self: &Arc<Self>) {
        loop {
            for (function, backlog) in self.db.backlogs().await.unwrap_or_default() {
                let has_unfinished = backlog.since.is_some();
                let has_call_due_soon =
                    backlog.next_delayed_at.is_some_and(|at| at < clock::now() + DELAY_NOTICE_MILLIS);
                if has_unfinished || has_call_due_soon {
                    self.wake_worker(&function);
                }
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Regularly deletes the invocations that succeeded more than [`SUCCESS_RETENTION_MILLIS`] ago, and the
    /// events for which a subscription has no room.
    pub(super) async fn delete_old_records(&self) {
        loop {
            for (function, _) in self.db.backlogs().await.unwrap_or_default() {
                // Each call deletes one batch, and returns whether more may be left.
                while let Ok(true) =
                    self.db.delete_old_successes(&function, clock::now() - SUCCESS_RETENTION_MILLIS).await
                {
                }
            }
            self.trim_events().await;
            tokio::time::sleep(CLEANUP_INTERVAL).await;
        }
    }

    /// Sets the gauges of each function's backlog. They keep their values while the database does not answer.
    pub(crate) async fn update_gauges(&self) {
        let Ok(Ok(backlogs)) = tokio::time::timeout(GAUGES_TIMEOUT, self.db.backlogs()).await else { return };
        for (function, backlog) in backlogs {
            let Ok(function) = self.functions.get(&function) else { continue };
            let metrics = &function.telemetry.metrics;
            metrics.backlog.with_label_values(&["delayed"]).set(backlog.delayed);
            metrics.backlog.with_label_values(&["queued"]).set(backlog.queued);
            metrics.backlog.with_label_values(&["running"]).set(backlog.running);
            metrics.backlog.with_label_values(&["failed"]).set(backlog.failed);

            let oldest_age_millis = backlog.since.map_or(0, |since| (clock::now() - since).max(0));
            metrics.backlog_age.set(oldest_age_millis / 1000);
        }
    }
}
