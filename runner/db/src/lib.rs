//! The records. Each query is written once, for SQLite and PostgreSQL; `dialect` holds what differs.

mod connections;
mod copy;
mod dialect;
mod functions;
mod invocations;
mod keys;
mod leases;
mod nodes;
mod objects;
mod orgs;
mod queue;
mod releases;
mod sandboxes;
mod secrets;
mod snapshots;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod toolkits;

use anyhow::{Context, bail};
use hearth_model::clock::now;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sqlx::any::AnyRow;
use sqlx::migrate::{MigrateError, MigrationType, Migrator};
use sqlx::{Row, SqlSafeStr, query, query_scalar};

use self::connections::{Connections, Transaction};
use self::dialect::Dialect;
pub use self::dialect::sqlite_url;
pub use self::functions::{KEPT_VERSIONS, NewVersion, VersionRecord};
pub use self::invocations::{Backlog, InvocationRecord, InvocationState, Message, Trigger, invocation_id};
pub use self::keys::KeyRecord;
pub use self::leases::{ChangeListener, Line, Ring};
pub use self::nodes::{Holding, NodeRecord, Phase, Report};
pub use self::orgs::{OrgSettings, Quotas};
pub use self::queue::{Admission, Claim, Lane, NEVER, NewInvocation, Outcome, Queue, Room, Tick, Verdict};
pub use self::releases::{NewRelease, Release};
pub use self::sandboxes::{PendingNotices, SandboxRecord, SandboxSpec, State, WakesFrom};
pub use self::secrets::SecretRecord;
pub use self::snapshots::{Keeping, Kind, SnapshotRecord};

/// It is never edited once it has been released: its checksum is in users' databases.
type Migration = (i64, &'static str, &'static str);

const MIGRATIONS: &[Migration] = &[
    (1, "functions", include_str!("../migrations/0001_functions.sql")),
    (2, "sandboxes", include_str!("../migrations/0002_sandboxes.sql")),
    (3, "egress", include_str!("../migrations/0003_egress.sql")),
    (4, "builds", include_str!("../migrations/0004_builds.sql")),
    (5, "invocations", include_str!("../migrations/0005_invocations.sql")),
    (6, "hosts", include_str!("../migrations/0006_hosts.sql")),
    (8, "quotas", include_str!("../migrations/0008_quotas.sql")),
];

pub type Result<T> = sqlx::Result<T>;

#[derive(Clone)]
pub struct Db {
    pool: Connections,
    writer: Connections,
    dialect: Dialect,
    pub node: String,
    /// Other hosts may use it too.
    is_shared: bool,
}

impl Db {
    /// Only to read what every schema has, perhaps beside a running server. It changes nothing.
    pub async fn peek(url: &str) -> anyhow::Result<Self> {
        let (pool, _, dialect) = dialect::connect(url).await.context("cannot open the database")?;
        let pool = Connections::new(pool);
        Ok(Self { writer: pool.clone(), pool, dialect, node: String::new(), is_shared: false })
    }

    /// Connects and migrates, and registers no node.
    pub async fn connect(url: &str, node: &str) -> anyhow::Result<Self> {
        let (pool, writer, dialect) = dialect::connect(url).await.context("cannot open the database")?;
        let mut migrations = [MIGRATIONS, dialect.own_migrations()].concat();
        migrations.sort();
        let migration = |(version, name, sql): Migration| {
            sqlx::migrate::Migration::new(version, name.into(), MigrationType::Simple, sql.into_sql_str(), false)
        };
        match Migrator::with_migrations(migrations.into_iter().map(migration).collect()).run(&pool).await {
            Err(MigrateError::VersionMissing(version)) => {
                bail!("the database has schema {version}, which is newer than this build; use a newer Hearth")
            }
            outcome => outcome.context("cannot bring the database's schema up to date")?,
        }
        let pool = Connections::new(pool);
        let writer = writer.map_or(pool.clone(), Connections::new);
        Ok(Self { pool, writer, dialect, node: node.into(), is_shared: false })
    }

    /// For a host whose store is its own.
    pub async fn open(url: &str, node: &str) -> anyhow::Result<Self> {
        let db = Self::connect(url, node).await?;
        let insert = query("INSERT INTO nodes (id, created_at) SELECT $1, $2 WHERE NOT EXISTS (SELECT 1 FROM nodes)");
        insert.bind(node).bind(now()).execute(&db.writer).await?;
        if query_scalar::<_, String>("SELECT id FROM nodes").fetch_all(&db.pool).await? != [node] {
            bail!(
                "this database belongs to another data dir, which holds its snapshots; use that one or an empty \
                 database. To join a cluster, also set its `store.url`"
            );
        }
        Ok(db)
    }

    /// For a host of a cluster, with the URL of its `store`.
    pub async fn open_shared(url: &str, node: &str, store: &str) -> anyhow::Result<Self> {
        let db = Self { is_shared: true, ..Self::connect(url, node).await? };
        let others = query_scalar(
            "SELECT store FROM nodes WHERE id <> $1 AND id IN (SELECT owner FROM objects) ORDER BY lease_until DESC",
        );
        let others: Vec<String> = others.bind(node).fetch_all(&db.pool).await?;
        let is_member = query("SELECT 1 FROM nodes WHERE id = $1").bind(node).fetch_optional(&db.pool).await?.is_some();
        match others.first().filter(|_| !is_member && !others.iter().any(|other| other == store)).map(String::as_str) {
            Some("") => bail!(
                "this database belongs to another data dir, which holds its snapshots; run `hearth migrate` there first"
            ),
            Some(other) => bail!("the hosts of this database keep their snapshots in {other}; set `store.url` to that"),
            None => {}
        }
        let insert = query("INSERT INTO nodes (id, created_at) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(node).bind(now()).execute(&db.writer).await?;
        Ok(db)
    }

    /// Every query fails at once, until `mend`.
    pub fn sever(&self) {
        self.pool.sever();
    }

    pub fn mend(&self) {
        self.pool.mend();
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

    async fn begin_collecting(&self) -> Result<Transaction> {
        self.writer.begin_with(self.dialect.begin_collecting()).await
    }
}

fn json(value: &impl Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| sqlx::Error::Encode(error.into()))
}

fn from_json<T: DeserializeOwned>(row: &AnyRow, column: &str) -> Result<T> {
    serde_json::from_str(&row.try_get::<String, _>(column)?).map_err(|error| sqlx::Error::Decode(error.into()))
}
