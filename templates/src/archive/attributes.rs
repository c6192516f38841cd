//! Decides the owner, the mode and the time of each file that is unpacked.

use std::fs::{File, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, fchown, lchown};
use std::path::Path;
use std::time::{Duration, SystemTime};

/// What an archive holds, which decides how far its owners and modes are trusted.
///
/// Only root can set owners. If the server runs as anyone else, everything belongs to root inside a sandbox.
#[derive(Debug, Clone, Copy)]
pub enum Content {
    /// A root filesystem. It keeps its owners and modes, and devices are left out.
    Root,
    /// A function's code, which is given to the user id `owner`. Of each mode, only the execute bit counts, and
    /// programs are made executable.
    Code { owner: u32 },
}

/// The metadata of an unpacked file, folder or link.
#[derive(Debug, Clone, Copy)]
pub struct Attributes {
    pub(crate) uid: u32,
    pub(crate) gid: u32,
    pub(crate) mode: u32,
    /// Seconds since the Unix epoch. Python's cached bytecode is valid only while its source keeps this time.
    pub(crate) mtime: u64,
}

impl Attributes {
    /// Returns the attributes of a folder that has no entry of its own in the archive.
    pub(crate) fn of_implied_folder(content: Content) -> Self {
        let owner = match content {
            Content::Root => 0,
            Content::Code { owner } => owner,
        };
        Self { uid: owner, gid: owner, mode: 0o755, mtime: 0 }
    }

    /// Returns the attributes of an entry. A field that cannot be read gets a default.
    pub(super) fn of_entry(header: &tar::Header, content: Content) -> Self {
        let mode = header.mode().unwrap_or(0o755);
        let mtime = header.mtime().unwrap_or(0).min(u32::MAX.into());
        match content {
            Content::Root => {
                let id_or_root = |id: io::Result<u64>| u32::try_from(id.unwrap_or(0)).unwrap_or(0);
                Self { uid: id_or_root(header.uid()), gid: id_or_root(header.gid()), mode: mode & 0o7777, mtime }
            }
            Content::Code { owner } => {
                let is_executable = header.entry_type().is_dir() || mode & 0o111 != 0;
                Self { uid: owner, gid: owner, mode: if is_executable { 0o755 } else { 0o644 }, mtime }
            }
        }
    }

    /// Sets these attributes on a file or a folder. `extra_mode` is added so that the server can still read and remove
    /// what it unpacked.
    pub(super) fn apply(&self, file: &File, extra_mode: u32) -> io::Result<()> {
        if is_root() {
            fchown(file, Some(self.uid), Some(self.gid))?;
        }
        file.set_permissions(Permissions::from_mode(self.mode | extra_mode))?;
        file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(self.mtime))
    }

    /// Sets the owner of a symbolic link, without following the link.
    pub(super) fn apply_to_symlink(&self, link: &Path) -> io::Result<()> {
        if is_root() {
            lchown(link, Some(self.uid), Some(self.gid))?;
        }
        Ok(())
    }
}

fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}
