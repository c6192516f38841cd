//! Keeps one spare ready for each kind of sandbox that was restored recently. `spare.rs` says what a spare is.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::spare::{Spare, SpareKey};
use crate::Error;
use crate::cgroup::Cgroup;

const MAX_SPARES: usize = 8;
/// How long a refill waits, so that the sandbox that was just restored has the CPU for its first request.
const REFILL_DELAY: Duration = Duration::from_millis(100);
/// How long no spare is started after a failure. This is long because spares may not work on this host at all.
const BACKOFF: Duration = Duration::from_secs(600);

/// A spare that is ready or still starting.
struct SpareEntry {
    key: SpareKey,
    /// The task that starts the spare. It gives `None` if the start failed.
    starting: JoinHandle<Option<Spare>>,
}

impl SpareEntry {
    /// Lets the spare finish starting, and then destroys it.
    async fn discard(self) {
        if let Ok(Some(spare)) = self.starting.await {
            spare.discard().await;
        }
    }
}

/// The spares of the gVisor runtime, with at most one for each key.
pub struct SpareSandboxes {
    sandboxes: PathBuf,
    toolkit: PathBuf,
    parent_cgroup: Cgroup,
    /// The spares, oldest first.
    entries: Mutex<Vec<SpareEntry>>,
    last_failure: Mutex<Option<Instant>>,
    closing: CancellationToken,
    /// The refills and discards that `close` waits for.
    tasks: TaskTracker,
}

impl SpareSandboxes {
    pub fn new(sandboxes: PathBuf, toolkit: PathBuf, parent_cgroup: Cgroup) -> Arc<Self> {
        Arc::new(Self {
            sandboxes,
            toolkit,
            parent_cgroup,
            entries: Mutex::default(),
            last_failure: Mutex::default(),
            closing: CancellationToken::new(),
            tasks: TaskTracker::new(),
        })
    }

    /// Returns the spare for `key`, if there is a live one. This waits for a spare that is still starting, which is
    /// quicker than starting a new runsc.
    pub async fn take(&self, key: SpareKey) -> Option<Spare> {
        let entry = self.remove_entry(key)?;
        let Ok(Some(spare)) = entry.starting.await else { return None };
        if !spare.is_alive() {
            self.tasks.spawn(spare.discard());
            return None;
        }
        Some(spare)
    }

    fn remove_entry(&self, key: SpareKey) -> Option<SpareEntry> {
        let mut entries = self.entries.lock();
        let position = entries.iter().position(|entry| entry.key == key)?;
        Some(entries.remove(position))
    }

    /// Starts a spare for `key` in the background, after a short delay.
    pub fn refill(self: &Arc<Self>, key: SpareKey) {
        let spares = self.clone();
        self.tasks.spawn(async move {
            spares.closing.run_until_cancelled(tokio::time::sleep(REFILL_DELAY)).await;
            spares.add_entry(key);
        });
    }

    /// Begins to start a spare for `key`, unless there is one already, a spare has failed recently, or the runtime is
    /// closing. If the list is full, the oldest is destroyed.
    fn add_entry(self: &Arc<Self>, key: SpareKey) {
        let is_backing_off = self.last_failure.lock().is_some_and(|failed_at| failed_at.elapsed() < BACKOFF);
        // `closing` is checked under the lock, so that no entry is added after `close` has emptied the list.
        let mut entries = self.entries.lock();
        if is_backing_off || self.closing.is_cancelled() || entries.iter().any(|entry| entry.key == key) {
            return;
        }

        if entries.len() == MAX_SPARES {
            let oldest = entries.remove(0);
            self.tasks.spawn(oldest.discard());
        }
        let starting = tokio::spawn(self.clone().start_spare(key));
        entries.push(SpareEntry { key, starting });
    }

    async fn start_spare(self: Arc<Self>, key: SpareKey) -> Option<Spare> {
        match Spare::start(&self.sandboxes, &self.toolkit, &self.parent_cgroup, key).await {
            Ok(spare) => Some(spare),
            Err(error) => {
                self.back_off(&error);
                None
            }
        }
    }

    /// Stops starting spares for a while, because a spare has failed with `cause`.
    pub fn back_off(&self, cause: &Error) {
        let minutes = BACKOFF.as_secs() / 60;
        tracing::info!("for {minutes} minutes, no sandbox is created ahead, so restores are slower: {cause}");
        *self.last_failure.lock() = Some(Instant::now());
    }

    /// Destroys all spares, and starts no more.
    pub async fn close(&self) {
        self.closing.cancel();
        for entry in self.entries.lock().drain(..) {
            self.tasks.spawn(entry.discard());
        }
        self.tasks.close();
        self.tasks.wait().await;
    }
}
