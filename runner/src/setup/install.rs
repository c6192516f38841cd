//! Gives a data dir its own copies of the runtime and the `base` template.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::Context;
use hearth_pool::Pinned;
use hearth_runtime::gvisor::{Gvisor, Options};
use serde_json::Value;

use super::{CacheDir, progress};
use crate::blocking;
use crate::db::{DEFAULT_ORG, Db};
use crate::storage::{ARCHIVE, Content, Storage, files_in};

const GUEST: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest"));
/// Newer releases of runsc keep some of their programs in this folder beside it.
const SIDECARS: &str = "gvisor-bin";

/// Copies runsc and the guest into the new folder `toolkit`, and returns their digest. Sandboxes run from such a copy,
/// so an upgrade of the machine's runsc changes nothing under them. Blocks.
pub fn assemble_toolkit(runsc: &Path, toolkit: &Path) -> anyhow::Result<String> {
    let assemble = || {
        let runsc = runsc.canonicalize()?;
        fs::create_dir(toolkit)?;
        fs::copy(&runsc, toolkit.join("runsc"))?;
        for (name, path) in files_in(&runsc.with_file_name(SIDECARS)).unwrap_or_default() {
            fs::create_dir_all(toolkit.join(SIDECARS))?;
            fs::copy(path, toolkit.join(SIDECARS).join(name))?;
        }
        fs::write(toolkit.join("guest"), GUEST)?;
        fs::set_permissions(toolkit.join("guest"), Permissions::from_mode(0o755))?;
        digest(files_in(toolkit)?.iter().map(|(_, path)| path.as_path()))
    };
    assemble().context("cannot copy runsc")
}

/// Keep the toolkit for as long as the runtime is used.
pub async fn runtime(
    cache: &CacheDir,
    db: &Db,
    storage: &Storage,
    sandboxes: PathBuf,
) -> anyhow::Result<(Gvisor, Pinned)> {
    let (finder, fetcher) = (cache.clone(), cache.clone());
    let found = blocking(move || finder.find_runsc()).await;
    let kept = match (&found, db.toolkit(None).await?) {
        (None, Some(object)) => storage.fetch(&object).await.ok(),
        _ => None,
    };
    let runsc = match found.or(kept.as_ref().map(|(folder, _)| folder.join("runsc"))) {
        Some(runsc) => runsc,
        None => blocking(move || fetcher.ensure_runsc()).await?,
    };
    let staged = storage.layers.stage();
    let (build, staged) = blocking(move || assemble_toolkit(&runsc, &staged).map(|build| (build, staged))).await?;
    let pinned = storage.layers.get(&format!("toolkit-{build}"), async || Ok(staged)).await?;
    let toolkit = (*pinned).as_ref().to_owned();
    if db.toolkit(Some(&build)).await?.is_none() {
        let build = &build;
        let publish = move |[programs]: [_; 1]| async move { db.add_toolkit(build, &programs).await };
        storage.add(DEFAULT_ORG, [Content::new("toolkit", &toolkit, Value::Null)], publish).await?;
    }
    Ok((Gvisor::new(Options { toolkit, build, sandboxes }).await?, pinned))
}

/// Returns once `base` is in the store and unpacked.
pub async fn base(cache: &CacheDir, db: &Db, storage: &Storage) -> anyhow::Result<()> {
    if let Some(release) = db.release(DEFAULT_ORG, "base", "latest").await? {
        match storage.root(&release).await {
            Ok(_) => return Ok(()),
            Err(error) => tracing::warn!("the data dir's base template cannot be used, and is copied again: {error}"),
        }
    }
    let (cache, folder) = (cache.clone(), storage.scratch_folder()?);
    let tar = blocking(move || cache.ensure_base()).await?;
    progress("copying the base template into the data dir");
    std::os::unix::fs::symlink(&tar, folder.join(ARCHIVE))?;
    let source = tar.clone();
    let id = blocking(move || digest([source.as_path()])).await?;
    let release = &id;
    let publish = move |[content]: [_; 1]| async move {
        db.add_release(DEFAULT_ORG, "base", release, &content).await.map(|()| content.object)
    };
    let object = storage.add(DEFAULT_ORG, [Content::new("release", &folder, Value::Null)], publish).await?;
    let unpacked = storage.root(&crate::db::Release { id, object }).await;
    unpacked.map(drop).with_context(|| format!("cannot unpack {}; if it is damaged, delete it", tar.display()))
}

fn digest<'a>(files: impl IntoIterator<Item = &'a Path>) -> io::Result<String> {
    let mut hasher = blake3::Hasher::new();
    for path in files {
        hasher.update_reader(File::open(path)?)?;
    }
    Ok(hasher.finalize().to_hex()[..32].into())
}
