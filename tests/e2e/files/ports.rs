//! Requests to a port inside a sandbox.

use hearth_harness::TemporarySandbox;

use super::*;
use crate::websockets::take;

fn port_url(sandbox: &Sandbox, rest: &str) -> String {
    format!("/v1/sandboxes/{}/ports/8123{rest}", sandbox.0)
}

/// Creates a sandbox in which the probe listens on the port.
fn listening_sandbox(server: &Server) -> TemporarySandbox<'_> {
    let sandbox = server.create_temporary(json!({}));
    server.exec(&sandbox, json!({"command": ["python3", "-c", PROBE], "env": {"PORT": 8123}, "background": true}));
    eventually(|| server.get(&port_url(&sandbox, "")).status, |&status| status == 200);
    sandbox
}

#[test]
fn a_port_on_which_nothing_listens_returns_502() {
    let server = SERVER.get();
    let sandbox = server.create_temporary(json!({}));
    server.get(&port_url(&sandbox, "")).expect_error(502, "function_failed", "nothing accepts connections");
}

#[test]
fn a_request_reaches_the_port_unchanged_but_for_its_key() {
    let server = SERVER.get();
    let sandbox = listening_sandbox(&server);
    assert_eq!(server.get(&port_url(&sandbox, "?a")).expect(200).json()["target"], "/?a");

    let reply = server.send(&format!("PUT {}", port_url(&sandbox, "/a%2Fb//c?d")), &[], b"body").expect(200);
    assert_eq!(reply.json()["target"], "/a%2Fb//c?d");
    assert_eq!(reply.json()["body"], "body");
    assert!(!reply.text().contains(&server.key));
}

#[test]
fn a_request_to_a_port_wakes_the_sandbox() {
    let server = SERVER.get();
    let sandbox = listening_sandbox(&server);
    server.act(&sandbox, "suspend");
    assert_eq!(server.get(&port_url(&sandbox, "/")).expect(200).header("hearth-start"), "wake");
}

#[test]
fn a_port_takes_websockets() {
    let server = SERVER.get();
    let sandbox = listening_sandbox(&server);
    let echo = r"write(b'HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n'); write(read(2))";
    let headers =
        [("X-API-Key", &*server.key), ("Connection", "Upgrade"), ("Upgrade", "websocket"), ("X-Script", echo)];

    let mut wire = server.wire();
    wire.send_head(&format!("GET {}", port_url(&sandbox, "/")), &headers).head().expect(101);
    assert_eq!(take(wire.write(b"hi"), 2), b"hi");
}
