//! Measures how much of the data dir's disk is free.

use std::io;
use std::path::PathBuf;

use crate::failpoint;

#[derive(Clone)]
pub struct FreeSpace {
    /// The folders that users' files go to. They may be on different file systems.
    folders: Vec<PathBuf>,
}

impl FreeSpace {
    pub fn of(folders: Vec<PathBuf>) -> Self {
        Self { folders }
    }

    /// Returns the free bytes of the folder that has the fewest.
    pub fn bytes(&self) -> io::Result<u64> {
        if let Some(bytes) = failpoint::number("free-disk") {
            return Ok(bytes);
        }
        let mut least = u64::MAX;
        for folder in &self.folders {
            let stats = rustix::fs::statvfs(folder)?;
            least = least.min(stats.f_bavail.saturating_mul(stats.f_frsize));
        }
        Ok(least)
    }
}
