//! Changes one function's queue of invocations.
//!
//! A [`Queue`] is a transaction that has locked the function's row, so only one host changes the queue at a time. The
//! invocations of a session run in order: only the first is due, and the others have the due time [`NEVER`].

mod admit;
mod claim;
mod delays;
#[cfg(test)]
mod tests;
mod ticks;

use std::sync::Arc;

use hearth_model::FunctionKey;
use hearth_store::DataKey;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe, Row, query, query_as};

pub use self::admit::{Admission, BacklogLimit, NewInvocation};
pub(crate) use self::claim::LEASE_MILLIS;
pub use self::claim::{AttemptResult, Claim, InvocationKind, Outcome};
pub use self::ticks::Tick;
use super::{Db, InvocationState, Message, MessageKind, Result, Transaction};

/// The due time of an invocation that waits for an earlier invocation of its session, or that has ended.
pub const NEVER: i64 = i64::MAX;
/// Selects a session's oldest unfinished invocation that is not delayed. The condition `session <> ''` lets the
/// database use a partial index. In `in_session`, 1 is [`InvocationKind::Sessions`].
const FIRST_OF_SESSION: &str = "SELECT id FROM invocations WHERE org = $1 AND function_name = $2 AND session = $3
                                AND in_session = 1 AND ended_at = 0 AND session <> '' ORDER BY arrival LIMIT 1";

/// The totals that the function's row keeps, so that nothing has to count invocations.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct QueueCounters {
    /// How many invocations have ever been queued. It gives each invocation its place in the order.
    arrivals: i64,
    pub unfinished: i64,
    pub failed: i64,
    /// The size of the requests of the unfinished and failed invocations.
    bytes: i64,
    /// How many delayed calls wait for their time. They are not among the `unfinished`.
    delayed: i64,
    delayed_bytes: i64,
}

impl QueueCounters {
    fn forget_delayed(&mut self, bytes: i64) {
        self.delayed -= 1;
        self.delayed_bytes -= bytes;
    }
}

/// The parts of an invocation's row that decide how the invocation can be changed.
struct StoredInvocation {
    state: InvocationState,
    session: String,
    bytes: i64,
}

/// A transaction on one function's queue. Its changes are lost unless [`Queue::commit`] is called.
pub struct Queue {
    pub(crate) transaction: Transaction,
    function: FunctionKey,
    data_key: DataKey,
    node: String,
    is_shared: bool,
    pub current_version: i64,
    /// The time at which the lock was acquired, in Unix milliseconds.
    pub now: i64,
    /// The counters as they were read, so that a commit can tell whether `counters` has changed.
    stored_counters: QueueCounters,
    pub counters: QueueCounters,
}

/// Returns a query with the function's org and name bound to `$1` and `$2`.
fn function_query<'q>(function: &FunctionKey, sql: impl sqlx::SqlSafeStr) -> Query<'q, Any, AnyArguments> {
    query(sql).bind(function.org.clone()).bind(function.name.clone())
}

/// Splits `items` into batches whose sizes are powers of two. With so few sizes, their statements stay prepared.
fn batches<T>(mut items: &[T]) -> impl Iterator<Item = &[T]> {
    const MAX_BATCH_SIZE: usize = 64;
    std::iter::from_fn(move || {
        let exponent = items.len().min(MAX_BATCH_SIZE).checked_ilog2()?;
        items.split_off(..1 << exponent)
    })
}

/// A statement with a part that is repeated for each row of a batch.
struct BatchStatement {
    start: &'static str,
    /// The repeated part, with a `?` for each parameter that differs between rows.
    row: &'static str,
    end: &'static str,
    /// How many numbered parameters all rows have in common. They are bound first.
    shared_parameters: usize,
}

impl BatchStatement {
    /// Returns the SQL for a number of rows, with a numbered parameter in place of each `?`.
    fn sql(&self, rows: usize) -> AssertSqlSafe<Arc<str>> {
        let all_rows = vec![self.row; rows].join(", ");
        let mut sql = format!("{} ", self.start);
        for (index, part) in all_rows.split('?').enumerate() {
            if index > 0 {
                sql += &format!("${}", self.shared_parameters + index);
            }
            sql += part;
        }
        AssertSqlSafe(format!("{sql} {}", self.end).into())
    }
}

impl Db {
    /// Returns the id of the session's oldest unfinished invocation, which all its other invocations wait for.
    pub async fn first_of_session(&self, function: &FunctionKey, session: &str) -> Result<Option<String>> {
        let row = function_query(function, FIRST_OF_SESSION).bind(session).fetch_optional(&self.pool).await?;
        row.map(|row| row.try_get(0)).transpose()
    }

    /// Returns whether the session has an invocation that is unfinished or delayed.
    pub async fn has_invocations_for(&self, function: &FunctionKey, session: &str) -> Result<bool> {
        let select = "SELECT 1 FROM invocations WHERE org = $1 AND function_name = $2 AND session = $3
                      AND ended_at = 0 AND session <> '' LIMIT 1";
        Ok(function_query(function, select).bind(session).fetch_optional(&self.pool).await?.is_some())
    }

    /// Locks a function's queue, and then reads the clock `now`. Returns `None` if there is no such function.
    pub async fn queue(&self, function: &FunctionKey, now: impl FnOnce() -> i64) -> Result<Option<Queue>> {
        let lock = "UPDATE functions SET arrivals = arrivals WHERE org = $1 AND name = $2
                    RETURNING arrivals, unfinished, failed, backlog_bytes, delayed, delayed_bytes, current_version";
        let data_key = self.data_key(&function.org).await?;
        let mut transaction = self.begin().await?;
        let row = query_as(lock).bind(&function.org).bind(&function.name).fetch_optional(&mut *transaction).await?;
        Ok(row.map(|(arrivals, unfinished, failed, bytes, delayed, delayed_bytes, current_version)| {
            let counters = QueueCounters { arrivals, unfinished, failed, bytes, delayed, delayed_bytes };
            Queue {
                transaction,
                function: function.clone(),
                data_key,
                node: self.node.clone(),
                is_shared: self.is_shared,
                current_version,
                now: now(),
                stored_counters: counters,
                counters,
            }
        }))
    }
}

impl Queue {
    /// Stores the counters if they have changed, and commits the transaction.
    pub async fn commit(mut self) -> Result<()> {
        if self.counters != self.stored_counters {
            let QueueCounters { arrivals, unfinished, failed, bytes, delayed, delayed_bytes } = self.counters;
            let update = "UPDATE functions SET arrivals = $3, unfinished = $4, failed = $5, backlog_bytes = $6,
                          delayed = $7, delayed_bytes = $8 WHERE org = $1 AND name = $2";
            let update =
                function_query(&self.function, update).bind(arrivals).bind(unfinished).bind(failed).bind(bytes);
            update.bind(delayed).bind(delayed_bytes).execute(&mut *self.transaction).await?;
        }
        self.transaction.commit().await
    }

    /// Returns an invocation, if it exists and belongs to this function.
    async fn find(&mut self, id: &str) -> Result<Option<StoredInvocation>> {
        let select = "SELECT state, session, bytes, org, function_name FROM invocations WHERE id = $1";
        let row = query(select).bind(id).fetch_optional(&mut *self.transaction).await?;
        let Some(row) = row else { return Ok(None) };

        let function = FunctionKey { org: row.try_get(3)?, name: row.try_get(4)? };
        if function != self.function {
            return Ok(None);
        }
        let state = InvocationState::parse(row.try_get(0)?)?;
        Ok(Some(StoredInvocation { state, session: row.try_get(1)?, bytes: row.try_get(2)? }))
    }

    /// Retries an invocation, and returns the state that it had. A failed invocation goes to the back of the queue with
    /// its failures reset, and so does a delayed call. A queued invocation becomes due now, unless it waits for another
    /// of its session.
    pub async fn retry(&mut self, id: &str) -> Result<Option<InvocationState>> {
        let Some(StoredInvocation { state, session, bytes }) = self.find(id).await? else { return Ok(None) };
        match state {
            InvocationState::Failed => {
                let due_at = if self.first_in_session(&session).await?.is_some() { NEVER } else { self.now };
                self.requeue_failed(id, due_at, bytes).await?;
            }
            InvocationState::Delayed => self.release(id, &session, bytes).await?,
            InvocationState::Queued => {
                let make_due =
                    query("UPDATE invocations SET due_at = $1 WHERE id = $2 AND due_at > $1 AND due_at < $3");
                make_due.bind(self.now).bind(id).bind(NEVER).execute(&mut *self.transaction).await?;
            }
            InvocationState::Running | InvocationState::Succeeded => {}
        }
        Ok(Some(state))
    }

    /// Moves a failed invocation to the back of the queue, and resets its failures. Its callback is deleted, because
    /// its next end adds another.
    async fn requeue_failed(&mut self, id: &str, due_at: i64, bytes: i64) -> Result<()> {
        query("DELETE FROM callbacks WHERE invocation = $1").bind(id).execute(&mut *self.transaction).await?;
        self.counters.arrivals += 1;
        self.counters.unfinished += 1;
        self.counters.failed -= 1;
        let update = query(
            "UPDATE invocations SET state = 'queued', failures = 0, ended_at = 0, due_at = $1, arrival = $2, bytes = $3
             WHERE id = $4",
        );
        update.bind(due_at).bind(self.counters.arrivals).bind(bytes).bind(id).execute(&mut *self.transaction).await?;
        Ok(())
    }

    /// Deletes an invocation unless it is running, and returns the state that it had. The next invocation of its
    /// session becomes due if it was waiting for the deleted invocation.
    pub async fn remove(&mut self, id: &str) -> Result<Option<InvocationState>> {
        let Some(StoredInvocation { state, session, bytes }) = self.find(id).await? else { return Ok(None) };
        match state {
            InvocationState::Running => return Ok(Some(state)),
            InvocationState::Queued => self.counters.unfinished -= 1,
            InvocationState::Failed => self.counters.failed -= 1,
            InvocationState::Delayed => self.counters.forget_delayed(bytes),
            InvocationState::Succeeded => {}
        }
        // Only these two count in the backlog's size.
        if matches!(state, InvocationState::Queued | InvocationState::Failed) {
            self.counters.bytes -= bytes;
        }

        query("DELETE FROM invocations WHERE id = $1").bind(id).execute(&mut *self.transaction).await?;
        self.unblock_session(&session).await.map(|()| Some(state))
    }

    /// Returns the id of the session's oldest unfinished invocation. An empty session name has none.
    async fn first_in_session(&mut self, session: &str) -> Result<Option<String>> {
        if session.is_empty() {
            return Ok(None);
        }
        let row = function_query(&self.function, FIRST_OF_SESSION)
            .bind(session)
            .fetch_optional(&mut *self.transaction)
            .await?;
        row.map(|row| row.try_get(0)).transpose()
    }

    /// Makes the session's oldest unfinished invocation due, if it was waiting for an earlier invocation.
    async fn unblock_session(&mut self, session: &str) -> Result<()> {
        let Some(first) = self.first_in_session(session).await? else { return Ok(()) };
        let update = query("UPDATE invocations SET due_at = $1 WHERE id = $2 AND due_at = $3");
        update.bind(self.now).bind(first).bind(NEVER).execute(&mut *self.transaction).await.map(drop)
    }

    /// Stores or replaces a message for each invocation id. No id may appear twice.
    async fn put_messages(&mut self, kind: MessageKind, messages: &[(&str, &Message)]) -> Result<()> {
        let statement = BatchStatement {
            start: "INSERT INTO messages (kind, invocation, head, body, is_encrypted) VALUES",
            row: "($1, ?, ?, ?, 1)",
            end: "ON CONFLICT (invocation, kind) DO UPDATE SET head = excluded.head, body = excluded.body, is_encrypted = 1",
            shared_parameters: 1,
        };
        for batch in batches(messages) {
            let mut upsert = query(statement.sql(batch.len())).bind(kind.name());
            for (id, message) in batch {
                let encrypted = message.encrypt(&self.data_key, id, kind)?;
                upsert = upsert.bind(*id).bind(encrypted.head).bind(encrypted.body);
            }
            upsert.execute(&mut *self.transaction).await?;
        }
        Ok(())
    }
}
