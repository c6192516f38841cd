//! `hearth sandbox` and `hearth snapshot`.

use std::collections::BTreeMap;

use anyhow::Context;
use hearth_db::SnapshotKind;
use hearth_engine::setup::progress;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{Format, columns, fields, plain};
use super::rules::Rules;
use super::{copy, exec};

#[derive(clap::Args)]
pub struct One {
    /// A sandbox's id, or FUNCTION/SESSION
    id: String,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Create {
    #[arg(long, conflicts_with = "snapshot")]
    template: Option<String>,
    /// Start from this snapshot, by id or name
    #[arg(long)]
    snapshot: Option<String>,
    /// A variable for its commands; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = pair)]
    labels: Vec<(String, String)>,
    /// [default: 512MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// [default: 1]
    #[arg(long)]
    cpus: Option<f64>,
    /// [default: 1GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// [default: never]
    #[arg(long, value_name = "DURATION")]
    pause_after: Option<String>,
    /// [default: 6h]
    #[arg(long, value_name = "DURATION")]
    suspend_after: Option<String>,
    /// [default: never]
    #[arg(long, value_name = "DURATION")]
    delete_after: Option<String>,
    /// [default: 5m]
    #[arg(long, value_name = "DURATION")]
    checkpoint_every: Option<String>,
    #[command(flatten)]
    rules: Rules,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Make a sandbox, and print its id
    Create(Box<Create>),
    /// List sessions and sandboxes
    #[command(visible_alias = "ls")]
    List {
        #[arg(long)]
        function: Option<String>,
        #[arg(long)]
        session: Option<String>,
        #[arg(long, value_parser = ["running", "paused", "suspended", "failed"])]
        state: Option<String>,
        #[arg(short, long, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Show one, without waking it
    Show(One),
    /// Change what it may reach; a list that is given replaces the old one
    Set {
        #[command(flatten)]
        one: One,
        #[command(flatten)]
        rules: Rules,
    },
    /// Run a command in one, and exit as it does
    Exec(exec::Exec),
    /// List the commands that run in one, and the last that have ended
    Ps(One),
    /// Follow a command that `exec -d` started, and exit as it does
    Attach(exec::Attach),
    /// Send a signal to a command's process group
    Kill {
        /// A sandbox's id, or FUNCTION/SESSION
        id: String,
        pid: u32,
        /// A name or a number
        #[arg(short, long, default_value = "KILL")]
        signal: String,
    },
    /// Copy a file or a folder to or from ID:PATH
    Cp(copy::Copy),
    /// Take it off the CPU, and keep its memory
    Pause(One),
    /// Make it run again
    Resume {
        #[command(flatten)]
        one: One,
        /// `disk` starts afresh on its saved files
        #[arg(long, value_enum, default_value_t)]
        kind: SnapshotKind,
    },
    /// Save it, and free all that it holds on the host
    Suspend(One),
    /// Make copies of it, and print their ids
    Fork {
        #[command(flatten)]
        one: One,
        #[arg(long, value_enum, default_value_t)]
        kind: SnapshotKind,
        #[arg(long, default_value_t = 1, conflicts_with = "session")]
        count: usize,
        /// The name of a session's child
        #[arg(long, value_name = "NAME")]
        session: Option<String>,
    },
    /// Take a snapshot that stays until it is deleted, and print its id
    Snapshot {
        #[command(flatten)]
        one: One,
        #[arg(long, value_enum, default_value_t)]
        kind: SnapshotKind,
        #[arg(long)]
        name: Option<String>,
    },
    /// Give a session its function's current code; it keeps its files outside /app
    Upgrade(One),
    /// Delete sandboxes, with their memory and files
    Rm {
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

pub fn pair(text: &str) -> anyhow::Result<(String, String)> {
    text.split_once('=').map(|(name, value)| (name.into(), value.into())).context("write it as NAME=VALUE")
}

/// The route of a sandbox that is given by its id, or as FUNCTION/SESSION.
pub async fn route(client: &Client, sandbox: &str) -> anyhow::Result<String> {
    let Some((function, session)) = sandbox.split_once('/') else {
        return Ok(format!("/v1/sandboxes/{}", encoded(sandbox)));
    };
    let found: Value =
        client.get(&format!("/v1/sandboxes?function={}&session={}", encoded(function), encoded(session))).await?;
    let id = found["items"][0]["id"]
        .as_str()
        .with_context(|| format!("the function {function:?} has no session {session:?}"))?;
    Ok(format!("/v1/sandboxes/{id}"))
}

fn id_line(item: &Value) -> String {
    format!("{}\n", plain(&item["id"]))
}

impl One {
    async fn post(
        &self,
        client: &Client,
        action: &str,
        body: Value,
        as_text: impl FnOnce(&Value) -> String,
    ) -> anyhow::Result<()> {
        let answer = client.post(&format!("{}/{action}", route(client, &self.id).await?), &body).await?;
        self.format.show(&answer, || as_text(&answer))
    }

    async fn change(&self, client: &Client, action: &str, body: Value) -> anyhow::Result<()> {
        self.post(client, action, body, |sandbox| {
            format!("{} is {}\n", plain(&sandbox["id"]), plain(&sandbox["state"]))
        })
        .await
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Command::Create(new) => {
                let [env, labels] = [new.env, new.labels].map(BTreeMap::from_iter);
                let mut body = json!({
                    "template": new.template, "snapshot": new.snapshot, "env": env, "labels": labels,
                    "memory": new.memory, "cpus": new.cpus, "disk": new.disk,
                    "pause_after": new.pause_after, "suspend_after": new.suspend_after,
                    "delete_after": new.delete_after, "checkpoint_every": new.checkpoint_every,
                });
                new.rules.add_to(&mut body);
                let sandbox = client.post("/v1/sandboxes", &body).await?;
                new.format.show(&sandbox, || id_line(&sandbox))
            }
            Command::List { function, session, state, label, format } => {
                let filters = [("function", function), ("session", session), ("state", state)]
                    .into_iter()
                    .chain(label.into_iter().map(|label| ("label", Some(label))));
                let filters: String =
                    filters.filter_map(|(name, value)| Some(format!("{name}={}&", encoded(&value?)))).collect();
                let list = client.get_all(&format!("/v1/sandboxes?{filters}")).await?;
                format.show(&list, || columns(&list, ["id", "state", "function", "session", "active_at", "labels"]))
            }
            Command::Show(one) => {
                let sandbox: Value = client.get(&route(client, &one.id).await?).await?;
                one.format.show(&sandbox, || fields(&sandbox))
            }
            Command::Set { one, rules } => {
                let mut body = json!({});
                rules.add_to(&mut body);
                let sandbox = client.patch(&route(client, &one.id).await?, &body).await?;
                one.format.show(&sandbox, || fields(&sandbox))
            }
            Command::Exec(exec) => exec.run(client).await,
            Command::Ps(one) => {
                let list = client.get(&format!("{}/processes", route(client, &one.id).await?)).await?;
                one.format.show(&list, || columns(&list, ["pid", "running", "exit_code", "background", "command"]))
            }
            Command::Attach(attach) => attach.run(client).await,
            Command::Kill { id, pid, signal } => {
                let signal = signal.parse::<u32>().map_or(json!(signal), Value::from);
                let target = format!("{}/processes/{pid}/signal", route(client, &id).await?);
                client.post(&target, &json!({"signal": signal})).await.map(drop)
            }
            Command::Cp(copy) => copy.run(client).await,
            Command::Pause(one) => one.change(client, "pause", json!({})).await,
            Command::Resume { one, kind } => one.change(client, "resume", json!({"kind": kind})).await,
            Command::Suspend(one) => one.change(client, "suspend", json!({})).await,
            Command::Upgrade(one) => {
                one.post(client, "upgrade", json!({}), |sandbox| {
                    format!("{} is at version {}\n", plain(&sandbox["id"]), sandbox["version"])
                })
                .await
            }
            Command::Fork { one, kind, count, session } => {
                let ids = |list: &Value| list["items"].as_array().into_iter().flatten().map(id_line).collect();
                one.post(client, "fork", json!({"kind": kind, "count": count, "session": session}), ids).await
            }
            Command::Snapshot { one, kind, name } => {
                one.post(client, "snapshots", json!({"kind": kind, "name": name}), id_line).await
            }
            Command::Rm { ids } => {
                for id in ids {
                    client.json::<()>(client.request(Method::DELETE, &route(client, &id).await?)).await?;
                    progress(&format!("removed {id}"));
                }
                Ok(())
            }
        }
    }
}

#[derive(clap::Subcommand)]
pub enum SnapshotCommand {
    /// List snapshots, the automatic ones included
    #[command(visible_alias = "ls")]
    List(Format),
    /// Delete a snapshot, by id or name
    Rm { id: String },
}

impl SnapshotCommand {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Self::List(format) => {
                let list = client.get_all("/v1/snapshots?").await?;
                format.show(&list, || {
                    columns(&list, ["id", "kind", "name", "automatic", "sandbox", "stored_bytes", "created_at"])
                })
            }
            Self::Rm { id } => {
                client.json(client.request(Method::DELETE, &format!("/v1/snapshots/{}", encoded(&id)))).await
            }
        }
    }
}
