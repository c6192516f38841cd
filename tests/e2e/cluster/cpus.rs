//! A snapshot wakes only on a host whose CPU has the features of the CPU that it was taken on.

use hearth_harness::{Cluster, Shared};
use serde_json::json;

use super::unstarted_cluster;
use crate::*;

const SESSIONS: [&str; 3] = ["a", "b", "c"];

/// Three hosts, of which the last has fewer CPU features. The first had all sessions, and has been drained.
struct Drained {
    cluster: Cluster<3>,
    /// The `BIRTH` of each of [`SESSIONS`].
    births: [Value; 3],
    /// Before the drain, a suspended session was called through the second host. This host woke it.
    woken_on: String,
    /// The hosts that owned a sandbox right after the drain.
    owners: String,
}

static DRAINED: Shared<Drained> = Shared::new(|| {
    let cluster = unstarted_cluster();
    cluster.hosts[2].arm("feeble-cpu", "");
    let cluster = cluster.start();
    let [first, equal, _weak] = &cluster.hosts;
    first.deploy("pool.warm = 0").success();
    let births = SESSIONS.map(|name| first.in_session(name, "BIRTH"));

    first.act(&first.session("a"), "suspend");
    let woken_on = equal.try_in_session("a", "1").expect(200).header("hearth-node").into();

    first.cli(&["node", "drain", &first.node()]).success();
    let owners = cluster.sql("SELECT DISTINCT owner FROM sandboxes");
    Drained { cluster, births, woken_on, owners }
});

#[test]
fn a_suspended_session_wakes_on_its_own_host() {
    let drained = DRAINED.get();
    assert_eq!(drained.woken_on, drained.cluster.hosts[0].node());
}

#[test]
fn a_drain_moves_sessions_only_to_a_host_that_can_wake_them() {
    let drained = DRAINED.get();
    assert_eq!(drained.owners, drained.cluster.hosts[1].node());
}

#[test]
fn a_host_passes_on_a_new_sandbox_whose_snapshot_it_cannot_wake() {
    let [_, equal, weak] = &DRAINED.get().cluster.hosts;
    let snapshot = equal.show(&equal.session("a"))["last_snapshot"]["id"].take();

    let sandbox = weak.create_temporary(json!({"snapshot": snapshot}));

    assert_eq!(weak.run(&sandbox, "echo up"), "up\n");
    assert_eq!(weak.show(&sandbox)["node"], equal.node());
}

#[test]
fn a_host_that_cannot_wake_a_session_still_takes_calls_for_it() {
    let drained = DRAINED.get();
    let weak = &drained.cluster.hosts[2];
    assert_eq!(SESSIONS.map(|name| weak.in_session(name, "BIRTH")), drained.births);
}
