//! Memory is saved when a sandbox goes idle, and callers learn what a sandbox has come back with.

use hearth_harness::eventually;
use serde_json::json;

use super::*;

/// Unlike [`SERVER`], this saves the sandboxes that go idle.
static SAVING_SERVER: Shared<Server> = Shared::new(|| {
    let mut server = with_probe("pool.warm = 0");
    server.allow_warnings(RECOVERY_WARNINGS);
    server
});

/// Waits until the session's memory has been saved by itself, and returns that snapshot's id.
fn await_saved_memory(server: &Server, session: &Sandbox) -> String {
    let shown = eventually(|| server.show(session), |shown| shown["last_snapshot"]["kind"] == "full");
    shown["last_snapshot"]["id"].as_str().unwrap().into()
}

fn loss_headers(reply: &Reply) -> [&str; 2] {
    [reply.header("hearth-recovered"), reply.header("hearth-restarted")]
}

#[test]
fn an_idle_session_comes_back_with_its_memory() {
    let server = SAVING_SERVER.get();
    server.in_session("idle", &format!("[next(counter), {}]", append(1)));
    let session = server.session("idle");
    let snapshot = await_saved_memory(&server, &session);
    kill(&server, &session);

    let reply = server.try_in_session("idle", "next(counter)").expect(200);
    assert_eq!(reply.json(), 1);
    assert_eq!(loss_headers(&reply), [&snapshot, ""]);
}

#[test]
fn newer_files_win_over_saved_memory() {
    let server = SERVER.get();
    server.in_session("newer", &format!("[next(counter), {}]", append(1)));
    let session = server.session("newer");
    server.act(&session, "suspend");
    server.in_session("newer", &append(2));
    kill(&server, &session);

    let reply = server.try_in_session("newer", "[next(counter), sh('cat ~/notes')]").expect(200);
    assert_eq!(reply.json(), json!([0, "1\n2\n"]));
    assert_eq!(loss_headers(&reply), ["files", "true"]);
}

#[test]
fn a_pause_saves_the_memory_first() {
    let server = SERVER.get();
    server.in_session("paused", "next(counter)");
    let session = server.session("paused");
    server.act(&session, "pause");
    kill(&server, &session);
    assert_eq!(server.in_session("paused", "next(counter)"), 1);
}

/// Makes a session write, and kills it.
fn lost_session(server: &Server, name: &str) -> Sandbox {
    server.in_session(name, &append(1));
    let session = server.session(name);
    kill(server, &session);
    session
}

#[test]
fn the_next_caller_is_told_even_if_a_queued_invocation_came_first() {
    let server = SERVER.get();
    lost_session(&server, "queue-first");
    server.answer(&server.enqueue("1", &[("Hearth-Session", "queue-first")]));

    assert_eq!(loss_headers(&server.try_in_session("queue-first", "1")), ["files", "true"]);
    assert_eq!(loss_headers(&server.try_in_session("queue-first", "1")), ["", ""]);
}

#[test]
fn a_sandbox_shows_its_last_recovery() {
    let server = SERVER.get();
    let session = lost_session(&server, "shown");
    server.in_session("shown", "1");

    let recovery = &server.show(&session)["last_recovery"];
    assert_eq!([&recovery["recovered"], &recovery["restarted"]], [&json!("files"), &json!(true)]);
    assert_contains(recovery["cause"].as_str().unwrap(), "was lost");
}

#[test]
fn the_log_says_what_a_session_came_back_with() {
    let server = SERVER.get();
    let session = lost_session(&server, "logged");
    server.in_session("logged", "1");
    let log = || server.cli(&["logs", "probe", "--sandbox", &session.0]).success();
    eventually(log, |log| log.contains("has started again on its newest files, without its memory"));
}

#[test]
fn e2bs_clients_find_a_recovery_in_the_metadata() {
    let server = SERVER.get();
    crate::e2b::use_small_default(&server);
    let created = server.send("POST /sandboxes", &[], br#"{"templateID": "base"}"#).expect(201).json();
    let sandbox = Sandbox(created["sandboxID"].as_str().unwrap().into());
    server.run(&sandbox, "touch file");
    kill(&server, &sandbox);
    server.run(&sandbox, "test -e file");

    let metadata = server.get(&format!("/sandboxes/{}", sandbox.0)).expect(200).json()["metadata"].take();
    assert_eq!([&metadata["hearth.recovered"], &metadata["hearth.restarted"]], ["files", "true"]);
    server.delete(&sandbox);
}
