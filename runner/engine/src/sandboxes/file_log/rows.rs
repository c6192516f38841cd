//! Turns deltas into the contents of database rows, and rows back into a change log on the disk.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::ops::RangeInclusive;
use std::path::Path;

use hearth_db::Db;

use crate::error::Result;

const COMPRESSION_LEVEL: i32 = 1;
/// How many rows are read from the database at a time.
const ROWS_PER_QUERY: usize = 32;

pub fn encode(delta: &[u8]) -> io::Result<Vec<u8>> {
    if delta.is_empty() {
        return Ok(Vec::new());
    }
    let mut compressor = zstd::bulk::Compressor::new(COMPRESSION_LEVEL)?;
    compressor.include_checksum(true)?;
    compressor.compress(delta)
}

pub fn decode_into(content: &[u8], log: &mut File) -> io::Result<()> {
    zstd::stream::copy_decode(content, log)
}

/// Opens or creates a file for writing at its end. Appending mode would keep the kernel from copying into it.
pub fn open_at_end(path: &Path) -> io::Result<File> {
    let mut file = File::options().write(true).create(true).truncate(false).open(path)?;
    file.seek(SeekFrom::End(0))?;
    Ok(file)
}

/// Appends the sandbox's deltas with these numbers to the file `path`, which is created if need be. Returns how many of
/// them have a row.
pub async fn append(db: &Db, sandbox: &str, numbers: RangeInclusive<i64>, path: &Path) -> Result<usize> {
    let mut log = open_at_end(path)?;
    let mut count = 0;
    for first in numbers.clone().step_by(ROWS_PER_QUERY) {
        let last = (first + ROWS_PER_QUERY as i64 - 1).min(*numbers.end());
        let contents = db.deltas(sandbox, first..=last).await?;
        count += contents.len();
        let write = move || contents.iter().try_for_each(|content| decode_into(content, &mut log)).map(|()| log);
        log = crate::blocking(write).await?;
    }
    Ok(count)
}
