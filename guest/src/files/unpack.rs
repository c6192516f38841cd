//! Writes the files of a tar from the host to a [`Destination`].

use std::fs::{self, File, Permissions};
use std::io::{self, BufReader, Seek, Write};
use std::os::unix::fs::{PermissionsExt, chown, lchown, symlink};
use std::path::Path;
use std::time::{Duration, SystemTime};

use hearth_link::Stream;
use hearth_link::copy::Destination;
use tar::{Archive, Entry, EntryType};
use tokio::io::AsyncReadExt;

use super::content::{PERMISSION_BITS, remove};
use crate::account::Owner;
use crate::error::Context;
use crate::root::Disk;

const CHUNK_BYTES: usize = 256 << 10;

pub async fn unpack(destination: &Destination, disk: &Disk, source: &mut Stream) -> io::Result<()> {
    let owner = destination.owner.as_deref().map(Owner::find).transpose()?;
    let mut tar = disk.unnamed_file()?;
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while source.read_buf(&mut chunk).await? > 0 {
        tar.write_all(&chunk)?;
        chunk.clear();
    }

    let path = Path::new(&destination.path);
    let is_folder = destination.path.ends_with('/') || path.is_dir() || holds_folder(&mut tar)?;
    let folder = if is_folder { path } else { path.parent().unwrap_or(path) };
    let is_new_folder = !folder.exists();
    create_folders(folder, owner).context(&format!("make the folder {}", folder.display()))?;

    tar.rewind()?;
    for entry in Archive::new(BufReader::new(tar)).entries()? {
        let entry = entry?;
        let name = entry.path()?.into_owned();
        // A folder that was there already keeps its owner and its mode.
        if name == Path::new(".") && !is_new_folder {
            continue;
        }
        let target = if is_folder { path.join(name) } else { path.into() };
        write_entry(entry, folder, &target, owner, destination.mode).context(&format!("write {}", target.display()))?;
    }
    Ok(())
}

pub fn ensure_folder(folder: &Destination) -> io::Result<()> {
    let path = Path::new(&folder.path);
    let owner = folder.owner.as_deref().map(Owner::find).transpose()?;
    create_folders(path, owner).context(&format!("make the folder {}", folder.path))?;
    let Some(mode) = folder.mode else { return Ok(()) };
    chown(path, owner.map(|owner| owner.uid), owner.map(|owner| owner.gid))?;
    fs::set_permissions(path, Permissions::from_mode(mode))
}

fn holds_folder(tar: &mut File) -> io::Result<bool> {
    tar.rewind()?;
    let mut archive = Archive::new(tar);
    Ok(archive.entries_with_seek()?.flatten().any(|entry| entry.header().entry_type().is_dir()))
}

fn create_folders(folder: &Path, owner: Option<Owner>) -> io::Result<()> {
    let missing: Vec<&Path> = folder.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    fs::create_dir_all(folder)?;
    let Some(Owner { uid, gid }) = owner else { return Ok(()) };
    missing.into_iter().try_for_each(|path| lchown(path, Some(uid), Some(gid)))
}

/// Creates `target`. The target of a hard link is relative to `folder`.
fn write_entry(
    mut entry: Entry<'_, BufReader<File>>,
    folder: &Path,
    target: &Path,
    owner: Option<Owner>,
    mode: Option<u32>,
) -> io::Result<()> {
    let header = entry.header().clone();
    let kind = header.entry_type();
    // A link to a folder stays, so that a copy into `/lib` ends up in `/usr/lib`.
    let merges = kind.is_dir() && target.is_dir();
    if !merges && target.symlink_metadata().is_ok() {
        remove(target)?;
    }
    match kind {
        EntryType::Directory if merges => {}
        EntryType::Directory => fs::create_dir(target)?,
        EntryType::Symlink => symlink(entry.link_name()?.unwrap_or_default(), target)?,
        EntryType::Link => fs::hard_link(folder.join(entry.link_name()?.unwrap_or_default()), target)?,
        _ => {
            let mut file = File::create_new(target)?;
            io::copy(&mut entry, &mut file)?;
            // Python's cached bytecode is valid only while its source keeps this time.
            file.set_modified(SystemTime::UNIX_EPOCH + Duration::from_secs(header.mtime()?.min(u32::MAX.into())))?;
        }
    }

    let Owner { uid, gid } = owner.unwrap_or(Owner { uid: header.uid()? as u32, gid: header.gid()? as u32 });
    lchown(target, Some(uid), Some(gid))?;
    if target.is_symlink() {
        return Ok(());
    }
    fs::set_permissions(target, Permissions::from_mode(mode.unwrap_or(header.mode()?) & PERMISSION_BITS))
}
