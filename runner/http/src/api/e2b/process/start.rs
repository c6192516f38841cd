//! Starts a command for the method `Start`.

use std::collections::BTreeMap;

use actix_web::HttpResponse;
use hearth_engine::sandboxes::SandboxHandle;
use hearth_link::exec::{Exec, Window};
use hearth_link::message::LOGIN_PATH;
use hearth_pool::Program;
use serde_json::json;

use super::events::stream_events;
use super::messages::{ProcessConfig, StartRequest};
use crate::api::commands::{CommandSpec, resolve_program};
use crate::api::e2b::call::Call;
use crate::api::e2b::connect;
use crate::api::e2b::error::Result;
use crate::api::e2b::templates::shown_template;
use crate::api::guest;

const MAX_LABEL_BYTES: usize = 16 << 10;

/// Starts a command, and streams its output. The command goes on if the caller leaves, but is killed at the call's
/// timeout.
pub async fn start(call: &Call, request: StartRequest) -> Result<HttpResponse> {
    let has_terminal = request.pty.is_some();
    let label = label_of(&request);
    let exec = Exec {
        program: program_of(call, request.process, has_terminal).await?,
        timeout_millis: connect::call_timeout(&call.request).map(|timeout| timeout.as_millis() as u64),
        terminal: request.pty.map(Window::from),
        keeps_stdin: has_terminal || request.stdin.unwrap_or(true),
        is_background: false,
        label,
    };
    let (pid, events) = guest::call(&call.guard, call.guard.sandbox.exec(exec, Vec::new())).await?;
    // The command line may hold a secret, so the log does not get it.
    call.engine.sandboxes.log_event(&call.sandbox, &format!("started the process {pid} as {}", call.user));
    // The command outlives this call and its guard, and the sandbox must count as busy until the command ends.
    call.guard.note_background_command();
    Ok(stream_events(call, pid, has_terminal, events))
}

/// Returns the JSON that the guest keeps with a command, so that `List` can return how the command was started.
///
/// A label that would be too long is left empty. `List` then returns only the start of the command line.
fn label_of(request: &StartRequest) -> String {
    let ProcessConfig { cmd, args, envs, cwd } = &request.process;
    let cwd = if cwd.is_empty() { None } else { Some(cwd) };
    let config = json!({"cmd": cmd, "args": args, "envs": envs.0, "cwd": cwd});
    let label = json!({"config": config, "tag": request.tag}).to_string();
    if label.len() <= MAX_LABEL_BYTES { label } else { String::new() }
}

/// Returns the program to run, with the environment that code written for E2B expects.
async fn program_of(call: &Call, config: ProcessConfig, has_terminal: bool) -> Result<Program> {
    let cwd = if config.cwd.is_empty() { config.cwd } else { call.resolve_path(&config.cwd).await? };
    let mut argv = vec![config.cmd];
    argv.extend(config.args);
    let spec = CommandSpec { argv, cwd, env: config.envs.0, user: Some(call.user.clone()), has_terminal };
    let mut program = resolve_program(&call.sandbox, spec);

    // The SDKs run commands in a login shell, whose profile resets `PATH`. This variable lets the shell restore it.
    if let Some(path) = program.env.get("PATH").cloned() {
        program.env.insert(LOGIN_PATH.into(), path);
    }
    add_e2b_variables(&mut program.env, &call.sandbox);
    Ok(program)
}

/// Adds the variables by which code can tell that it runs on E2B, unless they are set.
pub fn add_e2b_variables(env: &mut BTreeMap<String, String>, sandbox: &SandboxHandle) {
    let template = shown_template(&sandbox.record().spec.settings.template).to_owned();
    for (name, value) in [("E2B_SANDBOX", "true"), ("E2B_SANDBOX_ID", &sandbox.id), ("E2B_TEMPLATE_ID", &template)] {
        env.entry(name.into()).or_insert(value.into());
    }
}
