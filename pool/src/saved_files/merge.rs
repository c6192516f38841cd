//! This module decides what an upgrade keeps of the files that a session has written in its code folder.
//!
//! Each such path has three versions: the session's, the old code's and the new code's. The session's is kept unless
//! the new code has something of its own to put there.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hearth_link::changes::{Summary, digest};
use hearth_link::disk::PAGE;

use super::{Content, Entry, SavedFiles};

/// Where a function's code is in its sandbox.
const CODE_FOLDER: &str = "app";
/// Python trusts the bytecode in such a folder if its source has the same size and time, as new code easily has.
const PYTHON_CACHE: &str = "__pycache__";
/// These files of a SQLite database would corrupt any other database of the same name.
const SQLITE_SUFFIXES: [&str; 3] = ["-journal", "-shm", "-wal"];

/// What becomes of one path that the session has written.
#[derive(Debug, PartialEq, Eq)]
enum Verdict {
    Keep,
    /// The session has nothing of its own there, so the new code's version is used.
    Drop,
    /// Both have changed the path, and the new code wins.
    Conflict,
}

/// Compares what the session has at a path with what the `old` and the `new` code have.
fn judge(session: Summary, old: Summary, new: Summary) -> Verdict {
    if session == Summary::Folder && new == Summary::Folder {
        Verdict::Keep
    } else if session == Summary::Missing && new == Summary::Folder {
        // The new code may have other files in the folder than those that the session removed.
        Verdict::Drop
    } else if old == new {
        Verdict::Keep
    } else if session == new || (session == old && session != Summary::Folder) {
        Verdict::Drop
    } else if new == Summary::Missing {
        // A database that was once deployed by mistake must not be deleted when that mistake is mended.
        Verdict::Keep
    } else {
        Verdict::Conflict
    }
}

impl SavedFiles {
    /// Drops what no upgrade keeps, and returns the other paths in the code folder, for [`Self::merge_code`].
    pub fn prepare_merge(&mut self) -> Vec<PathBuf> {
        let is_in_code = |path: &Path| path.starts_with(CODE_FOLDER);
        self.entries.retain(|path, _| !is_in_code(path) || !path.iter().any(|name| name == PYTHON_CACHE));
        // The folder's owner tells the guest whether the code has been given to the function's user yet.
        self.entries.remove(Path::new(CODE_FOLDER));
        self.entries.keys().filter(|path| is_in_code(path)).cloned().collect()
    }

    /// Drops those of `paths` that must give way to the new code, and returns the ones that the session had changed
    /// too. `old` and `new` say what the two versions of the code have at each path. This call blocks.
    pub fn merge_code(&mut self, paths: &[PathBuf], old: &[Summary], new: &[Summary]) -> io::Result<Vec<PathBuf>> {
        let mut conflicts = Vec::new();
        for ((path, &old), &new) in paths.iter().zip(old).zip(new) {
            // Most paths are the session's alone, and need not be read.
            if old == Summary::Missing && new == Summary::Missing {
                continue;
            }
            let Some(mut session) = self.summarize(path)? else { continue };
            if self.has_write_ahead_log(path) {
                // The database has changed, even if its own file has not yet.
                session = Summary::Other;
            }
            let verdict = judge(session, old, new);
            if verdict == Verdict::Keep {
                // An opaque folder would hide the new code's files.
                if let Some(Entry::Folder { opaque, .. }) = self.entries.get_mut(path) {
                    *opaque &= new != Summary::Folder;
                }
                continue;
            }
            self.remove_subtree(path);
            let had_sqlite_files = self.remove_sqlite_files(path);
            if verdict == Verdict::Conflict || had_sqlite_files {
                conflicts.push(path.clone());
            }
        }
        Ok(conflicts)
    }

    fn has_write_ahead_log(&self, database: &Path) -> bool {
        let mut name = OsString::from(database);
        name.push("-wal");
        let Some(Entry::File(id)) = self.entries.get(Path::new(&name)) else { return false };
        self.content(*id).is_ok_and(|log| log.bytes > 0)
    }

    /// Removes the other files of the database `path`, and returns whether there were any.
    fn remove_sqlite_files(&mut self, path: &Path) -> bool {
        let mut had_any = false;
        for suffix in SQLITE_SUFFIXES {
            let mut name = OsString::from(path);
            name.push(suffix);
            had_any |= !self.remove_subtree(Path::new(&name)).is_empty();
        }
        had_any
    }

    /// Returns what the session has at `path`, or `None` if it has written nothing there.
    fn summarize(&self, path: &Path) -> io::Result<Option<Summary>> {
        let Some(entry) = self.entries.get(path) else { return Ok(None) };
        Ok(Some(match entry {
            Entry::Folder { .. } => Summary::Folder,
            Entry::File(id) => Summary::File(self.digest_of(self.content(*id)?)?),
            Entry::Link { to, .. } => Summary::Link(digest(to.path().as_os_str().as_bytes())?),
            Entry::Pipe { .. } => Summary::Other,
            Entry::Removed => Summary::Missing,
        }))
    }

    fn digest_of(&self, content: &Content) -> io::Result<u64> {
        // Code has no holes, and a file with huge holes would take hours to hash.
        let hole_pages = content.bytes.div_ceil(PAGE as u64) - content.pages.len() as u64;
        if hole_pages > MAX_HOLE_PAGES {
            return Ok(content.bytes);
        }
        digest(PageReader { saved: self, content, next_page: 0 }.take(content.bytes))
    }
}

/// A file with more pages of zeros than this counts as different from any file of the code.
const MAX_HOLE_PAGES: u64 = 1 << 18;

/// Reads a saved file a page at a time, and then zeros without end. A buffer must have room for a page, unless it is
/// for the file's last bytes.
struct PageReader<'a> {
    saved: &'a SavedFiles,
    content: &'a Content,
    next_page: u64,
}

impl Read for PageReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = buffer.len().min(PAGE);
        match self.content.pages.get(&self.next_page) {
            Some(&offset) => self.saved.source.read_exact_at(&mut buffer[..count], offset)?,
            None => buffer[..count].fill(0),
        }
        self.next_page += 1;
        Ok(count)
    }
}

#[cfg(test)]
mod tests {
    use hearth_link::changes::Summary::{File, Folder, Missing};

    use super::*;

    #[test]
    fn a_change_to_a_file_that_the_deploy_left_alone_is_kept() {
        assert_eq!(judge(File(9), File(1), File(1)), Verdict::Keep);
    }

    #[test]
    fn where_both_changed_a_file_the_new_code_wins() {
        assert_eq!(judge(File(9), File(1), File(2)), Verdict::Conflict);
    }

    #[test]
    fn where_both_added_a_file_the_new_code_wins() {
        assert_eq!(judge(File(9), Missing, File(2)), Verdict::Conflict);
    }

    #[test]
    fn a_mere_copy_of_the_old_code_is_no_conflict() {
        assert_eq!(judge(File(1), File(1), File(2)), Verdict::Drop);
    }

    #[test]
    fn a_mere_copy_of_a_file_that_the_deploy_removed_is_removed() {
        assert_eq!(judge(File(1), File(1), Missing), Verdict::Drop);
    }

    #[test]
    fn a_changed_file_outlives_its_removal_from_the_code() {
        assert_eq!(judge(File(9), File(1), Missing), Verdict::Keep);
    }

    #[test]
    fn a_folder_that_the_deploy_removed_keeps_the_sessions_files() {
        assert_eq!(judge(Folder, Folder, Missing), Verdict::Keep);
    }

    #[test]
    fn a_removed_file_comes_back_only_if_the_deploy_changed_it() {
        assert_eq!(judge(Missing, File(1), File(1)), Verdict::Keep);
        assert_eq!(judge(Missing, File(1), File(2)), Verdict::Conflict);
    }

    #[test]
    fn a_file_of_the_new_code_replaces_a_folder() {
        assert_eq!(judge(Folder, Folder, File(2)), Verdict::Conflict);
    }
}
