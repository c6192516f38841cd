//! Neither an org nor a caller with no key can use up what belongs to another.

use flate2::Compression;
use flate2::write::GzEncoder;
use hearth_harness::eventually;
use serde_json::json;

use crate::queue::{ASYNC, accepted};
use crate::quotas::act_as;
use crate::webhooks::github_signature;
use crate::*;

const WEBHOOK: &str = "pool.warm = 0\n[[webhook]]\nscheme = 'github'\nsecret = 'hook'\npath = '/events'";
const HOOK_SECRET: &str = "shared with the sender";

/// Sets quotas of the default org.
fn set_quotas(server: &Server, quotas: Value) {
    server.api("PATCH /orgs/default", json!({"quotas": quotas})).expect(200);
}

/// Makes the org `acme`, and returns its key.
fn create_org(server: &Server) -> String {
    server.cli(&["org", "create", "acme"]).success().trim().into()
}

fn set_secret(server: &Server, name: &str, value: &str) -> Reply {
    server.api(&format!("PUT /secrets/{name}"), json!({"value": value}))
}

fn call_without_a_key(server: &Server) -> Reply {
    server.wire().exchange("POST /fn/probe/eval", &[], b"1")
}

fn with_webhook() -> Server {
    let server = started();
    set_secret(&server, "hook", HOOK_SECRET).expect(200);
    server.deploy(WEBHOOK).success();
    server
}

fn deliver_signed_with(server: &Server, secret: &str) -> Reply {
    let signature = github_signature(secret, b"{}");
    server.wire().exchange("POST /hooks/probe", &[("X-Hub-Signature-256", &signature)], b"{}")
}

/// Returns a tar.gz with one file.
fn archive(name: &str, content: &[u8]) -> Vec<u8> {
    let mut tar = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::default()));
    let mut header = tar::Header::new_gnu();
    header.set_size(content.len() as u64);
    header.set_mode(0o644);
    tar.append_data(&mut header, name, content).unwrap();
    tar.into_inner().unwrap().finish().unwrap()
}

/// Returns the upload for a build of one step.
fn recipe(step: &str) -> Vec<u8> {
    archive(".hearth-recipe.toml", format!("from = 'base'\nsteps = ['{step}']").as_bytes())
}

/// Starts a build that lasts until the connection is dropped. Returns once it runs or waits, and says whether it runs.
fn start_endless_build(server: &Server, name: &str) -> (Wire, bool) {
    let body = recipe("sleep 600");
    let length = body.len().to_string();
    let headers = [("X-API-Key", &*server.key), ("Accept", "application/x-ndjson"), ("Content-Length", &length)];
    let mut wire = server.wire();
    wire.send_head(&format!("PUT /v1/templates/{name}"), &headers).write(&body).head().expect(200);
    let next_line = || String::from_utf8(wire.chunk().unwrap()).unwrap();
    let line = eventually(next_line, |line| line.contains("sleep 600") || line.contains("waiting for other builds"));
    (wire, line.contains("sleep 600"))
}

/// Makes the server believe that its disk has this many bytes free.
fn pretend_free_disk(server: &Server, bytes: u64) {
    std::fs::write(server.root.path().join("free-disk"), bytes.to_string()).unwrap();
}

/// Uploads a root that holds this many MiB of zeros, as the org of `key`.
fn upload_source(server: &Server, key: &str, mebibytes: usize) -> Reply {
    let body = archive("zeros", &vec![0; mebibytes << 20]);
    server.wire().exchange(&format!("PUT /v1/sources/{mebibytes:032x}"), &[("X-API-Key", key)], &body)
}

/// Starts a server, and returns it with the key of an org whose unpacked releases may take 8 MiB.
fn with_small_storage_quota() -> (Server, String) {
    let server = started();
    let key = create_org(&server);
    server.api("PATCH /orgs/acme", json!({"quotas": {"storage": "1MiB"}})).expect(200);
    (server, key)
}

#[test]
fn calls_that_are_refused_for_lack_of_a_key_do_not_count_against_the_rate() {
    let server = with_probe("pool.warm = 0");
    set_quotas(&server, json!({"request_rate": 1}));
    for _ in 0..5 {
        call_without_a_key(&server).expect_error(401, "unauthorized", "needs a key");
    }
    assert_eq!(server.eval("1"), 1);
}

#[test]
fn calls_to_a_public_function_without_a_key_have_a_rate_of_their_own() {
    let server = with_probe("public = true");
    set_quotas(&server, json!({"request_rate": 1}));
    eventually(|| call_without_a_key(&server).status, |&status| status == 429);
    assert_eq!(server.eval("1"), 1);
}

#[test]
fn a_delivery_counts_against_the_rate_only_if_its_signature_is_right() {
    let server = with_webhook();
    set_quotas(&server, json!({"request_rate": 1}));
    for _ in 0..5 {
        deliver_signed_with(&server, "a guess").expect_error(401, "unauthorized", "signature");
    }
    deliver_signed_with(&server, HOOK_SECRET).expect(202);
    eventually(|| deliver_signed_with(&server, HOOK_SECRET).status, |&status| status == 429);
}

#[test]
fn each_limited_key_has_its_own_idempotency_keys() {
    let server = with_probe("pool.warm = 0");
    let new_key = || server.cli(&["key", "create", "--function", "probe"]).success().trim().to_owned();
    let enqueue = |key: &str| {
        let headers = [ASYNC, ("Idempotency-Key", "order-1"), ("X-API-Key", key)];
        accepted(server.wire().exchange("POST /fn/probe/eval", &headers, b"1"))
    };
    let key = new_key();
    let id = enqueue(&key);
    assert_ne!(enqueue(&new_key()), id);
    assert_ne!(enqueue(&server.key), id);
    assert_eq!(enqueue(&key), id);
}

#[test]
fn a_function_that_can_never_fit_the_quota_is_refused_before_its_build() {
    let server = started();
    set_quotas(&server, json!({"memory": "256MiB"}));
    let output = server.deploy("memory = '1TiB'\nbuild = ['echo ran-$((6 * 7))']");
    output.failure(1, "can never fit");
    assert!(!format!("{}{}", output.stdout, output.stderr).contains("ran-42"));
}

#[test]
fn a_build_counts_as_one_of_the_orgs_sandboxes() {
    let server = started();
    set_quotas(&server, json!({"memory": "1GiB"}));
    let _build = start_endless_build(&server, "endless");
    let usage = || server.get("/v1/orgs/default").expect(200).json()["usage"].take();
    let usage = eventually(usage, |usage| usage["sandboxes"] == 0 || usage["memory_used_bytes"].as_u64() > Some(0));
    assert_eq!(usage["sandboxes"], 1);
    assert_eq!(usage["memory_bytes"], 512 << 20);
}

#[test]
fn a_build_is_refused_while_busy_sandboxes_hold_the_quota() {
    let server = started();
    set_quotas(&server, json!({"sandboxes": 1}));
    let _build = start_endless_build(&server, "endless");
    let reply = server.send("PUT /v1/templates/second", &[], &recipe("true"));
    reply.expect_error(429, "overloaded", "the build cannot start: busy sandboxes hold the org's quota");
}

#[test]
fn one_orgs_builds_leave_a_slot_for_another_org() {
    let server = started();
    let key = create_org(&server);
    let builds = ["a", "b", "c"].map(|name| start_endless_build(&server, name));
    assert_eq!(builds.each_ref().map(|(_, is_running)| *is_running), [true, true, false]);
    server.wire().exchange("PUT /v1/templates/quick", &[("X-API-Key", &key)], &recipe("true")).expect(200);
}

#[test]
fn a_rotation_that_fails_for_one_function_still_reaches_the_others() {
    let settings = "pool.warm = 0\n[secret_env]\nVALUE = 'shared'";
    let server = started();
    set_secret(&server, "shared", "old").expect(200);
    NamedProbe::deployed(&server, "first", settings);
    server.deploy(settings).success();
    assert_eq!(server.eval("os.environ['VALUE']"), "old");

    server.arm("renewal-of-first", "fail");
    let reply = set_secret(&server, "shared", "new");
    assert_eq!(server.eval("os.environ['VALUE']"), "new");
    reply.expect_error(503, "unavailable", "still have its old value: first.");
}

#[test]
fn the_limit_of_10000_secrets_refuses_only_new_ones() {
    let server = started();
    server.sql(
        "WITH RECURSIVE numbers(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM numbers WHERE n < 9999)
         INSERT INTO secrets (org, name, hosts, sealed, updated_at) SELECT 'default', n, '[]', '', 0 FROM numbers",
    );
    set_secret(&server, "last", "old").expect(200);
    set_secret(&server, "one-more", "x").expect_error(409, "conflict", "at most 10000 secrets");
    set_secret(&server, "last", "new").expect(200);
}

#[test]
fn sources_count_by_their_unpacked_size() {
    let (server, key) = with_small_storage_quota();
    upload_source(&server, &key, 5).expect(200);
    upload_source(&server, &key, 4).expect_error(413, "too_large", "`storage` quota");
}

#[test]
fn a_source_of_an_org_with_no_quota_must_leave_half_of_the_free_disk() {
    let server = started();
    let key = create_org(&server);
    pretend_free_disk(&server, 140 << 20);
    upload_source(&server, &key, 71).expect_error(413, "too_large", "share of the server's free disk");
    upload_source(&server, &key, 69).expect(200);
}

#[test]
fn an_orgs_sandbox_ends_before_it_fills_the_hosts_disk() {
    let mut server = started();
    let key = create_org(&server);
    act_as(server.allow_warning("share of the server's disk"), &key);
    server.deploy("disk = '1TiB'").success();
    pretend_free_disk(&server, 64 << 20);
    let write = "sh('head -c 100M /dev/zero > /tmp/big; sleep 600')";
    server.try_eval(write).expect_error(502, "function_failed", "their share of the server's disk");
}

#[test]
fn a_source_that_is_larger_than_the_orgs_room_is_not_received() {
    let (server, key) = with_small_storage_quota();
    let headers = [("X-API-Key", &*key), ("Content-Length", "1000000000")];
    let reply = server.wire().send_head(&format!("PUT /v1/sources/{:032x}", 0), &headers).reply();
    reply.expect_error(413, "too_large", "`storage` quota");
}

#[test]
fn sources_that_only_the_cache_keeps_make_room_after_an_hour() {
    let (server, key) = with_small_storage_quota();
    upload_source(&server, &key, 5).expect(200);
    server.sql("UPDATE build_cache SET used_at = used_at - 3600001 WHERE org = 'acme'");
    upload_source(&server, &key, 4).expect(200);
}

#[test]
fn the_bodies_of_commands_count_against_the_orgs_share_of_memory() {
    let server = started();
    let line = format!("POST /v1/sandboxes/{}/exec", server.create(json!({})).0);
    let length = (32 << 20).to_string();
    let most_of_a_body = vec![b' '; 30 << 20];
    let send = |_| {
        let mut wire = server.wire();
        wire.send_head(&line, &[("X-API-Key", &server.key), ("Content-Length", &length)]).write(&most_of_a_body);
        wire
    };
    // Eight of these fit in 256 MiB.
    let mut wires = Vec::from_iter((0..9).map(send));
    let refused = eventually(|| wires.iter().position(has_answer), Option::is_some).unwrap();
    wires[refused].reply().expect_error(429, "overloaded", "too many large requests");
}

/// Returns whether the server has answered, without waiting and without reading the answer.
fn has_answer(wire: &Wire) -> bool {
    let flags = rustix::net::RecvFlags::PEEK | rustix::net::RecvFlags::DONTWAIT;
    rustix::net::recv(wire.0.get_ref(), &mut [0], flags).is_ok()
}
