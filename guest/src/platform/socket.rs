//! Adapts the socket to the host for the current event loop.

use std::io;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The socket to the host. Unlike tokio's own socket, it keeps reading until a read would block.
///
/// gVisor reports no hang-up on this socket, and tokio takes a short read to mean that nothing is left. tokio would
/// therefore miss an end that arrives together with the last bytes.
pub struct HostSocket {
    socket: tokio::net::UnixStream,
    /// Whether the last poll read something. Another read would probably find nothing, so the next poll yields first,
    /// and the tasks that were woken by those bytes run sooner.
    has_just_read: bool,
}

impl HostSocket {
    /// Registers a duplicate of `socket` with the current event loop.
    pub fn register(socket: &UnixStream) -> io::Result<Self> {
        Ok(Self { socket: tokio::net::UnixStream::from_std(socket.try_clone()?)?, has_just_read: false })
    }
}

impl AsyncRead for HostSocket {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        if std::mem::take(&mut self.has_just_read) {
            cx.waker().wake_by_ref();
            return Poll::Pending;
        }
        loop {
            ready!(self.socket.poll_read_ready(cx))?;
            match self.socket.try_read(out.initialize_unfilled()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => {
                    self.has_just_read = true;
                    return Poll::Ready(outcome.map(|count| out.advance(count)));
                }
            }
        }
    }
}

impl AsyncWrite for HostSocket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(cx)
    }
}
