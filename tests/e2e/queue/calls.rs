//! Queued calls that succeed.

use hearth_harness::{Shared, at_once};

use super::*;
use crate::quotas::Org;

static SERVER: Shared<Server> = Shared::new(|| with_probe("pool.warm = 0"));

#[test]
fn a_queued_call_reaches_the_function_as_it_was_sent() {
    let server = SERVER.get();
    let id = server.cli(&["invoke", "probe", "/a%2Fb?c", "--async", "-d", "grüß"]).success();
    let seen = server.answer(id.trim());
    assert_eq!(seen["method"], "POST");
    assert_eq!(seen["target"], "/a%2Fb?c");
    // The probe shows each byte as one character.
    assert_eq!(seen["body"], "grÃ¼Ã\u{9f}");
}

#[test]
fn a_queued_call_has_hearths_headers_instead_of_the_callers_key() {
    let server = SERVER.get();
    let id = accepted(server.send("POST /fn/probe", &[ASYNC, ("Hearth-Attempt", "9")], b""));
    let headers = server.answer(&id)["headers"].take();
    assert_eq!(headers["hearth-invocation"], json!([id]));
    assert_eq!(headers["hearth-trigger"], json!(["async"]));
    assert_eq!(headers["hearth-attempt"], json!(["1"]));
    assert_eq!(headers["x-api-key"], Value::Null);
}

#[test]
fn an_invocation_that_has_succeeded_cannot_be_retried() {
    let server = SERVER.get();
    let id = server.enqueue("1", &[]);
    server.answer(&id);
    server.cli(&["invocation", "retry", &id]).failure(1, "has succeeded");
}

#[test]
fn calls_with_one_idempotency_key_make_one_invocation() {
    let server = SERVER.get();
    let ids = at_once(5, |_| server.enqueue("1", &[("Idempotency-Key", "k")]));
    assert_eq!(ids, [&*ids[0]; 5]);
}

#[test]
fn only_the_first_mebibyte_of_a_response_is_kept() {
    let server = SERVER.get();
    let id = server.enqueue("'x' * (1 << 20)", &[]);
    let response = server.await_invocation(&id, "succeeded")["response"].take();
    assert_eq!(response["truncated"], true);
    // The answer is JSON, so it has two quotes.
    assert_eq!(response["bytes"], (1 << 20) + 2);
    assert_eq!(response["body"].as_str().unwrap().len(), 1 << 20);
}

#[test]
fn a_body_over_25_mib_is_not_queued() {
    let server = SERVER.get();
    let length = ((25 << 20) + 1).to_string();
    let headers = [ASYNC, ("X-API-Key", &server.key), ("Content-Length", &length)];
    server.wire().send_head("POST /fn/probe/eval", &headers).reply().expect_error(413, "too_large", "25MiB");
}

#[test]
fn no_route_finds_another_orgs_invocation() {
    let server = SERVER.get();
    let id = server.enqueue("1", &[]);
    let other = Org::create(&server, "acme");
    for (method, rest) in [("GET", ""), ("POST", "/retry"), ("DELETE", "")] {
        let reply = other.send(&format!("{method} /v1/invocations/{id}{rest}"), &[], b"");
        reply.expect_error(404, "not_found", "no invocation");
    }
}
