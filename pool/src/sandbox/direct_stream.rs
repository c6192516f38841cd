//! This module is the host's end of a direct connection: a Unix socket whose other end a sandbox's program holds.
//!
//! The socket is only ever read with `read`, so no descriptor can come out of a sandbox through it.

use std::io::{self, IoSlice, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use parking_lot::Mutex;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::runtime::{self, Handle};

/// A direct connection's socket. Its clones share it.
///
/// Unlike tokio's own socket, it can move to the runtime of each caller, so that no other thread has to be woken for a
/// response. It also waits for room to write only when there is none, because each read by the program would wake it.
#[derive(Clone)]
pub(super) struct DirectStream(Arc<Mutex<State>>);

struct State {
    socket: Arc<UnixStream>,
    /// This is `None` until [`DirectStream::move_to`] has succeeded.
    readable: Option<(runtime::Id, AsyncFd<Arc<UnixStream>>)>,
    /// A new registration knows nothing yet of what has arrived, so the next read is made without waiting for it.
    is_newly_registered: bool,
    /// A duplicate of the socket, for as long as a write is blocked.
    writable: Option<AsyncFd<UnixStream>>,
}

impl DirectStream {
    pub fn new(socket: UnixStream, runtime: &Handle) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        let state = State { socket: Arc::new(socket), readable: None, is_newly_registered: false, writable: None };
        let stream = Self(Arc::new(Mutex::new(state)));
        stream.move_to(runtime)?;
        Ok(stream)
    }

    pub fn is_on(&self, runtime: &Handle) -> bool {
        self.0.lock().readable.as_ref().is_some_and(|(id, _)| *id == runtime.id())
    }

    /// Has `runtime` report when the socket is readable. Whoever was waiting to read must poll again.
    pub fn move_to(&self, runtime: &Handle) -> io::Result<()> {
        if self.is_on(runtime) {
            return Ok(());
        }
        let _entered = runtime.enter();
        let mut state = self.0.lock();
        state.readable = None;
        // SAFETY: the `Arc` keeps the descriptor open, and the same, for as long as it is registered.
        let readable = unsafe { AsyncFd::register_with_interest(state.socket.clone(), Interest::READABLE) }?;
        state.readable = Some((runtime.id(), readable));
        state.is_newly_registered = true;
        Ok(())
    }

    /// Closes the sending half.
    pub fn finish(&self) {
        let _ = self.0.lock().socket.shutdown(Shutdown::Write);
    }
}

impl AsyncRead for DirectStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        let mut reads_at_once = std::mem::take(&mut state.is_newly_registered);
        let (_, readable) = state.readable.as_ref().ok_or(io::ErrorKind::NotConnected)?;
        loop {
            let readiness = if reads_at_once { None } else { Some(ready!(readable.poll_read_ready(context))?) };
            reads_at_once = false;
            let room = out.remaining();
            let outcome = (&*state.socket).read(out.initialize_unfilled());

            // A short read has emptied the socket too, which saves another call. tokio keeps the mark of a hang-up.
            let is_empty = outcome.as_ref().map_or(true, |&count| count < room);
            if is_empty && let Some(mut readiness) = readiness {
                readiness.clear_ready();
            }
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => return Poll::Ready(outcome.map(|count| out.advance(count))),
            }
        }
    }
}

impl AsyncWrite for DirectStream {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        pieces: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let mut state = self.0.lock();
        loop {
            match (&*state.socket).write_vectored(pieces) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready!(state.poll_for_room(context))?,
                outcome => {
                    state.writable = None;
                    // A program may answer without reading the whole request, and its answer must still be read. So
                    // what it no longer takes is dropped.
                    return Poll::Ready(Ok(outcome.unwrap_or_else(|_| pieces.iter().map(|piece| piece.len()).sum())));
                }
            }
        }
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.finish();
        Poll::Ready(Ok(()))
    }
}

impl State {
    fn poll_for_room(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let writable = match self.writable.take() {
            Some(writable) => writable,
            // SAFETY: a `UnixStream` stays open, and refers to the same socket, for as long as it lives.
            None => unsafe { AsyncFd::register_with_interest(self.socket.try_clone()?, Interest::WRITABLE) }?,
        };
        ready!(self.writable.insert(writable).poll_write_ready(context))?.clear_ready();
        Poll::Ready(Ok(()))
    }
}
