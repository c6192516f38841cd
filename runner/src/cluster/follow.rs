//! Keeps what this host has in memory up with what other hosts change.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::sleep;

use super::Cluster;
use crate::db::Phase;
use crate::error::Result;
use crate::http::App;

/// Until then, a host that is gone loses only the sandboxes that are asked for, and may come back to the rest.
const ORPHANED_AFTER_LEASES: i64 = 20;
const ORPHANS_AT_ONCE: i64 = 200;
const SWEEP_EVERY: Duration = Duration::from_secs(5);
const RETRY_AFTER: Duration = Duration::from_millis(500);

pub async fn run(cluster: &Cluster, app: &App) {
    tokio::join!(
        keep_following(cluster, app),
        keep_accounts(cluster, app),
        keep_fencing(cluster, app),
        keep_answering_bells(cluster, app),
        keep_draining(cluster, app),
        keep_sweeping(cluster, app),
    );
}

async fn keep_following(cluster: &Cluster, app: &App) {
    let mut view = cluster.view.subscribe();
    let mut seen = BTreeMap::new();
    loop {
        let revisions = view.borrow_and_update().revisions.clone();
        for (topic, revision) in revisions {
            if seen.get(&topic) != Some(&revision) && follow(app, &topic).await.is_ok() {
                seen.insert(topic, revision);
            }
        }
        tokio::select! {
            _ = view.changed() => {}
            () = app.functions.has_had_turn.notified() => drop(seen.remove("functions")),
        }
    }
}

async fn follow(app: &App, topic: &str) -> Result<()> {
    let services = &app.functions.services;
    match topic {
        "functions" if app.functions.follow().await? => app.sandboxes.reconcile().await,
        "keys" => app.keys.follow().await,
        "orgs" => services.egress.orgs.follow().await.map(|()| services.egress.reconsider()),
        "secrets" => app.functions.follow_secrets().await,
        "templates" => {
            services.storage.layers.doubt_roots_but(&services.db.release_ids().await?);
            app.sandboxes.forget_untagged_templates().await
        }
        _ => Ok(()),
    }
}

/// Takes up the sandboxes that were handed to this host, and lets go of those that it lost while it had no lease.
async fn keep_accounts(cluster: &Cluster, app: &App) {
    let mut view = cluster.view.subscribe();
    let mut settled = (0, None);
    loop {
        let arrivals = view.borrow_and_update().nodes.get(&cluster.node).map(|own| own.arrivals);
        let lapses = cluster.tenure.lapses();
        if settled != (lapses, arrivals) && app.sandboxes.reconcile().await.is_ok() {
            cluster.tenure.account_for(lapses);
            if lapses != settled.0 {
                tracing::info!("the lease is held again");
                app.sandboxes.catch_up();
            }
            settled = (lapses, arrivals);
        }
        let _ = view.changed().await;
    }
}

/// New connections out are refused by the clock. This cuts the open ones.
async fn keep_fencing(cluster: &Cluster, app: &App) {
    loop {
        cluster.tenure.end().await;
        app.functions.services.egress.reconsider();
    }
}

async fn keep_answering_bells(cluster: &Cluster, app: &App) {
    loop {
        cluster.rung.collect().await.iter().for_each(|function| app.triggers.look_at(function));
    }
}

async fn keep_draining(cluster: &Cluster, app: &App) {
    let mut view = cluster.view.subscribe();
    let mut was_drained = false;
    while view.changed().await.is_ok() {
        let is_drained = cluster.is_draining() && !cluster.is_stopping();
        if is_drained {
            app.sandboxes.hand_over_all(cluster).await;
            sleep(RETRY_AFTER).await;
        } else if was_drained {
            app.functions
                .all()
                .iter()
                .for_each(|function| app.triggers.look_at(&function.pool.source().record.function));
        }
        was_drained = is_drained;
    }
}

/// A sandbox's timers run only while it has an owner.
async fn keep_sweeping(cluster: &Cluster, app: &App) {
    let db = &app.functions.services.db;
    let timeout = cluster.settings.lease.as_millis() as i64 * ORPHANED_AFTER_LEASES;
    loop {
        sleep(SWEEP_EVERY).await;
        let nodes: Vec<_> = cluster.view.borrow().nodes.values().cloned().collect();
        // One host is enough to clear up.
        let is_first = nodes.iter().find(|node| node.takes_work()).is_some_and(|first| first.id == cluster.node);
        for node in nodes.iter().filter(|node| !node.is_alive() && cluster.may_take_from(&node.id)) {
            // One that has stopped by itself may have left sandboxes paused, for its next start.
            let is_overdue = -node.lease_left > timeout;
            if cluster.is_draining() || !is_overdue && (node.phase != Phase::Stopped || node.report.live_sandboxes > 0)
            {
                continue;
            }
            // After a failure too, as the change may have been made.
            if !db.take_over(&node.id, "", ORPHANS_AT_ONCE).await.is_ok_and(|taken| taken.is_empty()) {
                let _ = app.sandboxes.reconcile().await;
            } else if is_first && is_overdue {
                let _ = db.clear_up_after(&node.id).await;
            }
        }
    }
}
