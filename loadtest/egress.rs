//! `cargo bench --bench egress`: keep-alive requests that get a credential, through Hearth and through mitmproxy. Needs
//! `mitmdump` on PATH. Exits with 1 on a miss.
#![allow(clippy::unwrap_used, reason = "a panic here is a failed run")]

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, ExitCode, Stdio};
use std::time::Instant;

use hearth_harness::{Internet, Output, Server, eventually};
use serde_json::json;

const ROUNDS: usize = 5;
const REQUESTS: usize = 10_000;
const SECRET: &str = "sk-0123456789abcdef";

/// mitmproxy's least for the same work. Unlike Hearth, it then neither logs a request nor searches its response.
const ADDON: &str = "
def server_connect(data):
    data.server.sni, data.server.address = 'api.mock.test', ('127.0.0.1', PORT)

def request(flow):
    flow.request.headers['Authorization'] = 'Bearer SECRET'
";

struct Peer {
    child: Child,
    port: u16,
}

impl Peer {
    fn start(server: &Server, internet: &Internet) -> Self {
        let addon = ADDON.replace("PORT", &internet["api"].port.to_string()).replace("SECRET", SECRET);
        std::fs::write(server.root.path().join("addon.py"), addon).unwrap();
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let arguments = format!(
            "-q -s addon.py --listen-host 127.0.0.1 -p {port} --set confdir=peer --set ssl_verify_upstream_trusted_ca=mock-ca.pem"
        );
        let child =
            Command::new("mitmdump").args(arguments.split(' ')).current_dir(&server.root).stdin(Stdio::null()).spawn();
        let peer = Self { child: child.expect("this needs mitmdump: pip install mitmproxy"), port };
        eventually(|| TcpStream::connect(("127.0.0.1", port)).is_ok(), |&is_up| is_up);
        peer
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

fn main() -> ExitCode {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    let internet = Internet::new(&server, &["api"]);
    internet.connect(&mut server).api("PUT /secrets/key", json!({"value": SECRET})).expect(200);
    let credential = json!({"host": "api.mock.test", "value": "Bearer {secret}", "secret": "key"});
    let (sandbox, peer) = (server.create(json!({"credentials": [credential]})), Peer::start(&server, &internet));

    let rate = |send: &dyn Fn() -> String| {
        let (before, began) = (internet["api"].connections(), Instant::now());
        assert_eq!(send().trim(), (REQUESTS * "from upstream".len()).to_string());
        let (took, seen) = (began.elapsed(), internet["api"].take_seen());
        assert!(
            seen.len() == REQUESTS
                && seen.iter().all(|seen| seen.headers["authorization"] == format!("Bearer {SECRET}"))
        );
        assert!(internet["api"].connections() - before <= 64, "connections were not kept alive");
        REQUESTS as f64 / took.as_secs_f64()
    };
    let mut ratio = 0.0;
    for (what, flags) in
        [("HTTP/1.1, 1 connection", "--http1.1"), ("HTTP/1.1, 16 connections", "--http1.1 -Z --parallel-max 16")]
    {
        let line = format!("curl -q --no-progress-meter {flags} 'https://api.mock.test/[1-{REQUESTS}]' | wc -c");
        let outside = || {
            let mut shell = Command::new("sh");
            shell.args(["-c", &line]).current_dir(&server.root).env_remove("NO_PROXY").env_remove("no_proxy");
            shell
                .env("https_proxy", format!("http://127.0.0.1:{}", peer.port))
                .env("CURL_CA_BUNDLE", "peer/mitmproxy-ca-cert.pem");
            Output::of(&mut shell).success()
        };
        let rates: (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|_| (rate(&|| server.run(&sandbox, &line)), rate(&outside))).unzip();
        let [own, peers] = [rates.0, rates.1].map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            rates[ROUNDS / 2]
        });
        ratio = own / peers;
        println!("{what:<26} Hearth {own:>6.0}/s   mitmproxy {peers:>5.0}/s   {ratio:.1} times");
    }
    println!("the last must be at least 5 times");
    if ratio >= 5.0 { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
