//! Reads and writes `record.json`, by which a later server identifies a sandbox's folder after a crash.
//!
//! Each runtime has its own type of record. A record is written before any process or cgroup that it names exists.

use std::path::{Path, PathBuf};
use std::{fs, io};

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Returns the path of the record in a sandbox's folder.
pub fn path(folder: &Path) -> PathBuf {
    folder.join("record.json")
}

/// Replaces the record by a rename, so that a reader never sees half of a record.
pub fn write(folder: &Path, record: &impl Serialize) -> io::Result<()> {
    let staged = folder.join("record.new");
    fs::write(&staged, serde_json::to_vec(record)?)?;
    fs::rename(staged, path(folder))
}

/// Returns the folder's record, or `None` if the record is missing or cannot be read.
pub fn read<T: DeserializeOwned>(folder: &Path) -> Option<T> {
    let json = fs::read(path(folder)).ok()?;
    serde_json::from_slice(&json).ok()
}
