//! Records how far each schedule has been processed. That time advances in the same transaction that queues a tick, so
//! no tick is queued twice.

use std::collections::BTreeMap;

use sqlx::Row;

use super::{Admission, NewInvocation, Queue, function_query};
use crate::{InvocationState, Result};

/// What became of a schedule's tick.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tick {
    Queued,
    /// The previous tick's invocation is unfinished, and stands for this tick too.
    Merged,
    /// The backlog has no room for the tick.
    Full,
}

impl Queue {
    /// Makes `keys` the function's schedules: others are removed, and new schedules begin now. Returns, for each key in
    /// order, the time up to which that schedule has been processed.
    pub async fn sync_schedules(&mut self, keys: &[String]) -> Result<Vec<i64>> {
        let select = function_query(
            &self.function,
            "SELECT key, done_until FROM schedules WHERE org = $1 AND function_name = $2",
        );
        let rows = select.fetch_all(&mut *self.transaction).await?;
        let read_row = |row: &sqlx::any::AnyRow| Ok((row.try_get(0)?, row.try_get(1)?));
        let known: BTreeMap<String, i64> = rows.iter().map(read_row).collect::<Result<_>>()?;

        for key in known.keys().filter(|key| !keys.contains(key)) {
            let delete = function_query(
                &self.function,
                "DELETE FROM schedules WHERE org = $1 AND function_name = $2 AND key = $3",
            );
            delete.bind(key).execute(&mut *self.transaction).await?;
        }
        for key in keys.iter().filter(|key| !known.contains_key(*key)) {
            let insert = "INSERT INTO schedules (org, function_name, key, done_until) VALUES ($1, $2, $3, $4)";
            function_query(&self.function, insert).bind(key).bind(self.now).execute(&mut *self.transaction).await?;
        }
        Ok(keys.iter().map(|key| known.get(key).copied().unwrap_or(self.now)).collect())
    }

    /// Queues `new` for all of a schedule's ticks up to now, unless the previous tick's invocation is unfinished. If
    /// that invocation is waiting for a retry, it becomes due at once. The ticks count as processed even if the backlog
    /// is full.
    pub async fn tick(&mut self, key: &str, new: NewInvocation) -> Result<Tick> {
        let select = "SELECT invocation FROM schedules WHERE org = $1 AND function_name = $2 AND key = $3";
        // This id is empty until a tick has been queued, and then names no invocation.
        let previous: String =
            function_query(&self.function, select).bind(key).fetch_one(&mut *self.transaction).await?.try_get(0)?;

        let previous_state = self.find(&previous).await?.map(|stored| stored.state);
        let (tick, invocation) = match previous_state {
            Some(InvocationState::Queued | InvocationState::Running) => {
                self.retry(&previous).await?;
                (Tick::Merged, previous)
            }
            _ => match self.admit(&[new]).await?.pop() {
                Some(Admission::Queued(id)) => (Tick::Queued, id),
                _ => (Tick::Full, previous),
            },
        };

        let update =
            "UPDATE schedules SET done_until = $4, invocation = $5 WHERE org = $1 AND function_name = $2 AND key = $3";
        let update = function_query(&self.function, update).bind(key).bind(self.now).bind(invocation);
        update.execute(&mut *self.transaction).await.map(|_| tick)
    }
}
