//! `hearth node` lists, drains and undrains the hosts of a cluster.

use std::time::{Duration, Instant};

use hearth_engine::setup::progress;
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{Format, columns, plain};

const POLL_INTERVAL: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the hosts
    #[command(visible_alias = "ls")]
    List(Format),
    /// Stop giving a host new work, move its sandboxes away, and wait until it has none
    Drain {
        /// The host's id or name
        node: String,
        /// How long to wait; the drain continues after the timeout
        #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
        timeout: Duration,
        /// Do not wait for the sandboxes to move
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Let a drained host take work again
    Undrain {
        /// The host's id or name
        node: String,
        #[command(flatten)]
        format: Format,
    },
}

fn show(node: &Value, format: Format) -> anyhow::Result<()> {
    format.show(node, || format!("{} is {}\n", plain(&node["id"]), plain(&node["state"])))
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let list = client.get("/v1/nodes").await?;
                let keys = ["id", "name", "state", "address", "runtime", "sandboxes", "live_sandboxes", "memory"];
                format.show(&list, || columns(&list, keys))
            }
            Self::Undrain { node, format } => {
                show(&client.post(&format!("/v1/nodes/{}/undrain", encoded(&node)), &json!({})).await?, format)
            }
            Self::Drain { node, timeout, no_wait, format } => {
                let mut node: Value = client.post(&format!("/v1/nodes/{}/drain", encoded(&node)), &json!({})).await?;
                if !no_wait {
                    node = wait_until_drained(client, node, timeout).await?;
                }
                show(&node, format)
            }
        }
    }
}

/// Polls a node until it is no longer draining, and reports each change in its number of sandboxes.
async fn wait_until_drained(client: &Client, mut node: Value, timeout: Duration) -> anyhow::Result<Value> {
    let began = Instant::now();
    let mut last_reported = Value::Null;
    while node["state"] == "draining" {
        let left = &node["sandboxes"];
        anyhow::ensure!(
            began.elapsed() < timeout,
            "it still has {left} sandboxes, and goes on draining; its log says why"
        );
        if *left != last_reported {
            progress(&format!("{left} sandboxes to move; if that stands still, the host's log says why"));
            last_reported = left.clone();
        }

        tokio::time::sleep(POLL_INTERVAL).await;
        node = client.get(&format!("/v1/nodes/{}", plain(&node["id"]))).await?;
    }
    Ok(node)
}
