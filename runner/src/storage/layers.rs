//! What live sandboxes have mounted or run from: roots, code and toolkits. A sandbox outlives the server, so these are
//! not in the cache. They are not synced either, and are trusted only until the machine goes down, as sandboxes are.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use hearth_pool::Pinned;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use super::Scratch;
use crate::data_dir;
use crate::error::Result;

const BOOT_STAMP: &str = "boot-id";
/// A root is large and slow to unpack, so it stays even while unused.
pub const ROOT: &str = "root-";

struct Layer {
    place: PathBuf,
    is_made: OnceCell<()>,
}

impl AsRef<Path> for Layer {
    fn as_ref(&self) -> &Path {
        &self.place
    }
}

pub struct Layers {
    folder: PathBuf,
    known: Mutex<HashMap<String, Arc<Layer>>>,
}

impl Layers {
    /// Of what an earlier server unpacked for this runtime, keeps roots and those `in_use`. Blocks.
    pub fn open(folder: PathBuf, in_use: &[String], runtime: &str) -> io::Result<Self> {
        let boot = [fs::read("/proc/sys/kernel/random/boot_id")?, runtime.into()].concat();
        if fs::read(folder.join(BOOT_STAMP)).ok().as_ref() != Some(&boot) {
            data_dir::renew_folder(&folder)?;
            fs::write(folder.join(BOOT_STAMP), boot)?;
        }
        for entry in fs::read_dir(&folder)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            if name != BOOT_STAMP && !name.starts_with(ROOT) && !in_use.contains(&name) {
                fs::remove_dir_all(folder.join(name))?;
            }
        }
        Ok(Self { folder, known: Mutex::default() })
    }

    /// A place beside the layers that does not exist yet, so that a rename can make it one.
    pub fn stage(&self) -> Scratch {
        Scratch(self.folder.join(crate::new_id("staged")))
    }

    /// `make` fills a place from `stage`. Those who ask at once share one making.
    pub async fn get<F: Future<Output = Result<Scratch>>>(
        &self,
        name: &str,
        make: impl FnOnce() -> F,
    ) -> Result<Pinned> {
        let new = || Arc::new(Layer { place: self.folder.join(name), is_made: OnceCell::new() });
        let layer = self.known.lock().entry(name.into()).or_insert_with(new).clone();
        let fill = async || match layer.place.exists() {
            true => Result::Ok(()),
            false => Ok(fs::rename(&*make().await?, &layer.place)?),
        };
        layer.is_made.get_or_try_init(fill).await?;
        Ok(layer)
    }

    /// Removes those that nothing holds.
    pub fn prune(&self) {
        self.known.lock().retain(|name, layer| {
            let stays = name.starts_with(ROOT) || Arc::strong_count(layer) > 1;
            if !stays {
                let _ = fs::rename(&layer.place, &*self.stage());
            }
            stays
        });
    }
}
