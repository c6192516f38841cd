//! Keep-alive requests that get a credential, through Hearth and through mitmproxy.

use std::net::{TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::Instant;

use hearth_harness::{Internet, Output, Server, eventually};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use serde_json::json;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_rustls::TlsConnector;

const ROUNDS: usize = 3;
const REQUESTS: usize = 6400;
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

/// This program is also the client, on both sides. One like curl would mostly measure its own system calls.
async fn send_requests(connections: usize) -> std::io::Result<()> {
    let variable = |name| std::env::var(name).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_file_iter(variable("SSL_CERT_FILE")).unwrap().flatten());
    let config = ClientConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions();
    let tls = TlsConnector::from(Arc::new(config.unwrap().with_root_certificates(roots).with_no_client_auth()));
    async fn exchange(
        stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
        line: &str,
        end: &str,
    ) -> std::io::Result<()> {
        stream.write_all(format!("{line} HTTP/1.1\r\nHost: api.mock.test\r\n\r\n").as_bytes()).await?;
        let mut response = Vec::with_capacity(1024);
        while !response.ends_with(end.as_bytes()) {
            assert!(stream.read_buf(&mut response).await? > 0);
        }
        assert!(response.starts_with(b"HTTP/1.1 200"));
        Ok(())
    }
    let send = async |_| {
        let mut socket = tokio::net::TcpStream::connect(variable("https_proxy").trim_start_matches("http://")).await?;
        socket.set_nodelay(true)?;
        exchange(&mut socket, "CONNECT api.mock.test:443", "\r\n\r\n").await?;
        let mut stream = tls.connect("api.mock.test".try_into().unwrap(), socket).await?;
        for _ in 0..REQUESTS / connections {
            exchange(&mut stream, "GET /", "from upstream").await?;
        }
        Ok(())
    };
    futures_util::future::try_join_all((0..connections).map(send)).await.map(drop)
}

/// The benchmark's program is also its client, inside the sandbox and outside.
pub fn be_client(connections: usize) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(send_requests(connections)).unwrap();
}

pub fn run() -> bool {
    let mut server = Server::new(env!("CARGO_BIN_EXE_hearth"));
    let internet = Internet::new(&server, &["api"]);
    internet.connect(&mut server).api("PUT /secrets/key", json!({"value": SECRET})).expect(200);
    let credential = json!({"host": "api.mock.test", "value": "Bearer {secret}", "secret": "key"});
    let sandbox = server.create(json!({"credentials": [credential]}));
    let peer = Peer::start(&server, &internet);

    let client = std::env::current_exe().unwrap();
    server.send(
        &format!("PUT /v1/sandboxes/{}/files/client?mode=755", sandbox.0),
        &[],
        &std::fs::read(&client).unwrap(),
    );

    let rate = |send: &dyn Fn() -> String| {
        let before = internet["api"].connections();
        let began = Instant::now();
        send();
        let took = began.elapsed();
        let seen = internet["api"].take_seen();
        assert!(
            seen.len() == REQUESTS
                && seen.iter().all(|seen| seen.headers["authorization"] == format!("Bearer {SECRET}"))
        );
        assert!(internet["api"].connections() - before <= 32, "connections were not kept alive");
        REQUESTS as f64 / took.as_secs_f64()
    };
    let mut ratio = 0.0;
    for connections in [1, 32] {
        let what = format!("{connections} at a time");
        let line = format!("/client {connections}");
        let outside = || {
            let mut command = Command::new(&client);
            command.arg(connections.to_string()).current_dir(&server.root);
            command.env("https_proxy", format!("http://127.0.0.1:{}", peer.port));
            Output::of(command.env("SSL_CERT_FILE", "peer/mitmproxy-ca-cert.pem")).success()
        };
        let rates: (Vec<_>, Vec<_>) =
            (0..ROUNDS).map(|_| (rate(&|| server.run(&sandbox, &line)), rate(&outside))).unzip();
        let [own, peers] = [rates.0, rates.1].map(|mut rates| {
            rates.sort_by(f64::total_cmp);
            rates[ROUNDS / 2]
        });
        ratio = own / peers;
        println!("{what:<13} Hearth {own:>6.0}/s   mitmproxy {peers:>5.0}/s   {ratio:.1} times");
    }
    println!("the last must be at least 5 times");
    ratio >= 5.0
}
