//! Copies an object's blobs unchanged, into another store or into a backup.

use std::collections::HashSet;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::manifest;
use crate::pack::{self, PackRef};
use crate::{CONCURRENT_TRANSFERS, Error, ObjectRef, Store, blocking};

impl Store {
    /// Calls `write_blob` with the key and bytes of each of an object's packs, and then of its manifest. Returns the
    /// number of bytes passed on. The pages that the object uses are verified first.
    ///
    /// Packs whose keys are in `exported_packs` are skipped and the others are added to it, so a pack that several
    /// objects share is exported once.
    pub async fn export(
        &self,
        object: &ObjectRef,
        exported_packs: &mut HashSet<String>,
        write_blob: impl AsyncFn(&str, Vec<u8>) -> Result<(), Error>,
    ) -> Result<u64, Error> {
        let manifest = self.manifest(object).await?;
        let used_slots = manifest.used_slots();

        let mut exports = Vec::new();
        for (pack, is_used) in manifest.packs.into_iter().zip(used_slots) {
            if exported_packs.insert(pack.key.clone()) {
                exports.push(self.export_pack(pack, is_used, &write_blob));
            }
        }
        let pack_sizes: Vec<u64> = stream::iter(exports).buffer_unordered(CONCURRENT_TRANSFERS).try_collect().await?;

        let manifest_key = manifest::key(&object.id);
        let manifest_bytes = self.fetch_stored(&manifest_key, manifest::MAX_BYTES).await?;
        let manifest_size = manifest_bytes.len() as u64;
        write_blob(&manifest_key, manifest_bytes).await?;
        Ok(pack_sizes.iter().sum::<u64>() + manifest_size)
    }

    /// Verifies the used pages of one pack, passes the pack to `write_blob`, and returns its size.
    async fn export_pack(
        &self,
        pack: PackRef,
        is_used: Vec<bool>,
        write_blob: &impl AsyncFn(&str, Vec<u8>) -> Result<(), Error>,
    ) -> Result<u64, Error> {
        let key = pack.key.clone();
        let bytes = self.fetch_stored(&key, pack::MAX_BYTES).await?;
        let decrypted = self.decrypt(&key, bytes.clone(), pack::MAX_BYTES).await?;
        blocking(move || pack::decode(&pack, &decrypted, &is_used)).await?;

        let size = bytes.len() as u64;
        write_blob(&key, bytes).await?;
        Ok(size)
    }

    /// Writes a blob that `export` produced, and reads it back to verify the copy.
    pub async fn import(&self, key: &str, bytes: Vec<u8>) -> Result<(), Error> {
        self.blobs.put(key, bytes.clone()).await?;

        // Asking for more bytes also catches a copy that is too long.
        let copy = self.fetch_stored(key, bytes.len() as u64 + 1).await?;
        if copy != bytes {
            return Err(Error::damaged(key, "its copy does not read back the same"));
        }
        Ok(())
    }
}
