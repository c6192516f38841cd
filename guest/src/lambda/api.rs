//! The routes of the Runtime API.

use std::io;
use std::time::{SystemTime, UNIX_EPOCH};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_link::lambda::{Outcome, RUNTIME_REPORTS};
use serde_json::Value;

use super::wire::{Body, Connection, Head, Wire};
use super::{Event, Lambda, Part, Waiting};

const PREFIX: &str = "/2018-06-01/runtime/";
const ERROR_TYPE: &str = "lambda-runtime-function-error-type";
const MAX_ERROR_BYTES: usize = 1 << 20;
const MAX_TOLD_CHARACTERS: usize = 2000;
const ACCEPTED: &str = "202 Accepted";

impl Lambda {
    pub(super) async fn converse(&self, connection: &Connection) -> io::Result<()> {
        let mut wire = connection.register()?;
        loop {
            let head = wire.peek_head().await?;
            let route: Vec<_> = head.path.strip_prefix(PREFIX).unwrap_or_default().split('/').collect();
            let status = match (&*head.method, &route[..]) {
                ("GET", ["invocation", "next"]) => {
                    self.hand_out(&mut wire, &head).await?;
                    continue;
                }
                ("GET", ["restore", "next"]) => {
                    let _waiting = Waiting::new(self, |state| &mut state.awaiting_restore);
                    tokio::select! {
                        () = wire.closed() => return Ok(()),
                        () = self.until(|state| state.is_restored) => wire.consume(&head).await?,
                    };
                    "200 OK"
                }
                ("POST", ["invocation", id, "response"]) => {
                    self.pass_on(&mut wire, &head, id).await.map(|()| ACCEPTED)?
                }
                ("POST", ["invocation", id, "error"]) => {
                    let cause = read_error(&mut wire, &head).await?;
                    if let Some(parts) = self.conclude(id) {
                        let _ = parts.send(Part::Begun(Outcome::Failed(cause))).await;
                    }
                    ACCEPTED
                }
                ("POST", [stage @ ("init" | "restore"), "error"]) => {
                    let stage = if *stage == "init" { "the handler's start" } else { "a restore hook" };
                    let cause = format!("{RUNTIME_REPORTS}{stage} failed: {}", read_error(&mut wire, &head).await?);
                    self.state.send_modify(|state| state.failure = Some(cause));
                    ACCEPTED
                }
                _ => {
                    let mut body = wire.consume(&head).await?;
                    while wire.next_piece(&mut body).await?.is_some() {}
                    let refusal = br#"{"errorType":"NotFound","errorMessage":"Hearth serves only the Runtime API"}"#;
                    wire.respond("404 Not Found", "", refusal).await?;
                    continue;
                }
            };
            wire.respond(status, "", br#"{"status":"OK"}"#).await?;
        }
    }

    async fn hand_out(&self, wire: &mut Wire<'_>, head: &Head) -> io::Result<()> {
        let Event { invocation, payload, .. } = {
            let _waiting = Waiting::new(self, |state| &mut state.awaiting_event);
            tokio::select! {
                () = wire.closed() => return Err(io::ErrorKind::UnexpectedEof.into()),
                event = self.next_event() => event,
            }
        };
        wire.consume(head).await?;
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let headers = format!(
            "Lambda-Runtime-Aws-Request-Id: {}\r\nLambda-Runtime-Deadline-Ms: {}\r\nLambda-Runtime-Invoked-Function-Arn: {}\r\n",
            invocation.id,
            now.as_millis() + u128::from(invocation.timeout_millis),
            invocation.arn
        );
        wire.respond("200 OK", &headers, &payload).await
    }

    /// A result that nobody waits for is read all the same, as a runtime ends if it is refused.
    async fn pass_on(&self, wire: &mut Wire<'_>, head: &Head, id: &str) -> io::Result<()> {
        let mut body = wire.consume(head).await?;
        let parts = self.conclude(id);
        let tell = async |part| {
            if let Some(parts) = &parts {
                let _ = parts.send(part).await;
            }
        };
        tell(Part::Begun(match head.headers.get("lambda-runtime-function-response-mode") {
            "streaming" => {
                Outcome::Streamed { content_type: head.headers.get("content-type").chars().take(200).collect() }
            }
            _ => Outcome::Whole,
        }))
        .await;
        while let Some(piece) = wire.next_piece(&mut body).await? {
            tell(Part::Piece(piece)).await;
        }
        tell(Part::Ended(error_in_trailers(&body))).await;
        Ok(())
    }
}

async fn read_error(wire: &mut Wire<'_>, head: &Head) -> io::Result<String> {
    let mut body = wire.consume(head).await?;
    let mut json = Vec::new();
    while let Some(piece) = wire.next_piece(&mut body).await? {
        json.extend(piece.iter().take(MAX_ERROR_BYTES - json.len()));
    }
    Ok(describe_error(head.headers.get(ERROR_TYPE), &json))
}

fn error_in_trailers(body: &Body) -> Option<String> {
    let kind = body.trailers.get(ERROR_TYPE);
    let json = body.trailers.get("lambda-runtime-function-error-body");
    (!kind.is_empty()).then(|| describe_error(kind, &BASE64_STANDARD.decode(json).unwrap_or_default()))
}

fn describe_error(kind: &str, json: &[u8]) -> String {
    let error: Value = serde_json::from_slice(json).unwrap_or_default();
    let message = error["errorMessage"].as_str().map_or_else(|| String::from_utf8_lossy(json), Into::into);
    let kind = [error["errorType"].as_str().unwrap_or_default(), kind].into_iter().find(|kind| !kind.is_empty());
    format!("{}: {message}", kind.unwrap_or("Error")).chars().take(MAX_TOLD_CHARACTERS).collect()
}
