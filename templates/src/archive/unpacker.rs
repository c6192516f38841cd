//! Writes an archive's entries to disk, one at a time, within bounds.

use std::collections::HashMap;
use std::fs;
use std::fs::File;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use tar::EntryType;

use super::attributes::{Attributes, Content};
use super::error::Error;
use super::paths::{climbs_out, sanitize};
use crate::script;

/// The most that an archive may unpack to.
#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    pub bytes: u64,
    /// Files, links and folders together.
    pub entries: usize,
}

/// The bounds for a root filesystem.
pub const ROOT_BOUNDS: Bounds = Bounds { bytes: 64 << 30, entries: 2_000_000 };

/// The state of one unpacking. The keys of its maps are paths relative to `target`.
pub struct Unpacker<'a> {
    target: &'a Path,
    content: Content,
    bounds: Bounds,
    total_bytes: u64,
    total_entries: usize,
    /// The folders that were made here. Their attributes are set last, because adding to a folder changes its time.
    folders: HashMap<PathBuf, Attributes>,
    files: HashMap<PathBuf, Attributes>,
    symlinks: HashMap<PathBuf, Attributes>,
}

impl<'a> Unpacker<'a> {
    /// Creates the folder `target`.
    pub fn create(target: &'a Path, content: Content, bounds: Bounds) -> Result<Self, Error> {
        let mut unpacker = Self {
            target,
            content,
            bounds,
            total_bytes: 0,
            total_entries: 0,
            folders: HashMap::new(),
            files: HashMap::new(),
            symlinks: HashMap::new(),
        };
        // The empty path is `target` itself.
        unpacker.make_folders(Path::new(""))?;
        Ok(unpacker)
    }

    /// Counts one more entry of `size` bytes, and fails if that exceeds the bounds.
    pub fn count_entry(&mut self, size: u64) -> Result<(), Error> {
        self.total_bytes = self.total_bytes.saturating_add(size);
        self.total_entries += 1;
        if self.total_bytes > self.bounds.bytes {
            return Err(Error::TooLarge(ByteSize(self.bounds.bytes).to_string()));
        }
        if self.total_entries > self.bounds.entries {
            return Err(Error::TooLarge(format!("{} files and folders", self.bounds.entries)));
        }
        Ok(())
    }

    /// Writes one entry beneath the target.
    pub fn add(&mut self, entry: &mut tar::Entry<'_, impl Read>) -> Result<(), Error> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }

        let path = sanitize(&entry.path().map_err(Error::Malformed)?)?;
        let attributes = Attributes::of_entry(entry.header(), self.content);
        if kind.is_dir() {
            self.make_folders(&path)?;
            self.folders.insert(path, attributes);
            return Ok(());
        }
        if self.folders.contains_key(&path) {
            return Err(Error::entry(&path, "is both a folder and a file"));
        }
        self.make_folders(path.parent().unwrap_or(&path))?;

        let link_target = entry.link_name().map_err(Error::Malformed)?.unwrap_or_default().into_owned();
        // GNU tar records a file that it was given twice as a hard link to itself.
        if kind == EntryType::Link && sanitize(&link_target)? == path && self.files.contains_key(&path) {
            return Ok(());
        }

        // As in tar itself, a later entry replaces an earlier one.
        let _ = fs::remove_file(self.target.join(&path));
        self.files.remove(&path);
        match kind {
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => self.add_file(path, entry, attributes),
            EntryType::Link => self.add_hard_link(path, &link_target),
            EntryType::Symlink => self.add_symlink(path, &link_target, attributes),
            _ if self.is_code() => Err(Error::entry(&path, "is not a file, a folder or a link")),
            // A root filesystem's devices and pipes are left out.
            _ => Ok(()),
        }
    }

    /// Sets the folders' attributes, and returns the attributes of every path.
    pub fn finish(self) -> Result<HashMap<PathBuf, Attributes>, Error> {
        for (path, attributes) in &self.folders {
            attributes.apply(&File::open(self.target.join(path))?, 0o700)?;
        }
        Ok(self.symlinks.into_iter().chain(self.files).chain(self.folders).collect())
    }

    fn is_code(&self) -> bool {
        matches!(self.content, Content::Code { .. })
    }

    /// Makes the folder `path` and its missing parents. This fails if anything else is in the way, so that no later
    /// write can pass through a link.
    fn make_folders(&mut self, path: &Path) -> Result<(), Error> {
        let ancestors: Vec<_> = path.ancestors().collect();
        for folder in ancestors.into_iter().rev() {
            if self.folders.contains_key(folder) {
                continue;
            }
            // One deep path can make many folders, so its parents count against the bounds too.
            if folder != path {
                self.count_entry(0)?;
            }
            fs::create_dir(self.target.join(folder)).map_err(|error| match error.kind() {
                ErrorKind::AlreadyExists => Error::entry(folder, "is a link or a file, and is also used as a folder"),
                _ => Error::Host(error),
            })?;
            self.folders.insert(folder.into(), Attributes::of_implied_folder(self.content));
        }
        Ok(())
    }

    /// Writes a regular file. In a function's code, a program is made executable, and a script is repaired.
    fn add_file(
        &mut self,
        path: PathBuf,
        entry: &mut tar::Entry<'_, impl Read>,
        mut attributes: Attributes,
    ) -> Result<(), Error> {
        let mut file = File::create_new(self.target.join(&path))?;
        let size = entry.size();

        // A chunk is as large as the largest script that is repaired, so such a script is whole in its first chunk.
        let mut buffer = vec![0; size.min(script::MAX_BYTES) as usize];
        let mut remaining = size;
        while remaining > 0 {
            let chunk = &mut buffer[..remaining.min(script::MAX_BYTES) as usize];
            entry.read_exact(chunk).map_err(Error::Malformed)?;

            let is_first_chunk = remaining == size;
            let mut repaired = None;
            if is_first_chunk && self.is_code() && script::is_program(&path, chunk) {
                attributes.mode |= 0o111;
                if size <= script::MAX_BYTES {
                    repaired = script::repair(&path, chunk);
                }
            }
            file.write_all(repaired.as_deref().unwrap_or(chunk))?;
            remaining -= chunk.len() as u64;
        }

        attributes.apply(&file, 0o400)?;
        self.files.insert(path, attributes);
        Ok(())
    }

    fn add_hard_link(&mut self, path: PathBuf, link_target: &Path) -> Result<(), Error> {
        let original = sanitize(link_target)?;
        let Some(&attributes) = self.files.get(&original) else {
            return Err(Error::entry(&path, "is a hard link to something that is not a file in it"));
        };
        fs::hard_link(self.target.join(original), self.target.join(&path))?;
        self.files.insert(path, attributes);
        Ok(())
    }

    fn add_symlink(&mut self, path: PathBuf, link_target: &Path, attributes: Attributes) -> Result<(), Error> {
        if self.is_code() && climbs_out(&path, link_target) {
            return Err(Error::entry(&path, "is a link that climbs out of the folder; put a copy of its target there"));
        }
        let link = self.target.join(&path);
        symlink(link_target, &link).map_err(|_| Error::entry(&path, "is a link with no usable target"))?;
        attributes.apply_to_symlink(&link)?;
        self.symlinks.insert(path, attributes);
        Ok(())
    }
}
