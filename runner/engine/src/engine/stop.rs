//! The steps of a shutdown. The server calls them in this order, and a second signal may cut all but the last short.

use std::time::Duration;

use hearth_pool::{RunOn, TERMINATION_GRACE};
use tokio::time::{sleep, timeout};

use super::Engine;

/// How long pooled sandboxes may go on while other hosts take the requests.
const LINGERING_TIMEOUT: Duration = Duration::from_secs(120);
/// How long they may go on while nobody takes the requests.
const WORKING_TIMEOUT: Duration = Duration::from_secs(30);
const POLL_POOLS_EVERY: Duration = Duration::from_millis(10);

impl Engine {
    /// Tells the cluster that this host is stopping. If another host takes work, this also moves the sandboxes there,
    /// drains the queue, and lasts at least `cluster.linger`. Meanwhile this host still takes requests, and forwards
    /// them.
    pub async fn hand_over(&self) {
        let Some(cluster) = &self.services.cluster else { return };
        cluster.begin_stopping();
        let memory_needed = 0;
        if cluster.host_for_sandbox(None, memory_needed).is_some() {
            tracing::info!("draining: sessions move to other hosts; signal again to skip that");
            // A load balancer needs this long to notice that the host is no longer ready.
            let linger = sleep(cluster.settings.linger);
            tokio::join!(self.sandboxes.hand_over_all(cluster), self.triggers.drain(), linger);
        }
    }

    /// Begins no more queued invocations, and waits a limited time for those that are running.
    pub async fn drain_queue(&self) {
        self.triggers.drain().await;
    }

    /// Cuts off the queue, and suspends every kept sandbox.
    pub async fn save_sandboxes(&self) {
        self.triggers.halt();
        self.sandboxes.suspend_all().await;
    }

    /// Lets the used pooled sandboxes finish their work, and then terminates them.
    ///
    /// If no other host takes work, every moment of this is an outage. Only work that can be seen is then waited for.
    pub async fn end_pools(&self) {
        let memory_needed = 0;
        let has_other_host = self.cluster().and_then(|cluster| cluster.host_for_sandbox(None, memory_needed)).is_some();
        if has_other_host {
            self.close_pools(RunOn::Lingering, LINGERING_TIMEOUT).await;
        } else {
            self.close_pools(RunOn::Working, WORKING_TIMEOUT).await;
        }
        self.close_pools(RunOn::NoLonger, TERMINATION_GRACE).await;
    }

    /// Closes all pools, and waits up to `limit` for their used sandboxes to end.
    async fn close_pools(&self, run_on: RunOn, limit: Duration) {
        let functions = self.functions.all();
        for function in &functions {
            function.pool.close(run_on);
        }
        let all_ended = async {
            while functions.iter().any(|function| function.pool.has_used_sandboxes()) {
                sleep(POLL_POOLS_EVERY).await;
            }
        };
        let _ = timeout(limit, all_ended).await;
    }

    /// Freezes the kept sandboxes that remain, and destroys all others. It then waits for the background tasks, closes
    /// the database, and leaves the cluster.
    pub async fn close(&self) {
        let services = &self.services;
        self.triggers.halt();
        // Without their sandboxes, deploys and rebuilds soon fail and clean up after themselves.
        services.host.close().await;
        services.tasks.close().await;
        services.db.close().await;
        if let Some(cluster) = &services.cluster {
            cluster.leave().await;
        }
    }
}
