//! Begins attempts and records their outcomes.
//!
//! A host holds each attempt by a lease. Once the lease has ended, any host may begin the next attempt, and the outcome
//! of the old attempt is ignored.

use serde_json::json;
use sqlx::{AssertSqlSafe, Row, query};

use super::{BatchStatement, NEVER, Queue, batches, function_query};
use crate::sandbox_records::Statement;
use crate::{EventType, InvocationState, Message, MessageKind, Result, Trigger};

/// How long an attempt belongs to its host unless the host renews the lease.
pub(crate) const LEASE_MILLIS: i64 = 30_000;

/// Where an invocation runs. Sessions use none of the pool's sandboxes, so the kinds are claimed separately and none
/// waits for another. The discriminant is stored in the column `in_session`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum InvocationKind {
    Pool = 0,
    Sessions = 1,
    /// A delayed call runs nowhere yet. It gets one of the other kinds when it is due.
    Delayed = 2,
}

impl InvocationKind {
    /// Returns the kind of a due invocation that has this session's name, which may be empty.
    pub fn of_session(session: &str) -> Self {
        if session.is_empty() { Self::Pool } else { Self::Sessions }
    }
}

/// An attempt that this host has begun.
#[derive(Debug, Clone)]
pub struct Claim {
    pub id: String,
    pub trigger: Trigger,
    /// The session's name, or an empty string if the attempt runs in the pool.
    pub session: String,
    /// The number of this attempt, counted from 1.
    pub attempt: i64,
    /// How many attempts failed before this attempt.
    pub failures: i64,
    /// The size that the request counts for in the function's backlog.
    pub bytes: i64,
    pub has_callback: bool,
}

impl Claim {
    pub fn kind(&self) -> InvocationKind {
        InvocationKind::of_session(&self.session)
    }
}

/// What becomes of an invocation after an attempt. Times are Unix milliseconds.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum AttemptResult {
    Succeeded,
    /// The attempt failed, and the invocation is not tried again.
    Failed,
    /// The attempt failed, and the next attempt is due at this time.
    RetryAt(i64),
    /// The invocation got no sandbox, so the attempt does not count. It is due again at this time.
    PutBackUntil(i64),
}

/// The columns that the end of an attempt changes, for an invocation or a callback.
pub(crate) struct RowAfterAttempt {
    state: InvocationState,
    attempts: i64,
    failures: i64,
    due_at: i64,
    ended_at: i64,
}

impl AttemptResult {
    /// Returns the columns after attempt number `attempt`, which followed this many `failures`.
    pub(crate) fn row_after(self, attempt: i64, failures: i64, now: i64) -> RowAfterAttempt {
        let (state, attempts, failures, due_at, ended_at) = match self {
            Self::Succeeded => (InvocationState::Succeeded, attempt, failures, NEVER, now),
            Self::Failed => (InvocationState::Failed, attempt, failures + 1, NEVER, now),
            Self::RetryAt(time) => (InvocationState::Queued, attempt, failures + 1, time, 0),
            Self::PutBackUntil(time) => (InvocationState::Queued, attempt - 1, failures, time, 0),
        };
        RowAfterAttempt { state, attempts, failures, due_at, ended_at }
    }
}

impl RowAfterAttempt {
    /// Binds the fields to `$1` to `$5`, and `error` to `$6`.
    pub fn bind_to<'q>(&self, update: Statement<'q>, error: &str) -> Statement<'q> {
        let update = update.bind(self.state.name()).bind(self.attempts).bind(self.failures);
        // PostgreSQL does not allow NUL in text.
        update.bind(self.due_at).bind(self.ended_at).bind(error.replace('\0', ""))
    }
}

/// Everything that is recorded about a finished attempt.
pub struct Outcome {
    pub claim: Claim,
    pub result: AttemptResult,
    /// Why the attempt failed, or empty if there is no failure to report.
    pub error: String,
    pub response: Option<Message>,
}

impl Queue {
    /// Returns a table and a condition for the unfinished invocations that this host may run. In a cluster, a session's
    /// invocations are left to the session's owner while that owner has its lease.
    ///
    /// The parameters are the function (`$1`, `$2`), the kind (`$3`) and this node (`$4`). The condition `$4 <> ''` is
    /// always true, and only gives both variants the same parameters.
    fn claimable_rows(&self, kind: InvocationKind) -> &'static str {
        match kind {
            InvocationKind::Sessions if self.is_shared => {
                "invocations i WHERE org = $1 AND function_name = $2 AND in_session = $3 AND ended_at = 0 AND NOT EXISTS
                     (SELECT 1 FROM sandboxes s JOIN nodes n ON n.id = s.owner WHERE s.org = $1 AND s.function_name = $2
                      AND s.session = i.session AND n.id <> $4 AND n.lease_until >= clock_millis())"
            }
            _ => "invocations WHERE org = $1 AND function_name = $2 AND in_session = $3 AND ended_at = 0 AND $4 <> ''",
        }
    }

    /// Begins attempts of up to `count` due invocations, and returns them in order of arrival. While an invocation
    /// runs, its `due_at` is the end of the lease, so it becomes due again if this host disappears.
    pub async fn claim(&mut self, kind: InvocationKind, count: usize) -> Result<Vec<Claim>> {
        let update = AssertSqlSafe(format!(
            "UPDATE invocations SET state = 'running', attempts = attempts + 1, owner = $4, due_at = $7
             WHERE id IN (SELECT id FROM {} AND due_at <= $5 ORDER BY due_at, arrival LIMIT $6)
             RETURNING id, trigger_kind, session, attempts, failures, bytes, arrival, callback",
            self.claimable_rows(kind)
        ));
        let update = function_query(&self.function, update).bind(kind as i64).bind(&self.node).bind(self.now);
        let update = update.bind(count as i64).bind(self.now + LEASE_MILLIS);
        let mut rows = update.fetch_all(&mut *self.transaction).await?;

        // `RETURNING` gives the rows in no particular order.
        rows.sort_by_key(|row| row.try_get::<i64, _>(6).ok());
        let claim = |row: &sqlx::any::AnyRow| {
            Ok(Claim {
                id: row.try_get(0)?,
                trigger: Trigger::parse(row.try_get(1)?)?,
                session: row.try_get(2)?,
                attempt: row.try_get(3)?,
                failures: row.try_get(4)?,
                bytes: row.try_get(5)?,
                has_callback: !row.try_get::<&str, _>(7)?.is_empty(),
            })
        };
        rows.iter().map(claim).collect()
    }

    /// Returns when this host's next invocation of the given kind is due, or [`NEVER`].
    pub async fn next_due(&mut self, kind: InvocationKind) -> Result<i64> {
        let select = AssertSqlSafe(format!("SELECT due_at FROM {} ORDER BY due_at LIMIT 1", self.claimable_rows(kind)));
        let select = function_query(&self.function, select).bind(kind as i64).bind(&self.node);
        let row = select.fetch_optional(&mut *self.transaction).await?;
        row.map_or(Ok(NEVER), |row| row.try_get(0))
    }

    /// Extends the lease of an attempt, unless a later attempt has begun.
    pub async fn renew(&mut self, claim: &Claim) -> Result<()> {
        let update = query(
            "UPDATE invocations SET due_at = $1 WHERE id = $2 AND state = 'running' AND owner = $3 AND attempts = $4",
        );
        let update = update.bind(self.now + LEASE_MILLIS).bind(&claim.id).bind(&self.node).bind(claim.attempt);
        update.execute(&mut *self.transaction).await.map(drop)
    }

    /// Queues again the invocations that this node was running, without counting a failure. Call this at startup.
    pub async fn release_own(&mut self) -> Result<()> {
        let update = "UPDATE invocations SET state = 'queued', due_at = created_at, error = 'the server stopped'
                      WHERE org = $1 AND function_name = $2 AND state = 'running' AND owner = $3";
        function_query(&self.function, update).bind(&self.node).execute(&mut *self.transaction).await.map(drop)
    }

    /// Records the outcomes of attempts. An outcome is ignored if a later attempt has begun. A success deletes the
    /// stored request, and an invocation that has ended gets its callback and makes the next of its session due.
    pub async fn record_outcomes(&mut self, outcomes: &[Outcome]) -> Result<()> {
        let mut responses = Vec::new();
        let mut succeeded = Vec::new();
        for Outcome { claim, result, error, response } in outcomes {
            let row = result.row_after(claim.attempt, claim.failures, self.now);
            let update = query(
                "UPDATE invocations SET state = $1, attempts = $2, failures = $3, due_at = $4, ended_at = $5, error = $6
                 WHERE id = $7 AND state = 'running' AND owner = $8 AND attempts = $9",
            );
            let update = row.bind_to(update, error).bind(&claim.id).bind(&self.node).bind(claim.attempt);
            if update.execute(&mut *self.transaction).await?.rows_affected() == 0 {
                continue;
            }

            responses.extend(response.as_ref().map(|response| (&*claim.id, response)));
            match result {
                AttemptResult::Succeeded => {
                    self.counters.bytes -= claim.bytes;
                    succeeded.push(&*claim.id);
                }
                AttemptResult::Failed => {
                    self.counters.failed += 1;
                    self.announce_failure(claim, error).await?;
                }
                AttemptResult::RetryAt(_) | AttemptResult::PutBackUntil(_) => continue,
            }
            self.counters.unfinished -= 1;
            if claim.has_callback {
                self.transaction.add_callback(&self.function, &claim.id, self.now).await?;
            }
            self.unblock_session(&claim.session).await?;
        }

        self.delete_requests(&succeeded).await?;
        self.put_messages(MessageKind::Response, &responses).await
    }

    async fn announce_failure(&mut self, claim: &Claim, error: &str) -> Result<()> {
        let data = json!({
            "invocation": claim.id,
            "function": self.function.name,
            "session": Some(&claim.session).filter(|name| !name.is_empty()),
            "trigger": claim.trigger.name(),
            "attempts": claim.attempt,
            "error": error,
        });
        self.transaction.add_event(&self.function.org, EventType::InvocationFailed, data).await
    }

    async fn delete_requests(&mut self, ids: &[&str]) -> Result<()> {
        let statement = BatchStatement {
            start: "DELETE FROM messages WHERE kind = 'request' AND invocation IN (",
            row: "?",
            end: ")",
            shared_parameters: 0,
        };
        for batch in batches(ids) {
            let mut delete = query(statement.sql(batch.len()));
            for id in batch {
                delete = delete.bind(*id);
            }
            delete.execute(&mut *self.transaction).await?;
        }
        Ok(())
    }
}
