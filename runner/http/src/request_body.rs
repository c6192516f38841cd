//! A request's body on its way to a function, within its limits.

use std::cell::Cell;
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll};
use std::time::Duration;

use actix_web::{HttpRequest, web};
use bytes::{Bytes, BytesMut};
use futures_util::StreamExt;
use hearth_engine::error::{Code, Error, Result};
use hearth_pool::format_size;
use http_body_util::{BodyExt, Full};
use hyper::body::{Frame, SizeHint};
use hyper::header::HeaderValue;
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::body_memory::Reservation;

/// A body up to this size that arrives within `GATHER_WITHIN` is read before a sandbox is taken. It then reaches the
/// function with a `Content-Length`, which is all that some servers read, and can be sent again if it never got there.
const GATHER_BYTES: usize = 256 << 10;
const GATHER_WITHIN: Duration = Duration::from_secs(1);

/// A short `timeout` is meant for the function, not for its caller's network.
const MIN_CALLER_TIMEOUT: Duration = Duration::from_secs(10);
/// Each byte buys its caller this much time, so a body must average 1000 bytes a second.
const TIME_FOR_A_BYTE: Duration = Duration::from_millis(1);

/// How long a caller may stall, under a function's `timeout`.
pub fn caller_timeout(timeout: Duration) -> Duration {
    timeout.max(MIN_CALLER_TIMEOUT)
}

pub struct Incoming {
    payload: web::Payload,
    /// What `Content-Length` says.
    length: Option<u64>,
    is_announced: bool,
    received: u64,
    limit: u64,
    /// Of the limit, for messages.
    source: &'static str,
    timeout: Duration,
    /// What is left of `timeout`.
    credit: Duration,
    is_paced: Rc<Cell<bool>>,
}

impl Incoming {
    pub fn new(request: &HttpRequest, payload: web::Payload, limit: u64, timeout: Duration) -> Self {
        let is_chunked = request.headers().contains_key("transfer-encoding");
        let length = request.headers().get("content-length").filter(|_| !is_chunked);
        let length = length.and_then(|length| length.to_str().ok()?.trim().parse().ok());
        let is_announced = is_chunked || length.is_some();
        let timeout = caller_timeout(timeout);
        let is_paced = Rc::new(true.into());
        let source = "(`limits.body`)";
        Self { payload, length, is_announced, received: 0, limit, source, timeout, credit: timeout, is_paced }
    }

    /// For a limit that is not `limits.body`.
    pub fn bounded_by(self, source: &'static str) -> Self {
        Self { source, ..self }
    }

    /// Fails if the body is too large by its own account.
    pub fn check_length(&self) -> Result<()> {
        if self.length > Some(self.limit) { Err(self.too_large()) } else { Ok(()) }
    }

    fn too_large(&self) -> Error {
        Code::TooLarge.because(format!(
            "the request's body is larger than {}, the limit {}",
            format_size(self.limit),
            self.source
        ))
    }

    /// Cancel safe.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        self.check_length()?;
        let began = Instant::now();
        let piece = match timeout(self.credit, self.payload.next()).await {
            Ok(piece) => piece,
            Err(_) if self.is_paced.get() => {
                let behind = humantime::format_duration(self.timeout);
                return Err(
                    Code::Timeout.because(format!("the request's body stalled, or fell {behind} behind 1 kB a second"))
                );
            }
            Err(_) => self.payload.next().await,
        };
        let piece = piece
            .transpose()
            .map_err(|error| Code::Invalid.because(format!("the request's body broke off: {error}")))?;
        let count = piece.as_ref().map_or(0, Bytes::len);
        self.credit = self.timeout.min(self.credit.saturating_sub(began.elapsed()) + TIME_FOR_A_BYTE * count as u32);
        self.received += count as u64;
        if self.received > self.limit { Err(self.too_large()) } else { Ok(piece) }
    }

    /// Reads the whole body into memory, which `reservation` grows to cover.
    pub async fn collect(mut self, reservation: &Reservation) -> Result<Bytes> {
        let mut body = BytesMut::new();
        while let Some(piece) = self.next().await? {
            reservation.resize(body.len() + piece.len())?;
            body.extend_from_slice(&piece);
        }
        Ok(body.freeze())
    }

    pub async fn gather(mut self) -> Result<Outgoing> {
        self.check_length()?;
        let mut start = BytesMut::new();
        let deadline = Instant::now() + GATHER_WITHIN;
        while start.len() <= GATHER_BYTES && self.length.is_none_or(|length| length <= GATHER_BYTES as u64) {
            let Ok(piece) = timeout_at(deadline, self.next()).await else { break };
            match piece? {
                Some(piece) => start.extend_from_slice(&piece),
                None => return Ok(Outgoing::Whole { is_announced: self.is_announced, bytes: start.freeze() }),
            }
        }
        Ok(Outgoing::Streaming(start.freeze(), self))
    }
}

pub enum Outgoing {
    Whole {
        bytes: Bytes,
        is_announced: bool,
    },
    Streaming(Bytes, Incoming),
    /// The opening of a WebSocket.
    Handshake,
}

impl Outgoing {
    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Whole { bytes, is_announced } => {
                Some(Self::Whole { bytes: bytes.clone(), is_announced: *is_announced })
            }
            Self::Streaming(..) => None,
            Self::Handshake => Some(Self::Handshake),
        }
    }

    /// Also sets the headers that frame it.
    pub fn into_body(self, headers: &mut hyper::HeaderMap) -> (hearth_pool::Body, Upload) {
        match self {
            Self::Whole { bytes, is_announced } => {
                if is_announced || !bytes.is_empty() {
                    headers.insert("content-length", bytes.len().into());
                }
                (Full::new(bytes).map_err(|never| match never {}).boxed_unsync(), Upload(None))
            }
            Self::Handshake => {
                headers.insert("connection", HeaderValue::from_static("Upgrade"));
                headers.insert("upgrade", HeaderValue::from_static("websocket"));
                (hearth_pool::Body::default(), Upload(None))
            }
            Self::Streaming(start, rest) => {
                match rest.length {
                    Some(length) => headers.insert("content-length", length.into()),
                    None => headers.insert("transfer-encoding", HeaderValue::from_static("chunked")),
                };
                let (pieces, receiver) = mpsc::channel(1);
                let (reporter, progress) = watch::channel(Ok(Turn::Function));
                let body = Piped { receiver, length: rest.length };
                let is_paced = rest.is_paced.clone();
                // The payload cannot leave its worker's thread.
                let task = actix_web::rt::spawn(async move {
                    if let Err(error) = pump(start, rest, &pieces, &reporter).await {
                        let _ = reporter.send(Err(error));
                    }
                });
                (body.boxed_unsync(), Upload(Some(Feeding { progress, is_paced, _task: AbortOnDropHandle::new(task) })))
            }
        }
    }
}

/// Who is waited for.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    Caller,
    Function,
}

async fn pump(
    start: Bytes,
    mut rest: Incoming,
    pieces: &mpsc::Sender<Option<Bytes>>,
    reporter: &watch::Sender<Result<Turn>>,
) -> Result<()> {
    let mut piece = Some(start);
    loop {
        let is_last = piece.is_none();
        if pieces.send(piece).await.is_err() || is_last {
            return Ok(());
        }
        let _ = reporter.send(Ok(Turn::Caller));
        piece = rest.next().await?;
        let _ = reporter.send(Ok(Turn::Function));
    }
}

/// Feeds a streaming body to the function until it is dropped. For any other body it does nothing.
pub struct Upload(Option<Feeding>);

struct Feeding {
    /// Changes with each piece, and becomes an error if the caller fails.
    progress: watch::Receiver<Result<Turn>>,
    is_paced: Rc<Cell<bool>>,
    _task: AbortOnDropHandle<()>,
}

impl Upload {
    /// Returns when another piece has come or gone, or the body has failed.
    pub async fn advanced(&mut self) {
        if let Some(feeding) = &mut self.0
            && feeding.progress.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    pub fn check(&self) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |feeding| feeding.progress.borrow().clone().map(drop))
    }

    pub fn awaits_caller(&self) -> bool {
        self.0.as_ref().is_some_and(|feeding| matches!(*feeding.progress.borrow(), Ok(Turn::Caller)))
    }

    /// Once the response has begun, this is a conversation, in which the caller may have nothing to say.
    pub fn stop_pacing(&self) {
        self.0.iter().for_each(|feeding| feeding.is_paced.set(false));
    }
}

/// `None` marks the true end. Without it, the function must not take what it got for the whole body.
struct Piped {
    receiver: mpsc::Receiver<Option<Bytes>>,
    length: Option<u64>,
}

impl hyper::body::Body for Piped {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.receiver.poll_recv(cx).map(|piece| match piece {
            Some(piece) => piece.map(|piece| Ok(Frame::data(piece))),
            None => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }

    fn size_hint(&self) -> SizeHint {
        self.length.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}
