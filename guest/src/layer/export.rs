//! Sends the overlay's upper layer, which holds everything that the sandbox has written, to the host.
//!
//! The host halts the user's processes first, so the files do not change meanwhile.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use hearth_link::Stream;
use hearth_link::disk::{FileAttributes, MAGIC, PAGE, RawPath, Record};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use tokio::io::AsyncWriteExt;

use crate::error::Context;
use crate::files::{PERMISSION_BITS, UPLOAD_PREFIX};

/// Other filesystems are mounted on these folders, so whatever the layer has in their place is never seen.
const MOUNT_POINTS: [&str; 4] = ["dev", "proc", "run/hearth", "sys"];
/// The most content in one `Data` record.
const CHUNK_BYTES: usize = 256 << 10;
/// The limit on the holes in all sparse files together. gVisor does not say where a file's holes are, so they take as
/// long to read as content does.
const MAX_HOLE_BYTES: u64 = 16 << 30;
/// A batch is sent once it has this much content, or `BATCH_RECORDS` records.
const BATCH_BYTES: usize = 512 << 10;
const BATCH_RECORDS: usize = 512;
/// How much of a path an error shows.
const MAX_SHOWN_PATH_CHARACTERS: usize = 100;

/// Writes everything in the folder `upper` to `stream`.
pub async fn export(upper: OwnedFd, stream: &mut Stream) -> io::Result<()> {
    let disk = fs::fstatvfs(&upper)?;
    let mut exporter = Exporter {
        upper,
        stream,
        batch_records: Vec::new(),
        batch_content: Vec::new(),
        first_paths: HashMap::new(),
        pending_folders: vec![Vec::new()],
        size_budget: disk.f_blocks * disk.f_frsize + MAX_HOLE_BYTES,
    };

    while let Some(folder) = exporter.pending_folders.pop() {
        for path in exporter.list(&folder)? {
            let shown: String = String::from_utf8_lossy(&path).chars().take(MAX_SHOWN_PATH_CHARACTERS).collect();
            exporter.add_entry(path).await.context(&format!("save /{shown}"))?;
        }
    }
    exporter.batch_records.push(Record::End);
    exporter.send_batch().await
}

/// An export in progress. Its paths are bytes, relative to `upper`. The empty path is `upper` itself.
struct Exporter<'a> {
    upper: OwnedFd,
    stream: &'a mut Stream,
    batch_records: Vec<Record>,
    /// The content of the batch's `Data` records, each padded to whole pages.
    batch_content: Vec<u8>,
    /// The first path that was seen of each file that has several hard links, by inode.
    first_paths: HashMap<u64, RawPath>,
    pending_folders: Vec<Vec<u8>>,
    /// How large the remaining files may be together, including their holes.
    size_budget: u64,
}

impl Exporter<'_> {
    fn open(&self, path: &[u8]) -> io::Result<OwnedFd> {
        let path = if path.is_empty() { b"." } else { path };
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(fs::openat(&self.upper, path, flags, Mode::empty())?)
    }

    /// Returns the paths in `folder` that are to be saved. They are sorted, so that an unchanged layer gives the same
    /// pages each time.
    fn list(&self, folder: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut paths = Vec::new();
        for entry in Dir::new(self.open(folder)?)? {
            let name = entry?.file_name().to_bytes().to_owned();
            if name == b"." || name == b".." || name.starts_with(UPLOAD_PREFIX.as_bytes()) {
                continue;
            }
            let path = if folder.is_empty() { name } else { [folder, b"/", &name].concat() };
            if !MOUNT_POINTS.iter().any(|mount_point| mount_point.as_bytes() == path) {
                paths.push(path);
            }
        }
        paths.sort();
        Ok(paths)
    }

    /// Adds the records for one path. A folder's entries are left for later.
    async fn add_entry(&mut self, raw_path: Vec<u8>) -> io::Result<()> {
        let stat = fs::statat(&self.upper, &raw_path, AtFlags::SYMLINK_NOFOLLOW)?;
        let path = RawPath::new(&raw_path);
        let stamp = FileAttributes {
            mode: stat.st_mode & PERMISSION_BITS,
            uid: stat.st_uid,
            gid: stat.st_gid,
            seconds: stat.st_mtime,
            nanos: stat.st_mtime_nsec as i64,
        };

        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let opaque = self.is_opaque(&raw_path)?;
                self.pending_folders.push(raw_path);
                self.add_record(Record::Folder { path, stamp, opaque }).await
            }
            FileType::RegularFile => {
                if let Some(first_path) = self.first_paths.get(&stat.st_ino) {
                    return self.add_record(Record::HardLink { path, to: first_path.clone() }).await;
                }
                if stat.st_nlink > 1 {
                    self.first_paths.insert(stat.st_ino, path.clone());
                }
                let size = stat.st_size as u64;
                self.add_record(Record::File { path, stamp, bytes: size }).await?;
                self.add_content(self.open(&raw_path)?.into(), size).await
            }
            FileType::Symlink => {
                let target = fs::readlinkat(&self.upper, &raw_path, Vec::new())?;
                self.add_record(Record::Link { path, stamp, to: RawPath::new(target.as_bytes()) }).await
            }
            FileType::Fifo => self.add_record(Record::Pipe { path, stamp }).await,
            // This is either a whiteout, which marks a removed file, or a socket, which is useless without its process.
            _ => self.add_record(Record::Removed { path }).await,
        }
    }

    /// Returns whether the overlay has marked a folder as hiding the same folder in the lower layers.
    fn is_opaque(&self, folder: &[u8]) -> io::Result<bool> {
        let mut value = [0; 1];
        let has_attribute = fs::fgetxattr(self.open(folder)?, "trusted.overlay.opaque", &mut value).is_ok();
        Ok(has_attribute && value == *b"y")
    }

    /// Adds a `Data` record for each chunk of `file` that is not all zeros.
    async fn add_content(&mut self, file: File, size: u64) -> io::Result<()> {
        if size > self.size_budget {
            return Err(io::Error::other("sparse files have more than 16 GiB of holes; remove or shorten this one"));
        }
        self.size_budget -= size;

        for offset in (0..size).step_by(CHUNK_BYTES) {
            let start = self.batch_content.len();
            let bytes = (size - offset).min(CHUNK_BYTES as u64) as usize;
            self.batch_content.resize(start + bytes.next_multiple_of(PAGE), 0);
            file.read_exact_at(&mut self.batch_content[start..start + bytes], offset)?;

            let is_all_zeros = self.batch_content[start..].chunks(PAGE).all(|page| page == [0; PAGE]);
            if is_all_zeros {
                self.batch_content.truncate(start);
                // A huge sparse file must not keep the guest from seeing that the host has cancelled the export.
                tokio::task::yield_now().await;
            } else {
                self.add_record(Record::Data { offset, bytes }).await?;
            }
        }
        Ok(())
    }

    /// Adds a record to the batch, and sends the batch if it is full.
    async fn add_record(&mut self, record: Record) -> io::Result<()> {
        self.batch_records.push(record);
        if self.batch_records.len() >= BATCH_RECORDS || self.batch_content.len() >= BATCH_BYTES {
            self.send_batch().await?;
        }
        Ok(())
    }

    /// Sends the batch's header, records and content, and begins an empty batch.
    async fn send_batch(&mut self) -> io::Result<()> {
        let json = serde_json::to_vec(&std::mem::take(&mut self.batch_records))?;
        let mut head = [&MAGIC[..], &(json.len() as u32).to_be_bytes(), &json].concat();
        head.resize(head.len().next_multiple_of(PAGE), 0);

        self.stream.write_all(&head).await?;
        self.stream.write_all(&self.batch_content).await?;
        self.batch_content.clear();
        Ok(())
    }
}
