//! The unpacked folders that live sandboxes mount or run from: releases, functions' code, and toolkits.
//!
//! A sandbox can outlive the server, so these are not in the cache folder, which each start clears. They are not synced
//! to the disk either. Like the sandboxes themselves, they are trusted only until the machine goes down.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{fs, io};

use hearth_pool::Pinned;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::scratch::Scratch;
use crate::data_dir;
use crate::error::Result;

/// The file that says during which boot, and for which runtime, the layers were unpacked.
const STAMP_FILE: &str = "boot-id";
const RELEASE_PREFIX: &str = "root-";

pub fn release_layer_name(release: &str) -> String {
    format!("{RELEASE_PREFIX}{release}")
}

pub fn toolkit_layer_name(toolkit: &str) -> String {
    format!("toolkit-{toolkit}")
}

struct Layer {
    path: PathBuf,
    is_unpacked: OnceCell<()>,
    /// A release's layer is large and slow to unpack, so it stays for as long as the release exists, even when no
    /// sandbox uses it.
    is_pinned: AtomicBool,
}

impl AsRef<Path> for Layer {
    fn as_ref(&self) -> &Path {
        &self.path
    }
}

/// The unpacked folders on this host, by name.
pub struct Layers {
    folder: PathBuf,
    by_name: Mutex<HashMap<String, Arc<Layer>>>,
}

impl Layers {
    /// Removes all layers that an earlier server unpacked, except those named in `in_use`. After a reboot or a change
    /// of runtime, it removes those too. This function blocks.
    pub fn open(folder: PathBuf, in_use: &[String], runtime: &str) -> io::Result<Self> {
        let stamp = [fs::read("/proc/sys/kernel/random/boot_id")?, runtime.into()].concat();
        if !fs::read(folder.join(STAMP_FILE)).is_ok_and(|found| found == stamp) {
            data_dir::renew_folder(&folder)?;
            fs::write(folder.join(STAMP_FILE), stamp)?;
        }
        for entry in fs::read_dir(&folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name != STAMP_FILE && !in_use.contains(&name) {
                fs::remove_dir_all(folder.join(name))?;
            }
        }
        Ok(Self { folder, by_name: Mutex::default() })
    }

    /// Returns an unused path beside the layers. A folder that is made there can become a layer by one rename.
    pub fn stage(&self) -> Scratch {
        Scratch::at(self.folder.join(hearth_model::new_id("staged")))
    }

    /// Returns a layer. If it is not on the disk, `make` is called to fill a folder from [`Self::stage`]. Callers that
    /// ask at once share one such call.
    pub async fn get<F: Future<Output = Result<Scratch>>>(
        &self,
        name: &str,
        make: impl FnOnce() -> F,
    ) -> Result<Pinned> {
        let is_pinned = name.starts_with(RELEASE_PREFIX);
        let layer = self.entry(name, is_pinned);
        let unpack = async || {
            if !layer.path.exists() {
                let staged = make().await?;
                fs::rename(&*staged, &layer.path)?;
            }
            Result::Ok(())
        };
        layer.is_unpacked.get_or_try_init(unpack).await?;
        Ok(layer)
    }

    pub async fn get_release<F: Future<Output = Result<Scratch>>>(
        &self,
        id: &str,
        make: impl FnOnce() -> F,
    ) -> Result<Pinned> {
        self.get(&release_layer_name(id), make).await
    }

    pub async fn get_toolkit<F: Future<Output = Result<Scratch>>>(
        &self,
        id: &str,
        make: impl FnOnce() -> F,
    ) -> Result<Pinned> {
        self.get(&toolkit_layer_name(id), make).await
    }

    /// Lets `prune` remove the layer of a release that has been deleted, or that was never committed.
    pub fn unpin_release(&self, id: &str) {
        let is_pinned = false;
        self.entry(&release_layer_name(id), is_pinned);
    }

    /// Unpins the layers of all releases but those that still exist, as another host may have deleted some.
    pub fn unpin_releases_except(&self, existing: &[String]) {
        for (name, layer) in self.by_name.lock().iter() {
            if let Some(id) = name.strip_prefix(RELEASE_PREFIX)
                && !existing.iter().any(|release| release == id)
            {
                layer.is_pinned.store(false, Ordering::Relaxed);
            }
        }
    }

    /// Removes the layers that are not pinned, and that nothing holds.
    pub fn prune(&self) {
        self.by_name.lock().retain(|_, layer| {
            let is_needed = layer.is_pinned.load(Ordering::Relaxed) || Arc::strong_count(layer) > 1;
            if !is_needed {
                // The rename frees the name at once, and dropping the staged folder removes it in the background.
                let _ = fs::rename(&layer.path, &*self.stage());
            }
            is_needed
        });
    }

    /// Returns the layer's entry, which is added if it is new, and sets whether it is pinned.
    fn entry(&self, name: &str, is_pinned: bool) -> Arc<Layer> {
        let new_layer = || {
            Arc::new(Layer { path: self.folder.join(name), is_unpacked: OnceCell::new(), is_pinned: is_pinned.into() })
        };
        let mut by_name = self.by_name.lock();
        let layer = by_name.entry(name.into()).or_insert_with(new_layer);
        layer.is_pinned.store(is_pinned, Ordering::Relaxed);
        layer.clone()
    }
}

#[cfg(test)]
mod tests {
    use tempfile::TempDir;

    use super::*;

    async fn add(layers: &Layers, name: &str) -> Pinned {
        let make = async || {
            let staged = layers.stage();
            fs::create_dir(&staged)?;
            Ok(staged)
        };
        layers.get(name, make).await.unwrap()
    }

    fn open(folder: &TempDir) -> Layers {
        Layers::open(folder.path().into(), &["code-1".into()], "gvisor").unwrap()
    }

    #[tokio::test]
    async fn a_layer_stays_until_nothing_holds_it() {
        let folder = TempDir::new().unwrap();
        let layers = open(&folder);
        let held = add(&layers, "code-1").await;
        layers.prune();
        assert!(folder.path().join("code-1").exists());
        drop(held);
        layers.prune();
        assert!(!folder.path().join("code-1").exists());
    }

    #[tokio::test]
    async fn an_unused_release_stays_until_it_is_unpinned() {
        let folder = TempDir::new().unwrap();
        let layers = open(&folder);
        add(&layers, "root-a").await;
        layers.prune();
        assert!(folder.path().join("root-a").exists());
        layers.unpin_releases_except(&[]);
        layers.prune();
        assert!(!folder.path().join("root-a").exists());
    }

    #[tokio::test]
    async fn a_change_of_runtime_removes_even_the_layers_in_use() {
        let folder = TempDir::new().unwrap();
        add(&open(&folder), "code-1").await;
        open(&folder);
        assert!(folder.path().join("code-1").exists());
        Layers::open(folder.path().into(), &["code-1".into()], "firecracker").unwrap();
        assert!(!folder.path().join("code-1").exists());
    }
}
