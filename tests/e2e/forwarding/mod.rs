//! Requests and responses pass between a caller and a function as they are.

mod connections;
mod headers;

use std::io::Read;

use hearth_harness::Shared;
use serde_json::json;

use crate::*;

/// A server with the probe, which is also reached as `probe.fn.test`. Tests with other settings deploy their own.
static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = unstarted();
    server.probe_setting = super::CONNECTION;
    server.set_variable("HEARTH_DOMAIN", "fn.test").allow_warning("the response was cut off");
    server.start().deploy("").success();
    server
});

/// Returns `count` bytes that run through all 256 values.
pub fn all_bytes(count: usize) -> Vec<u8> {
    (0..=255).cycle().take(count).collect()
}

/// Returns a script that writes `HTTP/1.1 ` and then `response`, which may hold Python's escapes.
fn raw(response: &str) -> String {
    format!("write(b'HTTP/1.1 {response}')")
}

/// Returns a script whose response states no length, and ends with the connection.
fn answer_until_close() -> String {
    format!("{}; self.close_connection = True", raw(r"200 OK\r\n\r\nall of it"))
}

/// Asserts that the caller sees an error when the function sends one chunk and then runs `ending`.
fn assert_breaks_off(probe: &impl Probe, ending: &str) {
    let mut wire = probe.script("GET", &[], &format!(r"{STREAM}; write(b'4\r\nhalf\r\n'); {ending}"));
    wire.head().expect(200);
    assert_eq!(wire.chunk().unwrap(), b"half");
    assert!(wire.chunk().is_err());
}

#[test]
fn a_target_passes_byte_for_byte() {
    let target = "/items/a%2Fb/c%252F//d/../e;f?x=1&x=2&y=%26+z&";
    assert_eq!(SERVER.get().get(&format!("/fn/probe{target}")).expect(200).json()["target"], target);
}

#[test]
fn a_body_passes_byte_for_byte_whatever_its_type() {
    let server = SERVER.get();
    let body = all_bytes(1 << 20);
    for content_type in ["application/octet-stream", "text/plain", "multipart/form-data; boundary=x"] {
        let headers = [("Content-Type", content_type), ("Content-Encoding", "gzip"), ("Accept-Encoding", "gzip, br")];
        let reply = server.send("POST /fn/probe/mirror", &headers, &body).expect(200);
        assert!(reply.body == body, "a body of {content_type} was changed");
        assert_eq!(reply.header("content-type"), content_type);
        assert_eq!(reply.header("content-encoding"), "gzip");
    }
}

#[test]
fn a_caller_that_expects_100_continue_gets_it() {
    let server = SERVER.get();
    let body = all_bytes(2 << 20);
    let length = body.len().to_string();
    let headers = [("X-API-Key", &*server.key), ("Expect", "100-continue"), ("Content-Length", &length)];

    let mut wire = server.wire();
    wire.send_head("POST /fn/probe/mirror", &headers).head().expect(100);
    assert!(wire.write(&body).reply().expect(200).body == body);
}

/// Many simple servers, like the probe, read only `Content-Length`.
#[test]
fn a_short_chunked_body_arrives_with_a_content_length() {
    let server = SERVER.get();
    let mut wire = server.wire();
    wire.send_head("POST /fn/probe", &[("X-API-Key", &server.key), ("Transfer-Encoding", "chunked")]);
    let seen = wire.write(b"2\r\nab\r\n1\r\nc\r\n0\r\n\r\n").reply().expect(200).json();
    assert_eq!(seen["body"], "abc");
    assert_eq!(seen["headers"]["content-length"], json!(["3"]));
}

#[test]
fn a_body_that_ends_with_its_connection_is_whole() {
    assert_eq!(SERVER.get().script("GET", &[], &answer_until_close()).reply().expect(200).text(), "all of it");
}

#[test]
fn an_http_1_0_caller_gets_a_body_without_chunks() {
    let server = SERVER.get();
    let script = answer_until_close();
    let request = format!("GET /fn/probe HTTP/1.0\r\nX-API-Key: {}\r\nX-Script: {script}\r\n\r\n", server.key);

    let mut response = String::new();
    server.wire().write(request.as_bytes()).0.read_to_string(&mut response).unwrap();
    assert!(response.starts_with("HTTP/1.0 200") && response.ends_with("\r\n\r\nall of it"), "{response}");
}

#[test]
fn a_stream_breaks_off_when_the_function_closes_early() {
    assert_breaks_off(&*SERVER.get(), "self.close_connection = True");
}

#[test]
fn a_stream_breaks_off_when_the_function_is_silent_for_its_timeout() {
    let server = SERVER.get();
    assert_breaks_off(&NamedProbe::deployed(&server, "silent", "timeout = '2s'\npool.max = 1"), "time.sleep(600)");
    assert_contains(&server.cli(&["logs", "silent"]).success(), "the function was silent for 2s; raise `timeout`");
}

#[test]
fn each_event_arrives_before_the_next_is_written() {
    let server = SERVER.get();
    // Both requests run in the function's one sandbox, so they share `gate`.
    let events = format!(r"{STREAM}; [(write(b'9\r\ndata: %d\n\n\r\n' % n), gate.acquire()) for n in range(3)]");
    let probe = NamedProbe::deployed(&server, "events", "concurrency = 2\npool.max = 1");
    let mut wire = probe.script("GET", &[], &events);
    wire.head().expect(200);
    for number in 0..3 {
        assert_eq!(wire.chunk().unwrap(), format!("data: {number}\n\n").as_bytes());
        probe.eval("gate.release()");
    }
}

#[test]
fn a_host_name_gives_a_function_every_path() {
    let server = SERVER.get();
    let host = "Probe.fn.test:80";
    for target in ["/", "/v1/functions", "/healthz", "/fn/other?a=%2F"] {
        let seen = server.send(&format!("GET {target}"), &[("Host", host)], b"").expect(200).json();
        assert_eq!(seen["target"], target);
        assert_eq!(seen["headers"]["host"], json!([host]));
        assert_eq!(seen["headers"]["x-forwarded-prefix"], Value::Null);
    }
}

#[test]
fn a_call_by_host_name_needs_a_key() {
    let reply = SERVER.get().wire().exchange("GET /", &[("Host", "probe.fn.test")], b"");
    reply.expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn within_the_domain_only_the_host_api_reaches_the_api() {
    let server = SERVER.get();
    server.send("GET /v1/functions", &[("Host", "other.fn.test")], b"").expect_error(404, "not_found", "no function");
    server.send("GET /v1/functions", &[("Host", "api.fn.test")], b"").expect(200);
}
