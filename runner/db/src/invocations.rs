//! Reads the records of queued invocations. The module `queue` changes them.

use hearth_model::FunctionKey;
use hearth_model::clock::now;
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_scalar};

use super::{CallbackTarget, Db, Result, json_column};

/// A string that sorts after every invocation id, since those begin with `inv-`.
const AFTER_ALL_IDS: &str = "j";

/// Returns a new invocation id. An id begins with the time, so ids sort by age and new rows are adjacent in the index.
pub fn invocation_id() -> String {
    format!("inv-{:012x}{:020x}", now(), rand::random::<u128>() >> 48)
}

fn unknown_name(word: &str) -> sqlx::Error {
    sqlx::Error::Decode(format!("unknown word {word:?}").into())
}

/// What caused an invocation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Async,
    Webhook,
    Schedule,
}

impl Trigger {
    pub fn name(self) -> &'static str {
        match self {
            Self::Async => "async",
            Self::Webhook => "webhook",
            Self::Schedule => "schedule",
        }
    }

    pub(crate) fn parse(name: &str) -> Result<Self> {
        [Self::Async, Self::Webhook, Self::Schedule]
            .into_iter()
            .find(|variant| variant.name() == name)
            .ok_or_else(|| unknown_name(name))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum InvocationState {
    Delayed,
    Queued,
    Running,
    Succeeded,
    Failed,
}

impl InvocationState {
    pub const ALL: [Self; 5] = [Self::Delayed, Self::Queued, Self::Running, Self::Succeeded, Self::Failed];

    pub fn name(self) -> &'static str {
        match self {
            Self::Delayed => "delayed",
            Self::Queued => "queued",
            Self::Running => "running",
            Self::Succeeded => "succeeded",
            Self::Failed => "failed",
        }
    }

    pub(crate) fn parse(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|variant| variant.name() == name).ok_or_else(|| unknown_name(name))
    }
}

/// The sandbox that has queued a call at `hearth.internal`.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct CallingSandbox {
    /// The name of the sandbox's function.
    pub function: String,
    /// The name of the sandbox's session, or empty if it is none.
    pub session: String,
}

/// One invocation, without its request and response. Times are Unix milliseconds.
#[derive(Debug, Clone)]
pub struct InvocationRecord {
    pub id: String,
    pub function: FunctionKey,
    pub trigger: Trigger,
    /// The webhook's name or the cron expression that caused the invocation, or empty for an asynchronous call.
    pub source: String,
    /// The session's name, or empty for an invocation that runs in the pool.
    pub session: String,
    pub state: InvocationState,
    pub attempts: i64,
    /// Why the last attempt failed, or empty if there is no failure to report.
    pub error: String,
    /// When the next attempt may begin. For a running invocation, this is when its lease ends. It is [`crate::NEVER`]
    /// if the invocation has ended, or waits for an earlier invocation of its session.
    pub due_at: i64,
    pub created_at: i64,
    /// When the invocation succeeded or finally failed, or 0 while it is unfinished.
    pub ended_at: i64,
    /// The time that a delayed call was queued for.
    pub delayed_until: Option<i64>,
    pub callback: Option<CallbackTarget>,
    pub caller: Option<CallingSandbox>,
}

fn read_record(row: &AnyRow) -> Result<InvocationRecord> {
    let has_callback = !row.try_get::<&str, _>("callback")?.is_empty();
    let caller = CallingSandbox { function: row.try_get("caller_function")?, session: row.try_get("caller_session")? };
    Ok(InvocationRecord {
        id: row.try_get("id")?,
        function: FunctionKey { org: row.try_get("org")?, name: row.try_get("function_name")? },
        trigger: Trigger::parse(row.try_get("trigger_kind")?)?,
        source: row.try_get("source")?,
        session: row.try_get("session")?,
        state: InvocationState::parse(row.try_get("state")?)?,
        attempts: row.try_get("attempts")?,
        error: row.try_get("error")?,
        due_at: row.try_get("due_at")?,
        created_at: row.try_get("created_at")?,
        ended_at: row.try_get("ended_at")?,
        delayed_until: Some(row.try_get("delayed_until")?).filter(|&time| time != 0),
        callback: if has_callback { Some(json_column(row, "callback")?) } else { None },
        caller: Some(caller).filter(|caller| !caller.function.is_empty()),
    })
}

/// The counts of one function's invocations that have not succeeded.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Backlog {
    pub queued: i64,
    pub running: i64,
    pub failed: i64,
    /// When the oldest queued or running invocation arrived, or came due if it was delayed.
    pub since: Option<i64>,
    pub delayed: i64,
    /// When the next delayed call is due.
    pub next_delayed_at: Option<i64>,
}

/// Selects, for each function, its counters, the number of running invocations, since when the oldest running and the
/// oldest queued invocation have been in the queue, and the time of the next delayed call. A time is NULL if there is
/// no such invocation. In `in_session`, 2 is [`crate::InvocationKind::Delayed`].
macro_rules! select_backlogs {
    ($condition:literal) => {
        concat!(
            "SELECT org, name, unfinished, failed, delayed,
                (SELECT count(*) FROM invocations WHERE org = f.org AND function_name = f.name AND state = 'running'),
                (SELECT CASE WHEN delayed_until > created_at THEN delayed_until ELSE created_at END FROM invocations
                 WHERE org = f.org AND function_name = f.name AND state = 'running' ORDER BY id LIMIT 1),
                (SELECT CASE WHEN delayed_until > created_at THEN delayed_until ELSE created_at END FROM invocations
                 WHERE org = f.org AND function_name = f.name AND state = 'queued' ORDER BY id LIMIT 1),
                (SELECT due_at FROM invocations WHERE org = f.org AND function_name = f.name AND in_session = 2
                 AND ended_at = 0 ORDER BY due_at LIMIT 1)
             FROM functions f WHERE ",
            $condition
        )
    };
}

fn read_backlog(row: &AnyRow) -> Result<(FunctionKey, Backlog)> {
    let function = FunctionKey { org: row.try_get(0)?, name: row.try_get(1)? };
    let unfinished: i64 = row.try_get(2)?;
    let failed = row.try_get(3)?;
    let delayed = row.try_get(4)?;
    let running: i64 = row.try_get(5)?;
    let oldest_running: Option<i64> = row.try_get(6)?;
    let oldest_queued: Option<i64> = row.try_get(7)?;
    let next_delayed_at = row.try_get(8)?;

    let since = oldest_running.into_iter().chain(oldest_queued).min();
    Ok((function, Backlog { queued: unfinished - running, running, failed, since, delayed, next_delayed_at }))
}

impl Db {
    /// Returns an invocation, if it exists and belongs to `org`.
    pub async fn invocation(&self, org: &str, id: &str) -> Result<Option<InvocationRecord>> {
        let found = query("SELECT * FROM invocations WHERE id = $1").bind(id).fetch_optional(&self.pool).await?;
        Ok(found.as_ref().map(read_record).transpose()?.filter(|record| record.function.org == org))
    }

    /// Returns the newest `limit` ids that are older than the id `before`. An empty `before` starts at the newest. Each
    /// pair of a function and a state costs one short read of an index.
    pub async fn invocation_ids(
        &self,
        functions: &[FunctionKey],
        states: &[InvocationState],
        before: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        let upper_bound = if before.is_empty() { AFTER_ALL_IDS } else { before };
        let mut ids: Vec<String> = Vec::new();
        for function in functions {
            for state in states {
                // Once the page is full, only ids that are newer than its last id can get onto it.
                let lower_bound = ids.get(limit - 1).cloned().unwrap_or_default();
                let select = query_scalar::<_, String>(
                    "SELECT id FROM invocations WHERE org = $1 AND function_name = $2 AND state = $3
                     AND id < $4 AND id > $5 ORDER BY id DESC LIMIT $6",
                );
                let select = select.bind(&function.org).bind(&function.name).bind(state.name());
                let select = select.bind(upper_bound).bind(lower_bound).bind(limit as i64);
                ids.extend(select.fetch_all(&self.pool).await?);

                ids.sort_by(|left, right| right.cmp(left));
                ids.dedup();
                ids.truncate(limit);
            }
        }
        Ok(ids)
    }

    /// Returns the backlog of each function that has ever had an invocation queued.
    pub async fn backlogs(&self) -> Result<Vec<(FunctionKey, Backlog)>> {
        query(select_backlogs!("arrivals > 0")).fetch_all(&self.pool).await?.iter().map(read_backlog).collect()
    }

    /// Returns one function's backlog, which is empty if there is no such function.
    pub async fn backlog(&self, function: &FunctionKey) -> Result<Backlog> {
        let select = query(select_backlogs!("org = $1 AND name = $2")).bind(&function.org).bind(&function.name);
        let Some(row) = select.fetch_optional(&self.pool).await? else { return Ok(Backlog::default()) };
        let (_, backlog) = read_backlog(&row)?;
        Ok(backlog)
    }

    /// Deletes a batch of the invocations that succeeded before the time `before`, except those whose callbacks have
    /// yet to be sent. Returns whether more may be left.
    pub async fn delete_old_successes(&self, function: &FunctionKey, before: i64) -> Result<bool> {
        let delete = query(
            "DELETE FROM invocations WHERE id IN (SELECT id FROM invocations i WHERE org = $1 AND function_name = $2
                 AND state = 'succeeded' AND ended_at < $3
                 AND NOT EXISTS (SELECT 1 FROM callbacks c WHERE invocation = i.id AND c.ended_at = 0)
                 ORDER BY ended_at LIMIT 200)",
        );
        let delete = delete.bind(&function.org).bind(&function.name).bind(before);
        Ok(delete.execute(&self.writer).await?.rows_affected() > 0)
    }
}
