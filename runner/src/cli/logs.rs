//! `hearth logs` prints a function's output or the gateway's decisions. Each host of a cluster keeps its own log, so
//! this module reads them all and merges their lines by time.

use std::collections::{BTreeMap, VecDeque};
use std::io::IsTerminal;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::setup::progress;
use hearth_engine::telemetry::logs::{Entry, Page};

use super::args::{function_name, sandbox_id};
use super::client::{Client, query_prefix};
use super::output::{Format, escape_controls, plain, print};

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const PAGE_SIZE: usize = 1000;

#[derive(clap::Args)]
pub struct Logs {
    /// The function; with --egress, leave it out to see the sandboxes that belong to no function
    #[arg(value_parser = function_name, required_unless_present = "egress")]
    name: Option<String>,
    /// Show which outgoing connections the gateway allowed or refused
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
    /// Only lines that contain this text, in any case
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    search: Option<String>,
    #[command(flatten)]
    format: Format,
}

/// The reading position in one host's log.
struct HostLog {
    /// The query parameters that select the next page.
    next_page: String,
    /// The lines that have been fetched and not yet printed, oldest first.
    unprinted: VecDeque<Entry>,
    has_more: bool,
}

impl HostLog {
    fn needs_page(&self) -> bool {
        self.has_more && self.unprinted.is_empty()
    }
}

impl Logs {
    pub async fn run(mut self, client: &Client) -> anyhow::Result<()> {
        if let Some(sandbox) = &mut self.sandbox
            && sandbox.contains('/')
        {
            *sandbox = sandbox_id(client, sandbox).await?;
        }
        let function = self.name.as_ref().map(|name| format!("/functions/{name}")).unwrap_or_default();
        let log = if self.egress { "egress" } else { "logs" };
        let filters = query_prefix(&[("since", &self.since), ("sandbox", &self.sandbox), ("search", &self.search)]);
        let target = format!("/v1{function}/{log}?{filters}");

        let mut hosts = BTreeMap::new();
        let mut is_first_round = true;
        loop {
            // An empty page still names the hosts. A single host names none, and is given the empty name here.
            let listed = client.get::<Page>(&format!("{target}before=0")).await?.nodes;
            let listed = if listed.is_empty() { vec![String::new()] } else { listed };
            hosts.retain(|node, _| listed.contains(node));
            for node in listed {
                let next_page = match self.lines {
                    Some(count) if is_first_round => format!("limit={count}"),
                    _ => format!("after=0&limit={PAGE_SIZE}"),
                };
                hosts.entry(node).or_insert(HostLog { next_page, unprinted: VecDeque::new(), has_more: true });
            }

            self.print_round(client, &target, &mut hosts, is_first_round).await?;
            if !self.follow {
                return Ok(());
            }
            is_first_round = false;
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }

    /// Prints the lines that the hosts have at this moment, merged by time.
    async fn print_round(
        &self,
        client: &Client,
        target: &str,
        hosts: &mut BTreeMap<String, HostLog>,
        is_first: bool,
    ) -> anyhow::Result<()> {
        let last_lines = if is_first { self.lines.map(usize::from) } else { None };
        let is_only_host = hosts.len() == 1;
        for host in hosts.values_mut() {
            host.has_more = true;
        }

        while hosts.values().any(|host| host.has_more) {
            for (node, host) in hosts.iter_mut().filter(|(_, host)| host.needs_page()) {
                host.has_more = false;
                match client.get::<Page>(&format!("{target}node={node}&{}", host.next_page)).await {
                    Ok(page) => {
                        host.has_more = page.items.len() == PAGE_SIZE && last_lines.is_none();
                        host.next_page = format!("after={}&limit={PAGE_SIZE}", page.next);
                        host.unprinted = page.items.into();
                    }
                    Err(error) if is_only_host => return Err(error),
                    Err(error) if is_first => {
                        progress(&escape_controls(&format!("the lines of {node} are left out: {error}")))
                    }
                    Err(_) => {}
                }
            }

            let merged = take_in_order(hosts);
            let skipped = last_lines.map_or(0, |count| merged.len().saturating_sub(count));
            let mut output = Vec::new();
            for entry in &merged[skipped..] {
                output.extend(self.render(entry)?);
            }
            print(output)?;
        }
        Ok(())
    }

    /// Formats one line. A pipe gets the line's exact bytes, and a terminal gets control characters escaped.
    fn render(&self, entry: &Entry) -> anyhow::Result<Vec<u8>> {
        let mut line = if self.format.json {
            serde_json::to_vec(entry)?
        } else {
            // A line that belongs to no function's version has the version 0.
            let version = if entry.version > 0 { format!("v{} ", entry.version) } else { String::new() };
            let stream = plain(&serde_json::to_value(entry.stream)?);
            let origin = format!("{} {version}{} {stream} ", entry.time, entry.sandbox);
            let text = match &entry.base64 {
                _ if std::io::stdout().is_terminal() => escape_controls(&entry.text).into_bytes(),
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

/// Takes fetched lines in order of time. Stops when a host needs its next page, which may hold the next line.
fn take_in_order(hosts: &mut BTreeMap<String, HostLog>) -> Vec<Entry> {
    let mut merged = Vec::new();
    while !hosts.values().any(HostLog::needs_page) {
        let with_lines = hosts.values_mut().filter(|host| !host.unprinted.is_empty());
        let earliest = with_lines.min_by(|left, right| left.unprinted[0].time.cmp(&right.unprinted[0].time));
        let Some(earliest) = earliest else { break };
        merged.extend(earliest.unprinted.pop_front());
    }
    merged
}
