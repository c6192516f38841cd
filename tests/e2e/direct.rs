//! A pooled sandbox's program takes direct connections, and cannot tell them from TCP or get anything else from them.
//!
//! The modules that test forwarding run here for a second time, with every connection direct.
#![allow(clippy::duplicate_mod, reason = "the same tests run over both kinds of connection")]

#[path = "callers.rs"]
mod callers;
#[path = "forwarding/mod.rs"]
mod forwarding;
#[path = "websockets.rs"]
mod websockets;

use hearth_harness::{Shared, at_once, eventually};
use serde_json::json;

use crate::*;

/// The setting that those modules give every function.
const CONNECTION: &str = "connection = 'direct'";

/// Python that asks the kernel itself whether the request came over a Unix socket, as the C library would not say.
const IS_DIRECT: &str = "(lambda libc, name: libc.syscall({'x86_64': 51}.get(os.uname().machine, 204), \
    self.connection.fileno(), name, b'\\x80\\0\\0\\0' + bytes(1)) or name[0] == b'\\1')\
    (__import__('ctypes').CDLL(None), __import__('ctypes').create_string_buffer(128))";

static SERVER: Shared<Server> = Shared::new(|| with_probe(&format!("{CONNECTION}\npool.max = 1")));

/// Evaluates Python that can use `self`, the request's handler, and the module `socket`.
fn ask(probe: &impl Probe, headers: &[(&str, &str)], expression: &str) -> Value {
    probe.script("GET", headers, &format!("import socket; self.answer({expression})")).reply().expect(200).json()
}

#[test]
fn the_setting_makes_the_first_connection_direct() {
    assert_eq!(ask(&*SERVER.get(), &[], IS_DIRECT), true);
}

#[test]
fn by_default_a_busy_connection_becomes_direct() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "auto", "pool.max = 1");
    assert_eq!(ask(&probe, &[], IS_DIRECT), false);
    let after_many_calls = || (0..20).any(|_| ask(&probe, &[], IS_DIRECT) == true);
    eventually(after_many_calls, |&is_direct| is_direct);
}

#[test]
fn each_caller_of_an_overloaded_program_gets_its_own_answer() {
    let server = SERVER.get();
    let code = "require('node:http').createServer((request, response) => {
        for (const end = Date.now() + 3; Date.now() < end; );
        response.end(request.url);
    }).listen(process.env.PORT);";
    let settings = format!("{CONNECTION}\nconcurrency = 64\npool = {{ warm = 0, max = 1 }}");
    let files = [("index.js", code), ("hearth.toml", &settings)];
    server.deploy_folder(&server.folder("overloaded", &files)).success();
    at_once(24, |caller| {
        for call in 0..25 {
            let path = format!("/{caller}/{call}");
            assert_eq!(server.get(&format!("/fn/overloaded{path}")).expect(200).text(), path);
        }
    });
}

#[test]
fn the_setting_can_keep_a_busy_connection_on_the_relay() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "relayed", "connection = 'relay'\npool.max = 1");
    assert!((0..40).all(|_| ask(&probe, &[], IS_DIRECT) == false));
}

#[test]
fn a_session_stays_on_the_relay() {
    assert_eq!(ask(&*SERVER.get(), &[("Hearth-Session", "a")], IS_DIRECT), false);
}

#[test]
fn the_program_sees_a_tcp_peer_on_loopback() {
    let facts = "[self.client_address[0], self.client_address == self.connection.getpeername(), \
        self.connection.getsockname(), self.connection.getsockopt(socket.SOL_SOCKET, socket.SO_DOMAIN), \
        self.connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)]";
    assert_eq!(ask(&*SERVER.get(), &[], facts), json!(["127.0.0.1", true, ["127.0.0.1", 8080], 2, 1]));
}

#[test]
fn the_program_can_ask_how_many_bytes_are_waiting() {
    let count = "list(__import__('fcntl').ioctl(self.connection, __import__('termios').FIONREAD, b'1234'))";
    assert_eq!(ask(&*SERVER.get(), &[], count), json!([0, 0, 0, 0]));
}

#[test]
fn node_sees_a_tcp_peer_on_a_port_of_both_families() {
    let code = "require('http').createServer(({socket}, response) => response.end(JSON.stringify(
        [socket.remoteAddress, socket.localPort, require('fs').readFileSync('/proc/net/unix', 'latin1').includes('hearth-tcp')]
    ))).listen(process.env.PORT)";
    let server = SERVER.get();
    server.deploy_folder(&server.folder("node", &[("index.js", code), ("hearth.toml", CONNECTION)])).success();
    assert_eq!(server.get("/fn/node").expect(200).json(), json!(["::ffff:127.0.0.1", 8080, true]));
}

#[test]
fn a_program_without_the_hook_is_served_over_the_relay() {
    let server = SERVER.get();
    let settings = format!("{CONNECTION}\ncommand = 'env -u LD_PRELOAD python3 main.py'");
    assert_eq!(ask(&NamedProbe::deployed(&server, "unhooked", &settings), &[], IS_DIRECT), false);
}

#[test]
fn a_program_that_waits_for_hang_ups_is_served_over_the_relay() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "hang-ups", &format!("{CONNECTION}\npool.max = 1"));
    let register = "import select; select.epoll().register(self.connection, select.EPOLLRDHUP); \
        write(b'HTTP/1.1 204 Done\\r\\nConnection: close\\r\\n\\r\\n')";
    probe.script("GET", &[], register).reply().expect(204);
    assert_eq!(ask(&probe, &[], IS_DIRECT), false);
}

/// Has the program try `statement` on its direct connection, and asserts that the kernel refuses it.
#[track_caller]
fn assert_refused(statement: &str) {
    let script = format!(
        "exec({})",
        Value::from(format!(
            "import socket\ntry:\n {statement}\n self.answer('allowed')\nexcept OSError:\n self.answer('refused')"
        ))
    );
    assert_eq!(SERVER.get().script("GET", &[], &script).reply().expect(200).json(), "refused");
}

#[test]
fn a_program_cannot_send_the_host_a_descriptor() {
    assert_refused("socket.send_fds(self.connection, [b' '], [0])");
}

#[test]
fn a_program_cannot_connect_its_direct_socket_elsewhere() {
    assert_refused("socket.socket(socket.AF_UNIX, fileno=os.dup(self.connection.fileno())).connect('/link/direct-1')");
}

#[test]
fn a_program_cannot_open_a_direct_connection_by_itself() {
    assert_refused("socket.socket(socket.AF_UNIX).connect('/proc/1/root/../link/direct-1')");
}

#[test]
fn the_hosts_socket_is_gone_once_the_connection_is_made() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "gone", CONNECTION);
    assert_eq!(ask(&probe, &[], IS_DIRECT), true);
    let has_socket = |folder: std::fs::DirEntry| folder.path().join("link/direct-1").exists();
    eventually(
        || std::fs::read_dir(server.data.join("sandboxes")).unwrap().flatten().any(has_socket),
        |is_left| !is_left,
    );
}

#[test]
fn what_a_program_writes_unasked_never_answers_the_next_caller() {
    let server = SERVER.get();
    let probe = NamedProbe::deployed(&server, "eager", &format!("{CONNECTION}\npool.max = 1"));
    let two_responses = r"write(b'HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\n1' * 2)";
    assert_eq!(probe.script("GET", &[], two_responses).reply().expect(200).json(), 1);
    assert_eq!(probe.eval("'right'"), "right");
}
