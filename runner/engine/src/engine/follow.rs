//! The background loops that keep this host in step with the other hosts of its cluster.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_db::{NodeRecord, Phase};
use tokio::time::sleep;

use super::Engine;
use crate::cluster::Cluster;
use crate::error::Result;

/// After this many lease periods, all sandboxes of a lost host are taken over. Until then only those that a request
/// asks for are, because the host may still come back to the rest.
const ORPHANED_AFTER_LEASES: i64 = 20;
const ORPHANS_AT_ONCE: i64 = 200;
const SWEEP_EVERY: Duration = Duration::from_secs(5);
const DRAIN_AGAIN_AFTER: Duration = Duration::from_millis(500);

impl Engine {
    /// Runs all the loops of this module. Never returns.
    pub(super) async fn follow_cluster(&self, cluster: &Cluster) {
        tokio::join!(
            self.reload_changed_topics(cluster),
            self.reconcile_ownership(cluster),
            self.cut_egress_without_lease(cluster),
            self.wake_queues(cluster),
            self.move_sandboxes_while_drained(cluster),
            self.adopt_from_lost_hosts(cluster),
        );
    }

    /// Reloads what this host caches whenever the database says that it has changed. The database counts a revision
    /// for each topic, such as "keys".
    async fn reload_changed_topics(&self, cluster: &Cluster) {
        let mut view = cluster.view.subscribe();
        let mut loaded = BTreeMap::new();
        loop {
            let revisions = view.borrow_and_update().revisions.clone();
            for (topic, revision) in revisions {
                if loaded.get(&topic) != Some(&revision) && self.reload(&topic).await.is_ok() {
                    loaded.insert(topic, revision);
                }
            }
            tokio::select! {
                _ = view.changed() => {}
                // A change on this host may have raced with another host's, so the functions are read again.
                () = self.functions.change_ended() => drop(loaded.remove("functions")),
            }
        }
    }

    /// Reloads what this host caches of one topic.
    async fn reload(&self, topic: &str) -> Result<()> {
        let services = &self.services;
        match topic {
            "functions" => {
                let was_any_removed = self.functions.follow().await?;
                if was_any_removed {
                    self.sandboxes.reconcile().await?;
                }
            }
            "keys" => self.keys.reload().await?,
            "orgs" => {
                self.orgs.reload().await?;
                services.egress.recheck_connections();
            }
            "secrets" => self.functions.follow_secrets().await?,
            "templates" => {
                services.storage.layers.unpin_releases_except(&services.db.release_ids().await?);
                self.sandboxes.follow_template_tags().await?;
            }
            // A newer release on another host may know more topics.
            _ => {}
        }
        Ok(())
    }

    /// Takes up the sandboxes that were handed to this host, and lets go of those that it lost while it had no lease.
    async fn reconcile_ownership(&self, cluster: &Cluster) {
        let mut view = cluster.view.subscribe();
        let mut reconciled_lapses = 0;
        let mut reconciled_arrivals = None;
        loop {
            let arrivals = view.borrow_and_update().nodes.get(&cluster.node).map(|own| own.arrivals);
            let lapses = cluster.host_lease.lapses();
            let has_lapsed = lapses != reconciled_lapses;
            if (has_lapsed || arrivals != reconciled_arrivals) && self.sandboxes.reconcile().await.is_ok() {
                cluster.host_lease.mark_reconciled(lapses);
                if has_lapsed {
                    tracing::info!("the lease is held again");
                    self.sandboxes.catch_up();
                }
                reconciled_lapses = lapses;
                reconciled_arrivals = arrivals;
            }
            let _ = view.changed().await;
        }
    }

    /// Cuts the open outgoing connections of kept sandboxes each time that the lease ends. New connections need no
    /// loop, as the gateway checks the lease for each.
    async fn cut_egress_without_lease(&self, cluster: &Cluster) {
        loop {
            cluster.host_lease.next_lapse().await;
            self.services.egress.recheck_connections();
        }
    }

    /// Looks at a function's queue whenever another host says that it has work.
    async fn wake_queues(&self, cluster: &Cluster) {
        loop {
            for function in cluster.notified_queues().await {
                self.triggers.wake_worker(&function);
            }
        }
    }

    /// Hands this host's sandboxes to others for as long as the operator has it drained.
    async fn move_sandboxes_while_drained(&self, cluster: &Cluster) {
        let mut view = cluster.view.subscribe();
        let mut was_drained = false;
        while view.changed().await.is_ok() {
            // A host that is stopping hands its sandboxes over as a step of its shutdown.
            let is_drained = cluster.is_draining() && !cluster.is_stopping();
            if is_drained {
                self.sandboxes.hand_over_all(cluster).await;
                sleep(DRAIN_AGAIN_AFTER).await;
            } else if was_drained {
                for function in self.functions.all() {
                    self.triggers.wake_worker(&function.key);
                }
            }
            was_drained = is_drained;
        }
    }

    /// Takes over the sandboxes of hosts that have gone, because a sandbox's timers run only while a host owns it.
    async fn adopt_from_lost_hosts(&self, cluster: &Cluster) {
        loop {
            sleep(SWEEP_EVERY).await;
            let nodes: Vec<_> = cluster.view.borrow().nodes.values().cloned().collect();
            // Every host sees the same order, so they agree on the one that cleans up.
            let is_first_host = nodes.iter().find(|node| node.takes_work()).is_some_and(|node| node.id == cluster.node);
            for node in &nodes {
                if !node.is_alive() && cluster.may_take_from(&node.id) && !cluster.is_draining() {
                    self.adopt_from(cluster, node, is_first_host).await;
                }
            }
        }
    }

    /// Takes over one batch of a lost host's sandboxes. Once there are none left, the host that `cleans_up` removes the
    /// rest of what the lost host left in the database.
    async fn adopt_from(&self, cluster: &Cluster, lost: &NodeRecord, cleans_up: bool) {
        let db = &self.services.db;
        let gone_for_millis = -lost.lease_left;
        let is_overdue = gone_for_millis > cluster.settings.lease.as_millis() as i64 * ORPHANED_AFTER_LEASES;
        // A host that stopped by itself may have left sandboxes paused, which only its own next start can continue.
        let has_stopped_cleanly = lost.phase == Phase::Stopped && lost.report.live_sandboxes == 0;
        if !is_overdue && !has_stopped_cleanly {
            return;
        }
        match db.take_over(&lost.id, None, ORPHANS_AT_ONCE).await {
            Ok(taken) if taken.is_empty() => {
                if cleans_up && is_overdue {
                    let _ = db.clean_up_after_node(&lost.id).await;
                }
            }
            // The change may have been committed even if the query failed.
            Ok(_) | Err(_) => drop(self.sandboxes.reconcile().await),
        }
    }
}
