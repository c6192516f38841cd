//! The audit log says who has changed what. Each test has an org, and so a log, of its own.

use std::fs;

use hearth_harness::{Shared, eventually};
use serde_json::json;

use crate::outside::set_secret;
use crate::quotas::Org;
use crate::*;

static SERVER: Shared<Server> = Shared::new(started);

/// Returns the entries that a query selects, newest first.
fn entries(server: &Server, query: &str) -> Vec<Value> {
    serde_json::from_value(server.get(&format!("/v1/audit?{query}")).expect(200).json()["items"].take()).unwrap()
}

/// Returns the action, the target and the outcome of each entry.
fn summaries(server: &Server, query: &str) -> Vec<String> {
    let summarise = |entry: &Value| ["action", "target", "outcome"].map(|name| entry[name].as_str().unwrap()).join(" ");
    entries(server, query).iter().map(summarise).collect()
}

#[test]
fn an_entry_names_the_key_and_holds_no_value() {
    let server = SERVER.get();
    let org = Org::create(&server, "naming");
    let key = org.get("/v1/keys").json()["items"][0]["id"].take();
    org.api("PUT /secrets/a%2Fb%20c", json!({"value": "the-value", "hosts": ["private.test"]})).expect(200);

    let mut entry = entries(&org, "").remove(0);

    assert!(humantime::parse_rfc3339(entry["time"].take().as_str().unwrap()).is_ok());
    entry["id"].take();
    let expected = json!({
        "id": null, "time": null, "org": "naming", "action": "secret.set", "target": "a/b c", "session": null,
        "key": key,
        "key_name": "first", "operator": false, "fields": ["hosts", "value"], "created": [],
        "outcome": "done",
    });
    assert_eq!(entry, expected);
}

#[test]
fn an_org_reads_only_its_own_log() {
    let server = SERVER.get();
    let [own, other] = ["own", "other"].map(|name| Org::create(&server, name));
    set_secret(&other, "theirs", "a");

    assert_eq!(summaries(&own, ""), ["org.create own done"]);
    own.get("/v1/audit?org=other").expect_error(404, "not_found", "there is no org");
    assert_eq!(summaries(&server, "org=other&kind=secret"), ["secret.set theirs done"]);
}

#[test]
fn an_org_sees_what_the_operator_has_changed_in_it() {
    let server = SERVER.get();
    let org = Org::create(&server, "ruled");
    server.cli(&["org", "set", "ruled", "--deny", "a.test"]).success();
    let key = server.api("POST /keys?org=ruled", json!({})).json()["id"].take();
    let key = key.as_str().unwrap();
    server.api(&format!("DELETE /keys/{key}?org=ruled"), Value::Null).expect(204);

    let expected = [&format!("key.revoke {key} done"), &format!("key.create {key} done"), "org.update ruled done"];
    assert_eq!(summaries(&org, "limit=3"), expected);
    let change = &entries(&org, "kind=org")[0];
    assert_eq!(
        [&change["operator"], &change["key"], &change["fields"]],
        [&json!(true), &Value::Null, &json!(["egress"])]
    );
}

#[test]
fn a_deploy_names_its_version_and_the_settings_that_it_has_changed() {
    let server = SERVER.get();
    let org = Org::create(&server, "deploying");
    org.deploy("pool.warm = 0").success();
    org.deploy("pool.warm = 0\negress.deny = ['a.test']").success();

    let entry = entries(&org, "target=probe").remove(0);

    assert_eq!([&entry["created"], &entry["fields"]], [&json!(["version 2"]), &json!(["egress"])]);
}

#[test]
fn a_deploy_that_fails_after_its_response_has_begun_is_marked_as_failed() {
    let server = SERVER.get();
    let org = Org::create(&server, "failing");
    org.deploy("command = 'false'").failure(1, "exited");
    assert_eq!(summaries(&org, "kind=function"), ["function.deploy probe failed"]);
}

#[test]
fn a_sandboxs_changes_are_recorded_through_both_apis() {
    let server = SERVER.get();
    let org = Org::create(&server, "sandboxed");
    org.cli(&["template", "tag", "base", "agent-base"]).success();
    let created = org.send("POST /sandboxes", &[], br#"{"templateID": "base"}"#).expect(201).json();
    let sandbox = Sandbox(created["sandboxID"].as_str().unwrap().into());
    org.api(&format!("PATCH /sandboxes/{}", sandbox.0), json!({"credentials": []})).expect(200);
    let child = org.fork_temporary(&sandbox, json!({}));
    org.run(&sandbox, "true");
    org.send(&format!("DELETE /sandboxes/{}", sandbox.0), &[], b"").expect(204);

    let entries = entries(&org, &format!("target={}", sandbox.0));
    let actions = Vec::from_iter(entries.iter().map(|entry| &entry["action"]));
    assert_eq!(actions, ["sandbox.delete", "sandbox.fork", "sandbox.update", "sandbox.create"]);
    assert_eq!([&entries[1]["created"], &entries[2]["fields"]], [&json!([child.0]), &json!(["credentials"])]);
}

#[test]
fn a_deleted_session_is_found_by_its_name() {
    let server = SERVER.get();
    let org = Org::create(&server, "named");
    org.deploy("pool.warm = 0").success();
    org.in_session("ann", "1");
    let session = org.session("ann");
    org.delete(&session);
    assert_eq!(summaries(&org, "target=probe/ann"), [format!("sandbox.delete {} done", session.0)]);
}

#[test]
fn a_tag_is_recorded_with_the_name_that_it_has_made() {
    let server = SERVER.get();
    let org = Org::create(&server, "tagging");
    org.cli(&["template", "tag", "base", "tools:one"]).success();
    assert_eq!(entries(&org, "kind=template")[0]["created"], json!(["tools:one"]));
}

#[test]
fn a_refused_request_leaves_no_entry() {
    let server = SERVER.get();
    let org = Org::create(&server, "refused");
    org.api("DELETE /secrets/absent", Value::Null).expect_error(404, "not_found", "no secret");
    assert_eq!(entries(&org, "kind=secret"), [Value::Null; 0]);
}

#[test]
fn a_request_that_is_refused_halfway_is_marked_as_failed() {
    let server = SERVER.get();
    let org = Org::create(&server, "halfway");
    org.cli(&["template", "tag", "base", "tools:one"]).success();
    let body = br#"{"name": "tools", "tags": ["one", "absent"]}"#;
    assert_eq!(org.send("DELETE /templates/tags", &[], body).status, 404);
    assert_eq!(summaries(&org, "limit=1"), ["template.delete tools failed"]);
}

#[test]
fn a_new_sandbox_is_named_even_if_its_caller_has_hung_up() {
    let server = started();
    let key = format!("Bearer {}", fs::read_to_string(server.data.join("api-key")).unwrap().trim());
    let mut caller = server.wire();
    caller.send_head("POST /v1/sandboxes", &[("Authorization", &key)]);
    eventually(|| entries(&server, ""), |entries| !entries.is_empty());

    drop(caller);

    let listed = eventually(|| server.get("/v1/sandboxes").json()["items"][0]["id"].clone(), Value::is_string);
    let expected = [format!("sandbox.create {} done", listed.as_str().unwrap())];
    eventually(|| summaries(&server, ""), |summaries| *summaries == expected);
}

#[test]
fn the_log_is_read_in_pages() {
    let server = SERVER.get();
    let org = Org::create(&server, "paged");
    for name in ["a", "b", "c"] {
        set_secret(&org, name, "x");
    }
    let next = org.get("/v1/audit?limit=2").json()["next"].take();
    let rest = summaries(&org, &format!("after={}", next.as_str().unwrap()));
    assert_eq!(rest, ["secret.set a done", "org.create paged done"]);
}

#[test]
fn the_command_prints_a_line_for_each_change() {
    let server = SERVER.get();
    let org = Org::create(&server, "printed");
    set_secret(&org, "token", "x");
    let output = org.cli(&["audit", "--kind", "secret"]).success();
    let words: Vec<_> = output.lines().nth(1).unwrap().split_whitespace().skip(2).collect();
    assert_eq!(words, ["(first)", "secret.set", "token", "done", "value"]);
}

#[test]
fn a_change_is_in_the_log_even_if_the_server_dies_in_the_middle_of_it() {
    let mut server = started();
    server.allow_warnings(kept::RECOVERY_WARNINGS);
    let sandbox = server.without_idle_saves().create(json!({}));
    let point = server.arm("store-written", "wait");
    let key = format!("Bearer {}", fs::read_to_string(server.data.join("api-key")).unwrap().trim());
    let mut caller = server.wire();
    caller.send_head(&format!("POST /v1/sandboxes/{}/suspend", sandbox.0), &[("Authorization", &key)]);
    await_arrival(&point);

    server.crash();
    fs::remove_file(point).unwrap();

    assert_eq!(summaries(server.start(), "limit=1"), [format!("sandbox.suspend {} unknown", sandbox.0)]);
}

#[test]
fn a_change_is_refused_if_it_cannot_be_recorded() {
    let server = started();
    server.sql("ALTER TABLE audit RENAME TO broken");
    assert_eq!(server.api("PUT /secrets/a", json!({"value": "x"})).status, 503);
    server.get("/v1/secrets/a").expect_error(404, "not_found", "no secret");
}
