//! The keys that encrypt each org's data. The database holds them wrapped, that is, encrypted with the master key.
//!
//! A key never changes, so each host keeps the keys that it has read.

use std::collections::HashMap;
use std::io;
use std::sync::OnceLock;

use async_trait::async_trait;
use hearth_store::{DataKey, DataKeys, Encrypted};
use parking_lot::RwLock;
use sqlx::{query, query_scalar};

use super::{Db, Result};

/// The owner of the server's own key. No org has this name.
pub const SERVER_KEY_OWNER: &str = "";

/// The part of the master key that wraps data keys.
#[derive(Clone)]
pub struct WrappingKey {
    /// Identifies the master key without revealing it.
    pub master_key_id: String,
    pub key: DataKey,
}

impl WrappingKey {
    pub(crate) fn wrap(&self, owner: &str, secret: &[u8; 32]) -> Result<Vec<u8>> {
        Ok(self.key.encrypt(secret, owner)?)
    }

    pub(crate) fn unwrap_key(&self, owner: &str, wrapped: Vec<u8>) -> Result<[u8; 32]> {
        let does_not_open = || damaged(format!("the data key {owner:?}"));
        let secret = Encrypted::parse(wrapped).map_err(|_| does_not_open())?.decrypt(&self.key, owner, u64::MAX)?;
        secret.text.try_into().ok().filter(|_| secret.is_intact).ok_or_else(does_not_open)
    }
}

/// The keys that a [`Db`] and its clones hold in memory.
#[derive(Default)]
pub(crate) struct Keyring {
    wrapping: OnceLock<WrappingKey>,
    by_owner: RwLock<HashMap<String, DataKey>>,
}

fn damaged(what: impl std::fmt::Display) -> sqlx::Error {
    sqlx::Error::Decode(format!("{what} is damaged, or under another master key").into())
}

impl Db {
    /// Lets this handle and its clones read and write encrypted data. A later call has no effect.
    pub fn unlock(&self, wrapping: WrappingKey) {
        self.keyring.wrapping.get_or_init(|| wrapping);
    }

    pub(crate) fn wrapping_key(&self) -> Result<&WrappingKey> {
        self.keyring.wrapping.get().ok_or_else(|| sqlx::Error::Configuration("no master key was given".into()))
    }

    /// Returns the id of the master key that wraps the data keys, or `None` if there are none yet.
    pub async fn master_key_id(&self) -> Result<Option<String>> {
        query_scalar("SELECT master_key FROM data_keys LIMIT 1").fetch_optional(&self.pool).await
    }

    /// Returns whether anything is stored that only the master key can open.
    pub async fn has_encrypted_values(&self) -> Result<bool> {
        let select = query(
            "SELECT 1 FROM data_keys UNION SELECT 1 FROM secrets UNION SELECT 1 FROM shared_secrets
             UNION SELECT 1 FROM authorities",
        );
        Ok(select.fetch_optional(&self.pool).await?.is_some())
    }

    /// Returns the key of an org or of the server, and first creates it if there is none.
    pub async fn data_key(&self, owner: &str) -> Result<DataKey> {
        if let Some(key) = self.existing_data_key(owner).await? {
            return Ok(key);
        }
        // The condition stops a host that has missed a rotation from adding a key that no other host could unwrap.
        let insert = query(
            "INSERT INTO data_keys (owner, master_key, wrapped) SELECT $1, $2, $3
             WHERE NOT EXISTS (SELECT 1 FROM data_keys WHERE master_key <> $2) ON CONFLICT DO NOTHING",
        );
        let wrapping = self.wrapping_key()?;
        let wrapped = wrapping.wrap(owner, &rand::random())?;
        insert.bind(owner).bind(&wrapping.master_key_id).bind(wrapped).execute(&self.writer).await?;
        self.existing_data_key(owner).await?.ok_or_else(|| damaged("the table of data keys"))
    }

    async fn existing_data_key(&self, owner: &str) -> Result<Option<DataKey>> {
        if let Some(key) = self.keyring.by_owner.read().get(owner) {
            return Ok(Some(key.clone()));
        }
        let select = query_scalar("SELECT wrapped FROM data_keys WHERE owner = $1").bind(owner);
        let Some(wrapped) = select.fetch_optional(&self.pool).await? else { return Ok(None) };
        let key = DataKey::new(owner, self.wrapping_key()?.unwrap_key(owner, wrapped)?);
        self.keyring.by_owner.write().insert(owner.into(), key.clone());
        Ok(Some(key))
    }

    /// Returns at most `max_bytes` from the start of an encrypted value. Fails unless those bytes are intact.
    pub(crate) async fn decrypt(&self, value: Vec<u8>, context: &str, max_bytes: u64) -> Result<Vec<u8>> {
        let encrypted = Encrypted::parse(value).map_err(|_| damaged(context))?;
        self.decrypt_parsed(encrypted, context, max_bytes).await
    }

    pub(crate) async fn decrypt_parsed(&self, value: Encrypted, context: &str, max_bytes: u64) -> Result<Vec<u8>> {
        let key = self.existing_data_key(&value.owner).await?.ok_or_else(|| damaged(context))?;
        let decrypted = value.decrypt(&key, context, max_bytes)?;
        if decrypted.is_intact { Ok(decrypted.text) } else { Err(damaged(context)) }
    }
}

#[async_trait]
impl DataKeys for Db {
    async fn key_for_reading(&self, org: &str) -> io::Result<Option<DataKey>> {
        self.existing_data_key(org).await.map_err(io::Error::other)
    }

    async fn key_for_writing(&self, org: &str) -> io::Result<DataKey> {
        self.data_key(org).await.map_err(io::Error::other)
    }
}
