//! Gets what a server needs and a machine may lack: a runtime's programs and the `base` template.
//!
//! Both are kept in the cache folder, which all data dirs of an account share. A data dir copies them into its own
//! store, and from then on does not need that folder.

pub mod choice;
mod download;
mod firecracker;
mod kit;
mod runsc;

use std::fs::{
    File, {self},
};
use std::path::{Path, PathBuf};

use anyhow::Context;
use hearth_templates::base;

pub use self::choice::Choice;
pub use self::kit::{GUEST, Kit, digest, open_runtime};
use crate::data_dir;

/// Where else a part may come from, if this machine lacks it.
#[derive(Default)]
pub struct Supply {
    /// The toolkit that the data dir had last.
    pub kept: Option<PathBuf>,
    pub may_fetch: bool,
    /// Whether to look for a newer release of gVisor even if the one at hand has no known fault.
    pub wants_latest: bool,
}

impl Supply {
    fn kept(&self, name: &str) -> Option<PathBuf> {
        self.kept.as_ref().map(|toolkit| toolkit.join(name)).filter(|path| path.exists())
    }
}

fn on_path(program: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?).map(|folder| folder.join(program)).find(|path| path.is_file())
}

#[derive(Clone)]
pub struct CacheDir(pub PathBuf);

impl CacheDir {
    pub fn locate() -> anyhow::Result<Self> {
        let path = match std::env::var_os("HEARTH_CACHE_DIR").filter(|path| !path.is_empty()) {
            Some(path) => path.into(),
            None => data_dir::home("HEARTH_CACHE_DIR")?.join(".cache/hearth"),
        };
        Ok(Self(std::path::absolute(path)?))
    }

    pub fn base(&self) -> PathBuf {
        self.0.join(base::file_name())
    }

    /// Blocks, for a minute or so if it has to build.
    pub fn ensure_base(&self) -> anyhow::Result<PathBuf> {
        self.build_base(Path::exists)
    }

    pub fn build_base(&self, is_fit: impl Fn(&Path) -> bool) -> anyhow::Result<PathBuf> {
        self.produce(self.base(), is_fit, |scratch| {
            progress("building the base template, once; this takes about a minute");
            Ok(base::build(scratch, &|step| progress(&format!("  {step}")))?)
        })
    }

    /// Copies a file to its place in the folder. Blocks.
    pub fn keep(&self, file: &Path, place: PathBuf) -> anyhow::Result<()> {
        self.produce(
            place,
            |_| false,
            |scratch| Ok(fs::copy(file, scratch.join("copy")).map(|_| scratch.join("copy"))?),
        )
        .map(drop)
    }

    /// So that servers on several data dirs do not all build one template. Without the folder, each does.
    pub async fn take_turn(&self, template: &str) -> Option<File> {
        let lock =
            fs::create_dir_all(&self.0).and_then(|()| File::create(self.0.join(format!("{template}.lock")))).ok()?;
        while let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
        Some(lock)
    }

    /// Has `make` write the file in a scratch folder, and moves it into place when it is whole. Processes take turns.
    fn produce(
        &self,
        place: PathBuf,
        is_fit: impl Fn(&Path) -> bool,
        make: impl FnOnce(&Path) -> anyhow::Result<PathBuf>,
    ) -> anyhow::Result<PathBuf> {
        if is_fit(&place) {
            return Ok(place);
        }
        let cannot_use =
            || format!("cannot use the cache folder {}; set HEARTH_CACHE_DIR to another", self.0.display());
        fs::create_dir_all(&self.0).with_context(cannot_use)?;
        let lock = File::open(&self.0).with_context(cannot_use)?;
        if lock.try_lock().is_err() {
            progress("waiting for another `hearth` that is filling the cache folder");
            lock.lock().with_context(cannot_use)?;
        }
        if !is_fit(&place) {
            let scratch = self.0.join("hearth-scratch");
            data_dir::renew_folder(&scratch).with_context(cannot_use)?;
            let outcome = make(&scratch).and_then(|made| {
                File::open(&made)?.sync_all()?;
                Ok(fs::rename(made, &place)?)
            });
            let _ = fs::remove_dir_all(scratch);
            outcome?;
        }
        Ok(place)
    }
}

/// Set where every line of stderr must be JSON.
pub static LOGS_PROGRESS: std::sync::atomic::AtomicBool = std::sync::atomic::AtomicBool::new(false);

pub fn progress(step: &str) {
    use std::io::Write;
    match LOGS_PROGRESS.load(std::sync::atomic::Ordering::Relaxed) {
        true => tracing::info!("{}", step.trim()),
        false => drop(writeln!(std::io::stderr(), "{step}")),
    }
}
