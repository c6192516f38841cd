//! The servers, functions and addresses that several benchmarks use.

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::time::{Duration, Instant};

use aws_lc_rs::hmac;
use hearth_harness::{Server, timeout};

/// The source of the Node function that Hearth and its peers run.
pub const HELLO: &str = include_str!("hello.js");
/// A function that evaluates the Python expression in each request.
pub const PROBE: &str = include_str!("../../tests/e2e/probe.py");
/// The settings that make one sandbox serve all of a function's calls.
pub const ONE_SANDBOX: &str = "concurrency = 64\npool = { warm = 0, max = 1 }";

pub fn unstarted_server() -> Server {
    Server::new(env!("CARGO_BIN_EXE_hearth"))
}

pub fn started_server() -> Server {
    let mut server = unstarted_server();
    server.start();
    server
}

/// Starts the program that `COMPARE_WITH` names, which should be an earlier release. Reports a skip if there is none.
pub fn earlier_server() -> Option<Server> {
    let mut server = unstarted_earlier_server()?;
    server.start();
    Some(server)
}

pub fn unstarted_earlier_server() -> Option<Server> {
    let Ok(program) = std::env::var("COMPARE_WITH") else {
        println!("SKIPPED: the comparison with an earlier release. Name its program in COMPARE_WITH to get it.");
        return None;
    };
    let mut server = Server::new(&program);
    server.allow_warning(" WARN ").set_variable("HEARTH_DATA_DIR", "data");
    // The first release fetches no gVisor, and refuses this setting.
    server.remove_variable("HEARTH_GVISOR__RELEASE_URL");
    Some(server)
}

/// Deploys [`HELLO`] with more settings. It gets no real CPU limit, because the peers have none.
pub fn deploy_hello(server: &Server, name: &str, settings: &str) {
    let settings = format!("warmup = ['/']\ncpus = 256\n{settings}");
    server.deploy_folder(&server.folder(name, &[("index.js", HELLO), ("hearth.toml", &settings)])).success();
}

/// Returns the URL of the function named `hello`.
pub fn hello_url(server: &Server) -> String {
    format!("http://{}/fn/hello", server.address)
}

/// Returns the value of `X-Hub-Signature-256` for a webhook's body.
pub fn github_signature(secret: &str, body: &str) -> String {
    let key = hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes());
    format!("sha256={}", hex::encode(hmac::sign(&key, body.as_bytes())))
}

/// Returns a loopback address whose port was free a moment ago.
pub fn free_address() -> SocketAddr {
    TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap()
}

/// Waits until a peer accepts connections. It polls often, because the wait is part of a measured start.
pub fn await_listener(address: SocketAddr) {
    let start = Instant::now();
    while TcpStream::connect(address).is_err() {
        assert!(start.elapsed() < timeout(), "the peer did not start");
        std::thread::sleep(Duration::from_millis(1));
    }
}
