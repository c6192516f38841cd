//! The URLs that an org has subscribed to its events, and the events that wait to be sent there.

use hearth_model::clock::{now, rfc3339_with_millis};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_as, query_scalar};

use crate::callbacks::callback_id;
use crate::{CallbackLane, CallbackTarget, Db, Result, Transaction, json_column, to_json};

/// Something that an org can subscribe to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
pub enum EventType {
    #[serde(rename = "sandbox.suspended")]
    SandboxSuspended,
    #[serde(rename = "sandbox.woken")]
    SandboxWoken,
    #[serde(rename = "sandbox.lost")]
    SandboxLost,
    #[serde(rename = "sandbox.deleted")]
    SandboxDeleted,
    #[serde(rename = "invocation.failed")]
    InvocationFailed,
    #[serde(rename = "function.deployed")]
    FunctionDeployed,
}

impl EventType {
    pub const ALL: [Self; 6] = [
        Self::SandboxSuspended,
        Self::SandboxWoken,
        Self::SandboxLost,
        Self::SandboxDeleted,
        Self::InvocationFailed,
        Self::FunctionDeployed,
    ];
}

/// A URL that gets some of an org's events.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Subscription {
    pub name: String,
    pub target: CallbackTarget,
    pub events: Vec<EventType>,
}

/// The events of one subscription that have not been delivered.
#[derive(Debug, PartialEq, Eq)]
pub struct Undelivered {
    /// The events that are being sent, or will be tried again.
    pub pending: i64,
    pub failed: i64,
    /// Why the newest event that has been tried was not delivered.
    pub last_error: Option<String>,
}

fn read_subscription(row: &AnyRow) -> Result<Subscription> {
    Ok(Subscription {
        name: row.try_get("name")?,
        target: json_column(row, "target")?,
        events: json_column(row, "events")?,
    })
}

const SELECT_SUBSCRIPTIONS: &str = "SELECT name, target, events FROM subscriptions WHERE org = $1 ORDER BY name";

impl Transaction {
    /// Adds a callback for each of the org's subscriptions to this type of event.
    pub(crate) async fn add_event(&mut self, org: &str, event_type: EventType, data: Value) -> Result<()> {
        for row in query(SELECT_SUBSCRIPTIONS).bind(org).fetch_all(&mut **self).await? {
            let subscription = read_subscription(&row)?;
            if !subscription.events.contains(&event_type) {
                continue;
            }
            let time = now();
            let body = json!({"type": event_type, "timestamp": rfc3339_with_millis(time), "data": data});
            let lane = CallbackLane::of_subscription(org, &subscription.name);
            let insert = query(
                "INSERT INTO callbacks (id, org, lane, subscription, event, due_at) VALUES ($1, $2, $3, $4, $5, $6)",
            );
            let insert = insert.bind(callback_id()).bind(org).bind(lane.0).bind(subscription.name);
            insert.bind(body.to_string()).bind(time).execute(&mut **self).await?;
            self.has_new_callbacks = true;
        }
        Ok(())
    }
}

impl Db {
    /// Returns an org's subscriptions, sorted by name.
    pub async fn subscriptions(&self, org: &str) -> Result<Vec<Subscription>> {
        query(SELECT_SUBSCRIPTIONS).bind(org).fetch_all(&self.pool).await?.iter().map(read_subscription).collect()
    }

    /// Adds or replaces a subscription. The events that wait for it go to its new target.
    pub async fn set_subscription(&self, org: &str, subscription: &Subscription) -> Result<()> {
        let upsert = query(
            "INSERT INTO subscriptions (org, name, target, events) VALUES ($1, $2, $3, $4)
             ON CONFLICT (org, name) DO UPDATE SET target = excluded.target, events = excluded.events",
        );
        let upsert = upsert.bind(org).bind(&subscription.name).bind(to_json(&subscription.target)?);
        upsert.bind(to_json(&subscription.events)?).execute(&self.writer).await.map(drop)
    }

    /// Removes a subscription, with its undelivered events.
    pub async fn remove_subscription(&self, org: &str, name: &str) -> Result<()> {
        let mut transaction = self.begin().await?;
        for delete in [
            "DELETE FROM subscriptions WHERE org = $1 AND name = $2",
            "DELETE FROM callbacks WHERE org = $1 AND subscription = $2",
        ] {
            query(delete).bind(org).bind(name).execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }

    pub async fn undelivered_events(&self, org: &str, subscription: &str) -> Result<Undelivered> {
        let count = query_as(
            "SELECT count(CASE WHEN ended_at = 0 THEN 1 END), count(CASE WHEN ended_at > 0 THEN 1 END)
             FROM callbacks WHERE org = $1 AND subscription = $2",
        );
        let (pending, failed) = count.bind(org).bind(subscription).fetch_one(&self.pool).await?;
        let select = query_scalar(
            "SELECT error FROM callbacks WHERE org = $1 AND subscription = $2 AND error <> '' ORDER BY id DESC LIMIT 1",
        );
        let last_error = select.bind(org).bind(subscription).fetch_optional(&self.pool).await?;
        Ok(Undelivered { pending, failed, last_error })
    }

    /// Makes all of a subscription's undelivered events due now. Those that had failed get all their attempts again.
    pub async fn retry_events(&self, org: &str, subscription: &str, now: i64) -> Result<()> {
        let update = query(
            "UPDATE callbacks SET failures = CASE WHEN ended_at > 0 THEN 0 ELSE failures END, state = 'queued',
                 ended_at = 0, due_at = $1 WHERE org = $2 AND subscription = $3 AND state <> 'running'",
        );
        update.bind(now).bind(org).bind(subscription).execute(&self.writer).await?;
        self.writer.new_callbacks.notify_one();
        Ok(())
    }

    /// Deletes each subscription's undelivered events beyond its newest `kept`. Returns the org and the name of each
    /// subscription that has lost some.
    pub async fn trim_events(&self, kept: i64) -> Result<Vec<(String, String)>> {
        let select = query_as(
            "SELECT org, name, (SELECT id FROM callbacks c WHERE c.org = s.org AND subscription = s.name
                 ORDER BY id DESC LIMIT 1 OFFSET $1) FROM subscriptions s",
        );
        let rows: Vec<(String, String, Option<String>)> = select.bind(kept).fetch_all(&self.pool).await?;

        let mut trimmed = Vec::new();
        for (org, name, newest_to_delete) in rows {
            let Some(id) = newest_to_delete else { continue };
            let delete = query("DELETE FROM callbacks WHERE org = $1 AND subscription = $2 AND id <= $3");
            delete.bind(&org).bind(&name).bind(id).execute(&self.writer).await?;
            trimmed.push((org, name));
        }
        Ok(trimmed)
    }
}
