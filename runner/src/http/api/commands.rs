//! `/v1/sandboxes/{id}/exec` and `/processes`.

use std::collections::BTreeMap;
use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::{HttpRequest, HttpResponse, web};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_link::exec::{Ending, Event, Exec, Listed, Window};
use hearth_link::message::{Channel, Exit};
use hearth_pool::{Events, Program};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::sandboxes::{find, with_news};
use super::{MAX_JSON, NDJSON, Readiness, UPLOAD_PATIENCE, in_path, json_body, query, resource, whole_list, work};
use crate::config::values::{CommandLine, Env, SignalNumber, Span};
use crate::error::{Code, Result};
use crate::http::headers;
use crate::http::request_body::Incoming;
use crate::http::response_body::{Cut, Outlet, Relayed};
use crate::sandboxes::{Kept, Visit};

const MAX_EXEC_JSON: u64 = 32 << 20;
/// Of each of stdout and stderr, where they are not streamed.
const MAX_OUTPUT: usize = 10 << 20;
/// For a command whose answer is not streamed.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn routes(routes: &mut web::ServiceConfig) {
    routes
        .service(resource("/sandboxes/{id}/exec").post(exec))
        .service(resource("/sandboxes/{id}/processes").get(list))
        .service(resource("/sandboxes/{id}/processes/{pid}").get(attach).delete(kill))
        .service(resource("/sandboxes/{id}/processes/{pid}/stdin").post(feed))
        .service(resource("/sandboxes/{id}/processes/{pid}/signal").post(signal))
        .service(resource("/sandboxes/{id}/processes/{pid}/resize").post(resize));
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Encoding {
    #[default]
    #[serde(alias = "utf-8", alias = "text")]
    Utf8,
    Base64,
}

impl Encoding {
    /// Takes from `bytes`. Unless it `is_last`, a character that is not whole yet stays there.
    fn spell(self, bytes: &mut Vec<u8>, is_last: bool) -> String {
        let tail = bytes.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let is_unfinished =
            !is_last && self == Self::Utf8 && str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let rest = bytes.split_off(bytes.len() - if is_unfinished { tail.len() } else { 0 });
        let ready = std::mem::replace(bytes, rest);
        if self == Self::Base64 { BASE64_STANDARD.encode(ready) } else { String::from_utf8_lossy(&ready).into() }
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Options {
    command: CommandLine,
    stdin: Option<String>,
    keep_stdin: Option<bool>,
    cwd: Option<String>,
    env: Option<Env>,
    user: Option<String>,
    timeout: Option<Span>,
    background: Option<bool>,
    encoding: Option<Encoding>,
    pty: Option<Window>,
}

/// Kills a command that its caller was waiting for, if the caller leaves first.
struct Following {
    visit: Visit,
    events: Events,
    encoding: Encoding,
    pid: u32,
    kills: bool,
}

impl Drop for Following {
    fn drop(&mut self) {
        if self.kills {
            self.visit.sandbox.kill(self.pid);
        }
    }
}

fn describe_ending(ending: Option<Ending>) -> Value {
    let (code, signal) = match ending.map(|ending| ending.exit) {
        Some(Exit::Code(code)) => (Some(code), None),
        Some(Exit::Signal(signal)) => (Some(signal.saturating_add(128)), Some(signal)),
        None => (None, None),
    };
    json!({"exit_code": code, "signal": signal, "timed_out": ending.is_some_and(|ending| ending.timed_out)})
}

impl Following {
    async fn next(&mut self) -> Result<Event> {
        match self.events.next().await {
            Ok(event) => {
                self.kills &= !matches!(event, Event::Ended(_));
                Ok(event)
            }
            Err(error) => {
                let cause = work::explain(&self.visit, error.into()).await;
                Err(cause.code.because(format!(
                    "{cause} (a suspended command goes on after the wake; this one has the pid {})",
                    self.pid
                )))
            }
        }
    }

    async fn describe(&self, ending: Ending) -> Value {
        let mut described = describe_ending(Some(ending));
        described["out_of_memory"] =
            (ending.exit != Exit::Code(0) && self.visit.sandbox.is_just_out_of_memory().await).into();
        described
    }

    /// Waits for the command's end. The guest enforces the timeout, but is not relied on for that.
    async fn collect(mut self, patience: Duration) -> Result<HttpResponse> {
        let (mut outputs, mut truncated) = ([Vec::new(), Vec::new()], false);
        let gather = async {
            loop {
                match self.next().await? {
                    Event::Output(channel, bytes) => {
                        let output = &mut outputs[channel as usize];
                        let room = MAX_OUTPUT - output.len();
                        truncated |= bytes.len() > room;
                        output.extend_from_slice(&bytes[..bytes.len().min(room)]);
                    }
                    Event::Dropped(_) => truncated = true,
                    Event::Ended(ending) => return Result::Ok(ending),
                }
            }
        };
        let late =
            |_| Code::Timeout.because("the command has not ended; follow it with `Accept: application/x-ndjson`");
        let ending = timeout(patience, gather).await.map_err(late)??;
        let mut answer = self.describe(ending).await;
        let [stdout, stderr] = outputs.map(|mut bytes| Value::from(self.encoding.spell(&mut bytes, true)));
        (answer["stdout"], answer["stderr"], answer["truncated"]) = (stdout, stderr, truncated.into());
        Ok(HttpResponse::Ok().json(answer))
    }

    async fn stream(mut self, outlet: Outlet) -> std::result::Result<(), Cut> {
        let say = async |line: Value| outlet.send(Some(format!("{line}\n").into())).await;
        let say_output = async |channel: Channel, text: String| match channel {
            _ if text.is_empty() => Ok(()),
            Channel::Stdout => say(json!({"stdout": text})).await,
            Channel::Stderr => say(json!({"stderr": text})).await,
        };
        say(json!({"pid": self.pid})).await?;
        let mut held = [Vec::new(), Vec::new()];
        let last = loop {
            let event = tokio::select! {
                event = self.next() => event,
                () = outlet.caller_left() => return Err(Cut::Caller),
            };
            match event {
                Ok(Event::Output(channel, bytes)) => {
                    held[channel as usize].extend(bytes);
                    say_output(channel, self.encoding.spell(&mut held[channel as usize], false)).await?;
                }
                Ok(Event::Dropped(count)) => say(json!({"dropped": count})).await?,
                Ok(Event::Ended(ending)) => break self.describe(ending).await,
                Err(error) => break json!({"error": {"code": error.code.name_and_status().0, "detail": error.detail}}),
            }
        };
        for channel in [Channel::Stdout, Channel::Stderr] {
            say_output(channel, self.encoding.spell(&mut held[channel as usize], true)).await?;
        }
        drop(self);
        say(last).await?;
        outlet.send(None).await
    }

    async fn respond(self, request: &HttpRequest, patience: Duration) -> Result<HttpResponse> {
        if !is_streamed(request) {
            return self.collect(patience).await;
        }
        let mut response = HttpResponse::Ok().content_type(NDJSON).body(Relayed::spawn(
            BodySize::Stream,
            work::PATIENCE,
            |outlet| self.stream(outlet),
            |_| {},
        ));
        headers::frame_for(request, &mut response);
        Ok(response)
    }
}

fn is_streamed(request: &HttpRequest) -> bool {
    headers::request_lists(request, "accept", NDJSON)
}

/// A command, with what it inherits from its sandbox.
pub fn program(
    kept: &Kept,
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
    let options: Options = json_body(&request, payload, MAX_EXEC_JSON).await?;
    let (encoding, is_background) = (options.encoding.unwrap_or_default(), options.background.unwrap_or(false));
    let stdin = match (options.stdin.unwrap_or_default(), encoding) {
        (text, Encoding::Utf8) => text.into_bytes(),
        (text, Encoding::Base64) => BASE64_STANDARD
            .decode(text)
            .map_err(|error| Code::Invalid.because(format!("`stdin` is not base64: {error}")))?,
    };
    let span =
        options.timeout.map(|span| span.0).or((!is_background && !is_streamed(&request)).then_some(DEFAULT_TIMEOUT));
    let (cwd, env) = (options.cwd.unwrap_or_default(), options.env.unwrap_or_default().0);
    let exec = Exec {
        program: program(&kept, options.command.0, &cwd, env, options.user, options.pty.is_some()),
        label: String::new(),
        timeout_millis: span.map(|span| span.as_millis() as u64),
        terminal: options.pty,
        keeps_stdin: options.keep_stdin.unwrap_or(options.pty.is_some()),
        is_background,
    };
    let visit = kept.enter().await?;
    let outcome = async {
        let (pid, events) = work::ask(&visit, visit.sandbox.exec(exec, stdin)).await?;
        if is_background {
            visit.leaves_command();
            return Ok(HttpResponse::Ok().json(json!({"pid": pid})));
        }
        Following { visit, events, encoding, pid, kills: true }
            .respond(&request, span.unwrap_or_default() + work::PATIENCE)
            .await
    };
    with_news(&kept, outcome.await)
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (_, kept) = find(&readiness, &request).await?;
    let describe = |command: Listed| {
        let mut item = describe_ending(command.ending);
        (item["pid"], item["command"], item["running"]) =
            (command.pid.into(), command.command.into(), command.ending.is_none().into());
        (item["background"], item["pty"]) = (command.is_background.into(), command.has_terminal.into());
        item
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
    work: impl AsyncFnOnce(Visit, u32) -> Result<HttpResponse>,
) -> Result<HttpResponse> {
    let (_, kept) = find(readiness, request).await?;
    let pid = in_path(request, "pid").parse().map_err(|_| Code::NotFound.because("a pid is a number"))?;
    with_news(&kept, work(kept.enter().await?, pid).await)
}

fn no_content((): ()) -> HttpResponse {
    HttpResponse::NoContent().finish()
}

async fn attach(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Options {
        encoding: Encoding,
    }
    with_process(&readiness, &request, async |visit, pid| {
        let (Options { encoding }, events) = (query(&request)?, work::ask(&visit, visit.sandbox.attach(pid)).await?);
        Following { visit, events, encoding, pid, kills: false }.respond(&request, DEFAULT_TIMEOUT).await
    })
    .await
}

async fn feed(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Options {
        close: bool,
    }
    with_process(&readiness, &request, async |visit, pid| {
        let (Options { close }, body) = (query(&request)?, Incoming::new(&request, payload, u64::MAX, UPLOAD_PATIENCE));
        work::upload(&visit, body, async |input| visit.sandbox.feed(pid, input, close).await).await.map(no_content)
    })
    .await
}

async fn signal(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        signal: SignalNumber,
    }
    with_process(&readiness, &request, async |visit, pid| {
        let Options { signal } = json_body(&request, payload, MAX_JSON).await?;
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
        let window = json_body(&request, payload, MAX_JSON).await?;
        work::ask(&visit, visit.sandbox.resize(pid, window)).await.map(no_content)
    })
    .await
}
