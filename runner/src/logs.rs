//! A function's log: lines of JSON in two segment files. A segment is named by its offset in all that was ever written,
//! and a cursor is such an offset.

use std::fs::{self, File, OpenOptions};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_gateway::Decision;
use hearth_pool::{Channel, LogSink};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::allowance::Allowance;

const SEGMENT_BYTES: u64 = 4 << 20;
/// Of the stored form, for all of a function's sandboxes together.
const BYTES_A_SECOND: u64 = 1 << 20;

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

#[derive(Default)]
struct Segments {
    /// Oldest first.
    starts: Vec<u64>,
    end: u64,
    /// Opened by the first write.
    file: Option<File>,
    removed: bool,
}

pub struct Log {
    folder: PathBuf,
    segments: Mutex<Segments>,
    allowance: Allowance,
}

impl Log {
    pub fn open(folder: PathBuf) -> Self {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let found =
            entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?.len())));
        let mut found: Vec<(u64, u64)> = found.collect();
        found.sort();
        let end = found.last().map_or(0, |(start, length)| start + length);
        let starts = found.into_iter().map(|(start, _)| start).collect();
        Self {
            folder,
            segments: Mutex::new(Segments { starts, end, ..Segments::default() }),
            allowance: Allowance::new(2 * SEGMENT_BYTES, BYTES_A_SECOND),
        }
    }

    /// A line that the disk refuses is dropped: the function must go on. Returns how long a writer should pause.
    pub fn write(&self, version: i64, sandbox: &str, stream: Stream, lines: &[&[u8]]) -> Duration {
        let (mut entry, mut json) = (Entry::new(version, sandbox, stream), Vec::new());
        for line in lines {
            entry.text = String::from_utf8_lossy(line).into();
            entry.base64 = str::from_utf8(line).is_err().then(|| BASE64_STANDARD.encode(line));
            entry.add_to(&mut json);
        }
        self.store(&json);
        self.allowance.spend(json.len() as u64)
    }

    /// These have no allowance, as none may be left out. The sandbox's own limits bound their rate.
    pub fn write_decision(&self, version: i64, sandbox: &str, decision: Decision) {
        let Decision { destination, request, rule, outcome } = &decision;
        let request = request.as_ref().map(|request| format!(" {request}")).unwrap_or_default();
        let (text, mut json) =
            (format!("{} {destination}{request}: {rule}\n", outcome.name()), Vec::with_capacity(1024));
        Entry { text, egress: Some(decision), ..Entry::new(version, sandbox, Stream::Egress) }.add_to(&mut json);
        self.store(&json);
    }

    fn store(&self, json: &[u8]) {
        let mut segments = self.segments.lock();
        if !segments.removed && self.append(&mut segments, json).is_err() {
            segments.file = None;
        }
    }

    fn append(&self, segments: &mut Segments, json: &[u8]) -> io::Result<()> {
        if segments.starts.last().is_none_or(|start| segments.end - start + json.len() as u64 > SEGMENT_BYTES) {
            for start in segments.starts.drain(..segments.starts.len().saturating_sub(1)) {
                let _ = fs::remove_file(self.folder.join(start.to_string()));
            }
            segments.starts.push(segments.end);
            segments.file = None;
        }
        let file = match &mut segments.file {
            Some(file) => file,
            None => {
                let start = segments.starts.last().copied().unwrap_or(0);
                fs::create_dir_all(&self.folder)?;
                let mut file =
                    OpenOptions::new().append(true).create(true).open(self.folder.join(start.to_string()))?;
                // Ends a line that a crash or a full disk cut short.
                file.write_all(b"\n")?;
                segments.end = start + file.metadata()?.len();
                segments.file.insert(file)
            }
        };
        file.write_all(json)?;
        segments.end += json.len() as u64;
        Ok(())
    }

    /// Up to `limit` wanted entries from the cursor `after` on; without one, the newest.
    pub fn read(&self, after: Option<u64>, limit: usize, wanted: impl Fn(&Entry) -> bool) -> io::Result<Page> {
        let (files, end) = {
            let segments = self.segments.lock();
            let open = |&start: &u64| Some((start, File::open(self.folder.join(start.to_string())).ok()?));
            (segments.starts.iter().filter_map(open).collect::<Vec<_>>(), segments.end)
        };
        // A cursor past the end is from a function of the same name that has been removed.
        let mut at = after.filter(|&after| after <= end).unwrap_or(0);
        let mut items = std::collections::VecDeque::new();
        for (start, mut file) in files {
            at = at.max(start);
            file.seek(SeekFrom::Start(at - start))?;
            let (mut file, mut line) = (BufReader::new(file), Vec::new());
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
        *self.segments.lock() = Segments { removed: true, ..Segments::default() };
        let _ = fs::remove_dir_all(&self.folder);
    }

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
            let news =
                format!("{dropped} bytes of output were dropped here: the log takes 1MiB a second; print less\n");
            self.log.write(self.version, sandbox, Stream::Hearth, &[news.as_bytes()]);
        }
        self.log.write(self.version, sandbox, stream, lines)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn texts(page: &Page) -> Vec<&str> {
        page.items.iter().map(|entry| entry.text.trim_end()).collect()
    }

    #[test]
    fn a_cursor_goes_on_across_restarts_and_a_torn_line() {
        let folder = tempfile::TempDir::new().unwrap();
        let log = Log::open(folder.path().into());
        log.write(1, "sb", Stream::Stdout, &[b"one\n", b"two\n", b"\xff\n"]);
        assert_eq!(log.read(None, 1, |_| true).unwrap().items[0].base64.as_deref(), Some("/wo="));
        let first = log.read(Some(0), 2, |_| true).unwrap();
        assert_eq!(texts(&first), ["one", "two"]);

        OpenOptions::new().append(true).open(folder.path().join("0")).unwrap().write_all(b"{\"ti").unwrap();
        let log = Log::open(folder.path().into());
        log.write(2, "sb", Stream::Stderr, &[b"four\n"]);
        assert_eq!(texts(&log.read(first.next.parse().ok(), 10, |_| true).unwrap()), ["\u{fffd}", "four"]);
    }

    #[test]
    fn a_flood_keeps_two_segments_and_the_newest_lines_in_order() {
        let folder = tempfile::TempDir::new().unwrap();
        let log = Log::open(folder.path().into());
        for number in 0..2000 {
            log.write(1, "sb", Stream::Stdout, &[format!("{number:<10000}\n").as_bytes()]);
        }
        let on_disk: u64 =
            fs::read_dir(folder.path()).unwrap().map(|entry| entry.unwrap().metadata().unwrap().len()).sum();
        assert!((SEGMENT_BYTES..=2 * SEGMENT_BYTES).contains(&on_disk), "{on_disk}");
        let (mut seen, mut cursor) = (Vec::new(), Some(0));
        while let page = log.read(cursor, 77, |_| true).unwrap()
            && !page.items.is_empty()
        {
            seen.extend(texts(&page).iter().map(|text| text.parse::<usize>().unwrap()));
            cursor = page.next.parse().ok();
        }
        assert_eq!(seen, (seen[0]..2000).collect::<Vec<_>>());
    }
}
