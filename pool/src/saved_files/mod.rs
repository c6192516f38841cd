//! This module reads a sandbox's saved files on the host, and writes them as the archive that a new sandbox imports.
//!
//! The input is a change log, which `replay` applies delta by delta, or an archive of an older guest. Either comes from
//! a guest, so none of its paths is ever opened on the host. `merge` drops what must give way to a new version's code.

mod merge;
mod replay;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hearth_link::changes::FileId;
use hearth_link::disk::{FileAttributes, MAGIC, PAGE, RawPath, Record, batch_head};

/// A batch of the archive is written once it has this much content, or this many records.
const BATCH_BYTES: usize = 512 << 10;
const BATCH_RECORDS: usize = 512;
/// The most pages in one `Data` record.
const MAX_PAGES_PER_RECORD: usize = 64;

/// Everything that a sandbox had written at one instant. The files' contents stay on the disk.
pub struct SavedFiles {
    source: File,
    /// Paths are sorted name by name, so a folder is followed by everything in it.
    entries: BTreeMap<PathBuf, Entry>,
    files: HashMap<FileId, Content>,
}

/// What a sandbox has written at one path.
#[derive(Clone)]
enum Entry {
    Folder { stamp: FileAttributes, opaque: bool },
    File(FileId),
    Link { stamp: FileAttributes, to: RawPath },
    Pipe { stamp: FileAttributes },
    Removed,
}

/// A regular file, under however many names.
struct Content {
    stamp: FileAttributes,
    bytes: u64,
    /// Maps the number of each page that was saved to its offset in the source. The other pages are zeros.
    pages: BTreeMap<u64, u64>,
}

impl SavedFiles {
    /// Writes the files in the format of [`hearth_link::disk`]. This call blocks.
    pub fn write_archive(&self, path: &Path) -> io::Result<()> {
        // Each hard link repeats its file's first path, so a small log could otherwise make a huge archive.
        let max_bytes = self.source.metadata()?.len() + replay::MAX_INDEX_BYTES as u64;
        let mut archive =
            ArchiveWriter { file: File::create_new(path)?, max_bytes, records: Vec::new(), content: Vec::new() };
        let mut first_paths: HashMap<FileId, RawPath> = HashMap::new();
        for (path, entry) in &self.entries {
            let path = RawPath::of(path);
            match entry.clone() {
                Entry::Folder { stamp, opaque } => archive.add(Record::Folder { path, stamp, opaque })?,
                Entry::Link { stamp, to } => archive.add(Record::Link { path, stamp, to })?,
                Entry::Pipe { stamp } => archive.add(Record::Pipe { path, stamp })?,
                Entry::Removed => archive.add(Record::Removed { path })?,
                Entry::File(id) if let Some(to) = first_paths.get(&id) => {
                    archive.add(Record::HardLink { path, to: to.clone() })?;
                }
                Entry::File(id) => {
                    first_paths.insert(id, path.clone());
                    self.write_file(path, self.content(id)?, &mut archive)?;
                }
            }
        }
        archive.add(Record::End)?;
        archive.flush()
    }

    fn content(&self, id: FileId) -> io::Result<&Content> {
        self.files.get(&id).ok_or_else(hearth_link::disk::malformed)
    }

    fn write_file(&self, path: RawPath, content: &Content, archive: &mut ArchiveWriter) -> io::Result<()> {
        archive.add(Record::File { path, stamp: content.stamp, bytes: content.bytes })?;

        // Pages that follow each other both in the file and in the source are read together.
        let pages: Vec<(u64, u64)> = content.pages.iter().map(|(&number, &offset)| (number, offset)).collect();
        let are_adjacent = |left: &(u64, u64), right: &(u64, u64)| *right == (left.0 + 1, left.1 + PAGE as u64);
        for run in pages.chunk_by(are_adjacent).flat_map(|run| run.chunks(MAX_PAGES_PER_RECORD)) {
            let (first_number, source_offset) = run[0];
            let start = archive.content.len();
            archive.content.resize(start + run.len() * PAGE, 0);
            self.source.read_exact_at(&mut archive.content[start..], source_offset)?;

            let offset = first_number * PAGE as u64;
            let bytes = (content.bytes - offset).min((run.len() * PAGE) as u64) as usize;
            archive.add(Record::Data { offset, bytes })?;
        }
        Ok(())
    }

    /// Removes `top` and every path beneath it.
    fn remove_subtree(&mut self, top: &Path) -> Vec<PathBuf> {
        let from_top = self.entries.range(top.to_owned()..).map(|(path, _)| path);
        let paths: Vec<_> = from_top.take_while(|path| path.starts_with(top)).cloned().collect();
        for path in &paths {
            self.entries.remove(path);
        }
        paths
    }
}

/// An archive that is being written.
struct ArchiveWriter {
    file: File,
    max_bytes: u64,
    records: Vec<Record>,
    /// The pages of the batch's `Data` records. A record's pages are put here before the record is added.
    content: Vec<u8>,
}

impl ArchiveWriter {
    fn add(&mut self, record: Record) -> io::Result<()> {
        if self.records.len() >= BATCH_RECORDS && !matches!(record, Record::Data { .. }) {
            self.flush()?;
        }
        self.records.push(record);
        if self.content.len() >= BATCH_BYTES { self.flush() } else { Ok(()) }
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all(&batch_head(MAGIC, &std::mem::take(&mut self.records))?)?;
        self.file.write_all(&self.content)?;
        self.content.clear();
        if self.file.stream_position()? > self.max_bytes { Err(hearth_link::disk::malformed()) } else { Ok(()) }
    }
}
