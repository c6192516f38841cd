//! One log: how entries get to its files, and how they are read back.

use std::collections::VecDeque;
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use hearth_gateway::Decision;
use hearth_pool::{Channel, LogSink};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};

use super::entry::{Entry, NO_SANDBOX, Page, Position, Stream, encode};
use super::segments::{SEGMENT_BYTES, Segments};
use super::writer;
use crate::allowance::Allowance;

/// How fast a log may grow, counting the JSON of all of a function's sandboxes together.
const BYTES_PER_SECOND: u64 = 1 << 20;
/// How much one log may hold in memory. The buffer fills only while the disk does not keep up.
pub(super) const MAX_BUFFERED_BYTES: usize = 4 << 20;

/// The entries that are waiting to be written.
#[derive(Default)]
struct Buffer {
    batches: Vec<Vec<u8>>,
    bytes: usize,
    /// How many batches were dropped because the buffer was full.
    dropped: usize,
}

pub struct Log {
    folder: PathBuf,
    /// This lock is never held during I/O, so any thread may take it.
    buffer: Mutex<Buffer>,
    /// This lock is held during I/O, so only a thread that may block takes it. The files are opened on first use.
    pub(super) segments: Mutex<Option<Segments>>,
    allowance: Allowance,
}

impl Log {
    /// Returns the log in `folder`. This does not block, as it does not touch the disk yet.
    pub fn open(folder: PathBuf) -> Self {
        Self {
            folder,
            buffer: Mutex::default(),
            segments: Mutex::default(),
            allowance: Allowance::new(2 * SEGMENT_BYTES, BYTES_PER_SECOND),
        }
    }

    /// Adds an entry for each line, without blocking. The lines count against the log's rate, but that delays only the
    /// sandboxes' own output.
    pub fn write(self: &Arc<Self>, version: i64, sandbox: &str, stream: Stream, lines: &[&[u8]]) {
        let json = encode(version, sandbox, stream, lines);
        self.allowance.spend(json.len() as u64);
        self.enqueue(json);
    }

    /// Adds an entry for a decision of the gateway, without blocking. Decisions do not count against the log's rate,
    /// because the gateway's own limits bound how many a sandbox can cause.
    pub fn write_decision(self: &Arc<Self>, version: i64, sandbox: &str, decision: Decision) {
        let Decision { destination, request, rule, outcome } = &decision;
        let request = request.as_ref().map(|request| format!(" {request}")).unwrap_or_default();
        let text = format!("{} {destination}{request}: {rule}\n", outcome.name());
        let mut json = Vec::with_capacity(512);
        Entry { text, egress: Some(decision), ..Entry::new(version, sandbox, Stream::Egress) }.append_to(&mut json);
        self.enqueue(json);
    }

    /// Buffers a batch for the writer's thread. If the buffer is full, the batch is dropped and counted.
    fn enqueue(self: &Arc<Self>, json: Vec<u8>) {
        let mut buffer = self.buffer.lock();
        if buffer.batches.is_empty() {
            let log = self.clone();
            writer::run_soon(move || drop(log.flush()));
        } else if buffer.bytes + json.len() > MAX_BUFFERED_BYTES {
            buffer.dropped += 1;
            return;
        }
        buffer.bytes += json.len();
        buffer.batches.push(json);
    }

    /// Writes the buffer to the files, and returns them, still locked. This function blocks.
    fn flush(&self) -> MappedMutexGuard<'_, Segments> {
        let open = || Segments::open(self.folder.clone());
        let mut segments = MutexGuard::map(self.segments.lock(), |segments| segments.get_or_insert_with(open));
        let Buffer { batches, dropped, .. } = std::mem::take(&mut *self.buffer.lock());
        for json in batches {
            segments.append(&json);
        }
        if dropped > 0 {
            let notice = format!("{dropped} entries were dropped here: the server's disk did not keep up\n");
            let no_version = 0;
            segments.append(&encode(no_version, NO_SANDBOX, Stream::Hearth, &[notice.as_bytes()]));
        }
        segments
    }

    /// Returns up to `limit` entries at `position` that are `wanted`. This function blocks.
    pub(super) fn read(&self, position: Position, limit: usize, wanted: impl Fn(&Entry) -> bool) -> io::Result<Page> {
        let segments = self.flush();
        let files = segments.open_for_reading();
        let (mut offset, end) = match position {
            Position::After(cursor) if cursor <= segments.end => (cursor, segments.end),
            Position::Before(cursor) => (0, cursor.min(segments.end)),
            // A cursor past the end comes from a removed function of the same name, so reading starts over.
            Position::After(_) | Position::Newest => (0, segments.end),
        };
        drop(segments);

        let mut has_earlier_entries = offset > 0;
        // Each entry is kept with its offset.
        let mut items = VecDeque::new();
        let is_page_full = |items: &VecDeque<_>| matches!(position, Position::After(_)) && items.len() == limit;
        for (start, mut file) in files {
            offset = offset.max(start);
            file.seek(SeekFrom::Start(offset - start))?;
            let mut file = BufReader::new(file);
            let mut line = Vec::new();
            while offset < end && !is_page_full(&items) && file.read_until(b'\n', &mut line)? > 0 {
                // A line that does not parse was cut short by a crash, and is skipped.
                if let Some(entry) = serde_json::from_slice(&line).ok().filter(&wanted) {
                    items.push_back((offset, entry));
                }
                if items.len() > limit {
                    items.pop_front();
                    has_earlier_entries = true;
                }
                offset += line.len() as u64;
                line.clear();
            }
            if is_page_full(&items) {
                break;
            }
        }
        let first_offset = items.front().map_or(offset, |(offset, _)| *offset);
        Ok(Page {
            items: items.into_iter().map(|(_, entry)| entry).collect(),
            next: offset.to_string(),
            previous: has_earlier_entries.then(|| first_offset.to_string()),
            nodes: Vec::new(),
        })
    }

    /// Deletes the log's files. Anything that is written afterwards is discarded. This function blocks.
    pub fn remove(&self) {
        self.flush().remove();
    }

    /// Returns where the sandboxes of one version send their output.
    pub fn sink(self: &Arc<Self>, version: i64) -> Arc<dyn LogSink> {
        Arc::new(VersionSink { log: self.clone(), version })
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
            let notice =
                format!("{dropped} bytes of output were dropped here: the log takes 1MiB a second; print less\n");
            self.log.write(self.version, sandbox, Stream::Hearth, &[notice.as_bytes()]);
        }
        // This runs on a thread that may block, so it writes straight to the file. A slow disk then holds the sandbox's
        // output back, and no buffer grows.
        let json = encode(self.version, sandbox, stream, lines);
        self.log.flush().append(&json);
        self.log.allowance.spend(json.len() as u64)
    }
}
