//! The socket to the host, in the current event loop.

use std::io;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// gVisor reports no hang-up on such a socket. tokio takes a short read to mean that nothing is left, so it would miss an
/// end that arrives together with the last bytes. This reads until it would block.
pub struct Socket {
    socket: tokio::net::UnixStream,
    /// The next read is likely to find nothing, so the tasks that this one has fed go first.
    has_just_read: bool,
}

impl Socket {
    pub fn register(socket: &UnixStream) -> io::Result<Self> {
        Ok(Self { socket: tokio::net::UnixStream::from_std(socket.try_clone()?)?, has_just_read: false })
    }
}

impl AsyncRead for Socket {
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

impl AsyncWrite for Socket {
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
