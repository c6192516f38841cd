//! Turns files into packs and a manifest. Pages are matched by content, because a gVisor image moves them about.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, PermissionsExt};

use tokio::sync::mpsc;

use crate::manifest::{self, FileMap, PackRef, Run};
use crate::pack::{self, PageHash};
use crate::{FORMAT, InputFile, Manifest, PAGE, Sparse};

const PAGES_AT_ONCE: usize = 256;

/// The pack and slot of each page of a file that is not zeros.
type Places = BTreeMap<u64, (u32, u32)>;

impl Sparse {
    fn pages(&self) -> Vec<Range<u64>> {
        self.extents.iter().map(|bytes| bytes.start / PAGE as u64..bytes.end.div_ceil(PAGE as u64)).collect()
    }
}

pub(crate) struct Packer {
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
    pub fn new(id: &str, sealed: mpsc::Sender<(String, Vec<u8>)>) -> Self {
        Self { id: id.into(), packs: Vec::new(), known: HashMap::new(), hashes: Vec::new(), pages: Vec::new(), sealed }
    }

    pub fn inherit(&mut self, pack: &PackRef, hashes: &[PageHash]) {
        let number = self.packs.len() as u32;
        self.known.extend(hashes.iter().zip(0..).map(|(hash, slot)| (*hash, (number, slot))));
        self.packs.push(pack.clone());
    }

    /// Also gives the object's logical size.
    pub fn pack(
        mut self,
        sources: &[InputFile],
        about: serde_json::Value,
        parent: Option<&Manifest>,
    ) -> io::Result<(Manifest, u64)> {
        let mut files = sources.iter().map(|source| self.add_file(source, parent)).collect::<io::Result<Vec<_>>>()?;
        let size =
            |(source, file): (&InputFile, &FileMap)| match source.content.extents.first() == Some(&(0..file.bytes)) {
                true => file.bytes,
                false => file.runs.iter().map(|run| u64::from(run.count) * PAGE as u64).sum(),
            };
        let logical_bytes = sources.iter().zip(&files).map(size).sum();
        self.seal()?;
        // Only packs that are used are listed, so that the parent's others can go.
        let mut packs = Vec::new();
        let mut numbers = HashMap::new();
        for run in files.iter_mut().flat_map(|file| &mut file.runs) {
            run.pack = *numbers.entry(run.pack).or_insert_with(|| {
                packs.push(self.packs[run.pack as usize].clone());
                packs.len() as u32 - 1
            });
        }
        Ok((Manifest { format: FORMAT, about, packs, files, shunned: Vec::new() }, logical_bytes))
    }

    fn add_file(&mut self, source: &InputFile, parent: Option<&Manifest>) -> io::Result<FileMap> {
        let InputFile { name, content, diff, follows_parent } = source;
        if !manifest::is_file_name(name) {
            return Err(io::Error::new(io::ErrorKind::InvalidInput, format!("{name:?} cannot name a file")));
        }
        let file = File::open(&content.path)?;
        let mut places = Places::new();
        let bytes = file.metadata()?.len();
        let executable = file.metadata()?.permissions().mode() & 0o100 != 0;
        let before = parent.filter(|_| *follows_parent).and_then(|parent| {
            Some((parent, parent.files.iter().find(|file| file.name == *name && file.bytes == bytes)?))
        });
        let unknown =
            before.map_or_else(|| content.pages(), |(parent, file)| self.take_over(parent, file, &mut places));
        let changed = diff.as_ref().map(Sparse::pages).unwrap_or_default();
        let is_changed =
            |page| changed.get(changed.partition_point(|run| run.end <= page)).is_some_and(|run| run.start <= page);
        self.add_pages(&file, bytes, &unknown, is_changed, &mut places)?;
        if let Some(diff) = diff {
            self.add_pages(&File::open(&diff.path)?, bytes, &changed, |_| false, &mut places)?;
        }
        let mut runs: Vec<Run> = Vec::new();
        for (page, (pack, slot)) in places {
            match runs.last_mut() {
                Some(run)
                    if (run.page + u64::from(run.count), run.pack, run.slot + run.count) == (page, pack, slot) =>
                {
                    run.count += 1;
                }
                _ => runs.push(Run { page, count: 1, pack, slot }),
            }
        }
        Ok(FileMap { name: name.clone(), bytes, executable, runs })
    }

    /// Leaves pages where the parent has them. Returns those whose pack was not inherited.
    fn take_over(&self, parent: &Manifest, file: &FileMap, places: &mut Places) -> Vec<Range<u64>> {
        let numbers: HashMap<&str, u32> = self.packs.iter().map(|pack| &*pack.key).zip(0..).collect();
        let mut lost = Vec::new();
        for run in &file.runs {
            let pages = run.page..run.page + u64::from(run.count);
            match numbers.get(&*parent.packs[run.pack as usize].key) {
                Some(&pack) => places.extend(pages.zip(run.slot..).map(|(page, slot)| (page, (pack, slot)))),
                None => lost.push(pages),
            }
        }
        lost
    }

    fn add_pages(
        &mut self,
        file: &File,
        bytes: u64,
        runs: &[Range<u64>],
        skips: impl Fn(u64) -> bool,
        places: &mut Places,
    ) -> io::Result<()> {
        let mut buffer = vec![0; PAGES_AT_ONCE * PAGE];
        for run in runs {
            let end = bytes.min(run.end * PAGE as u64);
            for start in (run.start * PAGE as u64..end).step_by(buffer.len()) {
                let length = (end - start).min(buffer.len() as u64) as usize;
                let piece = &mut buffer[..length.next_multiple_of(PAGE)];
                file.read_exact_at(&mut piece[..length], start)?;
                piece[length..].fill(0);
                for (page, content) in (start / PAGE as u64..).zip(piece.chunks(PAGE)).filter(|(page, _)| !skips(*page))
                {
                    if content == [0; PAGE] {
                        places.remove(&page)
                    } else {
                        places.insert(page, self.place(content)?)
                    };
                }
            }
        }
        Ok(())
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
