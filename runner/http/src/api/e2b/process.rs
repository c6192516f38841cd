//! The service `process.Process`: commands and terminals.

use std::collections::BTreeMap;
use std::sync::Arc;

use actix_web::{HttpResponse, web};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::error::Code;
use hearth_link::exec::{Ending, Event, Exec, Listed, Window};
use hearth_link::message::{Channel, Exit, LOGIN_PATH};
use hearth_model::config::values::Env;
use hearth_pool::{Events, Sandbox};
use serde::Deserialize;
use serde_json::{Value, json};

use super::super::{commands, work};
use super::connect::{
    Messages, unary, {self},
};
use super::data_plane::Call;
use super::{Fault, Result};

/// Of what a command was started with, which the list gives back. A longer one is listed by its beginning.
const MAX_LABEL: usize = 16 << 10;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Config {
    cmd: String,
    args: Vec<String>,
    envs: Env,
    cwd: String,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Size {
    rows: u16,
    cols: u16,
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct Pty {
    size: Size,
}

impl From<Pty> for Window {
    fn from(Pty { size: Size { rows, cols } }: Pty) -> Self {
        Self { rows, cols }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Start {
    process: Config,
    pty: Option<Pty>,
    tag: Option<String>,
    stdin: Option<bool>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Selector {
    Pid(u32),
    Tag(String),
}

/// In base64.
#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Input {
    Stdin(String),
    Pty(String),
}

/// What any of the other calls may have.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct About {
    process: Selector,
    input: Option<Input>,
    pty: Option<Pty>,
    signal: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum InputEvent {
    Start { process: Selector },
    Data { input: Input },
    Keepalive {},
}

pub async fn answer(method: &str, call: Call, payload: web::Payload) -> Result<HttpResponse> {
    let visit = &call.visit;
    match method {
        "Start" => start(&call, Messages::only(&call, payload).await?).await,
        "Connect" => {
            let command = find(&call, Messages::only::<About>(&call, payload).await?.process).await?;
            let events = work::ask(visit, visit.sandbox.follow(command.pid)).await?;
            Ok(follow(&call, command.pid, command.has_terminal, events))
        }
        "List" => {
            unary::<Value>(&call, payload).await?;
            Ok(HttpResponse::Ok()
                .json(json!({"processes": Value::from_iter(running(&call).await?.iter().map(describe))})))
        }
        "StreamInput" => {
            let mut messages = Messages::new(&call, payload)?;
            let mut pid = None;
            while let Some(event) = messages.next().await? {
                match (event, pid) {
                    (InputEvent::Start { process }, _) => pid = Some(find(&call, process).await?.pid),
                    (InputEvent::Data { input }, Some(pid)) => feed(&call, pid, Some(input)).await?,
                    (InputEvent::Data { .. }, None) => return Err(Code::Invalid.because("`start` comes first").into()),
                    (InputEvent::Keepalive {}, _) => {}
                }
            }
            Ok(connect::single(&json!({})))
        }
        "SendInput" | "CloseStdin" | "SendSignal" | "Update" => {
            let About { process, input, pty, signal } = unary(&call, payload).await?;
            let pid = find(&call, process).await?.pid;
            let send = async |number| work::ask(visit, visit.sandbox.signal(pid, number)).await;
            match (method, signal.as_deref(), pty) {
                ("SendInput", ..) if input.is_some() => feed(&call, pid, input).await?,
                ("CloseStdin", ..) => feed(&call, pid, None).await?,
                ("SendSignal", Some("SIGNAL_SIGKILL"), _) => send(libc::SIGKILL).await?,
                ("SendSignal", Some("SIGNAL_SIGTERM"), _) => send(libc::SIGTERM).await?,
                ("Update", _, Some(pty)) => work::ask(visit, visit.sandbox.resize(pid, pty.into())).await?,
                _ => {
                    return Err(Code::Invalid.because(format!("{method} lacks its `input`, `signal` or `pty`")).into());
                }
            }
            Ok(HttpResponse::Ok().json(json!({})))
        }
        _ => Err(Fault::not_built(&format!("the call {method}"))),
    }
}

async fn running(call: &Call) -> Result<Vec<Listed>> {
    let mut commands = work::ask(&call.visit, call.visit.sandbox.commands()).await?;
    commands.retain(|command| command.ending.is_none());
    Ok(commands)
}

fn describe(command: &Listed) -> Value {
    let label = serde_json::from_str::<BTreeMap<String, Value>>(&command.label);
    let mut described = label.map_or_else(|_| json!({"config": {"cmd": command.command}}), |label| json!(label));
    described["pid"] = command.pid.into();
    described
}

async fn find(call: &Call, selector: Selector) -> Result<Listed> {
    let is_meant = |command: &Listed| match &selector {
        Selector::Pid(pid) => command.pid == *pid,
        Selector::Tag(tag) => describe(command)["tag"] == **tag,
    };
    let found = running(call).await?.into_iter().find(is_meant);
    Ok(found.ok_or_else(|| Code::NotFound.because("no such command is running"))?)
}

/// `None` closes its stdin.
async fn feed(call: &Call, pid: u32, input: Option<Input>) -> Result<()> {
    let digits = input.as_ref().map_or("", |(Input::Stdin(digits) | Input::Pty(digits))| digits);
    let bytes = BASE64_STANDARD.decode(digits).map_err(|_| Code::Invalid.because("`input` is not base64"))?;
    let fed = work::ask(&call.visit, call.visit.sandbox.feed(pid, &bytes[..], input.is_none())).await;
    Ok(fed.map_err(|error| error.code().because(error.to_string().replace("`keep_stdin`", "`stdin`")))?)
}

/// The command goes on if its caller leaves, and is killed at the call's deadline.
async fn start(call: &Call, Start { process, pty, tag, stdin }: Start) -> Result<HttpResponse> {
    let Config { cmd, args, envs, cwd } = process;
    let config = json!({"cmd": cmd, "args": args, "envs": envs.0, "cwd": Some(&cwd).filter(|cwd| !cwd.is_empty())});
    let label = Some(json!({"config": config, "tag": tag}).to_string()).filter(|label| label.len() <= MAX_LABEL);
    let cwd = if cwd.is_empty() { cwd } else { call.resolve(&cwd).await? };
    let user = Some(call.user.clone());
    let mut program = commands::program(&call.kept, [vec![cmd], args].concat(), &cwd, envs.0, user, pty.is_some());
    program.env.extend(program.env.get("PATH").cloned().map(|path| (LOGIN_PATH.into(), path)));
    let template = call.kept.record().lineage.settings.template;
    for (name, value) in [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &call.kept.id), ("E2B_TEMPLATE_ID", &template)] {
        program.env.entry(name.into()).or_insert(value.into());
    }
    let exec = Exec {
        program,
        timeout_millis: connect::timeout(&call.request).map(|span| span.as_millis() as u64),
        terminal: pty.map(Into::into),
        keeps_stdin: pty.is_some() || stdin != Some(false),
        is_background: false,
        label: label.unwrap_or_default(),
    };
    let (pid, events) = work::ask(&call.visit, call.visit.sandbox.exec(exec, Vec::new())).await?;
    call.visit.leaves_command();
    Ok(follow(call, pid, pty.is_some(), events))
}

/// The stream is no visit, so a pause does not wait for it.
fn follow(call: &Call, pid: u32, has_terminal: bool, mut events: Events) -> HttpResponse {
    let sandbox = call.visit.sandbox.clone();
    let mut has_ended = false;
    let next = async move || {
        while !has_ended {
            let event = match events.next().await {
                Ok(Event::Output(channel, bytes)) => {
                    let name = if channel == Channel::Stdout { "stdout" } else { "stderr" };
                    json!({"data": {if has_terminal { "pty" } else { name }: BASE64_STANDARD.encode(bytes)}})
                }
                Ok(Event::Dropped(_)) => continue,
                Ok(Event::Ended(Ending { timed_out: true, .. })) => return Err(connect::late()),
                Ok(Event::Ended(Ending { exit, .. })) => {
                    has_ended = true;
                    json!({"end": describe_exit(&sandbox, exit).await})
                }
                Err(error) => {
                    return Err(Code::Unavailable.because(sandbox.explain_failure(&error.to_string()).await).into());
                }
            };
            return Ok(Some(json!({"event": event})));
        }
        Ok(None)
    };
    connect::stream(
        &call.request,
        [json!({"event": {"start": {"pid": pid}}}), json!({"event": {"keepalive": {}}})],
        next,
    )
}

async fn describe_exit(sandbox: &Arc<Sandbox>, exit: Exit) -> Value {
    let (code, mut status) = match exit {
        Exit::Code(code) => (code, format!("exit status {code}")),
        Exit::Signal(libc::SIGKILL) => (-1, "signal: killed".into()),
        Exit::Signal(signal) => (-1, format!("signal: {signal}")),
    };
    if code != 0 && sandbox.is_just_out_of_memory().await {
        status += " (out of memory)";
    }
    json!({"exitCode": code, "exited": matches!(exit, Exit::Code(_)), "status": status, "error": (code != 0).then_some(&status)})
}
