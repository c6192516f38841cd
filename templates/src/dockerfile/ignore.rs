//! Reads a `.dockerignore`. Unlike git's, its patterns always start from the top, and an exception can take a file out
//! of an ignored folder.

use std::path::{Path, PathBuf};
use std::{fs, io};

use globset::{GlobBuilder, GlobSet, GlobSetBuilder};

use super::transfers::clean_path;
use crate::project::{ConfigError, Folder, MAX_SETTINGS_SIZE};

#[derive(Debug, Default)]
pub struct IgnoreRules {
    patterns: GlobSet,
    /// For each pattern, whether it began with `!`.
    is_exception: Vec<bool>,
    /// The part of each exception that comes before its first wildcard.
    exception_prefixes: Vec<PathBuf>,
}

impl IgnoreRules {
    /// Reads the file `name`. If it is missing, nothing is ignored.
    pub fn read(folder: Folder<'_>, name: &str) -> Result<Self, ConfigError> {
        let mut rules = Self::default();
        let Some(text) = folder.read_up_to(name, MAX_SETTINGS_SIZE)? else { return Ok(rules) };
        let invalid = |error| ConfigError(format!("{}: {error}", folder.label.join(name).display()));

        let mut patterns = GlobSetBuilder::new();
        for line in text.content.lines().filter(|line| !line.starts_with('#')).map(str::trim) {
            let is_exception = line.starts_with('!');
            let pattern = clean_path(line.trim_start_matches('!').trim_start());
            if pattern.is_empty() {
                continue;
            }
            // Docker reads `**.log` as `**/*.log`.
            let pattern = pattern.replace("**.", "**/*.");
            patterns.add(GlobBuilder::new(&pattern).literal_separator(true).build().map_err(invalid)?);
            rules.is_exception.push(is_exception);
            if is_exception {
                let is_literal = |part: &&str| !part.contains(['*', '?', '[']);
                let literal_parts: Vec<_> = pattern.split('/').take_while(is_literal).collect();
                let stays_at_top = !pattern.contains('/') && pattern != "**";
                if !stays_at_top {
                    rules.exception_prefixes.push(literal_parts.iter().collect());
                }
            }
        }
        rules.patterns = patterns.build().map_err(invalid)?;
        Ok(rules)
    }

    /// Returns whether a file is excluded, or a folder with all that it may hold.
    pub fn excludes_all_of(&self, path: &Path, is_dir: bool) -> bool {
        let ancestors = path.ancestors().filter(|ancestor| ancestor.file_name().is_some());
        let last_match = ancestors.flat_map(|ancestor| self.patterns.matches(ancestor)).max();
        let may_be_inside = |prefix: &PathBuf| prefix.starts_with(path) || path.starts_with(prefix);
        let may_hold_exception = is_dir && self.exception_prefixes.iter().any(may_be_inside);
        last_match.is_some_and(|index| !self.is_exception[index]) && !may_hold_exception
    }

    /// Returns the excluded files and folders beneath `top`, without what is in those folders. No link is followed.
    pub fn excluded_paths(&self, top: &Path) -> io::Result<Vec<PathBuf>> {
        let mut excluded = Vec::new();
        let mut unread = vec![PathBuf::new()];
        while let Some(folder) = unread.pop() {
            for entry in fs::read_dir(top.join(&folder))? {
                let entry = entry?;
                let path = folder.join(entry.file_name());
                let is_dir = entry.file_type()?.is_dir();
                if self.excludes_all_of(&path, is_dir) {
                    excluded.push(path);
                } else if is_dir {
                    unread.push(path);
                }
            }
        }
        Ok(excluded)
    }
}
