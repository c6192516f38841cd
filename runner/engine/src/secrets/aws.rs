//! Reads the secrets whose names start with `aws-sm:` from AWS Secrets Manager, and assumes an org's role.
//!
//! The server uses its own AWS credentials only to assume the org's role. It never reads a secret with them, so an org
//! can reach only what its role allows. The errors of this module may be shown to the org's sandboxes.

use std::time::Duration;

use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_credential_types::Credentials;
use aws_credential_types::provider::ProvideCredentials;
use aws_sdk_secretsmanager::Client;
use aws_sdk_secretsmanager::error::{DisplayErrorContext, ProvideErrorMetadata, SdkError};
use aws_sdk_secretsmanager::operation::get_secret_value::GetSecretValueError;
use hearth_model::config::is_label;
use moka::future::Cache;
use serde_json::Value;
use tokio::sync::OnceCell;

const TIMEOUT: Duration = Duration::from_secs(15);
const MAX_CLIENTS: u64 = 1000;

/// What one client is set up for.
#[derive(Clone, PartialEq, Eq, Hash)]
struct ClientKey {
    org: String,
    role: String,
    region: String,
}

/// The clients for AWS Secrets Manager.
pub(super) struct SecretsManager {
    /// The server's own credentials and region, which are loaded at the first use.
    server_config: OnceCell<SdkConfig>,
    /// Each client renews its role's session by itself.
    clients: Cache<ClientKey, Client>,
}

impl SecretsManager {
    pub fn new() -> Self {
        Self { server_config: OnceCell::new(), clients: Cache::new(MAX_CLIENTS) }
    }

    /// Returns a secret's value. `reference` is the secret's name or ARN. If `#FIELD` follows, the secret must hold a
    /// JSON object, and that field's value is returned.
    pub async fn read(&self, org: &str, role: &str, reference: &str) -> Result<String, String> {
        match reference.split_once('#') {
            Some((id, field)) => json_field(&self.fetch_with_timeout(org, role, id).await?, field),
            None => self.fetch_with_timeout(org, role, reference).await,
        }
    }

    /// Returns keys of the org's role. `region` must be a single DNS label.
    pub async fn assume_role(&self, org: &str, role: &str, region: &str) -> Result<Credentials, String> {
        let key = ClientKey { org: org.into(), role: role.into(), region: region.into() };
        let assume = async { role_provider(self.server_config().await, &key).await.provide_credentials().await };
        let outcome = tokio::time::timeout(TIMEOUT, Box::pin(assume)).await.map_err(|_| no_answer())?;
        outcome.map_err(|error| log_unusable_role(org, &error))
    }

    async fn server_config(&self) -> &SdkConfig {
        self.server_config.get_or_init(|| aws_config::load_defaults(BehaviorVersion::latest())).await
    }

    async fn fetch_with_timeout(&self, org: &str, role: &str, id: &str) -> Result<String, String> {
        tokio::time::timeout(TIMEOUT, self.fetch(org, role, id)).await.map_err(|_| no_answer())?
    }

    async fn fetch(&self, org: &str, role: &str, id: &str) -> Result<String, String> {
        let config = self.server_config().await;
        let region = region_of(id, config.region().map(Region::as_ref))?;
        let key = ClientKey { org: org.into(), role: role.into(), region: region.into() };
        let client = self.clients.get_with_by_ref(&key, new_client(config, &key)).await;

        match client.get_secret_value().secret_id(id).send().await {
            Ok(secret) => secret.secret_string.ok_or_else(|| "it is binary, and only text can be used".into()),
            Err(error) => Err(describe_failure(org, &error)),
        }
    }
}

/// Returns the region in `id` if that is an ARN, or else the server's own region.
fn region_of<'a>(id: &'a str, server_region: Option<&'a str>) -> Result<&'a str, String> {
    // An ARN is `arn:PARTITION:SERVICE:REGION:...`.
    let arn_region = id.strip_prefix("arn:").and_then(|rest| rest.split(':').nth(2));
    let region = arn_region.or(server_region).ok_or("the server has no AWS_REGION; give the secret's ARN")?;
    // The region becomes part of a host name, so it must not be able to point the client at another domain.
    if !is_label(region) {
        return Err("its ARN names no region".into());
    }
    Ok(region)
}

/// Returns the id by which a role can trust one org, and not the whole server. STS wants at least two characters, and no
/// org's name has a colon.
fn external_id(org: &str) -> String {
    if org.len() < 2 { format!("org:{org}") } else { org.into() }
}

/// Returns the source of keys for the org's role.
async fn role_provider(server_config: &SdkConfig, key: &ClientKey) -> AssumeRoleProvider {
    let builder = AssumeRoleProvider::builder(&key.role).external_id(external_id(&key.org)).session_name("hearth");
    builder.configure(server_config).region(Region::new(key.region.clone())).build().await
}

/// Returns a client that acts under the org's role.
async fn new_client(server_config: &SdkConfig, key: &ClientKey) -> Client {
    let credentials = role_provider(server_config, key).await;
    let config = aws_sdk_secretsmanager::config::Builder::from(server_config);
    Client::from_conf(config.region(Region::new(key.region.clone())).credentials_provider(credentials).build())
}

/// Returns a description of a failed request that is safe to show to the org.
fn describe_failure(org: &str, error: &SdkError<GetSecretValueError>) -> String {
    if let Some(code) = error.code() {
        return format!("AWS answered {code}");
    }
    // The error quotes a response that could not be parsed, which may hold the secret. So it is not even logged.
    if error.raw_response().is_some() {
        return "AWS's answer could not be read".into();
    }
    log_unusable_role(org, error)
}

fn no_answer() -> String {
    format!("AWS did not answer within {} s", TIMEOUT.as_secs())
}

/// Logs an error, which may describe the server's own credentials. Returns a text that is safe to show to the org.
fn log_unusable_role(org: &str, error: &impl std::error::Error) -> String {
    tracing::warn!(org, "an org's role in AWS could not be used: {}", DisplayErrorContext(error));
    "the org's `aws_role` could not be assumed, or AWS not be reached; the server's log says why".into()
}

fn json_field(json: &str, field: &str) -> Result<String, String> {
    match serde_json::from_str::<Value>(json).unwrap_or_default().get(field) {
        Some(Value::String(value)) => Ok(value.clone()),
        _ => Err(format!("it is not a JSON object with text under {field:?}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_one_letter_orgs_external_id_is_lengthened() {
        assert_eq!(["a", "ab"].map(external_id), ["org:a", "ab"]);
    }

    #[test]
    fn an_arns_region_overrides_the_servers() {
        assert_eq!(region_of("arn:aws:secretsmanager:eu-west-1:1:secret:a", Some("us-east-1")), Ok("eu-west-1"));
        assert_eq!(region_of("a", Some("us-east-1")), Ok("us-east-1"));
    }

    #[test]
    fn a_region_must_be_a_single_dns_label() {
        assert!(region_of("arn:aws:secretsmanager:example.com/:1:secret:a", Some("us-east-1")).is_err());
    }

    #[test]
    fn a_field_must_be_a_string_in_a_json_object() {
        assert_eq!(json_field(r#"{"a": "b"}"#, "a").unwrap(), "b");
        for json in [r#"{"a": 1}"#, "{}", "plain"] {
            assert!(json_field(json, "a").is_err(), "{json}");
        }
    }
}
