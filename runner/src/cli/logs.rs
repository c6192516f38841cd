//! `hearth logs`.

use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::setup::progress;
use hearth_engine::telemetry::logs::{Entry, Page};

use super::client::{Client, encoded};
use super::function_name;
use super::output::{Format, harmless, plain, print};

const POLL_EVERY: Duration = Duration::from_millis(200);
const PAGE: usize = 1000;

#[derive(clap::Args)]
pub struct Logs {
    /// The function; leave it out with --egress for sandboxes that have none
    #[arg(value_parser = function_name, required_unless_present = "egress")]
    name: Option<String>,
    /// Show the gateway's decisions
    #[arg(long)]
    egress: bool,
    /// Keep printing new lines
    #[arg(short, long)]
    follow: bool,
    /// Only the last N lines [default: all that are kept]
    #[arg(short = 'n', long, value_name = "N", value_parser = clap::value_parser!(u16).range(..=10_000))]
    lines: Option<u16>,
    /// Only lines since a UTC time, or a duration ago such as 10m
    #[arg(long, value_name = "WHEN")]
    since: Option<String>,
    /// Only this sandbox's lines: its id, or FUNCTION/SESSION
    #[arg(long, value_name = "ID")]
    sandbox: Option<String>,
    #[command(flatten)]
    format: Format,
}

/// Each keeps a log of its own.
struct Host {
    /// For its next page.
    range: String,
    waiting: VecDeque<Entry>,
    has_more: bool,
}

impl Logs {
    pub async fn run(mut self, client: &Client) -> anyhow::Result<()> {
        if let Some(session) = self.sandbox.as_mut().filter(|sandbox| sandbox.contains('/')) {
            *session = super::sandbox::route(client, session).await?.rsplit('/').take(1).collect();
        }
        let function = self.name.as_ref().map(|name| format!("/functions/{name}")).unwrap_or_default();
        let mut target = format!("/v1{function}/{}?", if self.egress { "egress" } else { "logs" });
        for (name, value) in [("since", &self.since), ("sandbox", &self.sandbox)] {
            target.extend(value.iter().map(|value| format!("{name}={}&", encoded(value))));
        }
        let first = self.lines.map_or(format!("after=0&limit={PAGE}"), |count| format!("limit={count}"));
        let mut hosts = BTreeMap::new();
        let mut is_first_round = true;
        loop {
            let listed = client.get::<Page>(&format!("{target}limit=0")).await?.nodes;
            let listed = if listed.is_empty() { vec![String::new()] } else { listed };
            hosts.retain(|node, _| listed.contains(node));
            for node in listed {
                let range = if is_first_round { first.clone() } else { format!("after=0&limit={PAGE}") };
                hosts.entry(node).or_insert(Host { range, waiting: VecDeque::new(), has_more: true });
            }
            self.print_round(client, &target, &mut hosts, is_first_round).await?;
            if !self.follow {
                return Ok(());
            }
            is_first_round = false;
            tokio::time::sleep(POLL_EVERY).await;
        }
    }

    /// Prints what each host has now, merged by time.
    async fn print_round(
        &self,
        client: &Client,
        target: &str,
        hosts: &mut BTreeMap<String, Host>,
        is_first: bool,
    ) -> anyhow::Result<()> {
        let last_lines = self.lines.filter(|_| is_first).map(usize::from);
        let is_alone = hosts.len() == 1;
        hosts.values_mut().for_each(|host| host.has_more = true);
        while hosts.values().any(|host| host.has_more) {
            for (node, host) in hosts.iter_mut().filter(|(_, host)| host.has_more && host.waiting.is_empty()) {
                host.has_more = false;
                match client.get::<Page>(&format!("{target}node={node}&{}", host.range)).await {
                    Ok(page) => {
                        host.has_more = page.items.len() == PAGE && last_lines.is_none();
                        (host.range, host.waiting) = (format!("after={}&limit={PAGE}", page.next), page.items.into());
                    }
                    Err(error) if is_alone => return Err(error),
                    Err(error) if is_first => {
                        progress(&harmless(&format!("the lines of {node} are left out: {error}")))
                    }
                    Err(_) => {}
                }
            }
            let mut merged = Vec::new();
            while hosts.values().all(|host| !host.has_more || !host.waiting.is_empty())
                && let Some(earliest) = hosts
                    .values_mut()
                    .filter(|host| !host.waiting.is_empty())
                    .min_by(|one, other| one.waiting[0].time.cmp(&other.waiting[0].time))
            {
                merged.extend(earliest.waiting.pop_front());
            }
            let shown = &merged[last_lines.map_or(0, |count| merged.len().saturating_sub(count))..];
            print(shown.iter().map(|entry| self.render(entry)).collect::<anyhow::Result<Vec<_>>>()?.concat())?;
        }
        Ok(())
    }

    /// A pipe gets the line's exact bytes, and a terminal nothing that could drive it.
    fn render(&self, entry: &Entry) -> anyhow::Result<Vec<u8>> {
        let mut line = if self.format.json {
            serde_json::to_vec(entry)?
        } else {
            let origin = format!(
                "{} {}{} {} ",
                entry.time,
                if entry.version > 0 { format!("v{} ", entry.version) } else { String::new() },
                entry.sandbox,
                plain(&serde_json::to_value(entry.stream)?)
            );
            let text = match &entry.base64 {
                _ if std::io::stdout().is_terminal() => harmless(&entry.text).into_bytes(),
                Some(exact) => BASE64_STANDARD.decode(exact)?,
                None => entry.text.clone().into_bytes(),
            };
            [origin.into_bytes(), text].concat()
        };
        if !line.ends_with(b"\n") {
            line.push(b'\n');
        }
        Ok(line)
    }
}
