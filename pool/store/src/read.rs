//! Turns an object back into files.

use std::fs::{self, File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::manifest::{FileMap, PackRef, Run};
use crate::{Error, Manifest, PAGE, Store, TRANSFERS, blocking, pack};

impl Store {
    /// Writes the object's `wanted` files into `folder`, checking every page. Zeros become holes. Damage to pages that
    /// they do not use does no harm. After a failure, `folder` holds rubbish.
    pub async fn read(&self, manifest: &Manifest, folder: &Path, wanted: impl Fn(&str) -> bool) -> Result<(), Error> {
        let mut runs_by_pack: Vec<Vec<(Arc<File>, u64, Run)>> = vec![Vec::new(); manifest.packs.len()];
        for map in manifest.files.iter().filter(|map| wanted(&map.name)) {
            let file = Arc::new(create(folder, map)?);
            for run in &map.runs {
                runs_by_pack[run.pack as usize].push((file.clone(), map.bytes, *run));
            }
        }
        let mut reads = Vec::new();
        for (pack, runs) in manifest.packs.iter().zip(runs_by_pack).filter(|(_, runs)| !runs.is_empty()) {
            reads.push(self.read_pack(pack.clone(), runs));
        }
        stream::iter(reads).buffer_unordered(TRANSFERS).try_collect().await
    }

    /// Fails if one of its packs is missing. It reads none of their pages.
    pub async fn check_presence(&self, manifest: &Manifest) -> Result<(), Error> {
        let looks = manifest.packs.iter().map(async |pack| self.fetch(&pack.key, 1).await.map(drop));
        stream::iter(looks).buffer_unordered(TRANSFERS).try_collect().await
    }

    /// Each run comes with its file, and that file's length.
    async fn read_pack(&self, pack: PackRef, runs: Vec<(Arc<File>, u64, Run)>) -> Result<(), Error> {
        let bytes = self.fetch(&pack.key, pack::MAX_BYTES).await?;
        blocking(move || {
            let mut is_used = vec![false; pack.pages as usize];
            runs.iter().for_each(|(_, _, run)| is_used[run.slot as usize..][..run.count as usize].fill(true));
            let pages = pack::decode(&pack, &bytes, &is_used)?;
            for (file, file_bytes, run) in runs {
                let offset = run.page * PAGE as u64;
                let length = (u64::from(run.count) * PAGE as u64).min(file_bytes - offset);
                file.write_all_at(&pages[run.slot as usize * PAGE..][..length as usize], offset)?;
            }
            Ok(())
        })
        .await
    }
}

fn create(folder: &Path, map: &FileMap) -> std::io::Result<File> {
    let path = folder.join(&map.name);
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    let file =
        OpenOptions::new().write(true).create_new(true).mode(if map.executable { 0o755 } else { 0o644 }).open(path)?;
    file.set_len(map.bytes)?;
    Ok(file)
}
