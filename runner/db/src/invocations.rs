//! Queued invocations as they are read. `queue` changes them.

use bytes::Bytes;
use hearth_model::FunctionKey;
use hearth_model::clock::now;
use hyper::HeaderMap;
use hyper::header::{HeaderName, HeaderValue};
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_scalar};

use super::{Db, Result, from_json};

/// It begins with the time, so that lists are in that order and new rows lie together.
pub fn invocation_id() -> String {
    format!("{}{:020x}", first_id_at(now()), rand::random::<u128>() >> 48)
}

fn first_id_at(time: i64) -> String {
    format!("inv-{time:012x}")
}

fn unknown(word: &str) -> sqlx::Error {
    sqlx::Error::Decode(format!("unknown word {word:?}").into())
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Trigger {
    Async,
    Webhook,
    Schedule,
}

impl Trigger {
    pub fn name(self) -> &'static str {
        ["async", "webhook", "schedule"][self as usize]
    }

    pub(crate) fn of(name: &str) -> Result<Self> {
        [Self::Async, Self::Webhook, Self::Schedule]
            .into_iter()
            .find(|one| one.name() == name)
            .ok_or_else(|| unknown(name))
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum InvocationState {
    Queued,
    Running,
    Succeeded,
    Failed,
}

impl InvocationState {
    pub const ALL: [Self; 4] = [Self::Queued, Self::Running, Self::Succeeded, Self::Failed];

    pub fn name(self) -> &'static str {
        ["queued", "running", "succeeded", "failed"][self as usize]
    }

    pub(crate) fn of(name: &str) -> Result<Self> {
        Self::ALL.into_iter().find(|one| one.name() == name).ok_or_else(|| unknown(name))
    }
}

/// A request or a response.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Message {
    pub head: Head,
    pub body: Bytes,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Head {
    /// A request's.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub method: String,
    #[serde(skip_serializing_if = "String::is_empty")]
    pub target: String,
    /// The part of a delivery's target that its sender gave.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub query: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// Each character of a value is one byte.
    headers: Vec<(String, String)>,
    /// Of the whole body, of which a response may have kept only the start.
    pub body_bytes: u64,
}

impl Message {
    pub fn new(headers: &HeaderMap, body: Bytes) -> Self {
        let pair = |(name, value): (&HeaderName, &HeaderValue)| {
            (name.to_string(), value.as_bytes().iter().copied().map(char::from).collect())
        };
        let head =
            Head { headers: headers.iter().map(pair).collect(), body_bytes: body.len() as u64, ..Head::default() };
        Self { head, body }
    }

    pub fn request(method: &str, target: &str, headers: &HeaderMap, body: Bytes) -> Self {
        let mut request = Self::new(headers, body);
        (request.head.method, request.head.target) = (method.into(), target.into());
        request
    }

    pub fn headers(&self) -> HeaderMap {
        let pair = |(name, value): &(String, String)| {
            let value: Vec<u8> = value.chars().map(|character| character as u8).collect();
            Some((HeaderName::try_from(name).ok()?, HeaderValue::try_from(value).ok()?))
        };
        self.head.headers.iter().filter_map(pair).collect()
    }

    pub fn bytes(&self) -> i64 {
        let headers: usize = self.head.headers.iter().map(|(name, value)| name.len() + value.len()).sum();
        (self.head.target.len() + headers + self.body.len()) as i64
    }
}

#[derive(Debug, Clone)]
pub struct InvocationRecord {
    pub id: String,
    pub function: FunctionKey,
    pub trigger: Trigger,
    pub source: String,
    pub session: String,
    pub state: InvocationState,
    pub attempts: i64,
    pub error: String,
    pub due_at: i64,
    pub created_at: i64,
    pub ended_at: i64,
}

/// One function's.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Backlog {
    pub queued: i64,
    pub running: i64,
    pub failed: i64,
    /// When the oldest that is queued or running arrived.
    pub since: Option<i64>,
}

macro_rules! select_backlogs {
    ($condition:literal) => {
        concat!(
            "SELECT org, name, unfinished, failed,
                (SELECT count(*) FROM invocations WHERE org = f.org AND function_name = f.name AND state = 'running'),
                COALESCE((SELECT created_at FROM invocations WHERE org = f.org AND function_name = f.name
                          AND state = 'running' ORDER BY id LIMIT 1), 0),
                COALESCE((SELECT created_at FROM invocations WHERE org = f.org AND function_name = f.name
                          AND state = 'queued' ORDER BY id LIMIT 1), 0)
             FROM functions f WHERE ",
            $condition
        )
    };
}

fn backlog(row: &AnyRow) -> Result<(FunctionKey, Backlog)> {
    let number = |at: usize| row.try_get::<i64, _>(at);
    let running = number(4)?;
    let since = [number(5)?, number(6)?].into_iter().filter(|&time| time > 0).min();
    let function = FunctionKey { org: row.try_get(0)?, name: row.try_get(1)? };
    Ok((function, Backlog { queued: number(2)? - running, running, failed: number(3)?, since }))
}

impl Db {
    pub async fn invocation(&self, org: &str, id: &str) -> Result<Option<InvocationRecord>> {
        let record = |row: AnyRow| {
            Result::Ok(InvocationRecord {
                id: row.try_get("id")?,
                function: FunctionKey { org: row.try_get("org")?, name: row.try_get("function_name")? },
                trigger: Trigger::of(row.try_get("trigger_kind")?)?,
                source: row.try_get("source")?,
                session: row.try_get("session")?,
                state: InvocationState::of(row.try_get("state")?)?,
                attempts: row.try_get("attempts")?,
                error: row.try_get("error")?,
                due_at: row.try_get("due_at")?,
                created_at: row.try_get("created_at")?,
                ended_at: row.try_get("ended_at")?,
            })
        };
        let found = query("SELECT * FROM invocations WHERE id = $1").bind(id).fetch_optional(&self.pool).await?;
        Ok(found.map(record).transpose()?.filter(|record: &InvocationRecord| record.function.org == org))
    }

    /// `kind` is `request` or `response`. It has up to `max_bytes` of its body.
    pub async fn message(&self, id: &str, kind: &str, max_bytes: i32) -> Result<Option<Message>> {
        let select = query("SELECT head, substr(body, 1, $1) FROM messages WHERE invocation = $2 AND kind = $3");
        let Some(row) = select.bind(max_bytes).bind(id).bind(kind).fetch_optional(&self.pool).await? else {
            return Ok(None);
        };
        // To SQLite, a part of no bytes is null.
        let body = row.try_get::<Option<Vec<u8>>, _>(1)?.unwrap_or_default();
        Ok(Some(Message { head: from_json(&row, "head")?, body: body.into() }))
    }

    /// The newest that are older than `before`, if that is not empty. Each function and state is one short read of an index.
    pub async fn invocation_ids(
        &self,
        functions: &[FunctionKey],
        states: &[InvocationState],
        before: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        let mut ids: Vec<String> = Vec::new();
        for (function, state) in functions.iter().flat_map(|function| states.iter().map(move |state| (function, state)))
        {
            let select = query_scalar::<_, String>(
                "SELECT id FROM invocations WHERE org = $1 AND function_name = $2 AND state = $3 AND id < $4 AND id > $5
                 ORDER BY id DESC LIMIT $6",
            );
            let select = select.bind(&function.org).bind(&function.name).bind(state.name());
            let select = select.bind(if before.is_empty() { "j" } else { before });
            let select = select.bind(ids.get(limit - 1).cloned().unwrap_or_default()).bind(limit as i64);
            ids.extend(select.fetch_all(&self.pool).await?);
            ids.sort_by(|one, other| other.cmp(one));
            ids.dedup();
            ids.truncate(limit);
        }
        Ok(ids)
    }

    /// Of each function that has ever had an invocation queued.
    pub async fn backlogs(&self) -> Result<Vec<(FunctionKey, Backlog)>> {
        query(select_backlogs!("arrivals > 0")).fetch_all(&self.pool).await?.iter().map(backlog).collect()
    }

    pub async fn backlog(&self, function: &FunctionKey) -> Result<Backlog> {
        let select = query(select_backlogs!("org = $1 AND name = $2")).bind(&function.org).bind(&function.name);
        select.fetch_optional(&self.pool).await?.map_or(Ok(Backlog::default()), |row| Ok(backlog(&row)?.1))
    }

    /// Deletes some of those that succeeded before that time, and says whether more may be left.
    pub async fn forget_successes(&self, function: &FunctionKey, before: i64) -> Result<bool> {
        let delete = query(
            "DELETE FROM invocations WHERE id IN (SELECT id FROM invocations WHERE org = $1 AND function_name = $2
                 AND state = 'succeeded' AND id < $3 AND ended_at < $4 LIMIT 200)",
        );
        let delete = delete.bind(&function.org).bind(&function.name).bind(first_id_at(before)).bind(before);
        Ok(delete.execute(&self.writer).await?.rows_affected() > 0)
    }
}
