//! E2B's API, called without an SDK.

use hearth_harness::{Shared, eventually};
use serde_json::json;

use super::{E2bSandbox, call};
use crate::*;

static SERVER: Shared<Server> = Shared::new(started);

#[test]
fn an_insecure_sandbox_is_refused() {
    let server = SERVER.get();
    let refusal = call(&server, "POST /sandboxes", &server.key, json!({"secure": false})).expect(400);
    assert_contains(&refusal.text(), "secure");
}

#[test]
fn an_unknown_field_is_refused() {
    let server = SERVER.get();
    let refusal = call(&server, "POST /sandboxes", &server.key, json!({"novel": 1})).expect(400);
    assert_contains(&refusal.text(), "novel");
}

#[test]
fn an_org_cannot_see_another_orgs_sandbox() {
    let server = SERVER.get();
    let sandbox = E2bSandbox::create(&server);
    let other_key = server.cli(&["org", "create", "other"]).success();

    call(&server, &format!("GET /sandboxes/{}", sandbox.id.0), other_key.trim(), json!({})).expect(404);
    server.delete(&sandbox.id);
}

#[test]
fn a_key_with_e2bs_prefix_does_not_open_hearths_own_api() {
    let server = SERVER.get();
    call(&server, "GET /v1/sandboxes", &server.key, json!({})).expect_error(401, "unauthorized", "");
}

#[test]
fn a_restart_goes_unnoticed_by_a_sandboxs_client() {
    let mut server = started();
    let sandbox = E2bSandbox::create(&server);
    sandbox.send(&server, "POST /files?path=note", &[], b"kept").expect(200);

    server.stop().start();

    assert_eq!(call(&server, "GET /sandboxes", &server.key, json!({})).json()[0]["state"], "running");
    assert_eq!(sandbox.send(&server, "GET /files?path=note", &[], b"").expect(200).text(), "kept");
    call(&server, &format!("POST /sandboxes/{}/connect", sandbox.id.0), &server.key, json!({})).expect(200);
    server.delete(&sandbox.id);
}

#[test]
fn a_sandboxs_timeout_outlasts_a_crash() {
    let mut server = started();
    let sandbox = E2bSandbox::create(&server);
    call(&server, &format!("POST /sandboxes/{}/timeout", sandbox.id.0), &server.key, json!({"timeout": 2})).expect(204);

    server.crash().start();

    eventually(|| sandbox.send(&server, "GET /health", &[], b"").status, |&status| status == 502);
}
