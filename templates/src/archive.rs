//! Unpacks a tar or tar.gz that may be hostile.
//!
//! Nothing is written outside the target, because no path is ever resolved through a link: the target starts empty and
//! private, and every parent of an entry is a folder that was made here.

use std::cell::Cell;
use std::collections::HashMap;
use std::fs::{
    File, Permissions, {self},
};
use std::io::{
    BufRead, BufReader, Read, {self},
};
use std::os::unix::fs::{PermissionsExt, lchown, symlink};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, SystemTime};

use bytesize::ByteSize;
use tar::EntryType;

use crate::script;

/// For one entry's headers and long names, which the tar reader holds in memory.
const MAX_HEADER_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 1024;

#[derive(Debug, Clone, Copy)]
pub struct Bounds {
    pub bytes: u64,
    pub entries: usize,
}

pub const ROOT_BOUNDS: Bounds = Bounds { bytes: 64 << 30, entries: 2_000_000 };

/// Owners are set only by root. For anyone else, everything belongs to root inside a sandbox.
#[derive(Debug, Clone, Copy)]
pub enum Content {
    /// A root filesystem. It keeps its owners and modes, and devices are left out.
    Root,
    /// A function's code, given to this user id. Of the modes, only the run bit counts, and programs are made runnable.
    Code { owner: u32 },
}

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("the archive is refused: {path:?} {cause}")]
    Entry { path: PathBuf, cause: &'static str },
    #[error("the archive is refused: it unpacks to more than {0}; leave out what is not needed")]
    TooLarge(String),
    #[error("the archive is not a whole tar or tar.gz: {0}")]
    Malformed(io::Error),
    #[error("cannot unpack the archive: {0}")]
    Host(#[from] io::Error),
}

/// `target` must not exist. Returns what the archive says of each path in it, which only root can give the files.
pub fn unpack(
    archive: &Path,
    target: &Path,
    content: Content,
    bounds: Bounds,
) -> Result<HashMap<PathBuf, Stamp>, Error> {
    let mut file = BufReader::with_capacity(1 << 16, File::open(archive)?);
    let source: Box<dyn Read> = match file.fill_buf()? {
        [] => return Err(Error::Malformed(io::Error::other("it is empty"))),
        [b'P', b'K', 3 | 5, 4 | 6, ..]
        | [0xfd, b'7', b'z', ..]
        | [0x28, 0xb5, 0x2f, 0xfd, ..]
        | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            return Err(Error::Malformed(io::Error::other(
                "it is a zip, xz, zstd or bzip2 file; make it with `tar -cz`",
            )));
        }
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
        _ => Box::new(file),
    };
    let allowance = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(Metered { source, allowance: &allowance, has_ended: false });
    let mut tree = Tree {
        target,
        content,
        bounds,
        bytes: 0,
        entries: 0,
        folders: HashMap::new(),
        files: HashMap::new(),
        links: HashMap::new(),
    };
    tree.make_folder(Path::new(""))?;
    for entry in archive.entries().map_err(Error::Malformed)? {
        let mut entry = entry.map_err(without_quotation)?;
        tree.count(entry.size())?;
        allowance.set(entry.size() + MAX_HEADER_BYTES);
        tree.add(&mut entry)?;
        allowance.set(MAX_HEADER_BYTES);
    }
    // The tar reader takes the end of the file for the end of the archive, which is a block of zeros.
    let mut rest = archive.into_inner();
    if rest.has_ended {
        return Err(Error::Malformed(io::Error::other("it breaks off after an entry")));
    }
    // gzip's checksum comes last.
    io::copy(&mut rest, &mut io::sink()).map_err(Error::Malformed)?;
    tree.folders.iter().try_for_each(|(path, stamp)| stamp.apply(&File::open(target.join(path))?, 0o700))?;
    Ok(tree.links.into_iter().chain(tree.files).chain(tree.folders).collect())
}

/// `numbers` are the user, the group and the time.
pub(crate) fn header(kind: EntryType, bytes: u64, mode: u32, [uid, gid, seconds]: [u64; 3]) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_entry_type(kind);
    header.set_size(bytes);
    header.set_mode(mode & 0o7777);
    header.set_uid(uid);
    header.set_gid(gid);
    header.set_mtime(seconds);
    header
}

/// The tar reader quotes a bad header, which may be any bytes.
fn without_quotation(error: io::Error) -> Error {
    let quotes = error.to_string().contains("when getting");
    Error::Malformed(if quotes { io::Error::other("it has a header that is not a tar's") } else { error })
}

struct Metered<'a> {
    source: Box<dyn Read>,
    allowance: &'a Cell<u64>,
    has_ended: bool,
}

impl Read for Metered<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        self.has_ended |= count == 0 && !buffer.is_empty();
        let left = self.allowance.get().checked_sub(count as u64);
        self.allowance.set(left.ok_or_else(|| io::Error::other("a header is longer than 1 MiB"))?);
        Ok(count)
    }
}

#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    pub(crate) owner: (u32, u32),
    pub(crate) mode: u32,
    /// Python's cached bytecode is valid only while its source keeps its time.
    pub(crate) seconds: u64,
}

impl Stamp {
    fn owner_if_root(&self) -> (Option<u32>, Option<u32>) {
        rustix::process::geteuid().is_root().then_some(self.owner).unzip()
    }

    /// `needed` is for the server, which must be able to read and remove what it unpacked.
    fn apply(&self, file: &File, needed: u32) -> io::Result<()> {
        let (uid, gid) = self.owner_if_root();
        std::os::unix::fs::fchown(file, uid, gid)?;
        file.set_permissions(Permissions::from_mode(self.mode | needed))?;
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(self.seconds))
    }
}

struct Tree<'a> {
    target: &'a Path,
    content: Content,
    bounds: Bounds,
    bytes: u64,
    entries: usize,
    /// Stamped last, as what is put in a folder changes its time.
    folders: HashMap<PathBuf, Stamp>,
    files: HashMap<PathBuf, Stamp>,
    links: HashMap<PathBuf, Stamp>,
}

impl Tree<'_> {
    fn count(&mut self, bytes: u64) -> Result<(), Error> {
        self.bytes = self.bytes.saturating_add(bytes);
        self.entries += 1;
        match self.bounds {
            Bounds { bytes, .. } if self.bytes > bytes => Err(Error::TooLarge(ByteSize(bytes).to_string())),
            Bounds { entries, .. } if self.entries > entries => {
                Err(Error::TooLarge(format!("{entries} files and folders")))
            }
            _ => Ok(()),
        }
    }

    fn stamp(&self, header: Option<&tar::Header>, is_folder: bool) -> Stamp {
        let id = |id: Option<io::Result<u64>>| id.and_then(|id| id.ok()?.try_into().ok()).unwrap_or(0);
        let mode = header.and_then(|header| header.mode().ok()).unwrap_or(0o755);
        let (owner, mode) = match self.content {
            Content::Root => ((id(header.map(tar::Header::uid)), id(header.map(tar::Header::gid))), mode & 0o7777),
            Content::Code { owner } => ((owner, owner), if is_folder || mode & 0o111 != 0 { 0o755 } else { 0o644 }),
        };
        let seconds = header.and_then(|header| header.mtime().ok()).unwrap_or(0).min(u32::MAX.into());
        Stamp { owner, mode, seconds }
    }

    fn make_folder(&mut self, path: &Path) -> Result<(), Error> {
        for folder in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            if !self.folders.contains_key(folder) {
                if folder != path {
                    self.count(0)?;
                }
                fs::create_dir(self.target.join(folder)).map_err(|error| match error.kind() {
                    io::ErrorKind::AlreadyExists => {
                        refused(folder, "is a link or a file, and is also used as a folder")
                    }
                    _ => error.into(),
                })?;
                self.folders.insert(folder.into(), self.stamp(None, true));
            }
        }
        Ok(())
    }

    fn add(&mut self, entry: &mut tar::Entry<'_, impl Read>) -> Result<(), Error> {
        let kind = entry.header().entry_type();
        if kind == EntryType::XGlobalHeader {
            return Ok(());
        }
        let path = inside(&entry.path().map_err(Error::Malformed)?)?;
        let stamp = self.stamp(Some(entry.header()), kind.is_dir());
        if kind.is_dir() {
            self.make_folder(&path)?;
            self.folders.insert(path, stamp);
            return Ok(());
        }
        if self.folders.contains_key(&path) {
            return Err(refused(&path, "is both a folder and a file"));
        }
        self.make_folder(path.parent().unwrap_or(&path))?;
        let place = self.target.join(&path);
        let link = entry.link_name().map_err(Error::Malformed)?.unwrap_or_default().into_owned();
        // GNU tar records a file that it was given twice as a link to itself.
        if kind == EntryType::Link && inside(&link)? == path && self.files.contains_key(&path) {
            return Ok(());
        }
        // As in tar itself, a later entry replaces an earlier one.
        let _ = fs::remove_file(&place);
        self.files.remove(&path);
        match (kind, self.content) {
            (EntryType::Regular | EntryType::Continuous | EntryType::GNUSparse, _) => {
                self.files.insert(path, write_file(entry, &place, stamp, self.content)?);
            }
            (EntryType::Link, _) if let Some(&stamp) = self.files.get(&inside(&link)?) => {
                fs::hard_link(self.target.join(inside(&link)?), place)?;
                self.files.insert(path, stamp);
            }
            (EntryType::Link, _) => return Err(refused(&path, "is a hard link to something that is not a file in it")),
            (EntryType::Symlink, Content::Code { .. }) if climbs_out(&path, &link) => {
                return Err(refused(&path, "is a link that climbs out of the folder; put a copy of its target there"));
            }
            (EntryType::Symlink, _) => {
                symlink(link, &place).map_err(|_| refused(&path, "is a link with no usable target"))?;
                let (uid, gid) = stamp.owner_if_root();
                lchown(place, uid, gid)?;
                self.links.insert(path, stamp);
            }
            (_, Content::Root) => {}
            (_, Content::Code { .. }) => return Err(refused(&path, "is not a file, a folder or a link")),
        }
        Ok(())
    }
}

fn write_file(
    entry: &mut tar::Entry<'_, impl Read>,
    place: &Path,
    mut stamp: Stamp,
    content: Content,
) -> Result<Stamp, Error> {
    let mut file = File::create_new(place)?;
    let size = entry.size();
    let mut piece = vec![0; size.min(script::MAX_BYTES) as usize];
    let mut left = size;
    while left > 0 {
        let piece = &mut piece[..left.min(script::MAX_BYTES) as usize];
        entry.read_exact(piece).map_err(Error::Malformed)?;
        let mut mended = None;
        if left == size && matches!(content, Content::Code { .. }) && script::is_program(place, piece) {
            stamp.mode |= 0o111;
            mended = script::mend(place, piece).filter(|_| size <= script::MAX_BYTES);
        }
        io::Write::write_all(&mut file, mended.as_deref().unwrap_or(piece))?;
        left -= piece.len() as u64;
    }
    Ok(stamp.apply(&file, 0o400).map(|()| stamp)?)
}

fn refused(path: &Path, cause: &'static str) -> Error {
    Error::Entry { path: path.to_string_lossy().chars().take(200).collect::<String>().into(), cause }
}

/// The path, made of plain names alone.
fn inside(path: &Path) -> Result<PathBuf, Error> {
    let parts = path.components().filter(|part| *part != Component::CurDir).map(|part| match part {
        _ if path.as_os_str().len() > MAX_PATH_BYTES => Err(refused(path, "is a path longer than 1024 bytes")),
        Component::Normal(name) if name.len() <= 255 && !name.as_encoded_bytes().contains(&0) => Ok(name),
        Component::Normal(_) => Err(refused(path, "is not a name that a file can have")),
        _ => Err(refused(path, "climbs out of the folder")),
    });
    parts.collect()
}

/// An absolute target does not count: it means a place in the sandbox.
pub fn climbs_out(link: &Path, target: &Path) -> bool {
    let depth = target.components().try_fold(link.components().count() - 1, |depth, part| match part {
        Component::ParentDir => depth.checked_sub(1),
        Component::Normal(_) => Some(depth + 1),
        _ => Some(depth),
    });
    target.is_relative() && depth.is_none()
}

#[cfg(test)]
mod tests;
