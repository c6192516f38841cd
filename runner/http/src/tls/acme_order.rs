//! Orders one certificate from an ACME authority. The front door answers the authority's TLS-ALPN-01 challenges.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, bail};
use hearth_engine::data_dir;
use hearth_model::config::AcmeSettings;
use instant_acme::{
    Account, AccountBuilder, AuthorizationStatus, ChallengeType, Identifier, NewAccount, NewOrder, Order, OrderStatus,
    RetryPolicy,
};
use rcgen::{CertificateParams, CustomExtension, KeyPair};
use rustls::crypto::aws_lc_rs::sign::any_supported_type;
use rustls::pki_types::PrivateKeyDer;
use rustls::sign::CertifiedKey;
use sha2::{Digest, Sha256};

use super::Certificates;

const POLLING: RetryPolicy = RetryPolicy::new().timeout(Duration::from_mins(2));

/// Returns a new certificate chain and its private key, as PEM. The account is kept in `folder`.
pub async fn order(settings: &AcmeSettings, folder: &Path, certificates: &Certificates) -> anyhow::Result<String> {
    // Each authority has an account of its own.
    let account_file = folder.join(format!("account-{}.json", hex::encode(&Sha256::digest(&settings.directory)[..8])));
    let account = open_account(settings, &account_file).await?;
    let identifiers: Vec<_> = settings.names.iter().cloned().map(Identifier::Dns).collect();
    let mut order = account.new_order(&NewOrder::new(&identifiers)).await?;

    begin_challenges(&mut order, certificates).await?;
    if !matches!(order.poll_ready(&POLLING).await, Ok(OrderStatus::Ready)) {
        bail!("{}. Each name must lead to this server on port 443", explain_failure(&mut order).await?);
    }
    let key = order.finalize().await?;
    let chain = order.poll_certificate(&POLLING).await?;
    Ok(format!("{}\n{key}", chain.trim_end()))
}

/// Returns a client of the authority. This fails if `tls.acme.ca` cannot be used.
pub fn account_builder(settings: &AcmeSettings) -> anyhow::Result<AccountBuilder> {
    // The client takes its cryptography from the process's default, which may have been installed already.
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let Some(ca) = &settings.ca else { return Ok(Account::builder()?) };
    Account::builder_with_root(ca).with_context(|| format!("`tls.acme.ca`: {} is not a PEM certificate", ca.display()))
}

/// Returns the account in `file`. If there is no such file, this registers an account and stores it there.
async fn open_account(settings: &AcmeSettings, file: &Path) -> anyhow::Result<Account> {
    let builder = account_builder(settings)?;
    if file.exists() {
        let open =
            async { anyhow::Ok(builder.from_credentials(serde_json::from_slice(&std::fs::read(file)?)?).await?) };
        return open.await.with_context(|| format!("cannot use the account in {}", file.display()));
    }

    let contact = settings.email.as_ref().map(|email| format!("mailto:{email}"));
    let contact = contact.as_deref();
    let new = NewAccount { contact: contact.as_slice(), terms_of_service_agreed: true, only_return_existing: false };
    let (account, credentials) = builder.create(&new, settings.directory.clone(), None).await.map_err(|error| {
        let advice = match error {
            instant_acme::Error::Api(_) => "the authority has refused to make an account",
            _ => "cannot use `tls.acme.directory`; check that URL, and set `tls.acme.ca` if the authority is private",
        };
        anyhow::Error::from(error).context(advice)
    })?;
    data_dir::write_line(file, &serde_json::to_string(&credentials)?)?;
    Ok(account)
}

/// Prepares the answer for each name that the authority wants to check, and then asks it to.
async fn begin_challenges(order: &mut Order, certificates: &Certificates) -> anyhow::Result<()> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        if authorization.status != AuthorizationStatus::Pending {
            continue;
        }
        let mut challenge =
            authorization.challenge(ChallengeType::TlsAlpn01).context("the authority does not offer TLS-ALPN-01")?;
        let name = challenge.identifier().to_string();
        let answer = challenge_certificate(&name, challenge.key_authorization().digest().as_ref())?;
        certificates.challenges.write().insert(name, Arc::new(answer));
        challenge.set_ready().await?;
    }
    Ok(())
}

fn challenge_certificate(name: &str, digest: &[u8]) -> anyhow::Result<CertifiedKey> {
    let key = KeyPair::generate()?;
    let mut parameters = CertificateParams::new([name.to_owned()])?;
    parameters.custom_extensions.push(CustomExtension::new_acme_identifier(digest));
    let certificate = parameters.self_signed(&key)?;
    // `CertifiedKey::from_der` would refuse the challenge's extension, which is critical.
    let signer = any_supported_type(&PrivateKeyDer::Pkcs8(key.serialize_der().into()))?;
    Ok(CertifiedKey::new(vec![certificate.der().clone()], signer))
}

/// Returns what the authority says about the first name whose check failed.
async fn explain_failure(order: &mut Order) -> anyhow::Result<String> {
    let mut authorizations = order.authorizations();
    while let Some(authorization) = authorizations.next().await {
        let mut authorization = authorization?;
        let state = authorization.refresh().await?;
        if let Some(problem) = state.challenges.iter().find_map(|challenge| challenge.error.as_ref()) {
            return Ok(format!("the check of {} failed: {problem}", state.identifier()));
        }
    }
    Ok("the authority did not finish its checks".into())
}
