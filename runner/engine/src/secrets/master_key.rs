//! The master key, which encrypts the secrets and wraps each org's data key. It is kept in a file, so that a copy of
//! the database and the store reveals nothing.
//!
//! To seal a text is to encrypt and authenticate it with AES-256-GCM. The result is `1:` followed by the base64 of the
//! nonce, the ciphertext and the tag.

use std::path::Path;

use anyhow::{Context, bail};
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_db::{Db, SealedValue, WrappingKey};
use hearth_store::DataKey;
use hex::FromHex;

use crate::data_dir;

const FORMAT_PREFIX: &str = "1:";
const NEW_KEY_COMMAND: &str = "(umask 077; openssl rand -hex 32 > FILE)";

/// What [`MasterKey::open`] does if the key's file does not exist.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum IfMissing {
    Create,
    Fail,
}

/// The keys that are derived from the master key, one for each use.
pub(super) struct MasterKey {
    cipher: RandomizedNonceKey,
    digest_key: [u8; 32],
    wrapping_key: DataKey,
    pub cluster_seed: [u8; 32],
}

impl MasterKey {
    /// Reads the key from a file that holds 64 hex digits.
    pub fn open(file: &Path, if_missing: IfMissing) -> anyhow::Result<Self> {
        let path = file.display();
        if if_missing == IfMissing::Fail && !file.exists() {
            bail!(
                "the master key {path} is missing, and nothing that is stored can be read without it; restore the file, \
                 or for a new host of a cluster, copy it from another. Only for a new database, write a new key: \
                 {NEW_KEY_COMMAND}"
            );
        }
        let digits = data_dir::read_or_create(file, || hex::encode(rand::random::<[u8; 32]>()))
            .with_context(|| format!("cannot use the master key {path}"))?;
        let Ok(key) = <[u8; 32]>::from_hex(digits) else {
            bail!(
                "{path} does not hold a master key, which is 64 hex digits; restore the file. Only for a new database, or \
                 to rotate to, write a new key: {NEW_KEY_COMMAND}"
            );
        };
        Self::derive(&key)
    }

    fn derive(key: &[u8; 32]) -> anyhow::Result<Self> {
        Ok(Self {
            cipher: RandomizedNonceKey::new(&AES_256_GCM, &blake3::derive_key("hearth sealing 1", key))?,
            digest_key: blake3::derive_key("hearth digests 1", key),
            wrapping_key: DataKey::new("", blake3::derive_key("hearth wrapping 1", key)),
            cluster_seed: blake3::derive_key("hearth cluster 1", key),
        })
    }

    /// Returns a value that identifies this key without revealing it.
    pub fn id(&self) -> String {
        self.digest(b"")
    }

    pub fn wrapping_key(&self) -> WrappingKey {
        WrappingKey { master_key_id: self.id(), key: self.wrapping_key.clone() }
    }

    /// Returns whether this key opens what the database holds, or `None` if nothing there is under a master key.
    pub async fn fits(&self, db: &Db) -> sqlx::Result<Option<bool>> {
        if let Some(id) = db.master_key_id().await? {
            return Ok(Some(id == self.id()));
        }
        // A release without data keys has recorded no id, so a value is tried.
        if let Some(sealed) = db.shared_operator_key().await? {
            return Ok(Some(self.unseal(&sealed, SealedValue::OperatorKey).is_some()));
        }
        if let Some(secret) = db.newest_secret().await? {
            return Ok(Some(self.unseal(&secret.sealed, secret.place()).is_some()));
        }
        let known_ids = db.master_keys_of_authorities().await?;
        Ok((!known_ids.is_empty()).then(|| known_ids.contains(&self.id())))
    }

    /// Returns a keyed hash of `bytes`. Without the key, nobody can test guesses against it, however short `bytes` is.
    pub fn digest(&self, bytes: &[u8]) -> String {
        blake3::keyed_hash(&self.digest_key, bytes).to_hex()[..32].into()
    }

    /// Encrypts `text`. It can be unsealed only for the same `place`, so it is useless if copied to another row.
    pub fn seal(&self, text: &str, place: SealedValue) -> anyhow::Result<String> {
        let mut ciphertext = text.as_bytes().to_vec();
        let nonce = self.cipher.seal_in_place_append_tag(Aad::from(place.context()), &mut ciphertext)?;
        Ok(format!("{FORMAT_PREFIX}{}", BASE64_STANDARD.encode([nonce.as_ref(), &ciphertext[..]].concat())))
    }

    /// Decrypts the result of [`Self::seal`]. Returns `None` if it is damaged, or if the key or the place differs.
    pub fn unseal(&self, sealed: &str, place: SealedValue) -> Option<String> {
        let mut bytes = BASE64_STANDARD.decode(sealed.strip_prefix(FORMAT_PREFIX)?).ok()?;
        let (nonce, ciphertext) = bytes.split_first_chunk_mut::<NONCE_LEN>()?;
        let text = self.cipher.open_in_place(Nonce::from(&*nonce), Aad::from(place.context()), ciphertext).ok()?;
        String::from_utf8(text.to_vec()).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONTEXT: SealedValue = SealedValue::SandboxSecret { org: "org", name: "name" };

    fn key() -> MasterKey {
        MasterKey::derive(&[1; 32]).unwrap()
    }

    fn sealed_value() -> String {
        key().seal("value", CONTEXT).unwrap()
    }

    #[test]
    fn a_sealed_value_opens_with_its_key_and_context() {
        assert_eq!(key().unseal(&sealed_value(), CONTEXT).unwrap(), "value");
    }

    #[test]
    fn sealing_twice_gives_different_results() {
        assert_ne!(sealed_value(), sealed_value());
    }

    #[test]
    fn a_sealed_value_does_not_open_in_another_context() {
        assert_eq!(key().unseal(&sealed_value(), SealedValue::SandboxSecret { org: "other", name: "name" }), None);
    }

    #[test]
    fn a_sealed_value_does_not_open_with_another_key() {
        let other_key = MasterKey::derive(&[2; 32]).unwrap();
        assert_eq!(other_key.unseal(&sealed_value(), CONTEXT), None);
    }

    #[test]
    fn the_format_in_existing_databases_still_opens() {
        assert_eq!(key().unseal("1:TzZO4VHAM0JGQ3Cs51rsiuZY7PZPnf8pL30MXgOZJIb7", CONTEXT).unwrap(), "value");
    }
}
