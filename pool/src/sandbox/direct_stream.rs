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
use tokio::runtime::Handle;
use tokio::task::coop;

use super::read_batcher::{BatchedSocket, ReadBatcher, Turn};

/// After a read of this much, the rest of a response is not batched. The program could block while it writes that.
const LONG_OUTPUT_BYTES: usize = 8 << 10;

/// A direct connection's socket. Its clones share it.
///
/// Unlike tokio's own socket, it can move to the runtime of each caller, so that no other thread has to be woken for a
/// response. It also waits for room to write only when there is none, because each read by the program would wake it.
#[derive(Clone)]
pub(super) struct DirectStream(Arc<Mutex<State>>);

struct State {
    socket: Arc<BatchedSocket>,
    batcher: Arc<ReadBatcher>,
    /// The runtime of the latest caller.
    runtime: Handle,
    /// The socket's registration with `runtime`. There is none while the batcher watches the socket.
    readable: Option<AsyncFd<Arc<BatchedSocket>>>,
    /// Whether the socket may have bytes that nothing will report.
    should_read_at_once: bool,
    /// Whether a read since the last write has reached `LONG_OUTPUT_BYTES`.
    has_long_output: bool,
    /// A duplicate of the socket, for as long as a write is blocked.
    writable: Option<AsyncFd<UnixStream>>,
}

impl DirectStream {
    pub fn new(socket: UnixStream, batcher: &Arc<ReadBatcher>, runtime: &Handle) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self(Arc::new(Mutex::new(State {
            socket: batcher.add(socket),
            batcher: batcher.clone(),
            runtime: runtime.clone(),
            readable: None,
            should_read_at_once: false,
            has_long_output: false,
            writable: None,
        }))))
    }

    pub fn is_on(&self, runtime: &Handle) -> bool {
        self.0.lock().runtime.id() == runtime.id()
    }

    /// Prepares the socket for a request of a task on `runtime`. Whoever was waiting to read must poll again.
    pub fn reuse_on(&self, runtime: &Handle) {
        let mut state = self.0.lock();
        if state.runtime.id() != runtime.id() {
            state.runtime = runtime.clone();
            state.readable = None;
        }
        // A close must be noticed before the request is sent, and the batcher would report it too late.
        state.should_read_at_once |= state.readable.is_none();
    }

    /// Closes the sending half.
    pub fn finish(&self) {
        let _ = self.0.lock().socket.stream.shutdown(Shutdown::Write);
    }
}

impl AsyncRead for DirectStream {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        // Without this, a program that never stops writing could keep the thread from its other tasks.
        let budget = ready!(coop::poll_proceed(context));
        loop {
            if !state.should_read_at_once {
                ready!(state.poll_for_bytes(context))?;
            }
            let room = out.remaining();
            let outcome = (&state.socket.stream).read(out.initialize_unfilled());
            // A short read has emptied the socket too, which saves another call.
            state.should_read_at_once = outcome.as_ref().is_ok_and(|&count| count == room);
            state.has_long_output |= outcome.as_ref().is_ok_and(|&count| count >= LONG_OUTPUT_BYTES);
            match outcome {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                outcome => {
                    budget.made_progress();
                    return Poll::Ready(outcome.map(|count| out.advance(count)));
                }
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
            match (&state.socket.stream).write_vectored(pieces) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => ready!(state.poll_for_room(context))?,
                outcome => {
                    state.writable = None;
                    state.has_long_output = false;
                    state.batcher.note_write();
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
    /// Waits until a read is worth trying.
    fn poll_for_bytes(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let turn = if self.has_long_output { Turn::NotBatching } else { self.batcher.turn_of(&self.socket, context) };
        if turn != Turn::NotBatching {
            self.readable = None;
            return if turn == Turn::Read { Poll::Ready(Ok(())) } else { Poll::Pending };
        }
        match &self.readable {
            // tokio keeps the mark of a hang-up, so the end is not missed when it comes with the last bytes.
            Some(readable) => ready!(readable.poll_read_ready(context))?.clear_ready(),
            // A new registration knows nothing yet of what has arrived, so the first read does not wait for it.
            None => {
                let _entered = self.runtime.enter();
                // SAFETY: the `Arc` keeps the descriptor open, and the same, for as long as it is registered.
                let readable = unsafe { AsyncFd::register_with_interest(self.socket.clone(), Interest::READABLE) }?;
                self.readable = Some(readable);
            }
        }
        Poll::Ready(Ok(()))
    }

    fn poll_for_room(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let writable = match self.writable.take() {
            Some(writable) => writable,
            // SAFETY: a `UnixStream` stays open, and refers to the same socket, for as long as it lives.
            None => unsafe { AsyncFd::register_with_interest(self.socket.stream.try_clone()?, Interest::WRITABLE) }?,
        };
        ready!(self.writable.insert(writable).poll_write_ready(context))?.clear_ready();
        Poll::Ready(Ok(()))
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};

    use super::*;
    use crate::sandbox::read_batcher::UNREAD_TO_START;

    /// The two ends of a connection.
    struct Ends {
        host: DirectStream,
        program: UnixStream,
    }

    /// Opens just enough connections for batching, and sends a request on each. The program reads all but `unread`.
    async fn program_with_unread(unread: usize) -> (Arc<ReadBatcher>, Vec<Ends>) {
        let batcher = ReadBatcher::new(Handle::current());
        let mut connections = Vec::new();
        for _ in 0..UNREAD_TO_START {
            let (host, program) = UnixStream::pair().unwrap();
            connections.push(Ends { host: DirectStream::new(host, &batcher, &Handle::current()).unwrap(), program });
        }
        for (number, Ends { host, program }) in connections.iter_mut().enumerate().rev() {
            host.write_all(b"?").await.unwrap();
            if number >= unread {
                program.read_exact(&mut [0]).unwrap();
            }
        }
        (batcher, connections)
    }

    #[tokio::test]
    async fn a_program_that_keeps_up_is_not_batched() {
        let (batcher, _connections) = program_with_unread(UNREAD_TO_START - 1).await;
        assert!(!batcher.is_batching());
    }

    #[tokio::test]
    async fn a_batched_response_waits_for_the_next_check() {
        let (_batcher, mut connections) = program_with_unread(UNREAD_TO_START).await;
        let Ends { host, program } = &mut connections[0];
        program.write_all(b"!").unwrap();
        assert!(host.read_u8().now_or_never().is_none());
        assert_eq!(host.read_u8().await.unwrap(), b'!');
    }

    #[tokio::test]
    async fn a_response_still_arrives_after_batching_has_ended() {
        let (batcher, mut connections) = program_with_unread(UNREAD_TO_START).await;
        let Ends { host, program } = &mut connections[0];
        let answer_late = async {
            while batcher.is_batching() {
                tokio::task::yield_now().await;
            }
            program.write_all(b"!").unwrap();
        };
        assert_eq!(tokio::join!(host.read_u8(), answer_late).0.unwrap(), b'!');
    }

    #[tokio::test]
    async fn a_close_is_noticed_before_a_batched_connection_is_reused() {
        let (_batcher, mut connections) = program_with_unread(UNREAD_TO_START).await;
        let Ends { host, program } = &mut connections[0];
        program.shutdown(Shutdown::Write).unwrap();
        host.reuse_on(&Handle::current());
        assert_eq!(host.read(&mut [0]).now_or_never().unwrap().unwrap(), 0);
    }

    #[tokio::test]
    async fn the_rest_of_a_long_response_is_not_batched() {
        let (_batcher, mut connections) = program_with_unread(UNREAD_TO_START).await;
        let Ends { host, program } = &mut connections[0];
        program.write_all(&[0; LONG_OUTPUT_BYTES]).unwrap();
        assert_eq!(host.read(&mut [0; 2 * LONG_OUTPUT_BYTES]).await.unwrap(), LONG_OUTPUT_BYTES);
        program.write_all(b"!").unwrap();
        assert!(host.read_u8().now_or_never().is_some());
    }
}
