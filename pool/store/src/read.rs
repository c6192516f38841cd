//! Reads an object from the store: first its manifest, and then the files that the manifest describes.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;

use futures_util::{StreamExt, TryStreamExt, stream};

use crate::manifest::{self, FileMap, Manifest, Run};
use crate::pack::{self, PackRef};
use crate::{CONCURRENT_TRANSFERS, Error, ObjectRef, PAGE, Store, blocking, hex_digest};

/// A run of pages, together with the file that it is to be written to.
#[derive(Clone)]
struct OutputRun {
    file: Arc<File>,
    file_bytes: u64,
    run: Run,
}

impl Store {
    /// Fetches an object's manifest, and verifies it against the object's digest.
    pub async fn manifest(&self, object: &ObjectRef) -> Result<Manifest, Error> {
        let key = manifest::key(&object.id);
        let bytes = self.fetch(&key, manifest::MAX_BYTES).await?;
        if hex_digest(&bytes) != object.digest {
            return Err(Error::damaged(&key, "it does not match its hash"));
        }
        blocking(move || Manifest::decode(&key, &bytes)).await
    }

    /// Writes the files whose names `is_wanted` accepts into `folder`. Pages of zeros become holes.
    ///
    /// Every page of those files is verified, and damage to any other page does no harm. After a failure, the contents
    /// of `folder` must not be used.
    pub async fn read(
        &self,
        manifest: &Manifest,
        folder: &Path,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Result<(), Error> {
        // Runs are grouped by pack, so that each pack is fetched once.
        let mut outputs_by_pack = vec![Vec::new(); manifest.packs.len()];
        for file_map in manifest.files.iter().filter(|file_map| is_wanted(&file_map.name)) {
            let file = Arc::new(create_file(folder, file_map)?);
            for &run in &file_map.runs {
                let output = OutputRun { file: file.clone(), file_bytes: file_map.bytes, run };
                outputs_by_pack[run.pack as usize].push(output);
            }
        }

        let mut reads = Vec::new();
        for (pack, outputs) in manifest.packs.iter().zip(outputs_by_pack) {
            if !outputs.is_empty() {
                reads.push(self.read_pack(pack.clone(), outputs));
            }
        }
        stream::iter(reads).buffer_unordered(CONCURRENT_TRANSFERS).try_collect().await
    }

    /// Fails if one of the manifest's packs is missing. Only the start of each pack is fetched.
    pub async fn check_presence(&self, manifest: &Manifest) -> Result<(), Error> {
        let checks = manifest.packs.iter().map(async |pack| self.fetch_stored(&pack.key, 1).await.map(drop));
        stream::iter(checks).buffer_unordered(CONCURRENT_TRANSFERS).try_collect().await
    }

    /// Fetches one pack, and writes the runs that are stored in it to their files.
    async fn read_pack(&self, pack: PackRef, outputs: Vec<OutputRun>) -> Result<(), Error> {
        let bytes = self.fetch(&pack.key, pack::MAX_BYTES).await?;
        blocking(move || write_runs(&pack, &bytes, outputs)).await
    }
}

/// Decodes a pack, verifies the pages that `outputs` need, and writes them to their files. This call blocks.
fn write_runs(pack: &PackRef, pack_bytes: &[u8], outputs: Vec<OutputRun>) -> Result<(), Error> {
    let mut is_used = vec![false; pack.pages as usize];
    for output in &outputs {
        is_used[output.run.slots()].fill(true);
    }
    let pages = pack::decode(pack, pack_bytes, &is_used)?;

    for OutputRun { file, file_bytes, run } in outputs {
        let file_offset = run.page * PAGE as u64;
        // The last page of a file is stored with padding, which must not be written.
        let length = (u64::from(run.count) * PAGE as u64).min(file_bytes - file_offset) as usize;
        let pack_offset = run.slot as usize * PAGE;
        file.write_all_at(&pages[pack_offset..pack_offset + length], file_offset)?;
    }
    Ok(())
}

/// Creates a file of its final length, which is all holes so far.
fn create_file(folder: &Path, file_map: &FileMap) -> io::Result<File> {
    let path = folder.join(&file_map.name);
    if let Some(parent) = path.parent() {
        fs::create_dir_all(parent)?;
    }
    let mode = if file_map.executable { 0o755 } else { 0o644 };
    let file = OpenOptions::new().write(true).create_new(true).mode(mode).open(path)?;
    file.set_len(file_map.bytes)?;
    Ok(file)
}
