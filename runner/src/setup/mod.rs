//! Gets what a server needs and a machine may lack: `runsc` and the `base` template.
//!
//! Both are kept in the cache folder, which all data dirs of an account share. A data dir copies them into its own
//! store, and from then on does not need that folder.

pub mod install;
pub mod runsc;

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::Context;
use hearth_templates::base;

use crate::data_dir;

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

    pub fn runsc(&self) -> PathBuf {
        self.0.join("runsc")
    }

    pub fn base(&self) -> PathBuf {
        self.0.join(base::file_name())
    }

    /// A usable `runsc` that is here already.
    pub fn find_runsc(&self) -> Option<PathBuf> {
        runsc::on_path().into_iter().chain([self.runsc()]).find(|path| runsc::check(path).is_ok())
    }

    /// Blocks, for a minute or so if it has to download.
    pub fn ensure_runsc(&self) -> anyhow::Result<PathBuf> {
        if let Some(found) = self.find_runsc() {
            return Ok(found);
        }
        if let Some(Err(unfit)) = runsc::on_path().map(|path| runsc::check(&path)) {
            progress(&format!("not using the runsc on PATH: {unfit}"));
        }
        self.produce(self.runsc(), |path| runsc::check(path).is_ok(), runsc::fetch)
    }

    /// Blocks, for a minute or so if it has to build.
    pub fn ensure_base(&self) -> anyhow::Result<PathBuf> {
        self.produce(self.base(), Path::exists, |scratch| {
            progress("building the base template, once; this takes about a minute");
            Ok(base::build(scratch, &|step| progress(&format!("  {step}")))?)
        })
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

pub fn progress(step: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "{step}");
}
