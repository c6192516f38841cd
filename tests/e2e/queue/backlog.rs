//! A backlog has a bound, leaves room for other work, and outlasts the server.

use hearth_harness::Shared;

use super::*;

const POST: &str = "POST /fn/probe/eval";
const SETTINGS: &str = "public = true\ntimeout = '10m'\npool = { max = 2, warm = 0, queue = 0 }\nretry.attempts = 1\n";
/// An expression that takes as many seconds as the function's variable `WAIT` says.
const WAIT: &str = "time.sleep(int(os.environ['WAIT']))";
const IDEMPOTENT: (&str, &str) = ("Idempotency-Key", "k");

/// What was seen, in this order, as a backlog with room for six filled with calls that do not end.
struct Backlog {
    failed_commit: Reply,
    /// The six invocations. The first came without an API key, and has the same idempotency key as the second.
    ids: Vec<String>,
    keyless_call_at_half: Reply,
    call_when_full: Reply,
    repeat_when_full: Reply,
    direct_call: Reply,
    answer_of_other_function: Value,
    counts: Value,
    removal_of_running: Output,
    /// The attempts that each invocation needed, after a deploy that ends the wait and then a crash.
    attempts_after_crash: Vec<Value>,
    attempts_across_stop: Value,
}

static BACKLOG: Shared<Backlog> = Shared::new(|| {
    let mut server = unstarted();
    server.allow_warning("the queue stands still").allow_warning("could not be stored");
    server.set_variable("HEARTH_LIMITS__BACKLOG", "6").start();
    server.deploy(&format!("{SETTINGS}env.WAIT = 600")).success();
    NamedProbe::deployed(&server, "other", "pool.warm = 0");

    server.arm("queue-written", "fail");
    let failed_commit = server.send(POST, &[ASYNC], b"1");

    let first_call = || server.wire().exchange(POST, &[ASYNC, IDEMPOTENT], WAIT.as_bytes());
    let mut ids = vec![accepted(first_call()), server.enqueue(WAIT, &[IDEMPOTENT]), server.enqueue(WAIT, &[])];
    let keyless_call_at_half = server.wire().exchange(POST, &[ASYNC], b"1");
    ids.extend([(); 3].map(|()| server.enqueue(WAIT, &[])));
    let call_when_full = server.send(POST, &[ASYNC], b"1");
    let repeat_when_full = first_call();

    eventually(|| server.pool("probe"), |pool| pool["busy"] == 1);
    let direct_call = server.try_eval("6 * 7");
    let answer_of_other_function = server.answer(&accepted(server.send("POST /fn/other/eval", &[ASYNC], b"7")));
    let counts = server.get("/v1/functions/probe").json()["invocations"].take();
    let no_age = r#"hearth_backlog_age_seconds{function="probe",org="default"} 0"#;
    eventually(|| server.metrics_text(), |metrics| !metrics.contains(no_age));
    let removal_of_running = server.cli(&["invocation", "rm", &ids[0]]);

    server.deploy(&format!("{SETTINGS}env.WAIT = 0")).success();
    server.crash().start();
    let attempts_after_crash =
        ids.iter().map(|id| server.await_invocation(id, "succeeded")["attempts"].take()).collect();

    let slow = server.enqueue("time.sleep(2)", &[]);
    eventually(|| server.invocation(&slow), |shown| shown["attempts"] == 1);
    server.stop().start();
    Backlog {
        failed_commit,
        ids,
        keyless_call_at_half,
        call_when_full,
        repeat_when_full,
        direct_call,
        answer_of_other_function,
        counts,
        removal_of_running,
        attempts_after_crash,
        attempts_across_stop: server.await_invocation(&slow, "succeeded")["attempts"].take(),
    }
});

#[test]
fn a_call_is_not_acknowledged_unless_it_is_committed() {
    BACKLOG.get().failed_commit.expect_error(503, "unavailable", "send it again");
}

#[test]
fn callers_without_a_key_have_idempotency_keys_of_their_own() {
    let ids = &BACKLOG.get().ids;
    assert_ne!(ids[0], ids[1]);
}

#[test]
fn callers_without_a_key_can_fill_only_half_of_the_backlog() {
    BACKLOG.get().keyless_call_at_half.expect_error(429, "overloaded", "full, at 3 invocations");
}

#[test]
fn a_full_backlog_returns_429() {
    BACKLOG.get().call_when_full.expect_error(429, "overloaded", "full, at 6 invocations");
}

#[test]
fn a_full_backlog_still_acknowledges_a_repeated_call() {
    let backlog = BACKLOG.get();
    assert_eq!(accepted(backlog.repeat_when_full.clone()), backlog.ids[0]);
}

#[test]
fn a_backlog_leaves_a_sandbox_for_direct_calls() {
    let backlog = BACKLOG.get();
    assert_eq!(backlog.direct_call.clone().expect(200).json(), 42);
    assert_eq!(backlog.counts, json!({"queued": 5, "delayed": 0, "running": 1, "failed": 0}));
}

#[test]
fn a_backlog_does_not_hold_up_another_function() {
    assert_eq!(BACKLOG.get().answer_of_other_function, 7);
}

#[test]
fn a_running_invocation_cannot_be_removed() {
    BACKLOG.get().removal_of_running.failure(1, "is running");
}

/// The function allows one attempt, and only its current version can finish the calls.
#[test]
fn an_attempt_that_a_crash_cuts_off_is_repeated_on_the_current_version() {
    assert_eq!(BACKLOG.get().attempts_after_crash, [2, 1, 1, 1, 1, 1]);
}

#[test]
fn a_stop_lets_a_running_attempt_finish() {
    assert_eq!(BACKLOG.get().attempts_across_stop, 1);
}
