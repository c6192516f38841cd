//! Copies objects to another store.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{Error, ObjectRef, Store, TRANSFERS, blocking, manifest, pack};

impl Store {
    /// Reads each blob back, and checks the pages that the object uses in it. `done` has the packs that are there
    /// already, and gets this object's.
    /// Returns the bytes that were written. It can be repeated after a failure.
    pub async fn copy_to(&self, target: &Store, object: &ObjectRef, done: &mut HashSet<String>) -> Result<u64, Error> {
        let manifest = self.manifest(object).await?;
        let mut is_used: Vec<_> = manifest.packs.iter().map(|pack| vec![false; pack.pages as usize]).collect();
        for run in manifest.files.iter().flat_map(|file| &file.runs) {
            is_used[run.pack as usize][run.slot as usize..][..run.count as usize].fill(true);
        }
        let new = manifest.packs.into_iter().zip(is_used).filter(|(pack, _)| done.insert(pack.key.clone()));
        let copies = new.collect::<Vec<_>>().into_iter().map(async |(pack, is_used)| {
            let bytes = self.copy_blob(target, &pack.key, pack::MAX_BYTES).await?;
            blocking(move || pack::decode(&pack, &bytes, &is_used).map(|_| bytes.len() as u64)).await
        });
        let sizes: Vec<u64> = stream::iter(copies).buffer_unordered(TRANSFERS).try_collect().await?;
        let own = self.copy_blob(target, &manifest::key(&object.id), manifest::MAX_BYTES).await?;
        Ok(sizes.iter().sum::<u64>() + own.len() as u64)
    }

    async fn copy_blob(&self, target: &Store, key: &str, at_most: u64) -> Result<Vec<u8>, Error> {
        let bytes = self.fetch(key, at_most).await?;
        target.blobs.put(key, bytes.clone()).await?;
        match target.fetch(key, at_most).await? == bytes {
            true => Ok(bytes),
            false => Err(Error::Damaged { key: key.into(), cause: "its copy does not read back the same" }),
        }
    }
}
