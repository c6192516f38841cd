//! Wrappers round a byte stream.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

const MAX_SILENCE: Duration = Duration::from_secs(3600);
/// A program's close looks just like a half-close.
const MAX_SILENCE_HALF_CLOSED: Duration = Duration::from_secs(60);

pub trait Io: AsyncRead + AsyncWrite + Send + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin + 'static> Io for T {}

pub(crate) trait Observer: Unpin {
    fn saw_bytes(&self) {}
    fn saw_an_end(&self) {}
}

pub(crate) struct Observed<O> {
    pub stream: Box<dyn Io>,
    pub observer: O,
}

impl<O: Observer> AsyncRead for Observed<O> {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let room = out.remaining();
        match ready!(Pin::new(&mut self.stream).poll_read(cx, out)) {
            // Many servers end TLS without a word. HTTP's own framing still shows a body that is cut short.
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {}
            outcome => outcome?,
        }
        match room - out.remaining() {
            0 if room > 0 => self.observer.saw_an_end(),
            _ => self.observer.saw_bytes(),
        }
        Poll::Ready(Ok(()))
    }
}

impl<O: Observer> AsyncWrite for Observed<O> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let count = ready!(Pin::new(&mut self.stream).poll_write(cx, bytes));
        self.observer.saw_bytes();
        Poll::Ready(count)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.observer.saw_an_end();
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}

/// When a connection last moved a byte, and for how long it may then be silent.
#[derive(Clone)]
pub(crate) struct Activity(Arc<parking_lot::Mutex<(Instant, Duration)>>);

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new((Instant::now(), MAX_SILENCE).into()))
    }

    pub async fn until_idle(&self) {
        while let (last, allowed) = { *self.0.lock() }
            && let Some(left) = allowed.checked_sub(last.elapsed()).filter(|left| !left.is_zero())
        {
            tokio::time::sleep(left.min(MAX_SILENCE_HALF_CLOSED)).await;
        }
    }
}

impl Observer for Activity {
    fn saw_bytes(&self) {
        self.0.lock().0 = Instant::now();
    }

    fn saw_an_end(&self) {
        let mut state = self.0.lock();
        if state.1 == MAX_SILENCE {
            *state = (Instant::now(), MAX_SILENCE_HALF_CLOSED);
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::io::AsyncWriteExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn silence_is_bounded_and_more_closely_after_a_half_close() {
        for (closes, allowed) in [(false, MAX_SILENCE), (true, MAX_SILENCE_HALF_CLOSED)] {
            let activity = Activity::new();
            let (near, _far) = tokio::io::duplex(9);
            let mut stream = Observed { stream: Box::new(near), observer: activity.clone() };
            tokio::time::advance(MAX_SILENCE / 2).await;
            let _ = if closes { stream.shutdown().await } else { stream.write_all(b"x").await };
            let began = Instant::now();
            activity.until_idle().await;
            assert_eq!(began.elapsed(), allowed);
        }
    }
}
