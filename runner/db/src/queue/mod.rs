//! Changes to one function's invocations. A `Queue` is a transaction that holds the function's row, so hosts take turns.

mod admit;
mod claim;
#[cfg(test)]
mod tests;
mod ticks;

use std::sync::Arc;

use hearth_model::FunctionKey;
use sqlx::any::AnyArguments;
use sqlx::query::Query;
use sqlx::{Any, AssertSqlSafe, Row, query, query_as};

pub use self::admit::{Admission, NewInvocation, Room};
pub use self::claim::{Claim, Lane, Outcome, Verdict};
pub use self::ticks::Tick;
use super::{Db, InvocationState, Message, Result, Transaction, json};

/// `due_at` behind another invocation of the same session.
pub const NEVER: i64 = i64::MAX;
const FIRST_OF_SESSION: &str = "SELECT id FROM invocations WHERE org = $1 AND function_name = $2 AND session = $3
                                AND ended_at = 0 AND session <> '' ORDER BY arrival LIMIT 1";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Tally {
    arrivals: i64,
    pub unfinished: i64,
    pub failed: i64,
    bytes: i64,
}

/// Nothing lasts unless it is committed.
pub struct Queue {
    transaction: Transaction,
    function: FunctionKey,
    node: String,
    is_shared: bool,
    pub current_version: i64,
    pub now: i64,
    before: Tally,
    pub tally: Tally,
}

/// Its `$1` and `$2` are the function.
fn about<'q>(function: &FunctionKey, sql: impl sqlx::SqlSafeStr) -> Query<'q, Any, AnyArguments> {
    query(sql).bind(function.org.clone()).bind(function.name.clone())
}

/// Few sizes, so that the statements for them stay prepared.
fn batches<T>(mut items: &[T]) -> impl Iterator<Item = &[T]> {
    std::iter::from_fn(move || items.split_off(..1 << items.len().min(64).checked_ilog2()?))
}

/// Numbers each `?` in `rows` copies of `row`, after the `taken` parameters that the statement has besides.
fn repeated([start, row, end]: [&str; 3], taken: usize, rows: usize) -> AssertSqlSafe<Arc<str>> {
    let all = vec![row; rows].join(", ");
    let mut sql = format!("{start} ");
    for (number, part) in all.split('?').enumerate() {
        sql += &if number == 0 { part.into() } else { format!("${}{part}", taken + number) };
    }
    AssertSqlSafe(format!("{sql} {end}").into())
}

impl Db {
    /// The unfinished invocation that all others of the session wait for.
    pub async fn first_of_session(&self, function: &FunctionKey, session: &str) -> Result<Option<String>> {
        let row = about(function, FIRST_OF_SESSION).bind(session).fetch_optional(&self.pool).await?;
        row.map(|row| row.try_get(0)).transpose()
    }

    /// `None` if there is no such function.
    pub async fn queue(&self, function: &FunctionKey, now: impl FnOnce() -> i64) -> Result<Option<Queue>> {
        let lock = "UPDATE functions SET arrivals = arrivals WHERE org = $1 AND name = $2
                    RETURNING arrivals, unfinished, failed, backlog_bytes, current_version";
        let mut transaction = self.begin().await?;
        let row = query_as(lock).bind(&function.org).bind(&function.name).fetch_optional(&mut *transaction).await?;
        Ok(row.map(|(arrivals, unfinished, failed, bytes, current_version)| {
            let tally = Tally { arrivals, unfinished, failed, bytes };
            Queue {
                transaction,
                function: function.clone(),
                node: self.node.clone(),
                is_shared: self.is_shared,
                current_version,
                now: now(),
                before: tally,
                tally,
            }
        }))
    }
}

impl Queue {
    pub async fn commit(mut self) -> Result<()> {
        if self.tally != self.before {
            let Tally { arrivals, unfinished, failed, bytes } = self.tally;
            let update = "UPDATE functions SET arrivals = $3, unfinished = $4, failed = $5, backlog_bytes = $6
                          WHERE org = $1 AND name = $2";
            let update = about(&self.function, update).bind(arrivals).bind(unfinished).bind(failed).bind(bytes);
            update.execute(&mut *self.transaction).await?;
        }
        self.transaction.commit().await
    }

    /// Its state, its session and its size.
    async fn find(&mut self, id: &str) -> Result<Option<(InvocationState, String, i64)>> {
        let select = "SELECT state, session, bytes, org, function_name FROM invocations WHERE id = $1";
        let row = query(select).bind(id).fetch_optional(&mut *self.transaction).await?;
        let Some(row) = row else { return Ok(None) };
        let found = (InvocationState::of(row.try_get(0)?)?, row.try_get(1)?, row.try_get(2)?);
        Ok(Some(found).filter(|_| {
            row.try_get(3).ok() == Some(&*self.function.org) && row.try_get(4).ok() == Some(&*self.function.name)
        }))
    }

    /// A failed one goes to the back with all of its attempts, and a queued one is due now. Gives the state that it had.
    pub async fn retry(&mut self, id: &str) -> Result<Option<InvocationState>> {
        let Some((state, session, bytes)) = self.find(id).await? else { return Ok(None) };
        match state {
            InvocationState::Failed => {
                let due_at = if self.first_of(&session).await?.is_some() { NEVER } else { self.now };
                self.revive(id, due_at, bytes).await?;
            }
            InvocationState::Queued => {
                let hasten = query("UPDATE invocations SET due_at = $1 WHERE id = $2 AND due_at > $1 AND due_at < $3");
                hasten.bind(self.now).bind(id).bind(NEVER).execute(&mut *self.transaction).await?;
            }
            InvocationState::Running | InvocationState::Succeeded => {}
        }
        Ok(Some(state))
    }

    async fn revive(&mut self, id: &str, due_at: i64, bytes: i64) -> Result<()> {
        self.tally.arrivals += 1;
        self.tally.unfinished += 1;
        self.tally.failed -= 1;
        let update = query(
            "UPDATE invocations SET state = 'queued', failures = 0, ended_at = 0, due_at = $1, arrival = $2, bytes = $3
             WHERE id = $4",
        );
        update.bind(due_at).bind(self.tally.arrivals).bind(bytes).bind(id).execute(&mut *self.transaction).await?;
        Ok(())
    }

    /// A running one stays. Gives the state that it had.
    pub async fn remove(&mut self, id: &str) -> Result<Option<InvocationState>> {
        let Some((state, session, bytes)) = self.find(id).await? else { return Ok(None) };
        match state {
            InvocationState::Running => return Ok(Some(state)),
            InvocationState::Queued => self.tally.unfinished -= 1,
            InvocationState::Failed => self.tally.failed -= 1,
            InvocationState::Succeeded => {}
        }
        self.tally.bytes -= if state == InvocationState::Succeeded { 0 } else { bytes };
        query("DELETE FROM invocations WHERE id = $1").bind(id).execute(&mut *self.transaction).await?;
        self.advance(&session).await.map(|()| Some(state))
    }

    async fn first_of(&mut self, session: &str) -> Result<Option<String>> {
        if session.is_empty() {
            return Ok(None);
        }
        let row = about(&self.function, FIRST_OF_SESSION).bind(session).fetch_optional(&mut *self.transaction).await?;
        row.map(|row| row.try_get(0)).transpose()
    }

    async fn advance(&mut self, session: &str) -> Result<()> {
        let Some(first) = self.first_of(session).await? else { return Ok(()) };
        let update = query("UPDATE invocations SET due_at = $1 WHERE id = $2 AND due_at = $3");
        update.bind(self.now).bind(first).bind(NEVER).execute(&mut *self.transaction).await.map(drop)
    }

    /// No id may come twice.
    async fn put_messages(&mut self, kind: &str, messages: &[(&str, &Message)]) -> Result<()> {
        let upsert = [
            "INSERT INTO messages (kind, invocation, head, body) VALUES",
            "($1, ?, ?, ?)",
            "ON CONFLICT (invocation, kind) DO UPDATE SET head = excluded.head, body = excluded.body",
        ];
        for batch in batches(messages) {
            let mut upsert = query(repeated(upsert, 1, batch.len())).bind(kind);
            for (id, message) in batch {
                upsert = upsert.bind(*id).bind(json(&message.head)?).bind(&message.body[..]);
            }
            upsert.execute(&mut *self.transaction).await?;
        }
        Ok(())
    }
}
