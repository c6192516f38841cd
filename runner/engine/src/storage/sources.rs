//! Reads a folder as the files of a new object.

use std::fs::{
    File, {self},
};
use std::io;
use std::path::{Path, PathBuf};

use hearth_runtime::image::{DIFF, MEMORY, Pedigree};
use hearth_store::{InputFile, SparseFile};
use serde::Deserialize;
use serde_json::{Value, json};

const PEDIGREE: &str = "pedigree";

/// A microVM's image also leaves its pedigree in `about`, so that its child can tell whether its diff is all that it
/// needs to read. Blocks.
pub fn gather(folder: &Path, about: &mut Value, about_parent: Option<&Value>) -> io::Result<Vec<InputFile>> {
    let sparse =
        |path: PathBuf| io::Result::Ok(SparseFile { extents: hearth_runtime::extents(&File::open(&path)?)?, path });
    let source = |(name, path)| Ok(InputFile { name, content: sparse(path)?, diff: None, follows_parent: false });
    let mut sources = files_in(folder)?.into_iter().map(source).collect::<io::Result<Vec<_>>>()?;
    let Some(pedigree) = Pedigree::of(folder) else { return Ok(sources) };
    let diff = sources.extract_if(.., |source| source.name == DIFF).next();
    if let Some((memory, diff)) = sources.iter_mut().find(|source| source.name == MEMORY).zip(diff) {
        let earlier = about_parent.and_then(|about| Pedigree::deserialize(&about[PEDIGREE]).ok());
        (memory.diff, memory.follows_parent) =
            (Some(diff.content), earlier.is_some_and(|earlier| pedigree.follows(&earlier)));
    }
    about[PEDIGREE] = json!(pedigree);
    Ok(sources)
}

/// Every file beneath `folder`, in order, with its name from there.
pub fn files_in(folder: &Path) -> io::Result<Vec<(String, PathBuf)>> {
    let mut files = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if entry.file_type()?.is_dir() {
            files.extend(files_in(&entry.path())?.into_iter().map(|(inner, path)| (format!("{name}/{inner}"), path)));
        } else {
            files.push((name, entry.path()));
        }
    }
    files.sort();
    Ok(files)
}
