//! Tests that share one cluster of two healthy hosts. They call the hosts `near` and `far`.

mod changes;
mod forwarding;
mod joining;
mod work;
mod workflows;

use hearth_harness::{Cluster, Internet, Shared};

use super::{WEBHOOK, deploy_everywhere, unstarted_cluster};
use crate::outside::{SECRET, set_secret};

struct Pair {
    cluster: Cluster<2>,
    internet: Internet,
}

/// The cluster has the probe, with a webhook.
static PAIR: Shared<Pair> = Shared::new(|| {
    let mut cluster = unstarted_cluster();
    let [near, far] = &mut cluster.hosts;
    let internet = Internet::new(near, &["api", "banned"]);
    internet.connect(near);
    far.set_variable("HEARTH_CONFIG", near.root.path().join("server.toml")).start();
    cluster.await_all_up();

    set_secret(&cluster.hosts[0], "hook", SECRET);
    deploy_everywhere(&cluster.hosts, "probe", &format!("pool.warm = 0\n{WEBHOOK}"));
    Pair { cluster, internet }
});
