//! A response body that a task streams to the caller, only as fast as the caller takes it.
//!
//! The work is done in a task because actix does not poll a body while its caller is stalled, so the body itself could
//! not put a timeout on that wait.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::body::{BodySize, MessageBody};
use bytes::Bytes;
use futures_util::FutureExt;
use hyper::StatusCode;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tracing::Instrument;

use crate::request_body::caller_timeout;

/// The channel has room for one chunk and the end marker, so a short body is sent without waiting.
const CHANNEL_CAPACITY: usize = 2;

/// Says why a response that has begun did not reach its end.
pub enum StreamError {
    /// The caller left, stalled, or broke off its own request.
    Caller,
    /// The sandbox or the host that was sending the response failed, for this reason.
    Upstream(String),
}

impl StreamError {
    pub fn upstream(cause: impl ToString) -> Self {
        Self::Upstream(cause.to_string())
    }
}

/// The end of the stream that actix reads.
pub struct StreamedBody {
    /// `None` marks the end of the body. If the channel closes without it, actix closes the connection, so the caller
    /// can tell that the body is incomplete.
    chunks: mpsc::Receiver<Option<Bytes>>,
    size: BodySize,
}

/// The end of the stream that the task writes to.
pub struct BodySender {
    chunks: mpsc::Sender<Option<Bytes>>,
    /// How long either side may stall. For a call to a function, this is the function's `timeout`. The caller always
    /// gets at least `MIN_CALLER_TIMEOUT`.
    pub timeout: Duration,
}

impl BodySender {
    /// Sends a chunk, or ends the body if given `None`. Fails if the caller has left or stalls for too long.
    pub async fn send(&self, chunk: Option<Bytes>) -> Result<(), StreamError> {
        match timeout(caller_timeout(self.timeout), self.chunks.send(chunk)).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) | Err(_) => Err(StreamError::Caller),
        }
    }

    pub fn has_caller_left(&self) -> bool {
        self.chunks.is_closed()
    }

    /// Waits until the caller has left.
    pub async fn caller_left(&self) {
        self.chunks.closed().await;
    }
}

impl StreamedBody {
    /// Returns a body whose content `produce` sends. `report` is called with a message if the upstream cuts it off.
    pub fn spawn<F: Future<Output = Result<(), StreamError>> + 'static>(
        size: BodySize,
        timeout: Duration,
        produce: impl FnOnce(BodySender) -> F,
        report: impl FnOnce(&str) + 'static,
    ) -> Self {
        let (sender, receiver) = mpsc::channel(CHANNEL_CAPACITY);
        let producing = produce(BodySender { chunks: sender, timeout });
        let task = async move {
            if let Err(StreamError::Upstream(cause)) = producing.await {
                report(&format!("the response was cut off: {cause}"));
            }
        };

        // Most bodies arrive together with their head, so one poll finishes them. They then need no task, and go out in
        // the same write as the head.
        let mut task = Box::pin(task.in_current_span());
        let is_finished = task.as_mut().now_or_never().is_some();
        if !is_finished {
            actix_web::rt::spawn(task);
        }
        Self { chunks: receiver, size }
    }
}

impl MessageBody for StreamedBody {
    type Error = io::Error;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        self.chunks.poll_recv(cx).map(|message| match message {
            Some(Some(chunk)) => Some(Ok(chunk)),
            Some(None) => None,
            None => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }
}

/// Returns the size that an upstream's response declares for its body.
pub fn declared_size<B>(response: &hyper::Response<B>) -> BodySize {
    if matches!(response.status(), StatusCode::NO_CONTENT | StatusCode::NOT_MODIFIED) {
        return BodySize::None;
    }
    let headers = response.headers();
    if headers.contains_key("transfer-encoding") {
        return BodySize::Stream;
    }
    match headers.get("content-length").and_then(|length| length.to_str().ok()?.parse().ok()) {
        Some(length) => BodySize::Sized(length),
        None => BodySize::Stream,
    }
}
