//! How far each schedule has come. That moves in the transaction that enqueues a tick, so no tick is enqueued twice.

use std::collections::BTreeMap;

use sqlx::Row;

use super::{Admission, NewInvocation, Queue, about};
use crate::{InvocationState, Result};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Tick {
    Queued,
    /// The last one is unfinished, and stands for this one too.
    Merged,
    Full,
}

impl Queue {
    /// Forgets all but these schedules, of which the new ones begin now. Gives each one's `done_until`, in order.
    pub async fn keep_schedules(&mut self, keys: &[String]) -> Result<Vec<i64>> {
        let select =
            about(&self.function, "SELECT key, done_until FROM schedules WHERE org = $1 AND function_name = $2");
        let rows = select.fetch_all(&mut *self.transaction).await?;
        let pair = |row: &sqlx::any::AnyRow| Ok((row.try_get(0)?, row.try_get(1)?));
        let known: BTreeMap<String, i64> = rows.iter().map(pair).collect::<Result<_>>()?;
        for key in known.keys().filter(|key| !keys.contains(key)) {
            let delete =
                about(&self.function, "DELETE FROM schedules WHERE org = $1 AND function_name = $2 AND key = $3");
            delete.bind(key).execute(&mut *self.transaction).await?;
        }
        for key in keys.iter().filter(|key| !known.contains_key(*key)) {
            let insert = "INSERT INTO schedules (org, function_name, key, done_until) VALUES ($1, $2, $3, $4)";
            about(&self.function, insert).bind(key).bind(self.now).execute(&mut *self.transaction).await?;
        }
        Ok(keys.iter().map(|key| known.get(key).copied().unwrap_or(self.now)).collect())
    }

    /// Deals with all of the schedule's ticks until now.
    pub async fn tick(&mut self, key: &str, new: NewInvocation) -> Result<Tick> {
        let select = "SELECT invocation FROM schedules WHERE org = $1 AND function_name = $2 AND key = $3";
        let last: String =
            about(&self.function, select).bind(key).fetch_one(&mut *self.transaction).await?.try_get(0)?;
        let (tick, invocation) = match self.find(&last).await? {
            Some((InvocationState::Queued | InvocationState::Running, ..)) => {
                self.retry(&last).await?;
                (Tick::Merged, last)
            }
            _ => match self.admit(&[new]).await?.pop() {
                Some(Admission::Queued(id)) => (Tick::Queued, id),
                _ => (Tick::Full, last),
            },
        };
        let update =
            "UPDATE schedules SET done_until = $4, invocation = $5 WHERE org = $1 AND function_name = $2 AND key = $3";
        let update = about(&self.function, update).bind(key).bind(self.now).bind(invocation);
        update.execute(&mut *self.transaction).await.map(|_| tick)
    }
}
