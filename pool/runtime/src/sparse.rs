//! Files with holes.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use rustix::fs::{self as raw, seek};
use rustix::io::Errno;

const PAGE: u64 = 4096;

/// What a file takes of the disk, or 0 if it is gone.
pub(crate) fn allocated_bytes(path: &Path) -> u64 {
    fs::symlink_metadata(path).map_or(0, |metadata| metadata.blocks() * 512)
}

/// The bytes that are not holes, in order.
pub fn extents(file: &File) -> io::Result<Vec<Range<u64>>> {
    let mut extents: Vec<Range<u64>> = Vec::new();
    loop {
        match seek(file, raw::SeekFrom::Data(extents.last().map_or(0, |last| last.end))) {
            Ok(start) => extents.push(start..seek(file, raw::SeekFrom::Hole(start))?),
            Err(Errno::NXIO) => return Ok(extents),
            Err(error) => return Err(error.into()),
        }
    }
}

/// Writes what `from` has, apart from its holes, to the same places in `to`. That keeps its length.
pub(crate) fn overlay(mut from: &File, mut to: &File) -> io::Result<()> {
    let length = to.metadata()?.len();
    for extent in extents(from)?.into_iter().take_while(|extent| extent.start < length) {
        from.seek(SeekFrom::Start(extent.start))?;
        to.seek(SeekFrom::Start(extent.start))?;
        io::copy(&mut from.take(extent.end.min(length) - extent.start), &mut to)?;
    }
    Ok(())
}

/// The copy has the same holes, and shares its blocks where the filesystem can do that.
pub(crate) fn copy(from: &Path, to: &Path) -> io::Result<()> {
    let from = File::open(from)?;
    let to = File::create_new(to)?;
    if raw::ioctl_ficlone(&to, &from).is_err() {
        to.set_len(from.metadata()?.len())?;
        overlay(&from, &to)?;
    }
    Ok(())
}

pub(crate) fn link_or_copy(from: &Path, to: &Path) -> io::Result<()> {
    fs::hard_link(from, to).or_else(|_| copy(from, to))
}

/// In a diff, a hole means "as before" and zeros mean zeros. A filesystem that compresses, or that has large blocks,
/// mixes the two up, and would spoil a guest's memory.
pub(crate) fn keeps_exact_holes(folder: &Path) -> io::Result<bool> {
    let file = tempfile::tempfile_in(folder)?;
    file.set_len(1024 * PAGE)?;
    file.write_all_at(&[0; PAGE as usize], 3 * PAGE)?;
    file.write_all_at(&[1; PAGE as usize], 5 * PAGE)?;
    file.sync_all()?;
    Ok(extents(&file)? == [3 * PAGE..4 * PAGE, 5 * PAGE..6 * PAGE])
}
