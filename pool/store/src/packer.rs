//! Turns files into packs and a manifest. This is the blocking half of a write; `write.rs` uploads what it produces.
//!
//! Pages are matched by their content and not by their position, because pages move from one gVisor image to the next.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};

use tokio::sync::mpsc;

use crate::input::{InputFile, Relation};
use crate::manifest::{self, FileMap, Manifest, Run};
use crate::pack::{self, PackRef, PageHash};
use crate::{FORMAT, PAGE};

const PAGES_PER_READ: usize = 256;
/// The permission bit that lets a file's owner execute it.
const OWNER_EXECUTE: u32 = 0o100;

/// Where one page is stored.
#[derive(Clone, Copy)]
struct PageAddress {
    /// An index into [`Packer::packs`].
    pack: u32,
    slot: u32,
}

/// The addresses of a file's pages, by page number. A page of zeros has no entry.
type PageMap = BTreeMap<u64, PageAddress>;

/// A pack that is ready to be uploaded.
pub(crate) struct FinishedPack {
    pub key: String,
    pub bytes: Vec<u8>,
}

/// Builds the packs and the manifest of one object, storing each distinct page once.
pub(crate) struct Packer {
    object_id: String,
    /// The packs inherited from the parent, and then the packs finished so far.
    packs: Vec<PackRef>,
    /// The address of every page seen so far.
    known_pages: HashMap<PageHash, PageAddress>,
    /// The hashes and the pages of the pack that is being filled. That pack becomes the next entry of `packs`.
    pending_hashes: Vec<PageHash>,
    pending_pages: Vec<u8>,
    uploads: mpsc::Sender<FinishedPack>,
}

impl Packer {
    /// Returns a packer that sends each pack to `uploads` as soon as the pack is finished.
    pub fn new(object_id: &str, uploads: mpsc::Sender<FinishedPack>) -> Self {
        Self {
            object_id: object_id.into(),
            packs: Vec::new(),
            known_pages: HashMap::new(),
            pending_hashes: Vec::new(),
            pending_pages: Vec::new(),
            uploads,
        }
    }

    /// Lets the new object use the pages of one of its parent's packs. `hashes` comes from that pack's index.
    pub fn inherit(&mut self, pack: &PackRef, hashes: &[PageHash]) {
        let pack_number = self.packs.len() as u32;
        self.known_pages.reserve(hashes.len());
        for (slot, hash) in hashes.iter().enumerate() {
            self.known_pages.insert(*hash, PageAddress { pack: pack_number, slot: slot as u32 });
        }
        self.packs.push(pack.clone());
    }

    /// Packs all the files. Returns the manifest, and the object's logical size in bytes. This call blocks.
    pub fn pack(
        mut self,
        inputs: &[InputFile],
        about: serde_json::Value,
        parent: Option<&Manifest>,
    ) -> io::Result<(Manifest, u64)> {
        let mut files = Vec::new();
        let mut logical_bytes = 0;
        if let Some(parent) = parent {
            self.inherit_appended_files(inputs, parent);
        }
        for input in inputs {
            let mut file = self.add_file(input, parent)?;
            logical_bytes += logical_size(input, &file);
            if input.relation == Relation::Appends {
                logical_bytes += self.prepend_parent_file(&mut file, parent)?;
            }
            files.push(file);
        }
        self.finish_pack()?;

        let packs = self.keep_used_packs(&mut files);
        let salt = format!("{:032x}", rand::random::<u128>());
        let manifest = Manifest { format: FORMAT, salt, about, packs, files, excluded_packs: Vec::new() };
        Ok((manifest, logical_bytes))
    }

    /// Returns only the packs that `files` use, and renumbers the runs to match. A pack of the parent that is left out
    /// can be deleted together with the parent.
    fn keep_used_packs(&self, files: &mut [FileMap]) -> Vec<PackRef> {
        let mut used_packs = Vec::new();
        let mut new_numbers = HashMap::new();
        for run in files.iter_mut().flat_map(|file| &mut file.runs) {
            run.pack = *new_numbers.entry(run.pack).or_insert_with(|| {
                used_packs.push(self.packs[run.pack as usize].clone());
                used_packs.len() as u32 - 1
            });
        }
        used_packs
    }

    /// Stores the new pages of one file, and returns the file's entry for the manifest.
    fn add_file(&mut self, input: &InputFile, parent: Option<&Manifest>) -> io::Result<FileMap> {
        let name = &input.name;
        if !manifest::is_valid_file_name(name) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{name:?} cannot name a file")));
        }
        let content = File::open(&input.content.path)?;
        let metadata = content.metadata()?;
        let file_bytes = metadata.len();
        let executable = metadata.permissions().mode() & OWNER_EXECUTE != 0;

        let mut page_map = PageMap::new();
        let pages_to_read = if input.relation == Relation::SameButForDiff
            && let Some(parent) = parent
            && let Some(parent_file) = parent.file(name).filter(|file| file.bytes == file_bytes)
        {
            self.reuse_parent_pages(parent, parent_file, &mut page_map)
        } else {
            input.content.page_ranges()
        };

        // A page that the diff replaces is skipped in the content, so that it is not stored in vain.
        let diff_pages = input.diff.as_ref().map(|diff| diff.page_ranges()).unwrap_or_default();
        self.add_pages(&content, file_bytes, &pages_to_read, &diff_pages, &mut page_map)?;
        if let Some(diff) = &input.diff {
            self.add_pages(&File::open(&diff.path)?, file_bytes, &diff_pages, &[], &mut page_map)?;
        }

        Ok(FileMap { name: name.clone(), bytes: file_bytes, executable, runs: merge_into_runs(page_map) })
    }

    /// Adds the packs of the parent's files that `inputs` append to. Those are needed even if they are underused.
    fn inherit_appended_files(&mut self, inputs: &[InputFile], parent: &Manifest) {
        for input in inputs.iter().filter(|input| input.relation == Relation::Appends) {
            for pack in parent.packs_of(&input.name) {
                if !self.packs.iter().any(|inherited| inherited.key == pack.key) {
                    self.packs.push(pack.clone());
                }
            }
        }
    }

    /// Puts the parent's file of the same name in front of `file`, and returns its length.
    fn prepend_parent_file(&self, file: &mut FileMap, parent: Option<&Manifest>) -> io::Result<u64> {
        let nothing_to_append_to = || io::Error::other(format!("the earlier part of {:?} is gone", file.name));
        let parent = parent.ok_or_else(nothing_to_append_to)?;
        let earlier = parent.file(&file.name).filter(|earlier| earlier.bytes.is_multiple_of(PAGE as u64));
        let earlier = earlier.ok_or_else(nothing_to_append_to)?;

        let pack_numbers = self.pack_numbers();
        let renumber = |run: &Run| Run { pack: pack_numbers[parent.packs[run.pack as usize].key.as_str()], ..*run };
        let shift = |run: &Run| Run { page: run.page + earlier.bytes / PAGE as u64, ..*run };
        file.runs = earlier.runs.iter().map(renumber).chain(file.runs.iter().map(shift)).collect();
        file.bytes += earlier.bytes;
        Ok(earlier.bytes)
    }

    /// Maps the key of each pack to its index in `packs`.
    fn pack_numbers(&self) -> HashMap<&str, u32> {
        self.packs.iter().zip(0..).map(|(pack, number)| (pack.key.as_str(), number)).collect()
    }

    /// Copies the addresses of the pages of `parent_file` into `page_map`. Returns the ranges of pages whose pack was
    /// not inherited, which the caller has to read and store again.
    fn reuse_parent_pages(&self, parent: &Manifest, parent_file: &FileMap, page_map: &mut PageMap) -> Vec<Range<u64>> {
        let pack_numbers = self.pack_numbers();
        let mut not_inherited = Vec::new();
        for run in &parent_file.runs {
            let key = parent.packs[run.pack as usize].key.as_str();
            let Some(&pack) = pack_numbers.get(key) else {
                not_inherited.push(run.pages());
                continue;
            };
            for (page, slot) in run.pages().zip(run.slot..) {
                page_map.insert(page, PageAddress { pack, slot });
            }
        }
        not_inherited
    }

    /// Reads the pages in `ranges` from `file`, stores the new ones, and enters their addresses in `page_map`. Pages
    /// that are also in the sorted ranges `skipped` are left out.
    fn add_pages(
        &mut self,
        file: &File,
        file_bytes: u64,
        ranges: &[Range<u64>],
        skipped: &[Range<u64>],
        page_map: &mut PageMap,
    ) -> io::Result<()> {
        let mut buffer = vec![0; PAGES_PER_READ * PAGE];
        for range in ranges {
            let start = range.start * PAGE as u64;
            let end = file_bytes.min(range.end * PAGE as u64);
            for offset in (start..end).step_by(buffer.len()) {
                let pages = read_pages(file, offset..end, &mut buffer)?;
                let first_page = offset / PAGE as u64;
                for (page, content) in (first_page..).zip(pages.chunks(PAGE)) {
                    if contains_page(skipped, page) {
                        continue;
                    }
                    if content == [0; PAGE] {
                        // Zeros in a diff replace a page that the parent had.
                        page_map.remove(&page);
                    } else {
                        page_map.insert(page, self.store_page(content)?);
                    }
                }
            }
        }
        Ok(())
    }

    /// Returns the address of a page with this content. A page not seen before is added to the pending pack.
    fn store_page(&mut self, content: &[u8]) -> io::Result<PageAddress> {
        let hash = pack::hash_page(content);
        if let Some(&address) = self.known_pages.get(&hash) {
            return Ok(address);
        }

        let address = PageAddress { pack: self.packs.len() as u32, slot: self.pending_hashes.len() as u32 };
        self.known_pages.insert(hash, address);
        self.pending_hashes.push(hash);
        self.pending_pages.extend_from_slice(content);
        if self.pending_hashes.len() == pack::MAX_PAGES {
            self.finish_pack()?;
        }
        Ok(address)
    }

    /// Encodes the pending pack, if it has any page, and sends it off. This waits while the uploads are behind.
    fn finish_pack(&mut self) -> io::Result<()> {
        if self.pending_hashes.is_empty() {
            return Ok(());
        }
        let key = format!("{}/pack-{}", self.object_id, self.packs.len());
        let (pack, bytes) = pack::encode(key.clone(), &self.pending_hashes, &self.pending_pages)?;
        self.packs.push(pack);
        self.pending_hashes.clear();
        self.pending_pages.clear();

        self.uploads.blocking_send(FinishedPack { key, bytes }).map_err(|_| io::Error::other("the write was given up"))
    }
}

/// Reads as much of the range `bytes` as fits into `buffer`, and returns it padded with zeros to whole pages.
fn read_pages<'a>(file: &File, bytes: Range<u64>, buffer: &'a mut [u8]) -> io::Result<&'a [u8]> {
    let length = (bytes.end - bytes.start).min(buffer.len() as u64) as usize;
    let pages = &mut buffer[..length.next_multiple_of(PAGE)];
    file.read_exact_at(&mut pages[..length], bytes.start)?;
    pages[length..].fill(0);
    Ok(pages)
}

fn contains_page(sorted_ranges: &[Range<u64>], page: u64) -> bool {
    let candidate = sorted_ranges.partition_point(|range| range.end <= page);
    sorted_ranges.get(candidate).is_some_and(|range| range.contains(&page))
}

/// Joins pages that are consecutive both in the file and in one pack into runs.
fn merge_into_runs(page_map: PageMap) -> Vec<Run> {
    let mut runs: Vec<Run> = Vec::new();
    for (page, PageAddress { pack, slot }) in page_map {
        if let Some(run) = runs.last_mut()
            && run.pages().end == page
            && run.pack == pack
            && run.slot + run.count == slot
        {
            run.count += 1;
        } else {
            runs.push(Run { page, count: 1, pack, slot });
        }
    }
    runs
}

/// Returns a file's length or, if the file has holes, the size of its pages that are not zeros.
fn logical_size(input: &InputFile, file: &FileMap) -> u64 {
    let has_no_holes = input.content.extents.first() == Some(&(0..file.bytes));
    if has_no_holes {
        return file.bytes;
    }
    file.runs.iter().map(|run| u64::from(run.count) * PAGE as u64).sum()
}
