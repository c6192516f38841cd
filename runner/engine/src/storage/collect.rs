//! The garbage collector, which deletes the objects that no record refers to.
//!
//! A crash at any point is harmless. The database first marks an object as dead, the store then deletes it, and only
//! then does the database forget it. Each step can be repeated.

use std::fs::TryLockError;
use std::time::Duration;

use super::Storage;
use crate::error::{Code, Result};
use crate::failpoint;

/// The collector also runs at this interval without being asked, which repeats any step that has failed.
const COLLECT_EVERY: Duration = Duration::from_secs(60);

impl Storage {
    /// Collects now, unless a backup is running. A failure is only logged, as the next collection tries again.
    pub async fn collect(&self) {
        let lock = self.collector_lock.lock().await;
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            return;
        }
        if let Err(error) = self.try_collect().await {
            tracing::warn!("unused objects stay in the store for now: {error}");
        }
        let _ = lock.unlock();
    }

    /// Deletes a blob that no object uses. Fails while a backup is running, whose copy of the records may still use it.
    pub(super) async fn delete_unless_backup_runs(&self, key: &str) -> Result<()> {
        let lock = self.collector_lock.lock().await;
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            return Err(Code::Unavailable.because("a backup is running"));
        }
        let outcome = self.store.delete_blob(key).await;
        let _ = lock.unlock();
        Ok(outcome?)
    }

    /// Has the background task collect, without waiting for it.
    pub fn collect_soon(&self) {
        self.has_garbage.notify_one();
    }

    /// Runs the collector's background task, which also removes the unused layers and refills the disk's reserve.
    /// Never returns.
    pub async fn run_collector(&self) {
        loop {
            self.collect().await;
            self.layers.prune();
            let reserve = self.reserve.clone();
            // A file system that cannot hold space back has no reserve, and is otherwise as good.
            let _ = crate::blocking(move || reserve.refill()).await;
            let _ = tokio::time::timeout(COLLECT_EVERY, self.has_garbage.notified()).await;
        }
    }

    async fn try_collect(&self) -> Result<()> {
        for id in self.db.collect_unused_snapshots().await? {
            self.images.invalidate(&id).await;
        }
        self.images.run_pending_tasks().await;
        for release in self.db.collect_unused_releases().await? {
            self.layers.unpin_release(&release);
        }

        for (id, was_committed) in self.db.dead_objects().await? {
            failpoint::reach("collect-condemned").await?;
            if was_committed {
                // Other objects may share this one's packs, so those are deleted separately, below.
                self.store.delete_manifest(&id).await?
            } else {
                self.store.delete_unfinished(&id).await?
            }
            failpoint::reach("collect-manifest-deleted").await?;
            self.db.remove_object(&id).await?;
        }

        for key in self.db.dead_packs().await? {
            self.store.delete_blob(&key).await?;
            failpoint::reach("collect-pack-deleted").await?;
            self.db.remove_pack(&key).await?;
        }
        Ok(())
    }
}
