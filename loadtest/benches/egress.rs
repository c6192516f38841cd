//! Measures the rate of keep-alive HTTPS requests that get a credential on their way out. The peer is mitmproxy.

use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use hearth_harness::{Internet, Output, Sandbox, Server, eventually};
use serde_json::json;

use crate::egress_client::REQUESTS;
use crate::measure::{median, time_seconds};
use crate::setup::{free_address, unstarted_server};

const ROUNDS: usize = 3;
pub const MAX_CONNECTIONS: usize = 32;
pub const SECRET: &str = "sk-0123456789abcdef";

/// The smallest mitmproxy addon that injects the credential. Unlike Hearth, it neither logs a request nor searches the
/// response for the secret.
const ADDON: &str = "
def server_connect(data):
    data.server.sni, data.server.address = 'api.mock.test', ('127.0.0.1', PORT)

def request(flow):
    flow.request.headers['Authorization'] = 'Bearer SECRET'
";

pub fn run() -> bool {
    let mut server = unstarted_server();
    let internet = Internet::new(&server, &["api"]);
    internet.connect(&mut server).api("PUT /secrets/key", json!({"value": SECRET})).expect(200);
    let credential = json!({"host": "api.mock.test", "value": "Bearer {secret}", "secret": "key"});
    let sandbox = server.create(json!({"credentials": [credential]}));
    let mitmproxy = Mitmproxy::start(&server, &internet);

    let client = install_client(&server, &sandbox);

    let mut ratio = 0.0;
    for connections in [1, MAX_CONNECTIONS] {
        let command = format!("/client {connections}");
        let mut our_rates = Vec::new();
        let mut their_rates = Vec::new();
        for _ in 0..ROUNDS {
            our_rates.push(measure_rate(&internet, || {
                server.run(&sandbox, &command);
            }));
            their_rates.push(measure_rate(&internet, || mitmproxy.run_client(&server, &client, connections)));
        }

        let ours = median(our_rates);
        let theirs = median(their_rates);
        ratio = ours / theirs;
        let title = format!("{connections} at a time");
        println!("{title:<13} Hearth {ours:>6.0}/s   mitmproxy {theirs:>5.0}/s   {ratio:.1} times");
    }
    println!("the last must be at least 5 times");
    ratio >= 5.0
}

/// Copies this program, which is also the client, to `/client` in the sandbox. Returns its path on the host.
pub fn install_client(server: &Server, sandbox: &Sandbox) -> PathBuf {
    let client = std::env::current_exe().unwrap();
    let upload = format!("PUT /v1/sandboxes/{}/files/client?mode=755", sandbox.0);
    server.send(&upload, &[], &std::fs::read(&client).unwrap());
    client
}

/// Returns the requests a second of one run of the client, after checking that each request arrived with the secret.
pub fn measure_rate(internet: &Internet, run_client: impl FnOnce()) -> f64 {
    let api = &internet["api"];
    let connections_before = api.connections();
    let seconds = time_seconds(run_client);

    let requests = api.take_seen();
    assert_eq!(requests.len(), REQUESTS);
    assert!(requests.iter().all(|request| request.headers["authorization"] == format!("Bearer {SECRET}")));
    assert!(api.connections() - connections_before <= MAX_CONNECTIONS, "connections were not kept alive");
    REQUESTS as f64 / seconds
}

/// A running mitmproxy. Dropping it kills it.
struct Mitmproxy {
    child: Child,
    port: u16,
}

impl Mitmproxy {
    fn start(server: &Server, internet: &Internet) -> Self {
        let addon = ADDON.replace("PORT", &internet["api"].port.to_string()).replace("SECRET", SECRET);
        std::fs::write(server.root.path().join("addon.py"), addon).unwrap();

        let port = free_address().port();
        let mut command = Command::new("mitmdump");
        command.args(["-q", "-s", "addon.py", "--listen-host", "127.0.0.1", "-p", &port.to_string()]);
        command.args(["--set", "confdir=peer", "--set", "ssl_verify_upstream_trusted_ca=mock-ca.pem"]);
        command.current_dir(&server.root).stdin(Stdio::null());
        let mitmproxy = Self { child: command.spawn().expect("this needs mitmdump: pip install mitmproxy"), port };

        eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok(), |&is_listening| is_listening);
        mitmproxy
    }

    /// Runs the client on the host, through this proxy.
    fn run_client(&self, server: &Server, client: &Path, connections: usize) {
        let mut command = Command::new(client);
        command.arg(connections.to_string()).current_dir(&server.root);
        command.env("https_proxy", format!("http://127.0.0.1:{}", self.port));
        command.env("SSL_CERT_FILE", "peer/mitmproxy-ca-cert.pem");
        Output::of(&mut command).success();
    }
}

impl Drop for Mitmproxy {
    fn drop(&mut self) {
        if self.child.kill().is_ok() {
            let _ = self.child.wait();
        }
    }
}
