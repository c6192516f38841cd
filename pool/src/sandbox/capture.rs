//! Saving a sandbox. Its programs stand still from `halt` to `proceed`, and its streams go on afterwards with no gap.

use std::io;
use std::path::Path;
use std::time::Duration;

use hearth_link::message::Request;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Sandbox;
use super::owner::{GUEST_DEADLINE, Order};

/// In an image's folder: the sandbox's files, in the form that needs no particular runtime.
pub const FILES: &str = "files";
/// A guest has `GUEST_DEADLINE`, and this much more for each MiB of its disk.
const TIME_FOR_A_MEBIBYTE: Duration = Duration::from_millis(100);
/// Beside the contents, for the names.
const MAX_INDEX_BYTES: u64 = 256 << 20;

impl Sandbox {
    pub(crate) fn timeout_for_files(&self) -> Duration {
        GUEST_DEADLINE + TIME_FOR_A_MEBIBYTE * (self.limits.disk_bytes >> 20) as u32
    }

    /// For a step that needs only the guest, and not the user's program.
    pub(crate) async fn ask_in_time<T: DeserializeOwned>(&self, request: &Request) -> Result<T, String> {
        let answer = timeout(GUEST_DEADLINE, self.ask(request)).await;
        answer.map_err(|_| "the guest did not answer in time")?.map_err(|error| error.to_string())
    }

    pub async fn halt(&self) -> Result<(), String> {
        self.ask_in_time(&Request::Halt)
            .await
            .map_err(|error| format!("the guest did not stop for a snapshot: {error}"))
    }

    /// A guest that does not answer shows that at its next use.
    pub async fn proceed(&self) {
        let _ = self.ask_in_time::<()>(&Request::Proceed).await;
    }

    /// Writes `FILES` into the folder `image`.
    pub async fn save_files(&self, image: &Path) -> Result<(), String> {
        let bound = self.limits.disk_bytes * 2 + MAX_INDEX_BYTES;
        let save = async {
            let source = self.link.open(&Request::Export.encode()?)?.take(bound);
            let mut file = tokio::fs::File::create_new(image.join(FILES)).await?;
            let count = tokio::io::copy_buf(&mut BufReader::with_capacity(256 << 10, source), &mut file).await?;
            if count == bound { Err(io::Error::other("there are too many; delete some")) } else { Ok(()) }
        };
        let late = |_| Err(io::Error::other("that took too long; a huge sparse file can be the cause"));
        let outcome = timeout(self.timeout_for_files(), save).await.unwrap_or_else(late);
        outcome.map_err(|error| format!("the sandbox's files could not be saved: {error}"))
    }

    /// Writes the runtime's image of memory and disk into the folder `image`.
    pub async fn save_memory(&self, image: &Path) -> Result<(), String> {
        // Each would be one more connection that every copy finds broken.
        self.idle_connections.lock().clear();
        let (done, outcome) = oneshot::channel();
        self.order(Order::Capture(image.into(), done));
        let outcome = outcome.await.unwrap_or_else(|_| Err("the sandbox has ended".into()));
        outcome.map_err(|cause| format!("the snapshot failed: {cause}"))
    }
}
