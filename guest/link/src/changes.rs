//! Defines the change log, the format in which a kept sandbox's files are saved a little at a time.
//!
//! A **delta** holds what has changed in the files since the guest's previous delta. A change log is deltas one after
//! another, and replaying it gives the files as they were at the last of them. A delta has the same batches as the
//! format of [`disk`](crate::disk), with its own [`MAGIC`] and [`Record`]s. `docs/storage.md` describes it in full.

use std::hash::Hasher;
use std::io::{self, Read};

use serde::{Deserialize, Serialize};
use twox_hash::XxHash3_64;

use crate::disk::{FileAttributes, RawPath};

/// The first bytes of each batch.
pub const MAGIC: &[u8; 8] = b"HRTHLOG1";

/// The number of a regular file, which it keeps under any name until the next [`Record::Reset`].
pub type FileId = u64;

/// One step of a delta. Paths have no leading slash, and a folder comes before everything in it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    /// Nothing from before this record counts. A delta that begins with it is **whole**.
    Reset,
    /// The sandbox has written nothing at this path or beneath it any more.
    Forget { path: RawPath },
    /// A folder, which keeps what is in it. If it is opaque, it hides what the layers beneath have in the same folder.
    Folder { path: RawPath, stamp: FileAttributes, opaque: bool },
    /// A file's attributes and length. The file keeps its earlier pages, and a new file holds zeros.
    File { file: FileId, stamp: FileAttributes, bytes: u64 },
    /// Whole pages that replace those of the last `File`. Past the file's end, the last page holds zeros.
    Data { offset: u64, bytes: usize },
    /// A name of a file. A file with hard links has several.
    Name { path: RawPath, file: FileId },
    /// A symbolic link.
    Link { path: RawPath, stamp: FileAttributes, to: RawPath },
    /// A named pipe.
    Pipe { path: RawPath, stamp: FileAttributes },
    /// A path that no longer exists, although a layer beneath may have it.
    Removed { path: RawPath },
    /// The last record of a delta. The files are as of one instant only here.
    End,
}

/// What the host wants of the next delta.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct DeltaRequest {
    /// Changes in `/tmp` are left for a later delta unless this is set.
    pub includes_tmp: bool,
    pub whole: Whole,
}

/// When a delta is to hold all files, and not only their changes. A guest's first delta always does.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Whole {
    No,
    /// The guest decides, by how much its deltas have added to the log since the last whole one.
    IfLogIsLong,
    Yes,
}

/// What a path holds, in a form that tells whether two sandboxes have the same there.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Summary {
    Missing,
    Folder,
    /// A regular file, with the [`digest`] of its content.
    File(u64),
    /// A symbolic link, with the [`digest`] of its target.
    Link(u64),
    Other,
}

/// Returns a quick hash of `content`. It detects changes, and is no defence against someone who wants a collision.
pub fn digest(mut content: impl Read) -> io::Result<u64> {
    let mut hasher = XxHash3_64::new();
    let mut buffer = vec![0; 64 << 10];
    while let count @ 1.. = content.read(&mut buffer)? {
        hasher.write(&buffer[..count]);
    }
    Ok(hasher.finish())
}
