//! Handles the parts of an image that code outside the runtime also needs: the repair of a gVisor image, and a microVM's
//! memory and *pedigree*, which is the record of where the image comes from.
//!
//! A microVM's fresh image holds its memory as two files: the memory file that the VM started from, and a diff. [`apply_diff`]
//! merges the two, which a restore requires.
//!
//! Every user of a memory file has a hard link to it. If an image's link is the only one, the diff can be applied in
//! place. A sandbox that is suspended and woken again and again therefore never copies its memory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::error::during;
use crate::{Error, blocking, gvisor, sparse};

/// The name of the file with the VM's memory.
pub const MEMORY: &str = "memory";
/// The name of the file with every page that has changed since the VM started from [`MEMORY`]. The rest is holes.
pub const DIFF: &str = "memory.diff";
const PEDIGREE_FILE: &str = "pedigree.json";

/// Says where a microVM image comes from. The field names are stored in images, manifests and sandbox records.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pedigree {
    /// The image's random id. It is empty in the pedigree that a running VM keeps for its future images.
    pub(crate) id: String,
    /// The name of the VM that the image was taken of.
    pub(crate) vm: String,
    /// The id of the image from which that VM was restored, or `None` if the VM booted.
    pub(crate) origin: Option<String>,
    /// The UUIDs of the layers' disk images that the VM has mounted.
    pub(crate) layers: Vec<String>,
}

impl Pedigree {
    /// Reads an image's pedigree. Returns `None` for a gVisor image, and for a folder that is not an image.
    pub fn of(image: &Path) -> Option<Self> {
        let json = fs::read(image.join(PEDIGREE_FILE)).ok()?;
        serde_json::from_slice(&json).ok()
    }

    pub(crate) fn write(&self, image: &Path) -> io::Result<()> {
        fs::write(image.join(PEDIGREE_FILE), serde_json::to_vec(self)?)
    }

    /// Returns whether this image's memory differs from the earlier image's only where this image's diff has pages.
    pub fn follows(&self, earlier: &Self) -> bool {
        self.vm == earlier.vm || self.origin.as_ref() == Some(&earlier.id)
    }
}

/// Works around runsc's bugs in a fresh image. This is apart from the capture, so that the sandbox need not stand still
/// for it. A microVM's image is left as it is.
pub async fn repair(image: &Path) -> Result<(), Error> {
    let image = image.to_owned();
    blocking(move || gvisor::state::repair(&image)).await.map_err(during("repair the state of gVisor's kernel"))
}

/// Merges an image's diff into its memory file, so that the image can be restored. An image without a diff, such as
/// gVisor's, is left as it is. This call blocks.
pub fn apply_diff(image: &Path) -> io::Result<()> {
    let diff = match File::open(image.join(DIFF)) {
        Ok(diff) => diff,
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
        Err(error) => return Err(error),
    };

    let memory = image.join(MEMORY);
    let is_shared = fs::metadata(&memory)?.nlink() > 1;
    if is_shared {
        let private_copy = image.join("own");
        sparse::copy(&memory, &private_copy)?;
        fs::rename(private_copy, &memory)?;
    }

    sparse::overlay(&diff, &File::options().write(true).open(memory)?)?;
    fs::remove_file(image.join(DIFF))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use tempfile::TempDir;

    use super::*;

    const PAGE: usize = 4096;

    /// Returns an image whose memory is three pages of sevens, and whose diff fills the middle page with `byte`.
    fn image_with_diff(byte: u8) -> TempDir {
        let image = TempDir::new().unwrap();
        fs::write(image.path().join(MEMORY), [7; 3 * PAGE]).unwrap();
        let diff = File::create(image.path().join(DIFF)).unwrap();
        diff.set_len(3 * PAGE as u64).unwrap();
        diff.write_all_at(&[byte; PAGE], PAGE as u64).unwrap();
        image
    }

    fn first_byte_of_each_page(path: &Path) -> Vec<u8> {
        fs::read(path).unwrap().chunks(PAGE).map(|page| page[0]).collect()
    }

    #[test]
    fn zeros_in_a_diff_replace_the_page() {
        let image = image_with_diff(0);
        apply_diff(image.path()).unwrap();
        assert_eq!(first_byte_of_each_page(&image.path().join(MEMORY)), [7, 0, 7]);
    }

    #[test]
    fn a_diff_does_not_change_the_memory_of_another_user() {
        let image = image_with_diff(0);
        let memory = image.path().join(MEMORY);
        let other_link = image.path().join("a running VM's");
        fs::hard_link(&memory, &other_link).unwrap();

        apply_diff(image.path()).unwrap();
        assert_eq!(first_byte_of_each_page(&memory), [7, 0, 7]);
        assert_eq!(first_byte_of_each_page(&other_link), [7, 7, 7]);
    }

    #[test]
    fn memory_that_is_not_shared_is_changed_in_place() {
        let image = image_with_diff(9);
        let memory = image.path().join(MEMORY);
        let inode = fs::metadata(&memory).unwrap().ino();

        apply_diff(image.path()).unwrap();
        assert_eq!(fs::metadata(&memory).unwrap().ino(), inode);
        assert_eq!(first_byte_of_each_page(&memory), [7, 9, 7]);
    }
}
