//! Stores each org's secrets, encrypted under the master key.
//!
//! The API never returns a secret's value. A value leaves this module for only three uses: a credential that the
//! gateway injects, a function's `[secret_env]`, and the signature of a webhook or a callback.
//!
//! | Module | Its job |
//! |---|---|
//! | this one | Sets, lists and removes secrets. |
//! | `lookup` | Returns a secret's value for one of the three uses. |
//! | `cache`, `aws` | Cache values, and read them from AWS Secrets Manager. |
//! | `master_key` | Encrypts and decrypts. |
//! | `sealing` | Uses the master key for the server's other keys and tokens. |

mod aws;
mod cache;
mod lookup;
mod master_key;
mod sealing;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use hearth_db::{Db, SecretRecord};
use hearth_gateway::{Patterns, check_secret_name};
use hearth_model::clock;
use tokio::sync::RwLock;

use self::aws::SecretsManager;
pub(crate) use self::cache::AWS_VALUE_LIFETIME;
use self::cache::{CacheKey, SecretCache};
pub(crate) use self::lookup::SecretEnv;
use self::master_key::{IfMissing, MasterKey};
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
    orgs: Arc<Orgs>,
    aws: SecretsManager,
    cache: SecretCache,
    /// A change holds this for writing, and a lookup that fills the cache holds it for reading. So a lookup cannot put
    /// a value back into the cache just after that value was replaced.
    change_lock: RwLock<()>,
    /// For each org, the secrets that the current versions of its functions use for webhooks.
    webhook_secrets: parking_lot::RwLock<BTreeMap<String, WebhookSecrets>>,
}

/// Fails unless a server of this database has used the master key in `file`.
pub async fn check_master_key(db: &Db, file: &Path) -> anyhow::Result<()> {
    let master_key = MasterKey::open(file, IfMissing::Fail)?;
    let is_known = db.has_authority(&master_key.id()).await?;
    anyhow::ensure!(is_known, "{} is not this server's master key; give the server's --config", file.display());
    Ok(())
}

impl Secrets {
    /// Loads the master key from `configured_key_file`, or else from `default_key_file`.
    ///
    /// Only the default file is created if it is missing, and only while there are no secrets. A new key could not
    /// decrypt the existing ones.
    pub async fn open(
        db: Db,
        orgs: Arc<Orgs>,
        configured_key_file: Option<&Path>,
        default_key_file: &Path,
    ) -> anyhow::Result<Arc<Self>> {
        let oldest_secret = db.oldest_secret().await?;
        let master_key = match configured_key_file {
            Some(file) => MasterKey::open(file, IfMissing::Fail)?,
            None if oldest_secret.is_some() => MasterKey::open(default_key_file, IfMissing::Fail)?,
            None => MasterKey::open(default_key_file, IfMissing::Create)?,
        };
        let secrets = Self {
            db,
            master_key,
            orgs,
            aws: SecretsManager::new(),
            cache: cache::new(),
            change_lock: RwLock::default(),
            webhook_secrets: Default::default(),
        };

        // Trying one secret reveals a wrong master key at start-up, instead of at some later request.
        if let Some((org, name)) = oldest_secret
            && let Err(cause) = secrets.read_from_database(&org, &name).await
        {
            tracing::warn!(org, "{cause}");
        }
        Ok(Arc::new(secrets))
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

        // The hosts are part of the context, so changing them in the database makes the value unreadable.
        let sealed = self.seal(value, &[org, name, &hosts])?;
        let record = SecretRecord { org: org.into(), name: name.into(), hosts, sealed, updated_at: clock::now() };
        // The cache goes first, so that a caller that is cancelled halfway cannot leave the old value in it.
        self.cache.invalidate(&CacheKey::stored(org, name)).await;
        self.db.set_secret(&record).await?;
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

    fn seal(&self, text: &str, context: &[&str]) -> Result<String> {
        self.master_key.seal(text, context).map_err(|error| Code::Unavailable.because(error))
    }
}
