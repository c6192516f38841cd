//! The limits on what a request to the API may hold.

use std::sync::Arc;

use hearth_harness::Shared;
use serde_json::json;

use super::{SERVER, text};
use crate::outside::set_secret;
use crate::queue::ASYNC;
use crate::*;

/// The shared server, and a sandbox on it. Each test changes another field of the sandbox.
static SANDBOX: Shared<(Arc<Server>, Sandbox)> = Shared::new(|| {
    let server = SERVER.get();
    set_secret(&server, "key", "value");
    let sandbox = server.create(json!({}));
    (server, sandbox)
});

/// Asserts that a request of the size `limit` is accepted, and that one of the next size is refused with `words`.
#[track_caller]
fn assert_limit(limit: usize, words: &str, request: impl Fn(&Server, usize) -> Reply) {
    let server = SERVER.get();

    let at_limit = request(&server, limit);
    assert!(at_limit.status < 300, "{at_limit:?}");

    let past_limit = request(&server, limit + 1);
    assert!((400..500).contains(&past_limit.status), "{past_limit:?}");
    assert_contains(&past_limit.text(), words);
}

/// Does the same for a change to a sandbox.
#[track_caller]
fn assert_patch_limit(limit: usize, words: &str, changes: impl Fn(usize) -> Value) {
    let (server, sandbox) = &*SANDBOX.get();
    assert_limit(limit, words, |_, size| server.api(&format!("PATCH /sandboxes/{}", sandbox.0), changes(size)));
}

/// Returns a JSON array of `count` items.
fn list<T: Into<Value>>(count: usize, item: impl Fn(usize) -> T) -> Value {
    (0..count).map(item).collect()
}

/// Sends a JSON body that is padded with spaces to `length` bytes.
fn send_padded(server: &Server, line: &str, json: &str, length: usize) -> Reply {
    server.send(line, &[], format!("{json}{}", " ".repeat(length - json.len())).as_bytes())
}

#[test]
fn an_orgs_name_has_up_to_63_characters() {
    assert_limit(63, "up to 63", |server, length| server.api("POST /orgs", json!({"name": text(length)})));
}

#[test]
fn an_orgs_request_rate_is_up_to_a_million() {
    let server = SERVER.get();
    server.api("POST /orgs", json!({"name": "fast"})).expect(201);
    assert_limit(1_000_000, "1 to 1000000", |_, rate| {
        server.api("PATCH /orgs/fast", json!({"quotas": {"request_rate": rate}}))
    });
}

#[test]
fn an_org_has_up_to_1000_keys() {
    let server = SERVER.get();
    let add_key = || server.api("POST /keys?org=full", json!({}));
    // A new org has one key already.
    server.api("POST /orgs", json!({"name": "full"})).expect(201);
    for _ in 2..1000 {
        add_key().expect(201);
    }

    assert_limit(1000, "at most 1000 keys", |_, _| add_key());
}

#[test]
fn a_keys_name_has_up_to_200_bytes() {
    assert_limit(200, "up to 200 bytes", |server, length| server.api("POST /keys", json!({"name": text(length)})));
}

#[test]
fn a_key_names_up_to_100_functions() {
    assert_limit(100, "1 to 100 names", |server, count| {
        server.api("POST /keys", json!({"functions": list(count, |number| format!("f{number}"))}))
    });
}

#[test]
fn a_secrets_name_has_up_to_512_bytes() {
    assert_limit(512, "1 to 512 bytes", |server, length| {
        server.api(&format!("PUT /secrets/{}", text(length)), json!({"value": "v"}))
    });
}

#[test]
fn a_secrets_value_has_up_to_64_kib() {
    assert_limit(64 << 10, "64 KiB", |server, length| server.api("PUT /secrets/a", json!({"value": text(length)})));
}

#[test]
fn a_sessions_name_has_up_to_256_bytes() {
    assert_limit(256, "1 to 256 bytes", |server, length| server.try_in_session(&text(length), "1"));
}

#[test]
fn a_snapshots_name_has_up_to_128_characters() {
    let (server, sandbox) = &*SANDBOX.get();
    assert_limit(128, "up to 128", |_, length| {
        server.try_act(sandbox, "snapshots", json!({"kind": "disk", "name": text(length)}))
    });
}

#[test]
fn a_sandbox_has_up_to_64_labels() {
    let labels = |count| Value::from_iter((0..count).map(|number: usize| (number.to_string(), "")));
    assert_patch_limit(64, "up to 64 entries", |count| json!({"labels": labels(count)}));
}

#[test]
fn a_label_has_up_to_1024_bytes_with_its_name() {
    assert_patch_limit(1024, "1024 bytes", |length| json!({"labels": {"a": text(length - 1)}}));
}

#[test]
fn a_deny_list_has_up_to_1000_hosts() {
    assert_patch_limit(
        1000,
        "1000",
        |count| json!({"egress": {"deny": list(count, |number| format!("h{number}.test"))}}),
    );
}

#[test]
fn a_sandbox_has_up_to_64_credentials() {
    let credential = |number| json!({"host": format!("h{number}.test"), "secret": "key"});
    assert_patch_limit(64, "64", |count| json!({"credentials": list(count, credential)}));
}

#[test]
fn delete_after_is_up_to_ten_years() {
    assert_patch_limit(3650, "never", |days| json!({"delete_after": format!("{days}days")}));
}

#[test]
fn a_sandbox_has_at_least_64_mib_of_memory() {
    // This limit is a minimum, so the number that grows is how many KiB the memory is below 128 MiB.
    assert_limit(64 << 10, "from 64MiB", |server, below| {
        server.api("POST /sandboxes", json!({"memory": format!("{}KiB", (128 << 10) - below)}))
    });
}

#[test]
fn a_fork_makes_no_more_than_100_children() {
    let (server, sandbox) = &*SANDBOX.get();
    server.try_act(sandbox, "fork", json!({"count": 101})).expect_error(400, "invalid", "1 to 100");
}

#[test]
fn a_page_has_up_to_1000_items() {
    assert_limit(1000, "1 to 1000", |server, count| server.get(&format!("/v1/sandboxes?limit={count}")));
}

#[test]
fn a_page_of_a_log_has_up_to_10000_lines() {
    assert_limit(10_000, "at most 10000", |server, count| {
        server.get(&format!("/v1/functions/probe/logs?limit={count}"))
    });
}

#[test]
fn an_idempotency_key_has_up_to_1024_bytes() {
    assert_limit(1024, "1024 bytes", |server, length| {
        server.send("GET /fn/probe", &[ASYNC, ("Idempotency-Key", &text(length))], b"")
    });
}

#[test]
fn a_json_body_has_up_to_256_kib() {
    assert_limit(256 << 10, "256KiB", |server, length| send_padded(server, "POST /v1/keys", "{}", length));
}

#[test]
fn the_body_of_an_exec_has_up_to_32_mib() {
    let (server, sandbox) = &*SANDBOX.get();
    let line = format!("POST /v1/sandboxes/{}/exec", sandbox.0);
    assert_limit(32 << 20, "32MiB", |_, length| send_padded(server, &line, r#"{"command": "true"}"#, length));
}

#[test]
fn the_output_of_an_exec_is_cut_after_10_mib() {
    let (server, sandbox) = &*SANDBOX.get();
    let is_cut =
        |bytes: usize| server.exec(sandbox, json!({"command": format!("yes | head -c {bytes}")}))["truncated"].take();

    assert_eq!(is_cut(10 << 20), false);
    assert_eq!(is_cut((10 << 20) + 1), true);
}

#[test]
fn a_sandbox_runs_up_to_256_commands() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({"memory": "2GiB"}));
    let sleeper = json!({"command": ["sleep", "600"], "background": true});
    for _ in 0..256 {
        server.exec(&sandbox, sleeper.clone());
    }

    server.try_act(&sandbox, "exec", sleeper).expect_error(400, "invalid", "256 commands");
}
