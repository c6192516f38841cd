//! This module collects the responses of an overloaded program in batches, instead of one at a time.
//!
//! Each response usually wakes the server, which takes a core and its caches away from the program. That is wasteful
//! while the program has many requests that it has not even read yet. So for as long as it has those, its direct
//! connections are checked by a timer, and a response wakes nobody. The unread requests keep the program busy between
//! two checks. Other sandboxes are not affected.

use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Weak};
use std::task::{Context, Waker};
use std::time::Duration;

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::runtime::Handle;

use super::fine_timer::FineTimer;

/// Batching starts when this many connections have an unread request.
pub(super) const UNREAD_TO_START: usize = 8;
/// It goes on while this many have one.
const UNREAD_TO_CONTINUE: usize = 2;
/// The shortest time between two checks, for each socket. A check makes a system call for each.
const MIN_INTERVAL_PER_SOCKET: Duration = Duration::from_micros(10);
/// The longest time between two checks, and so the most that batching delays a piece of output.
const MAX_INTERVAL: Duration = Duration::from_millis(2);
/// A program that has answered nothing for this long is too slow for batching to matter.
const MAX_SILENCE: Duration = Duration::from_millis(10);

/// Batches the reads of one sandbox's direct connections.
pub(super) struct ReadBatcher {
    /// The runtime on which the checks run.
    runtime: Handle,
    sockets: Mutex<Vec<Weak<BatchedSocket>>>,
    is_batching: AtomicBool,
    /// The number of writes since the unread requests were last counted.
    writes: AtomicUsize,
}

/// A socket that a [`ReadBatcher`] knows of.
pub(super) struct BatchedSocket {
    pub stream: UnixStream,
    reader: Mutex<Reader>,
}

/// The state of the task that reads a socket.
enum Reader {
    /// No task waits for the batcher.
    Absent,
    Waiting(Waker),
    /// The task has been woken, and has yet to read.
    Woken,
}

/// What the reader of a socket should do next.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Turn {
    Read,
    /// The batcher will wake the reader.
    Wait,
    /// Reads are not being batched, so the reader has to watch the socket itself.
    NotBatching,
}

impl ReadBatcher {
    pub fn new(runtime: Handle) -> Arc<Self> {
        Arc::new(Self { runtime, sockets: Mutex::default(), is_batching: false.into(), writes: 0.into() })
    }

    /// Adds a socket. It is forgotten once it has been dropped.
    pub fn add(&self, stream: UnixStream) -> Arc<BatchedSocket> {
        let socket = Arc::new(BatchedSocket { stream, reader: Mutex::new(Reader::Absent) });
        let mut sockets = self.sockets.lock();
        sockets.retain(|socket| socket.strong_count() > 0);
        sockets.push(Arc::downgrade(&socket));
        socket
    }

    /// Says whether `socket` should be read now.
    pub fn turn_of(&self, socket: &BatchedSocket, context: &Context<'_>) -> Turn {
        // `is_batching` is read under this lock, so that no reader begins to wait after `stop` has passed it.
        let mut reader = socket.reader.lock();
        if let Reader::Woken = *reader {
            *reader = Reader::Absent;
            return Turn::Read;
        }
        if !self.is_batching() {
            return Turn::NotBatching;
        }
        *reader = Reader::Waiting(context.waker().clone());
        Turn::Wait
    }

    pub fn is_batching(&self) -> bool {
        self.is_batching.load(Ordering::Relaxed)
    }

    /// Starts to batch if the program has fallen behind. Call this after each write to one of the sockets.
    pub fn note_write(self: &Arc<Self>) {
        // Counting takes a system call for each socket, so it is done only once in that many writes.
        let writes = self.writes.fetch_add(1, Ordering::Relaxed) + 1;
        let socket_count = self.sockets.lock().len();
        if socket_count < UNREAD_TO_START || writes < socket_count {
            return;
        }
        self.writes.store(0, Ordering::Relaxed);

        let should_start = !self.is_batching() && count_unread(&self.open_sockets()) >= UNREAD_TO_START;
        if should_start && !self.is_batching.swap(true, Ordering::Relaxed) {
            let batcher = self.clone();
            self.runtime.spawn(async move {
                // After a failure, the readers simply wait for their own sockets again.
                let _ = batcher.check_until_caught_up().await;
                batcher.stop();
            });
        }
    }

    async fn check_until_caught_up(&self) -> io::Result<()> {
        let timer = FineTimer::new()?;
        let mut interval = MIN_INTERVAL_PER_SOCKET * UNREAD_TO_START as u32;
        let mut silence = Duration::ZERO;
        loop {
            timer.sleep(interval).await?;
            let sockets = self.open_sockets();
            let unread = count_unread(&sockets);
            let answered = wake_readable(&sockets)?;
            silence = if answered == 0 { silence + interval } else { Duration::ZERO };
            if unread < UNREAD_TO_CONTINUE || silence >= MAX_SILENCE {
                return Ok(());
            }
            let min_interval = MIN_INTERVAL_PER_SOCKET * sockets.len() as u32;
            interval = ideal_interval(interval, answered, unread).max(min_interval).min(MAX_INTERVAL);
        }
    }

    fn stop(&self) {
        self.is_batching.store(false, Ordering::Relaxed);
        for socket in self.open_sockets() {
            socket.wake_reader();
        }
    }

    fn open_sockets(&self) -> Vec<Arc<BatchedSocket>> {
        self.sockets.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

/// Returns the time in which the program will answer a third of its unread requests, at the pace of the last interval.
fn ideal_interval(last: Duration, answered: usize, unread: usize) -> Duration {
    if answered == 0 {
        return last * 2;
    }
    last / answered as u32 * unread as u32 / 3
}

fn count_unread(sockets: &[Arc<BatchedSocket>]) -> usize {
    sockets.iter().filter(|socket| socket.has_unread_request()).count()
}

/// Wakes the readers whose sockets have bytes or have been closed, and returns how many those are.
fn wake_readable(sockets: &[Arc<BatchedSocket>]) -> io::Result<usize> {
    let mut checks: Vec<_> = sockets.iter().map(|socket| PollFd::new(&socket.stream, PollFlags::IN)).collect();
    poll(&mut checks, Some(&Timespec::default()))?;
    let readable = sockets.iter().zip(&checks).filter(|(_, check)| !check.revents().is_empty());
    Ok(readable.filter(|(socket, _)| socket.wake_reader()).count())
}

impl BatchedSocket {
    /// Returns whether the program has yet to read something that was written to this socket.
    fn has_unread_request(&self) -> bool {
        let mut queued: libc::c_int = 0;
        // SAFETY: this request writes one `int` through the pointer, which is valid during the call.
        unsafe { libc::ioctl(self.as_raw_fd(), libc::TIOCOUTQ, &raw mut queued) };
        queued > 0
    }

    /// Returns whether a reader was waiting.
    fn wake_reader(&self) -> bool {
        let mut reader = self.reader.lock();
        let Reader::Waiting(waker) = &*reader else { return false };
        waker.wake_by_ref();
        *reader = Reader::Woken;
        true
    }
}

impl AsRawFd for BatchedSocket {
    fn as_raw_fd(&self) -> RawFd {
        self.stream.as_raw_fd()
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::ideal_interval;

    #[test]
    fn a_quick_program_is_checked_before_it_runs_out_of_requests() {
        assert_eq!(ideal_interval(Duration::from_millis(1), 20, 12), Duration::from_micros(200));
    }

    #[test]
    fn a_silent_program_is_checked_less_and_less_often() {
        assert_eq!(ideal_interval(Duration::from_micros(100), 0, 2), Duration::from_micros(200));
    }
}
