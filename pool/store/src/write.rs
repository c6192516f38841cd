//! Writes a new object. A blocking thread turns the files into packs, while this module uploads the finished ones.

use std::collections::HashSet;
use std::io;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::input::{InputFile, Relation};
use crate::manifest::{self, Manifest};
use crate::pack::{self, PackRef};
use crate::packer::{FinishedPack, Packer};
use crate::{CONCURRENT_TRANSFERS, DataKey, Error, ObjectRef, Store, hex_digest};

/// How many pack indexes are fetched at once. An index is far smaller than its pack.
const CONCURRENT_INDEX_FETCHES: usize = 2 * CONCURRENT_TRANSFERS;

/// Up to this many appended bytes are stored without a look at the parent's pages, which would cost more than it saves.
const SMALL_APPEND_BYTES: u64 = 4 << 20;

/// An object that is to be written.
pub struct NewObject<'a> {
    /// An id of letters, digits and hyphens that was never used before.
    pub id: &'a str,
    /// The org whose key encrypts the object.
    pub org: &'a str,
    pub files: Vec<InputFile>,
    /// Metadata to keep in [`Manifest::about`].
    pub about: serde_json::Value,
    /// An earlier object whose pages are not stored again. The parent must belong to the same org, and its packs must
    /// stay for as long as the new object does.
    pub parent: Option<&'a Manifest>,
    /// Another such object. It only supplies pages.
    pub other_parent: Option<&'a Manifest>,
}

/// What the caller has to record about an object that was written.
#[derive(Debug, Clone)]
pub struct Written {
    pub object: ObjectRef,
    /// The total length of the object's files. A file with holes counts only its pages that are not zeros.
    pub logical_bytes: u64,
    /// How many bytes this object added to the store.
    pub stored_bytes: u64,
    /// The keys of all packs that the object uses, including those that it shares with its parent.
    pub packs: Vec<String>,
}

impl Store {
    /// Writes an object's packs, and then its manifest. Meanwhile it holds about seven packs in memory, and 80 bytes
    /// for each page.
    pub async fn write(&self, new: NewObject<'_>) -> Result<Written, Error> {
        let NewObject { id, org, files, about, parent, other_parent } = new;
        let data_key = self.keys.key_for_writing(org).await?;
        let (pack_sender, pack_receiver) = mpsc::channel(1);
        let mut packer = Packer::new(id, pack_sender);
        if !is_small_append(&files) {
            self.inherit_packs(parent.into_iter().chain(other_parent).collect(), &mut packer).await?;
        }

        // A manifest can be large, so the packer's thread gets a copy only if some file needs it.
        let needs_parent = files.iter().any(|file| file.relation != Relation::Unknown);
        let parent = if needs_parent { parent.cloned() } else { None };
        let packing = tokio::task::spawn_blocking(move || packer.pack(&files, about, parent.as_ref()));
        let pack_bytes = self.upload_packs(pack_receiver, &data_key).await?;
        let (manifest, logical_bytes) = packing.await.map_err(io::Error::from)??;

        let encoded = manifest.encode()?;
        let object = ObjectRef { id: id.into(), digest: hex_digest(&encoded) };
        let stored_bytes = pack_bytes + self.put(&manifest::key(id), encoded, &data_key).await?;

        let packs = manifest.packs.into_iter().map(|pack| pack.key).collect();
        Ok(Written { object, logical_bytes, stored_bytes, packs })
    }

    /// Tells `packer` which pages the parents' packs hold. A pack that is missing, or whose index is damaged, is left
    /// out, so the new object stores its pages again.
    async fn inherit_packs(&self, parents: Vec<&Manifest>, packer: &mut Packer) -> Result<(), Error> {
        let mut fetches = Vec::new();
        let mut seen = HashSet::new();
        for parent in parents {
            for pack in &parent.packs {
                if !parent.excluded_packs.contains(&pack.key) && seen.insert(&pack.key) {
                    fetches.push(self.fetch_index(pack));
                }
            }
        }

        let mut results = stream::iter(fetches).buffered(CONCURRENT_INDEX_FETCHES);
        while let Some(result) = results.next().await {
            let (pack, index_bytes) = match result {
                Ok(fetched) => fetched,
                Err(Error::Missing(_)) => continue,
                Err(error) => return Err(error),
            };
            if let Ok(index) = pack::decode_index(pack, &index_bytes) {
                packer.inherit(pack, index.hashes);
            }
        }
        Ok(())
    }

    /// Fails if a pack that holds pages of the file `name` is missing, or has a damaged index. An object that appends to
    /// such a file would be damaged too.
    pub async fn check_file(&self, manifest: &Manifest, name: &str) -> Result<(), Error> {
        let mut fetches = Vec::new();
        for pack in manifest.packs_of(name) {
            fetches.push(self.fetch_index(pack));
        }
        let mut results = stream::iter(fetches).buffered(CONCURRENT_INDEX_FETCHES);
        while let Some(result) = results.next().await {
            let (pack, index_bytes) = result?;
            pack::decode_index(pack, &index_bytes)?;
        }
        Ok(())
    }

    /// Returns `pack` together with the bytes of its index, which are not verified yet.
    async fn fetch_index<'a>(&self, pack: &'a PackRef) -> Result<(&'a PackRef, Vec<u8>), Error> {
        let length = pack::index_length(pack.pages as usize);
        let index_bytes = self.fetch(&pack.key, length as u64).await?;
        Ok((pack, index_bytes))
    }

    /// Uploads packs until the packer is done, and returns their total size.
    ///
    /// After a failure no more uploads begin, and dropping `receiver` stops the packer. Uploads that have begun still
    /// run to their end, so that none arrives after the caller has deleted the unfinished object.
    async fn upload_packs(&self, mut receiver: mpsc::Receiver<FinishedPack>, data_key: &DataKey) -> Result<u64, Error> {
        let has_failed = AtomicBool::new(false);
        let results: Vec<_> = stream::poll_fn(move |cx| receiver.poll_recv(cx))
            .take_while(|_| std::future::ready(!has_failed.load(Ordering::Relaxed)))
            .map(|pack| self.upload_pack(pack, data_key, &has_failed))
            .buffer_unordered(CONCURRENT_TRANSFERS)
            .collect()
            .await;
        results.into_iter().sum()
    }

    /// Uploads one pack and returns its size. A failure also sets `has_failed`.
    async fn upload_pack(&self, pack: FinishedPack, data_key: &DataKey, has_failed: &AtomicBool) -> Result<u64, Error> {
        self.put(&pack.key, pack.bytes, data_key).await.inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
    }
}

fn is_small_append(files: &[InputFile]) -> bool {
    let is_small = |file: &InputFile| file.content.extents.last().is_none_or(|last| last.end <= SMALL_APPEND_BYTES);
    files.iter().all(|file| file.relation == Relation::Appends && is_small(file))
}
