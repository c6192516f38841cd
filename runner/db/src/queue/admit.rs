//! New invocations.

use std::collections::{HashMap, HashSet};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_model::FunctionKey;
use sqlx::{Row, query};

use super::{NEVER, Queue, about, batches, repeated};
use crate::{InvocationState, Message, Result, Trigger, invocation_id};

/// How much a function's backlog may hold.
#[derive(Debug, Clone, Copy)]
pub struct Room {
    pub count: i64,
    pub bytes: i64,
}

pub struct NewInvocation {
    pub id: String,
    pub trigger: Trigger,
    pub source: String,
    /// Empty for none, as is `session`.
    dedupe_key: String,
    pub session: String,
    pub request: Message,
    pub room: Room,
}

impl NewInvocation {
    pub fn new(trigger: Trigger, source: &str, request: Message, room: Room) -> Self {
        let (dedupe_key, session) = Default::default();
        Self { id: invocation_id(), trigger, source: source.into(), dedupe_key, session, request, room }
    }

    /// Another with this `key` from the same `scope` is the same invocation.
    pub fn known_by(self, function: &FunctionKey, scope: &str, key: &[u8]) -> Self {
        let mut digest = blake3::Hasher::new();
        digest.update(format!("{}/{}/{}/{scope}/", function.org, function.name, self.trigger.name()).as_bytes());
        // Short, as each new key changes a random page of its index.
        Self { dedupe_key: BASE64_STANDARD.encode(&digest.update(key).finalize().as_bytes()[..15]), ..self }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Admission {
    Queued(String),
    /// The id that it was given before.
    Known(String),
    Full,
}

impl Queue {
    /// In the order of arrival. A webhook's delivery that has failed for good is queued again, under its first id.
    pub async fn admit(&mut self, arrivals: &[NewInvocation]) -> Result<Vec<Admission>> {
        let mut known = self.known(arrivals).await?;
        let mut admissions = Vec::new();
        let mut rows = Vec::new();
        let mut requests = Vec::new();
        let mut busy = HashSet::new();
        for new in arrivals {
            let earlier = known.get(&new.dedupe_key).cloned();
            let bytes = new.request.bytes();
            let (id, session, replaced) = match earlier {
                Some((id, InvocationState::Failed)) if new.trigger == Trigger::Webhook => {
                    let (_, session, bytes) = self.find(&id).await?.ok_or(sqlx::Error::RowNotFound)?;
                    (id, session, Some(bytes))
                }
                Some((id, _)) => {
                    admissions.push(Admission::Known(id));
                    continue;
                }
                None if self.tally.unfinished + self.tally.failed >= new.room.count
                    || self.tally.bytes + bytes > new.room.bytes =>
                {
                    admissions.push(Admission::Full);
                    continue;
                }
                None => (new.id.clone(), new.session.clone(), None),
            };
            let waits =
                !session.is_empty() && (!busy.insert(session.clone()) || self.first_of(&session).await?.is_some());
            let due_at = if waits { NEVER } else { self.now };
            self.tally.bytes += bytes - replaced.unwrap_or(0);
            if replaced.is_some() {
                self.revive(&id, due_at, bytes).await?;
            } else {
                self.tally.arrivals += 1;
                self.tally.unfinished += 1;
                rows.push((new, [self.tally.arrivals, bytes, due_at]));
            }
            if !new.dedupe_key.is_empty() {
                known.insert(new.dedupe_key.clone(), (id.clone(), InvocationState::Queued));
            }
            requests.push((id.clone(), &new.request));
            admissions.push(Admission::Queued(id));
        }
        self.insert(&rows).await?;
        let requests: Vec<_> = requests.iter().map(|(id, request)| (&**id, *request)).collect();
        self.put_messages("request", &requests).await.map(|()| admissions)
    }

    /// By key.
    async fn known(&mut self, arrivals: &[NewInvocation]) -> Result<HashMap<String, (String, InvocationState)>> {
        let select =
            ["SELECT dedupe_key, id, state FROM invocations WHERE dedupe_key <> '' AND dedupe_key IN (", "?", ")"];
        let keys: Vec<_> = arrivals.iter().map(|new| &*new.dedupe_key).filter(|key| !key.is_empty()).collect();
        let mut known = HashMap::new();
        for batch in batches(&keys) {
            let select = batch.iter().fold(query(repeated(select, 0, batch.len())), |select, key| select.bind(*key));
            for row in select.fetch_all(&mut *self.transaction).await? {
                known.insert(row.try_get(0)?, (row.try_get(1)?, InvocationState::of(row.try_get(2)?)?));
            }
        }
        Ok(known)
    }

    /// Each with its arrival, its size and when it is due.
    async fn insert(&mut self, rows: &[(&NewInvocation, [i64; 3])]) -> Result<()> {
        let insert = [
            "INSERT INTO invocations (org, function_name, created_at, id, trigger_kind, source, dedupe_key, session,
                                      in_session, arrival, bytes, due_at) VALUES",
            "($1, $2, $3, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            "",
        ];
        for batch in batches(rows) {
            let mut insert = about(&self.function, repeated(insert, 3, batch.len())).bind(self.now);
            for (new, [arrival, bytes, due_at]) in batch {
                insert = insert.bind(&new.id).bind(new.trigger.name()).bind(&new.source).bind(&new.dedupe_key);
                insert = insert.bind(&new.session).bind(i64::from(!new.session.is_empty()));
                insert = insert.bind(arrival).bind(bytes).bind(due_at);
            }
            insert.execute(&mut *self.transaction).await?;
        }
        Ok(())
    }
}
