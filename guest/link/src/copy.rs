//! Describes a copy of files from one sandbox into another, as a Dockerfile's `COPY` makes.
//!
//! The files travel as a tar. A selected file is in it under its own name. A selected folder is in it as `.`, followed
//! by what it holds. Each guest resolves paths within its own root, so the host never has to.

use serde::{Deserialize, Serialize};

/// The files to copy.
#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Selection {
    /// The folder that the patterns start from.
    pub root: String,
    /// Relative paths, which may have wildcards. One without wildcards must exist.
    pub patterns: Vec<String>,
}

/// Where copied files go.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destination {
    /// An absolute path. It names a folder, unless only files are copied and the path does not end in a slash.
    pub path: String,
    /// `USER` or `USER:GROUP`, as names or numbers. Without this, each file keeps its owner.
    pub owner: Option<String>,
    /// Without this, each file keeps its mode.
    pub mode: Option<u32>,
}
