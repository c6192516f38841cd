//! `hearth invocation` lists, shows, retries and deletes queued invocations.

use std::time::{Duration, Instant};

use anyhow::{bail, ensure};
use hearth_engine::setup::progress;
use reqwest::Method;
use serde_json::{Value, json};

use super::args::function_name;
use super::client::{Client, encoded, query_prefix};
use super::output::{Format, columns, escape_controls, fields, items, plain};

const POLL_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PAGE_SIZE: usize = 1000;
/// How long `--wait` tolerates a server that does not answer, as during a restart.
const RESTART_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(clap::Subcommand)]
pub enum Command {
    /// List asynchronous calls, webhook deliveries and scheduled calls, newest first
    #[command(visible_alias = "ls")]
    List {
        /// List only this function's invocations
        #[arg(value_parser = function_name)]
        function: Option<String>,
        /// List only the invocations in this state
        #[arg(long, value_parser = ["delayed", "queued", "running", "succeeded", "failed"])]
        state: Option<String>,
        /// Show at most this many invocations
        #[arg(short = 'n', long, default_value_t = 50, value_parser = clap::value_parser!(u32).range(1..))]
        limit: u32,
        #[command(flatten)]
        format: Format,
    },
    /// Show an invocation, with its request and its last response
    Show {
        /// The invocation's id
        id: String,
        /// Wait until the invocation has ended, and exit with 1 if it has failed
        #[arg(long)]
        wait: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Queue failed invocations again, run waiting ones now, or send a callback again
    Retry(Selection),
    /// Delete invocations that are not running, which cancels delayed calls
    Rm(Selection),
}

#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Selection {
    /// The invocations' ids
    #[arg(value_name = "ID")]
    ids: Vec<String>,
    /// Select all failed invocations of this function
    #[arg(long, value_name = "FUNCTION", value_parser = function_name)]
    failed: Option<String>,
}

fn route(id: &str) -> String {
    format!("/v1/invocations/{}", encoded(id))
}

/// Fetches up to `limit` invocations, newest first, and keeps what `extract` returns for each. Also returns the cursor
/// of the next page, which is empty after the last page. `filter` must be empty or end in `&`.
async fn fetch_newest<T>(
    client: &Client,
    filter: &str,
    limit: usize,
    extract: fn(&Value) -> T,
) -> anyhow::Result<(Vec<T>, String)> {
    let mut found = Vec::new();
    let mut after = String::new();
    loop {
        let size = (limit - found.len()).min(MAX_PAGE_SIZE);
        let page: Value =
            client.get(&format!("/v1/invocations?{filter}limit={size}&after={}", encoded(&after))).await?;
        found.extend(items(&page).iter().map(extract));
        after = page["next"].as_str().unwrap_or_default().into();
        if after.is_empty() || found.len() >= limit {
            return Ok((found, after));
        }
    }
}

/// Polls an invocation until it has ended, and returns it.
async fn wait_until_ended(client: &Client, id: &str) -> anyhow::Result<Value> {
    let mut invocation: Value = client.get(&route(id)).await?;
    let mut last_answer = Instant::now();
    while invocation["ended_at"].is_null() {
        tokio::time::sleep(POLL_INTERVAL).await;
        match client.get(&route(id)).await {
            Ok(latest) => {
                invocation = latest;
                last_answer = Instant::now();
            }
            Err(error) if last_answer.elapsed() > RESTART_TIMEOUT => return Err(error.context("its end is not known")),
            Err(_) => {}
        }
    }
    Ok(invocation)
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List { function, state, limit, format } => {
                let filter = query_prefix(&[("function", &function), ("state", &state)]);
                let (items, next) = fetch_newest(client, &filter, limit as usize, Value::clone).await?;
                let list = json!({"items": items, "next": Some(&next).filter(|next| !next.is_empty())});
                let keys =
                    ["id", "function", "trigger", "state", "attempts", "created_at", "due_at", "session", "error"];
                format.show(&list, || columns(&with_callback_errors(&list), keys))?;
                if !next.is_empty() && !format.json {
                    progress("there are older ones; raise -n");
                }
                Ok(())
            }
            Self::Show { id, wait, format } => {
                let shown = if wait { wait_until_ended(client, &id).await? } else { client.get(&route(&id)).await? };
                format.show(&shown, || details(shown.clone()))?;
                ensure!(!wait || shown["state"] != "failed", "it has failed: {}", plain(&shown["error"]));
                Ok(())
            }
            Self::Retry(selection) => selection.send_for_each(client, Method::POST, "/retry", "queued").await,
            Self::Rm(selection) => {
                let no_action = "";
                selection.send_for_each(client, Method::DELETE, no_action, "removed").await
            }
        }
    }
}

impl Selection {
    /// Sends a request for each selected invocation, and carries on if one is refused. `action` is appended to the
    /// route, and `done` is the word that reports success.
    async fn send_for_each(mut self, client: &Client, method: Method, action: &str, done: &str) -> anyhow::Result<()> {
        if let Some(word) = self.ids.iter().find(|id| !id.starts_with("inv-")) {
            bail!(
                "{word:?} is not an invocation's id; for all of a function's that have failed, give `--failed FUNCTION`"
            );
        }

        if let Some(function) = &self.failed {
            let filter = format!("function={function}&state=failed&");
            self.ids = fetch_newest(client, &filter, usize::MAX, |item| plain(&item["id"])).await?.0;
            // The oldest goes first, so that a session's invocations keep their order.
            self.ids.reverse();
            if self.ids.is_empty() {
                progress(&format!("{function} has no failed invocation"));
            }
        }

        let mut refused = 0;
        for id in &self.ids {
            match client.json::<Value>(client.request(method.clone(), &(route(id) + action))).await {
                Ok(invocation) if invocation["waits_for"].is_string() => {
                    let earlier = plain(&invocation["waits_for"]);
                    progress(&format!("{id} waits for {earlier}, which is before it in its session"));
                }
                Ok(_) => progress(&format!("{done} {id}")),
                Err(error) if self.ids.len() == 1 => return Err(error),
                Err(error) => {
                    progress(&escape_controls(&format!("{id}: {error:#}")));
                    refused += 1;
                }
            }
        }
        ensure!(refused == 0, "{refused} of {} were not {done}", self.ids.len());
        Ok(())
    }
}

/// Returns a list in which an invocation that has no error of its own shows that of its callback.
fn with_callback_errors(list: &Value) -> Value {
    let mut list = list.clone();
    for invocation in list["items"].as_array_mut().into_iter().flatten() {
        if invocation["error"].is_null()
            && let Some(error) = invocation["callback"]["error"].as_str()
        {
            invocation["error"] = format!("its callback: {error}").into();
        }
    }
    list
}

/// Formats an invocation's fields, followed by its request and its response.
fn details(mut invocation: Value) -> String {
    let request = invocation["request"].take();
    let response = invocation["response"].take();
    for pointer in ["/callback", ""] {
        if let Some(object) = invocation.pointer_mut(pointer).and_then(Value::as_object_mut) {
            object.retain(|_, value| !value.is_null());
        }
    }
    fields(&invocation) + &describe_message("request", &request) + &describe_message("response", &response)
}

/// Formats a request or a response much as it looks in HTTP. A missing message gives no text.
fn describe_message(heading: &str, message: &Value) -> String {
    if !message.is_object() {
        return String::new();
    }

    let first_line: Vec<_> =
        ["method", "path", "status"].iter().filter_map(|key| message.get(key)).map(plain).collect();
    let mut text = format!("\n{heading}: {}\n", first_line.join(" "));
    for (name, values) in message["headers"].as_object().into_iter().flatten() {
        // A repeated header is an array.
        for value in values.as_array().map_or(std::slice::from_ref(values), Vec::as_slice) {
            text += &format!("{name}: {}\n", plain(value));
        }
    }

    let bytes = &message["bytes"];
    text += &match message["body"].as_str().unwrap_or_default() {
        "" => String::new(),
        _ if message["encoding"] == "base64" => format!("\n({bytes} bytes that are not text; --json has them)\n"),
        body if message["truncated"] == true => format!("\n{body}\n(cut short; it had {bytes} bytes)\n"),
        body => format!("\n{}\n", body.trim_end()),
    };
    text
}
