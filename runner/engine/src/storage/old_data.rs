//! Encrypts, in the background, the blobs and messages that an earlier release has stored in the clear.
//!
//! The database lists what is left to do, and each step can be repeated. So a crash is harmless, and several hosts can
//! work at once.

use std::time::Duration;

use hearth_db::ClearBlob;
use tokio::time::sleep;

use super::Storage;
use crate::error::{Error, Result};
use crate::failpoint::{self, hurried};

const RETRY_AFTER: Duration = Duration::from_secs(60);

impl Storage {
    /// Returns once nothing is left in the clear.
    pub async fn encrypt_old_data(&self) {
        while let Err(error) = self.try_encrypt_old_data().await {
            wait_after(error).await;
        }
    }

    async fn try_encrypt_old_data(&self) -> Result<()> {
        if self.db.clear_messages().await?.is_empty() && self.db.clear_blobs("").await?.is_empty() {
            return Ok(());
        }
        tracing::info!("encrypting what an earlier release has stored");
        self.encrypt_messages().await?;
        while !self.db.clear_blobs("").await?.is_empty() {
            self.try_each_blob().await?;
        }
        tracing::info!("everything that an earlier release has stored is encrypted");
        Ok(())
    }

    async fn encrypt_messages(&self) -> Result<()> {
        while let batch = self.db.clear_messages().await?
            && !batch.is_empty()
        {
            for message in &batch {
                self.db.encrypt_message(message).await?;
            }
        }
        Ok(self.db.checkpoint().await?)
    }

    /// Goes through the list once. A blob that fails stays in it, and does not keep the others from their turn.
    async fn try_each_blob(&self) -> Result<()> {
        let mut last_key = String::new();
        while let batch = self.db.clear_blobs(&last_key).await?
            && !batch.is_empty()
        {
            for blob in batch {
                if let Err(error) = self.encrypt_blob(&blob).await {
                    wait_after(error.context(&blob.key)).await;
                }
                last_key = blob.key;
            }
        }
        Ok(())
    }

    async fn encrypt_blob(&self, ClearBlob { key, org }: &ClearBlob) -> Result<()> {
        self.store.encrypt_in_place(key, org).await?;
        failpoint::reach("blob-encrypted").await?;
        // A collector may have deleted the blob just before it was written back, and would not come to it again.
        if !self.db.is_blob_used(key).await? {
            self.delete_unless_backup_runs(key).await?;
        }
        Ok(self.db.remove_clear_blob(key).await?)
    }
}

async fn wait_after(error: Error) {
    tracing::warn!("some of what an earlier release has stored stays in the clear for now: {error}");
    sleep(hurried(RETRY_AFTER)).await;
}
