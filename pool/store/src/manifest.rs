//! Defines the manifest, which says in which pack each page of an object's files is stored.
//!
//! A manifest is stored as zstd-compressed JSON, so the field names in this file are part of the stored format.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::pack::{self, PackRef};
use crate::{Error, FORMAT, PAGE};

/// The largest manifest that is read, as it is stored.
pub(crate) const MAX_BYTES: u64 = 256 << 20;
/// The largest manifest that is read, after decompression.
const MAX_JSON_BYTES: u64 = 1 << 30;
const COMPRESSION_LEVEL: i32 = 3;
/// A pack is underused if a manifest uses fewer than one in this many of its pages.
const UNDERUSED_RATIO: u64 = 4;

/// The table of contents of an object.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub(crate) format: u32,
    /// A random text. Without it, the manifest's digest in the database could confirm a guess of the object's content.
    #[serde(default)]
    pub(crate) salt: String,
    /// Metadata that the object's writer chose. It can be read without fetching any pack.
    pub about: serde_json::Value,
    pub(crate) packs: Vec<PackRef>,
    pub(crate) files: Vec<FileMap>,
    /// The keys of the packs that a child of this object must not use.
    #[serde(skip)]
    pub(crate) excluded_packs: Vec<String>,
}

/// One file of an object, and where its pages are stored.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileMap {
    pub name: String,
    /// The file's length.
    pub bytes: u64,
    pub executable: bool,
    /// The stored parts of the file. Pages that no run covers are zeros.
    pub runs: Vec<Run>,
}

/// Consecutive pages of a file that are stored in consecutive slots of one pack.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Run {
    /// The number of the first page within the file.
    pub page: u64,
    pub count: u32,
    /// An index into [`Manifest::packs`].
    pub pack: u32,
    /// The position of the first page within the pack.
    pub slot: u32,
}

impl Run {
    /// Returns the page numbers that the run covers in its file.
    pub fn pages(&self) -> Range<u64> {
        self.page..self.page + u64::from(self.count)
    }

    /// Returns the slots that the run occupies in its pack.
    pub fn slots(&self) -> Range<usize> {
        self.slot as usize..self.slot as usize + self.count as usize
    }
}

/// The one field that a manifest of any format has.
#[derive(Deserialize)]
struct FormatOnly {
    format: u32,
}

/// Returns the key of the manifest of the object `id`.
pub(crate) fn key(id: &str) -> String {
    format!("{id}/manifest")
}

/// Returns whether `name` is a relative path that cannot lead out of its folder.
pub(crate) fn is_valid_file_name(name: &str) -> bool {
    name.split('/').all(|part| !matches!(part, "" | "." | ".."))
}

impl Manifest {
    /// Keeps a child of this object from using the packs of which this object uses less than a quarter.
    ///
    /// The child stores the pages that it needs from those packs again, so the packs can be deleted together with this
    /// object. A pack for whose key `is_shared` returns true would stay anyway, and is not excluded.
    pub fn exclude_underused_packs(&mut self, is_shared: impl Fn(&str) -> bool) {
        let mut used_pages = vec![0; self.packs.len()];
        for run in self.runs() {
            used_pages[run.pack as usize] += u64::from(run.count);
        }

        self.excluded_packs.clear();
        for (pack, used_pages) in self.packs.iter().zip(used_pages) {
            let is_underused = used_pages * UNDERUSED_RATIO < u64::from(pack.pages);
            if is_underused && !is_shared(&pack.key) {
                self.excluded_packs.push(pack.key.clone());
            }
        }
    }

    /// Returns the length of one of the object's files, if it has a file of that name.
    pub fn file_bytes(&self, name: &str) -> Option<u64> {
        self.file(name).map(|file| file.bytes)
    }

    pub(crate) fn file(&self, name: &str) -> Option<&FileMap> {
        self.files.iter().find(|file| file.name == name)
    }

    /// Returns the packs that hold the pages of one file.
    pub(crate) fn packs_of(&self, name: &str) -> Vec<&PackRef> {
        let runs = self.file(name).into_iter().flat_map(|file| &file.runs);
        let numbers: BTreeSet<u32> = runs.map(|run| run.pack).collect();
        numbers.into_iter().map(|number| &self.packs[number as usize]).collect()
    }

    /// Returns, for each pack, which of its slots the object uses.
    pub(crate) fn used_slots(&self) -> Vec<Vec<bool>> {
        let mut used_slots: Vec<_> = self.packs.iter().map(|pack| vec![false; pack.pages as usize]).collect();
        for run in self.runs() {
            used_slots[run.pack as usize][run.slots()].fill(true);
        }
        used_slots
    }

    fn runs(&self) -> impl Iterator<Item = &Run> {
        self.files.iter().flat_map(|file| &file.runs)
    }

    pub(crate) fn encode(&self) -> io::Result<Vec<u8>> {
        let json = serde_json::to_vec(self)?;
        zstd::encode_all(json.as_slice(), COMPRESSION_LEVEL)
    }

    /// Parses and validates the stored manifest `key`. The runs of the result can index its packs without more checks.
    pub(crate) fn decode(key: &str, bytes: &[u8]) -> Result<Self, Error> {
        let json = decompress(bytes).map_err(|_| Error::damaged(key, "it cannot be unpacked"))?;
        let not_a_manifest = |_| Error::damaged(key, "it is not a manifest");

        // The format is read alone first, so that a newer manifest is not mistaken for a damaged one.
        let FormatOnly { format } = serde_json::from_slice(&json).map_err(not_a_manifest)?;
        if format != FORMAT {
            return Err(Error::Format { key: key.into(), found: format });
        }

        let manifest: Self = serde_json::from_slice(&json).map_err(not_a_manifest)?;
        if !manifest.is_valid() {
            return Err(Error::damaged(key, "it points outside its packs or files"));
        }
        Ok(manifest)
    }

    fn is_valid(&self) -> bool {
        self.packs.iter().all(|pack| pack.pages as usize <= pack::MAX_PAGES)
            && self.files.iter().all(|file| self.is_valid_file(file))
    }

    fn is_valid_file(&self, file: &FileMap) -> bool {
        is_valid_file_name(&file.name) && file.runs.iter().all(|run| self.is_valid_run(file, run))
    }

    fn is_valid_run(&self, file: &FileMap, run: &Run) -> bool {
        let Some(pack) = self.packs.get(run.pack as usize) else { return false };
        let count = u64::from(run.count);
        let fits_pack = u64::from(run.slot) + count <= u64::from(pack.pages);
        let fits_file = run.page.saturating_add(count) <= file.bytes.div_ceil(PAGE as u64);
        count > 0 && fits_pack && fits_file
    }
}

/// Decompresses a manifest. JSON beyond `MAX_JSON_BYTES` is cut off, so such a manifest then fails to parse.
fn decompress(bytes: &[u8]) -> io::Result<Vec<u8>> {
    let mut json = Vec::new();
    zstd::Decoder::new(bytes)?.take(MAX_JSON_BYTES).read_to_end(&mut json)?;
    Ok(json)
}
