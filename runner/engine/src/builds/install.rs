//! Copies the runtime's programs and the `base` template into a data dir's store, as the server starts.
//!
//! Once a data dir has its own copies, it no longer depends on the machine's programs or on the cache folder.

use std::path::PathBuf;

use anyhow::Context;
use hearth_db::{Db, Release};
use hearth_model::config::RuntimeSettings;
use hearth_model::{DEFAULT_ORG, RuntimeKind};
use hearth_pool::Pinned;
use hearth_runtime::{Options, Runtime};
use serde_json::Value;

use super::disk::DiskRoom;
use super::releases::{ReleaseSpec, store_release};
use crate::blocking;
use crate::setup::{CacheDir, ProgramSearch, RuntimePrograms, open_runtime, progress};
use crate::storage::{ARCHIVE, Content, Storage};

/// Opens the runtime on a toolkit of the data dir's own. The second result keeps that toolkit on the disk, so hold it
/// for as long as the runtime is used. `sandboxes` is the folder for the runtime's sandboxes.
pub async fn runtime(
    kind: RuntimeKind,
    settings: &RuntimeSettings,
    cache: &CacheDir,
    db: &Db,
    storage: &Storage,
    sandboxes: PathBuf,
) -> anyhow::Result<(Box<dyn Runtime>, Pinned)> {
    let find_programs = |search: ProgramSearch| {
        let cache = cache.clone();
        let settings = settings.clone();
        blocking(move || RuntimePrograms::find(kind, &cache, &settings, &search))
    };
    // Only if the machine lacks good programs is the data dir's last toolkit fetched, or anything downloaded.
    let mut last_toolkit = None;
    let programs = match find_programs(ProgramSearch::default()).await {
        Ok(programs) if programs.warning().is_none() => programs,
        _ => {
            if let Some(id) = db.last_toolkit().await? {
                last_toolkit = storage.toolkit(&id).await.ok();
            }
            let folder = last_toolkit.as_ref().map(|folder| (**folder).as_ref().to_owned());
            find_programs(ProgramSearch { last_toolkit: folder, may_fetch: true, wants_latest: false }).await?
        }
    };
    if let Some(warning) = programs.warning() {
        tracing::warn!("{warning}");
    }

    let files = blocking(move || programs.toolkit()).await?;
    let (id, files) = blocking(move || files.id().map(|id| (id, files))).await?;
    // Nothing is written if the last server ran the same toolkit, so that a server can start on a full disk.
    let staged = storage.layers.stage();
    let write = async || Ok(blocking(move || files.write_to(&staged).map(|()| staged)).await?);
    let pinned = storage.layers.get_toolkit(&id, write).await.context("cannot copy the runtime's programs")?;
    // The programs may have been copied out of this folder, so it had to last until now.
    drop(last_toolkit);
    let toolkit = (*pinned).as_ref().to_owned();
    store_toolkit(db, storage, &id, &toolkit).await?;
    let options = Options { toolkit, build: id, sandboxes, cgroup: settings.cgroup.clone() };
    Ok((open_runtime(kind, options).await?, pinned))
}

/// Records that this host uses the toolkit, and stores it if it is new, so that its snapshots can always be restored.
async fn store_toolkit(db: &Db, storage: &Storage, id: &str, folder: &std::path::Path) -> anyhow::Result<()> {
    db.use_toolkit(id).await?;
    if db.toolkit(Some(id)).await?.is_some() {
        return Ok(());
    }
    let commit = move |[written]: [_; 1]| async move { db.add_toolkit(id, &written).await };
    let outcome = storage.add(DEFAULT_ORG, [Content::new("toolkit", folder, Value::Null)], commit).await;
    // A failure does not matter if another host has stored the same toolkit meanwhile.
    if db.toolkit(Some(id)).await?.is_none() {
        outcome?;
    }
    Ok(())
}

/// Returns once the `base` template is in the store and unpacked.
pub async fn base(cache: &CacheDir, db: &Db, storage: &Storage) -> anyhow::Result<()> {
    if let Some(release) = db.tagged(DEFAULT_ORG, "base", "latest").await? {
        match storage.release_layer(&release).await {
            Ok(_) => return Ok(()),
            Err(error) => tracing::warn!("the data dir's base template cannot be used, and is copied again: {error}"),
        }
    }
    let rebuild = false;
    copy_base(cache, db, storage, rebuild).await?;
    Ok(())
}

/// Copies the `base` template from the cache folder, and tags the copy as `latest`. It is first built there if it is
/// missing, or with `rebuild`.
pub(super) async fn copy_base(cache: &CacheDir, db: &Db, storage: &Storage, rebuild: bool) -> anyhow::Result<Release> {
    let cache = cache.clone();
    let folder = storage.scratch_folder()?;
    let tar = blocking(move || if rebuild { cache.rebuild_base() } else { cache.ensure_base() }).await?;
    progress("copying the base template into the data dir");
    std::os::unix::fs::symlink(&tar, folder.join(ARCHIVE))?;

    let spec =
        ReleaseSpec { org: DEFAULT_ORG.into(), cache_key: "base".into(), parent: None, defaults: Default::default() };
    let release = store_release(db, storage, spec, &folder, DiskRoom::UNLIMITED).await;
    let release = release.with_context(|| format!("cannot use {}; if it is damaged, delete it", tar.display()))?;
    db.tag(DEFAULT_ORG, "base", "latest", &release.id).await?;
    Ok(release)
}
