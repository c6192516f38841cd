//! Presents one stream of a link as an ordinary asynchronous reader and writer.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::mux::Mux;

/// Carries ordered bytes in both directions, like a TCP connection.
///
/// `shutdown` ends only this side's writing. Dropping the stream ends both directions, but the peer can still read
/// everything that was written.
pub struct Stream {
    id: u32,
    mux: Arc<Mutex<Mux>>,
    /// The reason that the peer is given when the stream is dropped. If it is empty, a general one is given.
    reset_reason: String,
}

impl Stream {
    pub(crate) fn new(id: u32, mux: Arc<Mutex<Mux>>) -> Self {
        Self { id, mux, reset_reason: String::new() }
    }

    pub fn handle(&self) -> StreamHandle {
        StreamHandle { id: self.id, mux: self.mux.clone() }
    }

    /// Drops the stream, and gives the peer this reason.
    pub fn reset(mut self, reason: impl Into<String>) {
        // `Drop` sends the reason when this method returns.
        self.reset_reason = reason.into();
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        let reason = if self.reset_reason.is_empty() { "the stream was dropped" } else { &self.reset_reason };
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

    /// Does nothing, because a write goes straight into the journal, which is sent without being asked.
    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.mux.lock().finish(self.id);
        Poll::Ready(Ok(()))
    }
}

/// Gives limited access to a [`Stream`] that has been borrowed by other code, or moved into it.
pub struct StreamHandle {
    id: u32,
    mux: Arc<Mutex<Mux>>,
}

impl StreamHandle {
    /// Ends this side's writing.
    pub fn finish(&self) {
        self.mux.lock().finish(self.id);
    }

    /// Waits until the stream has been reset. Never returns if the peer ended its writing cleanly before the reset.
    pub async fn await_reset(&self) {
        std::future::poll_fn(|cx| self.mux.lock().poll_reset(self.id, cx)).await;
    }
}
