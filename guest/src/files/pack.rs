//! Sends the files that a [`Selection`] names to the host, as a tar.

use std::collections::HashMap;
use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use hearth_link::Stream;
use hearth_link::copy::Selection;
use tar::{Builder, EntryType, Header};
use tokio::io::AsyncWriteExt;

use crate::error::Context;
use crate::layer::upper::is_saved;
use crate::reply::{send_refusal, send_result};

const TAR_BLOCK_BYTES: u64 = 512;
const CHUNK_BYTES: u64 = 256 << 10;

pub async fn pack(selection: &Selection, stream: &mut Stream) -> io::Result<()> {
    let sources = match find_sources(selection) {
        Ok(sources) => sources,
        Err(error) => return send_refusal(stream, error).await,
    };
    send_result(stream, Ok(())).await?;

    let mut packer = Packer { tar: Builder::new(Vec::new()), stream, first_names: HashMap::new() };
    for source in sources {
        packer.add_source(&source).await.context(&format!("read {}", source.display()))?;
    }
    packer.tar.finish()?;
    packer.flush().await
}

fn find_sources(selection: &Selection) -> io::Result<Vec<PathBuf>> {
    let mut sources = Vec::new();
    for pattern in &selection.patterns {
        let path = Path::new(&selection.root).join(pattern);
        if pattern.contains(['*', '?', '[']) {
            let matches = glob::glob(&path.to_string_lossy()).map_err(io::Error::other);
            sources.extend(matches.context(&format!("match {pattern}"))?.flatten().filter(|path| path.exists()));
        } else if path.exists() {
            sources.push(path);
        } else {
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("there is no {pattern}")));
        }
    }
    Ok(sources)
}

struct Packer<'a> {
    /// This holds only what has yet to be sent.
    tar: Builder<Vec<u8>>,
    stream: &'a mut Stream,
    /// The first name of each file in the current source that has several, by its device and inode.
    first_names: HashMap<(u64, u64), PathBuf>,
}

impl Packer<'_> {
    /// Adds a file, or what a folder holds. A link is followed only if it is `source` itself.
    async fn add_source(&mut self, source: &Path) -> io::Result<()> {
        let name = if source.is_dir() { Path::new(".") } else { Path::new(source.file_name().unwrap_or_default()) };
        self.first_names.clear();
        let mut pending = vec![(source.canonicalize()?, name.to_owned())];
        while let Some((path, name)) = pending.pop() {
            // This leaves out `/proc` and the other folders that are mounted into the root.
            if !is_saved(path.strip_prefix("/").unwrap_or(&path)) {
                continue;
            }
            let metadata = path.symlink_metadata()?;
            self.add_entry(&path, &name, &metadata).await?;
            if metadata.is_dir() {
                let entries = fs::read_dir(&path)?.map(|entry| Ok(entry?.file_name()));
                let mut children = entries.collect::<io::Result<Vec<_>>>()?;
                // The host's cache goes by the tar's content, so the order must not vary.
                children.sort();
                pending.extend(children.iter().map(|child| (path.join(child), name.join(child))));
            }
        }
        Ok(())
    }

    /// Adds a folder, a link or a file. Anything else, such as a socket, is left out.
    async fn add_entry(&mut self, path: &Path, name: &Path, metadata: &Metadata) -> io::Result<()> {
        let mut header = Header::new_gnu();
        header.set_metadata(metadata);
        if metadata.is_file() && metadata.nlink() > 1 {
            let first_name = self.first_names.entry((metadata.dev(), metadata.ino())).or_insert_with(|| name.into());
            if first_name != name {
                header.set_entry_type(EntryType::Link);
                header.set_size(0);
                return self.tar.append_link(&mut header, name, first_name);
            }
        }
        if metadata.is_symlink() {
            self.tar.append_link(&mut header, name, fs::read_link(path)?)?;
        } else if metadata.is_dir() || metadata.is_file() {
            // This writes only the header, because a file may not fit in memory.
            self.tar.append_data(&mut header, name, io::empty())?;
        }
        if metadata.is_file() {
            self.add_content(File::open(path)?, metadata.len()).await?;
        }
        Ok(())
    }

    async fn add_content(&mut self, file: File, bytes: u64) -> io::Result<()> {
        let mut padded = file.take(bytes).chain(io::repeat(0)).take(bytes.next_multiple_of(TAR_BLOCK_BYTES));
        while padded.limit() > 0 {
            (&mut padded).take(CHUNK_BYTES).read_to_end(self.tar.get_mut())?;
            if self.tar.get_ref().len() as u64 >= CHUNK_BYTES {
                self.flush().await?;
            }
        }
        Ok(())
    }

    async fn flush(&mut self) -> io::Result<()> {
        self.stream.write_all(self.tar.get_ref()).await?;
        self.tar.get_mut().clear();
        Ok(())
    }
}
