//! A sandbox dies, and goes back to what was last saved.

use serde_json::json;

use super::*;

/// Starts a server with the session `a`, snapshots the session at the count 0, and kills it while the server is down.
/// Returns the session and the snapshot's id.
fn lose_a_session(server: &mut Server) -> (Sandbox, String) {
    server.allow_warnings(RECOVERY_WARNINGS).start().deploy("pool.warm = 0").success();
    let session = start_counting(server);
    let snapshot = server.try_act(&session, "snapshots", json!({})).expect(201).json();
    assert_unbroken(server, 1);
    kill_now(server.crash(), &session);
    server.start();
    (session, snapshot["id"].as_str().unwrap().into())
}

#[test]
fn a_death_is_reported_once_to_each_kind_of_caller() {
    let mut server = with_probe("");
    server.allow_warnings(RECOVERY_WARNINGS);
    let session = start_counting(&server);
    kill_now(&server, &session);

    // The session has no snapshot, so it starts on its committed files.
    let exec = || server.try_act(&session, "exec", json!({"command": "true"}));
    assert_eq!(exec().header("hearth-recovered"), "files");
    assert_eq!(exec().header("hearth-recovered"), "");
    assert_eq!(next_count(&server), Count::recovered(0, "files"));
    assert_unbroken(&server, 1);
}

#[test]
fn a_lost_sandbox_shows_its_failure_until_it_is_resumed() {
    let mut server = unstarted();
    let (session, _) = lose_a_session(&mut server);
    assert_eq!(server.show(&session)["state"], "failed");

    server.stop().start();
    assert_contains(server.show(&session)["failure"].as_str().unwrap(), "was lost");
    assert_eq!(server.act(&session, "resume")["failure"], Value::Null);
    server.delete(&session);
}

#[test]
fn a_crash_after_the_wake_does_not_hide_which_snapshot_a_session_went_back_to() {
    let mut server = unstarted();
    let (session, snapshot) = lose_a_session(&mut server);
    server.act(&session, "resume");

    server.crash().start();
    assert_eq!(next_count(&server), Count::recovered(1, &snapshot));
    server.stop().start();
    assert_unbroken(&server, 2);
}

/// Forks a new sandbox, and kills it during each of the fork's first `deaths` captures.
fn fork_with_deaths(deaths: usize) -> Reply {
    let mut server = started();
    let source = server.allow_warnings(RECOVERY_WARNINGS).without_idle_saves().create(json!({}));
    // The captures stop at these points in turn, because one point is still in use when the next is armed.
    let points = ["capture-halted", "capture-files-saved"];
    let mut waiting_at = server.arm(points[0], "wait");

    std::thread::scope(|scope| {
        let fork = scope.spawn(|| server.try_act(&source, "fork", json!({})));
        for death in 1..=deaths {
            await_arrival(&waiting_at);
            kill_now(&server, &source);
            let finished = waiting_at.clone();
            if death < deaths {
                waiting_at = server.arm(points[death % 2], "wait");
            }
            std::fs::remove_file(finished).unwrap();
        }
        fork.join().unwrap()
    })
}

#[test]
fn a_fork_tries_again_when_its_source_dies() {
    assert_eq!(fork_with_deaths(3).expect(201).header("hearth-recovered"), "none");
}

#[test]
fn a_fork_gives_up_when_its_source_dies_four_times() {
    fork_with_deaths(4).expect_error(409, "conflict", "each of 4 captures");
}
