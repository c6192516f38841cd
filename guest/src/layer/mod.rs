//! All that a sandbox has written, in a form that any runtime and any later guest can read. `docs/storage.md` has the
//! format. Contents lie on page boundaries, so the store finds the same pages in a memory image, and keeps them once.

mod export;
mod import;

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

pub use self::export::export;
pub use self::import::import;

const PAGE: usize = 4096;
const MAGIC: &[u8; 8] = b"HRTHDSK1";
/// These are mounted, so what the layer has in their place is never seen.
const MOUNTED: [&str; 4] = ["dev", "proc", "run/hearth", "sys"];

/// Any bytes, one in each character.
#[derive(Clone, Serialize, Deserialize)]
struct Name(String);

impl Name {
    fn new(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().map(char::from).collect())
    }

    fn path(&self) -> PathBuf {
        OsString::from_vec(self.0.chars().map(|character| character as u8).collect()).into()
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Stamp {
    mode: u32,
    uid: u32,
    gid: u32,
    seconds: i64,
    nanos: i64,
}

/// Paths have no leading slash. A folder comes before what it holds.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Record {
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
