//! The store's error type, which tells lost or damaged data apart from a backend that failed.

use std::io;

use crate::FORMAT;

/// Why the store could not do something. Only an `Io` error may go away on a retry.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("`{0}` is missing from the store")]
    Missing(String),
    #[error("`{key}` in the store is damaged: {cause}")]
    Damaged { key: String, cause: &'static str },
    #[error("`{key}` has format {found}, and this build reads format {FORMAT}; use a newer Hearth")]
    Format { key: String, found: u32 },
    #[error("the store failed: {0}")]
    Io(#[from] io::Error),
}

impl Error {
    /// Returns a copy, for a failure that several callers wait on. An I/O error keeps only its kind and its text.
    pub fn duplicate(&self) -> Self {
        match self {
            Self::Missing(key) => Self::Missing(key.clone()),
            Self::Damaged { key, cause } => Self::Damaged { key: key.clone(), cause },
            Self::Format { key, found } => Self::Format { key: key.clone(), found: *found },
            Self::Io(error) => Self::Io(io::Error::new(error.kind(), error.to_string())),
        }
    }

    pub(crate) fn damaged(key: &str, cause: &'static str) -> Self {
        Self::Damaged { key: key.into(), cause }
    }
}
