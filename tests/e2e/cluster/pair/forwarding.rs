//! Any host takes any request, and forwards it to the host that has the sandbox.

use std::process::Command;

use hearth_harness::{at_once, eventually};
use serde_json::json;

use super::PAIR;
use crate::websockets::{UPGRADE, take};
use crate::*;

/// The header with which one host tells another who the caller is. Callers must not be able to send it.
const FORGED_ORIGIN: (&str, &str) = ("Hearth-Origin", r#"{"address": "203.0.113.9", "is_admitted": true}"#);

/// Makes sure that the session `name` exists on `host`, and returns the header that addresses it.
fn session_on<'a>(host: &Server, name: &'a str) -> (&'static str, &'a str) {
    host.in_session(name, "1");
    ("Hearth-Session", name)
}

/// Returns `length` bytes in which a misplaced piece would show.
fn patterned_bytes(length: u32) -> Vec<u8> {
    (0..length).map(|offset| (offset % 251) as u8).collect()
}

#[test]
fn hosts_that_create_a_session_at_once_end_up_with_one() {
    let hosts = &PAIR.get().cluster.hosts;

    let mut counts = at_once(6, |number| hosts[number % 2].in_session("raced", "next(counter)").as_u64().unwrap());

    counts.sort();
    assert_eq!(counts, [0, 1, 2, 3, 4, 5]);
}

#[test]
fn a_forwarded_response_names_the_host_that_served_it() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let session = session_on(far, "named");

    for method in ["GET", "HEAD"] {
        let reply = near.send(&format!("{method} /fn/probe"), &[session], b"").expect(200);
        assert_eq!(reply.all("hearth-node"), [far.node()]);
        assert_eq!(reply.all("hearth-start"), ["reuse"]);
    }
}

#[test]
fn a_forwarded_request_arrives_unchanged() {
    let [near, far] = &PAIR.get().cluster.hosts;

    let received = near.send("PUT /fn/probe/a%2Fb/../c?d", &[session_on(far, "far")], b"body").expect(200).json();

    assert_eq!(received["target"], "/a%2Fb/../c?d");
    assert_eq!(received["body"], "body");
}

#[test]
fn a_forwarded_request_describes_the_real_caller() {
    let [near, far] = &PAIR.get().cluster.hosts;

    let received = near.send("GET /fn/probe", &[session_on(far, "far"), FORGED_ORIGIN], b"").expect(200).json();

    let headers = &received["headers"];
    assert_eq!(headers["x-forwarded-for"], json!(["127.0.0.1"]));
    assert_eq!(headers["x-forwarded-proto"], json!(["http"]));
    assert_eq!(headers["hearth-origin"], Value::Null);
    assert_eq!(headers["x-api-key"], Value::Null);
}

#[test]
fn a_forged_origin_does_not_replace_a_key() {
    let [near, far] = &PAIR.get().cluster.hosts;

    let reply = near.wire().exchange("GET /fn/probe", &[session_on(far, "far"), FORGED_ORIGIN], b"");

    reply.expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn a_large_body_is_forwarded_in_both_directions() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let body = patterned_bytes(5 << 20);

    assert!(near.send("POST /fn/probe/mirror", &[session_on(far, "far")], &body).expect(200).body == body);
}

#[test]
fn a_stream_is_forwarded_before_it_ends() {
    let [near, far] = &PAIR.get().cluster.hosts;
    // This reads a chunk of three bytes, and answers with those bytes and a space.
    let echo = format!(r"{STREAM}; write(b'4\r\n%s\r\n' % read(6)[3:].ljust(4)); time.sleep(600)");
    let mut wire = near.script("POST", &[session_on(far, "streamed"), ("Transfer-Encoding", "chunked")], &echo);

    wire.write(b"3\r\nabc\r\n").head().expect(200);

    assert_eq!(wire.chunk().unwrap(), b"abc ");
}

#[test]
fn a_websocket_is_forwarded() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let echo = r"write(b'HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'); write(read(1 << 20))";
    let mut socket = near.script("GET", &[UPGRADE[0], UPGRADE[1], session_on(far, "far")], echo);
    socket.head().expect(101);
    let bytes = patterned_bytes(1 << 20);

    assert!(take(socket.write(&bytes), bytes.len()) == bytes);
}

/// The command line comes in by the control socket, so it has no key that the other host could check.
#[test]
fn a_request_from_the_command_line_is_forwarded() {
    let [near, far] = &PAIR.get().cluster.hosts;
    session_on(far, "far");

    assert_eq!(near.cli(&["sandbox", "exec", "probe/far", "--", "echo", "hi"]).success(), "hi\n");
}

#[test]
fn a_session_can_be_forked_through_another_host() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let birth = far.in_session("parent", "BIRTH");

    let _child = near.fork_temporary(&near.session("parent"), json!({"session": "child"}));

    assert_eq!(near.in_session("child", "BIRTH"), birth);
}

#[test]
fn a_fork_cannot_take_the_name_of_a_session_on_another_host() {
    let [near, far] = &PAIR.get().cluster.hosts;
    session_on(far, "far");
    session_on(near, "near");

    let refusal = near.try_act(&near.session("near"), "fork", json!({"session": "far"}));

    refusal.expect_error(409, "conflict", "exists");
}

#[test]
fn any_host_says_where_a_sandbox_is() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let sandbox = far.create_temporary(json!({}));

    assert_eq!(near.show(&sandbox)["node"], far.node());
}

#[test]
fn an_org_cannot_see_another_orgs_sandbox_on_another_host() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let sandbox = far.create_temporary(json!({}));
    let key = near.cli(&["org", "create", "acme"]).success();

    let reply = near.wire().exchange(&format!("GET /v1/sandboxes/{}", sandbox.0), &[("X-API-Key", key.trim())], b"");

    reply.expect_error(404, "not_found", "no sandbox");
}

#[test]
fn a_functions_log_has_the_lines_of_every_host() {
    let [near, far] = &PAIR.get().cluster.hosts;

    far.in_session("far", "print('from afar', flush=True)");

    eventually(|| near.cli(&["logs", "probe"]).success(), |log| log.contains("from afar"));
}

#[test]
fn the_listener_for_hosts_demands_a_certificate() {
    let [near, far] = &PAIR.get().cluster.hosts;
    let node = near.get(&format!("/v1/nodes/{}", far.node())).expect(200).json();
    let url = format!("https://{}/healthz", node["address"].as_str().unwrap());

    let curl = Output::of(Command::new("curl").args(["-vk", "--noproxy", "*", &url]));

    assert!(curl.code != 0 && curl.stdout.is_empty(), "{curl:?}");
    assert_contains(&curl.stderr, "Request CERT");
}
