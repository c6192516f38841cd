//! Unpacks a tar or tar.gz that may be hostile.
//!
//! Nothing is written outside the target, because no path is ever resolved through a link: the target starts empty and
//! private, and every parent of an entry is a folder that was made here.

mod attributes;
mod error;
mod paths;
mod reader;
mod select;
#[cfg(test)]
mod tests;
mod unpacker;

use std::cell::Cell;
use std::collections::HashMap;
use std::io;
use std::path::{Path, PathBuf};

pub use self::attributes::{Attributes, Content};
pub use self::error::Error;
pub use self::paths::climbs_out;
use self::reader::{BudgetedReader, MAX_HEADER_BYTES};
pub use self::select::select;
use self::unpacker::Unpacker;
pub use self::unpacker::{Bounds, ROOT_BOUNDS};

/// Unpacks `archive` into `target`, which must not exist.
///
/// Returns the attributes that each path in `target` should have. The files have those owners only if this process
/// runs as root.
pub fn unpack(
    archive: &Path,
    target: &Path,
    content: Content,
    bounds: Bounds,
) -> Result<HashMap<PathBuf, Attributes>, Error> {
    let read_budget = Cell::new(MAX_HEADER_BYTES);
    let mut archive = tar::Archive::new(BudgetedReader::open(archive, &read_budget)?);
    let mut unpacker = Unpacker::create(target, content, bounds)?;

    for entry in archive.entries().map_err(Error::Malformed)? {
        let mut entry = entry.map_err(Error::from_header_error)?;
        unpacker.count_entry(entry.size())?;
        read_budget.set(entry.size() + MAX_HEADER_BYTES);
        unpacker.add(&mut entry)?;
        read_budget.set(MAX_HEADER_BYTES);
    }

    // A whole archive ends with a block of zeros, but the tar reader also accepts the end of the file.
    let mut rest = archive.into_inner();
    if rest.has_reached_end() {
        return Err(Error::malformed("it breaks off after an entry"));
    }
    // gzip's checksum comes last, and is verified only when it is read.
    io::copy(&mut rest, &mut io::sink()).map_err(Error::Malformed)?;

    unpacker.finish()
}
