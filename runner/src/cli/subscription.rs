//! `hearth subscription` sends an org's events to URLs.

use hearth_engine::setup::progress;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{Format, columns, fields, plain, print};

#[derive(clap::Subcommand)]
pub enum Command {
    /// Send the org's events to a URL, or change a subscription
    Set {
        /// The subscription's name
        name: String,
        /// Where the events are posted
        url: String,
        /// Send only events of this type; may be repeated [default: all]
        #[arg(long = "event", value_name = "TYPE", value_delimiter = ',', value_parser = [
            "sandbox.suspended", "sandbox.woken", "sandbox.lost", "sandbox.deleted", "invocation.failed", "function.deployed",
        ])]
        events: Option<Vec<String>>,
        /// Sign the events with this secret [default: the one that `hearth callback-secret` prints]
        #[arg(long, value_name = "NAME")]
        secret: Option<String>,
        #[command(flatten)]
        format: Format,
    },
    /// List the subscriptions, and count their undelivered events
    #[command(visible_alias = "ls")]
    List(Format),
    /// Send a subscription's undelivered events now, including those that have failed
    Retry {
        /// The subscription's name
        name: String,
    },
    /// Delete a subscription, with its undelivered events
    Rm {
        /// The subscription's name
        name: String,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let route = |name: &str| format!("/v1/subscriptions/{}", encoded(name));
        match self {
            Self::Set { name, url, events, secret, format } => {
                let body = json!({"url": url, "events": events, "secret": secret});
                let set: Value = client.json(client.request(Method::PUT, &route(&name)).body(body.to_string())).await?;
                format.show(&set, || fields(&set))
            }
            Self::List(format) => {
                let list = client.get("/v1/subscriptions").await?;
                format.show(&list, || columns(&list, ["name", "url", "pending", "failed", "error"]))
            }
            Self::Retry { name } => {
                client.post(&format!("{}/retry", route(&name)), &json!({})).await?;
                progress(&format!("the undelivered events of {name} are being sent"));
                Ok(())
            }
            Self::Rm { name } => client.delete(&route(&name)).await,
        }
    }
}

/// Prints the secret that signs the org's callbacks and events by default.
pub async fn print_callback_secret(client: &Client) -> anyhow::Result<()> {
    let secret: Value = client.get("/v1/callback-secret").await?;
    print(format!("{}\n", plain(&secret["value"])))
}
