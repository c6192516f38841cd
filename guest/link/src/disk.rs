//! Defines the format in which everything that a sandbox has written is saved. Any runtime and any later guest can read
//! it, and `docs/storage.md` describes it in full.
//!
//! The format is a sequence of batches. Each batch holds [`MAGIC`], a JSON list of [`Record`]s, and the content of the
//! `Data` records. Content starts on a page boundary, so that the store recognizes the same pages in a memory image and
//! keeps them only once.

use std::ffi::OsString;
use std::io::{self, Read};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

/// The size of a page, in bytes.
pub const PAGE: usize = 4096;
/// The first bytes of each batch.
pub const MAGIC: &[u8; 8] = b"HRTHDSK1";
/// The file in which a read-only layer lists the paths that it hides in the layers beneath. A NUL follows each path.
pub const REMOVED: &str = "run/hearth/removed";

/// A batch begins with its magic bytes, and the length of its list of records.
pub const BATCH_HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>();
/// The limit on one batch's list of records.
pub const MAX_RECORD_LIST_BYTES: usize = 32 << 20;

/// Returns the start of a batch: its header and its records, padded to whole pages. The content comes next.
pub fn batch_head(magic: &[u8; 8], records: &[impl Serialize]) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(records)?;
    let mut head = [&magic[..], &(json.len() as u32).to_be_bytes(), &json].concat();
    head.resize(head.len().next_multiple_of(PAGE), 0);
    Ok(head)
}

/// Reads what [`batch_head`] wrote, and returns the records.
pub fn read_batch_head<R: DeserializeOwned>(magic: &[u8; 8], source: &mut impl Read) -> io::Result<Vec<R>> {
    let mut header = [0; BATCH_HEADER_BYTES];
    source.read_exact(&mut header)?;
    let [found_magic @ .., a, b, c, d] = header;
    let length = u32::from_be_bytes([a, b, c, d]) as usize;
    if found_magic != *magic || length > MAX_RECORD_LIST_BYTES {
        return Err(malformed());
    }

    let mut padded = vec![0; (BATCH_HEADER_BYTES + length).next_multiple_of(PAGE) - BATCH_HEADER_BYTES];
    source.read_exact(&mut padded)?;
    serde_json::from_slice(&padded[..length]).map_err(|_| malformed())
}

/// Returns the error for saved files that break their format.
pub fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the sandbox's saved files are malformed")
}

/// A path that need not be UTF-8. JSON cannot hold raw bytes, so each byte is stored as the character of that number.
#[derive(Clone, Serialize, Deserialize)]
pub struct RawPath(String);

impl RawPath {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.iter().copied().map(char::from).collect())
    }

    pub fn of(path: &Path) -> Self {
        Self::new(path.as_os_str().as_bytes())
    }

    pub fn path(&self) -> PathBuf {
        OsString::from_vec(self.0.chars().map(|character| character as u8).collect()).into()
    }
}

/// The mode, the owner and the modification time of a file.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileAttributes {
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub seconds: i64,
    pub nanos: i64,
}

/// One entry of the saved files. Paths have no leading slash, and a folder comes before everything in it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// A folder. If it is opaque, it hides what the layers beneath have in the same folder.
    Folder { path: RawPath, stamp: FileAttributes, opaque: bool },
    /// A file of this length. It holds zeros, except where the `Data` records that follow put content.
    File { path: RawPath, stamp: FileAttributes, bytes: u64 },
    /// A part of the content of the last `File`.
    Data { offset: u64, bytes: usize },
    /// Another name for the earlier file `to`.
    HardLink { path: RawPath, to: RawPath },
    /// A symbolic link.
    Link { path: RawPath, stamp: FileAttributes, to: RawPath },
    /// A named pipe.
    Pipe { path: RawPath, stamp: FileAttributes },
    /// A path that no longer exists, although a layer beneath may have it.
    Removed { path: RawPath },
    /// The last record of the last batch.
    End,
}

impl Record {
    /// Returns the path that this record creates or removes, if it has one.
    pub fn path(&self) -> Option<&RawPath> {
        match self {
            Self::Folder { path, .. }
            | Self::File { path, .. }
            | Self::HardLink { path, .. }
            | Self::Link { path, .. }
            | Self::Pipe { path, .. }
            | Self::Removed { path } => Some(path),
            Self::Data { .. } | Self::End => None,
        }
    }
}
