//! Deletes what nothing refers to. Each step can be repeated, and the database is changed after the store.

use std::fs::TryLockError;
use std::time::Duration;

use super::Storage;
use crate::error::Result;
use crate::failpoint;

const RETRY_EVERY: Duration = Duration::from_secs(60);

impl Storage {
    /// What fails is tried again later.
    pub async fn collect(&self) {
        let lock = self.collecting.lock().await;
        if matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
            return;
        }
        if let Err(error) = self.try_collect().await {
            tracing::warn!("unused objects stay in the store for now: {error}");
        }
        let _ = lock.unlock();
    }

    pub fn collect_soon(&self) {
        self.has_garbage.notify_one();
    }

    pub async fn keep_collecting(&self) {
        loop {
            self.collect().await;
            self.layers.prune();
            let _ = tokio::time::timeout(RETRY_EVERY, self.has_garbage.notified()).await;
        }
    }

    async fn try_collect(&self) -> Result<()> {
        for id in self.db.condemn_unused_snapshots().await? {
            self.images.invalidate(&id).await;
        }
        self.images.run_pending_tasks().await;
        self.db.condemn_unused_releases().await?.iter().for_each(|release| self.layers.doubt_root(release));
        for (id, was_published) in self.db.dead_objects().await? {
            failpoint::reach("collect-condemned").await?;
            if was_published {
                self.store.delete_manifest(&id).await?
            } else {
                self.store.delete_unfinished(&id).await?
            }
            failpoint::reach("collect-manifest-deleted").await?;
            self.db.forget_object(&id).await?;
        }
        for key in self.db.dead_packs().await? {
            self.store.delete_pack(&key).await?;
            failpoint::reach("collect-pack-deleted").await?;
            self.db.forget_pack(&key).await?;
        }
        Ok(())
    }
}
