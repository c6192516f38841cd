//! This module sends a request to a program that speaks Lambda's Runtime API, as a Lambda function URL would.
//!
//! `event` turns the request into a JSON event, the guest passes that to the handler, and `response` turns the
//! handler's result into a response. `raw` is for a request whose body is already an event.

mod event;
mod raw;
mod response;

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hearth_link::lambda::{Invocation, MAX_PAYLOAD, Outcome};
use hearth_link::{ResetKind, Stream, message};
use http_body_util::{BodyExt, Limited};
use hyper::header::CONTENT_LENGTH;
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

pub use self::raw::{CLIENT_CONTEXT_HEADER, RAW_EVENT_HEADER};
use super::Sandbox;
use super::body::{Body, SendError, streamed_body, whole_body};
use crate::size::format_size;

/// The most bytes that a request's body may have. This is Lambda's own limit.
pub const MAX_LAMBDA_BODY: u64 = 6 << 20;

/// A streamed result of this content type begins with a prelude: the response's head as JSON, and `PRELUDE_END`.
const TYPE_WITH_PRELUDE: &str = "application/vnd.awslambda.http-integration-response";
const PRELUDE_END: [u8; 8] = [0; 8];
const MAX_PRELUDE_BYTES: usize = 64 << 10;

/// Why an invocation gave no response.
enum InvokeError {
    /// The invocation is over, but the handler failed, or its result is no valid response.
    Handler(String),
    /// The exchange broke off, so the handler may still be running.
    Broken(io::Error),
}

impl From<io::Error> for InvokeError {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

impl Sandbox {
    /// Invokes the handler for one request. The handler's context gives it the function's `name` and `timeout`.
    pub(super) async fn send_lambda(
        &self,
        request: Request<Body>,
        name: &str,
        timeout: Duration,
    ) -> Result<Response<Body>, SendError> {
        let (head, body) = request.into_parts();
        let Ok(body) = Limited::new(body, MAX_LAMBDA_BODY as usize).collect().await else {
            let limit = format_size(MAX_LAMBDA_BODY);
            return Err(SendError::RunFailed(format!("the request's body broke off, or is over {limit}")));
        };

        let invocation = Invocation {
            id: event::request_id(&head),
            arn: format!("arn:aws:lambda:us-east-1:000000000000:function:{name}"),
            timeout_millis: timeout.as_millis() as u64,
            client_context: raw::client_context(&head),
        };
        match self.invoke_handler(invocation, &head, body.to_bytes()).await {
            Ok(response) => Ok(response),
            Err(InvokeError::Handler(cause)) => Err(SendError::RunFailed(cause)),
            Err(InvokeError::Broken(error)) if ResetKind::of(&error.to_string()) == ResetKind::NotConnected => {
                Err(SendError::Unreached(self.explain_failure("the runtime ended before it took the event").await))
            }
            Err(InvokeError::Broken(error)) => {
                Err(SendError::MayHaveRun(self.explain_failure(&error.to_string()).await))
            }
        }
    }

    /// Sends the event to the guest, and turns the handler's result into a response.
    async fn invoke_handler(
        &self,
        invocation: Invocation,
        head: &Parts,
        body: Bytes,
    ) -> Result<Response<Body>, InvokeError> {
        let is_raw = head.headers.contains_key(RAW_EVENT_HEADER);
        let event = if is_raw { body } else { event::from_request(head, &body, &invocation.id).to_string().into() };

        let mut stream = self.link.open(&message::Request::Invoke(invocation).encode()?).map_err(io::Error::from)?;
        stream.write_all(&event).await?;
        stream.shutdown().await?;
        match message::read(&mut stream).await? {
            Outcome::Failed(_) if raw::wants_whole_error(head) => {
                Ok(raw::response(StatusCode::INTERNAL_SERVER_ERROR, stream))
            }
            Outcome::Failed(cause) => Err(InvokeError::Handler(format!("the handler failed: {cause}"))),
            _ if is_raw => Ok(raw::response(StatusCode::OK, stream)),
            Outcome::Whole => read_whole_result(stream, &head.method).await,
            Outcome::Streamed { content_type } => read_streamed_result(stream, &content_type).await,
        }
    }
}

/// Reads a result that the handler returned as one JSON value.
async fn read_whole_result(stream: Stream, method: &Method) -> Result<Response<Body>, InvokeError> {
    let mut json = Vec::new();
    stream.take(MAX_PAYLOAD as u64 + 1).read_to_end(&mut json).await?;
    if json.len() > MAX_PAYLOAD {
        let limit = format_size(MAX_PAYLOAD as u64);
        return Err(InvokeError::Handler(format!("the handler's result is over {limit}; stream it")));
    }

    let mut response = response::from_result(json.into()).map_err(InvokeError::Handler)?;
    let length = response.body().len();
    response.headers_mut().insert(CONTENT_LENGTH, length.into());
    if method == Method::HEAD {
        *response.body_mut() = Bytes::new();
    }
    Ok(response.map(whole_body))
}

/// Reads the start of a result that the handler streams, and returns a response whose body is the rest.
async fn read_streamed_result(mut stream: Stream, content_type: &str) -> Result<Response<Body>, InvokeError> {
    let mut buffer = BytesMut::new();
    let head = if content_type.starts_with(TYPE_WITH_PRELUDE) {
        let prelude = read_prelude(&mut stream, &mut buffer).await?;
        response::head_from_prelude(&prelude)
    } else {
        // The response waits for the first bytes, so that a handler that fails before writing any gets an error status.
        stream.read_buf(&mut buffer).await?;
        response::head_without_prelude(content_type)
    };
    let head = head.map_err(InvokeError::Handler)?;
    Ok(head.map(|()| streamed_body(buffer.freeze(), stream)))
}

/// Reads a stream's prelude, and returns its JSON. Any bytes of the body that were read with it stay in `buffer`.
async fn read_prelude(stream: &mut Stream, buffer: &mut BytesMut) -> io::Result<BytesMut> {
    loop {
        if let Some(json_bytes) = buffer.windows(PRELUDE_END.len()).position(|window| window == PRELUDE_END) {
            let mut prelude = buffer.split_to(json_bytes + PRELUDE_END.len());
            prelude.truncate(json_bytes);
            return Ok(prelude);
        }
        if buffer.len() > MAX_PRELUDE_BYTES || stream.read_buf(buffer).await? == 0 {
            return Err(io::Error::other("the handler's stream does not begin with a response's head"));
        }
    }
}
