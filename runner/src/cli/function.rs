//! `hearth function`.

use hearth_engine::setup::progress;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Client;
use super::function_name;
use super::output::{Format, pairs, plain, table};

#[derive(clap::Subcommand)]
pub enum Command {
    /// List the functions, with their pools
    #[command(visible_alias = "ls")]
    List(Format),
    /// Show a function's settings, pool and versions
    Show {
        #[arg(value_parser = function_name)]
        name: String,
        #[command(flatten)]
        format: Format,
    },
    /// Serve an earlier version again
    Rollback {
        #[arg(value_parser = function_name)]
        name: String,
        /// The version [default: the one before the current]
        #[arg(long, value_name = "VERSION")]
        to: Option<i64>,
        #[command(flatten)]
        format: Format,
    },
    /// Remove a function, with its versions and its log
    Rm {
        #[arg(value_parser = function_name)]
        name: String,
        /// Also delete its sessions, their snapshots, and invocations that are unfinished or failed
        #[arg(long)]
        force: bool,
    },
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list["items"].as_array().into_iter().flatten()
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
                let request = client.request(Method::POST, &format!("/v1/functions/{name}/rollback"));
                let function: Value = client.json(request.body(json!({"version": to}).to_string())).await?;
                super::deploy::warn(&function);
                format.show(&function, || format!("{name} is at version {}\n", function["version"]))
            }
            Command::Rm { name, force } => {
                client
                    .json::<()>(client.request(Method::DELETE, &format!("/v1/functions/{name}?force={force}")))
                    .await?;
                progress(&format!("removed {name}"));
                Ok(())
            }
        }
    }
}

fn overview(list: &Value) -> String {
    let fields = ["/name", "/version", "/pool/warm", "/pool/busy", "/pool/live", "/pool/queued", "/deployed_at"];
    let mut rows = vec![["NAME", "VERSION", "WARM", "BUSY", "LIVE", "QUEUED", "DEPLOYED"].map(String::from)];
    rows.extend(items(list).map(|function| fields.map(|field| function.pointer(field).map(plain).unwrap_or_default())));
    table(&rows)
}

fn details(function: &Value, versions: &Value) -> String {
    let mut rows: Vec<_> = ["name", "version", "template"].map(|key| [key.into(), pairs(&function[key])]).into();
    rows.push(["sandboxes".into(), pairs(&function["pool"])]);
    rows.push(["invocations".into(), pairs(&function["invocations"])]);
    for (key, value) in function["settings"].as_object().into_iter().flatten() {
        match value.as_array().filter(|list| list.iter().any(Value::is_object)) {
            Some(tables) => rows.extend(tables.iter().map(|table| [key.clone(), pairs(table)])),
            None => rows.push([key.clone(), pairs(value)]),
        }
    }
    let mut history = vec![["VERSION", "DEPLOYED", ""].map(String::from)];
    history.extend(items(versions).map(|version| {
        [
            plain(&version["version"]),
            plain(&version["deployed_at"]),
            if version["current"] == true { "current" } else { "" }.into(),
        ]
    }));
    format!("{}\n{}", table(&rows), table(&history))
}
