//! The public handle to one end of a link, and the pump, which moves bytes between that end and a socket.

use std::future::poll_fn;
use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::error::{StreamReset, Violation};
use crate::mux::{Mux, Side};
use crate::stream::Stream;

const READ_BUFFER_BYTES: usize = 64 << 10;

/// One end of a link. Its streams can be used at any time; while no pump has a socket, they wait.
#[derive(Clone)]
pub struct Link {
    pub(crate) mux: Arc<Mutex<Mux>>,
}

impl Link {
    pub fn new(side: Side) -> Self {
        Self { mux: Arc::new(Mutex::new(Mux::new(side))) }
    }

    /// Opens a stream, and sends `purpose` to the peer with it. This does not wait for the peer, so if the peer refuses
    /// the stream, that arrives later as a reset.
    pub fn open(&self, purpose: &[u8]) -> Result<Stream, StreamReset> {
        let id = self.mux.lock().open(purpose)?;
        Ok(Stream::new(id, self.mux.clone()))
    }

    /// Waits for the next stream that the peer opens, and returns it with its purpose. Returns `None` once the link is
    /// closed.
    pub async fn accept(&self) -> Option<(Stream, Vec<u8>)> {
        let (id, purpose) = poll_fn(|cx| self.mux.lock().poll_accept(cx)).await?;
        Some((Stream::new(id, self.mux.clone()), purpose))
    }

    /// Returns how many bytes have come from the peer. The peer's next [`pump`](Self::pump) starts there.
    pub fn received(&self) -> u64 {
        self.mux.lock().received
    }

    /// Has `is_due` called before each write to a stream, and before each stream's end. If it returns true, a notice
    /// goes to the peer first. `is_due` must not use the link.
    pub fn set_notice_check(&self, is_due: impl Fn() -> bool + Send + 'static) {
        self.mux.lock().is_notice_due = Some(Box::new(is_due));
    }

    /// Counts the peer's notices. Each is counted before anything that the peer wrote after it can be read.
    pub fn notices_received(&self) -> u64 {
        self.mux.lock().notices_received
    }

    /// Resets every stream, and ends the link for good.
    pub fn close(&self) {
        self.mux.lock().close();
    }

    /// Moves bytes until the socket ends or fails, or the link is closed. Only one pump may run at a time.
    ///
    /// `peer_received` is the peer's [`received`](Self::received), which the handshake supplies. Because sending
    /// resumes from there, neither losing a socket nor cancelling this future harms a stream. A violation closes the
    /// link.
    pub async fn pump<S>(&self, socket: &mut S, peer_received: u64) -> Result<(), Violation>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let mut outcome = self.mux.lock().rewind(peer_received);
        if outcome.is_ok() {
            let mut buffer = vec![0; READ_BUFFER_BYTES];
            outcome = poll_fn(|cx| self.poll_pump(cx, Pin::new(socket), &mut buffer)).await;
        }
        if outcome.is_err() {
            self.close();
        }
        outcome
    }

    /// Works like [`pump`](Self::pump), but lets a stream write to `shortcut` itself, which saves waking the pump's
    /// thread. `shortcut` must be a handle on the same socket, and must never block.
    pub async fn pump_with_shortcut<S>(
        &self,
        socket: &mut S,
        shortcut: impl Write + Send + 'static,
        peer_received: u64,
    ) -> Result<(), Violation>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let _shortcut = ShortcutGuard::install(&self.mux, Box::new(shortcut));
        self.pump(socket, peer_received).await
    }

    /// Reads and writes until the socket would block. Returns `Ready` once the socket or the link has ended.
    fn poll_pump<S>(
        &self,
        cx: &mut Context<'_>,
        mut socket: Pin<&mut S>,
        buffer: &mut [u8],
    ) -> Poll<Result<(), Violation>>
    where
        S: AsyncRead + AsyncWrite,
    {
        loop {
            let mut incoming = ReadBuf::new(buffer);
            let read = socket.as_mut().poll_read(cx, &mut incoming);
            let has_socket_ended = read.is_ready() && incoming.filled().is_empty();

            let mut mux = self.mux.lock();
            if mux.is_closed || has_socket_ended {
                return Poll::Ready(Ok(()));
            }
            mux.mark_pump_awake();
            mux.receive(incoming.filled())?;

            while !mux.journal.unsent().is_empty() {
                match socket.as_mut().poll_write(cx, mux.journal.unsent()) {
                    Poll::Ready(Ok(count @ 1..)) => mux.journal.mark_sent(count),
                    // The write has failed, but more of what the peer sent before it left may still be readable.
                    Poll::Ready(_) if read.is_ready() => break,
                    Poll::Ready(_) => return Poll::Ready(Ok(())),
                    Poll::Pending => break,
                }
            }

            if read.is_pending() {
                mux.mark_pump_asleep(cx.waker());
                return Poll::Pending;
            }
        }
    }
}

/// Removes the shortcut when its pump ends or is cancelled, so that nothing is written to an old socket.
struct ShortcutGuard<'a>(&'a Mutex<Mux>);

impl<'a> ShortcutGuard<'a> {
    fn install(mux: &'a Mutex<Mux>, shortcut: Box<dyn Write + Send>) -> Self {
        let mut locked = mux.lock();
        // This keeps the shortcut unused until the new pump has rewound the journal and gone to sleep.
        locked.mark_pump_awake();
        locked.shortcut = Some(shortcut);
        Self(mux)
    }
}

impl Drop for ShortcutGuard<'_> {
    fn drop(&mut self) {
        self.0.lock().shortcut = None;
    }
}
