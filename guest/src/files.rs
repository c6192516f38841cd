//! Reads, writes and removes files for the host, as root.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt, fchown, lchown};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};

use hearth_link::Stream;
use hearth_link::message::{FileEntry, FileKind};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::Step;
use crate::account::Account;
use crate::processes::Processes;
use crate::serve::{reply, send_list};

/// Begins the name of a file that is still being written.
pub const UNFINISHED: &str = ".hearth-upload-";
const PIECE: usize = 128 << 10;

pub fn is_unfinished(name: &str) -> bool {
    name.starts_with(UNFINISHED)
}

pub fn describe(path: &Path, metadata: &Metadata) -> FileEntry {
    let kind = match metadata.file_type() {
        kind if kind.is_file() => FileKind::File,
        kind if kind.is_dir() => FileKind::Folder,
        kind if kind.is_symlink() => FileKind::Link,
        _ => FileKind::Other,
    };
    let name = path.file_name().unwrap_or_default().to_string_lossy().into();
    FileEntry { name, kind, bytes: metadata.len(), mode: metadata.mode() & 0o7777, modified: metadata.mtime() }
}

pub async fn read(path: &Path, stream: &mut Stream) -> io::Result<()> {
    // A pipe or a device must not block the guest.
    let open = || {
        let file = File::options().read(true).custom_flags(libc::O_NONBLOCK | libc::O_NOCTTY).open(path)?;
        match describe(path, &file.metadata()?) {
            entry @ FileEntry { kind: FileKind::File | FileKind::Folder, .. } => Ok((file, entry)),
            _ => Err(io::Error::other("it is not a file or a folder")),
        }
    };
    let (mut file, entry) = match open().step(&format!("read {}", path.display())) {
        Ok(found) => found,
        Err(error) => return reply::<()>(stream, Err(error)).await,
    };
    reply(stream, Ok(&entry)).await?;
    if entry.kind == FileKind::Folder {
        let entries = fs::read_dir(path)?.flatten();
        return send_list(stream, entries.filter_map(|entry| Some(describe(&entry.path(), &entry.metadata().ok()?))))
            .await;
    }
    let mut piece = vec![0; PIECE];
    while let count @ 1.. = file.read(&mut piece)? {
        stream.write_all(&piece[..count]).await?;
    }
    Ok(())
}

/// Removed unless it has been renamed, also when a new incarnation drops its task.
struct Unfinished(PathBuf);

impl Drop for Unfinished {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The file changes only once all of it has come. One that exists keeps its owner, and its mode unless one is given.
pub async fn write(
    processes: &Processes,
    path: &Path,
    user: &str,
    mode: Option<u32>,
    source: &mut Stream,
) -> io::Result<FileEntry> {
    static COUNT: AtomicU64 = AtomicU64::new(0);
    processes.until_proceeding().await;
    let account = Account::prepare(user)?;
    let path = path.canonicalize().unwrap_or_else(|_| path.into());
    let old = path.metadata().ok();
    let folder = path.parent().filter(|_| old.as_ref().is_none_or(Metadata::is_file));
    let folder =
        folder.ok_or_else(|| io::Error::other("it is a folder, or a special file; add the name of the file"))?;
    make_folders(folder, &account)?;
    let unfinished = Unfinished(folder.join(format!("{UNFINISHED}{}", COUNT.fetch_add(1, Ordering::Relaxed))));
    let mut file = File::create_new(&unfinished.0)?;
    let mut piece = Vec::with_capacity(PIECE);
    while source.read_buf(&mut piece).await? > 0 {
        file.write_all(&piece)?;
        piece.clear();
    }
    let (uid, gid) = old.as_ref().map_or((account.uid, account.gid), |old| (old.uid(), old.gid()));
    fchown(&file, Some(uid), Some(gid))?;
    file.set_permissions(Permissions::from_mode(mode.or(old.map(|old| old.mode())).unwrap_or(0o644) & 0o7777))?;
    processes.until_proceeding().await;
    fs::rename(&unfinished.0, &path)?;
    Ok(describe(&path, &file.metadata()?))
}

/// Those that are missing, for `account`.
pub fn make_folders(folder: &Path, account: &Account) -> io::Result<()> {
    for missing in folder.ancestors().take_while(|folder| !folder.exists()).collect::<Vec<_>>().into_iter().rev() {
        fs::create_dir(missing)?;
        lchown(missing, Some(account.uid), Some(account.gid))?;
    }
    Ok(())
}

/// A folder goes with all that it holds. A link is not followed.
pub fn remove(path: &Path) -> io::Result<()> {
    // With a final slash, a link would stand for its target.
    let path: PathBuf = path.components().collect();
    if path.symlink_metadata()?.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}
