//! WebSockets. Hearth relays their bytes unread, so the probe echoes bytes instead of frames.

use std::io::{ErrorKind, Read};

use hearth_harness::{Shared, eventually};

use crate::*;

/// The headers that ask for a WebSocket.
pub const UPGRADE: [(&str, &str); 2] = [("Connection", "keep-alive, Upgrade"), ("Upgrade", "WebSocket")];

/// A script that accepts a WebSocket, and sends `hi` right behind its head.
const ACCEPT: &str = concat!(
    r"write(b'HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: %s\r\nSec-WebSocket-Protocol: chat\r\n\r\nhi'",
    " % self.headers['Upgrade'].encode()); self.close_connection = True",
);

static SERVER: Shared<Server> = Shared::new(|| {
    let mut server = started();
    server.probe_setting = super::CONNECTION;
    server.allow_warning("silent both ways").deploy("").success();
    server
});

/// Opens a WebSocket whose function goes on with `script`. Returns the connection and the id of its sandbox.
fn open(probe: &impl Probe, script: &str) -> (Wire, String) {
    let mut wire = probe.script("GET", &UPGRADE, &format!("{ACCEPT}; {script}"));
    let head = wire.head().expect(101);
    assert_eq!(head.header("connection"), "Upgrade");
    assert_eq!(head.header("upgrade"), "websocket");
    assert_eq!(head.header("sec-websocket-protocol"), "chat");
    assert_eq!(head.header("transfer-encoding"), "");
    assert_eq!(take(&mut wire, 2), b"hi");
    (wire, head.header("hearth-sandbox").into())
}

/// Reads exactly `count` bytes.
pub fn take(wire: &mut Wire, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    wire.0.read_exact(&mut bytes).unwrap();
    bytes
}

/// Waits for the next byte, and returns whether the connection ended instead.
fn is_closed(wire: &mut Wire) -> bool {
    match wire.0.read(&mut [0]) {
        Ok(count) => count == 0,
        Err(error) => error.kind() == ErrorKind::ConnectionReset,
    }
}

#[test]
fn any_bytes_go_both_ways() {
    let server = SERVER.get();
    let (mut wire, _) = open(&*server, "write(read(3)); write(read(1 << 20))");
    assert_eq!(take(wire.write(b"\x81\0\xff"), 3), b"\x81\0\xff");
    let large = vec![7; 1 << 20];
    assert!(take(wire.write(&large), large.len()) == large);
}

#[test]
fn a_sandbox_is_reused_only_if_the_function_closed_the_websocket() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "single", "pool.max = 1");
    let next_sandbox = || probe.call().expect(200).header("hearth-sandbox").to_owned();

    let (mut wire, sandbox) = open(&probe, "read(1)");
    assert_eq!(server.pool("single")["busy"], 1);
    assert!(is_closed(wire.write(b"x")));
    assert_eq!(next_sandbox(), sandbox);

    drop(open(&probe, "time.sleep(600)"));
    assert_ne!(next_sandbox(), sandbox);
}

#[test]
fn a_refusal_passes_as_a_response_that_ends_with_the_connection() {
    let server = SERVER.get();
    let refuse = r"write(b'HTTP/1.1 403 No\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n')";
    let mut wire = server.script("GET", &UPGRADE, refuse);
    assert_eq!(wire.head().expect(403).header("transfer-encoding"), "");
    assert_eq!(take(&mut wire, 2), b"no");
    assert!(is_closed(&mut wire));
}

#[test]
fn a_websocket_needs_a_key() {
    SERVER.get().wire().exchange("GET /fn/probe", &UPGRADE, b"").expect_error(401, "unauthorized", "needs a key");
}

#[test]
fn an_upgrade_to_another_protocol_is_ignored() {
    let reply = SERVER.get().send("GET /fn/probe", &[("Connection", "Upgrade"), ("Upgrade", "h2c")], b"").expect(200);
    assert!(reply.json()["headers"]["upgrade"].is_null());
}

#[test]
fn only_silence_both_ways_times_a_websocket_out() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "quiet", "timeout = '2s'");
    // The function alone speaks for three seconds, and then falls silent.
    let (mut wire, _) = open(&probe, "[(time.sleep(0.2), write(b'.')) for _ in range(15)]; time.sleep(600)");
    assert_eq!(take(&mut wire, 15), [b'.'; 15]);
    assert!(is_closed(&mut wire));
    eventually(|| server.pool("quiet"), |pool| pool["busy"] == 0);
}
