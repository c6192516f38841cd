//! Keeps a certificate from an ACME authority in the data dir, and renews it in time. `acme_order` gets each one.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hearth_engine::data_dir::{self, DataDir};
use hearth_engine::failpoint::hurried;
use hearth_model::clock;
use hearth_model::config::{AcmeSettings, TlsFiles};
use rustls::sign::CertifiedKey;
use tokio::time::{sleep, timeout};
use x509_parser::extensions::GeneralName;

use super::{Certificates, acme_order, files};

/// The wait after a failed order doubles from the first to the last. Let's Encrypt allows five failures an hour.
const FIRST_RETRY: Duration = Duration::from_mins(2);
const LAST_RETRY: Duration = Duration::from_hours(4);
const ORDER_TIMEOUT: Duration = Duration::from_mins(5);
/// The clock is read this often, because it may jump.
const CHECK_EVERY: Duration = Duration::from_mins(1);

/// Loads the stored certificate if there is one, and spawns the task that orders new ones.
pub fn follow(settings: &AcmeSettings, data_dir: &DataDir, certificates: Arc<Certificates>) -> anyhow::Result<()> {
    acme_order::account_builder(settings)?;
    let folder = data_dir.acme();
    data_dir::make_private_folder(&folder).with_context(|| format!("cannot make {}", folder.display()))?;

    let mut renew_at = 0;
    // A missing or damaged file is replaced by the first order.
    if let Ok(stored) = load(&folder) {
        // A certificate from another authority, such as a staging one, serves only until it has been replaced.
        if std::fs::read_to_string(certificate_file(&folder))?.starts_with(&issuer_line(settings)) {
            renew_at = renewal_time(&stored, &settings.names).unwrap_or(0);
        }
        certificates.set_current(stored);
    }
    tokio::spawn(keep_renewed(settings.clone(), folder, certificates, renew_at));
    Ok(())
}

/// Returns the first line of the certificate's file. Readers of PEM skip such text.
fn issuer_line(settings: &AcmeSettings) -> String {
    format!("From {}\n", settings.directory)
}

/// This file holds both the chain and its key, so that one rename replaces both.
fn certificate_file(folder: &Path) -> PathBuf {
    folder.join("certificate.pem")
}

fn load(folder: &Path) -> anyhow::Result<Arc<CertifiedKey>> {
    files::load(&TlsFiles { cert: certificate_file(folder), key: certificate_file(folder) })
}

async fn keep_renewed(settings: AcmeSettings, folder: PathBuf, certificates: Arc<Certificates>, mut renew_at: i64) {
    let names = settings.names.join(", ");
    let mut retry_after = FIRST_RETRY;
    loop {
        if clock::now() < renew_at {
            sleep(hurried(CHECK_EVERY)).await;
            continue;
        }
        tracing::info!("asking {} for a certificate for {names}", settings.directory);
        match renew(&settings, &folder, &certificates).await {
            Ok(next) => {
                tracing::info!("now using a new certificate, which will be renewed at {}", clock::rfc3339(next));
                renew_at = next;
                retry_after = FIRST_RETRY;
                sleep(hurried(CHECK_EVERY)).await;
            }
            Err(error) => {
                let wait = humantime::format_duration(retry_after);
                tracing::warn!("no certificate was issued: {error:#}. The next try is in {wait}");
                sleep(hurried(retry_after)).await;
                retry_after = LAST_RETRY.min(retry_after * 2);
            }
        }
    }
}

/// Orders a certificate, stores it, and puts it to use. Returns when it is due for renewal.
async fn renew(settings: &AcmeSettings, folder: &Path, certificates: &Certificates) -> anyhow::Result<i64> {
    let ordered = timeout(ORDER_TIMEOUT, acme_order::order(settings, folder, certificates)).await;
    certificates.challenges.write().clear();
    let pem = ordered.context("the authority took too long")??;

    data_dir::write_line(&certificate_file(folder), &(issuer_line(settings) + &pem)).context("cannot store it")?;
    let certificate = load(folder)?;
    let renew_at = renewal_time(&certificate, &settings.names).context("it is not for the names that were ordered")?;
    certificates.set_current(certificate);
    Ok(renew_at)
}

/// Returns the time at which two thirds of the certificate's life are over, or `None` if it lacks one of `names`.
fn renewal_time(certificate: &CertifiedKey, names: &[String]) -> Option<i64> {
    let (_, parsed) = x509_parser::parse_x509_certificate(certificate.end_entity_cert().ok()?).ok()?;
    let listed = &parsed.subject_alternative_name().ok()??.value.general_names;
    let has_all_names = names.iter().all(|name| listed.contains(&GeneralName::DNSName(name)));
    let begins = parsed.validity().not_before.timestamp();
    let ends = parsed.validity().not_after.timestamp();
    has_all_names.then(|| (begins + (ends - begins) * 2 / 3) * 1000)
}
