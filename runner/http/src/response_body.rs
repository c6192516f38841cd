//! A function's response body on its way to the caller. It is read only as fast as the caller takes it.
//!
//! A task does the reading, because actix does not poll a body while its caller is stuck, and that wait needs an end.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::body::{BodySize, MessageBody};
use bytes::Bytes;
use futures_util::FutureExt;
use hearth_pool::{FailureProbe, Reply};
use humantime::format_duration;
use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use tracing::Instrument;

use super::request_body::{Upload, caller_timeout};

/// Why a response that has begun does not reach its end.
pub enum Cut {
    Caller,
    Function(String),
}

impl Cut {
    pub fn evicted() -> Self {
        Self::Function("its sandbox is being replaced, and other requests need the room; raise `pool.max`".into())
    }
}

pub struct Relayed {
    /// `None` marks the true end. Without it the connection is closed, and the caller sees a body that has no end.
    pieces: mpsc::Receiver<Option<Bytes>>,
    size: BodySize,
}

/// The task's end of a `Relayed`.
pub struct Outlet {
    pieces: mpsc::Sender<Option<Bytes>>,
    /// The function's `timeout`.
    pub timeout: Duration,
}

impl Outlet {
    /// `None` ends the body.
    pub async fn send(&self, piece: Option<Bytes>) -> Result<(), Cut> {
        match timeout(caller_timeout(self.timeout), self.pieces.send(piece)).await {
            Ok(Ok(())) => Ok(()),
            Ok(Err(_)) | Err(_) => Err(Cut::Caller),
        }
    }

    pub fn has_caller_left(&self) -> bool {
        self.pieces.is_closed()
    }

    pub async fn caller_left(&self) {
        self.pieces.closed().await;
    }
}

impl Relayed {
    /// `report` is told of a cut that was the function's doing.
    pub fn spawn<F: Future<Output = Result<(), Cut>> + 'static>(
        size: BodySize,
        timeout: Duration,
        fill: impl FnOnce(Outlet) -> F,
        report: impl FnOnce(&str) + 'static,
    ) -> Self {
        // Room for a piece and the end.
        let (sender, pieces) = mpsc::channel(2);
        let filling = fill(Outlet { pieces: sender, timeout });
        let task = async move {
            match filling.await {
                Err(Cut::Function(cause)) => report(&format!("the response was cut off: {cause}")),
                Err(Cut::Caller) | Ok(()) => {}
            }
        };
        // Most bodies have come with their head. They then need no task, and leave in one write with it.
        let mut task = Box::pin(task.in_current_span());
        if task.as_mut().now_or_never().is_none() {
            actix_web::rt::spawn(task);
        }
        Self { pieces, size }
    }
}

impl MessageBody for Relayed {
    type Error = io::Error;

    fn size(&self) -> BodySize {
        self.size
    }

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Bytes>>> {
        self.pieces.poll_recv(cx).map(|piece| match piece {
            Some(piece) => piece.map(Ok),
            None => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }
}

pub fn size_of<B>(response: &hyper::Response<B>) -> BodySize {
    let headers = response.headers();
    let length = headers.get("content-length").filter(|_| !headers.contains_key("transfer-encoding"));
    match (response.status().as_u16(), length.and_then(|length| length.to_str().ok()?.parse().ok())) {
        (204 | 304, _) => BodySize::None,
        (_, Some(length)) => BodySize::Sized(length),
        (_, None) => BodySize::Stream,
    }
}

/// Passes the body on. The function's time starts anew with each piece that it gives or takes.
pub async fn relay(mut reply: Reply, inquiry: FailureProbe, mut upload: Upload, outlet: Outlet) -> Result<(), Cut> {
    upload.stop_pacing();
    let mut eviction = std::pin::pin!(reply.eviction());
    while !reply.is_over() {
        let piece = tokio::select! {
            biased;
            () = &mut eviction => return Err(Cut::evicted()),
            piece = reply.next_piece() => piece,
            () = outlet.caller_left() => return Err(Cut::Caller),
            () = upload.advanced() => match upload.check() {
                Ok(()) => continue,
                Err(_) => return Err(Cut::Caller),
            },
            () = sleep(outlet.timeout) => {
                let waited = format_duration(outlet.timeout);
                let hint = inquiry.hint().await;
                return Err(Cut::Function(format!("the function was silent for {waited}{}", hint.or_else("; raise `timeout`"))));
            }
        };
        match piece {
            Ok(Some(piece)) => outlet.send(Some(piece)).await?,
            Ok(None) => {}
            Err(_) if upload.check().is_err() => return Err(Cut::Caller),
            Err(error) => return Err(Cut::Function(inquiry.explain_failure(&error.to_string()).await)),
        }
    }
    outlet.send(None).await
}
