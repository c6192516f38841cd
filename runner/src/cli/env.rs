//! `hearth env` prints the environment variables that point another client at this server.

use anyhow::Context;
use hearth_engine::keys;
use serde_json::{Value, json};

use super::client::Client;
use super::output::{Format, plain};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the variables for E2B's SDKs: eval "$(hearth env e2b)"
    E2b(Format),
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let Self::E2b(format) = self;
        let address = client.get::<Value>("/v1/address").await?;
        let url = match client.remote_url() {
            Some(url) => url.to_owned(),
            None => plain(&address["url"]),
        };

        // E2B's SDKs get the same key with E2B's prefix, which the server accepts too.
        let key = client.key()?;
        let digits = key.strip_prefix(keys::PREFIX).context("HEARTH_API_KEY is not a key of Hearth's")?;
        let key = format!("{}{digits}", keys::E2B_PREFIX);

        let variables = json!({"E2B_API_KEY": key, "E2B_API_URL": url, "E2B_SANDBOX_URL": url});
        let export_line = |(name, value): (&String, &Value)| {
            format!("export {name}={}\n", shlex::try_quote(&plain(value)).unwrap_or_default())
        };
        format.show(&variables, || variables.as_object().into_iter().flatten().map(export_line).collect())
    }
}
