//! Renews this host's lease, and reads what has changed.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, ensure};
use hearth_db::{ChangeListener, Db, LeaseConnection, Notification, Phase, Report};
use hearth_model::config::ClusterSettings;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::host_lease::uptime;
use super::{Cluster, HostLease, View, own_report};
use crate::failpoint;

const RENEW_EVERY: Duration = Duration::from_secs(1);
/// So that a storm of changes costs a bounded number of queries.
const MIN_GAP: Duration = Duration::from_millis(20);
/// A listener that was cut off hears nothing, and does not know.
const RELISTEN_AFTER: Duration = Duration::from_secs(60);

struct Heart {
    cluster: Arc<Cluster>,
    db: Db,
    url: String,
    run: String,
    report: Report,
    line: Option<LeaseConnection>,
}

impl Cluster {
    /// Returns with the lease, so that no sandbox which the records then give to this host can be taken from it. `run`
    /// names the data dir's place: a server that was there before is dead, and one elsewhere is waited out.
    pub async fn join(
        db: Db,
        url: &str,
        settings: ClusterSettings,
        (address, run): (String, String),
        host_lease: Arc<HostLease>,
    ) -> anyhow::Result<Arc<Self>> {
        let report = own_report(settings.name.clone(), address);
        let cluster = Arc::new(Self::new(db.node.clone(), settings, host_lease));
        let mut line = LeaseConnection::open(url).await?;
        let deadline = Instant::now() + cluster.settings.lease + RENEW_EVERY;
        while !line.register(&db.node, &run).await? {
            ensure!(
                Instant::now() < deadline,
                "another server is running as {}, so this data dir is a copy of that one's; give it an empty one",
                db.node
            );
            sleep(RENEW_EVERY).await;
        }
        let mut heart =
            Heart { cluster: cluster.clone(), db: db.clone(), url: url.into(), run, report, line: Some(line) };
        heart.beat(true).await.context("cannot join the cluster")?;
        let all = cluster.clone();
        let url = url.to_owned();
        tokio::spawn(cluster.has_left.clone().run_until_cancelled_owned(async move {
            tokio::join!(heart.keep_beating(), all.keep_listening(&url), all.keep_ringing(&db), all.keep_watch(&db))
        }));
        Ok(cluster)
    }

    async fn keep_listening(&self, url: &str) {
        loop {
            let listen = async {
                let mut bell = timeout(RELISTEN_AFTER, ChangeListener::open(url)).await.ok()?.ok()?;
                loop {
                    match timeout(RELISTEN_AFTER, bell.next()).await {
                        Ok(Ok(Notification::ClusterChanged)) => self.look_now.notify_one(),
                        Ok(Ok(Notification::Queue(function))) => self.rung.post(function),
                        Ok(Err(_)) => return None,
                        Err(_) => return Some(()),
                    }
                }
            };
            tokio::select! {
                outcome = listen => sleep(outcome.map_or(RENEW_EVERY, |()| Duration::ZERO)).await,
                () = self.host_lease.end() => {}
            }
        }
    }

    async fn keep_ringing(&self, db: &Db) {
        loop {
            for function in self.to_ring.collect().await {
                // Hosts also look by themselves.
                let _ = db.notify_queue(&function).await;
            }
            sleep(5 * MIN_GAP).await;
        }
    }

    /// Ends the waits that the loss of the lease has made pointless.
    async fn keep_watch(&self, db: &Db) {
        loop {
            while !self.host_lease.left().is_zero() {
                sleep(self.host_lease.left().min(RENEW_EVERY)).await;
            }
            tracing::warn!("the lease has run out: sessions and sandboxes are refused until the database answers");
            db.disconnect();
            self.host_lease.announce_end();
            while self.host_lease.left().is_zero() {
                sleep(MIN_GAP).await;
            }
        }
    }
}

impl Heart {
    async fn keep_beating(&mut self) {
        let cluster = self.cluster.clone();
        let mut last_failure = None;
        let mut phases = cluster.phase.subscribe();
        let mut renew_at = Instant::now();
        let every = RENEW_EVERY.min(cluster.settings.lease / 10);
        loop {
            let renews = tokio::select! {
                biased;
                () = sleep_until(renew_at) => true,
                _ = phases.changed() => true,
                () = cluster.look_now.notified() => false,
            };
            renew_at = if renews { Instant::now() + every } else { renew_at };
            let outcome = timeout(cluster.settings.lease / 3, self.beat(renews)).await;
            let failure = outcome.unwrap_or_else(|_| Err(anyhow::anyhow!("the database does not answer"))).err();
            let failure = failure.map(|error| error.to_string());
            if let Some(cause) = failure.as_ref().filter(|_| failure != last_failure) {
                tracing::warn!("the lease was not renewed: {cause}");
            }
            last_failure = failure;
            sleep(MIN_GAP).await;
        }
    }

    /// Cancel safe: the connection is kept only after a success.
    async fn beat(&mut self, renews: bool) -> anyhow::Result<()> {
        let cluster = &self.cluster;
        let mut line = match self.line.take() {
            Some(line) => line,
            None => LeaseConnection::open(&self.url).await?,
        };
        if renews {
            cluster.reporter.get().inspect(|fill| fill(&mut self.report));
            let phase = *cluster.phase.borrow();
            let asked_at = uptime();
            let lease = if phase == Phase::Stopped { Duration::ZERO } else { cluster.settings.lease };
            ensure!(
                line.renew(&cluster.node, &self.run, lease, phase, &self.report).await?,
                "another server has joined as {}; if its data dir is a copy of this one, give it an empty one",
                cluster.node
            );
            if phase == Phase::Stopped {
                cluster.has_left.cancel();
                return Ok(());
            }
            // The database counts from a later instant, and a third is left for clocks that run at different rates.
            let own_share = if failpoint::replacement("no-fencing").is_some() { lease * 1000 } else { lease * 2 / 3 };
            if cluster.host_lease.extend(asked_at + own_share.as_millis() as u64) {
                *cluster.steady_since.lock() = Instant::now();
            }
            self.db.reconnect();
        }
        let (nodes, revisions) = line.read_cluster().await?;
        let nodes = nodes.into_iter().map(|node| (node.id.clone(), node)).collect();
        cluster.view.send_replace(View { nodes, revisions });
        self.line = Some(line);
        Ok(())
    }
}
