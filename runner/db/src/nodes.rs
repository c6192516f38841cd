//! The hosts of a cluster, and which host owns each sandbox. These queries need PostgreSQL, because leases are measured
//! on its clock.

use hearth_model::FunctionKey;
use hearth_runtime::Fingerprint;
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_as, query_scalar};

use super::sandbox_events::EventSubject;
use super::{Db, EventType, HOST_WAS_LOST, RecordedState, Result, enum_column, json_column};

/// How long after its lease has ended a node is removed: one day.
const REMOVE_NODE_AFTER_MILLIS: i64 = 86_400_000;

/// The stage of its life that a host reports being in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Starting,
    Up,
    Stopping,
    Stopped,
}

/// What a host reports about itself. It is stored as JSON each time the host renews its lease.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub name: String,
    /// The address at which other hosts reach this host, or empty if it has none.
    pub address: String,
    pub version: String,
    pub fingerprint: Option<Fingerprint>,
    pub memory_used: u64,
    pub memory_limit: u64,
    pub live_sandboxes: usize,
    /// The functions, by org and name, whose next call would have to wait for a sandbox.
    pub full: Vec<(String, String)>,
}

/// One host of the cluster.
#[derive(Debug, Clone, PartialEq)]
pub struct NodeRecord {
    pub id: String,
    pub phase: Phase,
    pub is_drained: bool,
    /// The milliseconds that were left of the lease when the row was read. A negative number means that it has ended.
    pub lease_left: i64,
    /// A counter that grows whenever another host hands a sandbox over to this host.
    pub arrivals: i64,
    pub report: Report,
}

pub(crate) const SELECT_NODES: &str =
    "SELECT id, phase, is_drained, lease_until - clock_millis() AS lease_left, arrivals, report FROM nodes ORDER BY id";

impl NodeRecord {
    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            phase: enum_column(row, "phase")?,
            is_drained: row.try_get::<i64, _>("is_drained")? != 0,
            lease_left: row.try_get("lease_left")?,
            arrivals: row.try_get("arrivals")?,
            report: json_column(row, "report")?,
        })
    }

    pub fn is_alive(&self) -> bool {
        self.lease_left >= 0
    }

    /// Returns whether the host may be given new sandboxes.
    pub fn takes_work(&self) -> bool {
        self.is_alive() && self.phase == Phase::Up && !self.is_drained
    }
}

/// The node that owns a sandbox.
pub struct SandboxOwner {
    pub sandbox: String,
    pub owner: String,
    /// Whether the owner's lease was still valid when the row was read.
    pub has_lease: bool,
}

macro_rules! select_owner {
    ($rest:literal) => {
        concat!(
            "SELECT s.id, s.owner, n.lease_until >= clock_millis() FROM sandboxes s JOIN nodes n ON n.id = s.owner ",
            $rest
        )
    };
}

fn read_owner(row: (String, String, bool)) -> SandboxOwner {
    let (sandbox, owner, has_lease) = row;
    SandboxOwner { sandbox, owner, has_lease }
}

impl Db {
    pub async fn cluster_id(&self) -> Result<String> {
        query_scalar("SELECT id FROM cluster").fetch_one(&self.pool).await
    }

    pub async fn nodes(&self) -> Result<Vec<NodeRecord>> {
        query(SELECT_NODES).fetch_all(&self.pool).await?.iter().map(NodeRecord::read).collect()
    }

    /// Returns the id and the number of sandboxes of each node that has any.
    pub async fn count_sandboxes(&self) -> Result<Vec<(String, i64)>> {
        query_as("SELECT owner, COUNT(*) FROM sandboxes GROUP BY owner").fetch_all(&self.pool).await
    }

    pub async fn set_drained(&self, node: &str, is_drained: bool) -> Result<()> {
        let update = query("UPDATE nodes SET is_drained = $1 WHERE id = $2").bind(i64::from(is_drained)).bind(node);
        update.execute(&self.writer).await.map(drop)
    }

    pub async fn sandbox_owner(&self, sandbox: &str) -> Result<Option<SandboxOwner>> {
        Ok(query_as(select_owner!("WHERE s.id = $1")).bind(sandbox).fetch_optional(&self.pool).await?.map(read_owner))
    }

    pub async fn session_owner(&self, function: &FunctionKey, session: &str) -> Result<Option<SandboxOwner>> {
        let select = query_as(select_owner!("WHERE s.org = $1 AND s.function_name = $2 AND s.session = $3"));
        Ok(select
            .bind(&function.org)
            .bind(&function.name)
            .bind(session)
            .fetch_optional(&self.pool)
            .await?
            .map(read_owner))
    }

    /// Returns the id and the epoch of each sandbox that this node owns.
    pub async fn own_epochs(&self) -> Result<Vec<(String, i64)>> {
        query_as("SELECT id, epoch FROM sandboxes WHERE owner = $1").bind(&self.node).fetch_all(&self.pool).await
    }

    /// Gives one of this node's suspended or failed sandboxes to the node `to`. Nothing changes unless that node takes
    /// work. The statement also increments the recipient's `arrivals`, which makes it look for new sandboxes.
    pub async fn hand_over(&self, sandbox: &str, to: &str) -> Result<()> {
        let update = query(
            "WITH recipient AS (UPDATE nodes SET arrivals = arrivals + 1
                 WHERE id = $3 AND phase = 'up' AND is_drained = 0 AND lease_until >= clock_millis() RETURNING id)
             UPDATE sandboxes SET owner = recipient.id, epoch = epoch + 1 FROM recipient
             WHERE sandboxes.id = $1 AND owner = $2 AND state IN ('suspended', 'failed')",
        );
        update.bind(sandbox).bind(&self.node).bind(to).execute(&self.writer).await.map(drop)
    }

    /// Takes sandboxes from the node `from`, if its lease has ended, and returns their ids. Without a `sandbox`, it
    /// takes any, up to `limit`. A sandbox that was running or paused becomes failed.
    ///
    /// The statement locks the node's row, so a host that has renewed its lease cannot lose a sandbox afterwards.
    pub async fn take_over(&self, from: &str, sandbox: Option<&str>, limit: i64) -> Result<Vec<String>> {
        let update = query(
            "WITH taken AS (SELECT id, state FROM sandboxes WHERE owner = $2 AND ($3 = '' OR id = $3)
                 LIMIT $4 FOR UPDATE SKIP LOCKED)
             UPDATE sandboxes s SET owner = $1, epoch = epoch + 1,
                 state = CASE WHEN s.state = 'suspended' THEN s.state ELSE 'failed' END
             FROM taken WHERE s.id = taken.id
             AND owner = (SELECT id FROM nodes WHERE id = $2 AND lease_until < clock_millis() FOR SHARE)
             RETURNING s.id, org, function_name, session, taken.state AS state_before",
        );
        let update = update.bind(&self.node).bind(from).bind(sandbox.unwrap_or_default()).bind(limit);

        let mut transaction = self.begin().await?;
        let mut ids = Vec::new();
        for row in update.fetch_all(&mut *transaction).await? {
            let subject = EventSubject::read(&row)?;
            if enum_column::<RecordedState>(&row, "state_before")?.is_live() {
                subject.announce(&mut transaction, EventType::SandboxLost, Some(HOST_WAS_LOST)).await?;
            }
            ids.push(subject.id);
        }
        transaction.commit().await.map(|()| ids)
    }

    /// Abandons the objects that `node` was writing when its lease ended, and releases the snapshots that it held. Does
    /// nothing while `node` has its lease. Once the lease has been over for a day, this host also becomes the owner of
    /// that node's objects, and removes the node if it owns no sandboxes.
    pub async fn clean_up_after_node(&self, node: &str) -> Result<()> {
        let mut transaction = self.begin_collecting().await?;

        // The lock keeps the node from renewing its lease during the cleanup.
        let lock = query_scalar::<_, i64>(
            "SELECT clock_millis() - GREATEST(lease_until, created_at) FROM nodes
             WHERE id = $1 AND lease_until < clock_millis() FOR NO KEY UPDATE",
        );
        let Some(millis_since_lease) = lock.bind(node).fetch_optional(&mut *transaction).await? else { return Ok(()) };

        for update in [
            "UPDATE objects SET state = 'dead' WHERE owner = $1 AND state = 'pending'",
            "UPDATE snapshots SET keeping = 'automatic' WHERE keeping = 'held'
             AND EXISTS (SELECT 1 FROM objects o WHERE o.id = snapshots.id AND owner = $1)",
        ] {
            query(update).bind(node).execute(&mut *transaction).await?;
        }

        if millis_since_lease > REMOVE_NODE_AFTER_MILLIS {
            let adopt = query("UPDATE objects SET owner = $1 WHERE owner = $2").bind(&self.node).bind(node);
            adopt.execute(&mut *transaction).await?;
            let delete = "DELETE FROM nodes WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE owner = $1)";
            query(delete).bind(node).execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }
}
