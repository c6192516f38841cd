//! Tests that share one cluster of two healthy hosts. They call the hosts `near` and `far`.

mod changes;
mod dashboard;
mod forwarding;
mod joining;
mod minting;
mod work;
mod workflows;

use hearth_harness::{Cluster, Internet, Shared};

use super::{WEBHOOK, deploy_everywhere, unstarted_cluster};
use crate::minting::Providers;
use crate::outside::{SECRET, set_secret};

struct Pair {
    cluster: Cluster<2>,
    internet: Internet,
    providers: Providers,
}

/// The cluster has the probe, with a webhook.
static PAIR: Shared<Pair> = Shared::new(|| {
    let mut cluster = unstarted_cluster();
    let [near, far] = &mut cluster.hosts;
    let mut internet = Internet::new(near, &["api", "banned"]);
    let providers = Providers::start(near, &mut internet, "drive");
    internet.connect(near);
    far.set_variable("HEARTH_CONFIG", near.root.path().join("server.toml")).start();
    cluster.await_all_up();

    set_secret(&cluster.hosts[0], "hook", SECRET);
    deploy_everywhere(&cluster.hosts, "probe", &format!("pool.warm = 0\n{WEBHOOK}"));
    Pair { cluster, internet, providers }
});
