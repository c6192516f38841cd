//! Cuts a program's stdout and stderr into lines for the log.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BytesMut};
use hearth_link::Link;
use hearth_link::message::{Channel, Request};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::Host;

/// A longer line is logged in pieces.
const MAX_PIECE: usize = 16 << 10;
/// How long a line without an end is held back.
const LINE_TIMEOUT: Duration = Duration::from_millis(200);
/// While the log takes no more, this much of the newest output waits, and what is older is dropped.
const BACKLOG: usize = 256 << 10;
/// Of that backlog, this much is still logged when the sandbox ends.
const LAST_BACKLOG: usize = 2 * MAX_PIECE;
/// The pause after each read of a flood, so that dropping it costs the host little.
const FLOOD_PAUSE: Duration = Duration::from_millis(2);
const TAIL: usize = 8 << 10;
const LAST_WORDS: Duration = Duration::from_secs(2);

pub trait LogSink: Send + Sync {
    /// Each line keeps its `\n`, if it had one. `dropped` bytes were lost before them. Returns how long to wait before
    /// the next call. This may block on the disk.
    fn append(&self, sandbox: &str, channel: Channel, dropped: usize, lines: &[&[u8]]) -> Duration;
}

pub struct Unheard;

impl LogSink for Unheard {
    fn append(&self, _: &str, _: Channel, _: usize, _: &[&[u8]]) -> Duration {
        Duration::ZERO
    }
}

pub(super) struct Recorder {
    sandbox: String,
    sink: Arc<dyn LogSink>,
    tail: Mutex<VecDeque<u8>>,
    last_drop: Mutex<Option<Instant>>,
}

/// Output that has been read and is not yet in the log.
#[derive(Default)]
struct Backlog {
    bytes: BytesMut,
    dropped: usize,
}

impl Backlog {
    /// Keeps at most `room` bytes, from the start of a line where there is one nearby.
    fn trim(&mut self, room: usize) {
        if let Some(excess @ 1..) = self.bytes.len().checked_sub(room) {
            let to_line = self.bytes[excess - 1..].iter().take(MAX_PIECE).position(|&byte| byte == b'\n');
            let count = excess + to_line.unwrap_or(0);
            self.bytes.advance(count);
            self.dropped += count;
        }
    }

    /// Whole lines; or an unfinished one, if it is long or `is_due`.
    fn take(&mut self, is_due: bool) -> Option<(usize, BytesMut)> {
        let piece = &self.bytes[..self.bytes.len().min(MAX_PIECE)];
        let unfinished = (piece.len() == MAX_PIECE || is_due && !piece.is_empty()).then_some(piece.len());
        let count = piece.iter().rposition(|&byte| byte == b'\n').map(|last| last + 1).or(unfinished)?;
        Some((std::mem::take(&mut self.dropped), self.bytes.split_to(count)))
    }
}

impl Recorder {
    pub fn new(sandbox: String, sink: Arc<dyn LogSink>) -> Self {
        Self { sandbox, sink, tail: Mutex::default(), last_drop: Mutex::default() }
    }

    pub fn tail(&self) -> String {
        let mut tail = self.tail.lock();
        let is_cut = tail.len() == TAIL;
        let text = String::from_utf8_lossy(tail.make_contiguous());
        match text.split_once('\n') {
            Some((_part_of_a_line, rest)) if is_cut && !rest.is_empty() => rest.into(),
            _ => text.into(),
        }
    }

    pub fn is_flooded(&self) -> bool {
        self.last_drop.lock().is_some_and(|at| at.elapsed() < Duration::from_secs(1))
    }

    /// Returns when the log takes more.
    async fn record(self: &Arc<Self>, channel: Channel, (dropped, bytes): (usize, BytesMut)) -> io::Result<Instant> {
        let recorder = self.clone();
        let append = move || {
            let mut tail = recorder.tail.lock();
            tail.extend(&bytes[..]);
            let excess = tail.len().saturating_sub(TAIL);
            tail.drain(..excess);
            drop(tail);
            let lines: Vec<&[u8]> = bytes.split_inclusive(|&byte| byte == b'\n').collect();
            recorder.sink.append(&recorder.sandbox, channel, dropped, &lines)
        };
        let pause = tokio::task::spawn_blocking(append).await?;
        Ok(Instant::now() + pause)
    }

    async fn follow(self: Arc<Self>, channel: Channel, mut source: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut backlog = Backlog::default();
        let mut open_at = Instant::now();
        let mut is_due = false;
        loop {
            while open_at <= Instant::now()
                && let Some(piece) = backlog.take(is_due)
            {
                open_at = self.record(channel, piece).await?;
            }
            let is_held = open_at > Instant::now();
            let timeout = match (backlog.bytes.is_empty(), is_held) {
                (true, _) => Duration::MAX,
                (false, true) => open_at - Instant::now(),
                (false, false) => LINE_TIMEOUT,
            };
            backlog.bytes.reserve(if is_held { BACKLOG } else { 1024 });
            let read = tokio::time::timeout(timeout, source.read_buf(&mut backlog.bytes)).await;
            if let Ok(Ok(0) | Err(_)) = read {
                break;
            }
            is_due = read.is_err() && !is_held;
            if is_held && backlog.bytes.len() > BACKLOG {
                backlog.trim(BACKLOG);
                *self.last_drop.lock() = Some(Instant::now());
                tokio::time::sleep(FLOOD_PAUSE).await;
            }
        }
        while let Some(piece) = {
            backlog.trim(if open_at > Instant::now() { LAST_BACKLOG } else { usize::MAX });
            backlog.take(true)
        } {
            open_at = self.record(channel, piece).await?;
        }
        Ok(())
    }
}

/// Both channels on their way into the log.
pub(super) struct Recording {
    enough: DropGuard,
    tasks: [JoinHandle<io::Result<()>>; 2],
}

impl Recording {
    pub fn start(host: &Host, link: &Link, recorder: &Arc<Recorder>) -> Self {
        let enough = CancellationToken::new();
        let tasks = [Channel::Stdout, Channel::Stderr].map(|channel| {
            let link = link.clone();
            let recorder = recorder.clone();
            let enough = enough.clone();
            host.spawn(async move {
                let (source, mut guest) = tokio::io::split(link.open(&Request::Output(channel).encode()?)?);
                let ask_for_the_rest = async {
                    enough.cancelled().await;
                    guest.shutdown().await?;
                    std::future::pending().await
                };
                tokio::select! {
                    followed = recorder.follow(channel, source) => followed,
                    failed = ask_for_the_rest => failed,
                }
            })
        });
        Self { enough: enough.drop_guard(), tasks }
    }

    /// Returns once all that the program has written so far is in the log.
    pub async fn finish(self) {
        drop(self.enough);
        let [stdout, stderr] = self.tasks;
        let _ = timeout(LAST_WORDS, async { tokio::join!(stdout, stderr) }).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct Sink {
        lines: Mutex<Vec<Vec<u8>>>,
        dropped: Mutex<usize>,
        pause: Duration,
    }

    impl LogSink for Sink {
        fn append(&self, _: &str, _: Channel, dropped: usize, lines: &[&[u8]]) -> Duration {
            self.lines.lock().extend(lines.iter().map(|line| line.to_vec()));
            *self.dropped.lock() += dropped;
            self.pause
        }
    }

    async fn log(output: &[u8], pause: Duration) -> (Vec<Vec<u8>>, usize) {
        let sink = Arc::new(Sink { pause, ..Sink::default() });
        Arc::new(Recorder::new("sb".into(), sink.clone())).follow(Channel::Stdout, output).await.unwrap();
        (sink.lines.lock().clone(), *sink.dropped.lock())
    }

    #[tokio::test]
    async fn lines_keep_every_byte_and_long_ones_come_in_pieces() {
        let output = [&b"one\n\xff\0two\n"[..], &[b'x'; MAX_PIECE + 5], b"\nunfinished"].concat();
        let expected: [&[u8]; 5] = [b"one\n", b"\xff\0two\n", &[b'x'; MAX_PIECE], b"xxxxx\n", b"unfinished"];
        assert_eq!(log(&output, Duration::ZERO).await, (expected.map(Vec::from).into(), 0));
    }

    #[tokio::test]
    async fn a_flood_keeps_its_last_lines_whole_and_counts_the_rest() {
        let output: String = (0..500_000).map(|number| format!("line {number}\n")).collect();
        let (lines, dropped) = log(output.as_bytes(), Duration::from_secs(3600)).await;
        assert!(lines.iter().all(|line| line.starts_with(b"line ")) && lines.len() < 10_000);
        assert_eq!(lines.last().unwrap(), b"line 499999\n");
        assert_eq!(lines.concat().len() + dropped, output.len());
    }
}
