//! Turns the changes to a sandbox's record into events for its org's subscriptions.

use serde_json::json;
use sqlx::Row;
use sqlx::any::AnyRow;

use crate::{EventType, RecordedState, Result, SandboxRecord, Transaction};

/// The sandbox that an event is about.
pub(crate) struct EventSubject {
    pub id: String,
    org: String,
    function: Option<String>,
    session: Option<String>,
}

impl EventSubject {
    pub fn of(record: &SandboxRecord) -> Self {
        Self {
            id: record.id.clone(),
            org: record.org.clone(),
            function: record.function().map(|(function, _version)| function.name),
            session: record.session.clone(),
        }
    }

    /// Reads a row of `sandboxes`.
    pub fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            org: row.try_get("org")?,
            function: row.try_get("function_name")?,
            session: row.try_get("session")?,
        })
    }

    /// Adds the event. `cause` says why a sandbox was lost.
    pub async fn announce(&self, transaction: &mut Transaction, event: EventType, cause: Option<&str>) -> Result<()> {
        let mut data = json!({"sandbox": self.id, "function": self.function, "session": self.session});
        if let Some(cause) = cause {
            data["cause"] = cause.into();
        }
        transaction.add_event(&self.org, event, data).await
    }
}

/// Returns the event that a change of state stands for. A pause and its end are no events.
pub(crate) fn event_of_change(before: RecordedState, after: RecordedState) -> Option<EventType> {
    match (before.is_live(), after) {
        (true, RecordedState::Suspended) => Some(EventType::SandboxSuspended),
        (true, RecordedState::Failed) => Some(EventType::SandboxLost),
        (false, RecordedState::Running | RecordedState::Paused) => Some(EventType::SandboxWoken),
        _ => None,
    }
}
