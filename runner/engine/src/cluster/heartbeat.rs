//! Joins the cluster, and then regularly renews this host's lease and reads the state of the other hosts.
//!
//! The heartbeat has a database connection of its own, so a busy connection pool cannot make the lease lapse.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use hearth_db::{Db, LeaseConnection, Phase, Report};
use hearth_model::config::ClusterSettings;
use tokio::time::{Instant, sleep, sleep_until, timeout};

use super::host_lease::uptime_millis;
use super::{Cluster, ClusterView, HostLease, own_report};
use crate::failpoint;

const MAX_RENEW_INTERVAL: Duration = Duration::from_secs(1);
/// A short lease is renewed more often than [`MAX_RENEW_INTERVAL`], so that it too survives several failures in a row.
const MIN_RENEWALS_PER_LEASE: u32 = 10;
/// The pause after each beat, which limits the queries that a storm of notifications can cause.
const MIN_BEAT_GAP: Duration = Duration::from_millis(20);
/// How often a host without a lease checks whether the heartbeat has renewed it.
const RENEWAL_POLL_INTERVAL: Duration = Duration::from_millis(20);

impl Cluster {
    /// Joins the cluster, and starts its background loops. The lease is held when this returns, so the sandboxes that
    /// the database then lists as this host's cannot be taken from it.
    ///
    /// `address` is where other hosts reach this one. `data_dir_id` tells the data dir apart from any copy of it.
    pub(crate) async fn join(
        db: Db,
        database_url: &str,
        settings: ClusterSettings,
        address: String,
        data_dir_id: String,
        host_lease: Arc<HostLease>,
    ) -> anyhow::Result<Arc<Self>> {
        let report = own_report(settings.name.clone(), address);
        let cluster = Arc::new(Self::new(db.node.clone(), settings, host_lease));
        let mut connection = LeaseConnection::open(database_url).await?;
        cluster.claim_node_id(&mut connection, &data_dir_id).await?;

        let mut heartbeat = Heartbeat {
            cluster: cluster.clone(),
            db,
            database_url: database_url.into(),
            data_dir_id,
            report,
            connection: Some(connection),
        };
        heartbeat.beat(Beat::RenewAndRead).await.context("cannot join the cluster")?;
        tokio::spawn(cluster.has_left.clone().run_until_cancelled_owned(cluster.clone().run_loops(heartbeat)));
        Ok(cluster)
    }

    /// Makes this server the only one that can renew the lease of this host's id.
    ///
    /// If the last server with this id used this very data dir, it must be dead, and this succeeds at once. Otherwise
    /// it may still be running, so this waits for its lease to expire.
    async fn claim_node_id(&self, connection: &mut LeaseConnection, data_dir_id: &str) -> anyhow::Result<()> {
        let deadline = Instant::now() + self.settings.lease + MAX_RENEW_INTERVAL;
        while !connection.register(&self.node, data_dir_id).await? {
            ensure!(
                Instant::now() < deadline,
                "another server is running as {}, so this data dir is a copy of that one's; give it an empty one",
                self.node
            );
            sleep(MAX_RENEW_INTERVAL).await;
        }
        Ok(())
    }

    async fn run_loops(self: Arc<Self>, mut heartbeat: Heartbeat) {
        let db = heartbeat.db.clone();
        let database_url = heartbeat.database_url.clone();
        tokio::join!(
            heartbeat.run(),
            self.receive_notifications(&database_url),
            self.send_notifications(&db),
            self.interrupt_waits_on_lapse(&db),
        );
    }

    /// Each time that the lease runs out, fails the queries and requests that are waiting, since the database is
    /// evidently out of reach. Never returns.
    async fn interrupt_waits_on_lapse(&self, db: &Db) {
        loop {
            while !self.host_lease.remaining().is_zero() {
                sleep(self.host_lease.remaining().min(MAX_RENEW_INTERVAL)).await;
            }
            tracing::warn!("the lease has run out: sessions and sandboxes are refused until the database answers");
            db.disconnect();
            self.host_lease.announce_lapse();

            while self.host_lease.remaining().is_zero() {
                sleep(RENEWAL_POLL_INTERVAL).await;
            }
        }
    }
}

/// What one beat of the heartbeat does.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Beat {
    /// Renews the lease, and then reads the view.
    RenewAndRead,
    ReadOnly,
}

/// The state of the loop that renews the lease.
struct Heartbeat {
    cluster: Arc<Cluster>,
    db: Db,
    database_url: String,
    data_dir_id: String,
    /// What this host publishes about itself with each renewal.
    report: Report,
    /// This is `None` after a failure, so that the next beat connects again.
    connection: Option<LeaseConnection>,
}

impl Heartbeat {
    /// Beats when a renewal is due, when this host's phase changes, and when the view is known to be out of date.
    async fn run(&mut self) {
        let cluster = self.cluster.clone();
        let renew_interval = MAX_RENEW_INTERVAL.min(cluster.settings.lease / MIN_RENEWALS_PER_LEASE);
        // A beat that hangs must leave time for another try before this host's two thirds of the lease have passed.
        let beat_timeout = cluster.settings.lease / 3;
        let mut phase = cluster.phase.subscribe();
        let mut renew_at = Instant::now();
        let mut last_failure = None;
        loop {
            let beat = tokio::select! {
                biased;
                () = sleep_until(renew_at) => Beat::RenewAndRead,
                _ = phase.changed() => Beat::RenewAndRead,
                () = cluster.refresh_view.notified() => Beat::ReadOnly,
            };
            if beat == Beat::RenewAndRead {
                renew_at = Instant::now() + renew_interval;
            }

            let result = match timeout(beat_timeout, self.beat(beat)).await {
                Ok(result) => result,
                Err(_) => Err(anyhow!("the database does not answer")),
            };
            // A failure that repeats is logged only once.
            let failure = result.err().map(|error| error.to_string());
            if failure != last_failure
                && let Some(cause) = &failure
            {
                tracing::warn!("the lease was not renewed: {cause}");
            }
            last_failure = failure;
            sleep(MIN_BEAT_GAP).await;
        }
    }

    /// Runs one beat. This is cancel safe, because the connection is kept for the next beat only after a success.
    async fn beat(&mut self, beat: Beat) -> anyhow::Result<()> {
        let mut connection = match self.connection.take() {
            Some(connection) => connection,
            None => LeaseConnection::open(&self.database_url).await?,
        };
        if beat == Beat::RenewAndRead {
            self.renew(&mut connection).await?;
            if self.cluster.has_left.is_cancelled() {
                return Ok(());
            }
        }

        let (nodes, revisions) = connection.read_cluster().await?;
        let nodes = nodes.into_iter().map(|node| (node.id.clone(), node)).collect();
        self.cluster.view.send_replace(ClusterView { nodes, revisions });
        self.connection = Some(connection);
        Ok(())
    }

    /// Renews the lease, and publishes this host's phase and report. A host that has stopped gives its lease up
    /// instead.
    async fn renew(&mut self, connection: &mut LeaseConnection) -> anyhow::Result<()> {
        let cluster = &self.cluster;
        if let Some(fill_report) = cluster.report_filler.get() {
            fill_report(&mut self.report);
        }
        let phase = *cluster.phase.borrow();
        let lease = if phase == Phase::Stopped { Duration::ZERO } else { cluster.settings.lease };

        // The clock must be read before the query is sent. See the safety argument in `host_lease.rs`.
        let asked_at = uptime_millis();
        let is_renewed = connection.renew(&cluster.node, &self.data_dir_id, lease, phase, &self.report).await?;
        ensure!(
            is_renewed,
            "another server has joined as {}; if its data dir is a copy of this one, give it an empty one",
            cluster.node
        );
        if phase == Phase::Stopped {
            cluster.has_left.cancel();
            return Ok(());
        }

        let had_lapsed = cluster.host_lease.extend_to(asked_at + usable_part(lease).as_millis() as u64);
        if had_lapsed {
            *cluster.lease_held_since.lock() = Instant::now();
        }
        // The database answers again, so this undoes the `disconnect` that follows a lapse. Otherwise it does nothing.
        self.db.reconnect();
        Ok(())
    }
}

/// Returns the part of a lease during which this host serves. The rest is a margin for clocks that run at different
/// rates.
fn usable_part(lease: Duration) -> Duration {
    // A test overruns the lease on purpose, to show that it would notice a sandbox with two owners.
    if failpoint::replacement("no-fencing").is_some() { lease * 1000 } else { lease * 2 / 3 }
}
