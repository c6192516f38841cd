//! The server's records, in SQLite or PostgreSQL.
//!
//! [`Db`] is the handle to the database. Each module adds the queries for one kind of record to it. A query is written
//! once for both databases, `pool` runs it on either, and `dialect` holds the SQL that differs between them.
//!
//! SQLite has no `SELECT ... FOR UPDATE`, so a transaction locks a row by setting one of its columns to itself.

mod audit;
mod build_cache;
mod callbacks;
mod clear_data;
mod columns;
mod connections;
mod copy;
mod data_keys;
mod deltas;
mod dialect;
mod functions;
mod grants;
mod history;
mod invocations;
mod keys;
mod leases;
mod messages;
mod nodes;
mod objects;
mod orgs;
mod pool;
mod queue;
mod releases;
mod rotation;
mod sandbox_events;
mod sandbox_records;
mod sandboxes;
mod schema;
mod secrets;
mod snapshots;
mod subscriptions;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;
mod toolkits;

use std::sync::Arc;

use anyhow::{Context, bail};
use hearth_model::clock::now;
use sqlx::{query, query_scalar};

pub use self::audit::{AuditEntry, AuditFilter, AuditOutcome};
pub use self::callbacks::{
    CallbackClaim, CallbackLane, CallbackOutcome, CallbackProgress, CallbackSubject, CallbackTarget,
};
pub use self::clear_data::{ClearBlob, ClearMessage};
use self::columns::{enum_column, enum_name, json_column, to_json};
use self::connections::{Connections, Transaction};
use self::data_keys::Keyring;
pub use self::data_keys::{SERVER_KEY_OWNER, WrappingKey};
pub use self::dialect::sqlite_url;
use self::dialect::{Dialect, Pools};
pub use self::functions::{KEPT_VERSIONS, NewVersion, VersionRecord};
pub use self::grants::{GrantId, GrantRecord, RefreshEnd};
pub use self::history::{HistoryRow, Steps};
pub use self::invocations::{Backlog, CallingSandbox, InvocationRecord, InvocationState, Trigger, invocation_id};
pub use self::keys::KeyRecord;
pub use self::leases::{ChangeListener, LeaseConnection, Notification};
pub use self::messages::{Message, MessageKind};
pub use self::nodes::{NodeRecord, Phase, Report, SandboxOwner};
pub use self::orgs::{OrgSettings, Quotas};
pub use self::queue::{
    Admission, AttemptResult, BacklogLimit, Claim, InvocationKind, NEVER, NewInvocation, Outcome, Queue, Tick,
};
pub use self::releases::{NewRelease, Release};
pub use self::rotation::SealedValue;
pub use self::sandbox_records::{
    HOST_WAS_LOST, PendingNotices, RecordedState, Recovery, Retention, SandboxRecord, SandboxSpec, SnapshotKind,
    SnapshotRecord, WakesFrom,
};
pub use self::secrets::SecretRecord;
pub use self::subscriptions::{EventType, Subscription, Undelivered};

pub type Result<T> = sqlx::Result<T>;

/// A handle to the database, on behalf of one node. Clones share their connections.
#[derive(Clone)]
pub struct Db {
    pool: Connections,
    /// The connections for statements that write. On PostgreSQL this is the same pool as `pool`.
    writer: Connections,
    dialect: Dialect,
    /// The id of this host's node. It is empty in a handle from [`Self::peek`].
    pub node: String,
    /// Whether other hosts may use the database too.
    is_shared: bool,
    keyring: Arc<Keyring>,
}

impl Db {
    /// Connects without migrating or changing any record, so it is safe beside a running server. Use the result only to
    /// read what every version of the schema has. A missing SQLite file is created, so check for that first.
    pub async fn peek(url: &str) -> anyhow::Result<Self> {
        let Pools { pool, dialect, .. } = dialect::connect(url).await.context("cannot open the database")?;
        let pool = Connections::new(pool);
        Ok(Self { writer: pool.clone(), pool, dialect, node: String::new(), is_shared: false, keyring: Arc::default() })
    }

    /// Connects and migrates the schema, but registers no node.
    pub async fn connect(url: &str, node: &str) -> anyhow::Result<Self> {
        let Pools { pool, writer, dialect } = dialect::connect(url).await.context("cannot open the database")?;
        schema::migrate(&pool, node).await?;

        let pool = Connections::new(pool);
        let writer = match writer {
            Some(writer) => Connections::new(writer),
            None => pool.clone(),
        };
        Ok(Self { pool, writer, dialect, node: node.into(), is_shared: false, keyring: Arc::default() })
    }

    /// Opens the database of a single host, whose store is in its data dir. Fails if the database has another node.
    pub async fn open(url: &str, node: &str) -> anyhow::Result<Self> {
        let db = Self::connect(url, node).await?;

        // The first node to open the database becomes its only node.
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

    /// Opens the database of a cluster and registers the node. `store` is the URL of the host's store. A new node is
    /// refused unless it uses the same store as a node that already owns objects.
    pub async fn open_shared(url: &str, node: &str, store: &str) -> anyhow::Result<Self> {
        let db = Self { is_shared: true, ..Self::connect(url, node).await? };
        db.check_store(store).await?;

        let insert = query("INSERT INTO nodes (id, created_at) VALUES ($1, $2) ON CONFLICT DO NOTHING");
        insert.bind(node).bind(now()).execute(&db.writer).await?;
        Ok(db)
    }

    /// Fails if this node is new, and the nodes that own objects keep them in a store other than `store`.
    async fn check_store(&self, store: &str) -> anyhow::Result<()> {
        let select = query_scalar(
            "SELECT store FROM nodes WHERE id <> $1 AND id IN (SELECT owner FROM objects) ORDER BY lease_until DESC",
        );
        let other_stores: Vec<String> = select.bind(&self.node).fetch_all(&self.pool).await?;
        let own_row = query("SELECT 1 FROM nodes WHERE id = $1").bind(&self.node).fetch_optional(&self.pool).await?;
        if own_row.is_some() || other_stores.iter().any(|other| other == store) {
            return Ok(());
        }

        match other_stores.first().map(String::as_str) {
            Some("") => bail!(
                "this database belongs to another data dir, which holds its snapshots; run `hearth migrate` there first"
            ),
            Some(other) => bail!("the hosts of this database keep their snapshots in {other}; set `store.url` to that"),
            None => Ok(()),
        }
    }

    /// Fails the running queries, and all later queries until [`Self::reconnect`]. This is for PostgreSQL.
    pub fn disconnect(&self) {
        self.pool.disconnect();
    }

    /// Lets queries run again after [`Self::disconnect`], on new connections.
    pub fn reconnect(&self) {
        self.pool.reconnect();
    }

    /// Returns the URL of the store that holds this node's objects. It is empty for the store in the data dir.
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

    /// Begins a transaction that will write.
    async fn begin(&self) -> Result<Transaction> {
        self.writer.begin_with(self.dialect.begin_writing()).await
    }

    /// Begins a transaction that will collect unused objects. Only one of these runs at a time, across all hosts.
    async fn begin_collecting(&self) -> Result<Transaction> {
        self.writer.begin_with(self.dialect.begin_collecting()).await
    }
}
