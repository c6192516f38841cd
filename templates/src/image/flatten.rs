//! Joins layers into one tar. The tree is kept in memory and the contents in one file, so no path of the image is ever
//! a path on this machine.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io::{
    BufRead, BufReader, BufWriter, Read, Seek, SeekFrom, {self},
};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use sha2::{Digest, Sha256};
use tar::{EntryType, Header};

use super::{mismatch, wrong_architecture};
use crate::archive::ROOT_BOUNDS;

const MAX_LINKS: usize = 40;
const WHITEOUT: &[u8] = b".wh.";
/// After `WHITEOUT`: all that lower layers have in this folder is gone.
const OPAQUE: &[u8] = b".wh..opq";
const ELF_MACHINES: [(u8, &str); 5] = [(3, "386"), (40, "arm"), (62, "amd64"), (183, "arm64"), (243, "riscv64")];

#[derive(Clone)]
enum Kind {
    Folder,
    /// Hard links share a number.
    File {
        number: usize,
        offset: u64,
        bytes: u64,
    },
    Link(PathBuf),
}

#[derive(Clone)]
struct Node {
    kind: Kind,
    layer: usize,
    mode: u32,
    /// The user, the group and the time.
    numbers: [u64; 3],
}

struct Tree {
    nodes: BTreeMap<PathBuf, Node>,
    contents: File,
    stored: u64,
    entries: usize,
}

struct Hashed<R>(R, Sha256);

impl<R: Read> Read for Hashed<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|&count| self.1.update(&buffer[..count]))
    }
}

/// Each layer is a tar, packed or not, with the digest of that tar if one is known. Returns the root's, in `scratch`.
pub fn flatten(layers: &[(PathBuf, Option<String>)], scratch: &Path, architecture: &str) -> io::Result<PathBuf> {
    let mut tree = Tree { nodes: BTreeMap::new(), contents: tempfile::tempfile_in(scratch)?, stored: 0, entries: 0 };
    for (layer, (file, digest)) in layers.iter().enumerate() {
        let mut file = BufReader::with_capacity(1 << 16, File::open(file)?);
        let source: Box<dyn Read> = match file.fill_buf()? {
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Box::new(zstd::Decoder::with_buffer(file)?),
            [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(file, true)),
            _ => Box::new(file),
        };
        // Some tools leave the last entry unpadded. Where there is a digest, that shows whether all is there.
        let padding = io::repeat(0).take(if digest.is_some() { 2048 } else { 0 });
        let mut archive = tar::Archive::new(Hashed(source.take(ROOT_BOUNDS.bytes), Sha256::new()).chain(padding));
        let unreadable =
            |_| io::Error::other("it holds something that is not a whole tar, plain or packed with gzip, xz or zstd");
        archive.entries()?.try_for_each(|entry| tree.add(&mut entry.map_err(unreadable)?, layer))?;
        let (mut rest, _) = archive.into_inner().into_inner();
        io::copy(&mut rest, &mut io::sink()).map_err(unreadable)?;
        if let Some(digest) =
            digest.as_ref().filter(|digest| **digest != format!("sha256:{}", hex::encode(rest.1.finalize())))
        {
            return Err(mismatch(digest));
        }
    }
    let has = |name: &str| tree.resolve(name.as_ref()).is_ok_and(|path| tree.nodes.contains_key(&path));
    if matches!(layers, [(_, None)]) && (has("oci-layout") || has("manifest.json") && has("repositories")) {
        return Err(io::Error::other("it is a saved image, and not a root filesystem; use `archive`"));
    }
    tree.check_architecture(architecture)?;
    let root = scratch.join("root.tar");
    tree.write(&root).map(|()| root)
}

fn refused(path: &Path, cause: &str) -> io::Error {
    io::Error::other(format!("its entry {:?} {cause}", path.to_string_lossy().chars().take(200).collect::<String>()))
}

impl Tree {
    /// Follows links as a program in the image would, for which `/..` is `/`.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let parts = |path: &Path| path.components().rev().map(|part| part.as_os_str().to_owned()).collect::<Vec<_>>();
        let mut done = PathBuf::new();
        let mut left = parts(path);
        let mut links = 0;
        while let Some(part) = left.pop() {
            match part.as_bytes() {
                b"." => {}
                b"/" => done.clear(),
                b".." => drop(done.pop()),
                _ if links > MAX_LINKS => return Err(refused(path, "lies behind a loop of links")),
                _ if let Some(Node { kind: Kind::Link(to), .. }) = self.nodes.get(&done.join(&part)) => {
                    left.extend(parts(to));
                    links += 1;
                }
                _ => done.push(part),
            }
        }
        Ok(done)
    }

    /// A link at the end is not followed.
    fn locate(&self, path: &Path) -> io::Result<PathBuf> {
        if path.components().any(|part| part == Component::ParentDir) {
            return Err(refused(path, "climbs out of the root"));
        }
        let folder = self.resolve(path.parent().unwrap_or(Path::new("")))?;
        Ok(path.file_name().map(|name| folder.join(name)).unwrap_or(folder))
    }

    fn remove(&mut self, top: &Path, goes: impl Fn(&Path, &Node) -> bool) {
        let beneath = self.nodes.range(top.to_owned()..).take_while(|(path, _)| path.starts_with(top));
        for path in beneath.filter(|(path, node)| goes(path, node)).map(|(path, _)| path.clone()).collect::<Vec<_>>() {
            self.nodes.remove(&path);
        }
    }

    fn add(&mut self, entry: &mut tar::Entry<'_, impl Read>, layer: usize) -> io::Result<()> {
        let path = self.locate(&entry.path()?)?;
        let header = entry.header().clone();
        self.entries += 1;
        if self.entries > ROOT_BOUNDS.entries || self.stored.saturating_add(entry.size()) > ROOT_BOUNDS.bytes {
            return Err(io::Error::other("it has more than 2,000,000 entries or 64 GiB"));
        }
        if let Some(name) = path.file_name().and_then(|name| name.as_bytes().strip_prefix(WHITEOUT)) {
            let folder = path.parent().unwrap_or(&path);
            let top = if name == OPAQUE { folder.into() } else { folder.join(OsStr::from_bytes(name)) };
            self.remove(&top, |path, node| node.layer < layer && path != folder);
            return Ok(());
        }
        let link = entry.link_name()?.unwrap_or_default().into_owned();
        let numbers = [header.uid(), header.gid(), header.mtime()].map(|number| number.unwrap_or(0));
        let new = |kind| Node { kind, layer, mode: header.mode().unwrap_or(0o755), numbers };
        let node = match header.entry_type() {
            EntryType::Directory => new(Kind::Folder),
            EntryType::Symlink => new(Kind::Link(link)),
            EntryType::Link => match self.nodes.get(&self.locate(&link)?) {
                Some(node) if !matches!(node.kind, Kind::Folder) => Node { layer, ..node.clone() },
                _ => return Err(refused(&path, "is a hard link to something that the image lacks")),
            },
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                let offset = self.stored;
                let bytes = io::copy(entry, &mut self.contents)?;
                if bytes != entry.size() {
                    return Err(refused(&path, "breaks off; the archive is not whole"));
                }
                self.stored += bytes;
                new(Kind::File { number: self.entries, offset, bytes })
            }
            _ => return Ok(()),
        };
        if !matches!(node.kind, Kind::Folder) {
            self.remove(&path, |_, _| true);
        }
        for above in path.ancestors().skip(1) {
            if let Some(Node { kind: Kind::File { .. }, .. }) = self.nodes.get(above) {
                self.nodes.remove(above);
            }
        }
        // Some images give their root a mode that would lock all users out.
        self.nodes.extend(path.file_name().is_some().then_some((path, node)));
        Ok(())
    }

    /// A plain filesystem says it nowhere else, and an image may say it wrongly.
    fn check_architecture(&self, wanted: &str) -> io::Result<()> {
        let mut head = [0; 20];
        if let Some(Node { kind: Kind::File { offset, bytes: 20.., .. }, .. }) =
            self.nodes.get(&self.resolve("bin/sh".as_ref())?)
        {
            self.contents.read_exact_at(&mut head, *offset)?;
        }
        match ELF_MACHINES.iter().find(|(machine, _)| head.starts_with(b"\x7fELF") && head[18..] == [*machine, 0]) {
            Some((_, found)) if *found != wanted => Err(wrong_architecture(&format!("linux/{found}"), wanted)),
            _ => Ok(()),
        }
    }

    fn write(&self, to: &Path) -> io::Result<()> {
        let mut tar = tar::Builder::new(BufWriter::new(File::create(to)?));
        let mut first_names = HashMap::new();
        for (path, Node { kind, mode, numbers: [uid, gid, seconds], .. }) in &self.nodes {
            let header = |kind, bytes| crate::archive::header(kind, bytes, *mode, [*uid, *gid, *seconds]);
            let mut link: Header =
                header(if let Kind::Link(_) = kind { EntryType::Symlink } else { EntryType::Link }, 0);
            match kind {
                Kind::Folder => tar.append_data(&mut header(EntryType::Directory, 0), path, io::empty())?,
                Kind::Link(to) => tar.append_link(&mut link, path, to)?,
                Kind::File { number, .. } if let Some(first) = first_names.get(number) => {
                    tar.append_link(&mut link, path, first)?
                }
                Kind::File { number, offset, bytes } => {
                    first_names.insert(*number, path);
                    (&self.contents).seek(SeekFrom::Start(*offset))?;
                    tar.append_data(&mut header(EntryType::Regular, *bytes), path, (&self.contents).take(*bytes))?;
                }
            }
        }
        io::Write::flush(&mut tar.into_inner()?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An entry is `folder/`, `file=text`, `link->target` or `hard=>target`.
    fn joined(layers: &[&str]) -> io::Result<String> {
        let scratch = tempfile::TempDir::new().unwrap();
        let write = |(number, entries): (usize, &&str)| {
            let file = scratch.path().join(number.to_string());
            let mut tar = tar::Builder::new(File::create(&file).unwrap());
            for entry in entries.split(' ') {
                let kinds = [("->", EntryType::Symlink), ("=>", EntryType::Link), ("=", EntryType::Regular)];
                let found = kinds.iter().find_map(|(sign, kind)| Some((entry.split_once(sign)?, *kind)));
                let ((path, text), kind) = found.unwrap_or(((entry, ""), EntryType::Directory));
                let content = if kind == EntryType::Regular { text } else { "" };
                let mut header = crate::archive::header(kind, content.len() as u64, 0o755, [0; 3]);
                header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
                header.set_link_name_literal(if content.is_empty() { text } else { "" }).unwrap();
                header.set_cksum();
                tar.append(&header, content.as_bytes()).unwrap();
            }
            tar.finish().unwrap();
            (file, None)
        };
        let root = flatten(&layers.iter().enumerate().map(write).collect::<Vec<_>>(), scratch.path(), "amd64")?;
        let describe = |mut entry: tar::Entry<'_, File>| {
            let path = entry.path().unwrap().display().to_string();
            let link = entry.link_name().unwrap().map(|to| to.display().to_string());
            format!("{path}:{}{}", link.unwrap_or_default(), io::read_to_string(&mut entry).unwrap())
        };
        Ok(tar::Archive::new(File::open(root)?)
            .entries()?
            .map(|entry| describe(entry.unwrap()))
            .collect::<Vec<_>>()
            .join(" "))
    }

    #[test]
    fn later_layers_replace_remove_and_hide_what_earlier_ones_have() {
        let lower = "a/ a/x=1 a/y=2 b/ b/x=3 c/ c/x=4 d=5 e=6 f=>e g=>e";
        assert_eq!(
            joined(&[lower, "a/.wh.x= b/new=7 b/.wh..wh..opq= c=8 d/x=9 e=0"]).unwrap(),
            "a: a/y:2 b: b/new:7 c:8 d/x:9 e:0 f:6 g:f"
        );
    }

    #[test]
    fn no_link_or_path_leads_out_of_the_root() {
        let root = joined(&["up->../../.. abs->/tmp lib->usr/lib", "up/a=1 abs/b=2 /lib/c=3 up/.wh.up="]).unwrap();
        assert_eq!(root, "a:1 abs:/tmp lib:usr/lib tmp/b:2 usr/lib/c:3");
        for (layer, cause) in [
            ("../a=1", "climbs out"),
            ("a=>/etc/passwd", "hard link to something"),
            ("a->b b->a a/x=1", "loop of links"),
            ("bin/sh=\x7fELF..............(\0", "it is for linux/arm,"),
        ] {
            assert!(joined(&[layer]).unwrap_err().to_string().contains(cause), "{layer}");
        }
    }
}
