//! Encrypts each blob on its way to the backend, and decrypts it on its way back.
//!
//! A whole blob is encrypted, so the hashes of its pages are hidden too. All hashes are taken before the encryption. A
//! blob that an earlier release stored in the clear can therefore be encrypted in place, and nothing that refers to it
//! has to change.

use std::io;

use async_trait::async_trait;

use crate::cipher::{DataKey, Encrypted};
use crate::{Error, Store, blocking, manifest};

/// Supplies the key of each org.
#[async_trait]
pub trait DataKeys: Send + Sync {
    /// Returns the org's key, or `None` if it has none.
    async fn key_for_reading(&self, org: &str) -> io::Result<Option<DataKey>>;

    /// Returns the org's key, and first creates it if the org has none. The key would survive a power cut.
    async fn key_for_writing(&self, org: &str) -> io::Result<DataKey>;
}

impl Store {
    /// Encrypts and stores a blob. Returns the number of bytes that were stored.
    pub(crate) async fn put(&self, key: &str, text: Vec<u8>, data_key: &DataKey) -> Result<u64, Error> {
        let value = encrypt(key, text, data_key).await?;
        let size = value.len() as u64;
        self.blobs.put(key, value).await?;
        Ok(size)
    }

    /// Returns the first `at_most` bytes of a blob that is expected to exist, decrypted.
    pub(crate) async fn fetch(&self, key: &str, at_most: u64) -> Result<Vec<u8>, Error> {
        let stored = self.fetch_stored(key, at_most).await?;
        self.decrypt(key, stored, at_most).await
    }

    /// Does the same as [`Self::fetch`], but returns the bytes as they are stored.
    pub(crate) async fn fetch_stored(&self, key: &str, at_most: u64) -> Result<Vec<u8>, Error> {
        let stored = self.blobs.get(key, Encrypted::stored_length(at_most)).await?;
        stored.ok_or_else(|| Error::Missing(key.into()))
    }

    /// Decrypts a blob, unless it is in the clear. Damage is not reported here: the caller verifies the hashes of the
    /// parts that it needs, and damage to any other part does no harm.
    pub(crate) async fn decrypt(&self, key: &str, stored: Vec<u8>, at_most: u64) -> Result<Vec<u8>, Error> {
        let encrypted = match Encrypted::parse(stored) {
            Ok(encrypted) => encrypted,
            Err(clear) => return Ok(clear),
        };
        let data_key = self.keys.key_for_reading(&encrypted.owner).await?;
        let data_key = data_key.ok_or_else(|| Error::damaged(key, "the database has no key for it"))?;
        let key = key.to_owned();
        blocking(move || Ok(encrypted.decrypt(&data_key, &key, at_most)?.text)).await
    }

    /// Encrypts a blob in place, unless it is encrypted already or is missing. A crash leaves it whole, in one form or
    /// the other.
    pub async fn encrypt_in_place(&self, key: &str, org: &str) -> Result<(), Error> {
        let Some(stored) = self.blobs.get(key, manifest::MAX_BYTES).await? else { return Ok(()) };
        let Err(clear) = Encrypted::parse(stored) else { return Ok(()) };
        let value = encrypt(key, clear, &self.keys.key_for_writing(org).await?).await?;
        Ok(self.blobs.replace(key, value).await?)
    }
}

async fn encrypt(key: &str, text: Vec<u8>, data_key: &DataKey) -> Result<Vec<u8>, Error> {
    let key = key.to_owned();
    let data_key = data_key.clone();
    blocking(move || Ok(data_key.encrypt(&text, &key)?)).await
}
