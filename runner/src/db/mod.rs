//! The records. Each query is written once, for SQLite and PostgreSQL; `dialect` holds what differs.

mod connections;
mod dialect;
mod functions;
mod invocations;
mod keys;
mod objects;
mod orgs;
mod queue;
mod releases;
mod sandboxes;
mod secrets;
mod snapshots;
#[cfg(test)]
pub mod tests;
mod toolkits;

use std::time::{SystemTime, UNIX_EPOCH};

use anyhow::{Context, bail};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;
use sqlx::migrate::{MigrateError, Migration, MigrationType, Migrator};
use sqlx::{Any, Row, SqlSafeStr, query, query_scalar};

use self::connections::Connections;
use self::dialect::Dialect;
pub use self::dialect::sqlite_url;
pub use self::functions::{FunctionKey, KEPT_VERSIONS, NewVersion, VersionRecord};
pub use self::invocations::{Backlog, InvocationRecord, InvocationState, Message, Trigger, invocation_id};
pub use self::keys::KeyRecord;
pub use self::orgs::OrgSettings;
pub use self::queue::{Admission, Claim, Lane, NEVER, NewInvocation, Outcome, Queue, Room, Tick, Verdict};
pub use self::releases::{NewRelease, Release};
pub use self::sandboxes::{Lineage, News, SandboxRecord, State, WakesFrom};
pub use self::secrets::SecretRecord;
pub use self::snapshots::{Keeping, Kind, SnapshotRecord};

pub const DEFAULT_ORG: &str = "default";

/// A migration is never edited once it has been released: its checksum is in users' databases.
const MIGRATIONS: &[(i64, &str, &str)] = &[
    (1, "functions", include_str!("../../migrations/0001_functions.sql")),
    (2, "sandboxes", include_str!("../../migrations/0002_sandboxes.sql")),
    (3, "egress", include_str!("../../migrations/0003_egress.sql")),
    (4, "builds", include_str!("../../migrations/0004_builds.sql")),
    (5, "invocations", include_str!("../../migrations/0005_invocations.sql")),
];

type Transaction = sqlx::Transaction<'static, Any>;
pub type Result<T> = sqlx::Result<T>;

#[derive(Clone)]
pub struct Db {
    pool: Connections,
    writer: Connections,
    dialect: Dialect,
    pub node: String,
}

impl Db {
    /// Connects, migrates, and registers this node.
    pub async fn open(url: &str, node: &str) -> anyhow::Result<Self> {
        let (pool, writer, dialect) = dialect::connect(url).await.context("cannot open the database")?;
        let migration = |&(version, name, sql): &(i64, &'static str, &'static str)| {
            Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        match Migrator::with_migrations(MIGRATIONS.iter().map(migration).collect()).run(&pool).await {
            Err(MigrateError::VersionMissing(version)) => {
                bail!("the database has schema {version}, which is newer than this build; use a newer Hearth")
            }
            outcome => outcome.context("cannot bring the database's schema up to date")?,
        }
        query("INSERT INTO nodes (id, created_at) SELECT $1, $2 WHERE NOT EXISTS (SELECT 1 FROM nodes)")
            .bind(node)
            .bind(now())
            .execute(&pool)
            .await?;
        if query_scalar::<_, String>("SELECT id FROM nodes").fetch_all(&pool).await? != [node] {
            bail!(
                "this database belongs to another data dir, which holds its snapshots; use that one or an empty \
                 database (several hosts on one database are not built yet)"
            );
        }
        Ok(Self { pool: Connections::new(pool), writer: Connections::new(writer), dialect, node: node.into() })
    }

    /// The URL of the store that holds what these records name. Empty for the data dir's own.
    pub async fn store_url(&self) -> Result<String> {
        query_scalar("SELECT store FROM nodes WHERE id = $1").bind(&self.node).fetch_one(&self.pool).await
    }

    pub async fn set_store_url(&self, url: &str) -> Result<()> {
        query("UPDATE nodes SET store = $1 WHERE id = $2")
            .bind(url)
            .bind(&self.node)
            .execute(&self.writer)
            .await
            .map(drop)
    }

    pub async fn close(&self) {
        self.writer.close().await;
        self.pool.close().await;
    }

    async fn begin(&self) -> Result<Transaction> {
        self.writer.begin_with(self.dialect.begin_writing()).await
    }
}

pub fn now() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_millis() as i64)
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| sqlx::Error::Encode(error.into()))
}

fn from_json<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    serde_json::from_str(&row.try_get::<String, _>(column)?).map_err(|error| sqlx::Error::Decode(error.into()))
}
