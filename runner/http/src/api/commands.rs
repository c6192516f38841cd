//! `/v1/sandboxes/{id}/exec` and `/processes`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::{SandboxHandle, UseGuard};
use hearth_link::exec::{Exec, Listed, Window};
use hearth_model::config::values::{Env, SignalNumber, Span};
use hearth_pool::Program;
use hearth_templates::project::CommandLine;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::following::{Encoding, Ended, Finished, Following, is_streamed};
use super::operation::Operation;
use super::sandboxes::{find, with_news};
use super::{
    List, MAX_JSON, NDJSON, Readiness, UPLOAD_TIMEOUT, in_path, json_body, large_json_body, query, whole_list, work,
};
use crate::request_body::Incoming;

const MAX_EXEC_JSON: u64 = 32 << 20;
/// For a command whose answer is not streamed.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("POST /sandboxes/{id}/exec", exec, "Runs a command")
            .takes::<Command>()
            .gives::<Begun>()
            .gives_bytes(NDJSON),
        Operation::new("GET /sandboxes/{id}/processes", list, "Lists its commands").gives::<List<Process>>(),
        Operation::new("GET /sandboxes/{id}/processes/{pid}", attach, "Follows a command's output")
            .query::<Attachment>()
            .gives::<Finished>()
            .gives_bytes(NDJSON),
        Operation::new("DELETE /sandboxes/{id}/processes/{pid}", kill, "Kills a command"),
        Operation::new("POST /sandboxes/{id}/processes/{pid}/stdin", feed, "Writes to its stdin")
            .query::<Feeding>()
            .takes_bytes(),
        Operation::new("POST /sandboxes/{id}/processes/{pid}/signal", signal, "Signals it").takes::<Signal>(),
        Operation::new("POST /sandboxes/{id}/processes/{pid}/resize", resize, "Resizes its terminal")
            .takes::<Terminal>(),
    ]
}

#[derive(Clone, Copy, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Terminal {
    rows: u16,
    cols: u16,
}

impl From<Terminal> for Window {
    fn from(Terminal { rows, cols }: Terminal) -> Self {
        Self { rows, cols }
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Command {
    command: CommandLine,
    stdin: Option<String>,
    keep_stdin: Option<bool>,
    cwd: Option<String>,
    env: Option<Env>,
    user: Option<String>,
    timeout: Option<Span>,
    background: Option<bool>,
    encoding: Option<Encoding>,
    pty: Option<Terminal>,
}

#[derive(Serialize, JsonSchema)]
#[serde(untagged)]
#[schemars(rename = "CommandResult")]
enum Begun {
    #[expect(dead_code, reason = "`Following` answers with what it holds")]
    Finished(Finished),
    Background {
        pid: u32,
    },
}

#[derive(Serialize, JsonSchema)]
struct Process {
    pid: u32,
    command: String,
    running: bool,
    background: bool,
    pty: bool,
    #[serde(flatten)]
    ended: Ended,
}

/// A command, with what it inherits from its sandbox.
pub fn program(
    kept: &SandboxHandle,
    argv: Vec<String>,
    cwd: &str,
    env: BTreeMap<String, String>,
    user: Option<String>,
    has_terminal: bool,
) -> Program {
    let settings = kept.record().lineage.settings;
    let terminal = has_terminal.then(|| ("TERM".to_owned(), "xterm-256color".to_owned()));
    let placeholders = settings.rules.credentials.iter().filter_map(hearth_gateway::Credential::variable);
    let env = terminal.into_iter().chain(placeholders).chain(settings.env).chain(env).collect();
    let dir = std::path::Path::new(&settings.dir).join(cwd).to_string_lossy().into();
    Program { argv, env, dir, user: user.unwrap_or(settings.user) }
}

async fn exec(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let org = kept.record().org;
    let input_memory = crate::BodyMemory::of(&request).authenticated(&org);
    let options: Command = large_json_body(&request, payload, MAX_EXEC_JSON, &input_memory).await?;
    let encoding = options.encoding.unwrap_or_default();
    let is_background = options.background.unwrap_or(false);
    let stdin = match (options.stdin.unwrap_or_default(), encoding) {
        (text, Encoding::Utf8) => text.into_bytes(),
        (text, Encoding::Base64) => BASE64_STANDARD
            .decode(text)
            .map_err(|error| Code::Invalid.because(format!("`stdin` is not base64: {error}")))?,
    };
    let span =
        options.timeout.map(|span| span.0).or((!is_background && !is_streamed(&request)).then_some(DEFAULT_TIMEOUT));
    let cwd = options.cwd.unwrap_or_default();
    let env = options.env.unwrap_or_default().0;
    let exec = Exec {
        program: program(&kept, options.command.0, &cwd, env, options.user, options.pty.is_some()),
        label: String::new(),
        timeout_millis: span.map(|span| span.as_millis() as u64),
        terminal: options.pty.map(Into::into),
        keeps_stdin: options.keep_stdin.unwrap_or(options.pty.is_some()),
        is_background,
    };
    let visit = kept.enter().await?;
    let outcome = async {
        let (pid, events) = work::ask(&visit, visit.sandbox.exec(exec, stdin)).await?;
        if is_background {
            visit.leaves_command();
            return Ok(HttpResponse::Ok().json(Begun::Background { pid }));
        }
        Following { visit, events, encoding, pid, kills: true }
            .respond(
                &request,
                span.unwrap_or_default() + work::TIMEOUT,
                crate::BodyMemory::of(&request).authenticated(&org),
            )
            .await
    };
    with_news(&kept, outcome.await)
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let describe = |command: Listed| Process {
        pid: command.pid,
        command: command.command,
        running: command.ending.is_none(),
        background: command.is_background,
        pty: command.has_terminal,
        ended: Ended::of(command.ending),
    };
    let visit = kept.enter().await?;
    with_news(
        &kept,
        work::ask(&visit, visit.sandbox.commands()).await.map(|all| whole_list(all.into_iter().map(describe))),
    )
}

/// Runs `work` in a visit to the sandbox, on the pid in the path.
async fn with_process(
    readiness: &Readiness,
    request: &HttpRequest,
    work: impl AsyncFnOnce(UseGuard, u32) -> Result<HttpResponse>,
) -> Result<HttpResponse> {
    let (_, kept) = find(readiness, request).await?;
    with_process_of(&kept, request, work).await
}

async fn with_process_of(
    kept: &Arc<SandboxHandle>,
    request: &HttpRequest,
    work: impl AsyncFnOnce(UseGuard, u32) -> Result<HttpResponse>,
) -> Result<HttpResponse> {
    let pid = in_path(request, "pid").parse().map_err(|_| Code::NotFound.because("a pid is a number"))?;
    with_news(kept, work(kept.enter().await?, pid).await)
}

fn no_content((): ()) -> HttpResponse {
    HttpResponse::NoContent().finish()
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Attachment {
    encoding: Encoding,
}

async fn attach(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let reservation = crate::BodyMemory::of(&request).authenticated(&kept.record().org);
    with_process_of(&kept, &request, async |visit, pid| {
        let Attachment { encoding } = query(&request)?;
        let events = work::ask(&visit, visit.sandbox.attach(pid)).await?;
        Following { visit, events, encoding, pid, kills: false }.respond(&request, DEFAULT_TIMEOUT, reservation).await
    })
    .await
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Feeding {
    close: bool,
}

async fn feed(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    with_process(&readiness, &request, async |visit, pid| {
        let Feeding { close } = query(&request)?;
        let body = Incoming::new(&request, payload, u64::MAX, UPLOAD_TIMEOUT);
        work::upload(&visit, body, async |input| visit.sandbox.feed(pid, input, close).await).await.map(no_content)
    })
    .await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Signal {
    signal: SignalNumber,
}

async fn signal(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    with_process(&readiness, &request, async |visit, pid| {
        let Signal { signal } = json_body(&request, payload, MAX_JSON).await?;
        work::ask(&visit, visit.sandbox.signal(pid, signal.0)).await.map(no_content)
    })
    .await
}

async fn kill(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    with_process(&readiness, &request, async |visit, pid| {
        work::ask(&visit, visit.sandbox.signal(pid, libc::SIGKILL)).await.map(no_content)
    })
    .await
}

async fn resize(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    with_process(&readiness, &request, async |visit, pid| {
        let window = json_body::<Terminal>(&request, payload, MAX_JSON).await?.into();
        work::ask(&visit, visit.sandbox.resize(pid, window)).await.map(no_content)
    })
    .await
}
