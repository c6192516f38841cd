//! Serves `POST /v1/sandboxes/{id}/exec`, which starts a command and usually waits for it to end.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::SandboxHandle;
use hearth_gateway::Credential;
use hearth_link::exec::{Exec, Window};
use hearth_model::config::values::{DurationSetting, Env};
use hearth_pool::Program;
use hearth_templates::project::CommandLine;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::follower::Follower;
use super::output::{Encoding, FinishedCommand};
use crate::api::extract::SandboxInPath;
use crate::api::guest;
use crate::api::input::JsonBody;
use crate::api::output::{wants_ndjson, with_recovery_header};
use crate::body_memory::BodyMemory;

/// The body's limit is high because the body holds the command's whole stdin.
const MAX_BODY_BYTES: u64 = 32 << 20;
/// The time limit of a command that has no `timeout`, unless it is streamed or runs in the background. It is also how
/// long a caller who attaches to a command without streaming waits for its end.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// The size of a terminal, in characters.
#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Terminal {
    rows: u16,
    cols: u16,
}

impl From<Terminal> for Window {
    fn from(terminal: Terminal) -> Self {
        Self { rows: terminal.rows, cols: terminal.cols }
    }
}

/// A command to run.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Command")]
pub struct ExecRequest {
    /// A line for `/bin/sh`, or a list of arguments.
    command: CommandLine,
    stdin: Option<String>,
    /// Whether stdin stays open for later writes. By default it stays open only with `pty`.
    keep_stdin: Option<bool>,
    /// The working folder.
    cwd: Option<String>,
    /// Variables to add to those of the sandbox.
    env: Option<Env>,
    /// The user to run as, such as `root`.
    user: Option<String>,
    /// When to kill the command. The default is 10 minutes, but a streamed or background command has no default.
    timeout: Option<DurationSetting>,
    /// Whether to return the command's pid at once, instead of waiting for its end.
    background: Option<bool>,
    encoding: Option<Encoding>,
    /// A terminal for the command. The terminal's output counts as stdout.
    pty: Option<Terminal>,
}

/// The outcome of a command, or only its pid if it runs in the background.
#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
pub enum CommandResult {
    #[expect(dead_code, reason = "this variant is for the schema; `Follower` sends the `FinishedCommand` itself")]
    Finished(FinishedCommand),
    Background {
        pid: u32,
    },
}

/// What a caller says about a command, before the sandbox's settings fill in the rest.
pub struct CommandSpec {
    pub argv: Vec<String>,
    /// The working folder. A relative or empty path counts from the sandbox's folder.
    pub cwd: String,
    pub env: BTreeMap<String, String>,
    pub user: Option<String>,
    pub has_terminal: bool,
}

/// Completes a command with what it inherits from its sandbox: the environment, the folder and the user.
pub fn resolve_program(sandbox: &SandboxHandle, command: CommandSpec) -> Program {
    let settings = sandbox.record().spec.settings;

    // Each source of variables overrides those before it.
    let mut env = BTreeMap::new();
    if command.has_terminal {
        env.insert("TERM".to_owned(), "xterm-256color".to_owned());
    }
    env.extend(settings.rules.credentials.iter().flat_map(Credential::variables));
    env.extend(settings.env);
    env.extend(command.env);

    Program {
        argv: command.argv,
        env,
        dir: Path::new(&settings.dir).join(command.cwd).to_string_lossy().into(),
        user: command.user.unwrap_or(settings.user),
        ..Program::default()
    }
}

impl ExecRequest {
    fn is_background(&self) -> bool {
        self.background.unwrap_or(false)
    }

    /// Returns how long the command may run, or `None` if it may run for ever.
    fn time_limit(&self, request: &HttpRequest) -> Option<Duration> {
        match &self.timeout {
            Some(timeout) => Some(timeout.0),
            None if self.is_background() || wants_ndjson(request) => None,
            None => Some(DEFAULT_TIMEOUT),
        }
    }

    /// Takes `stdin` out of the command, and decodes it.
    fn take_stdin(&mut self) -> Result<Vec<u8>> {
        let text = self.stdin.take().unwrap_or_default();
        match self.encoding.unwrap_or_default() {
            Encoding::Utf8 => Ok(text.into_bytes()),
            Encoding::Base64 => BASE64_STANDARD
                .decode(text)
                .map_err(|error| Code::Invalid.because(format!("`stdin` is not base64: {error}"))),
        }
    }

    /// Returns the message that has the guest start this command.
    fn into_exec(self, sandbox: &SandboxHandle, time_limit: Option<Duration>) -> Exec {
        let is_background = self.is_background();
        let has_terminal = self.pty.is_some();
        let spec = CommandSpec {
            argv: self.command.0,
            cwd: self.cwd.unwrap_or_default(),
            env: self.env.unwrap_or_default().0,
            user: self.user,
            has_terminal,
        };
        Exec {
            program: resolve_program(sandbox, spec),
            label: String::new(),
            timeout_millis: time_limit.map(|limit| limit.as_millis() as u64),
            terminal: self.pty.map(Window::from),
            keeps_stdin: self.keep_stdin.unwrap_or(has_terminal),
            is_background,
        }
    }
}

pub async fn exec(
    SandboxInPath(sandbox): SandboxInPath,
    body_memory: web::Data<BodyMemory>,
    request: HttpRequest,
    body: JsonBody<ExecRequest>,
) -> Result<HttpResponse> {
    let org = sandbox.record().org;
    let input_memory = body_memory.authenticated(&org);
    let mut command = body.read_large(MAX_BODY_BYTES, &input_memory).await?;

    let stdin = command.take_stdin()?;
    let encoding = command.encoding.unwrap_or_default();
    let is_background = command.is_background();
    let time_limit = command.time_limit(&request);
    let exec = command.into_exec(&sandbox, time_limit);

    let guard = sandbox.enter().await?;
    let run = async {
        let (pid, events) = guest::call(&guard, guard.sandbox.exec(exec, stdin)).await?;
        if is_background {
            guard.note_background_command();
            return Ok(HttpResponse::Ok().json(CommandResult::Background { pid }));
        }
        let follower = Follower { guard, events, encoding, pid, kills_on_drop: true };
        // The guest enforces the time limit. This longer wait ends the request if the guest does not. Only a streamed
        // command has no limit here, and a stream does not use `max_wait`.
        let max_wait = time_limit.unwrap_or_default() + guest::STEP_TIMEOUT;
        let output_memory = body_memory.authenticated(&org);
        follower.respond(&request, max_wait, output_memory).await
    };
    with_recovery_header(&sandbox, run.await)
}
