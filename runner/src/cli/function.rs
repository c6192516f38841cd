//! `hearth function` lists, shows, rolls back and removes functions.

use hearth_engine::setup::progress;
use serde_json::{Value, json};

use super::args::function_name;
use super::client::Client;
use super::output::{Format, items, pairs, plain, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the functions, with their pools
    #[command(visible_alias = "ls")]
    List(Format),
    /// Show a function's settings, pool and versions
    Show {
        /// The function
        #[arg(value_parser = function_name)]
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Serve an earlier version again
    Rollback {
        /// The function
        #[arg(value_parser = function_name)]
        name: String,
        /// The version to serve [default: the version before the current one]
        #[arg(long, value_name = "VERSION")]
        to: Option<i64>,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a function, with its versions and its log
    Rm {
        /// The function
        #[arg(value_parser = function_name)]
        name: String,
        /// Also delete the function's sessions, their snapshots, and its delayed, unfinished or failed invocations
        #[arg(long)]
        force: bool,
    },
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Command::List(format) => {
                let list = client.get("/v1/functions").await?;
                format.show(&list, || overview(&list))
            }
            Command::Show { name, format } => {
                let mut function: Value = client.get(&format!("/v1/functions/{name}")).await?;
                let versions: Value = client.get(&format!("/v1/functions/{name}/versions")).await?;
                function["versions"] = versions["items"].clone();
                format.show(&function, || details(&function, &versions))
            }
            Command::Rollback { name, to, format } => {
                let function = client.post(&format!("/v1/functions/{name}/rollback"), &json!({"version": to})).await?;
                super::deploy::print_warnings(&function);
                format.show(&function, || format!("{name} is at version {}\n", function["version"]))
            }
            Command::Rm { name, force } => {
                client.delete(&format!("/v1/functions/{name}?force={force}")).await?;
                progress(&format!("removed {name}"));
                Ok(())
            }
        }
    }
}

/// Formats a list of functions as a table.
fn overview(list: &Value) -> String {
    let fields = ["/name", "/version", "/pool/warm", "/pool/busy", "/pool/live", "/pool/queued", "/deployed_at"];
    let mut rows = vec![["NAME", "VERSION", "WARM", "BUSY", "LIVE", "QUEUED", "DEPLOYED"].map(String::from)];
    rows.extend(
        items(list).iter().map(|function| fields.map(|field| function.pointer(field).map(plain).unwrap_or_default())),
    );
    table(&rows)
}

/// Formats a function's settings and state, followed by a table of its versions.
fn details(function: &Value, versions: &Value) -> String {
    let mut rows: Vec<_> = ["name", "version", "template"].map(|key| [key.into(), pairs(&function[key])]).into();
    rows.push(["sandboxes".into(), pairs(&function["pool"])]);
    rows.push(["invocations".into(), pairs(&function["invocations"])]);
    for (key, value) in function["settings"].as_object().into_iter().flatten() {
        // A list of objects, such as the webhooks, gets a row for each object.
        match value.as_array().filter(|list| list.iter().any(Value::is_object)) {
            Some(tables) => rows.extend(tables.iter().map(|table| [key.clone(), pairs(table)])),
            None => rows.push([key.clone(), pairs(value)]),
        }
    }

    let mut history = vec![["VERSION", "DEPLOYED", ""].map(String::from)];
    for version in items(versions) {
        let marker = if version["current"] == true { "current" } else { "" };
        history.push([plain(&version["version"]), plain(&version["deployed_at"]), marker.into()]);
    }
    format!("{}\n{}", table(&rows), table(&history))
}
