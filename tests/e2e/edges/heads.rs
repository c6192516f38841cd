//! The limits on the heads of requests at the front door, and on the heads of a function's responses.

use std::io::BufRead;

use super::{SERVER, http2, text};
use crate::*;

#[test]
fn a_request_has_up_to_96_headers() {
    let server = SERVER.get();
    let status_with = |count: usize| {
        // `Host`, the key and `Content-Length` are the first three.
        let names: Vec<_> = (3..count).map(|number| format!("x-{number}")).collect();
        let headers: Vec<_> = names.iter().map(|name| (name.as_str(), "1")).collect();
        server.send("POST /v1/keys", &headers, b"{}").status
    };

    assert_eq!(status_with(96), 201);
    assert_eq!(status_with(97), 431);
}

#[test]
fn a_target_has_up_to_65534_bytes() {
    let server = SERVER.get();
    let status_with = |length: usize| server.get(&format!("/healthz?{}", text(length - "/healthz?".len()))).status;

    assert_eq!(status_with(65_534), 200);
    assert_eq!(status_with(65_535), 400);
}

#[test]
fn some_characters_of_a_target_must_be_encoded() {
    let server = SERVER.get();
    for (raw, encoded) in [("?<", "?%3C"), ("?>", "?%3E"), ("?\"", "?%22"), ("/`", "/%60")] {
        assert_eq!(server.get(&format!("/fn/probe{encoded}")).status, 200, "{encoded}");
        assert_eq!(server.get(&format!("/fn/probe{raw}")).status, 400, "{raw}");
    }
}

#[test]
fn an_http2_head_has_up_to_128_kib() {
    let server = SERVER.get();
    assert_eq!(http2(&server, "/healthz", "head", 127 << 10), "200");
    assert_eq!(http2(&server, "/healthz", "head", 129 << 10), "431");
}

#[test]
fn an_http2_connection_has_up_to_256_streams() {
    let server = SERVER.get();
    NamedProbe::deployed(&server, "streams", "pool.warm = 0\npublic = true\npool.max = 1");

    let refused_streams = http2(&server, "/fn/streams", "streams", 257);

    assert_eq!(refused_streams, "257");
}

#[test]
fn a_post_in_http_1_0_needs_a_length() {
    let server = SERVER.get();
    let status_with = |headers: &str| {
        let mut wire = server.wire();
        wire.write(format!("POST /v1/keys HTTP/1.0\r\n{headers}\r\n").as_bytes());
        let mut status_line = String::new();
        wire.0.read_line(&mut status_line).unwrap();
        status_line.split(' ').nth(1).unwrap().to_owned()
    };

    // The first request is read, and then refused because it has no key.
    assert_eq!(status_with("Content-Length: 0\r\n"), "401");
    assert_eq!(status_with(""), "400");
}

#[test]
fn a_response_has_up_to_500_headers() {
    let server = SERVER.get();
    let status_with = |count: usize| {
        let script =
            format!(r"write(b'HTTP/1.1 200 OK\r\nContent-Length: 0\r\n' + b'x: 1\r\n' * {} + b'\r\n')", count - 1);
        server.script("GET", &[], &script).reply().status
    };

    assert_eq!(status_with(500), 200);
    assert_eq!(status_with(501), 502);
}

#[test]
fn a_responses_head_may_have_400_kib_but_not_800() {
    let server = SERVER.get();
    let status_with = |kib: usize| {
        let script = format!(r"write(b'HTTP/1.1 204 OK\r\nx: ' + b'1' * ({kib} << 10) + b'\r\n\r\n')");
        server.script("GET", &[], &script).reply().status
    };

    assert_eq!(status_with(400), 204);
    assert_eq!(status_with(800), 502);
}
