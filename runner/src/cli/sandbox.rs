//! `hearth sandbox` creates and manages kept sandboxes. The modules `exec`, `run_code` and `copy` hold its larger subcommands.

use std::collections::BTreeMap;

use hearth_db::SnapshotKind;
use hearth_engine::setup::progress;
use hearth_model::config::Durable;
use serde_json::{Value, json};

use super::args::{name_and_value, sandbox_route};
use super::client::{Client, Preparing, encoded, query_prefix};
use super::output::{Format, columns, fields, items, plain};
use super::rules::RuleFlags;
use super::{copy, exec, run_code};

#[derive(clap::Args)]
pub struct Target {
    /// A sandbox's id, or FUNCTION/SESSION
    id: String,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Create {
    /// Start from this template
    #[arg(long, conflicts_with = "snapshot")]
    template: Option<String>,
    /// Start from this snapshot, by id or name
    #[arg(long)]
    snapshot: Option<String>,
    /// An environment variable for the sandbox's commands; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    env: Vec<(String, String)>,
    /// A label to find the sandbox by; may be repeated
    #[arg(short, long = "label", value_name = "NAME=VALUE", value_parser = name_and_value)]
    labels: Vec<(String, String)>,
    /// The memory limit [default: the template's, else 512MiB]
    #[arg(long, value_name = "SIZE")]
    memory: Option<String>,
    /// The CPU limit [default: the template's, else 1]
    #[arg(long)]
    cpus: Option<f64>,
    /// The disk limit [default: the template's, else 1GiB]
    #[arg(long, value_name = "SIZE")]
    disk: Option<String>,
    /// Pause the sandbox after it has been idle for this long [default: never]
    #[arg(long, value_name = "DURATION")]
    pause_after: Option<String>,
    /// Suspend the sandbox after it has been idle for this long [default: 6h]
    #[arg(long, value_name = "DURATION")]
    suspend_after: Option<String>,
    /// Delete the sandbox after it has been idle for this long [default: never]
    #[arg(long, value_name = "DURATION")]
    delete_after: Option<String>,
    /// How often to take an automatic snapshot [default: 5m]
    #[arg(long, value_name = "DURATION")]
    checkpoint_every: Option<String>,
    /// What is saved before you get an answer [default: files]
    #[arg(long, value_enum)]
    durable: Option<Durable>,
    #[command(flatten)]
    rules: RuleFlags,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Subcommand)]
pub enum Command {
    /// Create a sandbox, and print its id
    Create(Box<Create>),
    /// List sessions and sandboxes
    #[command(visible_alias = "ls")]
    List {
        /// List only this function's sessions
        #[arg(long)]
        function: Option<String>,
        /// List only the sessions with this name
        #[arg(long)]
        session: Option<String>,
        /// List only the sandboxes in this state
        #[arg(long, value_parser = ["running", "paused", "suspended", "failed"])]
        state: Option<String>,
        /// List only the sandboxes with this label; may be repeated
        #[arg(short, long, value_name = "NAME[=VALUE]")]
        label: Vec<String>,
        #[command(flatten)]
        format: Format,
    },
    /// Show a sandbox, without waking it
    Show(Target),
    /// Change what is saved of a sandbox, or which hosts it may reach; each list that you give replaces the old list
    Set {
        #[command(flatten)]
        target: Target,
        /// What is saved before you get an answer
        #[arg(long, value_enum)]
        durable: Option<Durable>,
        #[command(flatten)]
        rules: RuleFlags,
    },
    /// Run a command in a sandbox, and exit with its exit code
    Exec(exec::Exec),
    /// Run code in a sandbox's code interpreter, which keeps its variables for the next code
    Run(run_code::Run),
    /// List a sandbox's running and recently ended commands
    Ps(Target),
    /// Follow a command that `exec -d` started, and exit with its exit code
    Attach(exec::Attach),
    /// Send a signal to a command's process group
    Kill {
        /// A sandbox's id, or FUNCTION/SESSION
        id: String,
        /// The command's pid, as `hearth sandbox ps` shows it
        pid: u32,
        /// The signal's name or number
        #[arg(short, long, default_value = "KILL")]
        signal: String,
    },
    /// Copy a file or a folder to or from ID:PATH
    Cp(copy::Copy),
    /// Stop a sandbox from running, but keep it in memory
    Pause(Target),
    /// Make a paused or suspended sandbox run again
    Resume {
        #[command(flatten)]
        target: Target,
        /// With `disk`, the sandbox boots again and keeps only its saved files
        #[arg(long, value_enum, default_value_t)]
        kind: SnapshotKind,
    },
    /// Save a sandbox, and free everything that it uses on the host
    Suspend(Target),
    /// Create copies of a sandbox, and print their ids
    Fork {
        #[command(flatten)]
        target: Target,
        /// With `disk`, only the files are taken, and not the memory
        #[arg(long, value_enum, default_value_t)]
        kind: SnapshotKind,
        /// How many copies to create
        #[arg(long, default_value_t = 1, conflicts_with = "session")]
        count: usize,
        /// The name of the new session, when forking a session
        #[arg(long, value_name = "NAME")]
        session: Option<String>,
    },
    /// Take a snapshot that stays until it is deleted, and print its id
    Snapshot {
        #[command(flatten)]
        target: Target,
        /// With `disk`, only the files are taken, and not the memory
        #[arg(long, value_enum, default_value_t)]
        kind: SnapshotKind,
        /// A name for the snapshot
        #[arg(long)]
        name: Option<String>,
    },
    /// Give a session its function's current code; the session keeps its files, and loses its memory
    Upgrade(Target),
    /// Take a sandbox back to one of its own snapshots, and drop all that it has done since
    Rollback {
        #[command(flatten)]
        target: Target,
        /// The snapshot's id or name
        snapshot: String,
    },
    /// Delete sandboxes, with their memory and files
    Rm {
        /// Each is an id, or FUNCTION/SESSION
        #[arg(required = true)]
        ids: Vec<String>,
    },
}

fn id_line(item: &Value) -> String {
    format!("{}\n", plain(&item["id"]))
}

impl Target {
    /// Posts `body` to one of the sandbox's actions, and prints the response.
    async fn post(
        &self,
        client: &Client,
        action: &str,
        body: Value,
        as_text: impl FnOnce(&Value) -> String,
    ) -> anyhow::Result<()> {
        let answer = client.post(&format!("{}/{action}", sandbox_route(client, &self.id).await?), &body).await?;
        self.format.show(&answer, || as_text(&answer))
    }

    /// Posts an action that changes the sandbox's state, and prints the new state.
    async fn change_state(&self, client: &Client, action: &str, body: Value) -> anyhow::Result<()> {
        self.post(client, action, body, |sandbox| {
            format!("{} is {}\n", plain(&sandbox["id"]), plain(&sandbox["state"]))
        })
        .await
    }
}

impl Create {
    async fn run(self, client: &Client) -> anyhow::Result<()> {
        let mut body = json!({
            "template": self.template,
            "snapshot": self.snapshot,
            "env": BTreeMap::from_iter(self.env),
            "labels": BTreeMap::from_iter(self.labels),
            "memory": self.memory,
            "cpus": self.cpus,
            "disk": self.disk,
            "pause_after": self.pause_after,
            "suspend_after": self.suspend_after,
            "delete_after": self.delete_after,
            "checkpoint_every": self.checkpoint_every,
            "durable": self.durable,
        });
        self.rules.add_to(&mut body);
        let sandbox = loop {
            match client.post("/v1/sandboxes", &body).await {
                // The server has waited for some seconds before this answer.
                Err(error) if error.is::<Preparing>() => progress(&error.to_string()),
                outcome => break outcome?,
            }
        };
        self.format.show(&sandbox, || id_line(&sandbox))
    }
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        match self {
            Command::Create(create) => create.run(client).await,
            Command::List { function, session, state, label, format } => {
                let mut filters = query_prefix(&[("function", &function), ("session", &session), ("state", &state)]);
                for label in label {
                    filters += &format!("label={}&", encoded(&label));
                }
                let list = client.get_all(&format!("/v1/sandboxes?{filters}")).await?;
                format.show(&list, || {
                    columns(&list, ["id", "state", "function", "version", "session", "active_at", "labels"])
                })
            }
            Command::Show(target) => {
                let sandbox: Value = client.get(&sandbox_route(client, &target.id).await?).await?;
                target.format.show(&sandbox, || fields(&sandbox))
            }
            Command::Set { target, durable, rules } => {
                let mut body = json!({"durable": durable});
                rules.add_to(&mut body);
                let sandbox = client.patch(&sandbox_route(client, &target.id).await?, &body).await?;
                target.format.show(&sandbox, || fields(&sandbox))
            }
            Command::Exec(exec) => exec.run(client).await,
            Command::Run(run) => run.run(client).await,
            Command::Ps(target) => {
                let list = client.get(&format!("{}/processes", sandbox_route(client, &target.id).await?)).await?;
                target.format.show(&list, || columns(&list, ["pid", "running", "exit_code", "background", "command"]))
            }
            Command::Attach(attach) => attach.run(client).await,
            Command::Kill { id, pid, signal } => {
                let signal = match signal.parse::<u32>() {
                    Ok(number) => json!(number),
                    Err(_) => json!(signal),
                };
                let route = format!("{}/processes/{pid}/signal", sandbox_route(client, &id).await?);
                client.post(&route, &json!({"signal": signal})).await.map(drop)
            }
            Command::Cp(copy) => copy.run(client).await,
            Command::Pause(target) => target.change_state(client, "pause", json!({})).await,
            Command::Resume { target, kind } => target.change_state(client, "resume", json!({"kind": kind})).await,
            Command::Suspend(target) => target.change_state(client, "suspend", json!({})).await,
            Command::Upgrade(target) => {
                target
                    .post(client, "upgrade", json!({}), |sandbox| {
                        format!("{} is at version {}\n", plain(&sandbox["id"]), sandbox["version"])
                    })
                    .await
            }
            Command::Rollback { target, snapshot } => {
                let confirm = |sandbox: &Value| format!("{} is back at {snapshot}\n", plain(&sandbox["id"]));
                target.post(client, "rollback", json!({"snapshot": snapshot}), confirm).await
            }
            Command::Fork { target, kind, count, session } => {
                let ids = |list: &Value| items(list).iter().map(id_line).collect();
                target.post(client, "fork", json!({"kind": kind, "count": count, "session": session}), ids).await
            }
            Command::Snapshot { target, kind, name } => {
                target.post(client, "snapshots", json!({"kind": kind, "name": name}), id_line).await
            }
            Command::Rm { ids } => {
                for id in ids {
                    client.delete(&sandbox_route(client, &id).await?).await?;
                    progress(&format!("removed {id}"));
                }
                Ok(())
            }
        }
    }
}
