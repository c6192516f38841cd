//! Reads the files of a project's folder.
//!
//! The folder may be an upload, so no symbolic link is followed: a link could lead to any file of the host.

use std::path::{Component, Path, PathBuf};

use super::plan::BuildFile;
use super::text::{ConfigError, SizeLimit, Text};

/// The limit for a file that is parsed or searched. Parsing takes many times the file's size in memory.
const MAX_PARSED_SIZE: SizeLimit = SizeLimit::MiB(1);
/// A lock file is copied and never parsed, so it may be larger.
pub(super) const MAX_LOCK_FILE_SIZE: SizeLimit = SizeLimit::MiB(32);
/// How many of the files or folders at one level are searched for an app or an import.
pub(super) const MAX_SEARCHED: usize = 256;

/// A project's folder. Its methods take paths that are relative to it.
#[derive(Clone, Copy)]
pub struct Folder<'a> {
    pub path: &'a Path,
    /// The folder's name in error messages.
    pub label: &'a Path,
    /// The files and folders that a deploy will not upload, each beginning with `path`. They count as missing.
    pub left_out: &'a [PathBuf],
}

impl Folder<'_> {
    /// Returns whether `name` stays inside the folder and passes through no link.
    fn is_safe_path(&self, name: &str) -> bool {
        let path = Path::new(name);
        if !path.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return false;
        }
        let mut ancestors = path.ancestors().filter(|ancestor| ancestor.file_name().is_some());
        ancestors.all(|ancestor| !self.path.join(ancestor).is_symlink())
    }

    fn is_left_out(&self, name: &str) -> bool {
        let path = self.path.join(name);
        self.left_out.iter().any(|left_out| path.starts_with(left_out))
    }

    /// Returns whether `name` is a file or a folder. A link does not count.
    pub fn has(&self, name: &str) -> bool {
        self.is_safe_path(name) && self.path.join(name).exists() && !self.is_left_out(name)
    }

    /// Like [`Self::has`], but a link counts. Reading the link then gives an error that the user can act on.
    pub(super) fn has_file_or_link(&self, name: &str) -> bool {
        self.has(name) || (self.path.join(name).is_symlink() && !self.is_left_out(name))
    }

    /// Reads a file that will be parsed or searched. Returns `None` if it does not exist.
    pub(super) fn read(&self, name: &str) -> Result<Option<Text>, ConfigError> {
        self.read_up_to(name, MAX_PARSED_SIZE)
    }

    /// Returns a file's content, or `None` if it is missing or unreadable. A search skips such files.
    pub(super) fn read_if_possible(&self, name: &str) -> Option<String> {
        self.read(name).ok().flatten().map(|text| text.content)
    }

    /// Reads a file that is no larger than `limit`. Returns `None` if it does not exist, and fails for a link or a
    /// folder.
    pub fn read_up_to(&self, name: &str, limit: SizeLimit) -> Result<Option<Text>, ConfigError> {
        if self.is_left_out(name) {
            return Ok(None);
        }
        let path = self.path.join(name);
        let label = self.label.join(name).display().to_string();
        if !self.is_safe_path(name) || (path.exists() && !path.is_file()) {
            return Err(ConfigError(format!("{label} must be a file, and not a link or a folder")));
        }
        Text::read_up_to(&path, &label, limit)
    }

    /// Returns copies of those of the text files `names` that exist, for a build to write into `/app`.
    pub(super) fn copies_of(&self, names: &[&str]) -> Result<Vec<BuildFile>, ConfigError> {
        let mut copies = Vec::new();
        for name in names {
            if let Some(text) = self.read_up_to(name, MAX_LOCK_FILE_SIZE)? {
                copies.push(BuildFile::text(format!("/app/{name}"), text.content));
            }
        }
        Ok(copies)
    }

    /// Fails if `name` is missing but a file with nearly that name exists. Notepad adds `.txt` to names, and on Windows
    /// and macOS a capital letter goes unnoticed.
    pub fn refuse_misnamed(&self, name: &str) -> Result<(), ConfigError> {
        if self.has_file_or_link(name) {
            return Ok(());
        }

        let normalize = |name: &str| name.to_lowercase().trim_end_matches(".txt").to_owned();
        for found in self.entry_names() {
            if normalize(&found) == normalize(name) && self.path.join(&found).is_file() && !self.is_left_out(&found) {
                let found = self.label.join(found);
                return Err(ConfigError(format!("{} would not be read; rename it to {name}", found.display())));
            }
        }
        Ok(())
    }

    /// Returns the first of the sorted names in the subfolder `name`. There are none if it is not a folder.
    pub(super) fn names_in(&self, name: &str) -> Vec<String> {
        if !self.has(name) {
            return Vec::new();
        }
        let mut names = Folder { path: &self.path.join(name), ..*self }.entry_names();
        names.retain(|entry| !self.is_left_out(&format!("./{name}/{entry}")));
        names.truncate(MAX_SEARCHED);
        names
    }

    /// Returns the sorted names at the top of the folder. What cannot be listed is left out.
    pub(crate) fn entry_names(&self) -> Vec<String> {
        let Ok(entries) = std::fs::read_dir(self.path) else { return Vec::new() };
        let mut names: Vec<_> = entries.flatten().filter_map(|entry| entry.file_name().into_string().ok()).collect();
        names.sort();
        names
    }
}
