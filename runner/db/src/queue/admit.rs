//! Adds new invocations to a queue. Duplicates are recognised by their keys, and the size of the backlog is limited.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_model::FunctionKey;
use sqlx::{Row, query};

use super::{BatchStatement, InvocationKind, NEVER, Queue, batches, function_query};
use crate::{
    CallbackTarget, CallingSandbox, InvocationState, Message, MessageKind, Result, Trigger, invocation_id, to_json,
};

/// How much a function's backlog may hold. Its delayed calls may hold as much again.
#[derive(Debug, Clone, Copy)]
pub struct BacklogLimit {
    pub count: i64,
    pub bytes: i64,
}

/// An invocation that has arrived and is not yet stored.
pub struct NewInvocation {
    pub id: String,
    pub trigger: Trigger,
    /// The webhook's name or the cron expression, or empty for an asynchronous call.
    pub source: String,
    /// The digest that identifies duplicates, or empty if the invocation has no key.
    dedupe_key: String,
    /// The session's name, or empty for an invocation that runs in the pool.
    pub session: String,
    pub request: Message,
    pub limit: BacklogLimit,
    /// The time before which the call must not run.
    pub delayed_until: Option<i64>,
    pub callback: Option<CallbackTarget>,
    /// This is set if a sandbox made the call.
    pub caller: Option<CallingSandbox>,
}

impl NewInvocation {
    pub fn new(trigger: Trigger, source: &str, request: Message, limit: BacklogLimit) -> Self {
        Self {
            id: invocation_id(),
            trigger,
            source: source.into(),
            dedupe_key: String::new(),
            session: String::new(),
            request,
            limit,
            delayed_until: None,
            callback: None,
            caller: None,
        }
    }

    /// Returns the kind that the invocation has if it is stored at the time `now`.
    pub fn kind_at(&self, now: i64) -> InvocationKind {
        match self.delayed_until {
            Some(time) if time > now => InvocationKind::Delayed,
            _ => InvocationKind::of_session(&self.session),
        }
    }

    /// Sets the key. Another arrival with the same function, trigger, `scope` and `key` counts as the same invocation.
    pub fn with_dedupe_key(self, function: &FunctionKey, scope: &str, key: &[u8]) -> Self {
        let mut digest = blake3::Hasher::new();
        digest.update(format!("{}/{}/{}/{scope}/", function.org, function.name, self.trigger.name()).as_bytes());

        // The digest is cut short to keep its index small, since each new key changes a random page of that index.
        Self { dedupe_key: BASE64_STANDARD.encode(&digest.update(key).finalize().as_bytes()[..15]), ..self }
    }
}

/// What became of an arrival.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Admission {
    /// The invocation was queued under this id.
    Queued(String),
    /// The arrival is a duplicate of the invocation with this id.
    Known(String),
    /// The backlog, or the function's delayed calls, have no room for the invocation.
    Full,
    /// The arrival is an alarm, and its session has been deleted.
    SessionDeleted,
}

/// A row to insert into `invocations`.
struct NewRow<'a> {
    invocation: &'a NewInvocation,
    /// The invocation's place in the order of the function's queue.
    arrival: i64,
    bytes: i64,
    due_at: i64,
}

impl Queue {
    /// Queues arrivals in order, and returns what became of each. A webhook delivery that has finally failed is queued
    /// again under its first id.
    pub async fn admit(&mut self, arrivals: &[NewInvocation]) -> Result<Vec<Admission>> {
        let mut known = self.find_duplicates(arrivals).await?;
        let mut admissions = Vec::new();
        let mut rows = Vec::new();
        let mut requests = Vec::new();
        let mut seen_sessions = HashSet::new();
        for new in arrivals {
            let earlier = known.get(&new.dedupe_key).cloned();
            let bytes = new.request.bytes();
            let is_delayed = new.kind_at(self.now) == InvocationKind::Delayed;
            let (id, session, replaced_bytes) = match earlier {
                Some((id, InvocationState::Failed)) if new.trigger == Trigger::Webhook => {
                    let failed = self.find(&id).await?.ok_or(sqlx::Error::RowNotFound)?;
                    (id, failed.session, Some(failed.bytes))
                }
                Some((id, _)) => {
                    admissions.push(Admission::Known(id));
                    continue;
                }
                None if !self.has_room(is_delayed, bytes, new.limit) => {
                    admissions.push(Admission::Full);
                    continue;
                }
                None if self.is_from_deleted_session(new).await? => {
                    admissions.push(Admission::SessionDeleted);
                    continue;
                }
                None => (new.id.clone(), new.session.clone(), None),
            };

            // An invocation waits if its session has an earlier invocation, in this batch or in the database.
            let waits = !is_delayed
                && !session.is_empty()
                && (!seen_sessions.insert(session.clone()) || self.first_in_session(&session).await?.is_some());
            let due_at = if waits { NEVER } else { new.delayed_until.unwrap_or_default().max(self.now) };

            if let Some(replaced_bytes) = replaced_bytes {
                self.counters.bytes += bytes - replaced_bytes;
                self.requeue_failed(&id, due_at, bytes).await?;
            } else {
                self.count_arrival(is_delayed, bytes);
                rows.push(NewRow { invocation: new, arrival: self.counters.arrivals, bytes, due_at });
            }

            if !new.dedupe_key.is_empty() {
                known.insert(new.dedupe_key.clone(), (id.clone(), InvocationState::Queued));
            }
            requests.push((id.clone(), &new.request));
            admissions.push(Admission::Queued(id));
        }

        self.insert(&rows).await?;
        let requests: Vec<_> = requests.iter().map(|(id, request)| (&**id, *request)).collect();
        self.put_messages(MessageKind::Request, &requests).await.map(|()| admissions)
    }

    fn has_room(&self, is_delayed: bool, bytes: i64, limit: BacklogLimit) -> bool {
        let counters = &self.counters;
        let fits_backlog = counters.unfinished + counters.failed < limit.count && counters.bytes + bytes <= limit.bytes;
        let fits_delayed = counters.delayed < limit.count && counters.delayed_bytes + bytes <= limit.bytes;
        // A delayed call joins the backlog unchecked, so a short delay would otherwise get past the backlog's limit.
        fits_backlog && (fits_delayed || !is_delayed)
    }

    /// Returns whether the arrival is an alarm of a session that has just been deleted, and would create it again.
    async fn is_from_deleted_session(&mut self, new: &NewInvocation) -> Result<bool> {
        let is_own = |caller: &CallingSandbox| caller.function == self.function.name && caller.session == new.session;
        let is_alarm =
            new.delayed_until.is_some() && !new.session.is_empty() && new.caller.as_ref().is_some_and(is_own);
        if !is_alarm {
            return Ok(false);
        }
        let select = "SELECT 1 FROM sandboxes WHERE org = $1 AND function_name = $2 AND session = $3";
        let select = function_query(&self.function, select).bind(&new.session);
        Ok(select.fetch_optional(&mut *self.transaction).await?.is_none())
    }

    fn count_arrival(&mut self, is_delayed: bool, bytes: i64) {
        self.counters.arrivals += 1;
        if is_delayed {
            self.counters.delayed += 1;
            self.counters.delayed_bytes += bytes;
        } else {
            self.counters.unfinished += 1;
            self.counters.bytes += bytes;
        }
    }

    /// Returns, by key, the id and the state of each stored invocation that has the same key as an arrival.
    async fn find_duplicates(
        &mut self,
        arrivals: &[NewInvocation],
    ) -> Result<HashMap<String, (String, InvocationState)>> {
        // The condition `dedupe_key <> ''` lets the database use a partial index.
        let statement = BatchStatement {
            start: "SELECT dedupe_key, id, state FROM invocations WHERE dedupe_key <> '' AND dedupe_key IN (",
            row: "?",
            end: ")",
            shared_parameters: 0,
        };
        let keys: Vec<_> = arrivals.iter().map(|new| &*new.dedupe_key).filter(|key| !key.is_empty()).collect();

        let mut known = HashMap::new();
        for batch in batches(&keys) {
            let mut select = query(statement.sql(batch.len()));
            for key in batch {
                select = select.bind(*key);
            }
            for row in select.fetch_all(&mut *self.transaction).await? {
                known.insert(row.try_get(0)?, (row.try_get(1)?, InvocationState::parse(row.try_get(2)?)?));
            }
        }
        Ok(known)
    }

    async fn insert(&mut self, rows: &[NewRow<'_>]) -> Result<()> {
        let statement = BatchStatement {
            start: "INSERT INTO invocations (org, function_name, created_at, id, trigger_kind, source, dedupe_key,
                                             session, in_session, state, arrival, bytes, due_at, delayed_until, callback,
                                             caller_function, caller_session) VALUES",
            row: "($1, $2, $3, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            end: "",
            shared_parameters: 3,
        };
        for batch in batches(rows) {
            let mut insert = function_query(&self.function, statement.sql(batch.len())).bind(self.now);
            for NewRow { invocation: new, arrival, bytes, due_at } in batch {
                let kind = new.kind_at(self.now);
                let state =
                    if kind == InvocationKind::Delayed { InvocationState::Delayed } else { InvocationState::Queued };
                let callback = new.callback.as_ref().map(to_json).transpose()?.unwrap_or_default();
                let caller = new.caller.clone().unwrap_or_default();

                insert = insert.bind(&new.id).bind(new.trigger.name()).bind(&new.source).bind(&new.dedupe_key);
                insert = insert.bind(&new.session).bind(kind as i64).bind(state.name());
                insert = insert.bind(arrival).bind(bytes).bind(due_at).bind(new.delayed_until.unwrap_or_default());
                insert = insert.bind(callback).bind(caller.function).bind(caller.session);
            }
            insert.execute(&mut *self.transaction).await?;
        }
        Ok(())
    }
}
