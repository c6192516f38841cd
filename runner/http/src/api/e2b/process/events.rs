//! Streams a command's output and its exit as the events of the service `process.Process`.

use std::rc::Rc;
use std::sync::Arc;

use actix_web::HttpResponse;
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::error::Code;
use hearth_engine::sandboxes::OutputGate;
use hearth_link::exec::Event;
use hearth_link::message::{Channel, Exit};
use hearth_pool::{Events, Sandbox};
use serde_json::{Value, json};

use crate::api::e2b::call::Call;
use crate::api::e2b::connect;
use crate::api::e2b::error::Result;

/// The exit code that envd reports for a command that a signal ended.
const SIGNALLED_EXIT_CODE: i32 = -1;

/// Responds with a stream of a command's events. The stream holds no `UseGuard`, so a pause does not wait for it.
pub fn stream_events(call: &Call, pid: u32, has_terminal: bool, events: Events) -> HttpResponse {
    let sandbox = call.guard.sandbox.clone();
    let gate = Rc::new(call.guard.detached_gate());
    let mut translator = EventTranslator { sandbox, gate: gate.clone(), events, has_terminal, has_ended: false };
    let mut committing = Box::pin(async move { gate.commit_continually().await });
    let next = async move || {
        tokio::select! {
            biased;
            message = translator.next() => message,
            error = &mut committing => Err(error.into()),
        }
    };
    let first = json!({"event": {"start": {"pid": pid}}});
    let keepalive = json!({"event": {"keepalive": {}}});
    connect::stream_response(&call.request, first, keepalive, next)
}

/// Turns the guest's events for one command into E2B's messages.
struct EventTranslator {
    sandbox: Arc<Sandbox>,
    gate: Rc<OutputGate>,
    events: Events,
    has_terminal: bool,
    has_ended: bool,
}

impl EventTranslator {
    /// Returns the next message, or `None` once the command's exit has been returned.
    async fn next(&mut self) -> Result<Option<Value>> {
        if self.has_ended {
            return Ok(None);
        }
        let event = loop {
            match self.events.next().await {
                Ok(Event::Output(channel, bytes)) => break self.describe_output(channel, &bytes),
                // E2B has no event for output that was lost.
                Ok(Event::Dropped(_)) => {}
                Ok(Event::Ended(ending)) if ending.timed_out => return Err(connect::deadline_exceeded()),
                Ok(Event::Ended(ending)) => {
                    self.has_ended = true;
                    let exit = self.describe_exit(ending.exit).await;
                    self.gate.pass().await?;
                    break exit;
                }
                Err(error) => {
                    let cause = self.sandbox.explain_failure(&error.to_string()).await;
                    return Err(Code::Unavailable.because(cause).into());
                }
            }
        };
        Ok(Some(json!({"event": event})))
    }

    fn describe_output(&self, channel: Channel, bytes: &[u8]) -> Value {
        let name = match channel {
            _ if self.has_terminal => "pty",
            Channel::Stdout => "stdout",
            Channel::Stderr => "stderr",
        };
        json!({"data": {name: BASE64_STANDARD.encode(bytes)}})
    }

    async fn describe_exit(&self, exit: Exit) -> Value {
        let exit_code = match exit {
            Exit::Code(code) => code,
            Exit::Signal(_) => SIGNALLED_EXIT_CODE,
        };
        let mut status = match exit {
            Exit::Code(code) => format!("exit status {code}"),
            Exit::Signal(libc::SIGKILL) => "signal: killed".into(),
            Exit::Signal(signal) => format!("signal: {signal}"),
        };
        let has_failed = exit_code != 0;
        if has_failed && self.sandbox.is_just_out_of_memory().await {
            status += " (out of memory)";
        }
        json!({"end": {
            "exitCode": exit_code,
            "exited": matches!(exit, Exit::Code(_)),
            "status": status,
            "error": has_failed.then_some(&status),
        }})
    }
}
