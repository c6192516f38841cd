//! Writes an object. Pages are matched by content, because a gVisor image moves them about.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufReader, Read};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};

use futures_util::{StreamExt, stream};
use tokio::sync::mpsc;

use crate::manifest::{self, FileMap, PackRef, Run};
use crate::pack::{self, PageHash};
use crate::{Error, FORMAT, Manifest, ObjectRef, PAGE, Store, TRANSFERS};

pub struct NewObject<'a> {
    /// Letters, digits and hyphens, never used before.
    pub id: &'a str,
    /// Each file's name in the object, and where it is now.
    pub files: Vec<(String, PathBuf)>,
    pub about: serde_json::Value,
    /// Pages in this object's packs are not stored again. Those packs must stay for as long as the new object does,
    /// and must be the same org's.
    pub parent: Option<&'a Manifest>,
}

#[derive(Debug, Clone)]
pub struct Written {
    pub object: ObjectRef,
    pub logical_bytes: u64,
    /// What this object added to the store.
    pub stored_bytes: u64,
    /// The keys of all that it uses, its parent's included.
    pub packs: Vec<String>,
}

impl Store {
    /// Holds about seven packs in memory, and 50 bytes for each distinct page. The manifest is written last.
    pub async fn write(&self, new: NewObject<'_>) -> Result<Written, Error> {
        let (sealed, mut to_upload) = mpsc::channel(1);
        let mut packer = Packer {
            id: new.id.into(),
            packs: Vec::new(),
            known: HashMap::new(),
            hashes: Vec::new(),
            pages: Vec::new(),
            sealed,
        };
        let inherited = new.parent.map(|parent| parent.packs.clone()).unwrap_or_default();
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
        let packing = tokio::task::spawn_blocking(move || packer.pack(new.files, new.about));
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
        let manifest = packing.await.map_err(io::Error::from)??;
        let bytes = manifest.encode()?;
        stored_bytes += bytes.len() as u64;
        let object = ObjectRef { id: new.id.into(), digest: blake3::hash(&bytes).to_hex().to_string() };
        self.blobs.put(&manifest::key(new.id), bytes).await?;
        let logical_bytes = manifest.files.iter().map(|file| file.bytes).sum();
        Ok(Written {
            object,
            logical_bytes,
            stored_bytes,
            packs: manifest.packs.into_iter().map(|pack| pack.key).collect(),
        })
    }
}

struct Packer {
    id: String,
    packs: Vec<PackRef>,
    /// The pack and slot of each page seen so far.
    known: HashMap<PageHash, (u32, u32)>,
    /// The pack being filled, which will be `packs[packs.len()]`.
    hashes: Vec<PageHash>,
    pages: Vec<u8>,
    sealed: mpsc::Sender<(String, Vec<u8>)>,
}

impl Packer {
    fn inherit(&mut self, pack: &PackRef, hashes: &[PageHash]) {
        let number = self.packs.len() as u32;
        self.known.extend(hashes.iter().zip(0..).map(|(hash, slot)| (*hash, (number, slot))));
        self.packs.push(pack.clone());
    }

    fn pack(mut self, sources: Vec<(String, PathBuf)>, about: serde_json::Value) -> io::Result<Manifest> {
        let files = sources.into_iter().map(|(name, path)| self.add_file(name, File::open(path)?));
        let mut files = files.collect::<io::Result<Vec<_>>>()?;
        self.seal()?;
        // Only packs that are used are listed, so that the parent's others can go.
        let (mut packs, mut numbers) = (Vec::new(), HashMap::new());
        for run in files.iter_mut().flat_map(|file| &mut file.runs) {
            run.pack = *numbers.entry(run.pack).or_insert_with(|| {
                packs.push(self.packs[run.pack as usize].clone());
                packs.len() as u32 - 1
            });
        }
        Ok(Manifest { format: FORMAT, about, packs, files })
    }

    fn add_file(&mut self, name: String, file: File) -> io::Result<FileMap> {
        if !manifest::is_file_name(&name) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{name:?} cannot name a file")));
        }
        let metadata = file.metadata()?;
        let mut map = FileMap {
            name,
            bytes: metadata.len(),
            executable: metadata.permissions().mode() & 0o100 != 0,
            runs: vec![],
        };
        let mut file = BufReader::with_capacity(1 << 20, file);
        let mut content = [0; PAGE];
        for page in 0..map.bytes.div_ceil(PAGE as u64) {
            let (filled, padding) = content.split_at_mut((map.bytes - page * PAGE as u64).min(PAGE as u64) as usize);
            file.read_exact(filled)?;
            padding.fill(0);
            if content == [0; PAGE] {
                continue;
            }
            let (pack, slot) = self.place(&content)?;
            match map.runs.last_mut() {
                Some(run)
                    if (run.page + u64::from(run.count), run.pack, run.slot + run.count) == (page, pack, slot) =>
                {
                    run.count += 1;
                }
                _ => map.runs.push(Run { page, count: 1, pack, slot }),
            }
        }
        Ok(map)
    }

    fn place(&mut self, page: &[u8]) -> io::Result<(u32, u32)> {
        let hash = pack::hash(page);
        if let Some(&place) = self.known.get(&hash) {
            return Ok(place);
        }
        let place = (self.packs.len() as u32, self.hashes.len() as u32);
        self.known.insert(hash, place);
        self.hashes.push(hash);
        self.pages.extend_from_slice(page);
        if self.hashes.len() == pack::MAX_PAGES {
            self.seal()?;
        }
        Ok(place)
    }

    fn seal(&mut self) -> io::Result<()> {
        if self.hashes.is_empty() {
            return Ok(());
        }
        let key = format!("{}/pack-{}", self.id, self.packs.len());
        let (pack, bytes) = pack::encode(key.clone(), &self.hashes, &self.pages)?;
        self.packs.push(pack);
        self.hashes.clear();
        self.pages.clear();
        self.sealed.blocking_send((key, bytes)).map_err(|_| io::Error::other("the write was given up"))
    }
}
