//! Queued calls that fail are tried as `[retry]` says, and then kept to be inspected, retried or removed.

use hearth_harness::Shared;

use super::*;

/// The status of each attempt of the invocation `flaky`, from the first on.
const FLAKY: &str = "[503, 429, 500, 500, 200][attempt - 1]";
/// The invocation `mortal` answers 500, then exits, and then hangs.
const MORTAL: &str = "[lambda: 500, lambda: os._exit(7), lambda: time.sleep(60)][attempt - 1]()";

/// What was seen, in this order, of three invocations of a function with three attempts.
struct Failures {
    flaky: Value,
    /// The invocation that always gets 422.
    refused: Value,
    mortal: Value,
    show_mortal: Output,
    list: String,
    metrics: String,
    flaky_after_retry: Value,
    refused_after_retry: Value,
    /// The outcome of `hearth function rm`, after `mortal` was removed and the others were retried.
    removal: Output,
    left_after_forced_removal: Value,
}

static FAILURES: Shared<Failures> = Shared::new(|| {
    let mut server = with_probe("timeout = '3s'\n[retry]\nattempts = 3\nbackoff = '10ms'");
    server.allow_warning("has failed for good").allow_warning("exited with code 7");
    let ids = [FLAKY, "422", MORTAL].map(|status| server.enqueue("", &[("X-Script", &answering(status))]));
    let [flaky, refused, mortal] = ids.each_ref().map(|id| server.await_invocation(id, "failed"));
    let [flaky_id, refused_id, mortal_id] = &ids;

    let show_mortal = server.cli(&["invocation", "show", "--wait", mortal_id]);
    let list = server.cli(&["invocation", "list", "probe", "--state", "failed"]).success();
    let metrics = server.metrics_text();

    server.cli(&["invocation", "rm", mortal_id]).success();
    server.cli(&["invocation", "retry", "--failed", "probe"]).success();
    let flaky_after_retry = server.await_invocation(flaky_id, "succeeded");
    let refused_after_retry = server.await_invocation(refused_id, "failed");

    let removal = server.cli(&["function", "rm", "probe"]);
    server.cli(&["function", "rm", "probe", "--force"]).success();
    Failures {
        flaky,
        refused,
        mortal,
        show_mortal,
        list,
        metrics,
        flaky_after_retry,
        refused_after_retry,
        removal,
        left_after_forced_removal: server.get("/v1/invocations").json()["items"].take(),
    }
});

/// The bodies that [`answering`] gives at the first and third attempt, in base64.
const FIRST_BODY: &str = "/zE=";
const THIRD_BODY: &str = "/zM=";

#[track_caller]
fn assert_response(invocation: &Value, status: u16, body: &str) {
    let response = &invocation["response"];
    assert_eq!(response["status"], status);
    assert_eq!(response["body"], body);
    assert_eq!(response["encoding"], "base64");
}

#[test]
fn a_5xx_or_429_is_tried_again_until_the_attempts_run_out() {
    let flaky = &FAILURES.get().flaky;
    assert_eq!(flaky["attempts"], 3);
    assert_response(flaky, 500, THIRD_BODY);
}

#[test]
fn another_4xx_is_not_tried_again() {
    let refused = &FAILURES.get().refused;
    assert_eq!(refused["attempts"], 1);
    assert_response(refused, 422, FIRST_BODY);
}

#[test]
fn attempts_that_give_no_response_keep_the_last_one() {
    let mortal = &FAILURES.get().mortal;
    assert_eq!(mortal["attempts"], 3);
    assert_response(mortal, 500, FIRST_BODY);
}

#[test]
fn show_explains_a_failed_invocation() {
    let shown = &FAILURES.get().show_mortal;
    shown.failure(1, "did not answer within 3s");
    assert_contains(&shown.stdout, "request: POST /eval");
    assert_contains(&shown.stdout, "response: 500");
}

#[test]
fn failed_invocations_are_listed_newest_first() {
    let failures = FAILURES.get();
    let rows: Vec<_> = failures.list.lines().skip(1).collect();
    assert_eq!(rows.len(), 3, "{rows:?}");
    assert!(rows[0].starts_with(failures.mortal["id"].as_str().unwrap()), "{rows:?}");
}

#[test]
fn the_metrics_count_failed_invocations() {
    let series = r#"hearth_backlog_invocations{function="probe",org="default",state="failed"} 3"#;
    assert_contains(&FAILURES.get().metrics, series);
}

#[test]
fn a_retry_gives_each_failed_invocation_new_attempts() {
    let failures = FAILURES.get();
    assert_eq!(failures.flaky_after_retry["attempts"], 5);
    assert_eq!(failures.refused_after_retry["attempts"], 2);
}

#[test]
fn only_force_removes_a_function_that_has_failed_invocations() {
    let failures = FAILURES.get();
    failures.removal.failure(1, "0 unfinished and 1 failed invocations");
    assert_eq!(failures.left_after_forced_removal, json!([]));
}
