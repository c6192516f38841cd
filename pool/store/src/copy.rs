//! An object's blobs as they are, for a copy in another store or in a backup.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::{Error, ObjectRef, Store, TRANSFERS, blocking, manifest, pack};

impl Store {
    /// Gives `take` each key and its bytes, once the pages that the object uses in them are checked. `done` has the packs
    /// that it has had already, and gets this object's. Returns the number of bytes.
    pub async fn export(
        &self,
        object: &ObjectRef,
        done: &mut HashSet<String>,
        take: impl AsyncFn(&str, Vec<u8>) -> Result<(), Error>,
    ) -> Result<u64, Error> {
        let manifest = self.manifest(object).await?;
        let mut is_used: Vec<_> = manifest.packs.iter().map(|pack| vec![false; pack.pages as usize]).collect();
        for run in manifest.files.iter().flat_map(|file| &file.runs) {
            is_used[run.pack as usize][run.slot as usize..][..run.count as usize].fill(true);
        }
        let give = async |key: &str, bytes: Vec<u8>| {
            let length = bytes.len() as u64;
            take(key, bytes).await.map(|()| length)
        };
        let new = manifest.packs.into_iter().zip(is_used).filter(|(pack, _)| done.insert(pack.key.clone()));
        let packs = new.collect::<Vec<_>>().into_iter().map(async |(pack, is_used)| {
            let key = pack.key.clone();
            let bytes = self.fetch(&pack.key, pack::MAX_BYTES).await?;
            give(&key, blocking(move || pack::decode(&pack, &bytes, &is_used).map(|_| bytes)).await?).await
        });
        let sizes: Vec<u64> = stream::iter(packs).buffer_unordered(TRANSFERS).try_collect().await?;
        let key = manifest::key(&object.id);
        Ok(sizes.iter().sum::<u64>() + give(&key, self.fetch(&key, manifest::MAX_BYTES).await?).await?)
    }

    /// Writes what `export` gave, and reads it back.
    pub async fn import(&self, key: &str, bytes: Vec<u8>) -> Result<(), Error> {
        self.blobs.put(key, bytes.clone()).await?;
        match self.fetch(key, bytes.len() as u64 + 1).await? == bytes {
            true => Ok(()),
            false => Err(Error::Damaged { key: key.into(), cause: "its copy does not read back the same" }),
        }
    }
}
