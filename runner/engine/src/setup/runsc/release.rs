//! Fetches a release of gVisor into the cache folder.
//!
//! A release is one archive for each architecture, with `runsc` and `gvisor-bin/` at its top, and a SHA-512 beside it.
//! Its folder in the cache is named by that checksum, so a release that is there already is not downloaded again.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use hearth_templates::archive::{self, Bounds, Content};
use sha2::{Digest, Sha512};

use super::{HELPERS, Runsc};
use crate::setup::cache_dir::CacheDir;
use crate::setup::download;
use crate::setup::progress::progress;
use crate::storage::files_in;

pub const LATEST: &str = "https://storage.googleapis.com/gvisor/releases/release/latest";
const ARCHIVE: &str = "gvisor.tar.zstd";
const FOLDER_PREFIX: &str = "gvisor-release-";
/// A server that cannot reach the release waits this long at each start.
const CHECKSUM_TIMEOUT: Duration = Duration::from_secs(10);
const BOUNDS: Bounds = Bounds { bytes: 2 << 30, entries: 1000 };

/// Returns the folders of the releases that have been fetched.
pub fn cached(cache: &CacheDir) -> Vec<PathBuf> {
    let entries = fs::read_dir(&cache.0).into_iter().flatten().flatten();
    let releases = entries.filter(|entry| entry.file_name().to_string_lossy().starts_with(FOLDER_PREFIX));
    releases.map(|entry| entry.path()).collect()
}

/// Replaces the cached release with the one at `release_url`. Call this on one of tokio's blocking threads.
pub fn fetch(cache: &CacheDir, release_url: &str) -> anyhow::Result<Runsc> {
    let url = format!("{}/{}/{ARCHIVE}", release_url.trim_end_matches('/'), std::env::consts::ARCH);
    let checksum = published_checksum(&format!("{url}.sha512"))?;
    let folder = cache.0.join(format!("{FOLDER_PREFIX}{}", hex::encode(&checksum[..8])));
    if folder.exists() && Runsc::at(&folder.join("runsc")).is_err() {
        fs::remove_dir_all(&folder).with_context(|| format!("cannot remove the damaged {}", folder.display()))?;
    }
    let folder = cache.get_or_make(folder, Path::exists, |scratch| {
        progress(&format!("fetching {url}"));
        let packed = download::get(&url, download::RELEASE_TIMEOUT)?;
        ensure!(Sha512::digest(&packed)[..] == checksum, "{url} does not match its checksum");
        unpack(&packed, scratch).with_context(|| format!("cannot use {url}"))
    })?;
    for other in cached(cache).into_iter().filter(|other| *other != folder) {
        // No server needs an older release any more, as each data dir has its own copy.
        let _ = fs::remove_dir_all(other);
    }
    Runsc::at(&folder.join("runsc"))
}

/// Downloads a checksum, which is in the format of `sha512sum`.
fn published_checksum(url: &str) -> anyhow::Result<[u8; 64]> {
    let text = download::get(url, CHECKSUM_TIMEOUT)?;
    let digits = text.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    let mut checksum = [0; 64];
    hex::decode_to_slice(digits, &mut checksum).ok().with_context(|| format!("{url} holds no SHA-512"))?;
    Ok(checksum)
}

/// Unpacks a release, and returns a folder with only `runsc` and its helper programs.
fn unpack(packed: &[u8], scratch: &Path) -> anyhow::Result<PathBuf> {
    let tar = scratch.join("release.tar");
    let tar_bytes = io::copy(&mut zstd::Decoder::new(packed)?.take(BOUNDS.bytes), &mut File::create(&tar)?)?;
    ensure!(tar_bytes < BOUNDS.bytes, "it unpacks to more than 2 GiB");
    let unpacked = scratch.join("unpacked");
    archive::unpack(&tar, &unpacked, Content::Code { owner: 0 }, BOUNDS)?;

    let programs = scratch.join("programs");
    fs::create_dir(&programs)?;
    for name in ["runsc", HELPERS] {
        fs::rename(unpacked.join(name), programs.join(name)).with_context(|| format!("it has no {name}"))?;
    }
    for (_, path) in files_in(&programs)? {
        File::open(path)?.sync_all()?;
    }
    Runsc::at(&programs.join("runsc"))?;
    Ok(programs)
}
