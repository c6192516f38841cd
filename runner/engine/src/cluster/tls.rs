//! Sets up mutual TLS between hosts, with no certificates for the operator to manage.
//!
//! Every host derives the same certificate authority from the master key, and uses it to sign a certificate for its own
//! id. So a handshake proves that both ends have the master key.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};
use rustls::crypto::aws_lc_rs::default_provider;
use rustls::pki_types::PrivateKeyDer;
use rustls::server::WebPkiClientVerifier;
use rustls::version::TLS13;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

/// An Ed25519 key in PKCS #8 is these bytes, followed by its 32-byte seed.
const ED25519_PKCS8_PREFIX: [u8; 16] = *b"\x30\x2e\x02\x01\x00\x30\x05\x06\x03\x2b\x65\x70\x04\x22\x04\x20";

/// Returns the TLS settings with which the host `node` accepts connections from other hosts, and connects to them.
pub fn configs(authority_seed: [u8; 32], node: &str) -> anyhow::Result<(ServerConfig, ClientConfig)> {
    let authority_key = KeyPair::try_from([&ED25519_PKCS8_PREFIX[..], &authority_seed].concat())?;
    let mut authority = CertificateParams::default();
    authority.distinguished_name.push(DnType::CommonName, "Hearth cluster authority");
    authority.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    let mut roots = RootCertStore::empty();
    roots.add(authority.self_signed(&authority_key)?.into())?;
    let roots = Arc::new(roots);

    let host_key = KeyPair::generate()?;
    let issuer = Issuer::new(authority, authority_key);
    let chain = vec![CertificateParams::new([node.to_owned()])?.signed_by(&host_key, &issuer)?.into()];
    let host_key = PrivateKeyDer::Pkcs8(host_key.serialize_der().into());

    let provider = Arc::new(default_provider());
    let client_verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone()).build()?;
    let server = ServerConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(client_verifier)
        .with_single_cert(chain.clone(), host_key.clone_key())?;
    let client = ClientConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&TLS13])?
        .with_root_certificates(roots)
        .with_client_auth_cert(chain, host_key)?;
    Ok((server, client))
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    const SEED: [u8; 32] = [1; 32];
    const OTHER_SEED: [u8; 32] = [2; 32];

    struct Handshake {
        client_accepts: bool,
        server_accepts: bool,
    }

    fn client_config(seed: [u8; 32]) -> ClientConfig {
        configs(seed, "node-a").unwrap().1
    }

    /// Connects `client`, which expects the host `expected_node`, to a server that is "node-b" and has [`SEED`].
    async fn handshake(client: ClientConfig, expected_node: &'static str) -> Handshake {
        let (client_stream, server_stream) = tokio::io::duplex(1 << 16);
        let server = TlsAcceptor::from(Arc::new(configs(SEED, "node-b").unwrap().0));
        let (client_result, server_result) = tokio::join!(
            TlsConnector::from(Arc::new(client)).connect(expected_node.try_into().unwrap(), client_stream),
            server.accept(server_stream)
        );
        Handshake { client_accepts: client_result.is_ok(), server_accepts: server_result.is_ok() }
    }

    #[tokio::test]
    async fn hosts_with_the_same_master_key_accept_each_other() {
        let result = handshake(client_config(SEED), "node-b").await;
        assert!(result.client_accepts && result.server_accepts);
    }

    #[tokio::test]
    async fn a_client_refuses_another_host_than_it_dialled() {
        assert!(!handshake(client_config(SEED), "node-c").await.client_accepts);
    }

    #[tokio::test]
    async fn a_client_refuses_a_server_with_another_master_key() {
        assert!(!handshake(client_config(OTHER_SEED), "node-b").await.client_accepts);
    }

    #[tokio::test]
    async fn a_server_refuses_a_client_with_another_master_key() {
        let mut impostor = client_config(SEED);
        impostor.client_auth_cert_resolver = client_config(OTHER_SEED).client_auth_cert_resolver;
        let result = handshake(impostor, "node-b").await;
        assert!(result.client_accepts && !result.server_accepts);
    }
}
