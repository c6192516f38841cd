//! This module reads a program's stdout and stderr from the guest, cuts them into lines, and passes them to the log.
//!
//! The log may ask for a pause. The output is still read meanwhile, so that the program never blocks on its log, and
//! only the newest part of it is kept.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::{Buf, BytesMut};
use hearth_link::Link;
use hearth_link::message::{Channel, Request};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinHandle;
use tokio::time::{Instant, timeout};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::host::Host;
use crate::log_sink::LogSink;

/// The most bytes that go to the log at once. A longer line is logged in pieces.
const MAX_BATCH_BYTES: usize = 16 << 10;
/// How long a line without a `\n` is held back, in case the rest of it follows.
const UNFINISHED_LINE_TIMEOUT: Duration = Duration::from_millis(200);
/// While the log is paused, this much of the newest output is kept, and older output is dropped.
const MAX_BACKLOG_BYTES: usize = 256 << 10;
/// If the output ends while the log is paused, this much of the backlog is still logged.
const FINAL_BACKLOG_BYTES: usize = 2 * MAX_BATCH_BYTES;
/// The least free capacity that the backlog has for each read.
const MIN_READ_BYTES: usize = 1024;
/// The pause after each read that overflows the backlog, so that dropping a flood of output costs the host little.
const FLOOD_PAUSE: Duration = Duration::from_millis(2);
/// How long after it last dropped output a program counts as flooding its log.
const RECENT_FLOOD: Duration = Duration::from_secs(1);
/// How much of the latest output is kept for error messages.
const TAIL_BYTES: usize = 8 << 10;
/// How long `Recording::finish` waits for the last output.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);

/// Output that has been read, and is not yet in the log.
#[derive(Default)]
struct Backlog {
    bytes: BytesMut,
    /// The number of bytes that were dropped just before `bytes`.
    dropped: usize,
}

/// The output for one call of [`LogSink::append`].
struct Batch {
    bytes: BytesMut,
    /// The number of bytes that were dropped just before `bytes`.
    dropped: usize,
}

impl Backlog {
    /// Drops the oldest output until at most `max_bytes` are left. The rest begins with a whole line, if one is near.
    fn trim_to(&mut self, max_bytes: usize) {
        if self.bytes.len() <= max_bytes {
            return;
        }
        let excess = self.bytes.len() - max_bytes;
        // The search begins at the last byte that must go, as that byte may itself end a line.
        let rest_of_line = self.bytes[excess - 1..].iter().take(MAX_BATCH_BYTES).position(|&byte| byte == b'\n');
        let count = excess + rest_of_line.unwrap_or(0);
        self.bytes.advance(count);
        self.dropped += count;
    }

    /// Takes the oldest whole lines. An unfinished line is taken only if it fills a batch, or with `flush_unfinished`.
    fn take_batch(&mut self, flush_unfinished: bool) -> Option<Batch> {
        let oldest = &self.bytes[..self.bytes.len().min(MAX_BATCH_BYTES)];
        let count = match oldest.iter().rposition(|&byte| byte == b'\n') {
            Some(last_newline) => last_newline + 1,
            None if oldest.len() == MAX_BATCH_BYTES => MAX_BATCH_BYTES,
            None if flush_unfinished && !oldest.is_empty() => oldest.len(),
            None => return None,
        };
        Some(Batch { bytes: self.bytes.split_to(count), dropped: std::mem::take(&mut self.dropped) })
    }
}

/// The writer of one sandbox's output to the log. It also remembers the end of that output.
pub(super) struct Recorder {
    sandbox: String,
    sink: Arc<dyn LogSink>,
    /// The last `TAIL_BYTES` that were logged, from both channels.
    tail: Mutex<VecDeque<u8>>,
    /// How many bytes have been logged in all. This changes only while `tail` is locked.
    logged_bytes: AtomicU64,
    last_drop_at: Mutex<Option<Instant>>,
    /// When the log takes more. A new recording must keep to a pause that an earlier one was asked for.
    paused_until: Mutex<Instant>,
}

impl Recorder {
    pub fn new(sandbox: String, sink: Arc<dyn LogSink>) -> Self {
        Self {
            sandbox,
            sink,
            tail: Mutex::default(),
            logged_bytes: AtomicU64::new(0),
            last_drop_at: Mutex::default(),
            paused_until: Mutex::new(Instant::now()),
        }
    }

    /// Returns the latest output. A first line that has lost its beginning is left out, unless it is the only line.
    pub fn tail(&self) -> String {
        let mut tail = self.tail.lock();
        let is_cut = tail.len() == TAIL_BYTES;
        let text = String::from_utf8_lossy(tail.make_contiguous());
        match text.split_once('\n') {
            Some((_partial_line, rest)) if is_cut && !rest.is_empty() => rest.into(),
            _ => text.into(),
        }
    }

    pub fn is_paused(&self) -> bool {
        *self.paused_until.lock() > Instant::now()
    }

    pub fn logged_bytes(&self) -> u64 {
        self.logged_bytes.load(Ordering::Relaxed)
    }

    /// Returns up to `max_bytes` of the latest output, without the first `start` bytes that were ever logged.
    pub fn tail_since(&self, start: u64, max_bytes: usize) -> Vec<u8> {
        let tail = self.tail.lock();
        let count = self.logged_bytes().saturating_sub(start).min(max_bytes as u64) as usize;
        tail.range(tail.len().saturating_sub(count)..).copied().collect()
    }

    /// Returns whether output has just been dropped, because the program prints more than the log takes.
    pub fn is_flooded(&self) -> bool {
        self.last_drop_at.lock().is_some_and(|at| at.elapsed() < RECENT_FLOOD)
    }

    /// Logs everything that `source` gives, until it ends or fails.
    async fn record(self: Arc<Self>, channel: Channel, mut source: impl AsyncRead + Unpin) -> io::Result<()> {
        let mut backlog = Backlog::default();
        let mut paused_until = *self.paused_until.lock();
        let mut flush_unfinished = false;
        loop {
            while paused_until <= Instant::now()
                && let Some(batch) = backlog.take_batch(flush_unfinished)
            {
                paused_until = self.write_batch(channel, batch).await?;
            }

            let is_paused = paused_until > Instant::now();
            let read_timeout = if backlog.bytes.is_empty() {
                Duration::MAX
            } else if is_paused {
                paused_until - Instant::now()
            } else {
                UNFINISHED_LINE_TIMEOUT
            };
            backlog.bytes.reserve(if is_paused { MAX_BACKLOG_BYTES } else { MIN_READ_BYTES });
            let has_timed_out = match timeout(read_timeout, source.read_buf(&mut backlog.bytes)).await {
                Ok(Ok(0) | Err(_)) => break,
                Ok(Ok(_)) => false,
                Err(_) => true,
            };
            flush_unfinished = has_timed_out && !is_paused;

            if is_paused && backlog.bytes.len() > MAX_BACKLOG_BYTES {
                backlog.trim_to(MAX_BACKLOG_BYTES);
                *self.last_drop_at.lock() = Some(Instant::now());
                tokio::time::sleep(FLOOD_PAUSE).await;
            }
        }
        self.write_rest(channel, backlog, paused_until).await
    }

    /// Logs what is left when the output has ended. This does not wait for a paused log. Instead, it gives such a log
    /// only the last `FINAL_BACKLOG_BYTES`.
    async fn write_rest(
        self: &Arc<Self>,
        channel: Channel,
        mut backlog: Backlog,
        mut paused_until: Instant,
    ) -> io::Result<()> {
        let flush_unfinished = true;
        loop {
            if paused_until > Instant::now() {
                backlog.trim_to(FINAL_BACKLOG_BYTES);
            }
            let Some(batch) = backlog.take_batch(flush_unfinished) else { return Ok(()) };
            paused_until = self.write_batch(channel, batch).await?;
        }
    }

    /// Appends a batch to the log and to the tail, and returns the time at which the log takes more.
    async fn write_batch(self: &Arc<Self>, channel: Channel, batch: Batch) -> io::Result<Instant> {
        let recorder = self.clone();
        let append = move || {
            recorder.extend_tail(&batch.bytes);
            let lines: Vec<&[u8]> = batch.bytes.split_inclusive(|&byte| byte == b'\n').collect();
            recorder.sink.append(&recorder.sandbox, channel, batch.dropped, &lines)
        };
        let pause = tokio::task::spawn_blocking(append).await?;
        let paused_until = Instant::now() + pause;
        *self.paused_until.lock() = paused_until;
        Ok(paused_until)
    }

    fn extend_tail(&self, bytes: &[u8]) {
        let mut tail = self.tail.lock();
        tail.extend(bytes);
        self.logged_bytes.fetch_add(bytes.len() as u64, Ordering::Relaxed);
        let excess = tail.len().saturating_sub(TAIL_BYTES);
        tail.drain(..excess);
    }
}

/// The two tasks that copy stdout and stderr into the log.
pub(super) struct Recording {
    /// Dropping this guard asks the guest to end both streams, after the output that has been written so far.
    stop: DropGuard,
    stdout: JoinHandle<io::Result<()>>,
    stderr: JoinHandle<io::Result<()>>,
}

impl Recording {
    pub fn start(host: &Host, link: &Link, recorder: &Arc<Recorder>) -> Self {
        let stop = CancellationToken::new();
        let spawn = |channel| host.spawn(record_channel(link.clone(), recorder.clone(), channel, stop.clone()));
        let stdout = spawn(Channel::Stdout);
        let stderr = spawn(Channel::Stderr);
        Self { stop: stop.drop_guard(), stdout, stderr }
    }

    /// Stops recording, and waits up to `FINISH_TIMEOUT` until all that the program has written so far is in the log.
    pub async fn finish(self) {
        drop(self.stop);
        let _ = timeout(FINISH_TIMEOUT, async { tokio::join!(self.stdout, self.stderr) }).await;
    }
}

/// Asks the guest for one channel's output, and logs it until the guest ends the stream.
async fn record_channel(
    link: Link,
    recorder: Arc<Recorder>,
    channel: Channel,
    stop: CancellationToken,
) -> io::Result<()> {
    let (output, mut to_guest) = tokio::io::split(link.open(&Request::Output(channel).encode()?)?);
    // Closing our half tells the guest to send what it has and end the stream. This future returns only if that fails.
    let close_on_stop = async {
        stop.cancelled().await;
        to_guest.shutdown().await?;
        std::future::pending().await
    };
    tokio::select! {
        outcome = recorder.record(channel, output) => outcome,
        failure = close_on_stop => failure,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Default)]
    struct FakeSink {
        lines: Mutex<Vec<Vec<u8>>>,
        dropped: Mutex<usize>,
        pause: Duration,
    }

    impl LogSink for FakeSink {
        fn append(&self, _: &str, _: Channel, dropped: usize, lines: &[&[u8]]) -> Duration {
            self.lines.lock().extend(lines.iter().map(|line| line.to_vec()));
            *self.dropped.lock() += dropped;
            self.pause
        }
    }

    /// Records `output` into a log that asks for `pause` after each batch. Returns the lines, and the bytes dropped.
    async fn log(output: &[u8], pause: Duration) -> (Vec<Vec<u8>>, usize) {
        let sink = Arc::new(FakeSink { pause, ..FakeSink::default() });
        let recorder = Arc::new(Recorder::new("sb".into(), sink.clone()));
        recorder.record(Channel::Stdout, output).await.unwrap();
        (sink.lines.lock().clone(), *sink.dropped.lock())
    }

    async fn assert_logged_as(output: &[u8], expected_lines: &[&[u8]]) {
        let (lines, dropped) = log(output, Duration::ZERO).await;
        assert_eq!(lines, expected_lines);
        assert_eq!(dropped, 0);
    }

    #[tokio::test]
    async fn lines_keep_every_byte() {
        assert_logged_as(b"one\n\xff\0two\n", &[b"one\n", b"\xff\0two\n"]).await;
    }

    #[tokio::test]
    async fn a_long_line_is_logged_in_pieces() {
        let output = [&b"one\n"[..], &[b'x'; MAX_BATCH_BYTES + 5], b"\n"].concat();
        assert_logged_as(&output, &[b"one\n", &[b'x'; MAX_BATCH_BYTES], b"xxxxx\n"]).await;
    }

    #[tokio::test]
    async fn an_unfinished_last_line_is_logged() {
        assert_logged_as(b"one\nunfinished", &[b"one\n", b"unfinished"]).await;
    }

    const LONG_PAUSE: Duration = Duration::from_secs(3600);

    fn flood() -> Vec<u8> {
        (0..500_000).flat_map(|number| format!("line {number}\n").into_bytes()).collect()
    }

    #[tokio::test]
    async fn a_flood_is_cut_to_a_few_whole_lines_that_include_the_last() {
        let (lines, _) = log(&flood(), LONG_PAUSE).await;
        assert!(lines.len() < 10_000);
        assert!(lines.iter().all(|line| line.starts_with(b"line ")));
        assert_eq!(lines.last().unwrap(), b"line 499999\n");
    }

    #[tokio::test]
    async fn every_byte_of_a_flood_is_logged_or_counted_as_dropped() {
        let output = flood();
        let (lines, dropped) = log(&output, LONG_PAUSE).await;
        assert_eq!(lines.concat().len() + dropped, output.len());
    }
}
