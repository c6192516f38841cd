//! The entries of the audit log, which says who has changed what.

use std::time::{SystemTime, UNIX_EPOCH};

use hearth_model::clock;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use sqlx::{AssertSqlSafe, query, query_as, query_scalar};

use super::{Db, Result, json_column, to_json};

/// One change that a caller has asked for.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct AuditEntry {
    pub id: String,
    pub time: String,
    pub org: String,
    /// The kind of thing and what was done to it, such as `secret.set`.
    pub action: String,
    /// The name or id of that thing.
    pub target: String,
    /// The target's name as `FUNCTION/SESSION`, if it is a session.
    pub session: Option<String>,
    /// The id of the caller's key. It is null for a command on the server's own host, which needs no key.
    pub key: Option<String>,
    /// The name that the key had.
    pub key_name: Option<String>,
    /// Whether the caller was the server's operator.
    pub operator: bool,
    /// The names of the settings that the request has set or changed, without their values.
    pub fields: Vec<String>,
    /// What the change has made: copies of a sandbox, a snapshot, or a function's version.
    pub created: Vec<String>,
    pub outcome: AuditOutcome,
}

/// `unknown` means that the change is still running, or that its caller or the server went away before its end.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum AuditOutcome {
    #[default]
    Unknown,
    Done,
    Failed,
}

impl AuditEntry {
    /// Returns an entry with a new id and the current time.
    pub fn new(org: &str, action: &str, target: &str) -> Self {
        let micros = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64;
        Self {
            id: format!("{}{:08x}", id_prefix(micros), rand::random::<u32>()),
            time: clock::rfc3339_with_millis(micros / 1000),
            org: org.into(),
            action: action.into(),
            target: target.into(),
            ..Self::default()
        }
    }

    /// Returns the kind of thing that was changed, such as `secret`.
    pub fn kind(&self) -> &str {
        self.action.split('.').next().unwrap_or_default()
    }
}

/// Returns the start of the ids of a moment. Ids therefore sort by time.
fn id_prefix(unix_micros: i64) -> String {
    format!("aud-{unix_micros:014x}")
}

/// Selects entries. A field that is `None` selects all.
#[derive(Default)]
pub struct AuditFilter {
    pub kind: Option<String>,
    /// An entry's target, or its session.
    pub target: Option<String>,
    pub key: Option<String>,
    /// Only entries that are older than the entry with this id are selected.
    pub before: Option<String>,
}

impl Db {
    /// Adds an entry, or replaces the one with the same id.
    pub async fn put_audit_entry(&self, entry: &AuditEntry) -> Result<()> {
        let upsert = query(
            "INSERT INTO audit (id, org, kind, target, session, key_id, entry) VALUES ($1, $2, $3, $4, $5, $6, $7)
             ON CONFLICT (id) DO UPDATE SET org = $2, target = $4, session = $5, entry = $7",
        );
        let upsert = upsert.bind(&entry.id).bind(&entry.org).bind(entry.kind()).bind(&entry.target);
        upsert
            .bind(entry.session.as_deref().unwrap_or_default())
            .bind(entry.key.as_deref().unwrap_or_default())
            .bind(to_json(entry)?)
            .execute(&self.writer)
            .await
            .map(drop)
    }

    pub async fn remove_audit_entry(&self, id: &str) -> Result<()> {
        query("DELETE FROM audit WHERE id = $1").bind(id).execute(&self.writer).await.map(drop)
    }

    /// Returns up to `limit` of an org's entries, newest first.
    pub async fn audit_entries(&self, org: &str, filter: &AuditFilter, limit: i64) -> Result<Vec<AuditEntry>> {
        let tests = [
            ("= kind", &filter.kind),
            ("IN (target, session)", &filter.target),
            ("= key_id", &filter.key),
            ("> id", &filter.before),
        ];
        let mut conditions = String::new();
        let mut values = Vec::new();
        for (test, value) in tests {
            if let Some(value) = value {
                values.push(value);
                conditions += &format!(" AND ${} {test}", values.len() + 2);
            }
        }

        let sql = format!("SELECT entry FROM audit WHERE org = $1{conditions} ORDER BY id DESC LIMIT $2");
        let mut select = query(AssertSqlSafe(sql)).bind(org).bind(limit);
        for value in values {
            select = select.bind(value);
        }
        select.fetch_all(&self.pool).await?.iter().map(|row| json_column(row, "entry")).collect()
    }

    /// Removes the entries from before `oldest_kept`, which is in Unix milliseconds. Of each kind in each org, it also
    /// removes all but the newest `max_per_kind`.
    pub async fn prune_audit_log(&self, oldest_kept: i64, max_per_kind: i64) -> Result<()> {
        query("DELETE FROM audit WHERE id < $1").bind(id_prefix(oldest_kept * 1000)).execute(&self.writer).await?;

        let select =
            query_as::<_, (String, String)>("SELECT org, kind FROM audit GROUP BY org, kind HAVING COUNT(*) > $1");
        for (org, kind) in &select.bind(max_per_kind).fetch_all(&self.pool).await? {
            let select = query_scalar::<_, String>(
                "SELECT id FROM audit WHERE org = $1 AND kind = $2 ORDER BY id DESC LIMIT 1 OFFSET $3",
            );
            let newest_removed = select.bind(org).bind(kind).bind(max_per_kind).fetch_optional(&self.pool).await?;
            let delete = query("DELETE FROM audit WHERE org = $1 AND kind = $2 AND id <= $3").bind(org).bind(kind);
            delete.bind(newest_removed.unwrap_or_default()).execute(&self.writer).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::on_both;

    /// Adds an entry at this many milliseconds since 1970, with that number as its target.
    async fn add(db: &Db, org: &str, action: &str, millis: i64) {
        let entry = AuditEntry { id: id_prefix(millis * 1000), ..AuditEntry::new(org, action, &millis.to_string()) };
        db.put_audit_entry(&entry).await.unwrap();
    }

    async fn targets(db: &Db, org: &str) -> Vec<String> {
        let entries = db.audit_entries(org, &AuditFilter::default(), 10).await.unwrap();
        entries.into_iter().map(|entry| entry.target).collect()
    }

    #[tokio::test]
    async fn old_entries_are_removed() {
        on_both(async |db, _| {
            add(db, "a", "secret.set", 1).await;
            add(db, "a", "secret.set", 3).await;
            db.prune_audit_log(2, 10).await.unwrap();
            assert_eq!(targets(db, "a").await, ["3"]);
        })
        .await;
    }

    #[tokio::test]
    async fn many_entries_of_one_kind_push_out_only_their_like() {
        on_both(async |db, _| {
            add(db, "a", "secret.set", 1).await;
            add(db, "b", "sandbox.create", 2).await;
            for millis in 3..=6 {
                add(db, "a", "sandbox.create", millis).await;
            }
            db.prune_audit_log(0, 2).await.unwrap();
            assert_eq!(targets(db, "a").await, ["6", "5", "1"]);
            assert_eq!(targets(db, "b").await, ["2"]);
        })
        .await;
    }
}
