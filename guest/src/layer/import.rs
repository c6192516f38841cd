//! Applies the saved files of an earlier sandbox to this sandbox's root. This happens before any user process runs.

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, lchown, symlink};
use std::path::{Path, PathBuf};

use hearth_link::Stream;
use hearth_link::disk::{BATCH_HEADER_BYTES, FileAttributes, MAGIC, PAGE, RawPath, Record};
use rustix::fs::{AtFlags, CWD, FileType, Mode, Timespec, Timestamps};
use tokio::io::AsyncReadExt;

use crate::error::Context;
use crate::files;

/// The limit on a batch's list of records, and on the content of one `Data` record.
const MAX_READ_BYTES: usize = 64 << 20;

/// Reads saved files from `stream`, and creates them.
pub async fn import(stream: &mut Stream) -> io::Result<()> {
    let mut importer = Importer { current_file: None, folders: Vec::new() };
    let mut buffer = Vec::new();
    loop {
        for record in read_records(stream, &mut buffer).await? {
            match record {
                Record::Data { offset, bytes } => {
                    let offset_in_page = 0;
                    read_padded(stream, &mut buffer, offset_in_page, bytes).await?;
                    if let Some(current) = &importer.current_file {
                        write_sparse(&current.file, &buffer, offset)?;
                    }
                }
                Record::End => return importer.finish(),
                record => importer.add_entry(record)?,
            }
        }
    }
}

/// Reads the start of the next batch, and returns its records. The content of its `Data` records comes next.
async fn read_records(stream: &mut Stream, buffer: &mut Vec<u8>) -> io::Result<Vec<Record>> {
    let mut magic = [0; MAGIC.len()];
    stream.read_exact(&mut magic).await?;
    let length = stream.read_u32().await? as usize;
    if magic != *MAGIC {
        return Err(io::Error::other("the saved files have a format that this guest does not know"));
    }
    read_padded(stream, buffer, BATCH_HEADER_BYTES, length).await?;
    Ok(serde_json::from_slice(buffer)?)
}

/// Reads `count` bytes into `buffer`, and skips the padding up to the next page. The bytes begin at `offset_in_page`.
async fn read_padded(stream: &mut Stream, buffer: &mut Vec<u8>, offset_in_page: usize, count: usize) -> io::Result<()> {
    if count > MAX_READ_BYTES {
        return Err(io::ErrorKind::InvalidData.into());
    }
    let padded_count = (offset_in_page + count).next_multiple_of(PAGE) - offset_in_page;
    buffer.resize(padded_count, 0);
    stream.read_exact(buffer).await?;
    buffer.truncate(count);
    Ok(())
}

/// Writes `bytes` at `offset`, but skips pages of zeros. Those may have been holes, and filling them could overflow the
/// disk.
fn write_sparse(file: &File, bytes: &[u8], offset: u64) -> io::Result<()> {
    let page_is_zero: Vec<bool> = bytes.chunks(PAGE).map(|page| page == [0; PAGE]).collect();
    let mut start = 0;
    // Each run of pages that have content takes one write.
    for run in page_is_zero.chunk_by(|left, right| left == right) {
        let end = bytes.len().min(start + run.len() * PAGE);
        let is_zero = run[0];
        if !is_zero {
            file.write_all_at(&bytes[start..end], offset + start as u64)?;
        }
        start = end;
    }
    Ok(())
}

/// An import in progress.
struct Importer {
    /// The file that `Data` records are written to.
    current_file: Option<OpenFile>,
    /// The folders so far. Their attributes are set last, because creating an entry changes a folder's time.
    folders: Vec<(PathBuf, FileAttributes)>,
}

/// A file whose attributes are to be set once its content has been written.
struct OpenFile {
    file: File,
    path: PathBuf,
    attributes: FileAttributes,
}

impl Importer {
    /// Finishes the previous file, and applies a record that has a path.
    fn add_entry(&mut self, record: Record) -> io::Result<()> {
        self.finish_file()?;
        let Some(path) = record.path().map(destination) else { return Ok(()) };
        let step = format!("restore {}", path.display());
        self.replace_entry(path, record).context(&step)
    }

    /// Makes `path` what `record` describes. Whatever is there is removed first, unless two folders are to be merged.
    fn replace_entry(&mut self, path: PathBuf, record: Record) -> io::Result<()> {
        if let Ok(existing) = path.symlink_metadata() {
            let merges = existing.is_dir() && matches!(record, Record::Folder { opaque: false, .. });
            if !merges {
                files::remove(&path)?;
            }
        }

        match record {
            Record::Folder { stamp, .. } => {
                fs::create_dir_all(&path)?;
                self.folders.push((path, stamp));
            }
            Record::File { stamp, bytes, .. } => {
                let file = File::create_new(&path)?;
                file.set_len(bytes)?;
                self.current_file = Some(OpenFile { file, path, attributes: stamp });
            }
            Record::HardLink { to, .. } => self.create_hard_link(&path, &to)?,
            Record::Link { stamp, to, .. } => {
                symlink(to.path(), &path)?;
                set_attributes(&path, &stamp)?;
            }
            Record::Pipe { stamp, .. } => {
                rustix::fs::mknodat(CWD, &path, FileType::Fifo, Mode::empty(), 0)?;
                set_attributes(&path, &stamp)?;
            }
            Record::Removed { .. } | Record::Data { .. } | Record::End => {}
        }
        Ok(())
    }

    fn create_hard_link(&self, path: &Path, saved_target: &RawPath) -> io::Result<()> {
        let target = destination(saved_target);
        let metadata = target.metadata()?;
        fs::hard_link(target, path)?;

        // gVisor's overlay gives the file to whoever links it, so its owner and its mode are put back.
        lchown(path, Some(metadata.uid()), Some(metadata.gid()))?;
        fs::set_permissions(path, metadata.permissions())
    }

    /// Closes the file that was being written, if there is one, and sets its attributes.
    fn finish_file(&mut self) -> io::Result<()> {
        match self.current_file.take() {
            Some(finished) => set_attributes(&finished.path, &finished.attributes),
            None => Ok(()),
        }
    }

    /// Sets the attributes of the last file and of all folders.
    fn finish(mut self) -> io::Result<()> {
        self.finish_file()?;
        for (path, attributes) in &self.folders {
            set_attributes(path, attributes)?;
        }
        Ok(())
    }
}

fn destination(saved_path: &RawPath) -> PathBuf {
    Path::new("/").join(saved_path.path())
}

/// Sets the owner, the mode and the times of `path`, without following a link.
fn set_attributes(path: &Path, attributes: &FileAttributes) -> io::Result<()> {
    lchown(path, Some(attributes.uid), Some(attributes.gid))?;
    if !path.is_symlink() {
        fs::set_permissions(path, Permissions::from_mode(attributes.mode))?;
    }
    let time = Timespec { tv_sec: attributes.seconds, tv_nsec: attributes.nanos };
    let times = Timestamps { last_access: time, last_modification: time };
    Ok(rustix::fs::utimensat(CWD, path, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
