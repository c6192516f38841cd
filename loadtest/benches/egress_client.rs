//! The HTTPS client of the egress benchmark, which runs both inside a sandbox and outside. It is minimal, because a
//! client such as curl would mostly measure its own system calls.

use std::io;
use std::sync::Arc;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ClientConfig, RootCertStore};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;

/// The requests that one run of the client sends, over all of its connections.
pub const REQUESTS: usize = 6400;

/// Sends the requests through the proxy in `$https_proxy`, trusting the certificates in `$SSL_CERT_FILE`.
pub fn run(connections: usize) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let tls = tls_connector();
    let senders = (0..connections).map(|_| send_on_one_connection(&tls, REQUESTS / connections));
    runtime.block_on(futures_util::future::try_join_all(senders)).unwrap();
}

fn tls_connector() -> TlsConnector {
    let certificates = CertificateDer::pem_file_iter(std::env::var("SSL_CERT_FILE").unwrap()).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(certificates.flatten());
    let config = ClientConfig::builder_with_provider(default_provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_root_certificates(roots)
        .with_no_client_auth();
    TlsConnector::from(Arc::new(config))
}

async fn send_on_one_connection(tls: &TlsConnector, requests: usize) -> io::Result<()> {
    let proxy = std::env::var("https_proxy").unwrap();
    let mut socket = TcpStream::connect(proxy.trim_start_matches("http://")).await?;
    socket.set_nodelay(true)?;
    exchange(&mut socket, "CONNECT api.mock.test:443", "\r\n\r\n").await?;

    let mut stream = tls.connect("api.mock.test".try_into().unwrap(), socket).await?;
    for _ in 0..requests {
        exchange(&mut stream, "GET /", "from upstream").await?;
    }
    Ok(())
}

/// Sends a request, and reads a successful response up to the text that it is known to end with.
async fn exchange(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    method_and_target: &str,
    response_end: &str,
) -> io::Result<()> {
    stream.write_all(format!("{method_and_target} HTTP/1.1\r\nHost: api.mock.test\r\n\r\n").as_bytes()).await?;
    let mut response = Vec::with_capacity(1024);
    while !response.ends_with(response_end.as_bytes()) {
        assert!(stream.read_buf(&mut response).await? > 0);
    }
    assert!(response.starts_with(b"HTTP/1.1 200"));
    Ok(())
}
