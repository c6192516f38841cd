//! A log's files: two segments of JSON lines. A segment is named by its offset in all that was ever written, and a
//! cursor is such an offset. Every method here blocks on the disk.

use std::fs::{
    File, OpenOptions, {self},
};
use std::io::{
    Write, {self},
};
use std::path::PathBuf;

pub(super) const SEGMENT_BYTES: u64 = 4 << 20;

pub(super) struct Segments {
    folder: PathBuf,
    /// Oldest first.
    starts: Vec<u64>,
    pub end: u64,
    /// Opened by the first write.
    file: Option<File>,
    is_removed: bool,
}

impl Segments {
    pub fn open(folder: PathBuf) -> Self {
        let entries = fs::read_dir(&folder).into_iter().flatten().flatten();
        let found =
            entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.metadata().ok()?.len())));
        let mut found: Vec<(u64, u64)> = found.collect();
        found.sort();
        let end = found.last().map_or(0, |(start, length)| start + length);
        let starts = found.into_iter().map(|(start, _)| start).collect();
        Self { folder, starts, end, file: None, is_removed: false }
    }

    /// Lines that the disk refuses are dropped, as the function must go on.
    pub fn append(&mut self, json: &[u8]) {
        if !self.is_removed && self.try_append(json).is_err() {
            self.file = None;
        }
    }

    fn try_append(&mut self, json: &[u8]) -> io::Result<()> {
        if self.starts.last().is_none_or(|start| self.end - start + json.len() as u64 > SEGMENT_BYTES) {
            for start in self.starts.drain(..self.starts.len().saturating_sub(1)) {
                let _ = fs::remove_file(self.folder.join(start.to_string()));
            }
            self.starts.push(self.end);
            self.file = None;
        }
        let file = match &mut self.file {
            Some(file) => file,
            None => {
                let start = self.starts.last().copied().unwrap_or(0);
                fs::create_dir_all(&self.folder)?;
                let mut file =
                    OpenOptions::new().append(true).create(true).open(self.folder.join(start.to_string()))?;
                // Ends a line that a crash or a full disk cut short.
                file.write_all(b"\n")?;
                self.end = start + file.metadata()?.len();
                self.file.insert(file)
            }
        };
        file.write_all(json)?;
        self.end += json.len() as u64;
        Ok(())
    }

    /// Each segment with its offset, oldest first.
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
