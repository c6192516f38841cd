//! Follows code that is running in a code interpreter. Dropping an [`Execution`] interrupts the code.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse};
use bytes::Bytes;
use hearth_engine::error::{Code, Error, Result};
use hearth_engine::sandboxes::{SandboxHandle, UseGuard};
use hearth_pool::Reply;
use hyper::Method;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::client::send;
use crate::api::commands::{CommandSpec, resolve_program};
use crate::api::guest::STEP_TIMEOUT;
use crate::api::output::{NDJSON, StreamResult, error_line, send_line, streamed};
use crate::response_body::{BodySender, StreamError};

/// How often silent code sends a line, so that no proxy takes the connection for dead.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);

/// The body of the interpreter's `POST /execute`.
#[derive(Serialize)]
pub struct Submission {
    pub code: String,
    pub context_id: Option<String>,
    pub language: Option<String>,
    /// The variables for this code alone.
    pub env_vars: BTreeMap<String, String>,
    /// The variables of the sandbox's commands. A kernel that was running in the template's snapshot lacks them.
    pub sandbox_env: BTreeMap<String, String>,
}

pub fn sandbox_variables(sandbox: &SandboxHandle) -> BTreeMap<String, String> {
    let no_command =
        CommandSpec { argv: Vec::new(), cwd: String::new(), env: BTreeMap::new(), user: None, has_terminal: false };
    resolve_program(sandbox, no_command).env
}

/// How a stream ends if the sandbox fails.
#[derive(Clone, Copy)]
pub enum OnFailure {
    SendError,
    BreakOff,
}

pub struct Execution {
    guard: UseGuard,
    /// The interpreter's events, one JSON object on each line.
    events: Reply,
}

/// Returns the event that ends code which has run for too long.
pub fn timeout_event(limit: Duration) -> Value {
    let value = format!("the code was interrupted after {}", humantime::format_duration(limit));
    json!({"type": "error", "name": "Timeout", "value": value, "traceback": ""})
}

impl Execution {
    pub async fn start(sandbox: &Arc<SandboxHandle>, submission: &Submission) -> Result<Self> {
        let guard = sandbox.enter().await?;
        let events = send(&guard, Method::POST, "/execute", Some(submission)).await?;
        Ok(Self { guard, events })
    }

    /// Returns the next piece of the events, or `None` once the code has ended. This is cancel safe.
    pub async fn next_piece(&mut self) -> std::io::Result<Option<Bytes>> {
        self.events.next_piece().await
    }

    pub async fn explain_failure(&self) -> Error {
        Code::FunctionFailed.because(self.guard.sandbox.explain_failure("the code interpreter has stopped").await)
    }

    /// Interrupts the code if it is still running, and waits until what it has written is saved.
    pub async fn finish(self) -> Result<()> {
        drop(self.events);
        self.guard.gate().pass().await
    }

    /// Responds with the events as they come.
    pub fn stream(self, request: &HttpRequest, time_limit: Option<Duration>, on_failure: OnFailure) -> HttpResponse {
        streamed(request, NDJSON, STEP_TIMEOUT, move |sender| self.send_events(sender, time_limit, on_failure))
    }

    async fn send_events(
        mut self,
        sender: BodySender,
        time_limit: Option<Duration>,
        on_failure: OnFailure,
    ) -> StreamResult {
        let gate = self.guard.detached_gate();
        let mut committing = Box::pin(gate.commit_continually());
        let mut time_up = Box::pin(sleep(time_limit.unwrap_or(Duration::MAX)));
        let mut overdue = Box::pin(sleep(time_limit.unwrap_or(Duration::MAX).saturating_add(STEP_TIMEOUT)));
        let mut is_between_lines = true;
        let outcome = loop {
            tokio::select! {
                piece = self.next_piece() => match piece {
                    Ok(Some(piece)) => {
                        is_between_lines = piece.ends_with(b"\n");
                        sender.send(Some(piece)).await?;
                    }
                    Ok(None) => break self.finish().await,
                    Err(_) => break Err(self.explain_failure().await),
                },
                () = &mut time_up, if is_between_lines => {
                    send_line(&sender, timeout_event(time_limit.unwrap_or_default())).await?;
                    break self.finish().await;
                }
                () = &mut overdue => break Err(Code::Timeout.because("the code interpreter has left a line unfinished")),
                () = sleep(HEARTBEAT_INTERVAL), if is_between_lines => send_line(&sender, json!({"type": "keepalive"})).await?,
                error = &mut committing => break Err(error),
                () = sender.caller_left() => return Err(StreamError::Caller),
            }
        };

        match (outcome, on_failure) {
            (Ok(()), _) => {}
            (Err(error), OnFailure::SendError) if is_between_lines => send_line(&sender, error_line(&error)).await?,
            (Err(error), _) => return Err(StreamError::upstream(error)),
        }
        sender.send(None).await
    }
}
