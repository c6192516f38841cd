//! Holds delayed calls until their time, and then puts them in the queue.
//!
//! A delayed call is in no session's order and in no count of the backlog. Only the head of an index is ever read, so
//! the number of waiting calls does not matter.

use sqlx::{Row, query};

use super::{InvocationKind, NEVER, Queue, function_query};
use crate::{InvocationState, Result};

/// How many delayed calls one transaction releases. More would make the calls that arrive meanwhile wait.
const MAX_RELEASED_AT_ONCE: i64 = 128;

impl Queue {
    /// Queues a batch of the delayed calls that are due, in the order of their times. The backlog's limit does not
    /// apply, because these calls have been acknowledged. Returns whether any call was due.
    pub async fn release_due_calls(&mut self) -> Result<bool> {
        let select =
            "SELECT id, session, bytes FROM invocations WHERE org = $1 AND function_name = $2 AND in_session = $3
                      AND ended_at = 0 AND due_at <= $4 ORDER BY due_at, arrival LIMIT $5";
        let select = function_query(&self.function, select).bind(InvocationKind::Delayed as i64).bind(self.now);
        let rows = select.bind(MAX_RELEASED_AT_ONCE).fetch_all(&mut *self.transaction).await?;
        for row in &rows {
            self.release(row.try_get(0)?, row.try_get(1)?, row.try_get(2)?).await?;
        }
        Ok(!rows.is_empty())
    }

    /// Moves one delayed call to the back of the queue.
    pub(super) async fn release(&mut self, id: &str, session: &str, bytes: i64) -> Result<()> {
        let due_at = if self.first_in_session(session).await?.is_some() { NEVER } else { self.now };
        self.counters.forget_delayed(bytes);
        self.counters.arrivals += 1;
        self.counters.unfinished += 1;
        self.counters.bytes += bytes;

        // A call that is released early, by a retry, counts as due from now.
        let update = query(
            "UPDATE invocations SET state = 'queued', in_session = $1, due_at = $2, arrival = $3,
                 delayed_until = CASE WHEN delayed_until > $4 THEN $4 ELSE delayed_until END WHERE id = $5",
        );
        let update = update.bind(InvocationKind::of_session(session) as i64).bind(due_at);
        update.bind(self.counters.arrivals).bind(self.now).bind(id).execute(&mut *self.transaction).await.map(drop)
    }

    /// Deletes a session's unfinished alarms, which are the delayed calls that it has queued for itself. That includes
    /// one that is running, whose outcome is then ignored.
    pub(crate) async fn remove_alarms(&mut self, session: &str) -> Result<()> {
        // The condition `session <> ''` lets the database use a partial index.
        let delete = "DELETE FROM invocations WHERE org = $1 AND function_name = $2 AND session = $3 AND session <> ''
                      AND ended_at = 0 AND delayed_until <> 0 AND caller_function = $2 AND caller_session = $3
                      RETURNING state, bytes";
        for row in function_query(&self.function, delete).bind(session).fetch_all(&mut *self.transaction).await? {
            let bytes = row.try_get(1)?;
            if InvocationState::parse(row.try_get(0)?)? == InvocationState::Delayed {
                self.counters.forget_delayed(bytes);
            } else {
                self.counters.unfinished -= 1;
                self.counters.bytes -= bytes;
            }
        }
        self.unblock_session(session).await
    }
}
