//! A host's two connections of its own: one renews its lease, and one hears of changes. Neither waits for the pool.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_model::FunctionKey;
use sqlx::postgres::PgListener;
use sqlx::{AnyConnection, Connection, query, query_as};

use super::dialect::with_tls_default;
use super::nodes::SELECT_NODES;
use super::sandboxes::word;
use super::{Db, NodeRecord, Phase, Report, Result, json};

const CHANNEL: &str = "hearth";

pub struct Line(AnyConnection);

impl Line {
    pub async fn open(url: &str) -> Result<Self> {
        AnyConnection::connect(&with_tls_default(url)).await.map(Self)
    }

    /// From now on, only this `run` can renew the node's lease. Returns false while another has that.
    pub async fn enrol(&mut self, node: &str, run: &str) -> Result<bool> {
        let update = query("UPDATE nodes SET run = $1 WHERE id = $2 AND (run = $1 OR lease_until < clock_millis())");
        Ok(update.bind(run).bind(node).execute(&mut self.0).await?.rows_affected() > 0)
    }

    /// Returns false if another server has enrolled under the same id. A node that was forgotten comes back.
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
        let upsert = upsert.bind(node).bind(run).bind(lease.as_millis() as i64).bind(word(phase)).bind(json(report)?);
        Ok(upsert.execute(&mut self.0).await?.rows_affected() > 0)
    }

    /// Every node, and each topic's revision.
    pub async fn look(&mut self) -> Result<(Vec<NodeRecord>, BTreeMap<String, i64>)> {
        let nodes = query(SELECT_NODES).fetch_all(&mut self.0).await?;
        let revisions = query_as("SELECT topic, revision FROM revisions").fetch_all(&mut self.0).await?;
        Ok((nodes.iter().map(NodeRecord::read).collect::<Result<_>>()?, revisions.into_iter().collect()))
    }
}

pub enum Ring {
    /// A node or a revision has changed.
    Look,
    /// The function has invocations that the host which rang cannot run.
    Queue(FunctionKey),
}

pub struct ChangeListener(PgListener);

impl ChangeListener {
    pub async fn open(url: &str) -> Result<Self> {
        let mut listener = PgListener::connect(&with_tls_default(url)).await?;
        listener.listen(CHANNEL).await.map(|()| Self(listener))
    }

    pub async fn next(&mut self) -> Result<Ring> {
        Ok(match self.0.recv().await?.payload().split_once('/') {
            Some((org, name)) => Ring::Queue(FunctionKey { org: org.into(), name: name.into() }),
            None => Ring::Look,
        })
    }
}

impl Db {
    pub async fn ring_for(&self, function: &FunctionKey) -> Result<()> {
        let notify = query("SELECT 1 FROM pg_notify($1, $2)").bind(CHANNEL);
        notify.bind(format!("{}/{}", function.org, function.name)).execute(&self.pool).await.map(drop)
    }
}
