//! The handle to one end of a link, and the pump that joins it to a socket.

use std::future::poll_fn;
use std::io::Write;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::mux::{Mux, Side};
use crate::{Stream, StreamReset, Violation};

const READ_BUFFER: usize = 64 << 10;

/// One end of a link. Its streams work with or without a socket; without one, they wait.
#[derive(Clone)]
pub struct Link {
    mux: Arc<Mutex<Mux>>,
}

impl Link {
    pub fn new(side: Side) -> Self {
        Self { mux: Arc::new(Mutex::new(Mux::new(side))) }
    }

    /// Opens a stream, without waiting for the peer: a refusal arrives as a reset.
    pub fn open(&self, purpose: &[u8]) -> Result<Stream, StreamReset> {
        let id = self.mux.lock().open(purpose)?;
        Ok(self.stream(id))
    }

    /// The next stream that the peer opened, with its purpose; `None` once the link is closed.
    pub async fn accept(&self) -> Option<(Stream, Vec<u8>)> {
        let (id, purpose) = poll_fn(|cx| self.mux.lock().poll_accept(cx)).await?;
        Some((self.stream(id), purpose))
    }

    fn stream(&self, id: u32) -> Stream {
        Stream { id, mux: self.mux.clone(), parting_words: String::new() }
    }

    /// How many bytes have come from the peer. The peer's next `pump` starts there.
    pub fn received(&self) -> u64 {
        self.mux.lock().received
    }

    /// Resets every stream, for good.
    pub fn close(&self) {
        self.mux.lock().close();
    }

    /// Moves bytes until the socket ends or fails, or the link is closed. One pump runs at a time.
    ///
    /// Cancel safe, and no loss of a socket harms a stream: the next pump goes on from `peer_received`.
    /// A violation closes the link.
    pub async fn pump<S>(&self, socket: &mut S, peer_received: u64) -> Result<(), Violation>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        let rewound = self.mux.lock().rewind(peer_received);
        let mut buffer = vec![0; READ_BUFFER];
        let outcome = match rewound {
            Ok(()) => poll_fn(|cx| self.poll_pump(cx, Pin::new(socket), &mut buffer)).await,
            Err(violation) => Err(violation),
        };
        outcome.inspect_err(|_| self.close())
    }

    /// Like `pump`, but a stream writes to `shortcut` itself, and so need not wake the pump's thread. That must be the
    /// same socket, and never block.
    pub async fn pump_with_shortcut<S>(
        &self,
        socket: &mut S,
        shortcut: impl Write + Send + 'static,
        peer_received: u64,
    ) -> Result<(), Violation>
    where
        S: AsyncRead + AsyncWrite + Unpin,
    {
        struct Lent<'a>(&'a Mutex<Mux>);
        impl Drop for Lent<'_> {
            fn drop(&mut self) {
                self.0.lock().shortcut = None;
            }
        }
        let _lent = {
            let mut mux = self.mux.lock();
            // Nothing takes it until this pump has rewound the journal and gone to sleep.
            mux.pump = None;
            mux.shortcut = Some(Box::new(shortcut));
            Lent(&self.mux)
        };
        self.pump(socket, peer_received).await
    }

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
            let mut mux = self.mux.lock();
            if mux.closed || (read.is_ready() && incoming.filled().is_empty()) {
                return Poll::Ready(Ok(()));
            }
            mux.pump = None;
            mux.receive(incoming.filled())?;
            while !mux.journal.unsent().is_empty() {
                match socket.as_mut().poll_write(cx, mux.journal.unsent()) {
                    Poll::Ready(Ok(count @ 1..)) => mux.journal.mark_sent(count),
                    // What the peer sent before it went is still to be read.
                    Poll::Ready(_) if read.is_ready() => break,
                    Poll::Ready(_) => return Poll::Ready(Ok(())),
                    Poll::Pending => break,
                }
            }
            if read.is_pending() {
                mux.pump = Some(cx.waker().clone());
                return Poll::Pending;
            }
        }
    }
}
