//! This module saves a sandbox into an image's folder.
//!
//! A caller first calls `halt`, then saves the files, the memory or both, and then calls `proceed` if the sandbox is to
//! go on. The sandbox's programs are stopped in between, and its streams continue afterwards with nothing lost.

use std::io;
use std::path::Path;
use std::time::Duration;

use hearth_link::message::Request;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Sandbox;
use super::guest::GUEST_TIMEOUT;
use super::task::TaskMessage;

/// The name, in an image's folder, of the archive of the sandbox's files. Any runtime can boot on that archive.
pub const FILES: &str = "files";
/// The name of the change log, which a kept sandbox's snapshot has in place of that archive unless its guest is old.
pub const CHANGES: &str = "changes";

/// The time that saving or restoring the files may take for each MiB of the sandbox's disk, beyond `GUEST_TIMEOUT`.
const TIME_PER_MEBIBYTE: Duration = Duration::from_millis(100);
/// The bytes that an archive may use for the files' names, in addition to their contents.
const MAX_INDEX_BYTES: u64 = 256 << 20;
const COPY_BUFFER_BYTES: usize = 256 << 10;

impl Sandbox {
    /// Returns how long the guest may take to export or import all of its files.
    pub fn timeout_for_files(&self) -> Duration {
        let disk_mebibytes = (self.limits.disk_bytes >> 20) as u32;
        GUEST_TIMEOUT + TIME_PER_MEBIBYTE * disk_mebibytes
    }

    /// Returns the most bytes that the files may take when they are saved, so that a guest cannot fill the host's disk.
    pub fn max_saved_bytes(&self) -> u64 {
        self.limits.disk_bytes * 2 + MAX_INDEX_BYTES
    }

    /// Stops all of the user's processes, and all changes to files, until `proceed` is called.
    pub async fn halt(&self) -> Result<(), String> {
        self.note_if_left_open();
        let outcome = self.ask_with_timeout(&Request::Halt).await;
        outcome.map_err(|error| format!("the guest did not stop for a snapshot: {error}"))
    }

    /// Lets a halted sandbox go on. A failure is not reported here, as it will show when the sandbox is next used.
    pub async fn proceed(&self) {
        let _ = self.ask_with_timeout::<()>(&Request::Proceed).await;
    }

    /// Writes the archive [`FILES`] into the folder `image`.
    pub async fn save_files(&self, image: &Path) -> Result<(), String> {
        let outcome = match timeout(self.timeout_for_files(), self.export_files(&image.join(FILES))).await {
            Ok(outcome) => outcome,
            Err(_) => Err(io::Error::other("that took too long; a huge sparse file can be the cause")),
        };
        outcome.map_err(|error| format!("the sandbox's files could not be saved: {error}"))
    }

    /// Copies the guest's archive into a new file.
    async fn export_files(&self, path: &Path) -> io::Result<()> {
        let max_bytes = self.max_saved_bytes();
        let archive = self.link.open(&Request::Export.encode()?)?.take(max_bytes);
        let mut file = tokio::fs::File::create_new(path).await?;

        let copied = tokio::io::copy_buf(&mut BufReader::with_capacity(COPY_BUFFER_BYTES, archive), &mut file).await?;
        if copied == max_bytes {
            return Err(io::Error::other("there are too many; delete some"));
        }
        Ok(())
    }

    /// Writes the runtime's image of the sandbox's memory and disk into the folder `image`. It then needs
    /// [`hearth_runtime::image::repair`].
    pub async fn save_memory(&self, image: &Path) -> Result<(), String> {
        // Every copy of the image would find each of these connections broken.
        self.close_unused_connections();

        let (reply, outcome) = oneshot::channel();
        self.send_to_task(TaskMessage::Capture { image: image.into(), reply });
        let outcome = outcome.await.unwrap_or_else(|_| Err("the sandbox has ended".into()));
        outcome.map_err(|cause| format!("the snapshot failed: {cause}"))
    }
}
