//! Serves a client that ignores proxy settings. The guest has redirected its connection to the gateway, so the client
//! believes that it is connected to the destination.

use std::sync::Arc;
use std::time::Duration;

use hyper::header::{CONNECTION, HeaderValue};
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::time::timeout;

use super::server::{HttpVersion, serve_http};
use super::{Connection, REFUSAL_TIMEOUT, invalid_destination};
use crate::destination::Destination;
use crate::gateway::SandboxGateway;
use crate::io::Io;
use crate::refusal::Refusal;

/// How long to wait for a refused client's first bytes. A silent client may be waiting for the server to speak first.
const FIRST_BYTES_TIMEOUT: Duration = Duration::from_secs(1);
/// The first byte of a TLS handshake.
const TLS_HANDSHAKE_RECORD: u8 = 0x16;

impl SandboxGateway {
    /// Serves a connection whose client believes that it is connected to `host`. Dropping the future closes the
    /// connection.
    pub async fn serve_direct(self: Arc<Self>, host: String, port: u16, stream: impl Io) {
        self.run_connection(stream, async move |connection, stream| {
            let Some(destination) = Destination::new(&host, port) else {
                connection.log_refusal(None, None, &invalid_destination());
                return;
            };
            match connection.open_tunnel(destination.clone()).await {
                Ok(target) => connection.clone().run_tunnel(stream, target).await,
                Err(refusal) => {
                    connection.log_refusal(Some(&destination), None, &refusal);
                    let _ = timeout(REFUSAL_TIMEOUT, connection.explain_refusal(stream, &destination, refusal)).await;
                }
            }
            connection.run_upgrades().await;
        })
        .await;
    }
}

impl Connection {
    /// Answers a client that speaks HTTP or HTTPS with the refusal. A client of any other protocol gets a reset.
    async fn explain_refusal(&self, stream: impl Io, destination: &Destination, refusal: Refusal) {
        // The policy may allow the client's next request, so the connection must close after one response. HTTP/2 is
        // not offered for the same reason.
        let handle = move |_| {
            let mut response = refusal.response();
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            std::future::ready(response)
        };

        let mut stream = BufReader::new(stream);
        let Ok(Ok(first_bytes)) = timeout(FIRST_BYTES_TIMEOUT, stream.fill_buf()).await else { return };
        let is_tls = first_bytes.first() == Some(&TLS_HANDSHAKE_RECORD);

        if is_tls && !self.gateway.tenant.policy().forbids_interception(destination) {
            if let Ok(stream) = self.accept_tls(stream, destination, HttpVersion::Http1).await {
                serve_http(stream, HttpVersion::Http1, handle).await;
            }
        } else if memchr::memmem::find(first_bytes, b" HTTP/1.").is_some() {
            serve_http(stream, HttpVersion::Http1, handle).await;
        }
    }
}
