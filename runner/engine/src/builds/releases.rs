//! Makes a release of a layer's tar: unpacks it, stores it, and records it.

use std::path::Path;

use hearth_db::{Db, NewRelease, Release};
use hearth_store::Written;
use hearth_templates::archive;
use hearth_templates::image::Defaults;
use serde_json::Value;

use super::Builds;
use super::disk::{DiskRoom, unpacked_bytes};
use super::job::key;
use crate::error::Result;
use crate::setup::digest;
use crate::storage::{ARCHIVE, Content, Scratch, Storage};

/// All that makes a release, apart from its files.
pub(super) struct ReleaseSpec {
    pub org: String,
    /// The key under which later builds find the release in the cache.
    pub cache_key: String,
    pub parent: Option<String>,
    pub defaults: Defaults,
}

impl Builds {
    /// Returns the release that was made from the uploaded image with this cache key, if the server still has it.
    pub async fn cached_source(&self, org: &str, cache_key: &str) -> Result<Option<Release>> {
        Ok(self.services.db.cached_release(org, cache_key).await?)
    }

    /// Makes a release of the tar in `folder`, within the org's share of the disk. This is cancel safe.
    pub async fn add_release(
        &self,
        org: &str,
        cache_key: &str,
        parent: Option<String>,
        defaults: Defaults,
        folder: Scratch,
    ) -> Result<Release> {
        let _slot = self.unpack_slots.acquire(org).await;
        let room = self.disk_room(org).await?;
        let spec = ReleaseSpec { org: org.into(), cache_key: cache_key.into(), parent, defaults };
        self.add_release_within(room, spec, folder).await
    }

    /// Runs [`store_release`] in a task of its own, which makes it cancel safe.
    pub(super) async fn add_release_within(
        &self,
        room: DiskRoom,
        spec: ReleaseSpec,
        folder: Scratch,
    ) -> Result<Release> {
        let services = self.services.clone();
        let store = async move { store_release(&services.db, &services.storage, spec, &folder, room).await };
        self.services.tasks.run_detached(store).await
    }
}

/// Makes a release of the tar in `folder`. Its id is a digest of its spec and its content. This is not cancel safe.
pub(super) async fn store_release(
    db: &Db,
    storage: &Storage,
    spec: ReleaseSpec,
    folder: &Path,
    room: DiskRoom,
) -> Result<Release> {
    let ReleaseSpec { org, cache_key, parent, defaults } = spec;
    let tar = folder.join(ARCHIVE);
    let content_digest = crate::blocking(move || digest([tar.as_path()])).await?;
    let id = key(&(&org, &parent, &defaults, content_digest));
    let new = NewRelease { id, org, parent, defaults, key: cache_key };

    if let Err(error) = unpack_and_commit(db, storage, &new, folder, room).await {
        storage.layers.unpin_release(&new.id);
        return Err(error);
    }
    Ok(db.release(&new.id).await?.ok_or(sqlx::Error::RowNotFound)?)
}

/// Unpacks the tar, stores it and records the release. The unpacking comes first, so that there is never a release
/// which cannot be used.
async fn unpack_and_commit(db: &Db, storage: &Storage, new: &NewRelease, folder: &Path, room: DiskRoom) -> Result<()> {
    let unpack = async || storage.make_layer(folder, archive::Content::Root, room.bounds()).await;
    let layer = storage.layers.get_release(&new.id, unpack).await.map_err(|error| room.explain(error))?;
    let layer_path = (*layer).as_ref().to_owned();
    let bytes_on_disk = crate::blocking(move || unpacked_bytes(&layer_path)).await?;

    let commit = move |[mut written]: [Written; 1]| async move {
        // The org's share of the disk is counted from this size, and a compressed or sparse tar would understate it.
        written.logical_bytes = written.logical_bytes.max(bytes_on_disk);
        db.add_release(new, &written).await
    };
    storage.add(&new.org, [Content::new("release", folder, Value::Null)], commit).await
}
