//! The hosts of a cluster, and which of them owns each sandbox. PostgreSQL only: leases are by its clock.

use hearth_model::FunctionKey;
use hearth_runtime::Fingerprint;
use serde::{Deserialize, Serialize};
use sqlx::any::AnyRow;
use sqlx::{Row, query, query_as, query_scalar};

use super::sandboxes::from_word;
use super::{Db, Result, from_json};

const FORGOTTEN_AFTER_MILLIS: i64 = 86_400_000;

/// What a host says of itself.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Phase {
    Starting,
    Up,
    Stopping,
    Stopped,
}

/// Stored as JSON, with each renewal of its lease.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Report {
    pub name: String,
    /// Where other hosts reach it.
    pub address: String,
    pub version: String,
    pub fingerprint: Option<Fingerprint>,
    pub memory_used: u64,
    pub memory_limit: u64,
    pub live_sandboxes: usize,
    /// The functions, by org and name, whose next call would wait in line.
    pub full: Vec<(String, String)>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct NodeRecord {
    pub id: String,
    pub phase: Phase,
    pub is_drained: bool,
    /// Milliseconds, as it was read. Below zero, the lease is over.
    pub lease_left: i64,
    pub arrivals: i64,
    pub report: Report,
}

pub(crate) const SELECT_NODES: &str =
    "SELECT id, phase, is_drained, lease_until - clock_millis() AS lease_left, arrivals, report FROM nodes ORDER BY id";

impl NodeRecord {
    pub(crate) fn read(row: &AnyRow) -> Result<Self> {
        Ok(Self {
            id: row.try_get("id")?,
            phase: from_word(row, "phase")?,
            is_drained: row.try_get::<i64, _>("is_drained")? != 0,
            lease_left: row.try_get("lease_left")?,
            arrivals: row.try_get("arrivals")?,
            report: from_json(row, "report")?,
        })
    }

    pub fn is_alive(&self) -> bool {
        self.lease_left >= 0
    }

    pub fn takes_work(&self) -> bool {
        self.is_alive() && self.phase == Phase::Up && !self.is_drained
    }
}

/// A sandbox's owner.
pub struct Holding {
    pub sandbox: String,
    pub owner: String,
    pub has_lease: bool,
}

macro_rules! select_holding {
    ($rest:literal) => {
        concat!(
            "SELECT s.id, s.owner, n.lease_until >= clock_millis() FROM sandboxes s JOIN nodes n ON n.id = s.owner ",
            $rest
        )
    };
}

fn holding((sandbox, owner, has_lease): (String, String, bool)) -> Holding {
    Holding { sandbox, owner, has_lease }
}

impl Db {
    pub async fn cluster_id(&self) -> Result<String> {
        query_scalar("SELECT id FROM cluster").fetch_one(&self.pool).await
    }

    pub async fn nodes(&self) -> Result<Vec<NodeRecord>> {
        query(SELECT_NODES).fetch_all(&self.pool).await?.iter().map(NodeRecord::read).collect()
    }

    /// For each node that has any.
    pub async fn count_sandboxes(&self) -> Result<Vec<(String, i64)>> {
        query_as("SELECT owner, COUNT(*) FROM sandboxes GROUP BY owner").fetch_all(&self.pool).await
    }

    pub async fn set_drained(&self, node: &str, is_drained: bool) -> Result<()> {
        let update = query("UPDATE nodes SET is_drained = $1 WHERE id = $2").bind(i64::from(is_drained)).bind(node);
        update.execute(&self.writer).await.map(drop)
    }

    pub async fn holding(&self, sandbox: &str) -> Result<Option<Holding>> {
        Ok(query_as(select_holding!("WHERE s.id = $1")).bind(sandbox).fetch_optional(&self.pool).await?.map(holding))
    }

    pub async fn holding_of_session(&self, function: &FunctionKey, session: &str) -> Result<Option<Holding>> {
        let select = query_as(select_holding!("WHERE s.org = $1 AND s.function_name = $2 AND s.session = $3"));
        Ok(select.bind(&function.org).bind(&function.name).bind(session).fetch_optional(&self.pool).await?.map(holding))
    }

    /// The id and the epoch of each of this node's.
    pub async fn own_epochs(&self) -> Result<Vec<(String, i64)>> {
        query_as("SELECT id, epoch FROM sandboxes WHERE owner = $1").bind(&self.node).fetch_all(&self.pool).await
    }

    /// For one of this node's that is not live. Nothing changes unless the other takes work.
    pub async fn hand_over(&self, sandbox: &str, to: &str) -> Result<()> {
        let update = query(
            "WITH heir AS (UPDATE nodes SET arrivals = arrivals + 1
                 WHERE id = $3 AND phase = 'up' AND is_drained = 0 AND lease_until >= clock_millis() RETURNING id)
             UPDATE sandboxes SET owner = heir.id, epoch = epoch + 1 FROM heir
             WHERE sandboxes.id = $1 AND owner = $2 AND state IN ('suspended', 'failed')",
        );
        update.bind(sandbox).bind(&self.node).bind(to).execute(&self.writer).await.map(drop)
    }

    /// Takes that sandbox, or with an empty id any, from a node whose lease is over. One that was live has failed. The
    /// node's row is locked, so a host that has renewed its lease can no longer lose anything.
    pub async fn take_over(&self, from: &str, sandbox: &str, limit: i64) -> Result<Vec<String>> {
        let update = query_scalar(
            "UPDATE sandboxes SET owner = $1, epoch = epoch + 1,
                 state = CASE WHEN state = 'suspended' THEN state ELSE 'failed' END
             WHERE id IN (SELECT id FROM sandboxes WHERE owner = $2 AND ($3 = '' OR id = $3) LIMIT $4 FOR UPDATE SKIP LOCKED)
             AND owner = (SELECT id FROM nodes WHERE id = $2 AND lease_until < clock_millis() FOR SHARE) RETURNING id",
        );
        update.bind(&self.node).bind(from).bind(sandbox).bind(limit).fetch_all(&self.writer).await
    }

    /// Gives up what a node was writing when it went. After a day, and once it owns nothing, it is forgotten.
    pub async fn clear_up_after(&self, node: &str) -> Result<()> {
        let mut transaction = self.begin_collecting().await?;
        let lock = query_scalar::<_, i64>(
            "SELECT clock_millis() - GREATEST(lease_until, created_at) FROM nodes
             WHERE id = $1 AND lease_until < clock_millis() FOR NO KEY UPDATE",
        );
        let Some(gone_for) = lock.bind(node).fetch_optional(&mut *transaction).await? else { return Ok(()) };
        for update in [
            "UPDATE objects SET state = 'dead' WHERE owner = $1 AND state = 'pending'",
            "UPDATE snapshots SET keeping = 'automatic' WHERE keeping = 'held'
             AND EXISTS (SELECT 1 FROM objects o WHERE o.id = snapshots.id AND owner = $1)",
        ] {
            query(update).bind(node).execute(&mut *transaction).await?;
        }
        if gone_for > FORGOTTEN_AFTER_MILLIS {
            let inherit = query("UPDATE objects SET owner = $1 WHERE owner = $2").bind(&self.node).bind(node);
            inherit.execute(&mut *transaction).await?;
            let forget = "DELETE FROM nodes WHERE id = $1 AND NOT EXISTS (SELECT 1 FROM sandboxes WHERE owner = $1)";
            query(forget).bind(node).execute(&mut *transaction).await?;
        }
        transaction.commit().await
    }
}
