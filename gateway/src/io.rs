//! A wrapper that reports a byte stream's reads and writes to an observer, and the observer that detects idle
//! connections.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

const IDLE_TIMEOUT: Duration = Duration::from_secs(3600);
/// The idle timeout once either direction has ended. It is short because a program that has closed its socket looks
/// just like a program that has only stopped writing.
const HALF_CLOSED_IDLE_TIMEOUT: Duration = Duration::from_secs(60);

/// A two-way byte stream.
pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

/// Receives the events of an [`Observed`] stream.
pub(crate) trait Observer: Unpin {
    /// Runs after each read or write.
    fn on_transfer(&self) {}

    /// Runs when either direction of the stream ends.
    fn on_half_close(&self) {}
}

/// A stream that reports its events to an observer.
pub(crate) struct Observed<O> {
    pub stream: Box<dyn Io>,
    pub observer: O,
}

impl<O: Observer> AsyncRead for Observed<O> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let space_before = buffer.remaining();
        match ready!(Pin::new(&mut self.stream).poll_read(cx, buffer)) {
            Ok(()) => {}
            // Many servers close TLS without `close_notify`, so that counts as a normal end. HTTP's own framing still
            // reveals a body that was cut short.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            Err(error) => return Poll::Ready(Err(error)),
        }

        let is_end = space_before > 0 && buffer.remaining() == space_before;
        if is_end {
            self.observer.on_half_close();
        } else {
            self.observer.on_transfer();
        }
        Poll::Ready(Ok(()))
    }
}

impl<O: Observer> AsyncWrite for Observed<O> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let written = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes));
        self.observer.on_transfer();
        Poll::Ready(written)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.observer.on_half_close();
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// Detects that a connection has moved no byte for too long. Clones share one timer.
#[derive(Clone)]
pub(crate) struct IdleTimer(Arc<Mutex<IdleState>>);

struct IdleState {
    last_active: Instant,
    is_half_closed: bool,
}

impl IdleTimer {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(IdleState { last_active: Instant::now(), is_half_closed: false })))
    }

    /// Waits until the connection has been idle for its timeout.
    pub async fn expired(&self) {
        loop {
            let time_left = self.time_left();
            if time_left.is_zero() {
                return;
            }
            // A half-close shortens the timeout without waking this task, so no sleep is longer than that timeout.
            tokio::time::sleep(time_left.min(HALF_CLOSED_IDLE_TIMEOUT)).await;
        }
    }

    fn time_left(&self) -> Duration {
        let state = self.0.lock();
        let timeout = if state.is_half_closed { HALF_CLOSED_IDLE_TIMEOUT } else { IDLE_TIMEOUT };
        timeout.saturating_sub(state.last_active.elapsed())
    }
}

impl Observer for IdleTimer {
    fn on_transfer(&self) {
        self.0.lock().last_active = Instant::now();
    }

    fn on_half_close(&self) {
        let mut state = self.0.lock();
        if !state.is_half_closed {
            *state = IdleState { last_active: Instant::now(), is_half_closed: true };
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    /// Applies `action` to a stream that has been idle for a while. Returns the virtual time until its timer expires.
    async fn expiry_after(action: impl AsyncFnOnce(&mut Observed<IdleTimer>) -> io::Result<()>) -> Duration {
        let timer = IdleTimer::new();
        let (stream, _peer) = tokio::io::duplex(9);
        let mut stream = Observed { stream: Box::new(stream), observer: timer.clone() };
        tokio::time::advance(IDLE_TIMEOUT / 2).await;
        action(&mut stream).await.unwrap();

        let start = Instant::now();
        timer.expired().await;
        start.elapsed()
    }

    #[tokio::test(start_paused = true)]
    async fn a_write_restarts_the_idle_timeout() {
        assert_eq!(expiry_after(async |stream| stream.write_all(b"x").await).await, IDLE_TIMEOUT);
    }

    #[tokio::test(start_paused = true)]
    async fn a_half_close_shortens_the_idle_timeout() {
        assert_eq!(expiry_after(async |stream| stream.shutdown().await).await, HALF_CLOSED_IDLE_TIMEOUT);
    }
}
