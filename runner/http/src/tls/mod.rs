//! Gives the front door its certificate, which comes from the operator's `files` or from a certificate authority by
//! `acme`.

mod acme;
mod acme_order;
mod files;

use std::collections::HashMap;
use std::sync::Arc;

use hearth_engine::data_dir::DataDir;
use hearth_model::config::CertificateSource;
use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

/// The protocol that an authority asks for when it checks that this server has a name (RFC 8737).
const CHALLENGE_PROTOCOL: &[u8] = b"acme-tls/1";

/// The certificates that new connections are given.
#[derive(Debug, Default)]
pub struct Certificates {
    /// This is `None` until an authority has issued the first certificate. Handshakes fail until then.
    current: RwLock<Option<Arc<CertifiedKey>>>,
    /// The certificates that answer an authority's challenges, by host name.
    challenges: RwLock<HashMap<String, Arc<CertifiedKey>>>,
}

impl Certificates {
    /// Returns when the current certificate expires, in Unix seconds, or `None` if there is none.
    pub fn expiry(&self) -> Option<i64> {
        let current = self.current.read().clone()?;
        let (_, parsed) = x509_parser::parse_x509_certificate(current.end_entity_cert().ok()?).ok()?;
        Some(parsed.validity().not_after.timestamp())
    }

    fn set_current(&self, certificate: Arc<CertifiedKey>) {
        *self.current.write() = Some(certificate);
    }
}

impl ResolvesServerCert for Certificates {
    fn resolve(&self, hello: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        if hello.alpn().is_some_and(|protocols| protocols.eq([CHALLENGE_PROTOCOL])) {
            return self.challenges.read().get(hello.server_name()?).cloned();
        }
        self.current.read().clone()
    }
}

/// Returns the front door's TLS settings, and spawns the task that keeps `certificates` up to date.
pub fn server_config(
    source: &CertificateSource,
    data_dir: &DataDir,
    certificates: Arc<Certificates>,
) -> anyhow::Result<ServerConfig> {
    let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    let builder = builder.with_safe_default_protocol_versions()?.with_no_client_auth();
    let mut config = builder.with_cert_resolver(certificates.clone());
    match source {
        CertificateSource::Files(files) => files::follow(files, certificates)?,
        CertificateSource::Acme(settings) => {
            config.alpn_protocols.push(CHALLENGE_PROTOCOL.into());
            acme::follow(settings, data_dir, certificates)?;
        }
    }
    Ok(config)
}
