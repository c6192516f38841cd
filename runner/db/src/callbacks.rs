//! The POSTs that Hearth has yet to send: the outcomes of queued calls, and the events of subscriptions.
//!
//! A callback is added in the transaction of the change that it reports, so a crash cannot lose it. It is then claimed
//! and retried by the same rules as an invocation.

use hearth_model::FunctionKey;
use hearth_model::clock::now;
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{AssertSqlSafe, Row, query, query_as, query_scalar};

use crate::queue::LEASE_MILLIS;
use crate::{AttemptResult, Db, InvocationState, NEVER, Result, Transaction};

/// Where a callback goes. This is stored as JSON.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CallbackTarget {
    pub url: String,
    /// The name of the secret that signs the POST, or `None` for the org's default.
    pub secret: Option<String>,
}

/// The callbacks of one function, or the events of one subscription. Each lane is claimed by itself.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct CallbackLane(pub(crate) String);

impl CallbackLane {
    pub fn of_function(function: &FunctionKey) -> Self {
        Self(format!("{}/function/{}", function.org, function.name))
    }

    pub fn of_subscription(org: &str, name: &str) -> Self {
        Self(format!("{org}/subscription/{name}"))
    }

    pub fn org(&self) -> &str {
        self.0.split('/').next().unwrap_or_default()
    }
}

/// What a callback reports.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum CallbackSubject {
    /// The outcome of the invocation with this id.
    Invocation(String),
    Event {
        subscription: String,
        body: String,
    },
}

/// An attempt to send a callback, which this host has begun.
#[derive(Debug, Clone)]
pub struct CallbackClaim {
    pub id: String,
    pub lane: CallbackLane,
    pub subject: CallbackSubject,
    /// The number of this attempt, counted from 1.
    pub attempt: i64,
    /// How many attempts failed before this attempt.
    pub failures: i64,
}

/// Everything that is recorded about a finished attempt to send a callback.
pub struct CallbackOutcome {
    pub claim: CallbackClaim,
    pub result: AttemptResult,
    /// Why the attempt failed, or empty.
    pub error: String,
}

/// How far an invocation's callback has got. The fields mean the same as those of [`crate::InvocationRecord`].
#[derive(Debug, Clone)]
pub struct CallbackProgress {
    pub state: InvocationState,
    pub attempts: i64,
    pub error: String,
    pub due_at: i64,
    pub ended_at: i64,
}

/// Returns a new id for a callback. It begins with the time, so ids sort by age.
pub(crate) fn callback_id() -> String {
    format!("msg-{:012x}{:020x}", now(), rand::random::<u128>() >> 48)
}

fn read_claim(row: &AnyRow) -> Result<CallbackClaim> {
    let subject = match row.try_get("invocation")? {
        Some(id) => CallbackSubject::Invocation(id),
        None => CallbackSubject::Event { subscription: row.try_get("subscription")?, body: row.try_get("event")? },
    };
    Ok(CallbackClaim {
        id: row.try_get("id")?,
        lane: CallbackLane(row.try_get("lane")?),
        subject,
        attempt: row.try_get("attempts")?,
        failures: row.try_get("failures")?,
    })
}

impl Db {
    /// Returns up to `limit` ids of the org's invocations whose callback is in `state`, newest first. Only ids before
    /// `before` count, unless that is empty. `function` may name the only function to look at.
    pub async fn invocation_ids_by_callback(
        &self,
        org: &str,
        function: Option<&FunctionKey>,
        state: InvocationState,
        before: &str,
        limit: usize,
    ) -> Result<Vec<String>> {
        let lane = function.map(|function| CallbackLane::of_function(function).0).unwrap_or_default();
        let select = query_scalar(
            "SELECT invocation FROM callbacks WHERE org = $1 AND state = $2 AND invocation IS NOT NULL
             AND ($3 = '' OR lane = $3) AND ($4 = '' OR invocation < $4) ORDER BY invocation DESC LIMIT $5",
        );
        select.bind(org).bind(state.name()).bind(lane).bind(before).bind(limit as i64).fetch_all(&self.pool).await
    }
}

impl Transaction {
    /// Adds the callback of an invocation that has just ended.
    pub(crate) async fn add_callback(&mut self, function: &FunctionKey, invocation: &str, now: i64) -> Result<()> {
        let insert = query("INSERT INTO callbacks (id, org, lane, invocation, due_at) VALUES ($1, $2, $3, $4, $5)");
        let insert = insert.bind(callback_id()).bind(&function.org).bind(CallbackLane::of_function(function).0);
        insert.bind(invocation).bind(now).execute(&mut **self).await?;
        self.has_new_callbacks = true;
        Ok(())
    }
}

impl Db {
    /// Waits until this host has committed a callback that is due at once. Only one task may wait for this.
    pub async fn new_callbacks(&self) {
        self.writer.new_callbacks.notified().await;
    }

    /// Returns each lane that has a callback to send, and when its next one is due.
    pub async fn next_callbacks(&self) -> Result<Vec<(CallbackLane, i64)>> {
        // The recursion steps through the index from one lane to the next. `GROUP BY` would read every row.
        let select = query_as::<_, (String, i64)>(
            "WITH RECURSIVE lanes (name) AS (
                 SELECT min(lane) FROM callbacks WHERE ended_at = 0
                 UNION ALL SELECT (SELECT min(lane) FROM callbacks WHERE ended_at = 0 AND lane > name)
                 FROM lanes WHERE name IS NOT NULL)
             SELECT name, (SELECT min(due_at) FROM callbacks WHERE ended_at = 0 AND lane = name)
             FROM lanes WHERE name IS NOT NULL",
        );
        let rows = select.fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(|(lane, due_at)| (CallbackLane(lane), due_at)).collect())
    }

    /// Records the attempts that have `ended`, and begins new ones, in one transaction. `wanted` has the most attempts
    /// to begin for each lane. An attempt that is not recorded within its lease becomes due again.
    pub async fn exchange_callbacks(
        &self,
        ended: &[CallbackOutcome],
        wanted: &[(CallbackLane, usize)],
        now: i64,
    ) -> Result<Vec<CallbackClaim>> {
        let mut transaction = self.begin().await?;
        for outcome in ended {
            self.record_callback(&mut transaction, outcome, now).await?;
        }

        let mut claims = Vec::new();
        for (lane, count) in wanted {
            let update = query(AssertSqlSafe(format!(
                "WITH due AS MATERIALIZED (SELECT id FROM callbacks WHERE lane = $1 AND ended_at = 0 AND due_at <= $2
                     ORDER BY due_at, id LIMIT $3 {})
                 UPDATE callbacks SET state = 'running', attempts = attempts + 1, owner = $4, due_at = $5
                 WHERE id IN (SELECT id FROM due) RETURNING id, lane, invocation, subscription, event, attempts, failures",
                self.dialect.skip_locked_rows()
            )));
            let update = update.bind(&lane.0).bind(now).bind(*count as i64).bind(&self.node).bind(now + LEASE_MILLIS);
            for row in update.fetch_all(&mut *transaction).await? {
                claims.push(read_claim(&row)?);
            }
        }
        transaction.commit().await.map(|()| claims)
    }

    /// Records one outcome, unless a later attempt has begun. An event that has been delivered is deleted.
    async fn record_callback(&self, transaction: &mut Transaction, outcome: &CallbackOutcome, now: i64) -> Result<()> {
        let CallbackOutcome { claim, result, error } = outcome;
        if *result == AttemptResult::Succeeded && matches!(claim.subject, CallbackSubject::Event { .. }) {
            let delete = query("DELETE FROM callbacks WHERE id = $1").bind(&claim.id);
            return delete.execute(&mut **transaction).await.map(drop);
        }

        let row = result.row_after(claim.attempt, claim.failures, now);
        let update = query(
            "UPDATE callbacks SET state = $1, attempts = $2, failures = $3, due_at = $4, ended_at = $5, error = $6
             WHERE id = $7 AND state = 'running' AND owner = $8 AND attempts = $9",
        );
        let update = row.bind_to(update, error).bind(&claim.id).bind(&self.node).bind(claim.attempt);
        update.execute(&mut **transaction).await.map(drop)
    }

    /// Queues again the callbacks that this node was sending, without counting a failure. Call this at startup.
    pub async fn release_own_callbacks(&self, now: i64) -> Result<()> {
        let update = query(
            "UPDATE callbacks SET state = 'queued', due_at = $1, error = 'the server stopped'
             WHERE ended_at = 0 AND state = 'running' AND owner = $2",
        );
        update.bind(now).bind(&self.node).execute(&self.writer).await.map(drop)
    }

    /// Returns how far an invocation's callback has got, or `None` until the invocation has ended.
    pub async fn callback_progress(&self, invocation: &str) -> Result<Option<CallbackProgress>> {
        let select = query_as("SELECT state, attempts, error, due_at, ended_at FROM callbacks WHERE invocation = $1");
        let row: Option<(String, _, _, _, _)> = select.bind(invocation).fetch_optional(&self.pool).await?;
        let Some((state, attempts, error, due_at, ended_at)) = row else { return Ok(None) };
        Ok(Some(CallbackProgress { state: InvocationState::parse(&state)?, attempts, error, due_at, ended_at }))
    }

    /// Makes an invocation's callback due now, if it has failed or waits for a retry. Returns whether it was either.
    pub async fn retry_callback(&self, invocation: &str, now: i64) -> Result<bool> {
        let update = query(
            "UPDATE callbacks SET failures = CASE WHEN due_at = $3 THEN 0 ELSE failures END, state = 'queued',
                 ended_at = 0, due_at = $1 WHERE invocation = $2 AND state IN ('queued', 'failed')",
        );
        let updated = update.bind(now).bind(invocation).bind(NEVER).execute(&self.writer).await?.rows_affected();
        self.writer.new_callbacks.notify_one();
        Ok(updated > 0)
    }
}
