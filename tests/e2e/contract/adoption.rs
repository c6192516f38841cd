//! A server that starts after a crash adopts the sandboxes that are still there.

use std::fs;

use hearth_harness::Shared;
use serde_json::json;

use super::SETTINGS;
use crate::*;

/// The first session is running when the server crashes, and the second is paused.
const SESSIONS: [&str; 2] = ["running", "paused"];

/// What the sessions showed after the crash, and then after a failed suspend and an orderly restart.
struct Adopted {
    states: [Value; 2],
    counts: [Value; 2],
    failed_suspend: Reply,
    counts_after_restart: [Value; 2],
}

static ADOPTED: Shared<Adopted> = Shared::new(|| {
    let mut server = with_probe(SETTINGS);
    assert_eq!(count(server.without_idle_saves()), [0, 0]);
    server.act(&server.session("paused"), "pause");

    fs::remove_dir_all(server.crash().data.join("cache")).unwrap();
    server.start();
    let states = SESSIONS.map(|name| server.show(&server.session(name))["state"].take());
    let counts = count(&server);

    server.arm("capture-done", "fail");
    let failed_suspend = server.try_act(&server.session("running"), "suspend", json!({}));
    Adopted { states, counts, failed_suspend, counts_after_restart: count(server.stop().start()) }
});

fn count(server: &Server) -> [Value; 2] {
    SESSIONS.map(|name| server.in_session(name, "next(counter)"))
}

#[test]
fn an_adopted_sandbox_stays_running_or_paused() {
    assert_eq!(ADOPTED.get().states, ["running", "paused"]);
}

#[test]
fn an_adopted_sandbox_has_its_memory() {
    assert_eq!(ADOPTED.get().counts, [1, 1]);
}

#[test]
fn a_discarded_capture_leaves_no_gap_in_the_next_snapshot() {
    let adopted = ADOPTED.get();
    adopted.failed_suspend.expect_error(503, "unavailable", "capture-done");
    assert_eq!(adopted.counts_after_restart, [2, 2]);
}
