//! Writes an unpacked archive as an uncompressed EROFS image, which a microVM mounts as a layer. The image has the
//! archive's owners, and writing it does not need root.
//!
//! A microVM's memory holds this image's metadata, so every host and every later build must make the same bytes from
//! the same archive. No `mkfs` promises that.
//!
//! The first block holds the superblock. All inodes follow, breadth first and by name. Their contents come last, in
//! the same order, and each begins a new block. All numbers are little-endian.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufWriter, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use crate::archive::Attributes;

const BLOCK_BYTES: u64 = 4096;
const SUPERBLOCK_OFFSET: u64 = 1024;
const MAGIC: u32 = 0xE0F5_E1E2;
const INODE_BYTES: u64 = 64;
/// EROFS's extended inode, with its content in whole blocks.
const INODE_FORMAT: u16 = 1;
/// The size of an entry in a folder's listing, without its name.
const ENTRY_BYTES: usize = 12;

/// A file, folder or symbolic link of the image. Hard links share one inode.
struct Inode {
    /// The first path that leads to this inode, relative to the root.
    path: PathBuf,
    link_count: u32,
    kind: InodeKind,
}

enum InodeKind {
    File { size: u64 },
    Symlink { target: Vec<u8> },
    Folder { entries: Vec<FolderEntry> },
}

struct FolderEntry {
    name: Vec<u8>,
    /// The index in the list of all inodes.
    inode: usize,
}

impl InodeKind {
    fn empty_folder(own_index: usize, parent_index: usize) -> Self {
        let own = FolderEntry { name: b".".into(), inode: own_index };
        let parent = FolderEntry { name: b"..".into(), inode: parent_index };
        Self::Folder { entries: vec![own, parent] }
    }

    /// Returns the inode's mode: the bits for its type, and its permissions.
    fn mode(&self, permissions: u16) -> u16 {
        match self {
            Self::File { .. } => 0o100000 | permissions,
            Self::Folder { .. } => 0o040000 | permissions,
            Self::Symlink { .. } => 0o120777,
        }
    }

    /// Returns the code for this type in a folder's listing.
    fn entry_type(&self) -> u8 {
        match self {
            Self::File { .. } => 1,
            Self::Folder { .. } => 2,
            Self::Symlink { .. } => 7,
        }
    }
}

/// Writes the tree at `root` as the new file `target`. `attributes_of` is given paths relative to `root`.
pub(crate) fn write(root: &Path, attributes_of: impl Fn(&Path) -> Attributes, target: &Path) -> io::Result<()> {
    let inodes = collect_inodes(root)?;
    let file = BufWriter::with_capacity(1 << 20, File::create_new(target)?);
    let mut image = ImageWriter { file, hasher: blake3::Hasher::new() };

    // The superblock holds a digest of the image, so its block stays zero until the end.
    image.write_all(&[0; BLOCK_BYTES as usize])?;

    let mut next_block = 1 + (inodes.len() as u64 * INODE_BYTES).div_ceil(BLOCK_BYTES);
    for (index, inode) in inodes.iter().enumerate() {
        let size = match &inode.kind {
            InodeKind::File { size } => *size,
            InodeKind::Symlink { target } => target.len() as u64,
            InodeKind::Folder { entries } => encode_listing(entries, &inodes).len() as u64,
        };
        image.write_all(&encode_inode(inode, index, attributes_of(&inode.path), size, next_block))?;
        next_block += size.div_ceil(BLOCK_BYTES);
    }

    for inode in &inodes {
        image.pad_to_block()?;
        match &inode.kind {
            InodeKind::File { size } => {
                io::copy(&mut File::open(root.join(&inode.path))?.take(*size), &mut image)?;
            }
            InodeKind::Symlink { target } => image.write_all(target)?,
            InodeKind::Folder { entries } => image.write_all(&encode_listing(entries, &inodes))?,
        }
    }
    image.pad_to_block()?;

    let superblock = encode_superblock(inodes.len(), next_block, &image.hasher.finalize());
    image.file.into_inner()?.write_all_at(&superblock, SUPERBLOCK_OFFSET)
}

/// Lists the tree's inodes, breadth first and by name. The first is the root.
fn collect_inodes(root: &Path) -> io::Result<Vec<Inode>> {
    let mut inodes = vec![Inode { path: PathBuf::new(), link_count: 2, kind: InodeKind::empty_folder(0, 0) }];
    let mut index_by_host_inode = HashMap::new();

    // The list is also the queue of the search: it grows while it is walked.
    let mut current = 0;
    while current < inodes.len() {
        if let InodeKind::Folder { .. } = inodes[current].kind {
            add_children(root, current, &mut inodes, &mut index_by_host_inode)?;
        }
        current += 1;
    }
    Ok(inodes)
}

/// Fills in the entries of the folder `inodes[parent]`, and appends each child that has not been seen yet.
fn add_children(
    root: &Path,
    parent: usize,
    inodes: &mut Vec<Inode>,
    index_by_host_inode: &mut HashMap<u64, usize>,
) -> io::Result<()> {
    let parent_path = inodes[parent].path.clone();
    let mut children = fs::read_dir(root.join(&parent_path))?.collect::<io::Result<Vec<_>>>()?;
    children.sort_by_key(fs::DirEntry::file_name);

    for child in children {
        let metadata = child.metadata()?;
        let index = *index_by_host_inode.entry(metadata.ino()).or_insert(inodes.len());
        let is_new = index == inodes.len();
        if is_new {
            let kind = if metadata.is_dir() {
                InodeKind::empty_folder(index, parent)
            } else if metadata.is_symlink() {
                InodeKind::Symlink { target: fs::read_link(child.path())?.into_os_string().into_vec() }
            } else {
                InodeKind::File { size: metadata.len() }
            };
            inodes.push(Inode { path: parent_path.join(child.file_name()), link_count: 0, kind });
        }

        inodes[index].link_count += 1;
        if metadata.is_dir() {
            // A folder's `.` is a link to itself, and its `..` is a link to its parent.
            inodes[index].link_count += 1;
            inodes[parent].link_count += 1;
        }
        if let InodeKind::Folder { entries } = &mut inodes[parent].kind {
            entries.push(FolderEntry { name: child.file_name().into_vec(), inode: index });
        }
    }
    Ok(())
}

/// Returns the number by which EROFS refers to an inode: its offset in the image, in units of 32 bytes.
fn node_id(index: usize) -> u64 {
    (BLOCK_BYTES + index as u64 * INODE_BYTES) / 32
}

fn encode_superblock(inode_count: usize, block_count: u64, digest: &blake3::Hash) -> Vec<u8> {
    let mut bytes = Vec::new();
    bytes.extend(MAGIC.to_le_bytes());
    bytes.extend([0; 8]); // No checksum, and no optional features.
    bytes.extend([BLOCK_BYTES.ilog2() as u8, 0]);
    bytes.extend((node_id(0) as u16).to_le_bytes());
    bytes.extend((inode_count as u64).to_le_bytes());
    bytes.extend([0; 12]); // No build time.
    bytes.extend((block_count as u32).to_le_bytes());
    bytes.extend([0; 8]); // Inodes and extended attributes are addressed from block 0.
    bytes.extend(&digest.as_bytes()[..16]); // The UUID.
    bytes
}

fn encode_inode(inode: &Inode, index: usize, attributes: Attributes, size: u64, first_block: u64) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(INODE_BYTES as usize);
    bytes.extend(INODE_FORMAT.to_le_bytes());
    bytes.extend([0; 2]); // No extended attributes.
    bytes.extend(inode.kind.mode(attributes.mode as u16).to_le_bytes());
    bytes.extend([0; 2]); // Reserved.
    bytes.extend(size.to_le_bytes());
    bytes.extend((first_block as u32).to_le_bytes());
    bytes.extend((index as u32).to_le_bytes());
    bytes.extend(attributes.uid.to_le_bytes());
    bytes.extend(attributes.gid.to_le_bytes());
    bytes.extend(attributes.mtime.to_le_bytes());
    bytes.extend([0; 4]); // The time's nanoseconds.
    bytes.extend(inode.link_count.to_le_bytes());
    bytes.extend([0; 16]); // Reserved.
    bytes
}

/// Encodes a folder's content. Each block holds some entries, followed by their names.
fn encode_listing(entries: &[FolderEntry], inodes: &[Inode]) -> Vec<u8> {
    // The kernel looks a name up by binary search.
    let mut sorted: Vec<_> = entries.iter().collect();
    sorted.sort_by_key(|entry| &entry.name);

    let mut bytes = Vec::new();
    let mut remaining = sorted.as_slice();
    while !remaining.is_empty() {
        let (block, later) = remaining.split_at(count_fitting_in_block(remaining));
        bytes.resize(bytes.len().next_multiple_of(BLOCK_BYTES as usize), 0);

        let mut name_offset = block.len() * ENTRY_BYTES;
        for entry in block {
            bytes.extend(node_id(entry.inode).to_le_bytes());
            bytes.extend((name_offset as u16).to_le_bytes());
            bytes.extend([inodes[entry.inode].kind.entry_type(), 0]);
            name_offset += entry.name.len();
        }
        for entry in block {
            bytes.extend(&entry.name);
        }
        remaining = later;
    }
    bytes
}

/// Returns how many of the first entries fit in one block, with their names.
fn count_fitting_in_block(entries: &[&FolderEntry]) -> usize {
    let mut used = 0;
    for (count, entry) in entries.iter().enumerate() {
        used += ENTRY_BYTES + entry.name.len();
        if used > BLOCK_BYTES as usize {
            return count;
        }
    }
    entries.len()
}

/// Writes the image's file, and hashes all that it writes.
struct ImageWriter {
    file: BufWriter<File>,
    hasher: blake3::Hasher,
}

impl ImageWriter {
    fn pad_to_block(&mut self) -> io::Result<()> {
        let written = self.hasher.count();
        let padding = written.next_multiple_of(BLOCK_BYTES) - written;
        self.write_all(&[0; BLOCK_BYTES as usize][..padding as usize])
    }
}

impl Write for ImageWriter {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.hasher.update(bytes);
        self.file.write_all(bytes)?;
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
