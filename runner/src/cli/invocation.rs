//! `hearth invocation`.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use hearth_engine::setup::progress;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::function_name;
use super::output::{Format, columns, fields, harmless, plain};

const LOOK_EVERY: Duration = Duration::from_millis(250);
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List asynchronous calls, webhook deliveries and ticks, the newest first
    #[command(visible_alias = "ls")]
    List {
        #[arg(value_parser = function_name)]
        function: Option<String>,
        #[arg(long, value_parser = ["queued", "running", "succeeded", "failed"])]
        state: Option<String>,
        /// Show up to this many
        #[arg(short = 'n', long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Show one, with its request and its last response
    Show {
        id: String,
        /// Wait until it has ended, and exit with 1 if it has failed
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Queue failed ones again, or try waiting ones now
    Retry(Which),
    /// Delete some that are not running
    Rm(Which),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Which {
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// All of this function's that have failed
    #[arg(long, value_name = "FUNCTION", value_parser = function_name)]
    failed: Option<String>,
}

fn route(id: &str) -> String {
    format!("/v1/invocations/{}", encoded(id))
}

/// `filter` is empty or ends in `&`. `keep` takes what is wanted of each.
async fn newest<T>(
    client: &Client,
    filter: &str,
    limit: usize,
    keep: fn(&Value) -> T,
) -> anyhow::Result<(Vec<T>, String)> {
    let mut items = Vec::new();
    let mut after = String::new();
    loop {
        let size = (limit - items.len()).min(1000);
        let page: Value =
            client.get(&format!("/v1/invocations?{filter}limit={size}&after={}", encoded(&after))).await?;
        items.extend(page["items"].as_array().into_iter().flatten().map(keep));
        after = page["next"].as_str().unwrap_or_default().into();
        if after.is_empty() || items.len() >= limit {
            return Ok((items, after));
        }
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List { function, state, limit, format } => {
                let filters = [("function", function), ("state", state)].into_iter();
                let filter: String = filters.filter_map(|(key, value)| Some(format!("{key}={}&", value?))).collect();
                let (items, next) = newest(client, &filter, limit as usize, Value::clone).await?;
                let list = json!({"items": items, "next": Some(&next).filter(|next| !next.is_empty())});
                let keys = ["id", "function", "trigger", "state", "attempts", "created_at", "session", "error"];
                format.show(&list, || columns(&list, keys))?;
                if !next.is_empty() && !format.json {
                    progress("there are older ones; raise -n");
                }
                Ok(())
            }
            Self::Show { id, wait, format } => {
                let mut shown: Value = client.get(&route(&id)).await?;
                let mut heard = Instant::now();
                while wait && shown["ended_at"].is_null() {
                    tokio::time::sleep(LOOK_EVERY).await;
                    match client.get(&route(&id)).await {
                        Ok(now) => (shown, heard) = (now, Instant::now()),
                        Err(error) if heard.elapsed() > RESTART_TIMEOUT => {
                            return Err(error.context("its end is not known"));
                        }
                        Err(_) => {}
                    }
                }
                format.show(&shown, || details(shown.clone()))?;
                ensure!(!wait || shown["state"] != "failed", "it has failed: {}", plain(&shown["error"]));
                Ok(())
            }
            Self::Retry(which) => which.each(client, Method::POST, "/retry", "queued").await,
            Self::Rm(which) => which.each(client, Method::DELETE, "", "removed").await,
        }
    }
}

impl Which {
    /// The oldest first, so that a session gets them in their order. It goes on past a refusal.
    async fn each(mut self, client: &Client, method: Method, action: &str, done: &str) -> anyhow::Result<()> {
        if let Some(word) = self.ids.iter().find(|id| !id.starts_with("inv-")) {
            bail!(
                "{word:?} is not an invocation's id; for all of a function's that have failed, give `--failed FUNCTION`"
            );
        }
        if let Some(function) = &self.failed {
            let filter = format!("function={function}&state=failed&");
            self.ids = newest(client, &filter, usize::MAX, |item| plain(&item["id"])).await?.0;
            self.ids.reverse();
            self.ids.is_empty().then(|| progress(&format!("{function} has no failed invocation")));
        }
        let mut refused = 0;
        for id in &self.ids {
            match client.json::<Value>(client.request(method.clone(), &(route(id) + action))).await {
                Ok(it) if it["waits_for"].is_string() => {
                    progress(&format!("{id} waits for {}, which is before it in its session", plain(&it["waits_for"])));
                }
                Ok(_) => progress(&format!("{done} {id}")),
                Err(error) if self.ids.len() == 1 => return Err(error),
                Err(error) => {
                    progress(&harmless(&format!("{id}: {error:#}")));
                    refused += 1;
                }
            }
        }
        ensure!(refused == 0, "{refused} of {} were not {done}", self.ids.len());
        Ok(())
    }
}

fn details(mut shown: Value) -> String {
    let messages = ["request", "response"].map(|kind| (kind, shown[kind].take()));
    shown.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    let mut text = fields(&shown);
    for (kind, message) in messages.iter().filter(|(_, message)| message.is_object()) {
        let line = ["method", "path", "status"].iter().filter_map(|key| message.get(key)).map(plain);
        text += &format!("\n{kind}: {}\n", line.collect::<Vec<_>>().join(" "));
        for (name, values) in message["headers"].as_object().into_iter().flatten() {
            for value in values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice) {
                text += &format!("{name}: {}\n", plain(value));
            }
        }
        text += &match message["body"].as_str().unwrap_or_default() {
            "" => String::new(),
            _ if message["encoding"] == "base64" => {
                format!("\n({} bytes that are not text; --json has them)\n", message["bytes"])
            }
            body if message["truncated"] == true => {
                format!("\n{body}\n(cut short; it had {} bytes)\n", message["bytes"])
            }
            body => format!("\n{}\n", body.trim_end()),
        };
    }
    text
}
