//! Stores sets of files page by page, so that a snapshot shares its unchanged pages with an earlier one.
//!
//! An *object* is a few named files. Its new pages go into immutable *packs*. Its *manifest* maps every run of pages
//! straight to a pack, so reading never walks a chain of parents. Packs and manifests are both kept as *blobs*, in a
//! folder or in an S3 bucket, encrypted under their org's key. `docs/storage.md` gives the formats.
//!
//! The store does not know which objects exist. The caller records an object's id before writing it, records the
//! manifest's digest afterwards, and deletes the objects that it no longer needs.

mod blobs;
mod cipher;
mod copy;
mod encryption;
mod error;
mod folder;
#[cfg(any(test, fuzzing))]
pub mod fuzzing;
mod input;
mod manifest;
mod pack;
mod packer;
mod read;
mod s3;
#[cfg(test)]
mod tests;
mod write;

use std::io;
use std::sync::Arc;

pub use blobs::Blobs;
pub use cipher::{DataKey, Encrypted};
pub use encryption::DataKeys;
pub use error::Error;
pub use folder::Folder;
pub use input::{InputFile, Relation, SparseFile};
pub use manifest::Manifest;
pub use s3::S3;
pub use write::{NewObject, Written};

/// The version of the manifest and pack formats.
pub const FORMAT: u32 = 1;
/// The size of a page, in bytes.
pub const PAGE: usize = 4096;
/// The key of the blob that names the store's owner. Every other key belongs to an object.
pub const OWNER_KEY: &str = "owner/name";
const MAX_OWNER_BYTES: u64 = 256;
/// How many packs of one object are uploaded or downloaded at once.
const CONCURRENT_TRANSFERS: usize = 4;

/// Names an object, and lets a reader verify that it gets what was written.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ObjectRef {
    /// The object's id. It is never used for another object, even after a deletion.
    pub id: String,
    /// The manifest's BLAKE3 hash, in hex.
    pub digest: String,
}

/// Reads, writes and deletes objects. Clones share the same backend.
#[derive(Clone)]
pub struct Store {
    blobs: Arc<dyn Blobs>,
    keys: Arc<dyn DataKeys>,
}

impl Store {
    pub fn new(blobs: impl Blobs + 'static, keys: impl DataKeys + 'static) -> Self {
        Self { blobs: Arc::new(blobs), keys: Arc::new(keys) }
    }

    /// Returns the name that `set_owner` recorded, or `None` if nobody has claimed the store.
    pub async fn owner(&self) -> Result<Option<String>, Error> {
        let name = self.blobs.get(OWNER_KEY, MAX_OWNER_BYTES).await?;
        Ok(name.map(|name| String::from_utf8_lossy(&name).into()))
    }

    /// Records whose store this is, so that another installation can tell that it must not use it.
    pub async fn set_owner(&self, name: &str) -> Result<(), Error> {
        Ok(self.blobs.put(OWNER_KEY, name.into()).await?)
    }

    /// Deletes every blob that an unfinished write of the object `id` left behind.
    pub async fn delete_unfinished(&self, id: &str) -> Result<(), Error> {
        Ok(self.blobs.delete_under(id).await?)
    }

    /// Deletes an object's manifest. The object's packs stay, because other objects may share them.
    pub async fn delete_manifest(&self, id: &str) -> Result<(), Error> {
        Ok(self.blobs.delete(&manifest::key(id)).await?)
    }

    /// Deletes a pack or a manifest. The caller must know that no object uses it.
    pub async fn delete_blob(&self, key: &str) -> Result<(), Error> {
        Ok(self.blobs.delete(key).await?)
    }
}

/// Returns the BLAKE3 hash of `bytes` in hex, which is how manifests and pack indexes are identified.
fn hex_digest(bytes: &[u8]) -> String {
    blake3::hash(bytes).to_hex().to_string()
}

/// Runs `work` on tokio's pool of blocking threads.
async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T, Error> + Send + 'static) -> Result<T, Error> {
    tokio::task::spawn_blocking(work).await.map_err(io::Error::from)?
}
