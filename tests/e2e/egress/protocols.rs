//! What passes the gateway besides plain requests: streams, HTTP/2, WebSockets and raw TCP. The host itself does not.

use std::fs;
use std::io::Write;
use std::net::TcpListener;
use std::path::PathBuf;

use hearth_harness::{Internet, Shared, eventually};
use serde_json::json;

use crate::outside::{SECRET, bearer, curl, set_secret};
use crate::*;

/// A server, and a sandbox that has credentials for `api/events`, `h2` and `guarded`.
struct Gateway {
    server: Server,
    internet: Internet,
    sandbox: Sandbox,
}

static GATEWAY: Shared<Gateway> = Shared::new(|| {
    let mut server = unstarted();
    let mut internet = Internet::new(&server, &["api", "h2", "plain", "guarded", "near"]);
    internet.routes += &format!("'mail.mock.test:25' = 'localhost:{}'", start_mail_server());
    set_secret(internet.connect(&mut server), "key", SECRET);

    let mut events_only = bearer("api");
    events_only["path_prefix"] = "/events".into();
    let sandbox = server.create(json!({"credentials": [events_only, bearer("h2"), bearer("guarded")]}));
    Gateway { server, internet, sandbox }
});

/// Each way through the gateway, as a scheme and an upstream: intercepted HTTP/1.1 and HTTP/2, a tunnel, and plain HTTP.
const WAYS: [(&str, &str); 4] = [("https", "api"), ("https", "h2"), ("https", "plain"), ("http", "plain")];

/// Asks the host in its argument for a WebSocket. It prints the status, and then the echo of `ping` if it got one.
const WEBSOCKET_CLIENT: &str = r#"import socket, ssl, sys
held = ssl.create_default_context().wrap_socket(socket.create_connection((sys.argv[1], 443)), server_hostname=sys.argv[1])
held.sendall(f"GET /ws HTTP/1.1\r\nHost: {sys.argv[1]}\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n".encode())
if (status := held.recv(999)[9:12]) == b"101":
    held.sendall(b"ping")
    status += held.recv(4)
print(status.decode())"#;

/// Connects to the mail server until a connection is refused, and prints how many were greeted. It resets all of them
/// as it exits.
const MAIL_CROWD: &str = "import socket, struct
held = []
try:
    while len(held) < 300:
        held.append(socket.create_connection(('mail.mock.test', 25)))
        assert held[-1].recv(3) == b'220'
except ConnectionResetError:
    print(len(held) - 1)
for each in held:
    each.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack('ii', 1, 0))";

/// Starts a server that greets each client with `220` and keeps the connection open. Returns its port.
fn start_mail_server() -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let mut open = Vec::new();
        for mut socket in listener.incoming().flatten() {
            if socket.write_all(b"220").is_ok() {
                open.push(socket);
            }
        }
    });
    port
}

fn python(server: &Server, sandbox: &Sandbox, program: &str, argument: &str) -> Value {
    server.exec(sandbox, json!({"command": ["python3", "-c", program, argument]}))["stdout"].take()
}

#[test]
fn a_streamed_response_passes_piece_by_piece() {
    let Gateway { server, internet, sandbox } = &*GATEWAY.get();
    for (scheme, name) in WAYS {
        let command = format!("curl -sSN {scheme}://{name}.mock.test/events");
        let mut events = stream(server, sandbox, json!({"command": command}));

        assert_eq!(events.line()["stdout"], "first\n", "{command}");
        internet[name].gate.add_permits(1);

        let (rest, _, _) = events.rest();
        assert_eq!(rest, "second\n");
    }
}

#[test]
fn a_large_body_passes_unchanged_in_both_directions() {
    let Gateway { server, sandbox, .. } = &*GATEWAY.get();
    server.run(sandbox, "head -c 3M /dev/urandom > big");
    for (scheme, name) in WAYS {
        server.run(sandbox, &format!("curl -sS -T big {scheme}://{name}.mock.test/echo | cmp - big"));
    }
}

#[test]
fn each_side_of_the_gateway_chooses_its_own_http_version() {
    let Gateway { server, internet, sandbox } = &*GATEWAY.get();
    for (name, upstream_version) in [("api", "HTTP/1.1"), ("h2", "HTTP/2.0")] {
        for client_version in ["1.1", "2"] {
            let flags = format!("--http{client_version} -w ' %{{http_version}}'");

            let printed = curl(server, sandbox, &format!("{flags} https://{name}.mock.test/version"));

            assert_eq!(printed, format!("from upstream {client_version}"));
            let request = internet[name].seen().into_iter().rfind(|seen| seen.line == "GET /version").unwrap();
            assert_eq!(format!("{:?}", request.version), upstream_version);
        }
    }
}

#[test]
fn a_websocket_passes_on_a_path_without_a_credential() {
    let Gateway { server, sandbox, .. } = &*GATEWAY.get();
    assert_eq!(python(server, sandbox, WEBSOCKET_CLIENT, "api.mock.test"), "101ping\n");
}

#[test]
fn a_websocket_is_refused_on_a_path_with_a_credential() {
    let Gateway { server, internet, sandbox } = &*GATEWAY.get();
    assert_eq!(python(server, sandbox, WEBSOCKET_CLIENT, "guarded.mock.test"), "403\n");
    assert_eq!(internet["guarded"].connections(), 0);
}

#[test]
fn a_server_may_speak_first() {
    let server = &GATEWAY.get().server;
    let sandbox = server.create_temporary(json!({"egress": {"allow": ["mail.mock.test:25"]}}));
    let client = "import socket; print(socket.create_connection(('mail.mock.test', 25)).recv(3).decode())";

    assert_eq!(python(server, &sandbox, client, ""), "220\n");
}

#[test]
fn a_sandbox_may_have_256_connections_open() {
    let server = &GATEWAY.get().server;
    let sandbox = server.create_temporary(json!({"egress": {"allow": ["mail.mock.test:25"]}}));

    // The second round shows that closed connections stop counting. That takes a moment.
    for _ in 0..2 {
        eventually(|| python(server, &sandbox, MAIL_CROWD, ""), |greeted| greeted == "256\n");
    }

    let log = server.cli(&["logs", "--egress", "--sandbox", &sandbox.0]).success();
    assert_contains(&log, "the sandbox has 256 connections open");
}

#[test]
fn the_hosts_loopback_is_closed_in_every_spelling() {
    let Gateway { server, internet, sandbox } = &*GATEWAY.get();
    let port = internet["near"].port;

    for host in ["127.0.0.1", "localhost", "2130706433", "0x7f.1", "0.0.0.0", "[::ffff:127.0.0.1]", "x.localhost"] {
        for request in [format!("CONNECT {host}:{port}"), format!("GET http://{host}:{port}/")] {
            // This writes straight to the sandbox's proxy port, because a client would normalize the address.
            let line =
                format!("exec 3<>/dev/tcp/127.0.0.1/1023; printf '{request} HTTP/1.1\\r\\n\\r\\n' >&3; head -1 <&3");
            let answer = server.exec(sandbox, json!({"command": ["bash", "-c", line]}));
            assert!(answer["stdout"].as_str().unwrap().contains("403 egress_denied: "), "{request}: {answer}");
        }
    }
    assert_eq!(internet["near"].connections(), 0);
}

#[test]
fn the_gateway_has_no_port_on_the_host() {
    // The two ports are the front door and the admin address.
    assert_eq!(listening_ports(GATEWAY.get().server.process().pid), 2);
}

/// Returns the number of TCP sockets that a process listens on.
fn listening_ports(pid: i32) -> usize {
    const STATE_COLUMN: usize = 3;
    const INODE_COLUMN: usize = 9;
    const LISTENING: &str = "0A";

    let descriptors = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten();
    let open_files: Vec<PathBuf> = descriptors.filter_map(|entry| entry.path().read_link().ok()).collect();

    let mut count = 0;
    for table in ["tcp", "tcp6"] {
        for row in fs::read_to_string(format!("/proc/{pid}/net/{table}")).unwrap_or_default().lines() {
            let columns: Vec<_> = row.split_whitespace().collect();
            let socket = PathBuf::from(format!("socket:[{}]", columns[INODE_COLUMN]));
            if columns[STATE_COLUMN] == LISTENING && open_files.contains(&socket) {
                count += 1;
            }
        }
    }
    count
}
