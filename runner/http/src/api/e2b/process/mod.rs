//! Serves the Connect service `process.Process`, which runs commands and terminals.

mod events;
mod messages;
mod start;

use std::collections::BTreeMap;

use actix_web::{HttpResponse, web};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::error::Code;
use hearth_link::exec::CommandInfo;
use serde_json::{Value, json};

use self::events::stream_events;
use self::messages::{Input, InputEvent, ProcessRequest, Selector};
pub use self::start::add_e2b_variables;
use super::call::Call;
use super::connect::{self, MessageReader};
use super::error::{E2bError, Result};
use crate::api::guest;

/// Runs the service's method of the given name.
pub async fn handle(method: &str, call: Call, payload: web::Payload) -> Result<HttpResponse> {
    match method {
        "Start" => start::start(&call, connect::read_only_message(&call, payload).await?).await,
        "Connect" => attach(&call, connect::read_only_message(&call, payload).await?).await,
        "List" => list(&call, payload).await,
        "StreamInput" => stream_input(&call, payload).await,
        "SendInput" | "CloseStdin" | "SendSignal" | "Update" => {
            control(&call, method, connect::read_unary(&call, payload).await?).await?;
            Ok(HttpResponse::Ok().json(json!({})))
        }
        _ => Err(E2bError::unsupported(&format!("the call {method}"))),
    }
}

/// Streams the further output of a command that is already running.
async fn attach(call: &Call, request: ProcessRequest) -> Result<HttpResponse> {
    let command = find_running(call, &request.process).await?;
    let events = guest::call(&call.guard, call.guard.sandbox.follow(command.pid)).await?;
    Ok(stream_events(call, command.pid, command.has_terminal, events))
}

async fn list(call: &Call, payload: web::Payload) -> Result<HttpResponse> {
    // The message has no arguments, and is read only to refuse a malformed request.
    connect::read_unary::<Value>(call, payload).await?;
    let commands = running_commands(call).await?;
    Ok(HttpResponse::Ok().json(json!({"processes": Value::from_iter(commands.iter().map(describe))})))
}

/// Writes a stream of input to a command. The stream's `start` event says which command that is.
async fn stream_input(call: &Call, payload: web::Payload) -> Result<HttpResponse> {
    let mut reader = MessageReader::new(call, payload)?;
    let mut pid = None;
    while let Some(event) = reader.next().await? {
        match event {
            InputEvent::Start { process } => pid = Some(find_running(call, &process).await?.pid),
            InputEvent::Data { input } => {
                let pid = pid.ok_or_else(|| Code::Invalid.because("`start` comes first"))?;
                write_input(call, pid, &input).await?;
            }
            InputEvent::Keepalive {} => {}
        }
    }
    Ok(connect::single_message_response(&json!({})))
}

/// Runs one of the methods that act on a running command and return nothing.
async fn control(call: &Call, method: &str, request: ProcessRequest) -> Result<()> {
    let pid = find_running(call, &request.process).await?.pid;
    let sandbox = &call.guard.sandbox;
    match method {
        "SendInput" if let Some(input) = &request.input => write_input(call, pid, input).await,
        "CloseStdin" => feed_stdin(call, pid, b"", AfterWrite::Close).await,
        "SendSignal" if let Some(signal) = request.signal_number() => {
            Ok(guest::call(&call.guard, sandbox.signal(pid, signal)).await?)
        }
        "Update" if let Some(pty) = request.pty => Ok(guest::call(&call.guard, sandbox.resize(pid, pty.into())).await?),
        _ => Err(Code::Invalid.because(format!("{method} lacks its `input`, `signal` or `pty`")).into()),
    }
}

async fn write_input(call: &Call, pid: u32, input: &Input) -> Result<()> {
    let (Input::Stdin(encoded) | Input::Pty(encoded)) = input;
    let bytes = BASE64_STANDARD.decode(encoded).map_err(|_| Code::Invalid.because("`input` is not base64"))?;
    feed_stdin(call, pid, &bytes, AfterWrite::KeepOpen).await
}

/// What happens to a command's stdin after a write.
#[derive(PartialEq)]
enum AfterWrite {
    KeepOpen,
    Close,
}

async fn feed_stdin(call: &Call, pid: u32, bytes: &[u8], after: AfterWrite) -> Result<()> {
    let outcome = guest::call(&call.guard, call.guard.sandbox.feed(pid, bytes, after == AfterWrite::Close)).await;
    // The guest's advice for a closed stdin names the option of `/v1`, and E2B's SDKs have another name for that
    // option.
    outcome.map_err(|error| error.code().because(error.to_string().replace("`keep_stdin`", "`stdin`")).into())
}

async fn running_commands(call: &Call) -> Result<Vec<CommandInfo>> {
    let mut commands = guest::call(&call.guard, call.guard.sandbox.commands()).await?;
    commands.retain(|command| command.ending.is_none());
    Ok(commands)
}

async fn find_running(call: &Call, selector: &Selector) -> Result<CommandInfo> {
    let is_selected = |command: &CommandInfo| match selector {
        Selector::Pid(pid) => command.pid == *pid,
        Selector::Tag(tag) => describe(command)["tag"] == **tag,
    };
    let commands = running_commands(call).await?;
    commands.into_iter().find(is_selected).ok_or_else(|| Code::NotFound.because("no such command is running").into())
}

/// Describes a command by the label that `start` gave it, or by its command line if it has no such label.
fn describe(command: &CommandInfo) -> Value {
    let mut described = match serde_json::from_str::<BTreeMap<String, Value>>(&command.label) {
        Ok(label) => json!(label),
        Err(_) => json!({"config": {"cmd": command.command}}),
    };
    described["pid"] = command.pid.into();
    described
}
