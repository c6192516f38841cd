//! `hearth secret` sets, lists and deletes secrets. A value is read from stdin, so that it is in no command line.

use std::io::{self, BufRead, IsTerminal, Read};

use anyhow::{Context, ensure};
use hearth_engine::secrets::MAX_VALUE_BYTES;
use hearth_engine::setup::progress;
use hearth_gateway::Pattern;
use hearth_templates::project::Text;
use reqwest::Method;
use rustix::termios::{self, LocalModes, OptionalActions};
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{Format, columns};

/// A value that is shorter than this gets a warning.
const SHORT_VALUE_BYTES: usize = 8;

#[derive(clap::Subcommand)]
pub enum Command {
    /// Set or rotate a secret; its value is read from stdin
    Set {
        /// The secret's name
        #[arg(value_parser = secret_name)]
        name: String,
        /// Send the secret only to this host, whatever a rule says; may be repeated [default: its current hosts]
        #[arg(long = "host", value_name = "HOST", value_delimiter = ',')]
        hosts: Vec<Pattern>,
        /// Remove the secret's restriction to certain hosts
        #[arg(long, conflicts_with = "hosts")]
        any_host: bool,
        #[command(flatten)]
        format: Format,
    },
    /// List the secrets' names and hosts
    #[command(visible_alias = "ls")]
    List(Format),
    /// Delete a secret
    Rm {
        /// The secret's name
        #[arg(value_parser = secret_name)]
        name: String,
    },
}

fn secret_name(text: &str) -> Result<String, String> {
    hearth_gateway::check_secret_name(text).map(|()| text.into())
}

impl Command {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let route = |name: &str| format!("/v1/secrets/{}", encoded(name));
        match self {
            Self::Set { name, hosts, any_host, format } => {
                // Null keeps the secret's current hosts, and an empty list allows any host.
                let hosts = if any_host || !hosts.is_empty() { Some(hosts) } else { None };
                let body = json!({"value": read_value().await?, "hosts": hosts});
                let secret: Value =
                    client.json(client.request(Method::PUT, &route(&name)).body(body.to_string())).await?;
                format.show(&secret, || match secret["hosts"].as_array().filter(|hosts| !hosts.is_empty()) {
                    Some(_) => format!("{name} is set, and goes only to {}\n", secret["hosts"]),
                    None => format!("{name} is set\n"),
                })
            }
            Self::List(format) => {
                let list = client.get_all("/v1/secrets?").await?;
                let mut shown = list.clone();
                for secret in shown["items"].as_array_mut().into_iter().flatten() {
                    if secret["hosts"] == json!([]) {
                        secret["hosts"] = "any".into();
                    }
                }
                format.show(&list, || columns(&shown, ["name", "hosts", "updated_at"]))
            }
            Self::Rm { name } => client.delete(&route(&name)).await,
        }
    }
}

/// Reads a secret's value from stdin. A single line loses the newline that `echo` or an editor adds. A value of several
/// lines keeps its last newline, which a PEM key needs.
async fn read_value() -> anyhow::Result<String> {
    let is_terminal = io::stdin().is_terminal();
    let read = move || {
        // The limit is generous because UTF-16 takes up to twice as many bytes. The server checks the exact size.
        let mut stdin = io::stdin().lock().take(4 * MAX_VALUE_BYTES as u64);
        let mut bytes = Vec::new();
        if is_terminal {
            stdin.read_until(b'\n', &mut bytes)?;
        } else {
            stdin.read_to_end(&mut bytes)?;
        }
        io::Result::Ok(bytes)
    };
    let bytes = if is_terminal {
        read_without_echo(hearth_engine::blocking(read)).await?
    } else {
        hearth_engine::blocking(read).await?
    };

    let text = Text::decode(&bytes, "the value on stdin")
        .context("a secret is text; encode other bytes, as with base64")?
        .content;
    let value = if text.trim_end().contains('\n') { &text } else { text.trim_end_matches('\n') };
    ensure!(!value.is_empty(), "stdin has no value; use `printf %s \"$VALUE\" | hearth secret set NAME`, or `< FILE`");
    if value.len() < SHORT_VALUE_BYTES {
        progress(
            "warning: this is so short that ordinary text may have it, and the gateway replaces it in every response",
        );
    }
    Ok(value.into())
}

/// Prompts for a value and awaits `read` with the terminal's echo off. Echo is restored even after Ctrl-C.
async fn read_without_echo(read: impl Future<Output = io::Result<Vec<u8>>>) -> anyhow::Result<Vec<u8>> {
    let before = termios::tcgetattr(io::stdin())?;
    let mut signals = crate::server::StopSignals::listen()?;
    let mut quiet = before.clone();
    quiet.local_modes.remove(LocalModes::ECHO);
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &quiet)?;

    progress("type the value, which is not shown, and press Enter");
    let outcome = tokio::select! {
        bytes = read => bytes.map_err(Into::into),
        () = signals.next() => Err(anyhow::anyhow!("interrupted")),
    };
    termios::tcsetattr(io::stdin(), OptionalActions::Now, &before)?;
    outcome
}
