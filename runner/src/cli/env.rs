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
    E2b {
        /// Print the server's URL even if it has a domain and TLS, as for a certificate that is not a wildcard
        #[arg(long)]
        urls: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Print the variables with which AWS's SDKs invoke Lambda handlers: eval "$(hearth env aws)"
    Aws(Format),
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let (format, variables) = match self {
            Self::E2b { urls, format } => (format, e2b_variables(client, urls).await?),
            Self::Aws(format) => (format, aws_variables(client).await?),
        };
        let export_line = |(name, value): (&String, &Value)| match value {
            Value::Null => format!("unset {name}\n"),
            value => format!("export {name}={}\n", shlex::try_quote(&plain(value)).unwrap_or_default()),
        };
        format.show(&variables, || variables.as_object().into_iter().flatten().map(export_line).collect())
    }
}

/// Returns the URL at which this machine reaches the server. `answer` has the server's own `url`.
fn server_url(client: &Client, answer: &Value) -> String {
    client.remote_url().map_or_else(|| plain(&answer["url"]), str::to_owned)
}

/// Returns the value for `E2B_DOMAIN`, if `url` shows that this machine reaches the server's `domain` over TLS.
fn e2b_domain(url: &str, domain: &str) -> Option<String> {
    let url = reqwest::Url::parse(url).ok().filter(|url| url.scheme() == "https" && url.path() == "/")?;
    let host = url.host_str()?;
    let port = url.port().map(|port| format!(":{port}")).unwrap_or_default();
    (host == domain || host.strip_prefix("api.") == Some(domain)).then(|| format!("{domain}{port}"))
}

async fn e2b_variables(client: &Client, wants_urls: bool) -> anyhow::Result<Value> {
    let address = client.get("/v1/address").await?;
    let url = server_url(client, &address);

    // E2B's SDKs get the same key with E2B's prefix, which the server accepts too.
    let key = client.key()?;
    let digits = key.strip_prefix(keys::PREFIX).context("HEARTH_API_KEY is not a key of Hearth's")?;
    let key = format!("{}{digits}", keys::E2B_PREFIX);
    Ok(match e2b_domain(&url, &plain(&address["domain"])).filter(|_| !wants_urls) {
        // The URLs would override the domain, so any that the shell has are removed.
        Some(domain) => json!({"E2B_API_KEY": key, "E2B_DOMAIN": domain, "E2B_API_URL": null, "E2B_SANDBOX_URL": null}),
        None => json!({"E2B_API_KEY": key, "E2B_API_URL": url, "E2B_SANDBOX_URL": url}),
    })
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_domain_has_its_port_unless_that_is_443() {
        assert_eq!(e2b_domain("https://api.fn.test:443", "fn.test").unwrap(), "fn.test");
        assert_eq!(e2b_domain("https://fn.test:8443", "fn.test").unwrap(), "fn.test:8443");
    }

    #[test]
    fn a_url_without_tls_or_outside_the_domain_gives_no_domain() {
        assert_eq!(e2b_domain("http://api.fn.test", "fn.test"), None);
        assert_eq!(e2b_domain("https://tunnel.test", "fn.test"), None);
    }
}
