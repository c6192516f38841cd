//! A model of an image's filesystem, to which layers are applied one entry at a time.
//!
//! The tree is kept in memory and the files' contents in one temporary file, so no path of the image is ever a path on
//! this machine.

use std::collections::{BTreeMap, HashMap};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::io::{BufWriter, Read, Seek, SeekFrom, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};

use tar::EntryType;

use crate::archive::ROOT_BOUNDS;
use crate::tar_header::HeaderFields;

const MAX_LINKS_FOLLOWED: usize = 40;
/// An entry named `.wh.NAME` is a whiteout: it removes `NAME` from the lower layers.
const WHITEOUT_PREFIX: &[u8] = b".wh.";
/// A whiteout of this name removes all that the lower layers have in its folder.
const OPAQUE_NAME: &[u8] = b".wh..opq";
/// How much of a path an error message quotes.
const MAX_QUOTED_CHARS: usize = 200;

/// The filesystem that the layers so far add up to.
pub struct Tree {
    /// The keys are relative to the root. A folder need not have a node of its own.
    nodes: BTreeMap<PathBuf, Node>,
    /// The contents of all files, one after another.
    contents: File,
    contents_length: u64,
    entry_count: usize,
}

#[derive(Clone)]
struct Node {
    kind: NodeKind,
    /// The index of the layer that added this node.
    layer: usize,
    fields: HeaderFields,
}

#[derive(Clone)]
enum NodeKind {
    Folder,
    File(StoredFile),
    Symlink(PathBuf),
}

/// Where a file's content is in [`Tree::contents`].
#[derive(Clone, Copy)]
struct StoredFile {
    /// Hard links to one file share this number.
    inode: usize,
    offset: u64,
    size: u64,
}

impl Tree {
    /// Returns an empty tree, which keeps its temporary file in `scratch`.
    pub fn new(scratch: &Path) -> io::Result<Self> {
        let contents = tempfile::tempfile_in(scratch)?;
        Ok(Self { nodes: BTreeMap::new(), contents, contents_length: 0, entry_count: 0 })
    }

    /// Applies one entry of the layer with the index `layer`. Devices and pipes are left out.
    pub fn add(&mut self, entry: &mut tar::Entry<'_, impl Read>, layer: usize) -> io::Result<()> {
        let path = self.resolve_parent(&entry.path()?)?;
        self.entry_count += 1;
        if self.entry_count > ROOT_BOUNDS.entries
            || self.contents_length.saturating_add(entry.size()) > ROOT_BOUNDS.bytes
        {
            return Err(io::Error::other("it has more than 2,000,000 entries or 64 GiB"));
        }

        if let Some(name) = path.file_name().and_then(|name| name.as_bytes().strip_prefix(WHITEOUT_PREFIX)) {
            self.apply_whiteout(path.parent().unwrap_or(&path), name, layer);
            return Ok(());
        }

        let link_target = entry.link_name()?.unwrap_or_default().into_owned();
        let header = entry.header();
        let fields = HeaderFields {
            mode: header.mode().unwrap_or(0o755),
            uid: header.uid().unwrap_or(0),
            gid: header.gid().unwrap_or(0),
            mtime: header.mtime().unwrap_or(0),
        };
        let node = match header.entry_type() {
            EntryType::Directory => Node { kind: NodeKind::Folder, layer, fields },
            EntryType::Symlink => Node { kind: NodeKind::Symlink(link_target), layer, fields },
            EntryType::Link => match self.nodes.get(&self.resolve_parent(&link_target)?) {
                Some(original) if !matches!(original.kind, NodeKind::Folder) => Node { layer, ..original.clone() },
                _ => return Err(entry_error(&path, "is a hard link to something that the image lacks")),
            },
            EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse => {
                Node { kind: NodeKind::File(self.store_content(&path, entry)?), layer, fields }
            }
            _ => return Ok(()),
        };
        self.insert(path, node);
        Ok(())
    }

    /// Returns whether `path` leads to a node, with links followed.
    pub fn has(&self, path: &str) -> bool {
        self.resolve(Path::new(path)).is_ok_and(|resolved| self.nodes.contains_key(&resolved))
    }

    /// Returns the first `N` bytes of the file that `path` leads to, or `None` if there is no such file or it is
    /// shorter.
    pub fn read_start<const N: usize>(&self, path: &str) -> io::Result<Option<[u8; N]>> {
        match self.nodes.get(&self.resolve(Path::new(path))?) {
            Some(Node { kind: NodeKind::File(file), .. }) if file.size >= N as u64 => {
                let mut start = [0; N];
                self.contents.read_exact_at(&mut start, file.offset)?;
                Ok(Some(start))
            }
            _ => Ok(None),
        }
    }

    /// Writes the whole tree as a tar.
    pub fn write_tar(&self, target: &Path) -> io::Result<()> {
        let mut tar = tar::Builder::new(BufWriter::new(File::create(target)?));
        let mut first_path_by_inode = HashMap::new();
        for (path, Node { kind, fields, .. }) in &self.nodes {
            match kind {
                NodeKind::Folder => tar.append_data(&mut fields.header(EntryType::Directory, 0), path, io::empty())?,
                NodeKind::Symlink(to) => tar.append_link(&mut fields.header(EntryType::Symlink, 0), path, to)?,
                NodeKind::File(file) if let Some(first_path) = first_path_by_inode.get(&file.inode) => {
                    tar.append_link(&mut fields.header(EntryType::Link, 0), path, first_path)?
                }
                NodeKind::File(file) => {
                    first_path_by_inode.insert(file.inode, path);
                    let mut contents = &self.contents;
                    contents.seek(SeekFrom::Start(file.offset))?;
                    tar.append_data(&mut fields.header(EntryType::Regular, file.size), path, contents.take(file.size))?;
                }
            }
        }
        tar.into_inner()?.flush()
    }

    fn store_content(&mut self, path: &Path, entry: &mut tar::Entry<'_, impl Read>) -> io::Result<StoredFile> {
        let offset = self.contents_length;
        let size = io::copy(entry, &mut self.contents)?;
        if size != entry.size() {
            return Err(entry_error(path, "breaks off; the archive is not whole"));
        }
        self.contents_length += size;
        Ok(StoredFile { inode: self.entry_count, offset, size })
    }

    /// Puts `node` at `path`, and removes whatever is in its way.
    fn insert(&mut self, path: PathBuf, node: Node) {
        // A folder is merged with an existing folder. Anything else replaces that folder's content too.
        if !matches!(node.kind, NodeKind::Folder) {
            self.remove_beneath(&path, |_, _| true);
        }
        for ancestor in path.ancestors().skip(1) {
            if let Some(Node { kind: NodeKind::File(_), .. }) = self.nodes.get(ancestor) {
                self.nodes.remove(ancestor);
            }
        }
        // The root gets no node, because some images give it a mode that would lock all users out.
        if path.file_name().is_some() {
            self.nodes.insert(path, node);
        }
    }

    /// Removes `name` in `folder` from the layers below `layer`. What `layer` itself has added stays.
    fn apply_whiteout(&mut self, folder: &Path, name: &[u8], layer: usize) {
        let top = if name == OPAQUE_NAME { folder.into() } else { folder.join(OsStr::from_bytes(name)) };
        self.remove_beneath(&top, |path, node| node.layer < layer && path != folder);
    }

    /// Removes the nodes at or beneath `top` that `should_remove` selects.
    fn remove_beneath(&mut self, top: &Path, should_remove: impl Fn(&Path, &Node) -> bool) {
        let beneath = self.nodes.range(top.to_owned()..).take_while(|(path, _)| path.starts_with(top));
        let selected = beneath.filter(|(path, node)| should_remove(path, node));
        let paths: Vec<_> = selected.map(|(path, _)| path.clone()).collect();
        for path in paths {
            self.nodes.remove(&path);
        }
    }

    /// Follows the links in `path` as a program in the image would. For such a program, `/..` is `/`.
    fn resolve(&self, path: &Path) -> io::Result<PathBuf> {
        let mut resolved = PathBuf::new();
        let mut pending = components_in_reverse(path);
        let mut links_followed = 0;
        while let Some(part) = pending.pop() {
            match part.as_bytes() {
                b"." => {}
                b"/" => resolved.clear(),
                b".." => {
                    resolved.pop();
                }
                _ if links_followed > MAX_LINKS_FOLLOWED => {
                    return Err(entry_error(path, "lies behind a loop of links"));
                }
                _ => match self.nodes.get(&resolved.join(&part)) {
                    Some(Node { kind: NodeKind::Symlink(to), .. }) => {
                        pending.extend(components_in_reverse(to));
                        links_followed += 1;
                    }
                    _ => resolved.push(part),
                },
            }
        }
        Ok(resolved)
    }

    /// Returns where an entry named `path` belongs. Links are followed in its folders, but not in its last part.
    fn resolve_parent(&self, path: &Path) -> io::Result<PathBuf> {
        if path.components().any(|part| part == Component::ParentDir) {
            return Err(entry_error(path, "climbs out of the root"));
        }
        let mut resolved = self.resolve(path.parent().unwrap_or(Path::new("")))?;
        if let Some(name) = path.file_name() {
            resolved.push(name);
        }
        Ok(resolved)
    }
}

fn components_in_reverse(path: &Path) -> Vec<OsString> {
    path.components().rev().map(|part| part.as_os_str().to_owned()).collect()
}

fn entry_error(path: &Path, cause: &str) -> io::Error {
    let quoted: String = path.to_string_lossy().chars().take(MAX_QUOTED_CHARS).collect();
    io::Error::other(format!("its entry {quoted:?} {cause}"))
}
