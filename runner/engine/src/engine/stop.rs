//! The steps of a shutdown. The server calls them in this order, and a second signal may cut all but the last short.

use super::Engine;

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
            let linger = tokio::time::sleep(cluster.settings.linger);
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
