//! Python handlers, which run under AWS's runtime with SnapStart's hooks.

use std::sync::Arc;

use hearth_harness::eventually;

use super::*;

const APP: &str = include_str!("app.py");
const HANDLER: &str = "handler = 'app.handler'\nisolation = 'request'\n";

/// The server, once `app.py` is deployed to it as the function `python`.
static DEPLOYED: Shared<Arc<Server>> = Shared::new(|| {
    let server = SERVER.get();
    server.deploy_folder(&server.folder("python", &[("app.py", APP), ("hearth.toml", HANDLER)])).success();
    server
});

/// Has the handler return the value of `expression`.
fn eval(expression: &str) -> Reply {
    DEPLOYED.get().send("GET /fn/python", &[("X-Eval", expression)], b"")
}

fn post(expression: &str, body: &[u8]) -> Reply {
    DEPLOYED.get().send("POST /fn/python", &[("X-Eval", expression)], body)
}

fn eval_in_session(server: &Server, function: &str, expression: &str) -> Reply {
    server.send(&format!("GET /fn/{function}"), &[("X-Eval", expression), ("Hearth-Session", "a")], b"")
}

fn try_deploy(name: &str, more_settings: &str, code: &str) -> Output {
    let server = DEPLOYED.get();
    server
        .deploy_folder(&server.folder(name, &[("app.py", code), ("hearth.toml", &format!("{HANDLER}{more_settings}"))]))
}

#[test]
fn the_starter_works_as_written() {
    let server = DEPLOYED.get();
    let project = Project::new(&server, "starter");
    server.cli(&["new", "lambda", "starter"]).success();
    server.cli(&["deploy", "starter"]).success();
    assert_eq!(project.get("/?name=you").expect(200).json()["message"], "Hello, you!");
}

#[test]
fn behind_a_trusted_proxy_the_source_ip_is_the_callers() {
    let headers = [("X-Eval", "[event['requestContext']['http']['sourceIp']]"), ("X-Forwarded-For", "192.0.2.1")];
    assert_eq!(DEPLOYED.get().send("GET /fn/python", &headers, b"").expect(200).json(), json!(["192.0.2.1"]));
}

#[test]
fn a_handler_that_cannot_be_imported_fails_the_deploy() {
    try_deploy("no-import", "", "import nothing_like_it").failure(1, "No module named 'nothing_like_it'");
}

#[test]
fn a_restore_hook_that_raises_fails_the_deploy() {
    let code = format!("{APP}\nregister_after_restore(lambda: 1 / 0)");
    try_deploy("bad-hook", "", &code).failure(1, "a restore hook failed: ZeroDivisionError");
}

#[test]
fn a_setting_that_a_handler_cannot_have_fails_the_deploy() {
    try_deploy("warmup", "warmup = ['/']", APP).failure(1, "line 3: a Lambda runtime's snapshot");
}

#[test]
fn snapstarts_hooks_run_around_the_snapshot() {
    let first = eval("story").expect(200).json();
    let second = eval("story").expect(200).json();
    assert_eq!([&first[0], &first[1]], ["loaded", "before"]);
    assert_ne!(first[2], second[2], "each copy should run the restore hook");
}

#[test]
fn the_request_id_is_the_invocations_id() {
    let reply = eval("[context.aws_request_id]");
    assert_eq!(reply.json()[0], reply.header("hearth-invocation"));
}

#[test]
fn a_request_becomes_an_event_of_a_function_url() {
    let headers = [("X-Eval", "[event]"), ("Cookie", "a=1; b=2"), ("X-Twice", "1"), ("X-Twice", "2")];
    let event = DEPLOYED.get().send("PUT /fn/python/a%20b?x=1&x=%C3%A9+2", &headers, b"\xff").json()[0].take();
    assert_eq!(event["requestContext"]["http"]["method"], "PUT");
    assert_eq!(event["rawPath"], "/a%20b");
    assert_eq!(event["queryStringParameters"], json!({"x": "1,é 2"}));
    assert_eq!(event["headers"]["x-twice"], "1,2");
    assert_eq!(event["cookies"], json!(["a=1", "b=2"]));
    assert_eq!(event["body"], "/w==");
    assert_eq!(event["isBase64Encoded"], true);
}

const LARGEST_BODY: usize = 6 << 20;

#[test]
fn a_result_with_a_status_code_becomes_that_response() {
    let body = vec![0xfe; LARGEST_BODY];
    let reply = post("{**event, 'statusCode': 206, 'headers': {}, 'cookies': ['a=1', 'b=2']}", &body).expect(206);
    assert!(reply.body == body);
    assert_eq!(reply.all("set-cookie"), ["a=1", "b=2"]);
}

#[test]
fn a_body_over_6_mib_is_refused() {
    post("1", &vec![0xfe; LARGEST_BODY + 1]).expect_error(413, "too_large", "of a Lambda handler");
}

#[test]
fn a_result_may_have_at_most_16_mib() {
    // A result is JSON, so its two quotes count.
    eval("'a' * ((16 << 20) - 2)").expect(200);
    eval("'a' * ((16 << 20) - 1)").expect_error(502, "function_failed", "over 16MiB");
}

#[test]
fn an_exception_gives_a_502_that_names_it() {
    eval("{}['nothing']").expect_error(502, "function_failed", "KeyError: 'nothing'");
}

#[test]
fn a_runtime_that_exits_gives_a_502() {
    eval("os._exit(3)").expect_error(502, "function_failed", "exited with code 3");
}

#[test]
fn a_session_keeps_its_runtime_through_an_error_or_a_wake() {
    let server = DEPLOYED.get();
    let in_session = |expression| eval_in_session(&server, "python", expression);
    let session = Sandbox(in_session("next(counter)").expect(200).header("hearth-sandbox").into());
    in_session("1 / 0").expect_error(502, "function_failed", "ZeroDivisionError");
    server.act(&session, "suspend");
    // The story has not grown, because a wake runs no hook.
    assert_eq!(in_session("[next(counter), len(story)]").expect(200).json(), json!([1, 3]));
}

#[test]
fn a_session_gets_a_new_runtime_after_a_timeout() {
    let server = DEPLOYED.get();
    try_deploy("hasty", "timeout = '5s'\npool.warm = 0", APP).success();
    let in_session = |expression| eval_in_session(&server, "hasty", expression);
    assert_eq!(in_session("[next(counter), next(counter)]").expect(200).json(), json!([0, 1]));

    in_session("time.sleep(600)").expect_error(504, "timeout", "");
    eventually(|| in_session("next(counter)"), |reply| reply.status == 200 && reply.json().as_u64() < Some(2));
}
