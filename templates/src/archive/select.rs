//! Rewrites the tar that E2B's SDKs upload for a copy into the form that a guest unpacks.
//!
//! The upload's paths count from the client's folder. In the result, they count from what the copy's pattern names, as
//! [`hearth_link::copy`] describes. Nothing is unpacked on the host.

use std::cell::Cell;
use std::collections::HashSet;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use super::error::Error;
use super::reader::{BudgetedReader, MAX_HEADER_BYTES};
use crate::tar_header::HeaderFields;

/// What each entry counts for on top of its content and its path.
const ENTRY_BYTES: u64 = 1024;
/// The names of the folders are held in memory.
const MAX_FOLDER_NAME_BYTES: usize = 32 << 20;

/// Writes the entries of `upload` to the tar `target`, and returns how many of `max_bytes` they take.
pub fn select(upload: &Path, pattern: &str, target: &Path, max_bytes: u64) -> Result<u64, Error> {
    let has_wildcard = |part: &Component| part.as_os_str().to_string_lossy().contains(['*', '?', '[', '{']);
    let literal = normalize(Path::new(pattern));
    let before_wildcards: PathBuf = literal.components().take_while(|part| !has_wildcard(part)).collect();

    let read_budget = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(BudgetedReader::open(upload, &read_budget)?);
    let mut output = Output {
        tar: tar::Builder::new(BufWriter::new(File::create(target)?)),
        folders: HashSet::new(),
        folder_name_bytes: 0,
    };
    let mut bytes = 0u64;
    for entry in archive.entries().map_err(Error::Malformed)? {
        let mut entry = entry.map_err(Error::from_header_error)?;
        let path = normalize(&entry.path().map_err(Error::Malformed)?);
        bytes = bytes.saturating_add(entry.size()).saturating_add(ENTRY_BYTES + path.as_os_str().len() as u64);
        if bytes > max_bytes {
            return Err(Error::malformed("its files do not fit the room that the build has"));
        }
        read_budget.set(entry.size() + MAX_HEADER_BYTES);

        let kind = entry.header().entry_type();
        // A name may have a bracket in it without being a pattern.
        let base = if path.starts_with(&literal) { &literal } else { &before_wildcards };
        let base = if path == *base && !kind.is_dir() { base.parent().unwrap_or(base) } else { base };
        let relative = |path: &Path| path.strip_prefix(base).unwrap_or(path).to_owned();
        let name = relative(&path);
        if path != literal {
            output.add_folders(name.parent().unwrap_or(Path::new("")))?;
        }

        let mode = entry.header().mode().map_err(Error::Malformed)?;
        let fields = HeaderFields { mode, mtime: entry.header().mtime().unwrap_or(0), ..HeaderFields::default() };
        let link = entry.link_name().map_err(Error::Malformed)?.unwrap_or_default().into_owned();
        match kind {
            EntryType::Directory => output.add_folder(&name, fields)?,
            EntryType::Symlink => output.tar.append_link(&mut fields.header(kind, 0), name, link)?,
            EntryType::Link => {
                output.tar.append_link(&mut fields.header(kind, 0), name, relative(&normalize(&link)))?
            }
            EntryType::Regular => output.tar.append_data(&mut fields.header(kind, entry.size()), name, &mut entry)?,
            _ => return Err(Error::malformed("it holds something that is no file, folder or link")),
        }
        read_budget.set(MAX_HEADER_BYTES);
    }
    output.tar.into_inner()?.flush()?;
    Ok(bytes)
}

/// Keeps only the names in a path, so that it is relative and cannot climb.
fn normalize(path: &Path) -> PathBuf {
    path.components().filter(|part| matches!(part, Component::Normal(_))).collect()
}

struct Output {
    tar: tar::Builder<BufWriter<File>>,
    folders: HashSet<PathBuf>,
    folder_name_bytes: usize,
}

impl Output {
    /// Adds a folder and its parents, unless they have been added. A pattern selects files without their folders.
    fn add_folders(&mut self, folder: &Path) -> io::Result<()> {
        let missing: Vec<&Path> = folder.ancestors().take_while(|path| !self.folders.contains(*path)).collect();
        let usual = || HeaderFields { mode: 0o755, ..HeaderFields::default() };
        missing.into_iter().rev().try_for_each(|path| self.add_folder(path, usual()))
    }

    fn add_folder(&mut self, folder: &Path, fields: HeaderFields) -> io::Result<()> {
        self.folder_name_bytes += folder.as_os_str().len();
        if self.folder_name_bytes > MAX_FOLDER_NAME_BYTES {
            return Err(io::Error::other("the upload has too many folders"));
        }
        self.folders.insert(folder.into());
        let name = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        self.tar.append_data(&mut fields.header(EntryType::Directory, 0), name, io::empty())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the names that these paths get. A path that ends in a slash is a folder.
    fn selected(pattern: &str, paths: &[&str], max_bytes: u64) -> Result<Vec<String>, Error> {
        let folder = tempfile::TempDir::new().unwrap();
        let upload = folder.path().join("upload");
        let target = folder.path().join("target");
        let mut tar = tar::Builder::new(File::create(&upload).unwrap());
        for path in paths {
            let kind = if path.ends_with('/') { EntryType::Directory } else { EntryType::Regular };
            tar.append_data(&mut HeaderFields::default().header(kind, 0), path, io::empty()).unwrap();
        }
        tar.finish().unwrap();

        select(&upload, pattern, &target, max_bytes)?;
        let mut result = tar::Archive::new(File::open(target).unwrap());
        Ok(result.entries().unwrap().map(|entry| entry.unwrap().path().unwrap().display().to_string()).collect())
    }

    #[test]
    fn one_file_keeps_only_its_own_name() {
        assert_eq!(selected("./a/b.txt", &["a/b.txt"], u64::MAX).unwrap(), ["b.txt"]);
    }

    #[test]
    fn a_folder_gives_what_it_holds() {
        assert_eq!(selected("a/", &["a/", "a/b/", "a/b/c"], u64::MAX).unwrap(), [".", "b", "b/c"]);
    }

    #[test]
    fn a_pattern_keeps_the_paths_from_its_first_wildcard_on() {
        assert_eq!(selected("a/**/*.py", &["a/b/c.py", "a/d.py"], u64::MAX).unwrap(), [".", "b", "b/c.py", "d.py"]);
    }

    #[test]
    fn an_upload_that_is_too_large_is_refused() {
        assert!(selected("a", &["a"], 100).unwrap_err().to_string().contains("do not fit"));
    }
}
