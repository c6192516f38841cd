//! An org cannot reach what another org owns.

use super::*;
use crate::quotas::Org;

/// A server on which the default org has the function `probe`, a sandbox, and a snapshot named `mine`.
struct Owner {
    server: Server,
    sandbox: Sandbox,
    snapshot_id: String,
}

static OWNER: Shared<Owner> = Shared::new(|| {
    let server = with_probe("pool.warm = 0");
    let sandbox = server.create(json!({}));
    let snapshot = server.try_act(&sandbox, "snapshots", json!({"name": "mine"})).expect(201).json();
    Owner { server, sandbox, snapshot_id: snapshot["id"].as_str().unwrap().into() }
});

/// Each method and path beneath `/v1/sandboxes/ID`.
const SANDBOX_ROUTES: [(&str, &str); 20] = [
    ("GET", ""),
    ("PATCH", ""),
    ("DELETE", ""),
    ("POST", "/pause"),
    ("POST", "/resume"),
    ("POST", "/suspend"),
    ("POST", "/upgrade"),
    ("POST", "/fork"),
    ("POST", "/snapshots"),
    ("POST", "/exec"),
    ("GET", "/processes"),
    ("GET", "/processes/2"),
    ("DELETE", "/processes/2"),
    ("POST", "/processes/2/stdin"),
    ("POST", "/processes/2/signal"),
    ("POST", "/processes/2/resize"),
    ("GET", "/files/etc"),
    ("PUT", "/files/a"),
    ("DELETE", "/files/etc"),
    ("GET", "/ports/80/"),
];

fn first_key_id(keys: &Reply) -> String {
    keys.json()["items"][0]["id"].as_str().unwrap().into()
}

#[test]
fn no_route_finds_another_orgs_sandbox() {
    let owner = OWNER.get();
    let other = Org::create(&owner.server, "seeks-a-sandbox");
    for (method, path) in SANDBOX_ROUTES {
        let line = format!("{method} /v1/sandboxes/{}{path}", owner.sandbox.0);
        other.call(&line, json!({})).expect_error(404, "not_found", "no sandbox");
    }
}

#[test]
fn no_route_finds_another_orgs_snapshot() {
    let owner = OWNER.get();
    let other = Org::create(&owner.server, "seeks-a-snapshot");
    for name in ["mine", &owner.snapshot_id] {
        for method in ["GET", "DELETE"] {
            let line = format!("{method} /v1/snapshots/{name}");
            other.call(&line, json!({})).expect_error(404, "not_found", "no snapshot");
        }
        other.call("POST /v1/sandboxes", json!({"snapshot": name})).expect_error(404, "not_found", "no snapshot");
    }
}

#[test]
fn no_route_finds_another_orgs_function_or_keys() {
    let owner = OWNER.get();
    let other = Org::create(&owner.server, "seeks-a-function");
    for line in ["GET /fn/probe", "GET /v1/functions/probe/logs", "GET /v1/keys?org=default"] {
        other.call(line, json!({})).expect_error(404, "not_found", "there is no");
    }
}

#[test]
fn lists_show_nothing_of_another_org() {
    let owner = OWNER.get();
    let other = Org::create(&owner.server, "lists");
    for line in ["GET /v1/sandboxes", "GET /v1/snapshots", "GET /v1/functions"] {
        assert_eq!(other.call(line, json!({})).expect(200).json()["items"], json!([]));
    }
}

#[test]
fn an_orgs_name_is_taken_only_once() {
    let server = &OWNER.get().server;
    Org::create(server, "twice");
    server.cli(&["org", "create", "twice"]).failure(1, "that name is taken");
}

#[test]
fn only_the_operator_creates_orgs() {
    let owner = OWNER.get();
    let other = Org::create(&owner.server, "no-operator");
    other.call("POST /v1/orgs", json!({"name": "third"})).expect_error(401, "unauthorized", "operator");
}

#[test]
fn two_orgs_can_have_functions_of_the_same_name() {
    let owner = OWNER.get();
    let other = Org::create(&owner.server, "same-name");
    other.deploy("pool.warm = 0").success();
    assert_eq!(other.cli(&["invoke", "probe", "/eval", "-d", "6 * 7", "--session", "a"]).success(), "42");
}

#[test]
fn nobody_can_revoke_the_operators_key() {
    let server = &OWNER.get().server;
    let operators_key = first_key_id(&server.get("/v1/keys"));
    Org::create(server, "revoker").cli(&["key", "revoke", &operators_key]).failure(1, "there is no key");
    server.cli(&["key", "revoke", &operators_key]).failure(1, "delete `api-key`");
}

#[test]
fn a_revoked_key_stops_working_at_once() {
    let server = &OWNER.get().server;
    let other = Org::create(server, "revoked");
    let key = first_key_id(&other.call("GET /v1/keys", json!({})));
    server.cli(&["key", "revoke", &key, "--org", "revoked"]).success();
    other.call("GET /v1/keys", json!({})).expect_error(401, "unauthorized", "not valid");
}
