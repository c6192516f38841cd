//! The limits on the requests that the gateway reads, which are those to a host with a credential.

use hearth_harness::{Internet, Shared, TemporarySandbox};
use serde_json::json;

use super::HTTP2_CLIENT;
use crate::outside::{bearer, connected, curl};
use crate::*;

static SERVER: Shared<(Server, Internet)> = Shared::new(|| connected(&["api"]));

/// A sandbox that has a credential for `api.mock.test`. Each test has its own, because some limits are per sandbox.
struct Client<'a> {
    server: &'a Server,
    sandbox: TemporarySandbox<'a>,
}

impl<'a> Client<'a> {
    fn new(server: &'a Server) -> Self {
        Self { server, sandbox: server.create_temporary(json!({"credentials": [bearer("api")]})) }
    }

    /// Runs curl with HTTP/1.1, and returns the status.
    fn status(&self, arguments: &str) -> String {
        curl(self.server, &self.sandbox, &format!("--http1.1 -o /dev/null -w '%{{http_code}}' {arguments}"))
    }

    /// Runs a check of [`HTTP2_CLIENT`] against a response that never ends, and returns what it prints.
    fn http2(&self, check: &str, number: usize) -> String {
        let command = ["python3", "-c", HTTP2_CLIENT, "https://api.mock.test:443/events", check, &number.to_string()];
        let done = self.server.exec(&self.sandbox, json!({"command": command}));
        format!("{}{}", done["stdout"].as_str().unwrap().trim(), done["stderr"].as_str().unwrap())
    }
}

#[test]
fn a_request_has_up_to_100_headers() {
    let (server, _) = &*SERVER.get();
    let client = Client::new(server);
    let status_with = |count: usize| {
        // curl adds three headers of its own.
        let flags: String = (3..count).map(|number| format!("-H x-{number}:1 ")).collect();
        client.status(&format!("https://api.mock.test {flags}"))
    };

    assert_eq!(status_with(100), "200");
    assert_eq!(status_with(101), "431");
}

#[test]
fn a_response_has_up_to_200_headers() {
    let (server, _) = &*SERVER.get();
    let client = Client::new(server);

    assert_eq!(client.status("https://api.mock.test/headers?200"), "200");
    assert_eq!(client.status("https://api.mock.test/headers?201"), "502");
}

#[test]
fn an_http1_head_has_up_to_128_kib() {
    let (server, _) = &*SERVER.get();
    let client = Client::new(server);
    let status_with = |kib: usize| {
        server.run(&client.sandbox, &format!("printf 'x: %0{}d' 0 >/tmp/head", kib << 10));
        client.status("-H @/tmp/head https://api.mock.test")
    };

    assert_eq!(status_with(127), "200");
    // curl may first complain that it could not send the whole head.
    assert!(status_with(129).ends_with("431"));
}

#[test]
fn an_http2_head_has_up_to_128_kib() {
    let (server, _) = &*SERVER.get();
    let client = Client::new(server);

    assert_eq!(client.http2("head", 127 << 10), "200");
    assert_eq!(client.http2("head", 129 << 10), "431");
}

#[test]
fn an_http2_connection_has_up_to_100_streams() {
    let (server, _) = &*SERVER.get();
    let refused_streams = Client::new(server).http2("streams", 101);
    assert_eq!(refused_streams, "101");
}

#[test]
fn a_sandbox_has_up_to_256_requests_in_flight() {
    let (server, _) = &*SERVER.get();
    let client = Client::new(server);

    assert_eq!(client.http2("crowd", 257), "{'200': 256, '502': 1}");

    // The requests stop counting once their connections have closed, which takes a moment.
    hearth_harness::eventually(|| client.http2("head", 1 << 10), |status| status == "200");
}
