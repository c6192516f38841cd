//! Speaks the Connect protocol, which is the RPC protocol of the data plane. Only JSON without compression is
//! supported.
//!
//! A unary call has one JSON message as its body. A streaming call has a sequence of frames in each direction, and each
//! frame is a byte of flags, a length in four big-endian bytes, and then that many bytes of JSON.

use std::fmt::Display;
use std::pin::pin;
use std::time::Duration;

use actix_web::{HttpMessage, HttpRequest, HttpResponse, ResponseError, web};
use bytes::{Buf, BufMut, Bytes, BytesMut};
use hearth_engine::error::Code;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::time::sleep;

use super::call::Call;
use super::error::{E2bError, Result};
use crate::api::guest;
use crate::api::input::{JsonBody, text_header};
use crate::api::output::streamed;
use crate::body_memory::Reservation;
use crate::request_body::BodyReader;
use crate::response_body::{BodySender, StreamError};

const UNARY_CONTENT_TYPE: &str = "application/json";
const STREAM_CONTENT_TYPE: &str = "application/connect+json";
const MAX_MESSAGE_BYTES: usize = 32 << 20;
const FRAME_HEADER_BYTES: usize = 5;
/// The flags of a frame that holds an uncompressed message.
const MESSAGE_FLAGS: u8 = 0;
/// The flags of a response's last frame, which holds the call's error if there is one.
const END_OF_STREAM_FLAGS: u8 = 2;
/// How long the caller's stream may be silent, if the call has no timeout.
const DEFAULT_STREAM_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const DEFAULT_KEEPALIVE_SECONDS: u64 = 50;

/// Returns the number in a header. Zero counts as no number.
fn positive_header(request: &HttpRequest, name: &str) -> Option<u64> {
    let number: u32 = text_header(request.head(), name)?.parse().ok()?;
    if number == 0 { None } else { Some(number.into()) }
}

/// Returns the time that the caller allows for the whole call.
pub fn call_timeout(request: &HttpRequest) -> Option<Duration> {
    positive_header(request, "connect-timeout-ms").map(Duration::from_millis)
}

pub fn deadline_exceeded() -> E2bError {
    Code::Timeout.because("the time ran out").into()
}

fn check_content_type(request: &HttpRequest, expected: &str) -> Result<()> {
    if request.content_type() == expected { Ok(()) } else { Err(E2bError::unsupported("any codec but JSON")) }
}

/// Reads the message of a unary call.
pub async fn read_unary<T: DeserializeOwned>(call: &Call, payload: web::Payload) -> Result<T> {
    check_content_type(&call.request, UNARY_CONTENT_TYPE)?;
    let body = JsonBody::new(call.request.clone(), payload);
    Ok(body.read_large(MAX_MESSAGE_BYTES as u64, &call.reservation).await?)
}

/// Reads the message of a call that streams only its response. The request is then a stream of exactly one message.
pub async fn read_only_message<T: DeserializeOwned>(call: &Call, payload: web::Payload) -> Result<T> {
    let mut reader = MessageReader::new(call, payload)?;
    let first = reader.next().await?;
    let second = reader.next::<Value>().await?;
    match first {
        Some(message) if second.is_none() => Ok(message),
        _ => Err(Code::Invalid.because("this call takes one message").into()),
    }
}

/// Reads the messages of a request's stream.
pub struct MessageReader<'a> {
    body: BodyReader,
    /// The bytes that have arrived and that do not make a whole frame yet.
    buffer: BytesMut,
    reservation: &'a Reservation,
}

impl<'a> MessageReader<'a> {
    pub fn new(call: &'a Call, payload: web::Payload) -> Result<Self> {
        check_content_type(&call.request, STREAM_CONTENT_TYPE)?;
        let timeout = call_timeout(&call.request).unwrap_or(DEFAULT_STREAM_TIMEOUT);
        let body = BodyReader::new(&call.request, payload, u64::MAX, timeout);
        Ok(Self { body, buffer: BytesMut::new(), reservation: &call.reservation })
    }

    /// Returns the next message, or `None` at the end of the stream.
    pub async fn next<T: DeserializeOwned>(&mut self) -> Result<Option<T>> {
        loop {
            if let Some(json) = take_frame(&mut self.buffer)? {
                return serde_json::from_slice(&json).map(Some).map_err(invalid_message);
            }
            match self.body.next().await? {
                Some(piece) => {
                    self.reservation.resize(self.buffer.len() + piece.len())?;
                    self.buffer.extend_from_slice(&piece);
                }
                None if self.buffer.is_empty() => return Ok(None),
                None => return Err(invalid_message("it is cut off")),
            }
        }
    }
}

/// Removes the first frame from `buffer`, and returns its JSON. Returns `None` if that frame has not arrived in full.
fn take_frame(buffer: &mut BytesMut) -> Result<Option<BytesMut>> {
    let Some(mut header) = buffer.get(..FRAME_HEADER_BYTES) else { return Ok(None) };
    let flags = header.get_u8();
    let length = header.get_u32() as usize;
    if flags != MESSAGE_FLAGS || length > MAX_MESSAGE_BYTES {
        return Err(invalid_message("it is compressed, or over 32 MiB"));
    }
    if buffer.len() < FRAME_HEADER_BYTES + length {
        return Ok(None);
    }
    buffer.advance(FRAME_HEADER_BYTES);
    Ok(Some(buffer.split_to(length)))
}

fn invalid_message(cause: impl Display) -> E2bError {
    Code::Invalid.because(format!("a message is wrong: {cause}")).into()
}

fn frame(flags: u8, message: &Value) -> Bytes {
    let json = message.to_string();
    let mut frame = BytesMut::with_capacity(FRAME_HEADER_BYTES + json.len());
    frame.put_u8(flags);
    frame.put_u32(json.len() as u32);
    frame.put_slice(json.as_bytes());
    frame.freeze()
}

fn message_frame(message: &Value) -> Bytes {
    frame(MESSAGE_FLAGS, message)
}

fn end_frame(outcome: Result<()>) -> Bytes {
    match outcome {
        Ok(()) => frame(END_OF_STREAM_FLAGS, &json!({})),
        Err(error) => frame(END_OF_STREAM_FLAGS, &json!({"error": error.to_connect_json()})),
    }
}

/// Returns a call's response, or its error in the protocol's form. A streaming call has the status 200 even if it
/// fails.
pub fn into_response(request: &HttpRequest, outcome: Result<HttpResponse>) -> HttpResponse {
    match outcome {
        Ok(response) => response,
        Err(error) if request.content_type() == STREAM_CONTENT_TYPE => {
            HttpResponse::Ok().content_type(STREAM_CONTENT_TYPE).body(end_frame(Err(error)))
        }
        Err(error) => HttpResponse::build(error.status_code()).json(error.to_connect_json()),
    }
}

/// Responds with a stream that has exactly one message.
pub fn single_message_response(message: &Value) -> HttpResponse {
    let frames = [message_frame(message), end_frame(Ok(()))];
    HttpResponse::Ok().content_type(STREAM_CONTENT_TYPE).body(frames.concat())
}

/// Responds with a stream of `first`, and then of the messages that `next` returns, until `next` returns `None` or
/// fails. The stream also ends at the call's timeout. Whenever it has been silent for a while, `keepalive` is sent.
pub fn stream_response(
    request: &HttpRequest,
    first: Value,
    keepalive: Value,
    mut next: impl AsyncFnMut() -> Result<Option<Value>> + 'static,
) -> HttpResponse {
    let keepalive_seconds = positive_header(request, "keepalive-ping-interval").unwrap_or(DEFAULT_KEEPALIVE_SECONDS);
    let keepalive_interval = Duration::from_secs(keepalive_seconds);
    let timeout = call_timeout(request);

    streamed(request, STREAM_CONTENT_TYPE, guest::STEP_TIMEOUT, async move |sender: BodySender| {
        // Without a timeout, this sleep is never polled.
        let mut deadline = pin!(sleep(timeout.unwrap_or_default()));
        let mut message = first;
        let outcome = loop {
            sender.send(Some(message_frame(&message))).await?;

            // The same call of `next` is polled again after a keepalive, because cancelling it could lose a message.
            let mut pending = pin!(next());
            let received = loop {
                tokio::select! {
                    biased;
                    () = &mut deadline, if timeout.is_some() => break Err(deadline_exceeded()),
                    received = &mut pending => break received,
                    () = sender.caller_left() => return Err(StreamError::Caller),
                    () = sleep(keepalive_interval) => sender.send(Some(message_frame(&keepalive))).await?,
                }
            };
            match received {
                Ok(Some(next_message)) => message = next_message,
                Ok(None) => break Ok(()),
                Err(error) => break Err(error),
            }
        };
        sender.send(Some(end_frame(outcome))).await?;
        sender.send(None).await
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_frame_is_taken_only_once_it_is_whole() {
        let mut buffer = BytesMut::from(&b"\0\0\0\0\x02{"[..]);
        assert_eq!(take_frame(&mut buffer).unwrap(), None);
        buffer.extend_from_slice(b"}\0");
        assert_eq!(take_frame(&mut buffer).unwrap().unwrap(), "{}");
        assert_eq!(buffer, "\0");
    }

    #[test]
    fn a_compressed_frame_is_refused() {
        assert!(take_frame(&mut BytesMut::from(&b"\x01\0\0\0\0"[..])).is_err());
    }

    #[test]
    fn an_oversized_frame_is_refused_by_its_header() {
        assert!(take_frame(&mut BytesMut::from(&b"\0\xff\0\0\0"[..])).is_err());
    }
}
