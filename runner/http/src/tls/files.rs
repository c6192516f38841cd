//! Loads the front door's certificate from PEM files, and picks up a renewed certificate without a restart.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, ensure};
use hearth_model::config::TlsFiles;
use hearth_templates::project::read_text;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;

use super::Certificates;

const POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Loads the certificate, and spawns a task that reloads it whenever its files change.
pub fn follow(files: &TlsFiles, certificates: Arc<Certificates>) -> anyhow::Result<()> {
    // The times are read first, so that a change during the load is noticed later.
    let loaded = modified_times(files);
    certificates.set_current(load(files)?);
    tokio::spawn(reload_on_change(files.clone(), loaded, certificates));
    Ok(())
}

/// When the certificate's file and the key's file were last modified. A file that cannot be read has `None`.
type ModifiedTimes = [Option<SystemTime>; 2];

fn modified_times(files: &TlsFiles) -> ModifiedTimes {
    [&files.cert, &files.key].map(|path| path.metadata().and_then(|file| file.modified()).ok())
}

/// Polls the files forever. Each change is loaded once, so a bad certificate causes only one warning.
async fn reload_on_change(files: TlsFiles, mut loaded: ModifiedTimes, certificates: Arc<Certificates>) {
    let mut previous = loaded;
    loop {
        tokio::time::sleep(POLL_INTERVAL).await;
        let latest = modified_times(&files);
        // The two files are not replaced at the same instant, so they must first stay unchanged for one interval.
        let has_settled = latest == previous;
        previous = latest;
        if !has_settled || latest == loaded {
            continue;
        }

        loaded = latest;
        match load(&files) {
            Ok(renewed) => {
                certificates.set_current(renewed);
                tracing::info!("now using the changed certificate");
            }
            Err(error) => tracing::warn!("the earlier certificate stays in use: {error:#}"),
        }
    }
}

/// Reads the certificate chain and its private key, and checks that they belong together.
pub fn load(files: &TlsFiles) -> anyhow::Result<Arc<CertifiedKey>> {
    let cert = files.cert.display();
    let key = files.key.display();

    let chain = read_text(&files.cert).context("`tls.cert` must be a PEM file")?;
    let chain: Vec<_> = CertificateDer::pem_slice_iter(chain.as_bytes()).collect::<Result<_, _>>().unwrap_or_default();
    ensure!(
        !chain.is_empty(),
        "`tls.cert`: {cert} holds no whole PEM certificate; it needs `-----BEGIN CERTIFICATE-----`"
    );

    let private = read_text(&files.key).context("`tls.key` must be a PEM file")?;
    let private = PrivateKeyDer::from_pem_slice(private.as_bytes()).map_err(|_| {
        anyhow!("`tls.key`: {key} holds no PEM private key without a passphrase; `openssl pkey -in FILE` prints one")
    })?;

    CertifiedKey::from_der(chain, private, &aws_lc_rs::default_provider()).map(Arc::new).map_err(|error| match error {
        rustls::Error::InconsistentKeys(_) => {
            anyhow!("the key in {key} is not that of the first certificate in {cert}")
        }
        error => anyhow!("{cert} and {key} cannot be used: {error}"),
    })
}
