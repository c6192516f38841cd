//! Opens an archive's file as a stream of tar data, and bounds how much the tar reader can take from it.

use std::cell::Cell;
use std::fs::File;
use std::io;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use super::error::Error;

/// The limit for one entry's headers and long names, which the tar reader holds in memory.
pub const MAX_HEADER_BYTES: u64 = 1 << 20;

/// A reader that fails once it has read more than its budget. The caller sets the budget again for each entry.
pub struct BudgetedReader<'a> {
    source: Box<dyn Read>,
    budget: &'a Cell<u64>,
    has_reached_end: bool,
}

impl<'a> BudgetedReader<'a> {
    /// Opens a tar or a tar.gz. Other formats that users often send get an error that names them.
    pub fn open(archive: &Path, budget: &'a Cell<u64>) -> Result<Self, Error> {
        let mut file = BufReader::with_capacity(1 << 16, File::open(archive)?);
        let source: Box<dyn Read> = match file.fill_buf()? {
            [] => return Err(Error::malformed("it is empty")),
            [b'P', b'K', 3 | 5, 4 | 6, ..]
            | [0xfd, b'7', b'z', ..]
            | [0x28, 0xb5, 0x2f, 0xfd, ..]
            | [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
                return Err(Error::malformed("it is a zip, xz, zstd or bzip2 file; make it with `tar -cz`"));
            }
            [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(file)),
            _ => Box::new(file),
        };
        Ok(Self { source, budget, has_reached_end: false })
    }

    /// Returns whether any read has met the end of the data.
    pub fn has_reached_end(&self) -> bool {
        self.has_reached_end
    }
}

impl Read for BudgetedReader<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        if count == 0 && !buffer.is_empty() {
            self.has_reached_end = true;
        }

        let Some(remaining) = self.budget.get().checked_sub(count as u64) else {
            return Err(io::Error::other("a header is longer than 1 MiB"));
        };
        self.budget.set(remaining);
        Ok(count)
    }
}
