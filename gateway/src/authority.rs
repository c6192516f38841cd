//! The certificate authority that sandboxes trust. hudsucker's own gives each leaf the authority's key, backdates it by
//! only a minute, and names an address as if it were a host.

use std::sync::Arc;

use hudsucker::certificate_authority::CertificateAuthority;
use moka::future::Cache;
use rcgen::{
    BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair, KeyUsagePurpose,
};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::{ResolvesServerCertUsingSni, WantsServerCert};
use rustls::{ConfigBuilder, ServerConfig};
use time::{Duration, OffsetDateTime};

use crate::SetupError;

/// A client's clock may be this far behind.
const BACKDATED: Duration = Duration::days(1);
const LEAF_LIFE: Duration = Duration::days(30);
const REISSUED_AFTER: Duration = Duration::days(1);
const MAX_LEAVES: u64 = 1000;

/// Both in PEM.
pub struct AuthorityKeys {
    pub certificate: String,
    pub key: String,
}

/// Stored certificates were made from these, so the name must never change.
fn own_parameters() -> CertificateParams {
    let mut parameters = CertificateParams::default();
    parameters.distinguished_name.push(DnType::CommonName, "Hearth gateway authority");
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign];
    (parameters.not_before, parameters.not_after) =
        (rcgen::date_time_ymd(2020, 1, 1), rcgen::date_time_ymd(2100, 1, 1));
    parameters
}

impl AuthorityKeys {
    pub fn generate() -> Result<Self, rcgen::Error> {
        let key = KeyPair::generate()?;
        Ok(Self { certificate: own_parameters().self_signed(&key)?.pem(), key: key.serialize_pem() })
    }
}

pub(crate) struct Authority {
    issuer: Issuer<'static, KeyPair>,
    leaf_key: KeyPair,
    builder: ConfigBuilder<ServerConfig, WantsServerCert>,
    leaves: Cache<String, Arc<ServerConfig>>,
}

impl Authority {
    pub(crate) fn new(keys: &AuthorityKeys) -> Result<Self, SetupError> {
        let builder =
            ServerConfig::builder_with_provider(default_provider().into()).with_safe_default_protocol_versions()?;
        let leaves = Cache::builder().max_capacity(MAX_LEAVES).time_to_live(REISSUED_AFTER.unsigned_abs()).build();
        Ok(Self {
            issuer: Issuer::new(own_parameters(), KeyPair::from_pem(&keys.key)?),
            leaf_key: KeyPair::generate()?,
            builder: builder.with_no_client_auth(),
            leaves,
        })
    }

    fn issue(&self, host: &str) -> Option<ServerConfig> {
        let mut parameters = CertificateParams::new([host.to_owned()]).ok()?;
        let now = OffsetDateTime::now_utc();
        parameters.distinguished_name.push(DnType::CommonName, "Hearth gateway");
        parameters.serial_number = Some((rand::random::<u64>() | 1).into());
        (parameters.not_before, parameters.not_after) = (now - BACKDATED, now + LEAF_LIFE);
        (parameters.is_ca, parameters.use_authority_key_identifier_extension) = (IsCa::ExplicitNoCa, true);
        parameters.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        let certificate = parameters.signed_by(&self.leaf_key, &self.issuer).ok()?;
        let key = PrivateKeyDer::Pkcs8(self.leaf_key.serialize_der().into());
        let mut config = self.builder.clone().with_single_cert(vec![certificate.into()], key).ok()?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Some(config)
    }
}

impl CertificateAuthority for Authority {
    /// If no certificate can be made, every handshake fails.
    async fn gen_server_config(&self, authority: &hyper::http::uri::Authority) -> Arc<ServerConfig> {
        let host = authority.host().trim_matches(['[', ']']);
        let none = || self.builder.clone().with_cert_resolver(Arc::new(ResolvesServerCertUsingSni::new()));
        self.leaves.get_with_by_ref(host, async { Arc::new(self.issue(host).unwrap_or_else(none)) }).await
    }
}
