//! Keeps sets of files page by page: snapshots, and whatever they need.
//!
//! An *object* is a few named files. Its new pages go into immutable *packs*, and its *manifest* maps every run of pages
//! straight to a pack, so reading never walks a chain of parents. `docs/storage.md` gives the formats.
//!
//! The store does not know which objects exist. Its user records an object's id before writing it and the manifest's
//! digest after, and deletes what it no longer needs.

mod blobs;
mod copy;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod manifest;
mod pack;
mod packer;
mod read;
mod s3;
mod write;

use std::io;
use std::sync::Arc;

pub use blobs::{Blobs, Folder};
pub use manifest::{FORMAT, Manifest};
pub use s3::S3;
pub use write::{InputFile, NewObject, Sparse, Written};

/// The one key that belongs to no object.
pub const OWNER: &str = "owner/name";
pub const PAGE: usize = 4096;
/// Packs on their way at once, for one object.
const TRANSFERS: usize = 4;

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
    /// For a failure that several share.
    pub fn duplicate(&self) -> Self {
        match self {
            Self::Missing(key) => Self::Missing(key.clone()),
            Self::Damaged { key, cause } => Self::Damaged { key: key.clone(), cause },
            Self::Format { key, found } => Self::Format { key: key.clone(), found: *found },
            Self::Io(error) => Self::Io(io::Error::new(error.kind(), error.to_string())),
        }
    }
}

/// Names an object, and proves that what is read is what was written.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ObjectRef {
    /// Never used for another object, even after a deletion.
    pub id: String,
    /// The manifest's BLAKE3 hash, in hex.
    pub digest: String,
}

#[derive(Clone)]
pub struct Store {
    blobs: Arc<dyn Blobs>,
}

impl Store {
    pub fn new(blobs: impl Blobs + 'static) -> Self {
        Self { blobs: Arc::new(blobs) }
    }

    /// Who has marked it as theirs.
    pub async fn owner(&self) -> Result<Option<String>, Error> {
        Ok(self.blobs.get(OWNER, 256).await?.map(|name| String::from_utf8_lossy(&name).into()))
    }

    pub async fn set_owner(&self, name: &str) -> Result<(), Error> {
        Ok(self.blobs.put(OWNER, name.into()).await?)
    }

    /// Deletes as much as an unfinished write left.
    pub async fn delete_unfinished(&self, id: &str) -> Result<(), Error> {
        Ok(self.blobs.delete_under(id).await?)
    }

    /// Its packs stay, as other objects may share them.
    pub async fn delete_manifest(&self, id: &str) -> Result<(), Error> {
        Ok(self.blobs.delete(&manifest::key(id)).await?)
    }

    pub async fn delete_pack(&self, key: &str) -> Result<(), Error> {
        Ok(self.blobs.delete(key).await?)
    }

    async fn fetch(&self, key: &str, at_most: u64) -> Result<Vec<u8>, Error> {
        self.blobs.get(key, at_most).await?.ok_or_else(|| Error::Missing(key.into()))
    }
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from)?
}

#[cfg(test)]
mod tests;
