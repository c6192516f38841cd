//! A manifest: zstd-compressed JSON that says where each page of an object's files lies.

use std::io::{self, Read};

use serde::{Deserialize, Serialize};

use crate::{Error, ObjectRef, PAGE, Store, pack};

/// The version of the manifest and pack formats.
pub const FORMAT: u32 = 1;
pub(crate) const MAX_BYTES: u64 = 256 << 20;
const MAX_JSON_BYTES: u64 = 1 << 30;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub(crate) format: u32,
    /// Whatever the writer wants to know before it uses the files.
    pub about: serde_json::Value,
    pub(crate) packs: Vec<PackRef>,
    pub(crate) files: Vec<FileMap>,
    /// The keys of the packs that a child must not use.
    #[serde(skip)]
    pub(crate) shunned: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct PackRef {
    pub key: String,
    pub pages: u32,
    pub index_digest: String,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileMap {
    pub name: String,
    pub bytes: u64,
    pub executable: bool,
    /// Pages that no run covers are zeros.
    pub runs: Vec<Run>,
}

/// `count` pages of a file from `page` on are those of `packs[pack]` from `slot` on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub page: u64,
    pub count: u32,
    pub pack: u32,
    pub slot: u32,
}

pub(crate) fn key(id: &str) -> String {
    format!("{id}/manifest")
}

impl Manifest {
    /// As a parent, it then no longer offers the packs of which it uses under a quarter, unless `is_shared`. A child
    /// stores what it needs of those anew, and they can go when the parent does.
    pub fn shun_sparse_packs(&mut self, is_shared: impl Fn(&str) -> bool) {
        let mut used = vec![0; self.packs.len()];
        for run in self.files.iter().flat_map(|file| &file.runs) {
            used[run.pack as usize] += u64::from(run.count);
        }
        let sparse = self.packs.iter().zip(used).filter(|(pack, used)| used * 4 < u64::from(pack.pages));
        self.shunned = sparse.map(|(pack, _)| pack.key.clone()).filter(|key| !is_shared(key)).collect();
    }

    pub(crate) fn encode(&self) -> io::Result<Vec<u8>> {
        zstd::encode_all(&serde_json::to_vec(self)?[..], 3)
    }

    pub(crate) fn decode(key: &str, bytes: &[u8]) -> Result<Self, Error> {
        #[derive(Deserialize)]
        struct AnyFormat {
            format: u32,
        }
        let damaged = |cause| Error::Damaged { key: key.into(), cause };
        let mut json = Vec::new();
        let unpack = zstd::Decoder::new(bytes).and_then(|decoder| decoder.take(MAX_JSON_BYTES).read_to_end(&mut json));
        unpack.map_err(|_| damaged("it cannot be unpacked"))?;
        match serde_json::from_slice(&json).map_err(|_| damaged("it is not a manifest"))? {
            AnyFormat { format: FORMAT } => {}
            AnyFormat { format } => return Err(Error::Format { key: key.into(), found: format }),
        }
        let manifest: Self = serde_json::from_slice(&json).map_err(|_| damaged("it is not a manifest"))?;
        if manifest.is_sound() { Ok(manifest) } else { Err(damaged("it points outside its packs or files")) }
    }

    fn is_sound(&self) -> bool {
        let run_fits = |file: &FileMap, run: &Run| {
            let slots = self.packs.get(run.pack as usize).map_or(0, |pack| u64::from(pack.pages));
            let count = u64::from(run.count);
            count > 0
                && u64::from(run.slot) + count <= slots
                && run.page.saturating_add(count) <= file.bytes.div_ceil(PAGE as u64)
        };
        self.packs.iter().all(|pack| pack.pages as usize <= pack::MAX_PAGES)
            && self.files.iter().all(|file| is_file_name(&file.name) && file.runs.iter().all(|run| run_fits(file, run)))
    }
}

/// A relative path that stays in its folder.
pub(crate) fn is_file_name(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

impl Store {
    pub async fn manifest(&self, object: &ObjectRef) -> Result<Manifest, Error> {
        let key = key(&object.id);
        let bytes = self.fetch(&key, MAX_BYTES).await?;
        if blake3::hash(&bytes).to_hex().as_str() != object.digest {
            return Err(Error::Damaged { key, cause: "it does not match its hash" });
        }
        crate::blocking(move || Manifest::decode(&key, &bytes)).await
    }
}
