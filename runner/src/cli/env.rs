//! `hearth env` prints the environment variables that point another client at this server.

use anyhow::Context;
use hearth_engine::keys;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Client;
use super::output::{Format, plain};

/// AWS's SDKs need a region, and the server accepts any.
const AWS_REGION: &str = "us-east-1";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the variables for E2B's SDKs: eval "$(hearth env e2b)"
    E2b(Format),
    /// Print the variables with which AWS's SDKs invoke Lambda handlers: eval "$(hearth env aws)"
    Aws(Format),
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let (format, variables) = match self {
            Self::E2b(format) => (format, e2b_variables(client).await?),
            Self::Aws(format) => (format, aws_variables(client).await?),
        };
        let export_line = |(name, value): (&String, &Value)| {
            format!("export {name}={}\n", shlex::try_quote(&plain(value)).unwrap_or_default())
        };
        format.show(&variables, || variables.as_object().into_iter().flatten().map(export_line).collect())
    }
}

/// Returns the URL at which this machine reaches the server. `answer` has the server's own `url`.
fn server_url(client: &Client, answer: &Value) -> String {
    client.remote_url().map_or_else(|| plain(&answer["url"]), str::to_owned)
}

async fn e2b_variables(client: &Client) -> anyhow::Result<Value> {
    let url = server_url(client, &client.get("/v1/address").await?);

    // E2B's SDKs get the same key with E2B's prefix, which the server accepts too.
    let key = client.key()?;
    let digits = key.strip_prefix(keys::PREFIX).context("HEARTH_API_KEY is not a key of Hearth's")?;
    let key = format!("{}{digits}", keys::E2B_PREFIX);
    Ok(json!({"E2B_API_KEY": key, "E2B_API_URL": url, "E2B_SANDBOX_URL": url}))
}

async fn aws_variables(client: &Client) -> anyhow::Result<Value> {
    // The control socket needs no key, but the credentials must come from one.
    let request = client.request(Method::GET, "/v1/aws-credentials").bearer_auth(client.key()?);
    let credentials: Value = client.json(request).await?;
    Ok(json!({
        "AWS_ENDPOINT_URL_LAMBDA": server_url(client, &credentials),
        "AWS_ACCESS_KEY_ID": credentials["access_key_id"],
        "AWS_SECRET_ACCESS_KEY": credentials["secret_access_key"],
        "AWS_DEFAULT_REGION": AWS_REGION,
        "AWS_REGION": AWS_REGION,
    }))
}
