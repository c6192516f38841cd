//! A log's files. There are at most two, called segments, and the older is deleted when a third is begun.
//!
//! Each byte has an offset in all that was ever written to the log. A segment is named by the offset of its first byte,
//! and a reader's cursor is such an offset too. Every method here blocks on the disk.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::path::PathBuf;

pub(super) const SEGMENT_BYTES: u64 = 4 << 20;

pub(super) struct Segments {
    folder: PathBuf,
    /// The offset at which each segment starts, oldest first.
    starts: Vec<u64>,
    /// The offset that the next byte will have.
    pub end: u64,
    /// The newest segment, which the first write opens.
    file: Option<File>,
    is_removed: bool,
}

impl Segments {
    pub fn open(folder: PathBuf) -> Self {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let mut found: Vec<_> = entries.filter_map(|entry| start_and_length(&entry)).collect();
        found.sort();
        let end = found.last().map_or(0, |(start, length)| start + length);
        let starts = found.into_iter().map(|(start, _)| start).collect();
        Self { folder, starts, end, file: None, is_removed: false }
    }

    /// Appends whole lines. If the disk refuses them they are dropped, because the function must go on.
    pub fn append(&mut self, json: &[u8]) {
        if !self.is_removed && self.try_append(json).is_err() {
            self.file = None;
        }
    }

    fn try_append(&mut self, json: &[u8]) -> io::Result<()> {
        let has_room = self.starts.last().is_some_and(|start| self.end - start + json.len() as u64 <= SEGMENT_BYTES);
        if !has_room {
            self.begin_segment();
        }
        self.newest_file()?.write_all(json)?;
        self.end += json.len() as u64;
        Ok(())
    }

    /// Begins a new segment, and deletes all others but the previous one.
    fn begin_segment(&mut self) {
        let expired = self.starts.len().saturating_sub(1);
        for start in self.starts.drain(..expired) {
            let _ = fs::remove_file(self.folder.join(start.to_string()));
        }
        self.starts.push(self.end);
        self.file = None;
    }

    fn newest_file(&mut self) -> io::Result<&mut File> {
        if let Some(file) = self.file.take() {
            return Ok(self.file.insert(file));
        }
        let start = self.starts.last().copied().unwrap_or(0);
        fs::create_dir_all(&self.folder)?;
        let mut file = OpenOptions::new().append(true).create(true).open(self.folder.join(start.to_string()))?;
        // This ends any line that a crash or a full disk has cut short.
        file.write_all(b"\n")?;
        self.end = start + file.metadata()?.len();
        Ok(self.file.insert(file))
    }

    /// Returns each segment's offset and file, oldest first.
    pub fn open_for_reading(&self) -> Vec<(u64, File)> {
        let open = |&start: &u64| Some((start, File::open(self.folder.join(start.to_string())).ok()?));
        self.starts.iter().filter_map(open).collect()
    }

    pub fn remove(&mut self) {
        self.starts.clear();
        self.end = 0;
        self.file = None;
        self.is_removed = true;
        let _ = fs::remove_dir_all(&self.folder);
    }
}

/// Returns `None` for an entry of the folder that is not a segment.
fn start_and_length(entry: &fs::DirEntry) -> Option<(u64, u64)> {
    Some((entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?.len()))
}
