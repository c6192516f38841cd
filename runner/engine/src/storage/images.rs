//! The cache of kept sandboxes' snapshots on the local disk, from which they wake without a fetch from the store.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::Arc;

use hearth_pool::{CHANGES, FILES};
use hearth_store::{Error, ObjectRef};
use moka::future::Cache;
use moka::policy::EvictionPolicy;
use serde_json::Value;

use super::Storage;
use super::input_files::files_in;
use super::scratch::Scratch;

/// A snapshot has its sandbox's saved files under one of these names.
pub const SAVED_FILES: [&str; 2] = [CHANGES, FILES];
/// The unit of `st_blocks`.
const BLOCK_BYTES: u64 = 512;

/// Maps a snapshot's id to its image.
pub(super) type ImageCache = Cache<String, Arc<Image>>;

/// A snapshot in the form that a runtime restores. It stays on the disk for as long as anything holds it, even after
/// the cache has dropped it.
pub struct Image {
    folder: Scratch,
    pub about: Value,
    /// The image's weight in the cache, which cannot be in bytes because it has only 32 bits.
    kibibytes: u32,
}

impl Image {
    fn new(folder: Scratch, about: Value) -> Arc<Self> {
        let files = files_in(&folder).unwrap_or_default();
        // Memory files are sparse, so their length says little about the disk that they take.
        let blocks: u64 = files.iter().filter_map(|(_, path)| path.metadata().ok()).map(|file| file.blocks()).sum();
        let kibibytes = (blocks * BLOCK_BYTES / 1024).try_into().unwrap_or(u32::MAX);
        Arc::new(Self { folder, about, kibibytes })
    }
}

impl AsRef<Path> for Image {
    fn as_ref(&self) -> &Path {
        &self.folder
    }
}

pub(super) fn new_cache(max_bytes: u64) -> ImageCache {
    Cache::builder()
        .eviction_policy(EvictionPolicy::lru())
        .max_capacity(max_bytes / 1024)
        .weigher(|_, image: &Arc<Image>| image.kibibytes)
        .build()
}

// The cache evicts lazily. Each change here is followed by `run_pending_tasks`, so that the disk is freed at once.
impl Storage {
    /// Returns a snapshot's image, and fetches it if it is not cached. Callers that ask at once share one fetch.
    pub async fn image(&self, snapshot: &ObjectRef) -> Result<Arc<Image>, Error> {
        let fetch = async {
            // A restore does not need the portable copy of the sandbox's files.
            let (folder, about) = self.fetch_some(snapshot, |file| !SAVED_FILES.contains(&file)).await?;
            Ok::<_, Error>(Image::new(folder, about))
        };
        let image = self.images.try_get_with_by_ref(&snapshot.id, fetch).await;
        self.images.run_pending_tasks().await;
        image.map_err(|shared_error| shared_error.duplicate())
    }

    pub fn has_image(&self, snapshot: &str) -> bool {
        self.images.contains_key(snapshot)
    }

    /// Returns the description in an object's manifest. For a cached snapshot, this does not need the store.
    pub async fn about(&self, object: &ObjectRef) -> Result<Value, Error> {
        match self.images.get(&object.id).await {
            Some(image) => Ok(image.about.clone()),
            None => Ok(self.store.manifest(object).await?.about),
        }
    }

    /// Caches a capture that has just been stored. If that fails, the next wake simply fetches it.
    pub async fn keep_image(&self, snapshot: &str, folder: Scratch, about: Value) {
        let make_restorable = move || {
            for name in SAVED_FILES.iter().filter(|name| folder.join(name).exists()) {
                std::fs::remove_file(folder.join(name))?;
            }
            hearth_runtime::image::apply_diff(&folder)?;
            std::io::Result::Ok(Image::new(folder, about))
        };
        if let Ok(image) = crate::blocking(make_restorable).await {
            self.images.insert(snapshot.into(), image).await;
            self.images.run_pending_tasks().await;
        }
    }

    pub async fn forget_image(&self, snapshot: &str) {
        self.images.invalidate(snapshot).await;
        self.images.run_pending_tasks().await;
    }
}
