//! Serves `/v1/sandboxes/{id}/processes`, which lists and controls the commands that have been started in a sandbox.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::{SandboxHandle, UseGuard};
use hearth_link::exec::CommandInfo;
use hearth_model::config::values::SignalNumber;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::exec::{DEFAULT_TIMEOUT, Terminal};
use super::follower::Follower;
use super::output::{Encoding, ExitStatus};
use crate::api::extract::SandboxInPath;
use crate::api::guest;
use crate::api::input::{JsonBody, UPLOAD_TIMEOUT, path_param, query};
use crate::api::output::{no_content, with_recovery_header};
use crate::api::paging::whole_list;
use crate::body_memory::BodyMemory;
use crate::request_body::BodyReader;

/// A command that is running, or that ended while no caller was waiting for it.
#[derive(Serialize, JsonSchema)]
pub struct Process {
    pid: u32,
    command: String,
    running: bool,
    background: bool,
    /// Whether the command has a terminal.
    pty: bool,
    #[serde(flatten)]
    status: ExitStatus,
}

fn describe(command: CommandInfo) -> Process {
    Process {
        pid: command.pid,
        command: command.command,
        running: command.ending.is_none(),
        background: command.is_background,
        pty: command.has_terminal,
        status: command.ending.map(ExitStatus::of).unwrap_or_default(),
    }
}

pub async fn list(SandboxInPath(sandbox): SandboxInPath) -> Result<HttpResponse> {
    let guard = sandbox.enter().await?;
    let commands = guest::call(&guard, guard.sandbox.commands()).await;
    with_recovery_header(&sandbox, commands.map(|commands| whole_list(commands.into_iter().map(describe))))
}

/// Wakes the sandbox if need be, and calls `action` with the pid that the request's path names.
async fn with_process(
    sandbox: &Arc<SandboxHandle>,
    request: &HttpRequest,
    action: impl AsyncFnOnce(UseGuard, u32) -> Result<HttpResponse>,
) -> Result<HttpResponse> {
    let pid = path_param(request, "pid").parse().map_err(|_| Code::NotFound.because("a pid is a number"))?;
    let guard = sandbox.enter().await?;
    with_recovery_header(sandbox, action(guard, pid).await)
}

/// The query of a request that follows a command.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct AttachQuery {
    encoding: Encoding,
}

pub async fn attach(
    SandboxInPath(sandbox): SandboxInPath,
    body_memory: web::Data<BodyMemory>,
    request: HttpRequest,
) -> Result<HttpResponse> {
    let output_memory = body_memory.authenticated(&sandbox.record().org);
    with_process(&sandbox, &request, async |guard, pid| {
        let AttachQuery { encoding } = query(&request)?;
        let events = guest::call(&guard, guard.sandbox.attach(pid)).await?;
        let follower = Follower { guard, events, encoding, pid, kills_on_drop: false };
        follower.respond(&request, DEFAULT_TIMEOUT, output_memory).await
    })
    .await
}

/// The query of a request that writes to a command's stdin.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct StdinQuery {
    /// Whether to close stdin after the body has been written.
    close: bool,
}

pub async fn write_stdin(
    SandboxInPath(sandbox): SandboxInPath,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    with_process(&sandbox, &request, async |guard, pid| {
        let StdinQuery { close } = query(&request)?;
        let body = BodyReader::new(&request, payload, u64::MAX, UPLOAD_TIMEOUT);
        guest::upload(&guard, body, async |input| guard.sandbox.feed(pid, input, close).await).await?;
        Ok(no_content())
    })
    .await
}

/// A signal for a command's process group.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Signal {
    /// The signal's number, or a name such as `TERM`.
    signal: SignalNumber,
}

pub async fn signal(
    SandboxInPath(sandbox): SandboxInPath,
    request: HttpRequest,
    body: JsonBody<Signal>,
) -> Result<HttpResponse> {
    with_process(&sandbox, &request, async |guard, pid| {
        let Signal { signal } = body.read().await?;
        guest::call(&guard, guard.sandbox.signal(pid, signal.0)).await?;
        Ok(no_content())
    })
    .await
}

pub async fn kill(SandboxInPath(sandbox): SandboxInPath, request: HttpRequest) -> Result<HttpResponse> {
    with_process(&sandbox, &request, async |guard, pid| {
        guest::call(&guard, guard.sandbox.signal(pid, libc::SIGKILL)).await?;
        Ok(no_content())
    })
    .await
}

pub async fn resize(
    SandboxInPath(sandbox): SandboxInPath,
    request: HttpRequest,
    body: JsonBody<Terminal>,
) -> Result<HttpResponse> {
    with_process(&sandbox, &request, async |guard, pid| {
        let terminal = body.read().await?;
        guest::call(&guard, guard.sandbox.resize(pid, terminal.into())).await?;
        Ok(no_content())
    })
    .await
}
