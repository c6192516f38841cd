//! API keys. The database holds only their SHA-256 digests; a key is too random for a slower hash to add anything.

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
/// The same key with this in place of `PREFIX` is in the form of E2B's SDKs. Only their routes take it.
pub const E2B_PREFIX: &str = "e2b_";
const MIN_DIGITS: usize = 32;
const MAX_IN_AN_ORG: usize = 1000;
const MAX_CACHED: u32 = 100_000;
/// Anyone can send a wrong key, and each costs a query. Those must not take all of the database's connections.
const MAX_LOOKUPS: usize = 2;

pub struct Keys {
    db: Db,
    /// Keys by their digests, so that a request with a right key needs no query and never waits behind wrong ones.
    known: Cache<[u8; 32], Arc<KeyRecord>>,
    /// So that no lookup puts a key back into the cache that has just been revoked.
    revoking: RwLock<()>,
    lookups: Semaphore,
    file: PathBuf,
    /// In a cluster, the database has the operator's key too, sealed, and each host's file follows that.
    shared_under: Option<Arc<Secrets>>,
}

fn make() -> String {
    format!("{PREFIX}{}", hex::encode(rand::random::<[u8; 24]>()))
}

fn digest(key: &str) -> String {
    hex::encode(Sha256::digest(key))
}

impl Keys {
    /// The key in `file` becomes the operator's, unless the cluster has one. If there is no file, a new key is written.
    pub async fn open(db: Db, file: &Path, shared_under: Option<Arc<Secrets>>) -> anyhow::Result<Self> {
        let key = data_dir::read_or_create(file, make).with_context(|| format!("cannot use {}", file.display()))?;
        ensure!(
            is_well_formed(key.as_bytes()),
            "{} does not hold a key ({PREFIX} and at least {MIN_DIGITS} lower-case hex digits); delete it to get a new one",
            file.display()
        );
        let keys = Self {
            db,
            known: Cache::new(MAX_CACHED.into()),
            revoking: RwLock::default(),
            lookups: Semaphore::new(MAX_LOOKUPS),
            file: file.into(),
            shared_under,
        };
        match &keys.shared_under {
            Some(secrets) => {
                keys.db.share_operator_key(&digest(&key), &secrets.seal_operator_key(&key)?, false).await?
            }
            None => keys.db.set_operator_key(&digest(&key)).await?,
        }
        keys.follow().await?;
        Ok(keys)
    }

    /// Reads the keys anew, as after another host has revoked some.
    pub async fn follow(&self) -> Result<()> {
        let alone = self.revoking.write().await;
        self.known.invalidate_all();
        for (digest, record) in self.db.newest_keys(MAX_CACHED).await? {
            self.remember(&digest, record).await;
        }
        drop(alone);
        let Some(secrets) = &self.shared_under else { return Ok(()) };
        let sealed = self.db.shared_operator_key().await?.unwrap_or_default();
        let key = secrets.unseal_operator_key(&sealed).ok_or_else(|| {
            Code::Unavailable.because(
                "this host's master key is not the cluster's; copy `master-key` from the data dir of the first host, \
                 or name that file in `master_key_file`",
            )
        })?;
        if !std::fs::read_to_string(&self.file).is_ok_and(|known| known.trim() == key) {
            data_dir::write_line(&self.file, &key)?;
        }
        Ok(())
    }

    async fn remember(&self, hex_digest: &str, record: KeyRecord) {
        if let Ok(digest) = <[u8; 32]>::from_hex(hex_digest) {
            self.known.insert(digest, Arc::new(record)).await;
        }
    }

    pub async fn find(&self, key: &[u8]) -> Result<Option<Arc<KeyRecord>>> {
        if !is_well_formed(key) {
            return Ok(None);
        }
        let digest: [u8; 32] = Sha256::digest(key).into();
        if let Some(record) = self.known.get(&digest).await {
            return Ok(Some(record));
        }
        let _turn = self.lookups.acquire().await;
        let _not_now = self.revoking.read().await;
        let Some(record) = self.db.key(&hex::encode(digest)).await?.map(Arc::new) else { return Ok(None) };
        self.known.insert(digest, record.clone()).await;
        Ok(Some(record))
    }

    /// Returns the key itself, which is never to be had again. With `founds_org`, also makes the org.
    pub async fn create(&self, record: &KeyRecord, founds_org: bool) -> Result<String> {
        if self.db.keys(&record.org).await?.len() >= MAX_IN_AN_ORG {
            return Err(Code::Conflict.because(format!("an org has at most {MAX_IN_AN_ORG} keys; revoke some")));
        }
        let key = make();
        let _not_revoking = self.revoking.read().await;
        self.db.add_key(record, &digest(&key), founds_org).await?;
        self.remember(&digest(&key), record.clone()).await;
        Ok(key)
    }

    /// No request with it is admitted from now on. A cluster's operator's key is replaced by a new one.
    pub async fn list(&self, org: &str) -> Result<Vec<KeyRecord>> {
        Ok(self.db.keys(org).await?)
    }

    pub async fn revoke(&self, org: &str, id: &str) -> Result<()> {
        let record = self.db.keys(org).await?.into_iter().find(|key| key.id == id);
        if record
            .ok_or_else(|| {
                Code::NotFound.because(format!(
                    "there is no key {id:?}; `hearth key list` shows their ids, and `--org` another org's"
                ))
            })?
            .is_operator
        {
            if let Some(secrets) = &self.shared_under {
                let key = make();
                self.db.share_operator_key(&digest(&key), &secrets.seal_operator_key(&key)?, true).await?;
                return self.follow().await;
            }
            return Err(Code::Conflict
                .because("to replace the operator's key, delete `api-key` in the data dir and restart the server"));
        }
        let _alone = self.revoking.write().await;
        // First, so that a caller that leaves halfway cannot leave the key in the cache.
        if let Some((digest, _)) = self.known.iter().find(|(_, record)| record.id == id) {
            self.known.invalidate(&*digest).await;
        }
        Ok(self.db.remove_key(id).await?)
    }
}

fn is_well_formed(key: &[u8]) -> bool {
    let is_hex = |digits: &[u8]| digits.iter().all(|digit| matches!(digit, b'0'..=b'9' | b'a'..=b'f'));
    key.strip_prefix(PREFIX.as_bytes()).is_some_and(|digits| digits.len() >= MIN_DIGITS && is_hex(digits))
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
    async fn an_unknown_key_waits_for_a_turn_before_it_reaches_the_database() {
        let folder = tempfile::TempDir::new().unwrap();
        let keys = open(folder.path()).await;
        // Any query now fails at once.
        keys.db.close().await;
        let others = keys.lookups.acquire_many(MAX_LOOKUPS as u32).await;
        let key = make();
        let mut lookup = Box::pin(keys.find(key.as_bytes()));
        assert!((&mut lookup).now_or_never().is_none());
        drop(others);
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
        let cached = keys.known.iter().filter(|(_, record)| !record.is_operator).map(|(_, record)| record.id.clone());
        assert_eq!(Vec::from_iter(cached), ["kept"]);
    }
}
