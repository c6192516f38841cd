//! A function's log, and a log of the gateway's decisions.

mod segments;
mod writer;

use std::io::{
    BufRead, BufReader, Seek, SeekFrom, {self},
};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_fair::{FairSemaphore, Share};
use hearth_gateway::Decision;
use hearth_pool::{Channel, LogSink};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use self::segments::{SEGMENT_BYTES, Segments};
pub use self::writer::flush_all;
use crate::allowance::Allowance;

/// Of the stored form, for all of a function's sandboxes together.
const BYTES_A_SECOND: u64 = 1 << 20;
/// For one log. It fills only while the disk does not keep up.
const MAX_BUFFERED_BYTES: usize = 4 << 20;
/// Each read takes a thread, and may hold a whole log in memory.
const MAX_READS: usize = 8;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
    /// What Hearth itself has to say about a sandbox.
    Hearth,
    Egress,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "LogEntry")]
pub struct Entry {
    pub time: String,
    pub version: i64,
    pub sandbox: String,
    pub stream: Stream,
    /// With its line end, if it had one.
    pub text: String,
    /// The exact bytes, where they are not UTF-8.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub base64: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub egress: Option<Decision>,
}

impl Entry {
    fn new(version: i64, sandbox: &str, stream: Stream) -> Self {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        Self { time, version, sandbox: sandbox.into(), stream, text: String::new(), base64: None, egress: None }
    }

    fn add_to(&self, json: &mut Vec<u8>) {
        let _ = serde_json::to_writer(&mut *json, self);
        json.push(b'\n');
    }
}

#[derive(Debug, Serialize, Deserialize, schemars::JsonSchema)]
#[schemars(rename = "LogPage")]
pub struct Page {
    pub items: Vec<Entry>,
    /// Where to go on from, now or later.
    pub next: String,
    /// In a cluster: the hosts, which each have such a log.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub nodes: Vec<String>,
}

/// Lines on their way to the disk.
#[derive(Default)]
struct Buffer {
    batches: Vec<Vec<u8>>,
    bytes: usize,
    /// Entries for which there was no room.
    dropped: usize,
}

pub struct Log {
    folder: PathBuf,
    /// Never held during I/O.
    buffer: Mutex<Buffer>,
    /// Held during I/O, so only a thread that may block takes it. `None` until its first use.
    segments: Mutex<Option<Segments>>,
    allowance: Allowance,
}

fn encode(version: i64, sandbox: &str, stream: Stream, lines: &[&[u8]]) -> Vec<u8> {
    let mut entry = Entry::new(version, sandbox, stream);
    let mut json = Vec::new();
    for line in lines {
        entry.text = String::from_utf8_lossy(line).into();
        entry.base64 = str::from_utf8(line).is_err().then(|| BASE64_STANDARD.encode(line));
        entry.add_to(&mut json);
    }
    json
}

impl Log {
    /// Does not block.
    pub fn open(folder: PathBuf) -> Self {
        Self {
            folder,
            buffer: Mutex::default(),
            segments: Mutex::default(),
            allowance: Allowance::new(2 * SEGMENT_BYTES, BYTES_A_SECOND),
        }
    }

    /// Does not block.
    pub fn write(self: &Arc<Self>, version: i64, sandbox: &str, stream: Stream, lines: &[&[u8]]) {
        let json = encode(version, sandbox, stream, lines);
        self.allowance.spend(json.len() as u64);
        self.enqueue(json);
    }

    /// Does not block. Decisions have no allowance, as the sandbox's own limits bound their rate.
    pub fn write_decision(self: &Arc<Self>, version: i64, sandbox: &str, decision: Decision) {
        let Decision { destination, request, rule, outcome } = &decision;
        let request = request.as_ref().map(|request| format!(" {request}")).unwrap_or_default();
        let text = format!("{} {destination}{request}: {rule}\n", outcome.name());
        let mut json = Vec::with_capacity(512);
        Entry { text, egress: Some(decision), ..Entry::new(version, sandbox, Stream::Egress) }.add_to(&mut json);
        self.enqueue(json);
    }

    fn enqueue(self: &Arc<Self>, json: Vec<u8>) {
        let mut buffer = self.buffer.lock();
        if buffer.batches.is_empty() {
            writer::flush_soon(self.clone());
        } else if buffer.bytes + json.len() > MAX_BUFFERED_BYTES {
            buffer.dropped += 1;
            return;
        }
        buffer.bytes += json.len();
        buffer.batches.push(json);
    }

    /// Writes out the buffer, and returns the files. Blocks.
    fn flushed(&self) -> MappedMutexGuard<'_, Segments> {
        let open = || Segments::open(self.folder.clone());
        let mut segments = MutexGuard::map(self.segments.lock(), |segments| segments.get_or_insert_with(open));
        let Buffer { batches, dropped, .. } = std::mem::take(&mut *self.buffer.lock());
        for json in batches {
            segments.append(&json);
        }
        if dropped > 0 {
            let news = format!("{dropped} entries were dropped here: the server's disk did not keep up\n");
            segments.append(&encode(0, "-", Stream::Hearth, &[news.as_bytes()]));
        }
        segments
    }

    /// Up to `limit` wanted entries from the cursor `after` on; without one, the newest. Blocks.
    fn read(&self, after: Option<u64>, limit: usize, wanted: impl Fn(&Entry) -> bool) -> io::Result<Page> {
        let segments = self.flushed();
        let files = segments.open_for_reading();
        let end = segments.end;
        drop(segments);
        // A cursor past the end is from a function of the same name that has been removed.
        let mut at = after.filter(|&after| after <= end).unwrap_or(0);
        let mut items = std::collections::VecDeque::new();
        for (start, mut file) in files {
            at = at.max(start);
            file.seek(SeekFrom::Start(at - start))?;
            let mut file = BufReader::new(file);
            let mut line = Vec::new();
            while at < end && (after.is_none() || items.len() < limit) && file.read_until(b'\n', &mut line)? > 0 {
                at += line.len() as u64;
                items.extend(serde_json::from_slice(&line).ok().filter(&wanted));
                items.drain(..items.len().saturating_sub(limit));
                line.clear();
            }
            if after.is_some() && items.len() == limit {
                break;
            }
        }
        Ok(Page { items: items.into(), next: at.to_string(), nodes: Vec::new() })
    }

    pub fn remove(&self) {
        self.flushed().remove();
    }

    pub fn sink(self: &Arc<Self>, version: i64) -> Arc<dyn LogSink> {
        Arc::new(VersionSink { log: self.clone(), version })
    }
}

/// Reads logs off the threads that serve, and shares the threads for that between orgs.
pub struct LogReader(FairSemaphore);

impl LogReader {
    pub(crate) fn new() -> Self {
        Self(FairSemaphore::new(MAX_READS, Share::Half))
    }

    /// See `Log::read`.
    pub async fn read(
        &self,
        org: &str,
        log: Arc<Log>,
        after: Option<u64>,
        limit: usize,
        wanted: impl Fn(&Entry) -> bool + Send + 'static,
    ) -> io::Result<Page> {
        let permit = self.0.acquire(org).await;
        crate::blocking(move || {
            let _permit = permit;
            log.read(after, limit, wanted)
        })
        .await
    }
}

struct VersionSink {
    log: Arc<Log>,
    version: i64,
}

impl LogSink for VersionSink {
    fn append(&self, sandbox: &str, channel: Channel, dropped: usize, lines: &[&[u8]]) -> Duration {
        let stream = if channel == Channel::Stdout { Stream::Stdout } else { Stream::Stderr };
        if dropped > 0 {
            let news =
                format!("{dropped} bytes of output were dropped here: the log takes 1MiB a second; print less\n");
            self.log.write(self.version, sandbox, Stream::Hearth, &[news.as_bytes()]);
        }
        // This runs on a thread that may block. So a slow disk holds the sandbox's output back, and no buffer grows.
        let json = encode(self.version, sandbox, stream, lines);
        self.log.flushed().append(&json);
        self.log.allowance.spend(json.len() as u64)
    }
}

#[cfg(test)]
mod tests {
    use std::fs::{
        OpenOptions, {self},
    };
    use std::io::Write;

    use super::*;

    fn open(folder: &tempfile::TempDir) -> Arc<Log> {
        Arc::new(Log::open(folder.path().into()))
    }

    fn texts(page: &Page) -> Vec<&str> {
        page.items.iter().map(|entry| entry.text.trim_end()).collect()
    }

    #[test]
    fn a_cursor_goes_on_across_restarts_and_a_torn_line() {
        let folder = tempfile::TempDir::new().unwrap();
        let log = open(&folder);
        log.write(1, "sb", Stream::Stdout, &[b"one\n", b"two\n", b"\xff\n"]);
        assert_eq!(log.read(None, 1, |_| true).unwrap().items[0].base64.as_deref(), Some("/wo="));
        let first = log.read(Some(0), 2, |_| true).unwrap();
        assert_eq!(texts(&first), ["one", "two"]);

        OpenOptions::new().append(true).open(folder.path().join("0")).unwrap().write_all(b"{\"ti").unwrap();
        let log = open(&folder);
        log.write(2, "sb", Stream::Stderr, &[b"four\n"]);
        assert_eq!(texts(&log.read(first.next.parse().ok(), 10, |_| true).unwrap()), ["\u{fffd}", "four"]);
    }

    #[test]
    fn a_write_does_not_wait_for_the_disk() {
        let folder = tempfile::TempDir::new().unwrap();
        let log = open(&folder);
        let stalled_disk = log.segments.lock();
        log.write(1, "sb", Stream::Hearth, &[b"one\n"]);
        drop(stalled_disk);
        assert_eq!(texts(&log.read(None, 10, |_| true).unwrap()), ["one"]);
    }

    #[test]
    fn entries_beyond_the_buffer_are_dropped_and_counted() {
        let folder = tempfile::TempDir::new().unwrap();
        let log = open(&folder);
        let stalled_disk = log.segments.lock();
        for _ in 0..5 {
            log.write(1, "sb", Stream::Hearth, &[&vec![b'x'; MAX_BUFFERED_BYTES / 4]]);
        }
        drop(stalled_disk);
        let newest = log.read(None, 1, |_| true).unwrap();
        assert_eq!(texts(&newest), ["2 entries were dropped here: the server's disk did not keep up"]);
    }

    #[tokio::test]
    async fn a_line_reaches_its_file_without_being_read() {
        let folder = tempfile::TempDir::new().unwrap();
        open(&folder).write(1, "sb", Stream::Hearth, &[b"one\n"]);
        flush_all().await;
        assert!(fs::read_to_string(folder.path().join("0")).unwrap().contains("one"));
    }

    #[tokio::test]
    async fn one_orgs_reads_leave_a_thread_for_another_orgs() {
        let folder = tempfile::TempDir::new().unwrap();
        let reader = LogReader::new();
        let _busy = Vec::from_iter(std::iter::from_fn(|| reader.0.try_acquire("busy")));
        assert!(reader.read("other", open(&folder), None, 1, |_| true).await.is_ok());
    }

    #[test]
    fn a_flood_keeps_two_segments_and_the_newest_lines_in_order() {
        let folder = tempfile::TempDir::new().unwrap();
        let log = open(&folder);
        for number in 0..2000 {
            log.sink(1).append("sb", Channel::Stdout, 0, &[format!("{number:<10000}\n").as_bytes()]);
        }
        let on_disk: u64 =
            fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
        assert!((SEGMENT_BYTES..=2 * SEGMENT_BYTES).contains(&on_disk), "{on_disk}");
        let mut seen = Vec::new();
        let mut cursor = Some(0);
        while let page = log.read(cursor, 77, |_| true).unwrap()
            && !page.items.is_empty()
        {
            seen.extend(texts(&page).iter().map(|text| text.parse::<usize>().unwrap()));
            cursor = page.next.parse().ok();
        }
        assert_eq!(seen, (seen[0]..2000).collect::<Vec<_>>());
    }
}
