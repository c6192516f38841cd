//! Applies a saved layer to the root, before any user process runs.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use hearth_link::Stream;
use hearth_link::disk::{MAGIC, Name, PAGE, Record, Stamp};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use tokio::io::AsyncReadExt;

use crate::{Step, files};

const MAX_BATCH: usize = 64 << 20;

struct Importer<'a> {
    except: Option<&'a Path>,
    /// `None` while a file is passed over.
    file: Option<(File, PathBuf, Stamp)>,
    /// Stamped last, as what is put in a folder changes its time.
    folders: Vec<(PathBuf, Stamp)>,
}

/// What lies in the folder `except` is left out.
pub async fn import(from: &mut Stream, except: Option<&Path>) -> io::Result<()> {
    let mut importer = Importer { except, file: None, folders: Vec::new() };
    let mut buffer = Vec::new();
    loop {
        let mut magic = [0; MAGIC.len()];
        from.read_exact(&mut magic).await?;
        let length = from.read_u32().await? as usize;
        if magic != *MAGIC {
            return Err(io::Error::other("the saved files have a format that this guest does not know"));
        }
        read_padded(from, &mut buffer, MAGIC.len() + 4, length).await?;
        for record in serde_json::from_slice::<Vec<Record>>(&buffer)? {
            if let Record::Data { offset, bytes } = record {
                read_padded(from, &mut buffer, 0, bytes).await?;
                importer.file.iter().try_for_each(|(file, ..)| write_sparse(file, &buffer, offset))?;
                continue;
            }
            importer.file.take().map_or(Ok(()), |(_, path, stamp)| apply(&stamp, &path))?;
            match record {
                Record::End => return importer.folders.iter().try_for_each(|(path, stamp)| apply(stamp, path)),
                record => importer.add(record)?,
            }
        }
    }
}

/// `start` is how far into a page the bytes begin.
async fn read_padded(from: &mut Stream, buffer: &mut Vec<u8>, start: usize, count: usize) -> io::Result<()> {
    if count > MAX_BATCH {
        return Err(io::ErrorKind::InvalidData.into());
    }
    buffer.resize((start + count).next_multiple_of(PAGE) - start, 0);
    from.read_exact(buffer).await?;
    buffer.truncate(count);
    Ok(())
}

/// Zeros may have been holes, and filling them could overflow the disk.
fn write_sparse(file: &File, bytes: &[u8], mut offset: u64) -> io::Result<()> {
    let is_zero: Vec<bool> = bytes.chunks(PAGE).map(|page| page == [0; PAGE]).collect();
    let mut rest = bytes;
    for run in is_zero.chunk_by(|one, other| one == other) {
        let (pages, later) = rest.split_at(rest.len().min(run.len() * PAGE));
        if !run[0] {
            file.write_all_at(pages, offset)?;
        }
        (rest, offset) = (later, offset + pages.len() as u64);
    }
    Ok(())
}

impl Importer<'_> {
    fn place(&self, name: &Name) -> Option<PathBuf> {
        Some(Path::new("/").join(name.path())).filter(|path| self.except.is_none_or(|except| !path.starts_with(except)))
    }

    fn add(&mut self, record: Record) -> io::Result<()> {
        use Record::*;
        let (Folder { path, .. }
        | File { path, .. }
        | HardLink { path, .. }
        | Link { path, .. }
        | Pipe { path, .. }
        | Removed { path }) = &record
        else {
            return Ok(());
        };
        let Some(path) = self.place(path) else { return Ok(()) };
        let what = format!("restore {}", path.display());
        self.make(path, record).step(&what)
    }

    fn make(&mut self, path: PathBuf, record: Record) -> io::Result<()> {
        let old = path.symlink_metadata().ok();
        let merges =
            matches!(record, Record::Folder { opaque: false, .. }) && old.as_ref().is_some_and(fs::Metadata::is_dir);
        if old.is_some() && !merges {
            files::remove(&path)?;
        }
        match record {
            Record::Folder { stamp, .. } => {
                fs::create_dir_all(&path)?;
                self.folders.push((path, stamp));
            }
            Record::File { stamp, bytes, .. } => {
                let file = File::create_new(&path)?;
                file.set_len(bytes)?;
                self.file = Some((file, path, stamp));
            }
            Record::HardLink { to, .. } => {
                let to = self
                    .place(&to)
                    .ok_or_else(|| io::Error::other("it is a hard link to a file that is left out; copy it instead"))?;
                let old = to.metadata()?;
                fs::hard_link(to, &path)?;
                // gVisor's overlay gives the file to whoever links it.
                lchown(&path, Some(old.uid()), Some(old.gid()))?;
                fs::set_permissions(&path, old.permissions())?;
            }
            Record::Link { stamp, to, .. } => {
                symlink(to.path(), &path)?;
                apply(&stamp, &path)?;
            }
            Record::Pipe { stamp, .. } => {
                rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::empty(), 0)?;
                apply(&stamp, &path)?;
            }
            Record::Removed { .. } | Record::Data { .. } | Record::End => {}
        }
        Ok(())
    }
}

fn apply(stamp: &Stamp, path: &Path) -> io::Result<()> {
    lchown(path, Some(stamp.uid), Some(stamp.gid))?;
    if !path.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(stamp.mode))?;
    }
    let time = Timespec { tv_sec: stamp.seconds, tv_nsec: stamp.nanos };
    Ok(rustix::fs::utimensat(
        CWD,
        path,
        &Timestamps { last_access: time, last_modification: time },
        AtFlags::SYMLINK_NOFOLLOW,
    )?)
}
