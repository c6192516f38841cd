//! `hearth sandbox exec` and `attach`.

use std::collections::BTreeMap;
use std::future::pending;
use std::io::{
    IsTerminal, Write, {self},
};

use anyhow::{Context, bail};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::setup::progress;
use reqwest::{Method, RequestBuilder};
use rustix::termios::{
    OptionalActions, Termios, {self},
};
use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncReadExt};
use tokio::signal::unix::{SignalKind, signal};

use super::client::Client;
use super::output::{plain, print};
use super::sandbox::{pair, route};

#[derive(clap::Args)]
pub struct Console {
    /// Pass stdin on
    #[arg(short, long)]
    interactive: bool,
    /// The command has a terminal
    #[arg(short, long)]
    tty: bool,
}

#[derive(clap::Args)]
pub struct Attach {
    #[command(flatten)]
    console: Console,
    /// A sandbox's id, or FUNCTION/SESSION
    id: String,
    pid: u32,
}

#[derive(clap::Args)]
pub struct Exec {
    #[command(flatten)]
    console: Console,
    /// Leave it running, and print its pid
    #[arg(short = 'd', long, conflicts_with = "interactive")]
    background: bool,
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = pair)]
    env: Vec<(String, String)>,
    #[arg(short, long)]
    user: Option<String>,
    #[arg(short = 'w', long, value_name = "DIR")]
    cwd: Option<String>,
    /// Kill it after this long
    #[arg(long, value_name = "DURATION")]
    timeout: Option<String>,
    /// A sandbox's id, or FUNCTION/SESSION
    id: String,
    /// A program and its arguments, or one shell line [default: bash, or else sh]
    #[arg(trailing_var_arg = true)]
    command: Vec<String>,
}

/// The command's exit code, which becomes ours.
#[derive(Debug, thiserror::Error)]
#[error("the command exited with code {0}")]
pub struct Exited(pub u8);

/// Keys go to the command as they are typed, until this is dropped.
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

fn window() -> Value {
    let size = termios::tcgetwinsize(io::stdout()).ok().filter(|size| size.ws_col > 0);
    size.map_or(json!({"rows": 24, "cols": 80}), |size| json!({"rows": size.ws_row, "cols": size.ws_col}))
}

impl Exec {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let command = match &self.command[..] {
            [] => json!("command -v bash >/dev/null && exec bash; exec sh"),
            [line] if line.contains(' ') => json!(line),
            words => json!(words),
        };
        let body = json!({
            "command": command, "env": BTreeMap::from_iter(self.env), "user": self.user, "cwd": self.cwd, "timeout": self.timeout,
            "background": self.background, "keep_stdin": self.console.interactive, "pty": self.console.tty.then(window), "encoding": "base64",
        });
        let sandbox = route(client, &self.id).await?;
        if self.background {
            return print(format!("{}\n", client.post(&format!("{sandbox}/exec"), &body).await?["pid"]));
        }
        let request = client.request(Method::POST, &format!("{sandbox}/exec")).body(body.to_string());
        self.console.follow(client, &sandbox, request).await
    }
}

impl Attach {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let sandbox = route(client, &self.id).await?;
        let request = client.request(Method::GET, &format!("{sandbox}/processes/{}?encoding=base64", self.pid));
        self.console.follow(client, &sandbox, request).await
    }
}

impl Console {
    async fn follow(&self, client: &Client, sandbox: &str, request: RequestBuilder) -> anyhow::Result<()> {
        let body = client.send(request.header("accept", "application/x-ndjson")).await?.bytes_stream();
        let mut lines =
            tokio_util::io::StreamReader::new(futures_util::TryStreamExt::map_err(body, io::Error::other)).lines();
        let mut next = async || -> anyhow::Result<Value> {
            let line = lines.next_line().await.ok().flatten().context("the connection to the server broke")?;
            serde_json::from_str(&line).context("the server did not answer as Hearth does")
        };
        let process = format!("{sandbox}/processes/{}", next().await?["pid"]);
        let _raw = (self.tty && self.interactive && io::stdin().is_terminal()).then(RawTerminal::enter).transpose()?;
        let show = async {
            loop {
                let event = next().await?;
                let bytes = |name: &str| BASE64_STANDARD.decode(event[name].as_str().unwrap_or_default());
                print(bytes("stdout")?)?;
                io::stderr().write_all(&bytes("stderr")?)?;
                if let Some(bytes) = event["dropped"].as_u64() {
                    progress(&format!("hearth: {bytes} bytes of earlier output are no longer kept"));
                }
                if event["timed_out"] == true {
                    progress("hearth: the command ran past its timeout, and was killed");
                }
                if event["out_of_memory"] == true {
                    progress("hearth: the sandbox is out of memory, and a process was killed; raise `memory`");
                }
                match event["exit_code"].as_i64() {
                    Some(0) => return Ok(()),
                    Some(code) => bail!(Exited(code as u8)),
                    None if event["error"].is_object() => bail!("{}", plain(&event["error"]["detail"])),
                    None => {}
                }
            }
        };
        let meanwhile = async {
            // These fail once the command has ended or stopped reading, and then its own ending counts.
            let _ =
                tokio::join!(pass_stdin(client, &process, self.interactive), pass_sizes(client, &process, self.tty));
            pending().await
        };
        tokio::select! {
            outcome = show => outcome,
            never = meanwhile => never,
        }
    }
}

async fn pass_stdin(client: &Client, process: &str, is_wanted: bool) -> anyhow::Result<()> {
    let mut stdin = tokio::io::stdin();
    let mut is_open = is_wanted;
    while is_open {
        let mut piece = Vec::with_capacity(1 << 20);
        is_open = stdin.read_buf(&mut piece).await.unwrap_or(0) > 0;
        client.send(client.request(Method::POST, &format!("{process}/stdin?close={}", !is_open)).body(piece)).await?;
    }
    Ok(())
}

async fn pass_sizes(client: &Client, process: &str, is_wanted: bool) -> anyhow::Result<()> {
    let mut changes = signal(SignalKind::window_change())?;
    while is_wanted && changes.recv().await.is_some() {
        client.post(&format!("{process}/resize"), &window()).await?;
    }
    Ok(())
}
