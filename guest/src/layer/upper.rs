//! Reads the overlay's upper layer, which holds everything that the sandbox has written.
//!
//! The layer is outside the root that user code sees, and user code may change it at any moment. So no path is ever
//! resolved through a symbolic link, which could lead out of the layer.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use hearth_link::disk::{FileAttributes, RawPath};
use rustix::fs::{self, AtFlags, Dir, Mode, OFlags, Stat};
use rustix::io::Errno;

use crate::files::{PERMISSION_BITS, UPLOAD_PREFIX};

/// Other filesystems are mounted on these folders, so whatever the layer has in their place is never seen.
const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "run/hearth", "sys"];
/// The limit on the holes in all sparse files together. gVisor does not say where a file's holes are, so they take as
/// long to read as content does.
const MAX_HOLE_BYTES: u64 = 16 << 30;
/// A longer path could not be restored.
const MAX_PATH_BYTES: usize = 4094;
/// How much of a path an error shows.
const MAX_SHOWN_PATH_CHARACTERS: usize = 100;
const OPEN_FLAGS: OFlags = OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::CLOEXEC);

/// A reader of the upper layer, for one pass over it. Its paths are relative to the layer, which is the empty path.
pub struct Upper {
    top: OwnedFd,
    /// The folder that was opened last. Most paths are in the same folder as the one before.
    last_folder: Option<(PathBuf, OwnedFd)>,
    /// How large the files that have yet to be opened may be together, including their holes.
    size_budget: u64,
}

/// Returns whether `path` belongs in the saved files.
pub fn is_saved(path: &Path) -> bool {
    let is_partial_upload = path.file_name().is_some_and(|name| name.as_bytes().starts_with(UPLOAD_PREFIX.as_bytes()));
    !is_partial_upload && !MOUNT_POINTS.iter().any(|mount_point| path == Path::new(mount_point))
}

/// Returns the step "save PATH", for an error.
pub fn saving(path: &Path) -> String {
    let shown: String = path.to_string_lossy().chars().take(MAX_SHOWN_PATH_CHARACTERS).collect();
    format!("save /{shown}")
}

/// Returns whether `error` means that a path is gone, or is no longer what it was a moment ago.
pub fn is_gone(error: &io::Error) -> bool {
    matches!(Errno::from_io_error(error), Some(Errno::NOENT | Errno::NOTDIR | Errno::LOOP | Errno::NXIO))
}

pub fn attributes(stat: &Stat) -> FileAttributes {
    FileAttributes {
        mode: stat.st_mode & PERMISSION_BITS,
        uid: stat.st_uid,
        gid: stat.st_gid,
        seconds: stat.st_mtime,
        nanos: stat.st_mtime_nsec as i64,
    }
}

impl Upper {
    pub fn new(top: OwnedFd) -> io::Result<Self> {
        let disk = fs::fstatvfs(&top)?;
        Ok(Self { top, last_folder: None, size_budget: disk.f_blocks * disk.f_frsize + MAX_HOLE_BYTES })
    }

    /// Returns the folder that holds `path`, and the name of `path` in that folder.
    pub fn locate<'a>(&mut self, path: &'a Path) -> io::Result<(BorrowedFd<'_>, &'a OsStr)> {
        if path.as_os_str().len() > MAX_PATH_BYTES {
            return Err(Errno::NAMETOOLONG.into());
        }
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else {
            return Ok((self.top.as_fd(), OsStr::new(".")));
        };
        let last_folder = match self.last_folder.take() {
            Some((last_path, folder)) if last_path == parent => (last_path, folder),
            _ => (parent.to_owned(), self.open_folder(parent)?),
        };
        let (_, folder) = &*self.last_folder.insert(last_folder);
        Ok((folder.as_fd(), name))
    }

    fn open_folder(&self, path: &Path) -> io::Result<OwnedFd> {
        let mut folder = self.top.try_clone()?;
        for name in path {
            folder = fs::openat(&folder, name, OPEN_FLAGS | OFlags::DIRECTORY, Mode::empty())?;
        }
        Ok(folder)
    }

    pub fn stat(&mut self, path: &Path) -> io::Result<Stat> {
        let (folder, name) = self.locate(path)?;
        Ok(fs::statat(folder, name, AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn open(&mut self, path: &Path) -> io::Result<OwnedFd> {
        let (folder, name) = self.locate(path)?;
        Ok(fs::openat(folder, name, OPEN_FLAGS, Mode::empty())?)
    }

    /// Opens a regular file in order to read all of it, and returns it with its metadata.
    pub fn open_file(&mut self, path: &Path) -> io::Result<(File, Stat)> {
        let file = self.open(path)?;
        let stat = fs::fstat(&file)?;
        let too_sparse = || io::Error::other("sparse files have more than 16 GiB of holes; remove or shorten this one");
        self.size_budget = self.size_budget.checked_sub(stat.st_size as u64).ok_or_else(too_sparse)?;
        Ok((file.into(), stat))
    }

    pub fn link_target(&mut self, path: &Path) -> io::Result<RawPath> {
        let (folder, name) = self.locate(path)?;
        Ok(RawPath::new(fs::readlinkat(folder, name, Vec::new())?.as_bytes()))
    }

    /// Returns the paths in `folder` that are to be saved. They are sorted, so that an unchanged layer gives the same
    /// pages each time.
    pub fn list(&mut self, folder: &Path) -> io::Result<Vec<PathBuf>> {
        let mut paths = Vec::new();
        for entry in Dir::new(self.open(folder)?)? {
            let name = OsString::from(OsStr::from_bytes(entry?.file_name().to_bytes()));
            if name != "." && name != ".." {
                paths.push(folder.join(name));
            }
        }
        paths.retain(|path| is_saved(path));
        paths.sort();
        Ok(paths)
    }

    /// Returns whether the overlay has marked a folder as hiding the same folder in the lower layers.
    pub fn is_opaque(&mut self, folder: &Path) -> io::Result<bool> {
        let mut value = [0; 1];
        let has_attribute = fs::fgetxattr(self.open(folder)?, "trusted.overlay.opaque", &mut value).is_ok();
        Ok(has_attribute && value == *b"y")
    }
}
