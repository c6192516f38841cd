//! The work that a Dockerfile's instructions come down to.

use std::io::{self, Read};

use hearth_link::copy::{Destination, Selection};
use hearth_link::message::Program;
use serde::Serialize;
use tar::EntryType;

use crate::tar_header::HeaderFields;

/// What a stage is built on, or what it copies files from.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub enum Origin {
    /// The uploaded folder.
    Context,
    /// No files at all.
    Scratch,
    Image(String),
    /// The stage at this index.
    Stage(usize),
}

/// Files that come from outside the stage.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize)]
pub struct Files {
    pub origin: Origin,
    pub selection: Selection,
}

/// One part of an instruction. Actions are hashed into the keys of the build cache.
#[derive(Debug, Clone, PartialEq, Eq, Serialize)]
pub enum Action {
    Run(Program),
    Copy(Files, Destination),
    /// Writes a file. `name` is its name if the destination is a folder.
    Write {
        name: String,
        text: String,
        to: Destination,
    },
    MakeFolder(Destination),
    /// Renames a path, if it exists.
    Move {
        from: String,
        to: String,
    },
    /// Removes a path, if it exists.
    Remove(String),
}

/// Returns a tar that holds one file.
pub fn tar_of_text(name: &str, text: &str) -> io::Result<Vec<u8>> {
    let mut tar = tar::Builder::new(Vec::new());
    let fields = HeaderFields { mode: 0o644, ..HeaderFields::default() };
    tar.append_data(&mut fields.header(EntryType::Regular, text.len() as u64), name, text.as_bytes())?;
    tar.into_inner()
}

/// Returns a digest of a tar that leaves out its files' times, so that a fresh checkout still finds its steps cached.
pub fn content_digest(tar: impl Read) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    // In the raw mode, a long name is an entry like any other, and is not read into memory.
    for entry in tar::Archive::new(tar).entries()?.raw(true) {
        let mut entry = entry?;
        let mut header = entry.header().clone();
        header.set_mtime(0);
        header.set_cksum();
        hasher.update(header.as_bytes());
        io::copy(&mut entry, &mut hasher)?;
    }
    Ok(hasher.finalize().to_hex().to_string())
}
