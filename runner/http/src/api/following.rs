//! A command's output and its end, gathered into one answer or streamed.

use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::{HttpRequest, HttpResponse};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_engine::error::{Code, Result};
use hearth_engine::sandboxes::UseGuard;
use hearth_link::exec::{Ending, Event};
use hearth_link::message::{Channel, Exit};
use hearth_pool::Events;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::{NDJSON, work};
use crate::body_memory::Reservation;
use crate::headers;
use crate::response_body::{Cut, Outlet, Relayed};

/// Of each of stdout and stderr, where they are not streamed.
const MAX_OUTPUT: usize = 10 << 20;

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Encoding {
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

/// The start of a command's stdout and stderr, for a response that is not streamed.
struct Collected {
    outputs: [Vec<u8>; 2],
    truncated: bool,
    reservation: Reservation,
    /// The org's share of memory has run out. Nothing more is kept, so that the output has no gap.
    is_full: bool,
}

impl Collected {
    fn new(reservation: Reservation) -> Self {
        Self { outputs: Default::default(), truncated: false, reservation, is_full: false }
    }

    fn add(&mut self, channel: Channel, bytes: &[u8]) {
        let fitting = bytes.len().min(MAX_OUTPUT - self.outputs[channel as usize].len());
        let total = fitting + self.outputs.iter().map(Vec::len).sum::<usize>();
        self.is_full = self.is_full || self.reservation.resize(total).is_err();
        let kept = if self.is_full { 0 } else { fitting };
        self.truncated |= kept < bytes.len();
        self.outputs[channel as usize].extend_from_slice(&bytes[..kept]);
    }
}

/// Kills a command that its caller was waiting for, if the caller leaves first.
pub struct Following {
    pub visit: UseGuard,
    pub events: Events,
    pub encoding: Encoding,
    pub pid: u32,
    pub kills: bool,
}

impl Drop for Following {
    fn drop(&mut self) {
        if self.kills {
            self.visit.sandbox.kill(self.pid);
        }
    }
}

#[derive(Serialize, JsonSchema)]
pub struct Ended {
    /// After a signal, 128 and its number.
    exit_code: Option<i32>,
    signal: Option<i32>,
    timed_out: bool,
}

impl Ended {
    pub fn of(ending: Option<Ending>) -> Self {
        let (exit_code, signal) = match ending.map(|ending| ending.exit) {
            Some(Exit::Code(code)) => (Some(code), None),
            Some(Exit::Signal(signal)) => (Some(signal.saturating_add(128)), Some(signal)),
            None => (None, None),
        };
        Self { exit_code, signal, timed_out: ending.is_some_and(|ending| ending.timed_out) }
    }
}

/// The last line of a stream.
#[derive(Serialize, JsonSchema)]
struct Verdict {
    #[serde(flatten)]
    ended: Ended,
    out_of_memory: bool,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "FinishedCommand")]
pub struct Finished {
    #[serde(flatten)]
    verdict: Verdict,
    stdout: String,
    stderr: String,
    truncated: bool,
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
                Err(cause.code().because(format!(
                    "{cause} (a suspended command goes on after the wake; this one has the pid {})",
                    self.pid
                )))
            }
        }
    }

    async fn judge(&self, ending: Ending) -> Verdict {
        let out_of_memory = ending.exit != Exit::Code(0) && self.visit.sandbox.is_just_out_of_memory().await;
        Verdict { ended: Ended::of(Some(ending)), out_of_memory }
    }

    /// Waits for the command's end. The guest enforces the timeout, but is not relied on for that.
    async fn collect(mut self, timeout: Duration, reservation: Reservation) -> Result<HttpResponse> {
        let mut collected = Collected::new(reservation);
        let gather = async {
            loop {
                match self.next().await? {
                    Event::Output(channel, bytes) => collected.add(channel, &bytes),
                    Event::Dropped(_) => collected.truncated = true,
                    Event::Ended(ending) => return Result::Ok(ending),
                }
            }
        };
        let late =
            |_| Code::Timeout.because("the command has not ended; follow it with `Accept: application/x-ndjson`");
        let ending = tokio::time::timeout(timeout, gather).await.map_err(late)??;
        let truncated = collected.truncated;
        let [stdout, stderr] = collected.outputs.map(|mut bytes| self.encoding.spell(&mut bytes, true));
        Ok(HttpResponse::Ok().json(Finished { verdict: self.judge(ending).await, stdout, stderr, truncated }))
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
                Ok(Event::Ended(ending)) => break json!(self.judge(ending).await),
                Err(error) => break json!({"error": {"code": error.code().name(), "detail": error.to_string()}}),
            }
        };
        for channel in [Channel::Stdout, Channel::Stderr] {
            say_output(channel, self.encoding.spell(&mut held[channel as usize], true)).await?;
        }
        drop(self);
        say(last).await?;
        outlet.send(None).await
    }

    /// `reservation` covers output that is not streamed.
    pub async fn respond(
        self,
        request: &HttpRequest,
        timeout: Duration,
        reservation: Reservation,
    ) -> Result<HttpResponse> {
        if !is_streamed(request) {
            return self.collect(timeout, reservation).await;
        }
        let mut response = HttpResponse::Ok().content_type(NDJSON).body(Relayed::spawn(
            BodySize::Stream,
            work::TIMEOUT,
            |outlet| self.stream(outlet),
            |_| {},
        ));
        headers::frame_for(request, &mut response);
        Ok(response)
    }
}

pub fn is_streamed(request: &HttpRequest) -> bool {
    headers::request_lists(request, "accept", NDJSON)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::BodyMemory;

    #[test]
    fn output_is_truncated_when_the_orgs_share_of_memory_is_used_up() {
        let memory = BodyMemory::new();
        let others = memory.authenticated("acme");
        assert!(others.resize(usize::MAX).is_err());
        let mut collected = Collected::new(memory.authenticated("acme"));
        for bytes in [&b"start"[..], &[b'x'; 1 << 20], b"end"] {
            collected.add(Channel::Stdout, bytes);
        }
        assert!(collected.outputs[Channel::Stdout as usize] == b"start");
        assert!(collected.truncated);
    }
}
