//! `hearth logs`.

use std::io::IsTerminal;
use std::time::Duration;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::client::{Client, encoded};
use super::function_name;
use super::output::{Format, harmless, plain, print};
use crate::logs::{Entry, Page};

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
        let mut range = self.lines.map_or(format!("after=0&limit={PAGE}"), |count| format!("limit={count}"));
        loop {
            let page: Page = client.get(&format!("{target}{range}")).await?;
            print(page.items.iter().map(|entry| self.render(entry)).collect::<anyhow::Result<Vec<_>>>()?.concat())?;
            range = format!("after={}&limit={PAGE}", page.next);
            match (page.items.len() == PAGE, self.follow) {
                (_, false) if self.lines.is_some() => return Ok(()),
                (true, _) => {}
                (false, true) => tokio::time::sleep(POLL_EVERY).await,
                (false, false) => return Ok(()),
            }
        }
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
