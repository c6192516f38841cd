//! Hosts prove to each other that they have the master key: each derives the same authority from it, and signs a
//! certificate of its own, in the name of its node.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// PKCS #8 for an Ed25519 key, up to its seed.
const KEY_PREFIX: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

pub fn configs(seed: [u8; 32], node: &str) -> anyhow::Result<(ServerConfig, ClientConfig)> {
    let authority_key = KeyPair::try_from([&KEY_PREFIX[..], &seed].concat())?;
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "Hearth cluster authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let mut roots = RootCertStore::empty();
    roots.add(authority.self_signed(&authority_key)?.into())?;

    let own_key = KeyPair::generate()?;
    let issuer = Issuer::new(authority, authority_key);
    let chain = vec![CertificateParams::new([node.to_owned()])?.signed_by(&own_key, &issuer)?.into()];
    let key = || PrivateKeyDer::Pkcs8(own_key.serialize_der().into());
    let provider = Arc::new(default_provider());
    let roots = Arc::new(roots);
    let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let server = ServerConfig::builder_with_provider(provider.clone()).with_protocol_versions(&[&TLS13])?;
    let client = ClientConfig::builder_with_provider(provider).with_protocol_versions(&[&TLS13])?;
    Ok((
        server.with_client_cert_verifier(verifier).with_single_cert(chain.clone(), key())?,
        client.with_root_certificates(roots).with_client_auth_cert(chain, key())?,
    ))
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    /// Whether the client and the server each accept the other.
    async fn meet(client: ClientConfig, name: &'static str) -> (bool, bool) {
        let (near, far) = tokio::io::duplex(1 << 16);
        let server = TlsAcceptor::from(Arc::new(configs([1; 32], "node-b").unwrap().0));
        let (client, server) = tokio::join!(
            TlsConnector::from(Arc::new(client)).connect(name.try_into().unwrap(), near),
            server.accept(far)
        );
        (client.is_ok(), server.is_ok())
    }

    #[tokio::test]
    async fn only_hosts_with_one_master_key_meet_and_each_only_under_its_own_name() {
        let client = |seed| configs([seed; 32], "node-a").unwrap().1;
        assert_eq!(meet(client(1), "node-b").await, (true, true));
        assert!(!meet(client(1), "node-c").await.0);
        assert!(!meet(client(2), "node-b").await.0);
        let mut impostor = client(1);
        impostor.client_auth_cert_resolver = client(2).client_auth_cert_resolver;
        assert_eq!(meet(impostor, "node-b").await, (true, false));
    }
}
