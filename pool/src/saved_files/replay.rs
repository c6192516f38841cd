//! This module reads saved files from a change log or from an archive.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use hearth_link::changes::{self, FileId};
use hearth_link::disk::{self, FileAttributes, PAGE, RawPath, malformed, read_batch_head};

use super::{Content, Entry, SavedFiles};

/// The most memory that the paths may take, so that a guest cannot exhaust the host's.
pub(super) const MAX_INDEX_BYTES: usize = 1 << 30;
/// The files without a name are freed each time that the index has grown by this much.
const CLEAN_EVERY_BYTES: usize = MAX_INDEX_BYTES / 8;
/// Linux allows no longer path, and no longer target of a link.
const MAX_PATH_BYTES: usize = 4096;
/// About how much memory one path takes, apart from its text.
const BYTES_PER_ENTRY: usize = 256;

/// A read in progress.
struct Replay {
    saved: SavedFiles,
    source_bytes: u64,
    /// The file that `Data` records belong to.
    current_file: Option<FileId>,
    /// An upper bound of the memory that the entries and files take.
    index_bytes: usize,
    /// The value of `index_bytes` after the last clean-up.
    clean_index_bytes: usize,
}

impl SavedFiles {
    /// Reads a change log or an archive, whichever `path` holds. This call blocks.
    pub fn read(path: &Path) -> io::Result<Self> {
        let source = File::open(path)?;
        let mut magic = [0; 8];
        source.read_exact_at(&mut magic, 0)?;
        let mut replay = Replay {
            source_bytes: source.metadata()?.len(),
            saved: Self { source, entries: BTreeMap::new(), files: HashMap::new() },
            current_file: None,
            index_bytes: 0,
            clean_index_bytes: 0,
        };
        if magic == *changes::MAGIC {
            replay.read_log()?
        } else {
            replay.read_archive()?
        }
        Ok(replay.saved)
    }
}

impl Replay {
    fn read_log(&mut self) -> io::Result<()> {
        use changes::Record;
        let mut is_between_deltas = false;
        while self.saved.source.stream_position()? < self.source_bytes {
            for record in read_batch_head(changes::MAGIC, &mut self.saved.source)? {
                is_between_deltas = matches!(record, Record::End);
                match record {
                    Record::Reset => self.reset(),
                    Record::Forget { path } => drop(self.saved.remove_subtree(&path.path())),
                    Record::Folder { path, stamp, opaque } => self.set_entry(&path, Entry::Folder { stamp, opaque })?,
                    Record::File { file, stamp, bytes } => self.set_file(file, stamp, bytes)?,
                    Record::Data { offset, bytes } => self.add_data(offset, bytes)?,
                    Record::Name { path, file } => self.set_entry(&path, Entry::File(file))?,
                    Record::Link { path, stamp, to } => self.set_entry(&path, Entry::Link { stamp, to })?,
                    Record::Pipe { path, stamp } => self.set_entry(&path, Entry::Pipe { stamp })?,
                    Record::Removed { path } => self.set_entry(&path, Entry::Removed)?,
                    Record::End if self.index_bytes > self.clean_index_bytes + CLEAN_EVERY_BYTES => {
                        self.drop_nameless_files()
                    }
                    Record::End => {}
                }
            }
        }
        if is_between_deltas { Ok(()) } else { Err(malformed()) }
    }

    fn read_archive(&mut self) -> io::Result<()> {
        use disk::Record;
        loop {
            for record in read_batch_head(disk::MAGIC, &mut self.saved.source)? {
                match record {
                    Record::Folder { path, stamp, opaque } => self.set_entry(&path, Entry::Folder { stamp, opaque })?,
                    Record::File { path, stamp, bytes } => {
                        let id = self.saved.files.len() as FileId;
                        self.set_file(id, stamp, bytes)?;
                        self.set_entry(&path, Entry::File(id))?;
                    }
                    Record::Data { offset, bytes } => self.add_data(offset, bytes)?,
                    Record::HardLink { path, to } => {
                        let target = self.saved.entries.get(&to.path()).cloned().ok_or_else(malformed)?;
                        self.set_entry(&path, target)?;
                    }
                    Record::Link { path, stamp, to } => self.set_entry(&path, Entry::Link { stamp, to })?,
                    Record::Pipe { path, stamp } => self.set_entry(&path, Entry::Pipe { stamp })?,
                    Record::Removed { path } => self.set_entry(&path, Entry::Removed)?,
                    Record::End => return Ok(()),
                }
            }
        }
    }

    fn reset(&mut self) {
        self.saved.entries.clear();
        self.saved.files.clear();
        self.index_bytes = 0;
        self.clean_index_bytes = 0;
    }

    fn set_entry(&mut self, path: &RawPath, entry: Entry) -> io::Result<()> {
        let path = path.path();
        if path.as_os_str().len().max(target_bytes(&entry)) > MAX_PATH_BYTES {
            return Err(malformed());
        }
        self.count_memory(entry_bytes(&path, &entry))?;
        self.saved.entries.insert(path, entry);
        Ok(())
    }

    /// Adds or changes a file, and makes it the current one.
    fn set_file(&mut self, id: FileId, stamp: FileAttributes, bytes: u64) -> io::Result<()> {
        let mut pages = match self.saved.files.remove(&id) {
            Some(content) => content.pages,
            None => {
                self.count_memory(BYTES_PER_ENTRY)?;
                BTreeMap::new()
            }
        };
        pages.split_off(&bytes.div_ceil(PAGE as u64));
        self.saved.files.insert(id, Content { stamp, bytes, pages });
        self.current_file = Some(id);
        Ok(())
    }

    /// Notes that the next pages of the source belong at `offset` of the current file, and skips them.
    fn add_data(&mut self, offset: u64, bytes: usize) -> io::Result<()> {
        let page = PAGE as u64;
        let content = self.current_file.and_then(|id| self.saved.files.get_mut(&id)).ok_or_else(malformed)?;
        let start = self.saved.source.stream_position()?;
        let count = (bytes as u64).div_ceil(page);
        let first = offset / page;
        let fits_source = count <= self.source_bytes.saturating_sub(start) / page;
        if !offset.is_multiple_of(page) || !fits_source || first + count > content.bytes.div_ceil(page) {
            return Err(malformed());
        }

        content.pages.extend((0..count).map(|number| (first + number, start + number * page)));
        self.saved.source.seek(SeekFrom::Start(start + count * page))?;
        Ok(())
    }

    fn count_memory(&mut self, bytes: usize) -> io::Result<()> {
        self.index_bytes += bytes;
        if self.index_bytes > MAX_INDEX_BYTES {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "the sandbox has saved too many files"));
        }
        Ok(())
    }

    /// Frees the files that have lost their last name, and counts the memory anew.
    fn drop_nameless_files(&mut self) {
        let mut named = HashSet::new();
        self.index_bytes = 0;
        for (path, entry) in &self.saved.entries {
            self.index_bytes += entry_bytes(path, entry);
            if let Entry::File(id) = entry {
                named.insert(*id);
            }
        }
        self.saved.files.retain(|id, _| named.contains(id));
        self.index_bytes += self.saved.files.len() * BYTES_PER_ENTRY;
        self.clean_index_bytes = self.index_bytes;
    }
}

fn entry_bytes(path: &Path, entry: &Entry) -> usize {
    BYTES_PER_ENTRY + path.as_os_str().len() + target_bytes(entry)
}

fn target_bytes(entry: &Entry) -> usize {
    if let Entry::Link { to, .. } = entry { to.path().as_os_str().len() } else { 0 }
}
