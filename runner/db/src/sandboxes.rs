//! Sessions, and sandboxes that were made through the API.

use hearth_model::FunctionKey;
use hearth_model::config::SandboxSettings;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sqlx::any::{AnyArguments, AnyRow};
use sqlx::query::Query;
use sqlx::{Any, Row, query, query_scalar};

use super::{Db, Result, SnapshotRecord, Transaction, from_json, json};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Paused,
    Suspended,
    /// It died. Its next use goes back to its last snapshot.
    Failed,
}

impl State {
    pub fn is_live(self) -> bool {
        matches!(self, Self::Running | Self::Paused)
    }
}

/// How a sandbox uses its last snapshot.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum WakesFrom {
    Memory,
    Files,
    /// Files, and the rest may be damaged, so the next snapshot shares no page with it.
    Salvage,
}

/// What a sandbox is made of. A snapshot passes it on.
#[derive(Debug, Clone, PartialEq)]
pub struct SandboxSpec {
    /// With the version.
    pub function: Option<(String, i64)>,
    pub release: String,
    pub toolkit: String,
    pub settings: SandboxSettings,
}

/// Losses that callers have yet to be told of.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct PendingNotices {
    /// Why it died, for as long as it is `Failed`.
    pub failure: Option<String>,
    /// The snapshot that it went back to, or `none`.
    pub recovered: Option<String>,
    /// `recovered` has gone out, but not yet to one who called the program.
    pub is_told_elsewhere: bool,
    /// The program has ended, and with it what it had in memory.
    pub restarted: bool,
    /// Its last host suspended it in the middle of a background command, so the next wakes it at once.
    pub was_working: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct SandboxRecord {
    pub id: String,
    pub org: String,
    /// The node.
    pub owner: String,
    pub epoch: i64,
    pub state: State,
    /// How it last came to run.
    pub start: String,
    pub session: Option<String>,
    pub snapshot: Option<SnapshotRecord>,
    pub wakes_from: WakesFrom,
    pub lineage: SandboxSpec,
    pub news: PendingNotices,
    pub active_at: i64,
    pub created_at: i64,
}

impl SandboxRecord {
    pub fn function(&self) -> Option<(FunctionKey, i64)> {
        self.lineage.function.clone().map(|(name, version)| (FunctionKey { org: self.org.clone(), name }, version))
    }
}

pub(crate) fn word(value: impl Serialize) -> String {
    serde_json::to_value(value).ok().and_then(|value| value.as_str().map(Into::into)).unwrap_or_default()
}

pub(crate) fn from_word<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    serde_json::from_value(row.try_get::<String, _>(column)?.into()).map_err(|error| sqlx::Error::Decode(error.into()))
}

type Statement<'a> = Query<'a, Any, AnyArguments>;

impl SandboxSpec {
    /// As `function_name, version, release_id, toolkit, settings`.
    pub(crate) fn bind<'a>(&'a self, statement: Statement<'a>) -> Result<Statement<'a>> {
        let (name, version) = self.function.clone().unzip();
        Ok(statement.bind(name).bind(version).bind(&self.release).bind(&self.toolkit).bind(json(&self.settings)?))
    }

    pub(crate) fn read(row: &AnyRow, prefix: &str) -> Result<Self> {
        let at = |column: &str| format!("{prefix}{column}");
        Ok(Self {
            function: row.try_get::<Option<String>, _>(&*at("function_name"))?.zip(row.try_get(&*at("version"))?),
            release: row.try_get(&*at("release_id"))?,
            toolkit: row.try_get(&*at("toolkit"))?,
            settings: from_json(row, &at("settings"))?,
        })
    }
}

/// One statement, as another host may replace a sandbox's snapshot between two.
macro_rules! select_sandboxes {
    ($rest:literal) => {
        concat!(
            "SELECT b.*, s.id AS last_id, s.sandbox AS last_sandbox, s.kind AS last_kind, s.name AS last_name,
                    s.keeping AS last_keeping, s.parent AS last_parent, s.function_name AS last_function_name,
                    s.version AS last_version, s.release_id AS last_release_id, s.toolkit AS last_toolkit,
                    s.settings AS last_settings, s.created_at AS last_created_at, o.digest AS last_digest,
                    o.logical_bytes AS last_logical_bytes, o.stored_bytes AS last_stored_bytes
             FROM sandboxes b LEFT JOIN snapshots s ON s.id = b.snapshot LEFT JOIN objects o ON o.id = s.id ",
            $rest
        )
    };
}

fn read(row: &AnyRow) -> Result<SandboxRecord> {
    let snapshot = row.try_get::<Option<String>, _>("snapshot")?;
    Ok(SandboxRecord {
        id: row.try_get("id")?,
        org: row.try_get("org")?,
        owner: row.try_get("owner")?,
        epoch: row.try_get("epoch")?,
        state: from_word(row, "state")?,
        start: row.try_get("start")?,
        session: row.try_get("session")?,
        snapshot: snapshot.map(|_| super::snapshots::read_prefixed(row, "last_")).transpose()?,
        wakes_from: from_word(row, "wakes_from")?,
        lineage: SandboxSpec::read(row, "")?,
        news: from_json(row, "news")?,
        active_at: row.try_get("active_at")?,
        created_at: row.try_get("created_at")?,
    })
}

impl Db {
    fn bind_sandbox<'a>(&'a self, statement: Statement<'a>, record: &'a SandboxRecord) -> Result<Statement<'a>> {
        let statement = record.lineage.bind(statement)?.bind(&record.id).bind(&self.node).bind(record.epoch);
        let statement = statement.bind(word(record.state)).bind(&record.start).bind(word(record.wakes_from));
        let snapshot = record.snapshot.as_ref().map(|snapshot| snapshot.object.id.clone());
        Ok(statement.bind(snapshot).bind(record.active_at).bind(json(&record.news)?))
    }

    /// All of them or none.
    pub async fn add_sandboxes(&self, records: &[SandboxRecord]) -> Result<()> {
        let mut transaction = self.begin().await?;
        for record in records {
            let insert = query(
                "INSERT INTO sandboxes (function_name, version, release_id, toolkit, settings, id, owner, epoch, state,
                                        start, wakes_from, snapshot, active_at, news, org, session, created_at)
                 VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)",
            );
            let insert =
                self.bind_sandbox(insert, record)?.bind(&record.org).bind(&record.session).bind(record.created_at);
            insert.execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }

    /// Fails unless the sandbox is this node's, at no later epoch than the record's.
    pub async fn update_sandbox(&self, record: &SandboxRecord) -> Result<()> {
        let mut transaction = self.begin().await?;
        self.rewrite_sandbox(&mut transaction, record).await?;
        transaction.commit().await
    }

    pub(crate) async fn rewrite_sandbox(&self, transaction: &mut Transaction, record: &SandboxRecord) -> Result<()> {
        let update = query(
            "UPDATE sandboxes SET function_name = $1, version = $2, release_id = $3, toolkit = $4, settings = $5,
                                  epoch = $8, state = $9, start = $10, wakes_from = $11, snapshot = $12, active_at = $13,
                                  news = $14
             WHERE id = $6 AND owner = $7 AND epoch <= $8 RETURNING id",
        );
        self.bind_sandbox(update, record)?.fetch_one(&mut **transaction).await.map(drop)
    }

    /// Fails unless the sandbox is this node's.
    pub async fn remove_sandbox(&self, id: &str) -> Result<()> {
        let delete = query("DELETE FROM sandboxes WHERE id = $1 AND owner = $2 RETURNING id").bind(id).bind(&self.node);
        delete.fetch_all(&self.writer).await?.pop().map(drop).ok_or(sqlx::Error::RowNotFound)
    }

    pub async fn sandbox(&self, id: &str) -> Result<Option<SandboxRecord>> {
        let select = query(select_sandboxes!("WHERE b.id = $1")).bind(id);
        select.fetch_optional(&self.pool).await?.as_ref().map(read).transpose()
    }

    pub async fn own_sandboxes(&self) -> Result<Vec<SandboxRecord>> {
        let select = query(select_sandboxes!("WHERE b.owner = $1")).bind(&self.node);
        select.fetch_all(&self.pool).await?.iter().map(read).collect()
    }

    pub async fn others_sandboxes(&self, org: &str) -> Result<Vec<SandboxRecord>> {
        let select = query(select_sandboxes!("WHERE b.org = $1 AND b.owner <> $2")).bind(org).bind(&self.node);
        select.fetch_all(&self.pool).await?.iter().map(read).collect()
    }

    /// The code objects and the toolkits of the sandboxes that an earlier server may have left alive.
    pub async fn layers_in_use(&self) -> Result<Vec<String>> {
        query_scalar(
            "SELECT v.code FROM sandboxes s JOIN versions v
                 ON v.org = s.org AND v.function_name = s.function_name AND v.number = s.version
                 WHERE s.owner = $1 AND s.state IN ('running', 'paused')
             UNION SELECT 'toolkit-' || toolkit FROM sandboxes WHERE owner = $1 AND state IN ('running', 'paused')",
        )
        .bind(&self.node)
        .fetch_all(&self.pool)
        .await
    }
}
