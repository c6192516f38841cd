//! The dashboard of one host shows the whole cluster.

use serde_json::json;

use super::PAIR;
use crate::cluster::deploy_everywhere;
use crate::dashboard::run_in_browser;
use crate::*;

#[test]
fn the_dashboard_shows_what_happened_on_every_host() {
    let pair = PAIR.get();
    let [near, far] = &pair.cluster.hosts;
    deploy_everywhere(&pair.cluster.hosts, "plotted", "pool.warm = 0");
    NamedProbe::new(near, "plotted").eval("print('printed on near', flush=True)");
    let on_far = NamedProbe::new(far, "plotted");
    on_far.eval("print('printed on far', flush=True)");
    on_far.in_session("far", "1");

    run_in_browser(
        "cluster.mjs",
        near,
        json!({"session": on_far.session("far").0, "hosts": [near.node(), far.node()]}),
    );
}
