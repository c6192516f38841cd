//! All that a sandbox has written, in a form that any runtime and any later guest can read. `docs/storage.md` has the
//! format. Contents lie on page boundaries, so the store finds the same pages in a memory image, and keeps them once.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub const PAGE: usize = 4096;
pub const MAGIC: &[u8; 8] = b"HRTHDSK1";
/// In a read-only layer: the paths that it hides in those beneath it, each with a NUL after it.
pub const REMOVED: &str = "run/hearth/removed";

/// Any bytes, one in each character.
#[derive(Clone, Serialize, Deserialize)]
pub struct Name(String);

impl Name {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().map(char::from).collect())
    }

    pub fn path(&self) -> PathBuf {
        OsString::from_vec(self.0.chars().map(|character| character as u8).collect()).into()
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Stamp {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub seconds: i64,
    pub nanos: i64,
}

/// Paths have no leading slash. A folder comes before what it holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// An opaque one hides what the layers beneath have in it.
    Folder {
        path: Name,
        stamp: Stamp,
        opaque: bool,
    },
    /// Zeros, but for the `Data` that follows.
    File {
        path: Name,
        stamp: Stamp,
        bytes: u64,
    },
    Data {
        offset: u64,
        bytes: usize,
    },
    HardLink {
        path: Name,
        to: Name,
    },
    Link {
        path: Name,
        stamp: Stamp,
        to: Name,
    },
    Pipe {
        path: Name,
        stamp: Stamp,
    },
    Removed {
        path: Name,
    },
    End,
}
