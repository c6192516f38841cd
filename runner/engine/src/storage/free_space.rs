//! How much of the data dir's disk is free.

use std::io;
use std::path::PathBuf;

use crate::failpoint;

/// The folders that users' files go to. They may lie on different filesystems.
#[derive(Clone)]
pub struct FreeSpace(pub Vec<PathBuf>);

impl FreeSpace {
    /// The least that is free in any of the folders.
    pub fn bytes(&self) -> io::Result<u64> {
        let for_a_test = failpoint::stand_in("free-disk").and_then(|text| String::from_utf8(text).ok()?.parse().ok());
        if let Some(bytes) = for_a_test {
            return Ok(bytes);
        }
        let mut least = u64::MAX;
        for folder in &self.0 {
            let stats = rustix::fs::statvfs(folder)?;
            least = least.min(stats.f_bavail.saturating_mul(stats.f_frsize));
        }
        Ok(least)
    }
}
