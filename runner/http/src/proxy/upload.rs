//! Sends a request's body to a sandbox. A small body is buffered first, and any other is streamed by a task.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hearth_engine::error::Result;
use http_body_util::{BodyExt, Full};
use hyper::body::{Frame, SizeHint};
use hyper::header::{HeaderMap, HeaderValue};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use crate::request_body::{BodyReader, RateCheck};
use crate::websocket;

/// The largest body that is buffered.
const MAX_BUFFERED_BYTES: usize = 256 << 10;
/// A body that takes longer than this to arrive is streamed instead.
const BUFFERING_TIMEOUT: Duration = Duration::from_secs(1);

/// The body of a request that is ready to be proxied.
pub enum ProxyBody {
    /// The whole body is in memory. It reaches the function with a `Content-Length`, which is the only framing that
    /// some servers read, and it can be sent again if it never got there.
    Buffered {
        bytes: Bytes,
        /// Whether the caller's headers declared a body. An empty body gets a `Content-Length` only if they did.
        is_declared: bool,
    },
    /// The start of the body has been read, and the rest is still to come.
    Streaming { start: Bytes, rest: BodyReader },
    /// The request opens a WebSocket, and has no body.
    Handshake,
}

impl ProxyBody {
    /// Reads the whole body if it is small and arrives promptly, and otherwise only its start.
    pub async fn buffer(mut reader: BodyReader) -> Result<Self> {
        reader.check_length()?;
        let may_fit = reader.content_length().is_none_or(|length| length <= MAX_BUFFERED_BYTES as u64);
        let deadline = Instant::now() + BUFFERING_TIMEOUT;

        let mut buffer = BytesMut::new();
        while may_fit && buffer.len() <= MAX_BUFFERED_BYTES {
            let Ok(chunk) = timeout_at(deadline, reader.next()).await else { break };
            match chunk? {
                Some(chunk) => buffer.extend_from_slice(&chunk),
                None => return Ok(Self::Buffered { bytes: buffer.freeze(), is_declared: reader.is_declared() }),
            }
        }
        Ok(Self::Streaming { start: buffer.freeze(), rest: reader })
    }

    /// Returns a copy for a retry, or `None` if the body can be sent only once.
    pub fn try_clone(&self) -> Option<Self> {
        match self {
            Self::Buffered { bytes, is_declared } => {
                Some(Self::Buffered { bytes: bytes.clone(), is_declared: *is_declared })
            }
            Self::Streaming { .. } => None,
            Self::Handshake => Some(Self::Handshake),
        }
    }

    /// Turns this into a body for hyper, and sets the headers that frame it.
    pub(super) fn start(self, headers: &mut HeaderMap) -> (hearth_pool::Body, Upload) {
        match self {
            Self::Buffered { bytes, is_declared } => {
                if is_declared || !bytes.is_empty() {
                    headers.insert("content-length", bytes.len().into());
                }
                (Full::new(bytes).map_err(|never| match never {}).boxed_unsync(), Upload(None))
            }
            Self::Handshake => {
                websocket::set_handshake_headers(headers);
                (hearth_pool::Body::default(), Upload(None))
            }
            Self::Streaming { start, rest } => {
                match rest.content_length() {
                    Some(length) => headers.insert("content-length", length.into()),
                    None => headers.insert("transfer-encoding", HeaderValue::from_static("chunked")),
                };
                spawn_upload(start, rest)
            }
        }
    }
}

/// Spawns a task that passes the body to hyper over a channel. hyper cannot read the body itself, because actix's
/// payload must stay on its worker's thread.
fn spawn_upload(start: Bytes, rest: BodyReader) -> (hearth_pool::Body, Upload) {
    let (chunk_sender, chunks) = mpsc::channel(1);
    let (progress_sender, progress) = watch::channel(Ok(WaitingFor::Function));
    let body = ChannelBody { chunks, length: rest.content_length() };
    let rate_check = rest.rate_check();

    let task = actix_web::rt::spawn(async move {
        if let Err(error) = copy_chunks(start, rest, &chunk_sender, &progress_sender).await {
            let _ = progress_sender.send(Err(error));
        }
    });
    let task = UploadTask { progress, rate_check, _abort_on_drop: AbortOnDropHandle::new(task) };
    (body.boxed_unsync(), Upload(Some(task)))
}

/// Copies the body to `chunks` until it ends or the function stops reading. Fails if the caller does.
async fn copy_chunks(
    start: Bytes,
    mut rest: BodyReader,
    chunks: &mpsc::Sender<Option<Bytes>>,
    progress: &watch::Sender<Result<WaitingFor>>,
) -> Result<()> {
    let mut chunk = Some(start);
    loop {
        let is_end = chunk.is_none();
        if chunks.send(chunk).await.is_err() || is_end {
            return Ok(());
        }
        let _ = progress.send(Ok(WaitingFor::Caller));
        chunk = rest.next().await?;
        let _ = progress.send(Ok(WaitingFor::Function));
    }
}

/// The side that a streaming upload is waiting for.
#[derive(Clone, Copy)]
enum WaitingFor {
    Caller,
    Function,
}

/// Keeps a streaming body flowing to the function until this is dropped. For any other body it does nothing.
pub struct Upload(Option<UploadTask>);

struct UploadTask {
    /// This changes with each chunk, and becomes an error if the caller fails.
    progress: watch::Receiver<Result<WaitingFor>>,
    rate_check: RateCheck,
    _abort_on_drop: AbortOnDropHandle<()>,
}

impl Upload {
    /// Waits until a chunk has been received or sent, or the body has failed. If neither can happen, it waits forever.
    pub async fn progressed(&mut self) {
        if let Some(task) = &mut self.0
            && task.progress.changed().await.is_ok()
        {
            return;
        }
        std::future::pending().await
    }

    /// Fails if the caller's body broke off, or was too large or too slow.
    pub fn check(&self) -> Result<()> {
        if let Some(task) = &self.0
            && let Err(error) = &*task.progress.borrow()
        {
            return Err(error.clone());
        }
        Ok(())
    }

    pub fn is_waiting_for_caller(&self) -> bool {
        self.0.as_ref().is_some_and(|task| matches!(*task.progress.borrow(), Ok(WaitingFor::Caller)))
    }

    /// Lets the caller send the rest of the body as slowly as it likes.
    pub fn disable_rate_check(&self) {
        if let Some(task) = &self.0 {
            task.rate_check.disable();
        }
    }
}

/// The body that hyper reads during a streaming upload.
struct ChannelBody {
    /// `None` marks the end of the body. If the channel closes without it, the body fails, so that the function does
    /// not mistake a part for the whole.
    chunks: mpsc::Receiver<Option<Bytes>>,
    length: Option<u64>,
}

impl hyper::body::Body for ChannelBody {
    type Data = Bytes;
    type Error = io::Error;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<io::Result<Frame<Bytes>>>> {
        self.chunks.poll_recv(cx).map(|message| match message {
            Some(Some(chunk)) => Some(Ok(Frame::data(chunk))),
            Some(None) => None,
            None => Some(Err(io::ErrorKind::UnexpectedEof.into())),
        })
    }

    fn size_hint(&self) -> SizeHint {
        match self.length {
            Some(length) => SizeHint::with_exact(length),
            None => SizeHint::new(),
        }
    }
}
