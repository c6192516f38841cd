//! Finds the pages of a file that have changed. inotify names only the file, so each page is compared by its hash.

use std::fs::File;
use std::hash::{BuildHasher, RandomState};
use std::io::{self, Read};
use std::sync::LazyLock;

use hearth_link::changes::Record;
use hearth_link::disk::PAGE;
use twox_hash::XxHash3_64;

use crate::layer::BatchWriter;

/// How much of a file is read at a time. On gVisor, a system call costs as much as reading a tenth of this.
const CHUNK_BYTES: usize = 1 << 20;
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";

/// The seed is random, so that data which a stranger supplies cannot be chosen to hash like the page that it replaces.
static SEED: LazyLock<u64> = LazyLock::new(|| RandomState::new().hash_one(()));
static HASH_OF_ZEROS: LazyLock<u64> = LazyLock::new(|| hash(&[0; PAGE]));

fn hash(page: &[u8]) -> u64 {
    XxHash3_64::oneshot_with_seed(*SEED, page)
}

/// The length of a file and the hashes of its pages, as the host last got them.
#[derive(Default)]
pub struct Pages {
    pub bytes: u64,
    hashes: Vec<u64>,
    pub is_sqlite_database: bool,
}

impl Pages {
    /// Counts the pages that are not zeros.
    pub fn count_stored(&self) -> u64 {
        self.hashes.iter().filter(|&hash| *hash != *HASH_OF_ZEROS).count() as u64
    }

    /// Sends the pages among the first `bytes` of `file` that differ, and remembers them as sent.
    ///
    /// `heading` is the `File` record that must come before any page, unless the caller has sent that already.
    pub async fn send_changed(
        &mut self,
        file: &File,
        bytes: u64,
        mut heading: Option<Record>,
        buffer: &mut ReadBuffer,
        output: &mut BatchWriter<'_, Record>,
    ) -> io::Result<()> {
        self.bytes = bytes;
        self.hashes.resize(bytes.div_ceil(PAGE as u64) as usize, *HASH_OF_ZEROS);
        self.is_sqlite_database = false;

        for (number, hashes) in self.hashes.chunks_mut(CHUNK_BYTES / PAGE).enumerate() {
            let mut offset = (number * CHUNK_BYTES) as u64;
            let chunk = buffer.read_padded(file, (bytes - offset).min(CHUNK_BYTES as u64) as usize)?;
            if number == 0 {
                self.is_sqlite_database = chunk.starts_with(SQLITE_MAGIC);
            } else {
                // Other tasks must go on while a large file is read.
                tokio::task::yield_now().await;
            }

            let mut has_changed = Vec::new();
            for (page, known_hash) in chunk.chunks(PAGE).zip(hashes) {
                let hash = hash(page);
                has_changed.push(std::mem::replace(known_hash, hash) != hash);
            }

            // Each run of changed pages takes one record.
            let mut rest = chunk;
            for run in has_changed.chunk_by(|left, right| left == right) {
                let pages;
                (pages, rest) = rest.split_at(run.len() * PAGE);
                if run[0] {
                    if let Some(heading) = heading.take() {
                        output.add(heading).await?;
                    }
                    output.add_with_content(Record::Data { offset, bytes: pages.len() }, pages).await?;
                }
                offset += pages.len() as u64;
            }
        }
        Ok(())
    }
}

/// The memory into which files are read. It is kept between deltas, because new memory is slow to touch on gVisor.
#[derive(Default)]
pub struct ReadBuffer(Vec<u8>);

impl ReadBuffer {
    /// Returns the next `count` bytes of `file`, padded to whole pages with zeros. If the file has shrunk meanwhile, the
    /// missing bytes are zeros too, and the next pass corrects that.
    fn read_padded(&mut self, mut file: &File, count: usize) -> io::Result<&[u8]> {
        let padded_count = count.next_multiple_of(PAGE);
        if self.0.len() < padded_count {
            self.0.resize(padded_count, 0);
        }
        let chunk = &mut self.0[..padded_count];
        let mut filled = 0;
        while filled < count
            && let read @ 1.. = file.read(&mut chunk[filled..count])?
        {
            filled += read;
        }
        chunk[filled..].fill(0);
        Ok(chunk)
    }
}
