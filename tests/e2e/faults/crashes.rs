//! The server crashes, or one step of its work fails.

use std::io::Read;

use hearth_harness::eventually;
use serde_json::json;

use super::*;

fn listed_sandboxes(server: &Server) -> Vec<Sandbox> {
    let list = server.api("GET /sandboxes", Value::Null).json();
    list["items"].as_array().unwrap().iter().map(Sandbox::of).collect()
}

/// Crashes the server while one sandbox runs and another is paused. Both must carry on under the next server.
fn assert_adopts_live_sandboxes(mut server: Server) {
    server.start().deploy("").success();
    let running = start_counting(&server);
    let paused = server.create(json!({}));
    let echo = json!({"command": "echo before; cat", "background": true, "keep_stdin": true});
    let pid = server.exec(&paused, echo)["pid"].take();
    server.act(&paused, "pause");

    server.crash();
    std::fs::remove_dir_all(server.data.join("cache")).unwrap();
    server.start();

    assert_eq!(server.show(&paused)["state"], "paused");
    assert_unbroken(&server, 1);
    assert_eq!(server.run(&running, "ls"), "hearth.toml\nmain.py\n");
    let process = format!("/v1/sandboxes/{}/processes/{pid}", paused.0);
    server.send(&format!("POST {process}/stdin?close=true"), &[], b"after").expect(204);
    assert_eq!(server.get(&process).expect(200).json()["stdout"], "before\nafter");

    // An adopted sandbox can also be saved.
    server.stop().start();
    assert_unbroken(&server, 2);
}

#[test]
fn live_sandboxes_are_adopted_after_kill_9() {
    assert_adopts_live_sandboxes(unstarted());
}

#[test]
fn an_ordinary_users_sandboxes_are_adopted_too() {
    let mut server = unstarted();
    server.drop_privileges();
    assert_adopts_live_sandboxes(server);
}

/// Returns each fail point at which to crash, after the action that reaches it.
fn crash_points() -> Vec<(&'static str, &'static str)> {
    let mut points = Vec::new();
    points.extend(SAVING.map(|point| ("suspend", point)));
    points.extend([
        ("suspend", "save-committed"),
        ("suspend", "collect-condemned"),
        ("suspend", "collect-manifest-deleted"),
        ("suspend", "collect-pack-deleted"),
        ("resume", "wake-fetched"),
        ("resume", "wake-restored"),
        ("resume", "wake-committed"),
        ("fork", "fork-saved"),
        ("fork", "fork-recorded"),
    ]);
    points
}

/// Saves a pack that the session's next snapshot does not need, so that the next collection deletes a pack.
fn leave_an_unneeded_pack(server: &Server, session: &Sandbox) {
    server.run(session, "head -c 40M /dev/urandom > noise");
    server.act(session, "suspend");
    server.run(session, "rm noise");
}

fn crash_during(server: &mut Server, session: &Sandbox, action: &str, point: &str) {
    server.remember_processes();
    server.arm(point, "crash");
    let mut wire = server.wire();
    wire.send_head(&format!("POST /v1/sandboxes/{}/{action}", session.0), &[("X-API-Key", &server.key)]);
    // The crash may come before or after the answer.
    let _ = wire.0.read_to_end(&mut Vec::new());
    assert!(!server.wait(), "the server did not crash at {point}");
}

#[test]
fn a_crash_at_any_step_of_a_suspend_wake_fork_or_collection_loses_nothing() {
    let mut server = with_probe("pool.warm = 0");
    let session = start_counting(&server);

    for (number, (action, point)) in (1..).zip(crash_points()) {
        server.run(&session, "true");
        if point == "collect-pack-deleted" {
            leave_an_unneeded_pack(&server, &session);
        }
        if action == "resume" {
            server.act(&session, "suspend");
        }
        crash_during(&mut server, &session, action, point);
        assert_unbroken(server.start(), number);
    }

    // Only the fork that was recorded has a child, and no crash has leaked a snapshot.
    let sandboxes = listed_sandboxes(&server);
    assert_eq!(sandboxes.len(), 2);
    for sandbox in sandboxes {
        server.run(&sandbox, "true");
        server.delete(&sandbox);
    }
    eventually(|| server.stored("snap"), Vec::is_empty);
}

#[test]
fn a_wake_a_fork_or_a_collection_that_fails_can_be_done_again() {
    let mut server = with_probe("pool.warm = 0");
    server.allow_warning("the fail point");
    let session = start_counting(&server);
    server.act(&session, "suspend");

    let failures =
        [("resume", "wake-fetched"), ("resume", "wake-restored"), ("fork", "fork-saved"), ("fork", "wake-restored")];
    for (action, point) in failures {
        server.arm(point, "fail");
        server.try_act(&session, action, json!({})).expect_error(503, "unavailable", point);
        assert_eq!(server.sandboxes().len(), 0, "{point} left a sandbox running");
        assert_eq!(listed_sandboxes(&server).len(), 1, "{point} left a child");
    }
    assert_unbroken(&server, 1);

    let collection = server.arm("collect-manifest-deleted", "fail");
    server.act(&session, "suspend");
    eventually(|| collection.exists(), |&is_armed| !is_armed);
    assert_unbroken(&server, 2);
    server.delete(&session);
    eventually(|| server.stored("snap"), Vec::is_empty);
}
