//! Downloads, uploads and removes files for the host.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use hearth_link::Stream;
use hearth_link::message::{FileEntry, FileKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::account::Account;
use crate::error::Context;
use crate::processes::Processes;
use crate::reply::{send_list, send_refusal, send_result};

/// The name of an upload's temporary file begins with this.
pub const UPLOAD_PREFIX: &str = ".hearth-upload-";
/// The bits of a mode that `chmod` sets, as opposed to those that give the type of the file.
pub const PERMISSION_BITS: u32 = 0o7777;
const DEFAULT_MODE: u32 = 0o644;
const CHUNK_BYTES: usize = 128 << 10;

/// Returns whether `name` is that of an upload's temporary file, which `PathRequest::List` and watchers leave out.
pub fn is_partial_upload(name: &str) -> bool {
    name.starts_with(UPLOAD_PREFIX)
}

pub fn describe(path: &Path, metadata: &Metadata) -> FileEntry {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => FileKind::Link,
        _ => FileKind::Other,
    };
    FileEntry {
        name: path.file_name().unwrap_or_default().to_string_lossy().into(),
        kind,
        bytes: metadata.len(),
        mode: metadata.mode() & PERMISSION_BITS,
        modified: metadata.mtime(),
    }
}

/// Replies with the entry for `path`, and then sends the file's bytes or the folder's entries.
pub async fn read(path: &Path, stream: &mut Stream) -> io::Result<()> {
    let (mut file, entry) = match open_file_or_folder(path).context(&format!("read {}", path.display())) {
        Ok(opened) => opened,
        Err(error) => return send_refusal(stream, error).await,
    };
    send_result(stream, Ok(&entry)).await?;

    if entry.kind == FileKind::Folder {
        let children = fs::read_dir(path)?.flatten().filter_map(|child| {
            let metadata = child.metadata().ok()?;
            Some(describe(&child.path(), &metadata))
        });
        return send_list(stream, children).await;
    }

    let mut chunk = vec![0; CHUNK_BYTES];
    while let count @ 1.. = file.read(&mut chunk)? {
        stream.write_all(&chunk[..count]).await?;
    }
    Ok(())
}

fn open_file_or_folder(path: &Path) -> io::Result<(File, FileEntry)> {
    // Opening a pipe or a device must not block the guest.
    let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
    let entry = describe(path, &file.metadata()?);
    match entry.kind {
        FileKind::File | FileKind::Folder => Ok((file, entry)),
        FileKind::Link | FileKind::Other => Err(io::Error::other("it is not a file or a folder")),
    }
}

/// The temporary file of an upload. Unless it has been renamed, it is removed on drop, which also happens when a new
/// incarnation drops the upload's task.
struct PartialUpload {
    path: PathBuf,
}

impl PartialUpload {
    fn in_folder(folder: &Path) -> Self {
        static NEXT_NUMBER: AtomicU64 = AtomicU64::new(0);
        let number = NEXT_NUMBER.fetch_add(1, Ordering::Relaxed);
        Self { path: folder.join(format!("{UPLOAD_PREFIX}{number}")) }
    }
}

impl Drop for PartialUpload {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// Replaces the file at `path` with all of `source`. The file changes only once everything has arrived.
///
/// A new file, and any missing folder above it, belongs to `user`. An existing file keeps its owner, and also its mode
/// unless `mode` is given.
pub async fn write(
    processes: &Processes,
    path: &Path,
    user: &str,
    mode: Option<u32>,
    source: &mut Stream,
) -> io::Result<FileEntry> {
    processes.until_resumed().await;
    let account = Account::prepare(user)?;

    // Writing to a link replaces its target.
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let existing = path.metadata().ok();
    let folder = match path.parent() {
        Some(folder) if existing.as_ref().is_none_or(Metadata::is_file) => folder,
        _ => return Err(io::Error::other("it is a folder, or a special file; add the name of the file")),
    };
    create_folders(folder, &account)?;

    let upload = PartialUpload::in_folder(folder);
    let mut file = File::create_new(&upload.path)?;
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while source.read_buf(&mut chunk).await? > 0 {
        file.write_all(&chunk)?;
        chunk.clear();
    }

    match &existing {
        Some(existing) => fchown(&file, Some(existing.uid()), Some(existing.gid()))?,
        None => fchown(&file, Some(account.uid), Some(account.gid))?,
    }
    let existing_mode = existing.map(|existing| existing.mode());
    let mode = mode.or(existing_mode).unwrap_or(DEFAULT_MODE);
    file.set_permissions(Permissions::from_mode(mode & PERMISSION_BITS))?;

    // The sandbox may have been halted for a snapshot during the upload.
    processes.until_resumed().await;
    fs::rename(&upload.path, &path)?;
    Ok(describe(&path, &file.metadata()?))
}

/// Creates `folder` and the missing folders above it. The new folders belong to `account`.
pub fn create_folders(folder: &Path, account: &Account) -> io::Result<()> {
    let missing: Vec<&Path> = folder.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    for path in missing.into_iter().rev() {
        fs::create_dir(path)?;
        lchown(path, Some(account.uid), Some(account.gid))?;
    }
    Ok(())
}

/// Removes a file, or a folder with everything in it. A link is removed, not followed.
pub fn remove(path: &Path) -> io::Result<()> {
    // This drops a final slash, with which a link would stand for its target.
    let path: PathBuf = path.components().collect();
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}
