//! What the tests of egress share. Every host that they name is routed to a server that they started on loopback.

use hearth_harness::{Internet, eventually};
use serde_json::json;

use crate::*;

/// The value of the secret `key`.
pub const SECRET: &str = "sk-0123456789-the-real-one";
/// The flag with which curl connects by itself, instead of through the proxy that its variables name.
pub const DIRECT: &str = "--noproxy '*'";

/// Starts a server that has the secret `key`, and reaches an upstream for each name as `NAME.mock.test`.
pub fn connected(names: &[&'static str]) -> (Server, Internet) {
    let mut server = unstarted();
    let internet = Internet::new(&server, names);
    set_secret(internet.connect(&mut server), "key", SECRET);
    (server, internet)
}

/// Creates or rotates a secret.
#[track_caller]
pub fn set_secret(server: &Server, name: &str, value: &str) {
    server.api(&format!("PUT /secrets/{name}"), json!({"value": value})).expect(200);
}

/// Returns a credential rule that sends the secret `key` to `HOST.mock.test` as a bearer token.
pub fn bearer(host: &str) -> Value {
    json!({"host": format!("{host}.mock.test"), "value": "Bearer {secret}", "secret": "key", "env": "KEY"})
}

/// Runs curl in a sandbox, and returns what it prints, with its errors.
pub fn curl(server: &Server, sandbox: &Sandbox, arguments: &str) -> String {
    server.run(sandbox, &format!("curl -sS {arguments} 2>&1 || true"))
}

/// A program that opens a direct and a proxied connection to `plain.mock.test`, and waits to read from each.
/// It reports through files in `/tmp`.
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

/// Opens two connections from a sandbox to the upstream `plain`, and leaves them waiting for data.
pub fn hold_connections(server: &Server, sandbox: &Sandbox) {
    server.run(sandbox, "rm -f /tmp/held-* /tmp/ended-*");
    server.exec(sandbox, json!({"command": ["python3", "-c", HOLDER], "background": true}));
    eventually(|| server.run(sandbox, "ls /tmp"), |names| names.matches("held-").count() == 2);
}

/// Waits until both connections of [`hold_connections`] have ended. Returns what each read, or the name of its error.
pub fn held_outcomes(server: &Server, sandbox: &Sandbox) -> String {
    eventually(|| server.run(sandbox, "cat /tmp/ended-* || true"), |ends| ends.matches(' ').count() == 2)
}
