//! The front door's certificate. A renewed one is picked up without a restart.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, anyhow, ensure};
use hearth_model::config::TlsFiles;
use hearth_templates::project::read_text;
use parking_lot::RwLock;
use rustls::ServerConfig;
use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::server::{ClientHello, ResolvesServerCert};
use rustls::sign::CertifiedKey;

const LOOK_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug)]
struct Current(RwLock<Arc<CertifiedKey>>);

impl ResolvesServerCert for Current {
    fn resolve(&self, _: ClientHello<'_>) -> Option<Arc<CertifiedKey>> {
        Some(self.0.read().clone())
    }
}

pub fn server_config(files: &TlsFiles) -> anyhow::Result<ServerConfig> {
    let stamp = changed_at(files);
    let current = Arc::new(Current(RwLock::new(load(files)?)));
    tokio::spawn(follow(files.clone(), stamp, current.clone()));
    let builder = ServerConfig::builder_with_provider(Arc::new(aws_lc_rs::default_provider()));
    Ok(builder.with_safe_default_protocol_versions()?.with_no_client_auth().with_cert_resolver(current))
}

type Stamp = [Option<SystemTime>; 2];

fn changed_at(files: &TlsFiles) -> Stamp {
    [&files.cert, &files.key].map(|path| path.metadata().and_then(|file| file.modified()).ok())
}

async fn follow(files: TlsFiles, mut loaded: Stamp, current: Arc<Current>) {
    let mut seen = loaded;
    loop {
        tokio::time::sleep(LOOK_EVERY).await;
        // The two files are not replaced at one instant, so they must first have rested.
        if std::mem::replace(&mut seen, changed_at(&files)) == seen && std::mem::replace(&mut loaded, seen) != seen {
            match load(&files) {
                Ok(renewed) => {
                    *current.0.write() = renewed;
                    tracing::info!("now using the changed certificate");
                }
                Err(error) => tracing::warn!("the earlier certificate stays in use: {error:#}"),
            }
        }
    }
}

fn load(files: &TlsFiles) -> anyhow::Result<Arc<CertifiedKey>> {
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
