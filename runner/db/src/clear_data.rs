//! Finds what a release without encryption has stored in the clear, so that the engine can encrypt it.

use sqlx::{query, query_as};

use super::messages::EncryptedMessage;
use super::{Db, MessageKind, Result};
use crate::dialect::Dialect;

const BATCH_SIZE: i64 = 100;

/// A pack or a manifest that may still be in the clear.
pub struct ClearBlob {
    pub key: String,
    pub org: String,
}

/// A request or a response that is in the clear.
pub struct ClearMessage {
    invocation: String,
    kind: MessageKind,
    org: String,
}

impl Db {
    /// Returns some of the blobs that have yet to be encrypted, in the order of their keys, beginning after `after`.
    pub async fn clear_blobs(&self, after: &str) -> Result<Vec<ClearBlob>> {
        let select = query_as("SELECT key, org FROM clear_blobs WHERE key > $1 ORDER BY key LIMIT $2");
        let rows = select.bind(after).bind(BATCH_SIZE).fetch_all(&self.pool).await?;
        Ok(rows.into_iter().map(|(key, org)| ClearBlob { key, org }).collect())
    }

    /// Returns whether a pack or a manifest is still needed. The collector deletes a blob only once this is false, and
    /// it never becomes true again.
    pub async fn is_blob_used(&self, key: &str) -> Result<bool> {
        let select = match key.strip_suffix("/manifest") {
            Some(object) => query("SELECT 1 FROM objects WHERE id = $1 AND state = 'live'").bind(object),
            None => query("SELECT 1 FROM object_packs WHERE pack = $1 LIMIT 1").bind(key),
        };
        Ok(select.fetch_optional(&self.pool).await?.is_some())
    }

    /// Records that a blob is encrypted or gone.
    pub async fn remove_clear_blob(&self, key: &str) -> Result<()> {
        query("DELETE FROM clear_blobs WHERE key = $1").bind(key).execute(&self.writer).await.map(drop)
    }

    /// Returns some of the messages that have yet to be encrypted.
    pub async fn clear_messages(&self) -> Result<Vec<ClearMessage>> {
        let select = query_as(
            "SELECT invocation, kind, (SELECT org FROM invocations WHERE id = invocation) FROM messages
             WHERE is_encrypted = 0 LIMIT $1",
        );
        let read = |(invocation, kind, org): (String, String, String)| {
            let kind = if kind == MessageKind::Request.name() { MessageKind::Request } else { MessageKind::Response };
            ClearMessage { invocation, kind, org }
        };
        Ok(select.bind(BATCH_SIZE).fetch_all(&self.pool).await?.into_iter().map(read).collect())
    }

    /// Encrypts a message, unless it has been replaced or removed meanwhile.
    pub async fn encrypt_message(&self, clear: &ClearMessage) -> Result<()> {
        let ClearMessage { invocation, kind, org } = clear;
        let Some(message) = self.message(invocation, *kind, i32::MAX).await? else { return Ok(()) };
        let EncryptedMessage { head, body } = message.encrypt(&self.data_key(org).await?, invocation, *kind)?;
        let update = query(
            "UPDATE messages SET head = $1, body = $2, is_encrypted = 1
             WHERE invocation = $3 AND kind = $4 AND is_encrypted = 0",
        );
        let update = update.bind(head).bind(body).bind(invocation).bind(kind.name());

        let mut transaction = self.begin().await?;
        match self.dialect {
            Dialect::Postgres => {
                update.execute(&mut *transaction).await?;
            }
            // SQLite would otherwise leave the old bytes in the free pages of its file.
            Dialect::Sqlite => {
                query("PRAGMA secure_delete = ON").execute(&mut *transaction).await?;
                update.execute(&mut *transaction).await?;
                query("PRAGMA secure_delete = OFF").execute(&mut *transaction).await?;
            }
        }
        transaction.commit().await
    }

    /// Has SQLite write all changes into its main file, which overwrites the old forms of the changed rows.
    pub async fn checkpoint(&self) -> Result<()> {
        if matches!(self.dialect, Dialect::Sqlite) {
            query("PRAGMA wal_checkpoint(TRUNCATE)").execute(&self.writer).await?;
        }
        Ok(())
    }
}
