//! Writes an unpacked archive as an uncompressed EROFS image, with the archive's owners and without root.
//!
//! A microVM's memory holds this image's metadata, so every host and every later build must make the same bytes of the
//! same archive. No `mkfs` promises that.
//!
//! The first block has the superblock. All inodes follow, breadth first and by name, and then their contents in turn.

use std::collections::HashMap;
use std::fs::{
    File, {self},
};
use std::io::{
    BufWriter, Read, Write, {self},
};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use crate::archive::Stamp;

const BLOCK: u64 = 4096;
const SUPERBLOCK_AT: u64 = 1024;
const MAGIC: u32 = 0xE0F5_E1E2;
const INODE_BYTES: u64 = 64;
/// The long form, with contents in whole blocks.
const INODE_FORMAT: u16 = 1;
const ENTRY_BYTES: usize = 12;

enum Body {
    File(u64),
    Link(Vec<u8>),
    /// Each name, with the index of its node.
    Folder(Vec<(Vec<u8>, usize)>),
}

struct Node {
    path: PathBuf,
    names: u32,
    body: Body,
}

impl Body {
    /// In an inode's mode, and in a folder's entry.
    fn kind(&self) -> (u16, u8) {
        match self {
            Self::File(_) => (0o100000, 1),
            Self::Folder(_) => (0o040000, 2),
            Self::Link(_) => (0o120000, 7),
        }
    }
}

/// An inode's number is its place in the image, in units of 32 bytes.
fn number(index: usize) -> u64 {
    (BLOCK + index as u64 * INODE_BYTES) / 32
}

fn survey(root: &Path) -> io::Result<Vec<Node>> {
    let folder = |own, parent| Body::Folder(vec![(b".".to_vec(), own), (b"..".to_vec(), parent)]);
    let mut nodes = vec![Node { path: PathBuf::new(), names: 2, body: folder(0, 0) }];
    let mut by_inode = HashMap::new();
    let mut next = 0;
    while let Some(node) = nodes.get(next) {
        let at = next;
        let place = node.path.clone();
        next += 1;
        let Body::Folder(_) = node.body else { continue };
        let mut children = fs::read_dir(root.join(&place))?.collect::<io::Result<Vec<_>>>()?;
        children.sort_by_key(fs::DirEntry::file_name);
        for child in children {
            let metadata = child.metadata()?;
            let index = *by_inode.entry(metadata.ino()).or_insert(nodes.len());
            if index == nodes.len() {
                let body = match metadata.file_type() {
                    kind if kind.is_dir() => folder(index, at),
                    kind if kind.is_symlink() => Body::Link(fs::read_link(child.path())?.into_os_string().into_vec()),
                    _ => Body::File(metadata.len()),
                };
                nodes.push(Node { path: place.join(child.file_name()), names: metadata.is_dir().into(), body });
            }
            nodes[index].names += 1;
            nodes[at].names += u32::from(metadata.is_dir());
            if let Body::Folder(entries) = &mut nodes[at].body {
                entries.push((child.file_name().into_vec(), index));
            }
        }
    }
    Ok(nodes)
}

/// Each block has its entries and then their names. The kernel looks a name up by halving, so they are in order.
fn listing(entries: &[(Vec<u8>, usize)], nodes: &[Node]) -> Vec<u8> {
    let mut sorted = entries.iter().collect::<Vec<_>>();
    let mut bytes = Vec::new();
    sorted.sort();
    let mut rest = &sorted[..];
    while !rest.is_empty() {
        bytes.resize(bytes.len().next_multiple_of(BLOCK as usize), 0);
        let mut used = 0;
        let fits = |(name, _): &&&(Vec<u8>, usize)| {
            used += ENTRY_BYTES + name.len();
            used <= BLOCK as usize
        };
        let (block, later) = rest.split_at(rest.iter().take_while(fits).count());
        let mut name_at = block.len() * ENTRY_BYTES;
        for (name, index) in block {
            bytes.extend(number(*index).to_le_bytes());
            bytes.extend((name_at as u16).to_le_bytes());
            bytes.extend([nodes[*index].body.kind().1, 0]);
            name_at += name.len();
        }
        bytes.extend(block.iter().flat_map(|(name, _)| name));
        rest = later;
    }
    bytes
}

struct Image {
    file: BufWriter<File>,
    hasher: blake3::Hasher,
}

impl Write for Image {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.file.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}

impl Image {
    fn end_block(&mut self) -> io::Result<()> {
        let length = self.hasher.count();
        self.write_all(&[0; BLOCK as usize][..(length.next_multiple_of(BLOCK) - length) as usize])
    }
}

/// `stamp_of` is given paths from `root`. The image's UUID is a digest of the rest of it.
pub(crate) fn write(root: &Path, stamp_of: impl Fn(&Path) -> Stamp, target: &Path) -> io::Result<()> {
    let nodes = survey(root)?;
    let mut image =
        Image { file: BufWriter::with_capacity(1 << 20, File::create_new(target)?), hasher: <_>::default() };
    image.write_all(&[0; BLOCK as usize])?;
    let mut next_block = 1 + (nodes.len() as u64 * INODE_BYTES).div_ceil(BLOCK);
    for (index, node) in nodes.iter().enumerate() {
        let size = match &node.body {
            Body::File(size) => *size,
            Body::Link(to) => to.len() as u64,
            Body::Folder(entries) => listing(entries, &nodes).len() as u64,
        };
        let Stamp { owner: (uid, gid), mode, seconds } = stamp_of(&node.path);
        let mode = node.body.kind().0 | if let Body::Link(_) = node.body { 0o777 } else { mode as u16 };
        image.write_all([INODE_FORMAT, 0, mode, 0].map(u16::to_le_bytes).as_flattened())?;
        image.write_all(&size.to_le_bytes())?;
        image.write_all([next_block as u32, index as u32, uid, gid].map(u32::to_le_bytes).as_flattened())?;
        image.write_all(&seconds.to_le_bytes())?;
        image.write_all([0, node.names, 0, 0, 0, 0].map(u32::to_le_bytes).as_flattened())?;
        next_block += size.div_ceil(BLOCK);
    }
    for node in &nodes {
        image.end_block()?;
        match &node.body {
            Body::File(size) => drop(io::copy(&mut File::open(root.join(&node.path))?.take(*size), &mut image)?),
            Body::Link(to) => image.write_all(to)?,
            Body::Folder(entries) => image.write_all(&listing(entries, &nodes))?,
        }
    }
    image.end_block()?;
    let superblock = [
        [MAGIC, 0, 0].map(u32::to_le_bytes).as_flattened(),
        &[BLOCK.ilog2() as u8, 0],
        &(number(0) as u16).to_le_bytes(),
        [nodes.len() as u64, 0].map(u64::to_le_bytes).as_flattened(),
        [0, next_block as u32, 0, 0].map(u32::to_le_bytes).as_flattened(),
        &image.hasher.finalize().as_bytes()[..16],
    ]
    .concat();
    image.file.into_inner()?.write_all_at(&superblock, SUPERBLOCK_AT)
}
