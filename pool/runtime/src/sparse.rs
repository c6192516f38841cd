//! Measures and copies files that have holes, such as a microVM's memory and disk.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::io::Errno;

const PAGE: u64 = 4096;
/// The unit in which `stat` counts a file's blocks.
pub(crate) const STAT_BLOCK_BYTES: u64 = 512;

/// Returns how much of the disk a file takes, or 0 if the file is gone.
pub(crate) fn allocated_bytes(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(metadata) => metadata.blocks() * STAT_BLOCK_BYTES,
        Err(_) => 0,
    }
}

/// Returns the ranges of a file's bytes that are not holes, in order.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut extents = Vec::new();
    let mut end = 0;
    loop {
        let start = match rustix::fs::seek(file, rustix::fs::SeekFrom::Data(end)) {
            Ok(start) => start,
            // No more data follows.
            Err(Errno::NXIO) => return Ok(extents),
            Err(error) => return Err(error.into()),
        };
        end = rustix::fs::seek(file, rustix::fs::SeekFrom::Hole(start))?;
        extents.push(start..end);
    }
}

/// Copies everything but the holes of `from` to the same offsets in `to`. The length of `to` does not change.
pub(crate) fn overlay(mut from: &File, mut to: &File) -> io::Result<()> {
    let length = to.metadata()?.len();
    for extent in extents(from)? {
        if extent.start >= length {
            break;
        }
        from.seek(SeekFrom::Start(extent.start))?;
        to.seek(SeekFrom::Start(extent.start))?;
        let bytes = extent.end.min(length) - extent.start;
        io::copy(&mut from.take(bytes), &mut to)?;
    }
    Ok(())
}

/// Copies a file and keeps its holes. The copy shares the original's blocks if the filesystem can do that.
pub(crate) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let from = File::open(from)?;
    let to = File::create_new(to)?;
    if rustix::fs::ioctl_ficlone(&to, &from).is_err() {
        to.set_len(from.metadata()?.len())?;
        overlay(&from, &to)?;
    }
    Ok(())
}

/// Makes a hard link or, where that is not possible, a copy.
pub(crate) fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| copy(from, to))
}

/// Tests whether the filesystem of `folder` tells holes from written zeros, page by page.
///
/// In a memory diff, a hole means "unchanged" and zeros mean zeros. A filesystem that compresses, or that has large
/// blocks, confuses the two and would corrupt a guest's memory.
pub(crate) fn keeps_exact_holes(folder: &Path) -> io::Result<bool> {
    let zeros = 3 * PAGE..4 * PAGE;
    let ones = 5 * PAGE..6 * PAGE;

    let file = tempfile::tempfile_in(folder)?;
    file.set_len(1024 * PAGE)?;
    file.write_all_at(&[0; PAGE as usize], zeros.start)?;
    file.write_all_at(&[1; PAGE as usize], ones.start)?;
    file.sync_all()?;
    Ok(extents(&file)? == [zeros, ones])
}
