//! Stores each org's secrets, encrypted under the master key.
//!
//! The API never returns a secret's value. A value leaves this module for only three uses: a credential that the
//! gateway injects or gets a token with, a function's `[secret_env]`, and the signature of a webhook or a callback.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | Sets, lists and removes secrets. |
//! | `lookup` | Returns a secret's value for one of the three uses. |
//! | `cache`, `aws` | Cache values, and read them from AWS Secrets Manager. |
//! | `master_key` | Encrypts and decrypts. |
//! | `key_file` | Finds, checks and rotates the master key. |
//! | `sealing` | Uses the master key for the server's other keys and tokens. |

mod aws;
mod cache;
mod key_file;
mod lookup;
mod master_key;
mod sealing;

use std::collections::BTreeMap;
use std::sync::Arc;

use hearth_db::{Db, SERVER_KEY_OWNER, SealedValue, SecretRecord};
use hearth_gateway::{Patterns, check_secret_name};
use hearth_model::clock;
use hearth_store::DataKey;
use tokio::sync::RwLock;

use self::aws::SecretsManager;
pub(crate) use self::cache::AWS_VALUE_LIFETIME;
use self::cache::{CacheKey, SecretCache};
pub use self::key_file::KeyFile;
pub(crate) use self::lookup::SecretEnv;
use self::master_key::MasterKey;
use crate::error::{Code, Result};
use crate::orgs::Orgs;

pub const MAX_VALUE_BYTES: usize = 64 << 10;
/// This limit is high because a credential can name a separate secret for each session.
const MAX_SECRETS_PER_ORG: i64 = 10_000;

/// The names of the secrets that sign each function's webhooks, by the function's name.
type WebhookSecrets = BTreeMap<String, Vec<String>>;

/// The secrets of all orgs.
pub struct Secrets {
    db: Db,
    master_key: MasterKey,
    /// The key from which secrets are derived that must outlast a rotation of the master key.
    server_key: DataKey,
    orgs: Arc<Orgs>,
    aws: SecretsManager,
    cache: SecretCache,
    /// A change holds this for writing, and a lookup that fills the cache holds it for reading. So a lookup cannot put
    /// a value back into the cache just after that value was replaced.
    change_lock: RwLock<()>,
    /// For each org, the secrets that the current versions of its functions use for webhooks.
    webhook_secrets: parking_lot::RwLock<BTreeMap<String, WebhookSecrets>>,
}

impl Secrets {
    /// Loads the master key, and unlocks `db` with it. Fails if the key is missing, or is not the database's.
    pub async fn open(db: Db, orgs: Arc<Orgs>, key_file: &KeyFile) -> anyhow::Result<Arc<Self>> {
        let master_key = key_file.open(&db).await?;
        Ok(Arc::new(Self {
            master_key,
            server_key: db.data_key(SERVER_KEY_OWNER).await?,
            db,
            orgs,
            aws: SecretsManager::new(),
            cache: cache::new(),
            change_lock: RwLock::default(),
            webhook_secrets: Default::default(),
        }))
    }

    /// Creates or replaces a secret. `hosts` limits where the gateway may send it. Without `hosts`, an existing secret
    /// keeps its own, so that a rotation cannot widen them by mistake.
    pub(crate) async fn set(
        &self,
        org: &str,
        name: &str,
        value: &str,
        hosts: Option<Patterns>,
    ) -> Result<SecretRecord> {
        check_secret_name(name).map_err(|cause| Code::Invalid.because(cause))?;
        if !(1..=MAX_VALUE_BYTES).contains(&value.len()) || value.contains('\0') {
            return Err(Code::Invalid.because("a secret's `value` is 1 byte to 64 KiB of text, with no NUL"));
        }

        let _guard = self.change_lock.write().await;
        let existing = self.db.secret(org, name).await?;
        if existing.is_none() && self.db.count_secrets(org).await? >= MAX_SECRETS_PER_ORG {
            return Err(Code::Conflict.because(format!(
                "an org has at most {MAX_SECRETS_PER_ORG} secrets; remove some with `hearth secret rm`"
            )));
        }
        let hosts = match (hosts, existing) {
            (Some(hosts), _) => serde_json::json!(hosts).to_string(),
            (None, Some(existing)) => existing.hosts,
            (None, None) => "[]".into(),
        };

        let sealed = self.seal(value, SealedValue::Secret { org, name, hosts: &hosts })?;
        let record = SecretRecord { org: org.into(), name: name.into(), hosts, sealed, updated_at: clock::now() };
        // The cache goes first, so that a caller that is cancelled halfway cannot leave the old value in it.
        self.cache.invalidate(&CacheKey::stored(org, name)).await;
        self.db.set_secret(&record, &self.db.grant_id(org, name, value).await?).await?;
        Ok(record)
    }

    /// Returns up to `limit` of the org's secrets whose names come after `after`. An empty `after` starts at the first.
    pub async fn list(&self, org: &str, after: &str, limit: i64) -> Result<Vec<SecretRecord>> {
        Ok(self.db.secrets(org, after, limit).await?)
    }

    /// Returns a secret's record, in which its value is still encrypted.
    pub async fn record(&self, org: &str, name: &str) -> Result<Option<SecretRecord>> {
        Ok(self.db.secret(org, name).await?)
    }

    pub(crate) async fn remove(&self, org: &str, name: &str) -> Result<()> {
        let _guard = self.change_lock.write().await;
        self.cache.invalidate(&CacheKey::stored(org, name)).await;
        let existed = self.db.remove_secret(org, name).await?;
        if !existed {
            return Err(Code::NotFound.because(format!("there is no secret {name:?}; `hearth secret list` shows them")));
        }
        Ok(())
    }

    /// Drops all cached values. Call this when another host has changed some secrets.
    pub(crate) async fn clear_cache(&self) {
        let _guard = self.change_lock.write().await;
        self.cache.invalidate_all();
    }

    fn seal(&self, text: &str, place: SealedValue) -> Result<String> {
        self.master_key.seal(text, place).map_err(|error| Code::Unavailable.because(error))
    }
}
