//! Reads the overlay's upper layer. User processes are halted meanwhile.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use hearth_link::Stream;
use hearth_link::disk::{MAGIC, Name, PAGE, Record, Stamp};
use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags};
use tokio::io::AsyncWriteExt;

use super::MOUNTED;
use crate::Step;
use crate::files::UNFINISHED;

const PIECE: usize = 256 << 10;
/// gVisor does not say where a file's holes are, so they are read like all else.
const MAX_HOLES: u64 = 16 << 30;
const BATCH_BYTES: usize = 512 << 10;
const BATCH_RECORDS: usize = 512;

struct Exporter<'a> {
    upper: OwnedFd,
    to: &'a mut Stream,
    records: Vec<Record>,
    data: Vec<u8>,
    /// The first path of each file that has several, by inode.
    linked: HashMap<u64, Name>,
    folders: Vec<Vec<u8>>,
    /// For the lengths of the files that are still to come.
    room: u64,
}

pub async fn export(upper: OwnedFd, to: &mut Stream) -> io::Result<()> {
    let disk = fs::fstatvfs(&upper)?;
    let room = disk.f_blocks * disk.f_frsize + MAX_HOLES;
    let mut exporter = Exporter {
        upper,
        to,
        records: Vec::new(),
        data: Vec::new(),
        linked: HashMap::new(),
        folders: vec![Vec::new()],
        room,
    };
    while let Some(folder) = exporter.folders.pop() {
        for path in exporter.list(&folder)? {
            let shown: String = String::from_utf8_lossy(&path).chars().take(100).collect();
            exporter.add(path).await.step(&format!("save /{shown}"))?;
        }
    }
    exporter.records.push(Record::End);
    exporter.flush().await
}

impl Exporter<'_> {
    fn open(&self, path: &[u8]) -> io::Result<OwnedFd> {
        let flags = OFlags::RDONLY | OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        Ok(fs::openat(&self.upper, if path.is_empty() { b"." } else { path }, flags, Mode::empty())?)
    }

    /// In order, so that an unchanged layer gives the same pages.
    fn list(&self, folder: &[u8]) -> io::Result<Vec<Vec<u8>>> {
        let mut paths = Vec::new();
        for entry in Dir::new(self.open(folder)?)? {
            let name = entry?.file_name().to_bytes().to_owned();
            if name != b"." && name != b".." && !name.starts_with(UNFINISHED.as_bytes()) {
                paths.push(if folder.is_empty() { name } else { [folder, b"/", &name].concat() });
            }
        }
        paths.retain(|path| MOUNTED.iter().all(|mounted| mounted.as_bytes() != path));
        paths.sort();
        Ok(paths)
    }

    async fn add(&mut self, at: Vec<u8>) -> io::Result<()> {
        let stat = fs::statat(&self.upper, &at, AtFlags::SYMLINK_NOFOLLOW)?;
        let path = Name::new(&at);
        let uid = stat.st_uid;
        let gid = stat.st_gid;
        let seconds = stat.st_mtime;
        let nanos = stat.st_mtime_nsec as i64;
        let stamp = Stamp { mode: stat.st_mode & 0o7777, uid, gid, seconds, nanos };
        let record = match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let mut value = [0; 1];
                let opaque =
                    fs::fgetxattr(self.open(&at)?, "trusted.overlay.opaque", &mut value).is_ok() && value == *b"y";
                self.folders.push(at);
                Record::Folder { path, stamp, opaque }
            }
            FileType::RegularFile if let Some(first) = self.linked.get(&stat.st_ino) => {
                Record::HardLink { path, to: first.clone() }
            }
            FileType::RegularFile => {
                self.linked.extend((stat.st_nlink > 1).then(|| (stat.st_ino, path.clone())));
                self.push(Record::File { path, stamp, bytes: stat.st_size as u64 }).await?;
                return self.add_content(self.open(&at)?.into(), stat.st_size as u64).await;
            }
            FileType::Symlink => {
                Record::Link { path, stamp, to: Name::new(fs::readlinkat(&self.upper, &at, Vec::new())?.as_bytes()) }
            }
            FileType::Fifo => Record::Pipe { path, stamp },
            // A whiteout; or a socket, which means nothing without its process.
            _ => Record::Removed { path },
        };
        self.push(record).await
    }

    async fn add_content(&mut self, file: File, size: u64) -> io::Result<()> {
        let too_sparse = || io::Error::other("sparse files have more than 16 GiB of holes; remove or shorten this one");
        self.room = self.room.checked_sub(size).ok_or_else(too_sparse)?;
        for offset in (0..size).step_by(PIECE) {
            let start = self.data.len();
            let bytes = (size - offset).min(PIECE as u64) as usize;
            self.data.resize(start + bytes.next_multiple_of(PAGE), 0);
            file.read_exact_at(&mut self.data[start..start + bytes], offset)?;
            if self.data[start..].chunks(PAGE).all(|page| page == [0; PAGE]) {
                self.data.truncate(start);
                // A huge sparse file must not keep the host's reset from being seen.
                tokio::task::yield_now().await;
            } else {
                self.push(Record::Data { offset, bytes }).await?;
            }
        }
        Ok(())
    }

    async fn push(&mut self, record: Record) -> io::Result<()> {
        self.records.push(record);
        if self.records.len() >= BATCH_RECORDS || self.data.len() >= BATCH_BYTES { self.flush().await } else { Ok(()) }
    }

    async fn flush(&mut self) -> io::Result<()> {
        let json = serde_json::to_vec(&std::mem::take(&mut self.records))?;
        let mut head = [&MAGIC[..], &(json.len() as u32).to_be_bytes(), &json].concat();
        head.resize(head.len().next_multiple_of(PAGE), 0);
        self.to.write_all(&head).await?;
        self.to.write_all(&self.data).await?;
        self.data.clear();
        Ok(())
    }
}
