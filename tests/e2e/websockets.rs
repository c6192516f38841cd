//! WebSockets. Hearth relays their bytes unread, so the probe echoes bytes.

use std::io::Read;

use hearth_harness::eventually;

use crate::*;

pub const UPGRADE: [(&str, &str); 2] = [("Connection", "keep-alive, Upgrade"), ("Upgrade", "WebSocket")];

/// Opens one whose function goes on with `script`.
fn open(server: &Server, script: &str) -> (Wire, String) {
    let accept = r"write(b'HTTP/1.1 101 Go\r\nConnection: Upgrade\r\nUpgrade: %s\r\nSec-WebSocket-Protocol: chat\r\n\r\nhi' % self.headers['Upgrade'].encode())";
    let mut wire = server.script("GET", &UPGRADE, &format!("{accept}; self.close_connection = True; {script}"));
    let head = wire.head().expect(101);
    let headers =
        ["connection", "upgrade", "sec-websocket-protocol", "transfer-encoding"].map(|name| head.header(name));
    assert_eq!(headers, ["Upgrade", "websocket", "chat", ""]);
    assert_eq!(take(&mut wire, 2), b"hi");
    (wire, head.header("hearth-sandbox").into())
}

pub fn take(wire: &mut Wire, count: usize) -> Vec<u8> {
    let mut bytes = vec![0; count];
    wire.0.read_exact(&mut bytes).unwrap();
    bytes
}

fn is_closed(wire: &mut Wire) -> bool {
    wire.0.read(&mut [0]).map_or_else(|error| error.kind() == std::io::ErrorKind::ConnectionReset, |count| count == 0)
}

#[test]
fn bytes_go_both_ways_and_the_sandbox_is_reused_only_if_the_function_closed() {
    let server = with_probe("pool.max = 1");
    let next_sandbox = || server.get("/fn/probe").expect(200).header("hearth-sandbox").to_owned();
    let (mut wire, sandbox) = open(&server, "write(read(3)); write(read(1 << 20)); read(1)");
    assert_eq!(take(wire.write(b"\x81\0\xff"), 3), b"\x81\0\xff");
    assert!(take(wire.write(&vec![7; 1 << 20]), 1 << 20) == vec![7; 1 << 20]);
    assert_eq!(server.pool("probe")["busy"], 1);
    assert!(is_closed(wire.write(b"x")));
    assert_eq!(next_sandbox(), sandbox);

    drop(open(&server, "time.sleep(600)"));
    assert_ne!(next_sandbox(), sandbox);
}

#[test]
fn a_refusal_passes_as_a_response_and_silence_both_ways_ends_one() {
    let mut server = with_probe("timeout = '2s'");
    let mut refused = server.script(
        "GET",
        &UPGRADE,
        r"write(b'HTTP/1.1 403 No\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nno\r\n0\r\n\r\n')",
    );
    assert_eq!(refused.head().expect(403).header("transfer-encoding"), "");
    assert!(take(&mut refused, 2) == b"no" && is_closed(&mut refused));
    server.wire().exchange("GET /fn/probe", &UPGRADE, b"").expect_error(401, "unauthorized", "needs a key");
    let other = server.send("GET /fn/probe", &[("Connection", "Upgrade"), ("Upgrade", "h2c")], b"").expect(200);
    assert!(other.json()["headers"]["upgrade"].is_null());

    let (mut wire, _) = open(&server, "[(time.sleep(0.2), write(b'.')) for _ in range(15)]; time.sleep(600)");
    assert!(take(&mut wire, 15) == [b'.'; 15] && is_closed(&mut wire));
    server.allow_warning("silent both ways");
    eventually(|| server.pool("probe"), |pool| pool["busy"] == 0);
}
