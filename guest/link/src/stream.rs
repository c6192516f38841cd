//! One stream of a link.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::mux::Mux;

/// Why a stream ended early. The text may come from the peer.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StreamReset(pub String);

impl StreamReset {
    pub(crate) fn link_closed() -> Self {
        Self("the link to the sandbox is closed".into())
    }
}

impl From<StreamReset> for io::Error {
    fn from(reset: StreamReset) -> Self {
        io::Error::new(io::ErrorKind::ConnectionReset, reset)
    }
}

/// Ordered bytes in both directions. `shutdown` ends this side's writing alone.
/// A drop ends both directions; the peer still reads all that was written.
pub struct Stream {
    pub(crate) id: u32,
    pub(crate) mux: Arc<Mutex<Mux>>,
    pub(crate) parting_words: String,
}

/// For one who has lent or given a stream away.
pub struct Handle {
    id: u32,
    mux: Arc<Mutex<Mux>>,
}

impl Handle {
    /// Ends this side's writing.
    pub fn finish(&self) {
        self.mux.lock().finish(self.id);
    }

    /// Returns once the stream has been reset, unless its input had ended before.
    pub async fn reset(&self) {
        std::future::poll_fn(|cx| self.mux.lock().poll_reset(self.id, cx)).await;
    }
}

impl Stream {
    pub fn handle(&self) -> Handle {
        Handle { id: self.id, mux: self.mux.clone() }
    }

    /// Drops the stream, and tells the peer why.
    pub fn reset(mut self, reason: impl Into<String>) {
        self.parting_words = reason.into();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let reason = if self.parting_words.is_empty() { "the stream was dropped" } else { &self.parting_words };
        self.mux.lock().release(self.id, reason);
    }
}

impl AsyncRead for Stream {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        self.mux.lock().poll_read(self.id, cx, out).map_err(Into::into)
    }
}

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.mux.lock().poll_write(self.id, cx, bytes).map_err(Into::into)
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.mux.lock().finish(self.id);
        Poll::Ready(Ok(()))
    }
}
