//! Creates, checks and revokes API keys.
//!
//! The database holds only each key's SHA-256 digest. A key is long and random, so a slower hash would add nothing.
//!
//! The operator's key is also in a file in the data dir, where the command line reads it. In a cluster, the database
//! holds an encrypted copy of that key, and each host keeps its file equal to that copy.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, ensure};
use hearth_db::{Db, KeyRecord};
use hex::FromHex;
use moka::future::Cache;
use sha2::{Digest, Sha256};
use tokio::sync::{RwLock, Semaphore};

use crate::data_dir;
use crate::error::{Code, Result};
use crate::secrets::Secrets;

pub const PREFIX: &str = "hth_";
/// E2B's SDKs expect this in place of [`PREFIX`]. Only the E2B routes accept a key in that form.
pub const E2B_PREFIX: &str = "e2b_";
const MIN_DIGITS: usize = 32;
const MAX_KEYS_PER_ORG: usize = 1000;
const MAX_CACHED_KEYS: u32 = 100_000;
/// Anyone can send a wrong key, and each one costs a query. Those queries must not take all database connections.
const MAX_CONCURRENT_LOOKUPS: usize = 2;

/// The API keys of all orgs.
pub struct Keys {
    db: Db,
    /// The valid keys by their digests. A request with a cached key needs no query, and never waits behind wrong keys.
    cache: Cache<[u8; 32], Arc<KeyRecord>>,
    /// The digests of keys by their ids. A key is valid only if it is also in `cache`.
    digests: Cache<String, [u8; 32]>,
    /// Whatever drops keys from the cache holds this for writing, and whatever else adds them holds it for reading. So
    /// a lookup cannot put a key back into the cache just after that key was revoked.
    revoke_lock: RwLock<()>,
    lookup_slots: Semaphore,
    operator_key_file: PathBuf,
    /// Encrypts the database's copy of the operator's key. This is `None` on a host that runs alone.
    cluster_secrets: Option<Arc<Secrets>>,
}

impl Keys {
    /// Makes the key in `operator_key_file` the operator's, unless the cluster has one already. If the file is missing,
    /// a new key is written to it. Pass `cluster_secrets` only in a cluster.
    pub async fn open(db: Db, operator_key_file: &Path, cluster_secrets: Option<Arc<Secrets>>) -> anyhow::Result<Self> {
        let path = operator_key_file.display();
        let key =
            data_dir::read_or_create(operator_key_file, generate).with_context(|| format!("cannot use {path}"))?;
        ensure!(
            is_well_formed(key.as_bytes()),
            "{path} does not hold a key ({PREFIX} and at least {MIN_DIGITS} lower-case hex digits); delete it to get a new one"
        );
        match &cluster_secrets {
            Some(secrets) => {
                let replaces_existing = false;
                db.share_operator_key(&hex_digest(&key), &secrets.seal_operator_key(&key)?, replaces_existing).await?;
            }
            None => db.set_operator_key(&hex_digest(&key)).await?,
        }

        let keys = Self {
            db,
            cache: Cache::new(MAX_CACHED_KEYS.into()),
            digests: Cache::new(MAX_CACHED_KEYS.into()),
            revoke_lock: RwLock::default(),
            lookup_slots: Semaphore::new(MAX_CONCURRENT_LOOKUPS),
            operator_key_file: operator_key_file.into(),
            cluster_secrets,
        };
        keys.reload().await?;
        Ok(keys)
    }

    /// Reads the keys from the database again, and in a cluster also updates the file with the operator's key. Call
    /// this when another host has changed some.
    pub(crate) async fn reload(&self) -> Result<()> {
        self.refill_cache().await?;
        if let Some(secrets) = &self.cluster_secrets {
            self.update_operator_key_file(secrets).await?;
        }
        Ok(())
    }

    async fn refill_cache(&self) -> Result<()> {
        let _guard = self.revoke_lock.write().await;
        self.cache.invalidate_all();
        for (digest, record) in self.db.newest_keys(MAX_CACHED_KEYS).await? {
            self.add_to_cache(&digest, record).await;
        }
        Ok(())
    }

    /// Writes the cluster's operator key to this host's file, if the file holds another.
    async fn update_operator_key_file(&self, secrets: &Secrets) -> Result<()> {
        let sealed = self.db.shared_operator_key().await?.unwrap_or_default();
        let Some(key) = secrets.unseal_operator_key(&sealed) else {
            return Err(Code::Unavailable.because(
                "this host's master key is not the cluster's; copy `master-key` from the data dir of the first host, \
                 or name that file in `master_key_file`",
            ));
        };
        let is_up_to_date = std::fs::read_to_string(&self.operator_key_file).is_ok_and(|text| text.trim() == key);
        if !is_up_to_date {
            data_dir::write_line(&self.operator_key_file, &key)?;
        }
        Ok(())
    }

    async fn add_to_cache(&self, hex_digest: &str, record: KeyRecord) {
        if let Ok(digest) = <[u8; 32]>::from_hex(hex_digest) {
            self.digests.insert(record.id.clone(), digest).await;
            self.cache.insert(digest, Arc::new(record)).await;
        }
    }

    /// Returns the record of the key that a caller has sent, or `None` if that key is not valid.
    pub async fn find(&self, key: &[u8]) -> Result<Option<Arc<KeyRecord>>> {
        if !is_well_formed(key) {
            return Ok(None);
        }
        let digest: [u8; 32] = Sha256::digest(key).into();
        if let Some(record) = self.cache.get(&digest).await {
            return Ok(Some(record));
        }

        let _slot = self.lookup_slots.acquire().await;
        let _guard = self.revoke_lock.read().await;
        let Some(record) = self.db.key(&hex::encode(digest)).await?.map(Arc::new) else { return Ok(None) };
        self.cache.insert(digest, record.clone()).await;
        Ok(Some(record))
    }

    /// Returns the record of the valid key with this id. An id is no secret, so the caller has yet to prove that it
    /// holds the key.
    pub async fn find_by_id(&self, id: &str) -> Result<Option<Arc<KeyRecord>>> {
        if let Some(digest) = self.digests.get(id).await
            && let Some(record) = self.cache.get(&digest).await
        {
            return Ok(Some(record));
        }

        let _slot = self.lookup_slots.acquire().await;
        let _guard = self.revoke_lock.read().await;
        let Some((digest, record)) = self.db.key_with_id(id).await? else { return Ok(None) };
        self.add_to_cache(&digest, record.clone()).await;
        Ok(Some(Arc::new(record)))
    }

    /// Creates a key and returns it. The key is not stored, so it can never be shown again. With `creates_org`, the
    /// key's org is created too.
    pub async fn create(&self, record: &KeyRecord, creates_org: bool) -> Result<String> {
        if self.db.keys(&record.org).await?.len() >= MAX_KEYS_PER_ORG {
            return Err(Code::Conflict.because(format!("an org has at most {MAX_KEYS_PER_ORG} keys; revoke some")));
        }
        let key = generate();
        let digest = hex_digest(&key);

        let _guard = self.revoke_lock.read().await;
        self.db.add_key(record, &digest, creates_org).await?;
        self.add_to_cache(&digest, record.clone()).await;
        Ok(key)
    }

    pub async fn list(&self, org: &str) -> Result<Vec<KeyRecord>> {
        Ok(self.db.keys(org).await?)
    }

    /// Revokes a key. Once this returns, this host admits no request with it. In a cluster, revoking the operator's key
    /// replaces it with a new one. On a host that runs alone, that key cannot be revoked.
    pub async fn revoke(&self, org: &str, id: &str) -> Result<()> {
        let Some(record) = self.list(org).await?.into_iter().find(|record| record.id == id) else {
            return Err(Code::NotFound.because(format!(
                "there is no key {id:?}; `hearth key list` shows their ids, and `--org` another org's"
            )));
        };
        if record.is_operator {
            return self.replace_operator_key().await;
        }

        let _guard = self.revoke_lock.write().await;
        // The cache goes first, so that a caller that is cancelled halfway cannot leave a revoked key in it.
        if let Some((digest, _)) = self.cache.iter().find(|(_, record)| record.id == id) {
            self.cache.invalidate(&*digest).await;
        }
        Ok(self.db.remove_key(id).await?)
    }

    async fn replace_operator_key(&self) -> Result<()> {
        let Some(secrets) = &self.cluster_secrets else {
            return Err(Code::Conflict
                .because("to replace the operator's key, delete `api-key` in the data dir and restart the server"));
        };
        let key = generate();
        let replaces_existing = true;
        self.db.share_operator_key(&hex_digest(&key), &secrets.seal_operator_key(&key)?, replaces_existing).await?;
        self.reload().await
    }
}

fn generate() -> String {
    format!("{PREFIX}{}", hex::encode(rand::random::<[u8; 24]>()))
}

fn hex_digest(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

/// Returns whether `key` is [`PREFIX`] followed by at least [`MIN_DIGITS`] lower-case hex digits.
fn is_well_formed(key: &[u8]) -> bool {
    let Some(digits) = key.strip_prefix(PREFIX.as_bytes()) else { return false };
    digits.len() >= MIN_DIGITS && digits.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'))
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;
    use hearth_db::sqlite_url;
    use hearth_model::DEFAULT_ORG;

    use super::*;

    async fn open(folder: &Path) -> Keys {
        let db = Db::open(&sqlite_url(&folder.join("test.db")), "node").await.unwrap();
        Keys::open(db, &folder.join("api-key"), None).await.unwrap()
    }

    async fn create(keys: &Keys, id: &str) -> String {
        keys.create(&KeyRecord { id: id.into(), ..KeyRecord::new(DEFAULT_ORG, id) }, false).await.unwrap()
    }

    #[tokio::test]
    async fn an_unknown_key_waits_for_a_lookup_slot_before_it_reaches_the_database() {
        let folder = tempfile::TempDir::new().unwrap();
        let keys = open(folder.path()).await;
        // Any query now fails at once.
        keys.db.close().await;
        let all_slots = keys.lookup_slots.acquire_many(MAX_CONCURRENT_LOOKUPS as u32).await;
        let key = generate();
        let mut lookup = Box::pin(keys.find(key.as_bytes()));
        assert!((&mut lookup).now_or_never().is_none());
        drop(all_slots);
        assert!(lookup.await.is_err());
    }

    #[tokio::test]
    async fn a_new_key_is_found_without_the_database() {
        let folder = tempfile::TempDir::new().unwrap();
        let keys = open(folder.path()).await;
        let key = create(&keys, "new").await;
        keys.db.close().await;
        assert!(keys.find(key.as_bytes()).await.unwrap().is_some());
    }

    #[tokio::test]
    async fn a_key_from_before_a_restart_is_found_without_the_database() {
        let folder = tempfile::TempDir::new().unwrap();
        let key = create(&open(folder.path()).await, "old").await;
        let keys = open(folder.path()).await;
        keys.db.close().await;
        assert!(keys.find(key.as_bytes()).await.unwrap().is_some());
    }

    #[tokio::test]
    async fn revoking_a_key_drops_only_that_key_from_the_cache() {
        let folder = tempfile::TempDir::new().unwrap();
        let keys = open(folder.path()).await;
        create(&keys, "kept").await;
        create(&keys, "revoked").await;
        keys.revoke(DEFAULT_ORG, "revoked").await.unwrap();
        let cached = keys.cache.iter().filter(|(_, record)| !record.is_operator).map(|(_, record)| record.id.clone());
        assert_eq!(Vec::from_iter(cached), ["kept"]);
    }
}
