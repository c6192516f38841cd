//! Builds the parts of a response that many routes share: streamed bodies and the recovery header.

use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::error::{Error, Result};
use hearth_engine::sandboxes::SandboxHandle;
use serde_json::{Value, json};

use crate::response_body::{BodySender, StreamError, StreamedBody};
use crate::{headers, problem};

/// The media type of a stream that has one JSON value on each line.
pub const NDJSON: &str = "application/x-ndjson";

/// The outcome of writing to a streamed body. An error means that the response has been cut off.
pub type StreamResult = std::result::Result<(), StreamError>;

pub fn no_content() -> HttpResponse {
    HttpResponse::NoContent().finish()
}

/// Returns whether the caller asked for a stream of JSON lines instead of a single answer at the end.
pub fn wants_ndjson(request: &HttpRequest) -> bool {
    headers::has_token(request, "accept", NDJSON)
}

/// Returns a 200 response of unknown length, whose body `write_body` produces in a task of its own. The response is cut
/// off if the caller takes nothing for `stall_timeout`.
pub fn streamed<F: Future<Output = StreamResult> + 'static>(
    request: &HttpRequest,
    content_type: &'static str,
    stall_timeout: Duration,
    write_body: impl FnOnce(BodySender) -> F,
) -> HttpResponse {
    let body = StreamedBody::spawn(BodySize::Stream, stall_timeout, write_body, |_| {});
    let mut response = HttpResponse::Ok().content_type(content_type).body(body);
    headers::set_framing(request, &mut response);
    response
}

/// Sends one line of an NDJSON stream.
pub async fn send_line(sender: &BodySender, line: Value) -> StreamResult {
    sender.send(Some(format!("{line}\n").into())).await
}

/// Returns the last line of an NDJSON stream that failed after its status had been sent.
pub fn error_line(error: &Error) -> Value {
    json!({"error": {"code": error.code().name(), "detail": error.to_string()}})
}

/// Adds `Hearth-Recovered` to the first response after a sandbox was recovered from a snapshot. The caller has to learn
/// that work may be lost even if this request failed, so an error is turned into its response here.
pub fn with_recovery_header(sandbox: &SandboxHandle, outcome: Result<HttpResponse>) -> Result<HttpResponse> {
    let mut response = outcome.unwrap_or_else(|error| problem::response(&error));
    headers::report_recovery(sandbox, &mut response);
    Ok(response)
}
