//! The certificate authority that sandboxes trust. To read a sandbox's HTTPS requests, the gateway poses as the
//! destination, with a leaf certificate that is issued here. `mitm` explains why hudsucker's authority is not used.

use std::sync::Arc;

use moka::future::Cache;
use rcgen::{
    BasicConstraints, Certificate, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::{ResolvesServerCertUsingSni, WantsServerCert};
use rustls::{ConfigBuilder, ServerConfig};
use time::{Duration, OffsetDateTime};

use crate::mitm::CertificateAuthority;
use crate::tls::{ALPN_HTTP1, ALPN_HTTP2, SetupError};

/// How far a client's clock may be behind before the client rejects a new leaf.
const LEAF_BACKDATING: Duration = Duration::days(1);
const LEAF_VALIDITY: Duration = Duration::days(30);
const LEAF_CACHE_TTL: Duration = Duration::days(1);
const MAX_CACHED_LEAVES: u64 = 1000;

/// The authority's certificate and private key, both in PEM, as the server stores them.
pub struct AuthorityKeys {
    pub certificate: String,
    pub key: String,
}

impl AuthorityKeys {
    /// Generates a new key with a self-signed certificate.
    pub fn generate() -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        Ok(Self { certificate: authority_parameters().self_signed(&key)?.pem(), key: key.serialize_pem() })
    }
}

/// Describes the authority's own certificate. Stored certificates were made from this, and each leaf names its issuer
/// from this, so the name must never change.
fn authority_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "Hearth gateway authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    parameters.not_before = rcgen::date_time_ymd(2020, 1, 1);
    parameters.not_after = rcgen::date_time_ymd(2100, 1, 1);
    parameters
}

/// Issues and caches a leaf certificate for each host.
pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    /// The key of all leaves. It is separate so that the authority's key never takes part in a handshake.
    leaf_key: KeyPair,
    config_builder: ConfigBuilder<ServerConfig, WantsServerCert>,
    configs_by_host: Cache<String, Arc<ServerConfig>>,
}

impl Authority {
    pub fn new(keys: &AuthorityKeys) -> Result<Self, SetupError> {
        let config_builder = ServerConfig::builder_with_provider(default_provider().into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth();
        let configs_by_host =
            Cache::builder().max_capacity(MAX_CACHED_LEAVES).time_to_live(LEAF_CACHE_TTL.unsigned_abs()).build();
        Ok(Self {
            issuer: Issuer::new(authority_parameters(), KeyPair::from_pem(&keys.key)?),
            leaf_key: KeyPair::generate()?,
            config_builder,
            configs_by_host,
        })
    }

    /// Issues a certificate for a DNS name or an IP address.
    fn issue_leaf(&self, host: &str) -> Result<Certificate, rcgen::Error> {
        let now = OffsetDateTime::now_utc();
        let mut parameters = CertificateParams::new([host.to_owned()])?;
        parameters.distinguished_name.push(DnType::CommonName, "Hearth gateway");
        // A serial number must not be zero.
        parameters.serial_number = Some((rand::random::<u64>() | 1).into());
        parameters.not_before = now - LEAF_BACKDATING;
        parameters.not_after = now + LEAF_VALIDITY;
        parameters.is_ca = IsCa::ExplicitNoCa;
        parameters.use_authority_key_identifier_extension = true;
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        parameters.signed_by(&self.leaf_key, &self.issuer)
    }

    fn config_with_new_leaf(&self, host: &str) -> Option<ServerConfig> {
        let leaf = self.issue_leaf(host).ok()?;
        let key = PrivateKeyDer::Pkcs8(self.leaf_key.serialize_der().into());
        let mut config = self.config_builder.clone().with_single_cert(vec![leaf.into()], key).ok()?;
        config.alpn_protocols = vec![ALPN_HTTP2.into(), ALPN_HTTP1.into()];
        Some(config)
    }

    fn config_without_certificate(&self) -> ServerConfig {
        self.config_builder.clone().with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()))
    }
}

impl CertificateAuthority for Authority {
    /// Returns the TLS settings for posing as a host. If no certificate can be made, they fail every handshake.
    async fn gen_server_config(&self, host_and_port: &hyper::http::uri::Authority) -> Arc<ServerConfig> {
        let host = host_and_port.host().trim_matches(['[', ']']);
        let create =
            async { Arc::new(self.config_with_new_leaf(host).unwrap_or_else(|| self.config_without_certificate())) };
        self.configs_by_host.get_with_by_ref(host, create).await
    }
}

#[cfg(test)]
mod tests {
    use rcgen::PublicKeyData;
    use rustls::RootCertStore;
    use rustls::client::WebPkiServerVerifier;
    use rustls::client::danger::ServerCertVerifier;
    use rustls::pki_types::pem::PemObject;
    use rustls::pki_types::{CertificateDer, UnixTime};

    use super::*;

    /// Verifies a new leaf as a client does that trusts the authority.
    fn verify_leaf(host: &str, clock_lag: Duration) -> Result<(), rustls::Error> {
        let keys = AuthorityKeys::generate().unwrap();
        let leaf = Authority::new(&keys).unwrap().issue_leaf(host).unwrap();

        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(keys.certificate.as_bytes()).unwrap()).unwrap();
        let verifier = WebPkiServerVerifier::builder_with_provider(roots.into(), default_provider().into());
        let since_epoch = OffsetDateTime::now_utc() - clock_lag - OffsetDateTime::UNIX_EPOCH;
        let now = UnixTime::since_unix_epoch(since_epoch.unsigned_abs());
        verifier.build().unwrap().verify_server_cert(leaf.der(), &[], &host.try_into().unwrap(), &[], now)?;
        Ok(())
    }

    #[test]
    fn a_leaf_is_valid_for_a_name_or_an_address() {
        for host in ["api.test", "192.0.2.1", "2001:db8::1"] {
            assert_eq!(verify_leaf(host, Duration::ZERO), Ok(()), "{host}");
        }
    }

    #[test]
    fn a_client_whose_clock_is_hours_behind_accepts_a_leaf() {
        assert_eq!(verify_leaf("api.test", Duration::hours(23)), Ok(()));
    }

    #[test]
    fn a_leaf_does_not_have_the_authoritys_key() {
        let authority = Authority::new(&AuthorityKeys::generate().unwrap()).unwrap();
        let leaf = authority.issue_leaf("api.test").unwrap();
        let has_key = |key: &KeyPair| memchr::memmem::find(leaf.der(), key.der_bytes()).is_some();
        assert!(has_key(&authority.leaf_key));
        assert!(!has_key(authority.issuer.key()));
    }
}
