//! Lists the files that a recipe's `[files]` table copies into the template.
//!
//! The recipe's folder may be an upload, so no symbolic link is followed.

use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Component, Path, PathBuf};

use hearth_templates::project::{BuildFile, FileContent};

const MAX_FILES: usize = 10_000;

/// Collects the files of each entry in `[files]`.
pub struct FileCollector<'a> {
    recipe_folder: &'a Path,
    pub build_files: Vec<BuildFile>,
    /// Where each of `build_files` comes from, relative to the recipe's folder.
    pub local_paths: Vec<PathBuf>,
}

impl<'a> FileCollector<'a> {
    pub fn new(recipe_folder: &'a Path) -> Self {
        Self { recipe_folder, build_files: Vec::new(), local_paths: Vec::new() }
    }

    /// Adds the file `from`, or all files in that folder, at the path `to` in the template. If `to` ends in a slash,
    /// a file keeps its own name inside it.
    pub fn add(&mut self, from: &Path, to: &str) -> Result<(), String> {
        if !to.starts_with('/') || to.contains('\0') {
            return Err(
                "this is \"/PATH/IN/THE/TEMPLATE\" = \"path/beside/the/recipe\"; the first must be absolute".into()
            );
        }
        self.check_stays_inside(from)?;

        let on_host = self.recipe_folder.join(from);
        let metadata = on_host.metadata().map_err(|error| unreadable(from, &error))?;
        if metadata.is_dir() {
            return self.add_folder(from, to);
        }
        if !metadata.is_file() || self.build_files.len() == MAX_FILES {
            return Err(format!("{} is not a plain file, or there are more than {MAX_FILES}", from.display()));
        }

        let mut path = to.to_owned();
        if to.ends_with('/') {
            path += &from.file_name().unwrap_or_default().to_string_lossy();
        }
        let is_executable = metadata.permissions().mode() & 0o111 != 0;
        let mode = if is_executable { 0o755 } else { 0o644 };
        self.build_files.push(BuildFile { path, mode, content: FileContent::OnHost(on_host) });
        self.local_paths.push(from.into());
        Ok(())
    }

    fn add_folder(&mut self, from: &Path, to: &str) -> Result<(), String> {
        let entries = self.recipe_folder.join(from).read_dir().map_err(|error| unreadable(from, &error))?;
        let mut names: Vec<_> = entries.flatten().map(|entry| entry.file_name()).collect();
        // The order is part of the build's cache key, so it must not depend on the filesystem.
        names.sort();

        for name in names {
            self.add(&from.join(&name), &format!("{}/{}", to.trim_end_matches('/'), name.to_string_lossy()))?;
        }
        Ok(())
    }

    fn check_stays_inside(&self, from: &Path) -> Result<(), String> {
        if !from.components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
            return Err(format!("{} is not beneath the recipe's folder; copy it there", from.display()));
        }
        let is_link = |path: &&Path| path.file_name().is_some() && self.recipe_folder.join(path).is_symlink();
        match from.ancestors().find(is_link) {
            Some(link) => Err(format!("{} is a link; put a copy there, or make the link in a step", link.display())),
            None => Ok(()),
        }
    }
}

fn unreadable(path: &Path, error: &io::Error) -> String {
    format!("cannot read {}: {error}", path.display())
}
