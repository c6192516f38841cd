//! Loads the root certificates that the gateway and the sandboxes trust.

use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use hearth_link::MAX_ROOTS_BYTES;
use hearth_pool::Roots;
use hearth_templates::project::read_text;
use pem::{EncodeConfig, LineEnding, Pem};
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// Reads the system's certificates and those in `extra_files`. This blocks.
///
/// Returns them twice: as the store against which the gateway verifies upstreams, and as the bundle for sandboxes. Only
/// the bundle includes `authority_pem`, the certificate with which the gateway intercepts TLS.
pub(super) fn load(extra_files: &[PathBuf], authority_pem: &str) -> anyhow::Result<(RootCertStore, Roots)> {
    let mut certificates = rustls_native_certs::load_native_certs().certs;
    let mut store = RootCertStore::empty();
    store.add_parsable_certificates(certificates.clone());

    for file in extra_files {
        let added = add_file(&mut store, file)
            .with_context(|| format!("cannot use {}, from `gateway.extra_roots`", file.display()))?;
        certificates.extend(added);
    }
    Ok((store, bundle(authority_pem, certificates)?))
}

/// Adds the certificates of a PEM file to `store`, and returns them.
fn add_file(store: &mut RootCertStore, file: &Path) -> anyhow::Result<Vec<CertificateDer<'static>>> {
    let text = read_text(file)?;
    let certificates = CertificateDer::pem_slice_iter(text.as_bytes()).collect::<Result<Vec<_>, _>>()?;
    ensure!(
        !certificates.is_empty(),
        "it has no `BEGIN CERTIFICATE`; `openssl x509 -inform der` makes PEM of a .cer file"
    );
    for certificate in &certificates {
        store.add(certificate.clone())?;
    }
    Ok(certificates)
}

/// Returns the PEM bundle for sandboxes.
///
/// The same certificates must always give the same bytes. A guest is sent the bundle whenever its own copy has another
/// digest, so a change of format would slow down every restore of an existing snapshot.
fn bundle(authority_pem: &str, mut certificates: Vec<CertificateDer<'_>>) -> anyhow::Result<Roots> {
    certificates.sort_by(|one, other| one[..].cmp(&other[..]));
    certificates.dedup();

    let mut pem = authority_pem.replace('\r', "");
    pem.extend(certificates.iter().map(as_pem));
    ensure!(
        pem.len() <= MAX_ROOTS_BYTES,
        "the system's roots and `gateway.extra_roots` are over 1 MiB together; remove some"
    );
    Ok(Roots { digest: blake3::hash(pem.as_bytes()).to_hex()[..32].into(), pem })
}

fn as_pem(certificate: &CertificateDer<'_>) -> String {
    let format = EncodeConfig::new().set_line_ending(LineEnding::LF).set_line_wrap(64);
    pem::encode_config(&Pem::new("CERTIFICATE", certificate.to_vec()), format)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn certificate(byte: u8) -> CertificateDer<'static> {
        vec![byte; 49].into()
    }

    #[test]
    fn the_bundle_has_lf_line_ends_and_64_columns() {
        let expected = "authority\n\
                        -----BEGIN CERTIFICATE-----\n\
                        AAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA\n\
                        AA==\n\
                        -----END CERTIFICATE-----\n";
        assert_eq!(bundle("authority\r\n", vec![certificate(0)]).unwrap().pem, expected);
    }

    #[test]
    fn the_digest_ignores_the_order_and_repeats_of_certificates() {
        let sorted = bundle("", vec![certificate(1), certificate(2)]).unwrap();
        let shuffled = bundle("", vec![certificate(2), certificate(1), certificate(2)]).unwrap();
        assert_eq!(sorted.digest, shuffled.digest);
    }
}
