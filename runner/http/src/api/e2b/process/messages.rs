//! The requests of the service `process.Process`, as the SDKs send them.

use hearth_link::exec::Window;
use hearth_model::config::values::Env;
use serde::Deserialize;

/// The request of the method `Start`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartRequest {
    pub process: ProcessConfig,
    pub pty: Option<Pty>,
    /// A name by which later calls can select the command.
    pub tag: Option<String>,
    /// Whether stdin stays open for later writes, which is the default.
    pub stdin: Option<bool>,
}

/// The command to start.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProcessConfig {
    pub cmd: String,
    pub args: Vec<String>,
    pub envs: Env,
    pub cwd: String,
}

/// A command's terminal.
#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Pty {
    size: PtySize,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct PtySize {
    rows: u16,
    cols: u16,
}

impl From<Pty> for Window {
    fn from(pty: Pty) -> Self {
        Self { rows: pty.size.rows, cols: pty.size.cols }
    }
}

/// The fields of all the requests that are about a running command. Each method reads the fields that it needs.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProcessRequest {
    pub process: Selector,
    pub input: Option<Input>,
    pub pty: Option<Pty>,
    signal: Option<String>,
}

impl ProcessRequest {
    /// Returns the signal to send, unless the request names none of the signals that E2B has.
    pub fn signal_number(&self) -> Option<i32> {
        match self.signal.as_deref()? {
            "SIGNAL_SIGKILL" => Some(libc::SIGKILL),
            "SIGNAL_SIGTERM" => Some(libc::SIGTERM),
            _ => None,
        }
    }
}

/// Says which running command a request is about.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Selector {
    Pid(u32),
    Tag(String),
}

/// Bytes for a command to read, in base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Input {
    Stdin(String),
    Pty(String),
}

/// One message in the stream of the method `StreamInput`.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}
