//! The ways in which unpacking an archive can fail.

use std::io;
use std::path::{Path, PathBuf};

/// How much of a path an error message quotes.
const MAX_QUOTED_CHARS: usize = 200;

/// Why an archive was not unpacked. Every variant but `Host` is the archive's fault.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the archive is refused: {path:?} {cause}")]
    Entry { path: PathBuf, cause: &'static str },
    #[error("the archive is refused: it unpacks to more than {0}; leave out what is not needed")]
    TooLarge(String),
    #[error("the archive is not a whole tar or tar.gz: {0}")]
    Malformed(io::Error),
    #[error("cannot unpack the archive: {0}")]
    Host(#[from] io::Error),
}

impl Error {
    pub(super) fn entry(path: &Path, cause: &'static str) -> Self {
        let quoted: String = path.to_string_lossy().chars().take(MAX_QUOTED_CHARS).collect();
        Self::Entry { path: quoted.into(), cause }
    }

    pub(super) fn malformed(cause: &'static str) -> Self {
        Self::Malformed(io::Error::other(cause))
    }

    /// Wraps the tar reader's error about a header, but drops a message that quotes the header, which may be any bytes.
    pub(super) fn from_header_error(error: io::Error) -> Self {
        // The tar crate has no error variants, so only its wording tells. A test pins that wording.
        if error.to_string().contains("when getting") {
            return Self::malformed("it has a header that is not a tar's");
        }
        Self::Malformed(error)
    }
}
