//! `hearth audit` shows who has changed what.

use serde_json::Value;

use super::client::{Client, query_prefix};
use super::output::{Format, elements, items, plain, table};

#[derive(clap::Args)]
pub struct Audit {
    /// Only changes to this kind of thing, such as function, secret, key, org or sandbox
    #[arg(long)]
    kind: Option<String>,
    /// Only changes to the thing with this name or id, such as FUNCTION/SESSION
    #[arg(long, value_name = "NAME")]
    target: Option<String>,
    /// Only changes by the key with this id
    #[arg(long, value_name = "ID")]
    key: Option<String>,
    /// Read another org's log; only the operator can
    #[arg(long, value_name = "NAME")]
    org: Option<String>,
    /// Show this many of the newest entries, up to 1000
    #[arg(long, short = 'n', value_name = "COUNT", default_value_t = 100, value_parser = clap::value_parser!(u16).range(1..=1000))]
    limit: u16,
    #[command(flatten)]
    format: Format,
}

impl Audit {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let filters =
            query_prefix(&[("kind", &self.kind), ("target", &self.target), ("key", &self.key), ("org", &self.org)]);
        let list = client.get(&format!("/v1/audit?{filters}limit={}", self.limit)).await?;
        self.format.show(&list, || {
            let mut rows = vec![["TIME", "BY", "ACTION", "TARGET", "OUTCOME", "DETAILS"].map(String::from)];
            rows.extend(items(&list).iter().map(row));
            table(&rows)
        })
    }
}

fn row(entry: &Value) -> [String; 6] {
    let caller = match (entry["key"].as_str(), entry["key_name"].as_str()) {
        (Some(key), None | Some("")) => key.into(),
        (Some(key), Some(name)) => format!("{key} ({name})"),
        (None, _) => "local operator".into(),
    };
    let details: Vec<_> = elements(&entry["created"]).iter().chain(elements(&entry["fields"])).map(plain).collect();
    let target = match entry["session"].as_str() {
        Some(session) => format!("{} ({session})", plain(&entry["target"])),
        None => plain(&entry["target"]),
    };
    let [time, action, outcome] = ["time", "action", "outcome"].map(|name| plain(&entry[name]));
    [time, caller, action, target, outcome, details.join(", ")]
}
