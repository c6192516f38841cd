//! The two dedicated connections of a host in a cluster. One renews the host's lease, and the other listens for
//! changes. They are outside the pool, so that a busy pool cannot cost the host its lease.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_model::FunctionKey;
use sqlx::postgres::{PgListener, PgPoolOptions};
use sqlx::{Connection, PgConnection, query, query_as};

use super::dialect::postgres_options;
use super::nodes::SELECT_NODES;
use super::pool::AsAny;
use super::{Db, NodeRecord, Phase, Report, Result, enum_name, to_json};

/// The PostgreSQL notification channel. The triggers in the schema notify it too.
const CHANNEL: &str = "hearth";

/// The connection on which a host renews its lease and reads the state of the cluster.
pub struct LeaseConnection(PgConnection);

impl LeaseConnection {
    pub async fn open(url: &str) -> Result<Self> {
        PgConnection::connect_with(&postgres_options(url)?).await.map(Self)
    }

    /// Gives `run`, which identifies one server process, the sole right to renew the node's lease. Returns false while
    /// another process still has the lease.
    pub async fn register(&mut self, node: &str, run: &str) -> Result<bool> {
        let update = query("UPDATE nodes SET run = $1 WHERE id = $2 AND (run = $1 OR lease_until < clock_millis())");
        Ok(update.bind(run).bind(node).execute(AsAny(&mut self.0)).await?.rows_affected() > 0)
    }

    /// Extends the node's lease, and stores its phase and report. Recreates the node's row if other hosts have removed
    /// it. Returns false if another process has registered under the same node id. `run` identifies this process, as in
    /// [`Self::register`].
    pub async fn renew(
        &mut self,
        node: &str,
        run: &str,
        lease: Duration,
        phase: Phase,
        report: &Report,
    ) -> Result<bool> {
        let upsert = query(
            "INSERT INTO nodes (id, run, lease_until, phase, report, created_at)
             VALUES ($1, $2, clock_millis() + $3, $4, $5, clock_millis())
             ON CONFLICT (id) DO UPDATE SET lease_until = excluded.lease_until, phase = $4, report = $5
             WHERE nodes.run = $2",
        );
        let upsert =
            upsert.bind(node).bind(run).bind(lease.as_millis() as i64).bind(enum_name(phase)).bind(to_json(report)?);
        Ok(upsert.execute(AsAny(&mut self.0)).await?.rows_affected() > 0)
    }

    /// Returns every node, and the revision of each topic. A topic is a kind of record that hosts cache, and its
    /// revision is a counter that grows when such a record changes.
    pub async fn read_cluster(&mut self) -> Result<(Vec<NodeRecord>, BTreeMap<String, i64>)> {
        let rows = query(SELECT_NODES).fetch_all(AsAny(&mut self.0)).await?;
        let revisions = query_as("SELECT topic, revision FROM revisions").fetch_all(AsAny(&mut self.0)).await?;
        let nodes = rows.iter().map(NodeRecord::read).collect::<Result<_>>()?;
        Ok((nodes, revisions.into_iter().collect()))
    }
}

/// What a [`ChangeListener`] receives.
pub enum Notification {
    /// A node or a revision has changed.
    ClusterChanged,
    /// The function has queued invocations that the notifying host cannot run.
    Queue(FunctionKey),
}

/// The connection on which a host receives notifications.
pub struct ChangeListener(PgListener);

impl ChangeListener {
    pub async fn open(url: &str) -> Result<Self> {
        // A listener takes its options only through a pool, from which it also reconnects.
        let pool_options = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let pool = pool_options.connect_with(postgres_options(url)?).await?;
        let mut listener = PgListener::connect_with(&pool).await?;
        listener.listen(CHANNEL).await.map(|()| Self(listener))
    }

    /// Waits for the next notification.
    pub async fn next(&mut self) -> Result<Notification> {
        Ok(match self.0.recv().await?.payload().split_once('/') {
            Some((org, name)) => Notification::Queue(FunctionKey { org: org.into(), name: name.into() }),
            None => Notification::ClusterChanged,
        })
    }
}

impl Db {
    /// Notifies every host that the function has queued invocations.
    pub async fn notify_queue(&self, function: &FunctionKey) -> Result<()> {
        let notify = query("SELECT 1 FROM pg_notify($1, $2)").bind(CHANNEL);
        notify.bind(format!("{}/{}", function.org, function.name)).execute(&self.pool).await.map(drop)
    }
}
