//! How the guest reaches its host on gVisor.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::process::{chdir, fchdir};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::Step;

pub struct Gvisor {
    /// Lies outside the root that user code sees.
    link_folder: File,
}

impl Gvisor {
    pub fn open() -> io::Result<Self> {
        rustix::io::ioctl_fionbio(io::stdin(), false)?;
        Ok(Self { link_folder: File::open("/link").step("open the link's folder")? })
    }

    /// Blocks until the host listens, which it says with a byte on stdin. That is the one tie to the host that
    /// can be open during a checkpoint, and a restored copy gets a new one.
    pub fn await_host(&self) -> io::Result<()> {
        io::stdin().read_exact(&mut [0]).step("wait for the host")
    }

    pub fn dial(&self) -> io::Result<UnixStream> {
        fchdir(&self.link_folder)?;
        let socket = UnixStream::connect("socket");
        chdir("/")?;
        let socket = socket?;
        socket.set_nonblocking(true)?;
        Ok(socket)
    }
}

/// The socket to the host, in the current event loop.
///
/// gVisor reports no hang-up on such a socket. tokio takes a short read to mean that nothing is left, so it would miss an
/// end that arrives together with the last bytes. This reads until it would block.
pub struct Socket(tokio::net::UnixStream);

impl Socket {
    pub fn register(socket: &UnixStream) -> io::Result<Self> {
        tokio::net::UnixStream::from_std(socket.try_clone()?).map(Self)
    }
}

impl AsyncRead for Socket {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            ready!(self.0.poll_read_ready(cx))?;
            match self.0.try_read(out.initialize_unfilled()) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome.map(|count| out.advance(count))),
            }
        }
    }
}

impl AsyncWrite for Socket {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}
