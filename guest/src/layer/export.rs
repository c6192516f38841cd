//! Sends everything that the sandbox has written to the host, in one piece. Builds save their files this way.
//!
//! The host halts the user's processes first, so the files do not change meanwhile.

use std::collections::HashMap;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hearth_link::Stream;
use hearth_link::disk::{MAGIC, PAGE, RawPath, Record};
use rustix::fs::FileType;

use super::batch::BatchWriter;
use super::upper::{self, Upper};
use crate::error::Context;

/// The most content in one `Data` record.
const CHUNK_BYTES: usize = 256 << 10;

/// Writes everything in `upper` to `stream`.
pub async fn export(upper: Upper, stream: &mut Stream) -> io::Result<()> {
    let mut exporter = Exporter {
        upper,
        output: BatchWriter::new(stream, MAGIC),
        first_paths: HashMap::new(),
        pending_folders: vec![PathBuf::new()],
    };
    while let Some(folder) = exporter.pending_folders.pop() {
        for path in exporter.upper.list(&folder)? {
            exporter.add_entry(&path).await.context(&upper::saving(&path))?;
        }
    }
    exporter.output.add(Record::End).await?;
    exporter.output.flush().await
}

/// An export in progress.
struct Exporter<'a> {
    upper: Upper,
    output: BatchWriter<'a, Record>,
    /// The first path that was seen of each file that has several hard links, by inode.
    first_paths: HashMap<u64, RawPath>,
    pending_folders: Vec<PathBuf>,
}

impl Exporter<'_> {
    /// Adds the records for one path. A folder's entries are left for later.
    async fn add_entry(&mut self, source: &Path) -> io::Result<()> {
        let stat = self.upper.stat(source)?;
        let path = RawPath::of(source);
        let stamp = upper::attributes(&stat);

        match FileType::from_raw_mode(stat.st_mode) {
            FileType::Directory => {
                let opaque = self.upper.is_opaque(source)?;
                self.pending_folders.push(source.into());
                self.output.add(Record::Folder { path, stamp, opaque }).await
            }
            FileType::RegularFile => {
                if let Some(first_path) = self.first_paths.get(&stat.st_ino) {
                    return self.output.add(Record::HardLink { path, to: first_path.clone() }).await;
                }
                if stat.st_nlink > 1 {
                    self.first_paths.insert(stat.st_ino, path.clone());
                }
                self.output.add(Record::File { path, stamp, bytes: stat.st_size as u64 }).await?;
                self.add_content(source).await
            }
            FileType::Symlink => {
                let to = self.upper.link_target(source)?;
                self.output.add(Record::Link { path, stamp, to }).await
            }
            FileType::Fifo => self.output.add(Record::Pipe { path, stamp }).await,
            // This is either a whiteout, which marks a removed file, or a socket, which is useless without its process.
            _ => self.output.add(Record::Removed { path }).await,
        }
    }

    /// Adds a `Data` record for each chunk of a file that is not all zeros.
    async fn add_content(&mut self, source: &Path) -> io::Result<()> {
        let (file, stat) = self.upper.open_file(source)?;
        let size = stat.st_size as u64;
        for offset in (0..size).step_by(CHUNK_BYTES) {
            let bytes = (size - offset).min(CHUNK_BYTES as u64) as usize;
            let mut pages = vec![0; bytes.next_multiple_of(PAGE)];
            file.read_exact_at(&mut pages[..bytes], offset)?;

            if pages.chunks(PAGE).all(|page| page == [0; PAGE]) {
                // A huge sparse file must not keep the guest from seeing that the host has cancelled the export.
                tokio::task::yield_now().await;
            } else {
                self.output.add_with_content(Record::Data { offset, bytes }, &pages).await?;
            }
        }
        Ok(())
    }
}
