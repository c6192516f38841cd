//! What the tests of egress share. Every host that they name is routed to a server that they started on loopback.

use hearth_harness::Internet;
use serde_json::json;

use crate::*;

pub const SECRET: &str = "sk-0123456789-the-real-one";
pub const DIRECT: &str = "--noproxy '*'";

/// A server with the secret `key`.
pub fn connected(names: &[&'static str]) -> (Server, Internet) {
    let mut server = unstarted();
    let internet = Internet::new(&server, names);
    set_secret(internet.connect(&mut server), "key", SECRET);
    (server, internet)
}

#[track_caller]
pub fn set_secret(server: &Server, name: &str, value: &str) {
    server.api(&format!("PUT /secrets/{name}"), json!({"value": value})).expect(200);
}

pub fn bearer(host: &str) -> Value {
    json!({"host": format!("{host}.mock.test"), "value": "Bearer {secret}", "secret": "key", "env": "KEY"})
}

/// What curl prints, with its errors.
pub fn curl(server: &Server, sandbox: &Sandbox, arguments: &str) -> String {
    server.run(sandbox, &format!("curl -sS {arguments} 2>&1 || true"))
}

/// Holds a connection to `plain` of each kind, with a thread that waits to read from it.
const HOLDER: &str = r#"
import socket, threading
def hold(name, address, opening):
    held = socket.create_connection(address)
    for words, end in [*opening, (b"GET /events HTTP/1.1\r\nHost: a\r\n\r\n", b"first\n\r\n")]:
        held.sendall(words)
        heard = b""
        while not heard.endswith(end):
            heard += held.recv(1)
    open(f"/tmp/held-{name}", "w").close()
    try:
        outcome = held.recv(99).decode()
    except OSError as error:
        outcome = type(error).__name__
    open(f"/tmp/ended-{name}", "w").write(outcome.strip() + " ")
threading.Thread(target=hold, args=["direct", ("plain.mock.test", 80), []]).start()
hold("proxy", ("127.0.0.1", 1023), [(b"CONNECT plain.mock.test:80 HTTP/1.1\r\n\r\n", b"\r\n\r\n")])
"#;

pub fn hold_connections(server: &Server, sandbox: &Sandbox) {
    server.run(sandbox, "rm -f /tmp/held-* /tmp/ended-*");
    server.exec(sandbox, json!({"command": ["python3", "-c", HOLDER], "background": true}));
    hearth_harness::eventually(|| server.run(sandbox, "ls /tmp"), |names| names.matches("held-").count() == 2);
}

/// How each has ended, once both have.
pub fn held_outcomes(server: &Server, sandbox: &Sandbox) -> String {
    hearth_harness::eventually(
        || server.run(sandbox, "cat /tmp/ended-* || true"),
        |ends| ends.matches(' ').count() == 2,
    )
}
