//! Gives a data dir its own copies of the runtime and the `base` template.

use std::path::PathBuf;

use anyhow::Context;
use hearth_db::{Db, Release};
use hearth_model::config::RuntimeSettings;
use hearth_model::{DEFAULT_ORG, RuntimeKind};
use hearth_pool::Pinned;
use hearth_runtime::{Options, Runtime};
use serde_json::Value;

use crate::blocking;
use crate::setup::{CacheDir, Kit, Supply, progress};
use crate::storage::{ARCHIVE, Content, Storage};

/// Keep the toolkit for as long as the runtime is used.
pub async fn runtime(
    (kind, settings): (RuntimeKind, &RuntimeSettings),
    cache: &CacheDir,
    db: &Db,
    storage: &Storage,
    sandboxes: PathBuf,
) -> anyhow::Result<(Box<dyn Runtime>, Pinned)> {
    let gather = |supply: Supply| {
        let cache = cache.clone();
        let settings = settings.clone();
        blocking(move || Kit::gather(kind, &cache, &settings, &supply))
    };
    let found = gather(Supply::default()).await.ok().filter(|kit| kit.warning().is_none());
    let kept = match (&found, db.toolkit(None).await?) {
        (None, Some(object)) => storage.fetch(&object).await.ok(),
        _ => None,
    };
    let kit = match found {
        Some(kit) => kit,
        None => {
            let kept = kept.as_ref().map(|(folder, _)| folder.to_path_buf());
            gather(Supply { kept, may_fetch: true, wants_latest: false }).await?
        }
    };
    if let Some(warning) = kit.warning() {
        tracing::warn!("{warning}");
    }
    let staged = storage.layers.stage();
    let (build, staged) = blocking(move || kit.assemble(&staged).map(|build| (build, staged))).await?;
    let pinned = storage.layers.get(&format!("toolkit-{build}"), async || Ok(staged)).await?;
    let toolkit = (*pinned).as_ref().to_owned();
    db.use_toolkit(&build).await?;
    if db.toolkit(Some(&build)).await?.is_none() {
        let build = &build;
        let publish = move |[programs]: [_; 1]| async move { db.add_toolkit(build, &programs).await };
        let added = storage.add(DEFAULT_ORG, [Content::new("toolkit", &toolkit, Value::Null)], publish).await;
        // Another host may have been quicker.
        if db.toolkit(Some(build)).await?.is_none() {
            added?;
        }
    }
    Ok((crate::setup::open_runtime(kind, Options { toolkit, build, sandboxes }).await?, pinned))
}

/// Returns once `base` is in the store and unpacked.
pub async fn base(cache: &CacheDir, db: &Db, storage: &Storage) -> anyhow::Result<()> {
    if let Some(release) = db.tagged(DEFAULT_ORG, "base", "latest").await? {
        match storage.root(&release).await {
            Ok(_) => return Ok(()),
            Err(error) => tracing::warn!("the data dir's base template cannot be used, and is copied again: {error}"),
        }
    }
    copy_base(cache, db, storage, false).await.map(drop)
}

/// From the cache folder, where it is built first if it is missing, or `afresh`.
pub async fn copy_base(cache: &CacheDir, db: &Db, storage: &Storage, afresh: bool) -> anyhow::Result<Release> {
    let cache = cache.clone();
    let folder = storage.scratch_folder()?;
    let tar = blocking(move || cache.build_base(|tar| tar.exists() && !afresh)).await?;
    progress("copying the base template into the data dir");
    std::os::unix::fs::symlink(&tar, folder.join(ARCHIVE))?;
    let new = (DEFAULT_ORG.into(), "base".into(), None, Default::default());
    let release = super::add_release(db, storage, new, &folder).await;
    let release = release.with_context(|| format!("cannot use {}; if it is damaged, delete it", tar.display()))?;
    db.tag(DEFAULT_ORG, "base", "latest", &release.id).await?;
    Ok(release)
}
