//! The TLS clients with which the gateway connects to upstream servers. `authority` has the side that faces sandboxes.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use rustls::crypto::aws_lc_rs::default_provider;
use rustls::{CertificateError, ClientConfig, RootCertStore};
use tokio_rustls::TlsConnector;

/// The time allowed for a handshake, with a sandbox or with an upstream server.
pub(crate) const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(15);

/// The names of HTTP's versions in a handshake's protocol negotiation (ALPN).
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";
pub(crate) const ALPN_HTTP1: &[u8] = b"http/1.1";

/// Why a gateway could not be created.
#[derive(Debug, thiserror::Error)]
#[error("the gateway's TLS cannot be set up")]
pub enum SetupError {
    Authority(#[from] rcgen::Error),
    Tls(#[from] rustls::Error),
}

/// Two clients that differ only in the versions of HTTP that they offer.
pub(crate) struct TlsClients {
    pub any_http: TlsConnector,
    /// The client for WebSockets, which need HTTP/1.1.
    pub http1_only: TlsConnector,
}

impl TlsClients {
    pub fn new(roots: RootCertStore) -> Result<Self, rustls::Error> {
        let config = ClientConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(roots)
            .with_no_client_auth();
        let client_offering = |protocols: &[&[u8]]| {
            let mut config = config.clone();
            config.alpn_protocols = protocols.iter().map(|name| name.to_vec()).collect();
            TlsConnector::from(Arc::new(config))
        };
        Ok(Self { any_http: client_offering(&[ALPN_HTTP2, ALPN_HTTP1]), http1_only: client_offering(&[ALPN_HTTP1]) })
    }
}

/// Returns whether a handshake failed because no trusted authority has signed the server's certificate.
pub(crate) fn is_unknown_issuer(error: &io::Error) -> bool {
    let cause = error.get_ref().and_then(|cause| cause.downcast_ref::<rustls::Error>());
    matches!(cause, Some(rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer)))
}
