//! The command line. This module parses the arguments and hands each command to its own module.
//!
//! Most commands call a server's API through [`Client`]. Results go to stdout, and progress goes to stderr. The doc
//! comments on clap's types are the text of `--help`.

mod args;
mod audit;
mod backup;
mod client;
mod copy;
mod deploy;
mod doctor;
mod env;
mod examples;
mod exec;
mod function;
mod invocation;
mod invoke;
mod keys;
mod listing;
mod loadtest;
mod logs;
mod master_key;
mod migrate;
mod new;
mod node;
mod output;
mod rules;
mod run_code;
mod sandbox;
mod secret;
mod serve;
mod setup;
mod snapshot;
mod source;
mod subscription;
mod template;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use hearth_engine::data_dir::DataDir;
use hearth_model::config::{RuntimeFlags, ServerFlags};

use self::client::Client;

/// Runs HTTP functions in sandboxes that are restored from snapshots.
#[derive(Parser)]
#[command(name = "hearth", version, after_help = AFTER_HELP)]
struct Cli {
    /// Where the server keeps everything [default: $HEARTH_DATA_DIR, else ~/.local/share/hearth, or /var/lib/hearth for
    /// root]
    #[arg(long, global = true, value_name = "DIR")]
    data_dir: Option<PathBuf>,
    #[command(subcommand)]
    command: Command,
}

const AFTER_HELP: &str = "To get started:
  hearth new python app && hearth up app

Commands reach the server through the socket in its data dir, or at HEARTH_URL with HEARTH_API_KEY.";

#[derive(Subcommand)]
enum Command {
    /// Set up, start a server, deploy a folder, call the function once, and keep serving
    Up {
        #[command(flatten)]
        folder: deploy::Folder,
        /// Deploy again whenever a file changes
        #[arg(long)]
        watch: bool,
        #[command(flatten)]
        flags: ServerFlags,
    },
    /// Run the server
    Serve(ServerFlags),
    /// Download the runtime, and build the base template and those for agents
    Setup(setup::Setup),
    /// Check what works on this machine, and say how to fix what does not
    Doctor {
        #[command(flatten)]
        flags: RuntimeFlags,
        #[command(flatten)]
        format: output::Format,
    },
    /// Create a starter function in a new folder
    New(new::New),
    /// Deploy a folder as a function, and wait until the new version answers requests
    Deploy {
        #[command(flatten)]
        folder: deploy::Folder,
        /// Only print the plan, and list the files that would be uploaded
        #[arg(long)]
        dry_run: bool,
        #[command(flatten)]
        format: output::Format,
    },
    /// Call a function, and print its response
    Invoke(invoke::Invoke),
    /// Show a function's output or its outgoing connections
    Logs(logs::Logs),
    /// List, show, roll back or remove functions
    #[command(subcommand)]
    Function(function::Command),
    /// List, show, retry or delete asynchronous calls, webhook deliveries and scheduled calls
    #[command(subcommand)]
    Invocation(invocation::Command),
    /// Create, use, save and fork sandboxes and sessions
    #[command(subcommand)]
    Sandbox(sandbox::Command),
    /// Build, list, tag or remove templates
    #[command(subcommand)]
    Template(template::Command),
    /// List or delete snapshots
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Set, list or delete secrets, for credentials, webhooks, callbacks and `[secret_env]`
    #[command(subcommand)]
    Secret(secret::Command),
    /// Send the org's events to URLs
    #[command(subcommand)]
    Subscription(subscription::Command),
    /// Print the secret that signs the org's callbacks and events, unless they name another
    CallbackSecret,
    /// Create, list or restrict orgs
    #[command(subcommand)]
    Org(keys::OrgCommand),
    /// Create, list or revoke API keys
    Key(keys::Keys),
    /// Show who has changed what in the org, newest first
    Audit(audit::Audit),
    /// List, drain or undrain the hosts of a cluster
    #[command(subcommand)]
    Node(node::Command),
    /// Copy a single host's records and snapshots into PostgreSQL and S3
    Migrate(migrate::Migrate),
    /// Write a single host's records, snapshots and keys into one file; the server may be running
    Backup(backup::Backup),
    /// Create a new data dir from a backup file
    Restore(backup::Restore),
    /// Replace the master key of a stopped server or cluster, without rewriting the stored data
    RotateMasterKey(master_key::Rotate),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the variables that point another client at this server
    #[command(subcommand)]
    Env(env::Command),
    /// Serve MCP on stdin and stdout, so that a model can use sandboxes and call functions
    Mcp,
    /// Put load on a URL or on a Hearth server, check the answers, and report latencies
    Loadtest(Box<loadtest::Loadtest>),
}

/// Returns the definition of the command line, with examples added to each command's help.
fn command() -> clap::Command {
    examples::add_to(Cli::command())
}

/// Runs the command that the process's arguments name, and returns its exit code.
pub fn main() -> ExitCode {
    let cli = Cli::from_arg_matches(&command().get_matches()).unwrap_or_else(|error| error.exit());
    let outcome = tokio::runtime::Runtime::new().map_err(Into::into).and_then(|runtime| {
        let outcome = runtime.block_on(run(cli));
        // Do not wait for a download or a build that was interrupted.
        runtime.shutdown_background();
        outcome
    });

    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) if error.is::<output::StdoutClosed>() => ExitCode::SUCCESS,
        Err(ref error) if let Some(exec::Exited(code)) = error.downcast_ref() => ExitCode::from(*code),
        Err(error) => {
            // Some errors end with the text of their cause, which should be printed only once.
            let mut causes: Vec<_> = error.chain().map(ToString::to_string).collect();
            causes.dedup_by(|inner, outer| outer.ends_with(&*inner));
            hearth_engine::setup::progress(&output::escape_controls(&format!("hearth: {}", causes.join(": "))));
            ExitCode::FAILURE
        }
    }
}

async fn run(cli: Cli) -> anyhow::Result<()> {
    let data = || DataDir::locate(cli.data_dir.clone());
    let has_data_dir_flag = cli.data_dir.is_some();
    let client = || Client::from_environment(data, has_data_dir_flag);

    match cli.command {
        Command::Up { folder, watch, flags } => serve::run(data()?, flags, Some(serve::Up { folder, watch })).await,
        Command::Serve(flags) => serve::run(data()?, flags, None).await,
        Command::Setup(setup) => setup.run().await,
        Command::Doctor { flags, format } => doctor::run(client(), data().ok(), flags, format).await,
        Command::New(new) => new.run(),
        Command::Deploy { folder, dry_run: true, format } => deploy::dry_run(folder, format),
        Command::Deploy { folder, dry_run: false, format } => deploy::run(&client()?, folder, format).await,
        Command::Invoke(invoke) => invoke.run(&client()?).await,
        Command::Logs(logs) => logs.run(&client()?).await,
        Command::Function(command) => command.run(&client()?).await,
        Command::Invocation(command) => command.run(&client()?).await,
        Command::Sandbox(command) => command.run(&client()?).await,
        Command::Template(command) => command.run(&client()?).await,
        Command::Snapshot(command) => command.run(&client()?).await,
        Command::Secret(command) => command.run(&client()?).await,
        Command::Subscription(command) => command.run(&client()?).await,
        Command::CallbackSecret => subscription::print_callback_secret(&client()?).await,
        Command::Org(command) => command.run(&client()?).await,
        Command::Audit(audit) => audit.run(&client()?).await,
        Command::Node(command) => command.run(&client()?).await,
        Command::Migrate(migrate) => migrate.run(data()?).await,
        Command::Backup(backup) => backup.run(data()?, has_data_dir_flag).await,
        Command::Restore(restore) => restore.run(data()?).await,
        Command::RotateMasterKey(rotate) => rotate.run(data()?).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut command(), "hearth", &mut script);
            output::print(script)
        }
        Command::Env(command) => command.run(&client()?).await,
        Command::Mcp => {
            let client = client()?;
            // A server that cannot be reached is reported at once, and not at the first call of a tool.
            client.send(client.request(reqwest::Method::GET, "/healthz")).await?;
            hearth_mcp::serve_stdio(client.for_mcp()).await
        }
        Command::Loadtest(loadtest) => loadtest.run(client).await,
        Command::Key(keys) => keys.run(&client()?).await,
    }
}
