//! `hearth sandbox exec` and `hearth sandbox attach` connect this terminal to a command in a sandbox.

use std::collections::BTreeMap;
use std::future::pending;
use std::io::{self, IsTerminal, Write};

use anyhow::{Context, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::setup::progress;
use reqwest::{Method, RequestBuilder};
use rustix::termios::{self, OptionalActions, Termios};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};

use super::args::{name_and_value, sandbox_route};
use super::client::Client;
use super::output::{plain, print};

/// The most bytes of stdin that one request carries.
const STDIN_CHUNK_BYTES: usize = 1 << 20;

#[derive(clap::Args)]
pub struct Console {
    /// Forward stdin to the command
    #[arg(short, long)]
    interactive: bool,
    /// Use a terminal for the command
    #[arg(short, long)]
    tty: bool,
}

#[derive(clap::Args)]
pub struct Attach {
    #[command(flatten)]
    console: Console,
    /// A sandbox's id, or FUNCTION/SESSION
    id: String,
    /// The command's pid, as `hearth sandbox ps` shows it
    pid: u32,
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    console: Console,
    /// Leave the command running, and print its pid
    #[arg(short = 'd', long, conflicts_with = "interactive")]
    background: bool,
    /// An environment variable for the command; may be repeated
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = name_and_value)]
    env: Vec<(String, String)>,
    /// The user to run the command as
    #[arg(short, long)]
    user: Option<String>,
    /// The command's working directory
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Kill the command after this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// A sandbox's id, or FUNCTION/SESSION
    id: String,
    /// A program and its arguments, or one shell line [default: bash, or else sh]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

/// The remote command failed with this exit code, which becomes the exit code of `hearth`.
#[derive(Debug, thiserror::Error)]
#[error("the command exited with code {0}")]
pub struct Exited(pub u8);

/// Keeps the terminal in raw mode, so that keys reach the command as they are typed. Holds the settings to restore.
struct RawTerminal(Termios);

impl RawTerminal {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawTerminal {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Drain, &self.0);
    }
}

/// Returns the size of this terminal, or a usual size if stdout is not a terminal.
fn window_size() -> Value {
    match termios::tcgetwinsize(io::stdout()) {
        Ok(size) if size.ws_col > 0 => json!({"rows": size.ws_row, "cols": size.ws_col}),
        _ => json!({"rows": 24, "cols": 80}),
    }
}

impl Exec {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        // The server runs a string as a shell line, and an array as a program with its arguments.
        let command = match &self.command[..] {
            [] => json!("command -v bash >/dev/null && exec bash; exec sh"),
            [line] if line.contains(' ') => json!(line),
            words => json!(words),
        };
        let body = json!({
            "command": command,
            "env": BTreeMap::from_iter(self.env),
            "user": self.user,
            "cwd": self.cwd,
            "timeout": self.timeout,
            "background": self.background,
            "keep_stdin": self.console.interactive,
            "pty": self.console.tty.then(window_size),
            "encoding": "base64",
        });

        let sandbox = sandbox_route(client, &self.id).await?;
        if self.background {
            return print(format!("{}\n", client.post(&format!("{sandbox}/exec"), &body).await?["pid"]));
        }
        let request = client.request(Method::POST, &format!("{sandbox}/exec")).body(body.to_string());
        self.console.follow(client, &sandbox, request).await
    }
}

impl Attach {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let sandbox = sandbox_route(client, &self.id).await?;
        let request = client.request(Method::GET, &format!("{sandbox}/processes/{}?encoding=base64", self.pid));
        self.console.follow(client, &sandbox, request).await
    }
}

impl Console {
    /// Sends a request that streams a command's events. Prints the output and forwards input until the command ends.
    async fn follow(&self, client: &Client, sandbox: &str, request: RequestBuilder) -> anyhow::Result<()> {
        let body = client.send(request.header("accept", "application/x-ndjson")).await?.bytes_stream();
        let mut lines =
            tokio_util::io::StreamReader::new(futures_util::TryStreamExt::map_err(body, io::Error::other)).lines();
        let mut next_event = async || -> anyhow::Result<Value> {
            let line = lines.next_line().await.ok().flatten().context("the connection to the server broke")?;
            serde_json::from_str(&line).context("the server did not answer as Hearth does")
        };

        let first_event = next_event().await?;
        let process = format!("{sandbox}/processes/{}", first_event["pid"]);
        let needs_raw_mode = self.tty && self.interactive && io::stdin().is_terminal();
        let _raw_mode = if needs_raw_mode { Some(RawTerminal::enter()?) } else { None };

        let show_output = async {
            loop {
                let event = next_event().await?;
                print_event(&event)?;
                match event["exit_code"].as_i64() {
                    Some(0) => return Ok(()),
                    Some(code) => bail!(Exited(code as u8)),
                    None if event["error"].is_object() => bail!("{}", plain(&event["error"]["detail"])),
                    None => {}
                }
            }
        };
        let forward_input = async {
            // Forwarding fails once the command has ended or stopped reading. The command's own outcome counts then.
            let _ = tokio::join!(self.forward_stdin(client, &process), self.forward_resizes(client, &process));
            pending().await
        };
        tokio::select! {
            outcome = show_output => outcome,
            never = forward_input => never,
        }
    }

    /// With `--interactive`, sends stdin to the process, and closes the process's stdin at the end.
    async fn forward_stdin(&self, client: &Client, process: &str) -> anyhow::Result<()> {
        let mut stdin = tokio::io::stdin();
        let mut is_open = self.interactive;
        while is_open {
            let mut chunk = Vec::with_capacity(STDIN_CHUNK_BYTES);
            is_open = stdin.read_buf(&mut chunk).await.unwrap_or(0) > 0;
            let request = client.request(Method::POST, &format!("{process}/stdin?close={}", !is_open));
            client.send(request.body(chunk)).await?;
        }
        Ok(())
    }

    /// With `--tty`, sends each new size of this terminal to the process.
    async fn forward_resizes(&self, client: &Client, process: &str) -> anyhow::Result<()> {
        let mut changes = signal(SignalKind::window_change())?;
        while self.tty && changes.recv().await.is_some() {
            client.post(&format!("{process}/resize"), &window_size()).await?;
        }
        Ok(())
    }
}

/// Prints the output and the warnings in one of a command's events.
fn print_event(event: &Value) -> anyhow::Result<()> {
    let decode = |stream: &str| BASE64_STANDARD.decode(event[stream].as_str().unwrap_or_default());
    print(decode("stdout")?)?;
    io::stderr().write_all(&decode("stderr")?)?;

    if let Some(bytes) = event["dropped"].as_u64() {
        progress(&format!("hearth: {bytes} bytes of earlier output are no longer kept"));
    }
    if event["timed_out"] == true {
        progress("hearth: the command ran past its timeout, and was killed");
    }
    if event["out_of_memory"] == true {
        progress("hearth: the sandbox is out of memory, and a process was killed; raise `memory`");
    }
    Ok(())
}
