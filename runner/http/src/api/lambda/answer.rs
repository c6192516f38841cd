//! Turns a handler's output into the response of Lambda's Invoke API.
//!
//! Its status is 200 even if the handler has failed. Otherwise AWS's SDKs would send the event again.

use actix_web::body::BodySize;
use actix_web::{HttpResponse, HttpResponseBuilder};
use aws_smithy_eventstream::frame::write_message_to;
use aws_smithy_types::event_stream::{Header, HeaderValue, Message};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::{Bytes, BytesMut};
use hearth_engine::error::{Code, Error, Result};
use hearth_link::lambda::MAX_PAYLOAD;
use hearth_pool::format_size;
use serde::Deserialize;
use serde_json::json;

use super::options::LATEST;
use super::run::{LogReading, Output, Run};
use crate::body_memory::Reservation;
use crate::request_body::MIN_CALLER_TIMEOUT;
use crate::response_body::{BodySender, StreamError, StreamedBody};

/// Why an invocation has no result, as Lambda's JSON object for an error.
struct Failure(Bytes);

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let error_type = match error.code() {
            Code::Timeout => "Sandbox.Timedout",
            Code::TooLarge => "Function.ResponseSizeTooLarge",
            _ => "Runtime.Unknown",
        };
        Self(json!({"errorType": error_type, "errorMessage": error.to_string()}).to_string().into())
    }
}

impl Failure {
    fn error_type(&self) -> String {
        #[derive(Deserialize)]
        struct Typed {
            #[serde(rename = "errorType")]
            error_type: String,
        }
        serde_json::from_slice(&self.0).map_or("Runtime.Unknown".into(), |typed: Typed| typed.error_type)
    }
}

/// Returns the response of `Invoke`, which has the whole result. `memory` is for that result.
pub async fn whole(run: Run, memory: Reservation) -> HttpResponse {
    let outcome = async {
        let output = unless_failed(run.output, &memory).await?;
        Ok(collect(output, &memory).await?)
    };
    let mut response = ok_response("application/json");
    let body = outcome.await.unwrap_or_else(|Failure(error)| {
        response.insert_header(("x-amz-function-error", "Unhandled"));
        error
    });
    if let Some(log) = read_log(run.log_tail).await {
        response.insert_header(("x-amz-log-result", log));
    }
    response.body(memory.attach_to(body))
}

/// Returns the response of `InvokeWithResponseStream`, which is in AWS's event stream. `memory` is for an error.
pub fn streamed(run: Run, memory: Reservation) -> HttpResponse {
    let produce = |sender| stream_events(run, memory, sender);
    let report = |cause: &str| tracing::warn!("{cause}");
    let body = StreamedBody::spawn(BodySize::Stream, MIN_CALLER_TIMEOUT, produce, report);
    ok_response("application/vnd.amazon.eventstream").body(body)
}

fn ok_response(content_type: &str) -> HttpResponseBuilder {
    let mut response = HttpResponse::Ok();
    response.content_type(content_type).insert_header(("x-amz-executed-version", LATEST));
    response
}

/// Sends a `PayloadChunk` for each piece of the result, and then an `InvokeComplete`.
async fn stream_events(run: Run, memory: Reservation, sender: BodySender) -> std::result::Result<(), StreamError> {
    let failure = match unless_failed(run.output, &memory).await {
        Ok(output) => stream_result(output, &sender).await?,
        Err(failure) => Some(failure),
    };

    let mut completion = json!({});
    if let Some(failure) = failure {
        completion["ErrorCode"] = failure.error_type().into();
        completion["ErrorDetails"] = String::from_utf8_lossy(&failure.0).into();
    }
    if let Some(log) = read_log(run.log_tail).await {
        completion["LogResult"] = log.into();
    }
    sender.send(Some(encode_event("InvokeComplete", "application/json", completion.to_string().into())?)).await?;
    sender.send(None).await
}

/// Sends the pieces of a result. Returns the failure, if one cuts the result short.
async fn stream_result(mut output: Output, sender: &BodySender) -> std::result::Result<Option<Failure>, StreamError> {
    loop {
        let piece = tokio::select! {
            piece = output.next_piece() => piece,
            () = sender.caller_left() => return Err(StreamError::Caller),
        };
        match piece {
            Ok(Some(piece)) => {
                sender.send(Some(encode_event("PayloadChunk", "application/octet-stream", piece)?)).await?
            }
            Ok(None) => return Ok(None),
            Err(error) => return Ok(Some(error.into())),
        }
    }
}

fn encode_event(
    event_type: &'static str,
    content_type: &'static str,
    payload: Bytes,
) -> std::result::Result<Bytes, StreamError> {
    let mut message = Message::new(payload);
    for (name, value) in [(":message-type", "event"), (":event-type", event_type), (":content-type", content_type)] {
        message = message.add_header(Header::new(name, HeaderValue::String(value.into())));
    }
    let mut frame = BytesMut::new();
    write_message_to(&message, &mut frame).map_err(StreamError::upstream)?;
    Ok(frame.freeze())
}

/// Returns the output if it is a result. An error is read whole.
async fn unless_failed(output: Result<Output>, memory: &Reservation) -> std::result::Result<Output, Failure> {
    let output = output?;
    if output.is_error() { Err(Failure(collect(output, memory).await?)) } else { Ok(output) }
}

/// Reads all of an output, and grows `memory` to cover it.
async fn collect(mut output: Output, memory: &Reservation) -> Result<Bytes> {
    let mut bytes = BytesMut::new();
    while let Some(piece) = output.next_piece().await? {
        if bytes.len() + piece.len() > MAX_PAYLOAD {
            let limit = format_size(MAX_PAYLOAD as u64);
            let detail = format!("the handler's result is over {limit}; stream it, with `InvokeWithResponseStream`");
            return Err(Code::TooLarge.because(detail));
        }
        let has_no_room =
            |_| Code::Overloaded.because("the handler has run, but the server has no room for its result");
        memory.resize(bytes.len() + piece.len()).map_err(has_no_room)?;
        bytes.extend_from_slice(&piece);
    }
    Ok(bytes.freeze())
}

/// Returns the end of the invocation's log in base64, if the caller has asked for that.
async fn read_log(log_tail: Option<LogReading>) -> Option<String> {
    Some(BASE64_STANDARD.encode(log_tail?.await))
}
