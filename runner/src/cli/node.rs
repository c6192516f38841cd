//! `hearth node`.

use std::time::Duration;

use hearth_engine::setup::progress;
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{Format, columns, plain};

const ASK_EVERY: Duration = Duration::from_millis(500);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the hosts
    #[command(visible_alias = "ls")]
    List(Format),
    /// Send a host's new work elsewhere, and move its sessions; returns once it has none
    Drain {
        /// Its id or its name
        node: String,
        /// How long to wait; the drain goes on after that
        #[arg(long, default_value = "10m", value_parser = humantime::parse_duration)]
        timeout: Duration,
        /// Return at once
        #[arg(long)]
        no_wait: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Let a drained host take work again
    Undrain {
        /// Its id or its name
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
                let began = std::time::Instant::now();
                let mut told = Value::Null;
                while node["state"] == "draining" && !no_wait {
                    let left = &node["sandboxes"];
                    anyhow::ensure!(
                        began.elapsed() < timeout,
                        "it still has {left} sandboxes, and goes on draining; its log says why"
                    );
                    if std::mem::replace(&mut told, left.clone()) != *left {
                        progress(&format!("{left} sandboxes to move; if that stands still, the host's log says why"));
                    }
                    tokio::time::sleep(ASK_EVERY).await;
                    node = client.get(&format!("/v1/nodes/{}", plain(&node["id"]))).await?;
                }
                show(&node, format)
            }
        }
    }
}
