//! What live sandboxes have mounted or run from: roots, code and toolkits. A sandbox outlives the server, so these are
//! not in the cache. They are not synced either, and are trusted only until the machine goes down, as sandboxes are.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use hearth_pool::Pinned;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::Scratch;
use crate::data_dir;
use crate::error::Result;

const BOOT_STAMP: &str = "boot-id";
const ROOT: &str = "root-";

pub fn root_name(release: &str) -> String {
    format!("{ROOT}{release}")
}

struct Layer {
    place: PathBuf,
    is_made: OnceCell<()>,
    /// A release's is large and slow to unpack, so it stays for as long as the release does.
    stays: AtomicBool,
}

impl AsRef<Path> for Layer {
    fn as_ref(&self) -> &Path {
        &self.place
    }
}

pub struct Layers {
    pub(super) folder: PathBuf,
    known: Mutex<HashMap<String, Arc<Layer>>>,
}

impl Layers {
    /// Of what an earlier server unpacked for this runtime, keeps those `in_use`. Blocks.
    pub fn open(folder: PathBuf, in_use: &[String], runtime: &str) -> io::Result<Self> {
        let boot = [fs::read("/proc/sys/kernel/random/boot_id")?, runtime.into()].concat();
        if fs::read(folder.join(BOOT_STAMP)).ok().as_ref() != Some(&boot) {
            data_dir::renew_folder(&folder)?;
            fs::write(folder.join(BOOT_STAMP), boot)?;
        }
        for entry in fs::read_dir(&folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name != BOOT_STAMP && !in_use.contains(&name) {
                fs::remove_dir_all(folder.join(name))?;
            }
        }
        Ok(Self { folder, known: Mutex::default() })
    }

    /// A place beside the layers that does not exist yet, so that a rename can make it one.
    pub fn stage(&self) -> Scratch {
        Scratch::at(self.folder.join(hearth_model::new_id("staged")))
    }

    fn layer(&self, name: &str, stays: bool) -> Arc<Layer> {
        let new = || Arc::new(Layer { place: self.folder.join(name), is_made: OnceCell::new(), stays: stays.into() });
        let mut known = self.known.lock();
        let layer = known.entry(name.into()).or_insert_with(new);
        layer.stays.store(stays, Ordering::Relaxed);
        layer.clone()
    }

    pub async fn get_root<F: Future<Output = Result<Scratch>>>(
        &self,
        release: &str,
        make: impl FnOnce() -> F,
    ) -> Result<Pinned> {
        self.get(&root_name(release), make).await
    }

    /// For a release that is gone, or never came to be.
    pub fn doubt_root(&self, release: &str) {
        self.layer(&root_name(release), false);
    }

    /// For releases that another host has collected.
    pub fn doubt_roots_but(&self, releases: &[String]) {
        let is_gone = |name: &str| name.strip_prefix(ROOT).is_some_and(|id| !releases.iter().any(|kept| kept == id));
        let known = self.known.lock();
        known.iter().filter(|(name, _)| is_gone(name)).for_each(|(_, it)| it.stays.store(false, Ordering::Relaxed));
    }

    /// `make` fills a place from `stage`. Those who ask at once share one making.
    pub async fn get<F: Future<Output = Result<Scratch>>>(
        &self,
        name: &str,
        make: impl FnOnce() -> F,
    ) -> Result<Pinned> {
        let layer = self.layer(name, name.starts_with(ROOT));
        let fill = async || match layer.place.exists() {
            true => Result::Ok(()),
            false => Ok(fs::rename(&*make().await?, &layer.place)?),
        };
        layer.is_made.get_or_try_init(fill).await?;
        Ok(layer)
    }

    /// Removes those that nothing holds.
    pub fn prune(&self) {
        self.known.lock().retain(|_, layer| {
            let stays = layer.stays.load(Ordering::Relaxed) || Arc::strong_count(layer) > 1;
            if !stays {
                let _ = fs::rename(&layer.place, &*self.stage());
            }
            stays
        });
    }
}
