//! The image of a microVM. Its memory is a file that was there already, and a diff, until it is settled.
//!
//! Whoever uses a memory file has a hard link to it. So an image whose link is the only one can take the diff in place,
//! and a sandbox that is suspended and woken again and again never copies its memory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::sparse;

pub const MEMORY: &str = "memory";
/// Every page that has changed since the VM started from `MEMORY`. The rest is holes.
pub const DIFF: &str = "memory.diff";
pub(crate) const PEDIGREE: &str = "pedigree.json";

/// Where an image's memory comes from.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pedigree {
    pub(crate) id: String,
    /// The VM that it was taken of.
    pub(crate) vm: String,
    /// The image from which that was restored.
    pub(crate) origin: Option<String>,
    /// The UUIDs of the disk images that it has mounted.
    pub(crate) layers: Vec<String>,
}

impl Pedigree {
    /// `None` for gVisor's images, and for folders that are no image.
    pub fn of(image: &Path) -> Option<Self> {
        serde_json::from_slice(&fs::read(image.join(PEDIGREE)).ok()?).ok()
    }

    /// Whether memory differs from that of the earlier image only where the diff has pages.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.vm == earlier.vm || self.origin.as_ref() == Some(&earlier.id)
    }
}

/// Makes an image fit to be restored. Any other than a microVM's is that already. Blocks.
pub fn settle(image: &Path) -> io::Result<()> {
    let diff = match File::open(image.join(DIFF)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        opened => opened?,
    };
    let memory = image.join(MEMORY);
    let own = image.join("own");
    if fs::metadata(&memory)?.nlink() > 1 {
        sparse::copy(&memory, &own)?;
        fs::rename(own, &memory)?;
    }
    sparse::overlay(&diff, &File::options().write(true).open(memory)?)?;
    fs::remove_file(image.join(DIFF))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;

    #[test]
    fn a_diff_brings_its_zeros_and_changes_only_memory_that_nobody_else_has() {
        let folder = tempfile::TempDir::new().unwrap();
        let memory = folder.path().join(MEMORY);
        let other = folder.path().join("a running VM's");
        let pages = |path: &Path| fs::read(path).unwrap().chunks(4096).map(|page| page[0]).collect::<Vec<_>>();
        let settle_with = |page: u64, byte: u8| {
            let diff = File::create(folder.path().join(DIFF)).unwrap();
            diff.set_len(3 * 4096).and_then(|()| diff.write_all_at(&[byte; 4096], page * 4096)).unwrap();
            settle(folder.path()).unwrap();
            fs::metadata(&memory).unwrap().ino()
        };
        fs::write(&memory, [7; 3 * 4096]).unwrap();
        fs::hard_link(&memory, &other).unwrap();
        let inode = settle_with(1, 0);
        assert_eq!((pages(&memory), pages(&other)), (vec![7, 0, 7], vec![7, 7, 7]));
        assert_eq!((settle_with(2, 9), pages(&memory)), (inode, vec![7, 0, 9]));
    }
}
