//! Bounds how much of the server's disk an org's releases may take.
//!
//! A release stays unpacked for as long as it exists. The `storage` quota does not bound that, as it counts compressed
//! bytes, and gigabytes of zeros compress to almost none.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::{fs, io};

use hearth_model::{DEFAULT_ORG, clock};
use hearth_pool::format_size;
use hearth_templates::archive::{Bounds, ROOT_BOUNDS};

use super::Builds;
use crate::error::{Code, Error, Result};

/// Unpacked releases may take this many times the `storage` quota. Ordinary roots compress by a factor of about three.
const QUOTA_FACTOR: u64 = 8;
/// The bytes that each file or folder counts for on top of its content, as in a tar.
const ENTRY_BYTES: u64 = 512;
/// A cached release that was used this recently may belong to a deploy that is still under way.
const RECENT_MILLIS: i64 = 3_600_000;

/// The size that an org's next release may have.
#[derive(Debug, Clone, Copy)]
pub struct DiskRoom {
    pub bytes: u64,
    /// The cause of the limit and the way out, worded to follow "the limit" in an error.
    pub explanation: &'static str,
}

impl DiskRoom {
    /// No limit. Its `explanation` is empty, as it is never shown.
    pub(super) const UNLIMITED: Self = Self { bytes: u64::MAX, explanation: "" };

    /// Works out the limit. `held` is the size of the org's releases, `free` is what is left of the disk, and `quota`
    /// is the org's `storage`.
    fn of(org: &str, held: u64, free: u64, quota: Option<u64>) -> Self {
        // An org never comes to hold more than it leaves free. The operator's org only has to leave half of what is
        // free.
        let left_of_share = if org == DEFAULT_ORG { free / 2 } else { free.saturating_sub(held) / 2 };
        let left_of_quota = quota.map(|quota| quota.saturating_mul(QUOTA_FACTOR).saturating_sub(held));
        match left_of_quota {
            Some(bytes) if bytes < left_of_share => Self {
                bytes,
                explanation: "that the org's `storage` quota leaves for unpacked images and builds; remove templates \
                              or functions, or ask the operator",
            },
            _ => Self {
                bytes: left_of_share,
                explanation: "of the org's share of the server's free disk; remove templates or functions, or ask the \
                              operator",
            },
        }
    }

    /// Returns the bounds for unpacking an archive within this limit.
    pub(super) fn bounds(self) -> Bounds {
        Bounds {
            bytes: ROOT_BOUNDS.bytes.min(self.bytes),
            entries: ROOT_BOUNDS.entries.min((self.bytes / ENTRY_BYTES) as usize),
        }
    }

    /// If an archive was too large because of this limit, adds the limit's size and explanation to the error.
    pub(super) fn explain(self, error: Error) -> Error {
        if error.code() != Code::TooLarge || self.bytes >= ROOT_BOUNDS.bytes {
            return error;
        }
        Code::TooLarge.because(format!(
            "{error}. It may take {}, the limit {}",
            format_size(self.bytes),
            self.explanation
        ))
    }
}

impl Builds {
    /// Returns the size limit for the org's next release. If that is less than the org holds already, then the releases
    /// which only the build cache keeps are deleted first.
    pub async fn disk_room(&self, org: &str) -> Result<DiskRoom> {
        let (held, room) = self.measure_disk(org).await?;
        if held <= room.bytes {
            return Ok(room);
        }
        self.services.db.uncache_releases(org, clock::now() - RECENT_MILLIS).await?;
        self.services.storage.collect().await;
        self.services.storage.layers.prune();
        let (_held, room) = self.measure_disk(org).await?;
        Ok(room)
    }

    /// Returns the size of the org's releases, and the size limit for its next one.
    async fn measure_disk(&self, org: &str) -> Result<(u64, DiskRoom)> {
        let held = self.services.db.release_bytes(org).await?.unsigned_abs();
        let quota = self.services.orgs.quotas(org).storage;
        Ok((held, DiskRoom::of(org, held, self.services.storage.free_space.bytes()?, quota)))
    }
}

/// Returns the size of everything beneath `folder`. A file with several names counts once. This function blocks.
pub(super) fn unpacked_bytes(folder: &Path) -> io::Result<u64> {
    let mut bytes = 0;
    let mut unread = vec![folder.to_owned()];
    while let Some(folder) = unread.pop() {
        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            let metadata = entry.metadata()?;
            bytes += ENTRY_BYTES;
            if metadata.is_dir() {
                unread.push(entry.path());
            } else if metadata.is_file() {
                bytes += metadata.len() / metadata.nlink().max(1);
            }
        }
    }
    Ok(bytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_org_with_no_quota_can_take_only_half_of_the_free_disk() {
        let mut held = 0;
        for _ in 0..100 {
            held += DiskRoom::of("acme", held, 1000 - held, None).bytes;
        }
        assert_eq!(held, 500);
    }

    #[test]
    fn the_default_orgs_earlier_releases_do_not_count_against_its_next() {
        assert_eq!(DiskRoom::of(DEFAULT_ORG, 900, 100, None).bytes, 50);
    }

    #[test]
    fn a_file_with_two_names_counts_once() {
        let folder = tempfile::TempDir::new().unwrap();
        fs::write(folder.path().join("one"), [0; 1000]).unwrap();
        fs::hard_link(folder.path().join("one"), folder.path().join("two")).unwrap();
        assert_eq!(unpacked_bytes(folder.path()).unwrap(), 1000 + 2 * ENTRY_BYTES);
    }
}
