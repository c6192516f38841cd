//! What an operator does to a whole cluster: drain a host, remove a function, and revoke the operator's key.

use std::fs;

use hearth_harness::{Cluster, Shared, eventually};
use serde_json::json;

use super::{deploy_everywhere, status_with_key, unstarted_cluster};
use crate::*;

/// What was seen as each of those was done in turn to a cluster of the hosts `near` and `far`.
struct History {
    cluster: Cluster<2>,
    drain: Drain,
    /// The output of `hearth function rm` without `--force`, while each host had a session.
    gentle_removal: Output,
    /// The statuses with which `far` answered the operator's old key and its new key, after `near` revoked the old one.
    old_key_status: u16,
    new_key_status: u16,
}

/// What was seen as `far` was drained, and then undrained.
struct Drain {
    near_node: String,
    /// What `hearth node drain` printed.
    printed: String,
    /// The body of a response that `far` was streaming as the drain began.
    body_in_flight: Vec<u8>,
    /// What a background command wrote after its sandbox had moved.
    written_after_move: String,
    /// The `BIRTH` of a session on `far` before the drain, and the reply to the same question afterwards.
    birth: Value,
    moved_session: Reply,
    /// The replies of `far` to a call, to a new session and to a new sandbox.
    new_work: [Reply; 3],
    readiness: Reply,
    /// The output of an attempt to drain `near` as well.
    second_drain: Output,
}

static HISTORY: Shared<History> = Shared::new(|| {
    let cluster = unstarted_cluster().start();
    let [near, far] = &cluster.hosts;
    deploy_everywhere(&cluster.hosts, "probe", "pool.warm = 0");

    let drain = drain_and_undrain(near, far);

    far.in_session("after-undrain", "1");
    let gentle_removal = far.cli(&["function", "rm", "probe"]);
    remove_during_a_checkpoint(near, far);

    let operator_key_id = cluster.sql("SELECT id FROM api_keys WHERE role = 'operator'");
    near.cli(&["key", "revoke", &operator_key_id]).success();
    let new_key = eventually(|| fs::read_to_string(far.data.join("api-key")).unwrap(), |key| key.trim() != far.key);
    let old_key_status = status_with_key(far, &far.key);
    let new_key_status = status_with_key(far, new_key.trim());
    History { cluster, drain, gentle_removal, old_key_status, new_key_status }
});

/// Has `far` remove the function by force while `near` is saving one of its sessions.
fn remove_during_a_checkpoint(near: &Server, far: &Server) {
    let held = near.arm("capture-done", "wait");
    near.in_session("moved", "1");
    eventually(|| fs::read_to_string(&held).unwrap(), |word| word == "waiting");
    far.cli(&["function", "rm", "probe", "--force"]).success();
    fs::remove_file(held).unwrap();
}

fn drain_and_undrain(near: &Server, far: &Server) -> Drain {
    let birth = far.in_session("moved", "BIRTH");
    let worker = far.create(json!({}));
    let wait_then_write = "while [ ! -e /tmp/go ]; do sleep 0.1; done; echo on >/tmp/went";
    near.exec(&worker, json!({"command": wait_then_write, "background": true}));
    let answer_slowly = format!(r"{STREAM}; time.sleep(3); write(b'2\r\nok\r\n0\r\n\r\n')");
    let mut in_flight = far.script("GET", &[("Hearth-Session", "moved")], &answer_slowly);
    in_flight.head().expect(200);

    let printed = near.cli(&["node", "drain", &far.node()]).success();

    let body_in_flight = in_flight.chunk().unwrap();
    near.await_state(&worker, "running");
    let written_after_move =
        far.run(&worker, "touch /tmp/go; until [ -s /tmp/went ]; do sleep 0.1; done; cat /tmp/went");
    far.delete(&worker);
    let drain = Drain {
        near_node: near.node(),
        printed,
        body_in_flight,
        written_after_move,
        birth,
        moved_session: far.try_in_session("moved", "BIRTH").expect(200),
        new_work: [far.try_eval("1"), far.try_in_session("new", "1"), far.api("POST /sandboxes", json!({}))],
        readiness: far.get("/readyz"),
        second_drain: far.cli(&["node", "drain", &near.node()]),
    };

    far.cli(&["node", "undrain", &far.node()]).success();
    eventually(|| far.get("/readyz").status, |&status| status == 200);
    drain
}

#[test]
fn a_drain_returns_when_it_is_done() {
    let printed = &HISTORY.get().drain.printed;
    assert!(printed.ends_with("is drained\n"), "{printed}");
}

#[test]
fn a_drain_lets_a_request_in_flight_finish() {
    assert_eq!(HISTORY.get().drain.body_in_flight, b"ok");
}

#[test]
fn a_drain_moves_a_background_command_to_another_host() {
    assert_eq!(HISTORY.get().drain.written_after_move, "on\n");
}

#[test]
fn a_drain_moves_a_session_with_its_memory() {
    let Drain { moved_session, near_node, birth, .. } = &HISTORY.get().drain;
    assert_eq!(moved_session.header("hearth-node"), near_node);
    assert_eq!(moved_session.header("hearth-start"), "wake");
    assert_eq!(moved_session.header("hearth-recovered"), "");
    assert_eq!(moved_session.json(), *birth);
}

#[test]
fn a_drained_host_passes_new_work_on() {
    let drain = &HISTORY.get().drain;
    for reply in &drain.new_work {
        assert!((200..300).contains(&reply.status), "{reply:?}");
        assert_eq!(reply.header("hearth-node"), drain.near_node);
    }
}

#[test]
fn a_drained_host_is_not_ready() {
    HISTORY.get().drain.readiness.expect_error(503, "unavailable", "draining");
}

#[test]
fn the_last_host_cannot_be_drained() {
    HISTORY.get().drain.second_drain.failure(1, "no other host takes work");
}

#[test]
fn removing_a_function_counts_its_sessions_on_every_host() {
    HISTORY.get().gentle_removal.failure(1, "has 3 sessions");
}

#[test]
fn a_checkpoint_that_a_removal_cuts_short_is_no_failure() {
    let near = &HISTORY.get().cluster.hosts[0];
    eventually(|| near.metric("hearth_sandboxes"), |&count| count == 1.0);
    assert!(!near.log().contains("checkpoint failed"), "{}", near.log());
}

#[test]
fn a_host_that_joins_takes_the_clusters_runtime() {
    let mut newcomer = HISTORY.get().cluster.hosts[0].sibling();
    newcomer.set_variable("HEARTH_RUNTIME", "auto").start();
    assert_contains(&newcomer.log(), "runtime is now gvisor: the cluster's other hosts use it");
}

#[test]
fn removing_a_function_by_force_frees_its_sessions_on_every_host() {
    let cluster = &HISTORY.get().cluster;
    // The one that remains is the plain sandbox that the drained host passed on.
    eventually(|| cluster.hosts[0].metric("hearth_sandboxes"), |&count| count == 1.0);
    let unused = "SELECT id FROM objects WHERE id LIKE 'snap%' EXCEPT SELECT snapshot FROM sandboxes";
    eventually(|| cluster.sql(unused), String::is_empty);
}

#[test]
fn a_revoked_operator_key_is_replaced_on_every_host() {
    let history = HISTORY.get();
    assert_eq!(history.old_key_status, 401);
    assert_eq!(history.new_key_status, 200);
}
