//! `aws-sm:` references. They are read only under the org's role, and never with the server's own rights.

use std::time::Duration;

use aws_config::sts::AssumeRoleProvider;
use aws_config::{BehaviorVersion, Region, SdkConfig};
use aws_sdk_secretsmanager::Client;
use aws_sdk_secretsmanager::error::{DisplayErrorContext, ProvideErrorMetadata};
use moka::future::Cache;
use serde_json::Value;
use tokio::sync::OnceCell;

const DEADLINE: Duration = Duration::from_secs(15);
const MAX_CLIENTS: u64 = 1000;

pub struct Aws {
    own: OnceCell<SdkConfig>,
    /// By org, role and region. Each renews its role's session by itself.
    clients: Cache<(String, String, String), Client>,
}

impl Aws {
    pub fn new() -> Self {
        Self { own: OnceCell::new(), clients: Cache::new(MAX_CLIENTS) }
    }

    /// `reference` is a name or an ARN, and then perhaps `#` and a key of the JSON object that the secret holds.
    pub async fn read(&self, org: &str, role: &str, reference: &str) -> Result<String, String> {
        let (id, key) = reference.split_once('#').map_or((reference, None), |(id, key)| (id, Some(key)));
        let text = tokio::time::timeout(DEADLINE, self.fetch(org, role, id)).await;
        let text = text.map_err(|_| format!("AWS did not answer within {} s", DEADLINE.as_secs()))??;
        let Some(key) = key else { return Ok(text) };
        match serde_json::from_str::<Value>(&text).unwrap_or_default().get(key) {
            Some(Value::String(value)) => Ok(value.clone()),
            _ => Err(format!("it is not a JSON object with text under {key:?}")),
        }
    }

    async fn fetch(&self, org: &str, role: &str, id: &str) -> Result<String, String> {
        let own = self.own.get_or_init(|| aws_config::load_defaults(BehaviorVersion::latest())).await;
        let in_arn = id.strip_prefix("arn:").and_then(|rest| rest.split(':').nth(2));
        let region =
            in_arn.or(own.region().map(Region::as_ref)).ok_or("the server has no AWS_REGION; give the secret's ARN")?;
        // It becomes part of a host's name.
        if !hearth_model::config::is_label(region) {
            return Err("its ARN names no region".into());
        }
        let connect = async {
            let region = Region::new(region.to_owned());
            let assumed = AssumeRoleProvider::builder(role).external_id(org).session_name("hearth");
            let assumed = assumed.configure(own).region(region.clone()).build().await;
            Client::from_conf(
                aws_sdk_secretsmanager::config::Builder::from(own).region(region).credentials_provider(assumed).build(),
            )
        };
        let client = self.clients.get_with((org.into(), role.into(), region.into()), connect).await;
        match client.get_secret_value().secret_id(id).send().await {
            Ok(found) => found.secret_string.ok_or_else(|| "it is binary, and only text can be used".into()),
            Err(ref error) if let Some(code) = error.code() => Err(format!("AWS answered {code}")),
            // A response that cannot be parsed is quoted in the error, so only failures before any response are shown.
            Err(error) if error.raw_response().is_some() => Err("AWS's answer could not be read".into()),
            Err(error) => {
                tracing::warn!(org, "an org's role in AWS could not be used: {}", DisplayErrorContext(&error));
                Err("the org's `aws_role` could not be assumed, or AWS not be reached; the server's log says why"
                    .into())
            }
        }
    }
}
