//! `Hearth-Delay` and `Hearth-At`, and the alarms that sessions set with them.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use super::*;

/// Has a session queue `expression` for itself, and returns the alarm's id.
fn set_alarm(server: &Server, session: &str, delay: &str, expression: &str) -> String {
    let headers = [ASYNC, ("Hearth-Delay", delay), ("Hearth-Session", session)];
    let response = server.in_session(session, &inside("POST /fn/probe/eval", &headers, expression));
    response["body"]["id"].as_str().unwrap().into()
}

#[test]
fn a_call_does_not_run_before_its_time_despite_a_crash() {
    let mut server = with_probe("pool.warm = 0");
    let due = SystemTime::now() + Duration::from_secs(3);
    let id = server.enqueue("arrived", &[("Hearth-At", &humantime::format_rfc3339(due).to_string())]);

    let arrived = server.crash().start().answer(&id).as_f64().unwrap();

    assert!(arrived >= due.duration_since(UNIX_EPOCH).unwrap().as_secs_f64());
}

#[test]
fn a_delayed_call_is_listed_with_its_time() {
    let (server, _) = &*SERVER.get();
    let due = humantime::format_rfc3339_seconds(SystemTime::now() + Duration::from_secs(86_400)).to_string();
    let id = server.cli(&["invoke", "tool", "--async", "--at", &due]).success();

    let listed = server.cli(&["invocation", "list", "tool", "--state", "delayed"]).success();

    assert_contains(listed.lines().find(|line| line.starts_with(id.trim())).unwrap(), &due);
}

#[test]
fn a_delayed_call_can_be_run_early() {
    let (server, _) = &*SERVER.get();
    let id = server.cli(&["invoke", "probe", "/eval", "-d", "6 * 7", "--async", "--delay", "1h"]).success();
    server.cli(&["invocation", "retry", id.trim()]).success();
    assert_eq!(server.answer(id.trim()), 42);
}

#[test]
fn a_cancelled_call_does_not_run() {
    let (server, _) = &*SERVER.get();
    let session = ("Hearth-Session", "cancelled");
    let cancelled = server.enqueue("next(counter)", &[session, ("Hearth-Delay", "1h")]);

    server.cli(&["invocation", "rm", &cancelled]).success();

    server.api(&format!("POST /invocations/{cancelled}/retry"), Value::Null).expect_error(
        404,
        "not_found",
        "no invocation",
    );
    assert_eq!(server.answer(&server.enqueue("next(counter)", &[session])), 0);
}

#[test]
fn a_call_that_is_not_queued_cannot_be_delayed() {
    let (server, _) = &*SERVER.get();
    server.send("GET /fn/probe", &[("Hearth-Delay", "1s")], b"").expect_error(400, "invalid", "Prefer: respond-async");
}

#[test]
fn a_function_with_a_delayed_call_is_removed_only_by_force() {
    let (server, _) = &*SERVER.get();
    NamedProbe::deployed(server, "waiting", "pool.warm = 0");
    accepted(server.send("POST /fn/waiting", &[ASYNC, ("Hearth-Delay", "1h")], b""));
    server.cli(&["function", "rm", "waiting"]).failure(1, "1 unfinished");
}

#[test]
fn an_alarm_wakes_its_session_with_its_memory() {
    let (server, _) = &*SERVER.get();
    assert_eq!(server.in_session("sleeper", "next(counter)"), 0);
    let session = server.session("sleeper");
    // On a busy machine an alarm may ring before the suspend, so each try has a longer delay.
    let mut seconds = 0;
    let try_alarm = || {
        seconds += 2;
        let alarm = set_alarm(server, "sleeper", &format!("{seconds}s"), "next(counter)");
        server.act(&session, "suspend");
        (server.invocation(&alarm)["state"].take(), server.answer(&alarm))
    };

    let (_, count) = eventually(try_alarm, |(state_when_suspended, _)| state_when_suspended == "delayed");

    assert_eq!(count, seconds / 2);
}

#[test]
fn deleting_a_session_cancels_only_its_own_alarms() {
    let (server, _) = &*SERVER.get();
    let alarm = set_alarm(server, "deleted", "1h", "1");
    let from_outside = server.enqueue("1", &[("Hearth-Session", "deleted"), ("Hearth-Delay", "1h")]);

    server.delete(&server.session("deleted"));

    server.get(&format!("/v1/invocations/{alarm}")).expect_error(404, "not_found", "no invocation");
    assert_eq!(server.invocation(&from_outside)["state"], "delayed");
}

#[test]
fn deleting_a_session_also_cancels_an_alarm_that_is_running() {
    let (server, _) = &*SERVER.get();
    let alarm = set_alarm(server, "ringing", "1ms", "time.sleep(600)");
    server.await_invocation(&alarm, "running");
    let behind = server.enqueue("next(counter)", &[("Hearth-Session", "ringing")]);

    server.delete(&server.session("ringing"));

    server.get(&format!("/v1/invocations/{alarm}")).expect_error(404, "not_found", "no invocation");
    assert_eq!(server.answer(&behind), 0);
}

#[test]
fn a_delay_needs_a_key() {
    let (server, _) = &*SERVER.get();
    NamedProbe::deployed(server, "open", "pool.warm = 0\npublic = true");
    let reply = server.wire().exchange("POST /fn/open", &[ASYNC, ("Hearth-Delay", "1h")], b"");
    reply.expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn a_session_with_an_alarm_outlasts_delete_after() {
    let (server, _) = &*SERVER.get();
    let probe = NamedProbe::deployed(
        server,
        "brief",
        "pool.warm = 0\nsession.delete_after = '1s'\npermissions.invoke = ['self']",
    );
    let headers = [ASYNC, ("Hearth-Delay", "3s"), ("Hearth-Session", "a")];
    let set = probe
        .in_session("a", &format!("[next(counter), {}]", inside("POST /fn/brief/eval", &headers, "next(counter)")));
    assert_eq!(server.answer(set[1]["body"]["id"].as_str().unwrap()), 1);
}
