//! The certificates that the gateway verifies upstreams against, and that sandboxes are given.

use std::path::PathBuf;

use anyhow::{Context, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_link::MAX_ROOTS_BYTES;
use hearth_pool::Roots;
use hearth_templates::project::read_text;
use rustls::RootCertStore;
use rustls::pki_types::CertificateDer;
use rustls::pki_types::pem::PemObject;

/// The system's and the operator's. Sandboxes also get `authority`, which is PEM. Blocks.
pub fn gather(extra: &[PathBuf], authority: &str) -> anyhow::Result<(RootCertStore, Roots)> {
    let mut store = RootCertStore::empty();
    let mut all = rustls_native_certs::load_native_certs().certs;
    store.add_parsable_certificates(all.clone());
    for file in extra {
        let mut add = || {
            let found = CertificateDer::pem_slice_iter(read_text(file)?.as_bytes()).collect::<Result<Vec<_>, _>>()?;
            ensure!(
                !found.is_empty(),
                "it has no `BEGIN CERTIFICATE`; `openssl x509 -inform der` makes PEM of a .cer file"
            );
            found.iter().try_for_each(|certificate| store.add(certificate.clone()))?;
            all.extend(found);
            anyhow::Ok(())
        };
        add().with_context(|| format!("cannot use {}, from `gateway.extra_roots`", file.display()))?;
    }
    all.sort_by(|one, other| one[..].cmp(&other[..]));
    all.dedup();
    let pem: String = [authority.replace('\r', "")].into_iter().chain(all.iter().map(as_pem)).collect();
    ensure!(
        pem.len() <= MAX_ROOTS_BYTES,
        "the system's roots and `gateway.extra_roots` are over 1 MiB together; remove some"
    );
    Ok((store, Roots { digest: blake3::hash(pem.as_bytes()).to_hex()[..32].into(), pem }))
}

fn as_pem(certificate: &CertificateDer<'_>) -> String {
    let lines: String = certificate.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN CERTIFICATE-----\n{lines}-----END CERTIFICATE-----\n")
}
