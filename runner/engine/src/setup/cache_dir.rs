//! The cache folder, which holds downloaded programs and built-in templates for all data dirs of one account.
//!
//! Several processes may use it at once. Each entry appears by a rename, so it is either whole or absent.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::Context;
use hearth_templates::base;

use super::progress::progress;
use crate::data_dir;

const POLL_LOCK_EVERY: Duration = Duration::from_millis(200);

#[derive(Clone)]
pub struct CacheDir(pub PathBuf);

impl CacheDir {
    /// Returns the folder that `HEARTH_CACHE_DIR` names, or else the default. It need not exist yet.
    pub fn locate() -> anyhow::Result<Self> {
        let path = match std::env::var_os("HEARTH_CACHE_DIR").filter(|path| !path.is_empty()) {
            Some(path) => path.into(),
            None => data_dir::home("HEARTH_CACHE_DIR")?.join(".cache/hearth"),
        };
        Ok(Self(std::path::absolute(path)?))
    }

    /// Returns where the tar of the `base` template belongs.
    pub fn base(&self) -> PathBuf {
        self.0.join(base::file_name())
    }

    /// Returns the tar of the `base` template. If it has to be built, this blocks for a minute or so.
    pub fn ensure_base(&self) -> anyhow::Result<PathBuf> {
        self.get_or_make(self.base(), Path::exists, build_base)
    }

    /// Builds the `base` template again, with today's packages. This blocks for a minute or so.
    pub(crate) fn rebuild_base(&self) -> anyhow::Result<PathBuf> {
        self.get_or_make(self.base(), |_| false, build_base)
    }

    /// Copies `file` to `destination`, which is in this folder, and replaces whatever is there. This function blocks.
    pub(crate) fn copy_in(&self, file: &Path, destination: PathBuf) -> anyhow::Result<()> {
        let copy = |scratch: &Path| {
            fs::copy(file, scratch.join("copy"))?;
            Ok(scratch.join("copy"))
        };
        self.get_or_make(destination, |_| false, copy)?;
        Ok(())
    }

    /// Waits until no other server is building this template, so that one build serves them all. The lock lasts until
    /// the file is dropped. Returns `None` if the folder cannot be used, and then each server builds its own.
    pub(crate) async fn lock_template(&self, template: &str) -> Option<File> {
        fs::create_dir_all(&self.0).ok()?;
        let lock = File::create(self.0.join(format!("{template}.lock"))).ok()?;
        while let Err(TryLockError::WouldBlock) = lock.try_lock() {
            tokio::time::sleep(POLL_LOCK_EVERY).await;
        }
        Some(lock)
    }

    /// Returns `destination`, a file or folder in the cache. Unless `is_usable` accepts it, `make` is called first: it
    /// gets a scratch folder, and returns what it has made there. Only one process at a time makes anything.
    pub(super) fn get_or_make(
        &self,
        destination: PathBuf,
        is_usable: impl Fn(&Path) -> bool,
        make: impl FnOnce(&Path) -> anyhow::Result<PathBuf>,
    ) -> anyhow::Result<PathBuf> {
        if is_usable(&destination) {
            return Ok(destination);
        }
        let cannot_use =
            || format!("cannot use the cache folder {}; set HEARTH_CACHE_DIR to another", self.0.display());
        fs::create_dir_all(&self.0).with_context(cannot_use)?;
        let lock = File::open(&self.0).with_context(cannot_use)?;
        if lock.try_lock().is_err() {
            progress("waiting for another `hearth` that is filling the cache folder");
            lock.lock().with_context(cannot_use)?;
        }
        // The process that held the lock may have made the same thing.
        if is_usable(&destination) {
            return Ok(destination);
        }

        let scratch = self.0.join("hearth-scratch");
        data_dir::renew_folder(&scratch).with_context(cannot_use)?;
        let outcome = make(&scratch).and_then(|made| {
            File::open(&made)?.sync_all()?;
            Ok(fs::rename(made, &destination)?)
        });
        let _ = fs::remove_dir_all(scratch);
        outcome.map(|()| destination)
    }
}

fn build_base(scratch: &Path) -> anyhow::Result<PathBuf> {
    progress("building the base template, once; this takes about a minute");
    Ok(base::build(scratch, &|step| progress(&format!("  {step}")))?)
}
