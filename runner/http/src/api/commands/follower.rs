//! Follows a running command for a caller, and either streams its output or returns all of it at the end.

use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::UseGuard;
use hearth_link::exec::{CommandEnd, Event};
use hearth_link::message::{Channel, Exit};
use hearth_pool::Events;
use serde_json::json;
use tokio::time::timeout;

use super::output::{CollectedOutput, CommandOutcome, Encoding, ExitStatus, OutputBuffers};
use crate::api::guest;
use crate::api::output::{NDJSON, StreamResult, error_line, send_line, streamed, wants_ndjson};
use crate::body_memory::Reservation;
use crate::response_body::{BodySender, StreamError};

/// A caller's attachment to one command.
pub struct Follower {
    /// The guard that keeps the sandbox running while the command is followed.
    pub guard: UseGuard,
    pub events: Events,
    pub encoding: Encoding,
    pub pid: u32,
    /// Whether to kill the command if the caller leaves before it has ended.
    pub kills_on_drop: bool,
}

impl Drop for Follower {
    fn drop(&mut self) {
        if self.kills_on_drop {
            self.guard.sandbox.kill(self.pid);
        }
    }
}

impl Follower {
    /// Responds with a stream if the caller asked for one. Otherwise this waits up to `max_wait` for the command to
    /// end, and holds its output in memory that `reservation` covers.
    pub async fn respond(
        self,
        request: &HttpRequest,
        max_wait: Duration,
        reservation: Reservation,
    ) -> Result<HttpResponse> {
        if wants_ndjson(request) {
            Ok(streamed(request, NDJSON, guest::STEP_TIMEOUT, |sender| self.stream(sender)))
        } else {
            self.respond_at_end(max_wait, reservation).await
        }
    }

    async fn respond_at_end(mut self, max_wait: Duration, reservation: Reservation) -> Result<HttpResponse> {
        let mut output = CollectedOutput::new(reservation);
        let Ok(ending) = timeout(max_wait, self.collect_until_end(&mut output)).await else {
            return Err(
                Code::Timeout.because("the command has not ended; follow it with `Accept: application/x-ndjson`")
            );
        };
        let outcome = self.outcome_of(ending?).await?;
        Ok(HttpResponse::Ok().json(output.finish(outcome, self.encoding)))
    }

    async fn collect_until_end(&mut self, output: &mut CollectedOutput) -> Result<CommandEnd> {
        loop {
            match self.next_event().await? {
                Event::Output(channel, bytes) => output.add(channel, &bytes),
                Event::Dropped(_) => output.is_truncated = true,
                Event::Ended(ending) => return Ok(ending),
            }
        }
    }

    /// Sends a line with the pid, then a line for each piece of output, and last a line with the outcome or an error.
    async fn stream(mut self, sender: BodySender) -> StreamResult {
        send_line(&sender, json!({"pid": self.pid})).await?;

        // This holds back the start of a character whose other bytes have yet to arrive.
        let mut unsent = OutputBuffers::default();
        let gate = self.guard.detached_gate();
        let mut committing = Box::pin(gate.commit_continually());
        let last_line = loop {
            let event = tokio::select! {
                event = self.next_event() => event,
                error = &mut committing => Err(error),
                () = sender.caller_left() => return Err(StreamError::Caller),
            };
            match event {
                Ok(Event::Output(channel, bytes)) => {
                    unsent.of(channel).extend(bytes);
                    send_output(&sender, channel, self.encoding.encode_complete(unsent.of(channel))).await?;
                }
                Ok(Event::Dropped(count)) => send_line(&sender, json!({"dropped": count})).await?,
                Ok(Event::Ended(ending)) => match self.outcome_of(ending).await {
                    Ok(outcome) => break json!(outcome),
                    Err(error) => break error_line(&error),
                },
                Err(error) => break error_line(&error),
            }
        };
        for channel in [Channel::Stdout, Channel::Stderr] {
            send_output(&sender, channel, self.encoding.encode(unsent.of(channel))).await?;
        }

        // The sandbox must no longer count as in use by the time that the caller sees the last line.
        drop(self);
        send_line(&sender, last_line).await?;
        sender.send(None).await
    }

    /// Waits for the command's next event. Once the command has ended, dropping the follower no longer kills its pid.
    async fn next_event(&mut self) -> Result<Event> {
        match self.events.next().await {
            Ok(event) => {
                if matches!(event, Event::Ended(_)) {
                    self.kills_on_drop = false;
                }
                Ok(event)
            }
            Err(error) => {
                let cause = guest::explain(&self.guard, error.into()).await;
                if !self.guard.sandbox.was_retired() {
                    return Err(cause);
                }
                Err(cause.code().because(format!(
                    "{cause} (a suspended command goes on after the wake; this one has the pid {})",
                    self.pid
                )))
            }
        }
    }

    /// Returns the outcome for the caller, once what the command has written is saved.
    async fn outcome_of(&self, ending: CommandEnd) -> Result<CommandOutcome> {
        let has_failed = ending.exit != Exit::Code(0);
        let out_of_memory = has_failed && self.guard.sandbox.is_just_out_of_memory().await;
        self.guard.gate().pass().await?;
        Ok(CommandOutcome { status: ExitStatus::of(ending), out_of_memory })
    }
}

/// Sends a piece of output as a line, unless the piece is empty.
async fn send_output(sender: &BodySender, channel: Channel, text: String) -> StreamResult {
    if text.is_empty() {
        return Ok(());
    }
    let line = match channel {
        Channel::Stdout => json!({"stdout": text}),
        Channel::Stderr => json!({"stderr": text}),
    };
    send_line(sender, line).await
}
