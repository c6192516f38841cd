//! Lists a folder's files in the form that the store writes an object from.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use hearth_runtime::image::{DIFF, MEMORY, Pedigree};
use hearth_store::{InputFile, Relation, SparseFile};
use serde::Deserialize;
use serde_json::{Value, json};

/// The key in a manifest's `about` for a microVM's [`Pedigree`].
const PEDIGREE_KEY: &str = "pedigree";

/// Lists the files in `folder`. This function blocks.
///
/// A microVM's capture may have a diff, with the pages that changed since its last capture. The diff is listed as part
/// of the memory file. If that last capture is the parent object, then the store needs to read nothing but the diff.
/// The capture's pedigree is added to `about`, so that its own child can tell the same.
pub fn list(folder: &Path, about: &mut Value, about_parent: Option<&Value>) -> io::Result<Vec<InputFile>> {
    let mut files = Vec::new();
    for (name, path) in files_in(folder)? {
        let extents = hearth_runtime::extents(&File::open(&path)?)?;
        files.push(InputFile { name, content: SparseFile { extents, path }, diff: None, relation: Relation::Unknown });
    }
    let Some(pedigree) = Pedigree::of(folder) else { return Ok(files) };

    let diff = files.extract_if(.., |file| file.name == DIFF).next();
    if let Some(diff) = diff
        && let Some(memory) = files.iter_mut().find(|file| file.name == MEMORY)
    {
        let parents_pedigree = about_parent.and_then(|about| Pedigree::deserialize(&about[PEDIGREE_KEY]).ok());
        memory.diff = Some(diff.content);
        if parents_pedigree.is_some_and(|parent| pedigree.follows(&parent)) {
            memory.relation = Relation::SameButForDiff;
        }
    }
    about[PEDIGREE_KEY] = json!(pedigree);
    Ok(files)
}

/// Returns every file beneath `folder`, as its name relative to `folder` and its full path, sorted by name.
pub fn files_in(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() {
            for (inner_name, path) in files_in(&entry.path())? {
                files.push((format!("{name}/{inner_name}"), path));
            }
        } else {
            files.push((name, entry.path()));
        }
    }
    files.sort();
    Ok(files)
}
