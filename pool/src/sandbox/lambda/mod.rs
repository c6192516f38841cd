//! A request to a program that speaks Lambda's Runtime API, as through a function URL.

mod event;
mod result;

use std::io;
use std::time::Duration;

use bytes::BytesMut;
use futures_util::{StreamExt, TryStreamExt, stream};
use hearth_link::Stream;
use hearth_link::lambda::{Invocation, MAX_PAYLOAD, Outcome};
use hearth_link::message;
use http_body_util::{BodyExt, Full, Limited, StreamBody};
use hyper::body::Frame;
use hyper::header::CONTENT_LENGTH;
use hyper::{Method, Request, Response};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::io::ReaderStream;

use super::{Body, Sandbox, SendError, format_size};

/// Of a request's body. It is Lambda's own limit.
pub const MAX_LAMBDA_BODY: u64 = 6 << 20;
/// A stream of this type begins with the response's head as JSON, and `SEPARATOR`.
const WITH_PRELUDE: &str = "application/vnd.awslambda.http-integration-response";
const SEPARATOR: [u8; 8] = [0; 8];
const MAX_PRELUDE: usize = 64 << 10;

impl Sandbox {
    pub(super) async fn invoke(
        &self,
        request: Request<Body>,
        name: &str,
        timeout: Duration,
    ) -> Result<Response<Body>, SendError> {
        let (head, body) = request.into_parts();
        let too_large = |_| format!("the request's body broke off, or is over {}", format_size(MAX_LAMBDA_BODY));
        let body = Limited::new(body, MAX_LAMBDA_BODY as usize).collect().await.map_err(too_large);
        let id = event::request_id(&head);
        let body = body.map_err(SendError::RunFailed)?.to_bytes();
        let payload = event::of(&head, &body, &id).to_string();
        let arn = format!("arn:aws:lambda:us-east-1:000000000000:function:{name}");
        let invocation = Invocation { id, arn, timeout_millis: timeout.as_millis() as u64 };
        let exchange = async {
            let mut stream = self.link.open(&message::Request::Invoke(invocation).encode()?)?;
            stream.write_all(payload.as_bytes()).await?;
            stream.shutdown().await?;
            match message::read(&mut stream).await? {
                Outcome::Failed(cause) => Ok(Err(format!("the handler failed: {cause}"))),
                Outcome::Whole => whole(stream, head.method == Method::HEAD).await,
                Outcome::Streamed { content_type } => streamed(stream, &content_type).await,
            }
        };
        match exchange.await {
            Ok(outcome) => outcome.map_err(SendError::RunFailed),
            Err(error) => Err(SendError::MayHaveRun(self.cause_or(&error.to_string()).await)),
        }
    }
}

/// The inner error is for a result that is no response.
async fn whole(stream: Stream, is_head: bool) -> io::Result<Result<Response<Body>, String>> {
    let mut json = Vec::new();
    if stream.take(MAX_PAYLOAD as u64 + 1).read_to_end(&mut json).await? > MAX_PAYLOAD {
        return Ok(Err(format!("the handler's result is over {}; stream it", format_size(MAX_PAYLOAD as u64))));
    }
    Ok(result::of_whole(json.into()).map(|mut response| {
        let length = response.body().len();
        response.headers_mut().insert(CONTENT_LENGTH, length.into());
        let sent = if is_head { 0 } else { length };
        response.map(|body| Full::new(body.slice(..sent)).map_err(|never| match never {}).boxed_unsync())
    }))
}

async fn streamed(mut stream: Stream, content_type: &str) -> io::Result<Result<Response<Body>, String>> {
    let mut start = BytesMut::new();
    let head = if content_type.starts_with(WITH_PRELUDE) {
        let end = loop {
            if let Some(end) = start.windows(SEPARATOR.len()).position(|bytes| bytes == SEPARATOR) {
                break end;
            } else if start.len() > MAX_PRELUDE || stream.read_buf(&mut start).await? == 0 {
                return Err(io::Error::other("the handler's stream does not begin with a response's head"));
            }
        };
        result::of_prelude(&start.split_to(end + SEPARATOR.len())[..end])
    } else {
        // A handler that fails before it has written anything still gets an error's status.
        stream.read_buf(&mut start).await?;
        result::of_bare_stream(content_type)
    };
    let pieces = stream::iter([Ok(start.freeze())]).chain(ReaderStream::with_capacity(stream, 64 << 10));
    Ok(head.map(|head| head.map(|()| StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync())))
}
