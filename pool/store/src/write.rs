//! Writes an object.

use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::manifest::{self, PackRef};
use crate::pack;
use crate::packer::Packer;
use crate::{Error, Manifest, ObjectRef, Store, TRANSFERS};

/// A file, and the bytes of it that are not holes, in order.
pub struct Sparse {
    pub path: PathBuf,
    pub extents: Vec<Range<u64>>,
}

/// One file of a new object.
pub struct InputFile {
    pub name: String,
    /// Its holes are zeros.
    pub content: Sparse,
    /// Pages that replace those of `content`. Its holes change nothing.
    pub diff: Option<Sparse>,
    /// Apart from the diff, this is the parent's file of the same name, so `content` need not be read.
    pub follows_parent: bool,
}

pub struct NewObject<'a> {
    /// Letters, digits and hyphens, never used before.
    pub id: &'a str,
    pub files: Vec<InputFile>,
    pub about: serde_json::Value,
    /// Pages in this object's packs are not stored again. Those packs must stay for as long as the new object does,
    /// and must be the same org's.
    pub parent: Option<&'a Manifest>,
}

#[derive(Debug, Clone)]
pub struct Written {
    pub object: ObjectRef,
    /// Its files' lengths; for one with holes, its pages that are not zeros.
    pub logical_bytes: u64,
    /// What this object added to the store.
    pub stored_bytes: u64,
    /// The keys of all that it uses, its parent's included.
    pub packs: Vec<String>,
}

impl Store {
    /// Holds about seven packs in memory, and 80 bytes for each page. The manifest is written last.
    pub async fn write(&self, new: NewObject<'_>) -> Result<Written, Error> {
        let (sealed, mut to_upload) = mpsc::channel(1);
        let mut packer = Packer::new(new.id, sealed);
        let mut inherited = new.parent.map(|parent| parent.packs.clone()).unwrap_or_default();
        inherited.retain(|pack| new.parent.is_some_and(|parent| !parent.shunned.contains(&pack.key)));
        let index = async |pack: PackRef| {
            self.fetch(&pack.key, pack::index_length(pack.pages as usize) as u64).await.map(|start| (pack, start))
        };
        let mut indexes = stream::iter(inherited).map(index).buffered(TRANSFERS * 2);
        while let Some(outcome) = indexes.next().await {
            // What a damaged pack held is stored anew.
            match outcome {
                Ok((pack, start)) => {
                    pack::index(&pack, &start).iter().for_each(|index| packer.inherit(&pack, index.hashes))
                }
                Err(Error::Missing(_)) => {}
                Err(error) => return Err(error),
            }
        }
        let parent = new.parent.filter(|_| new.files.iter().any(|file| file.follows_parent)).cloned();
        let packing = tokio::task::spawn_blocking(move || packer.pack(&new.files, new.about, parent.as_ref()));
        let has_failed = AtomicBool::new(false);
        let upload = async |(key, bytes): (String, Vec<u8>)| {
            let length = bytes.len() as u64;
            self.blobs
                .put(&key, bytes)
                .await
                .map(|()| length)
                .inspect_err(|_| has_failed.store(true, Ordering::Relaxed))
        };
        // Uploads that have begun are seen to their end, so that none lands after the object has been cleared away.
        let sealed = stream::poll_fn(move |cx| to_upload.poll_recv(cx))
            .take_while(|_| std::future::ready(!has_failed.load(Ordering::Relaxed)));
        let uploads: Vec<_> = sealed.map(upload).buffer_unordered(TRANSFERS).collect().await;
        let mut stored_bytes = uploads.into_iter().sum::<io::Result<u64>>()?;
        let (manifest, logical_bytes) = packing.await.map_err(io::Error::from)??;
        let bytes = manifest.encode()?;
        stored_bytes += bytes.len() as u64;
        let object = ObjectRef { id: new.id.into(), digest: blake3::hash(&bytes).to_hex().to_string() };
        self.blobs.put(&manifest::key(new.id), bytes).await?;
        Ok(Written {
            object,
            logical_bytes,
            stored_bytes,
            packs: manifest.packs.into_iter().map(|pack| pack.key).collect(),
        })
    }
}
