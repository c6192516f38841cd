//! Orgs' secrets. A value leaves here only for the gateway, a function's `[secret_env]` and a webhook's check.

mod aws;
mod master_key;

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Context;
use hearth_db::{Db, SecretRecord};
use hearth_gateway::{AWS_PREFIX, AuthorityKeys, Patterns, Secret, check_secret_name};
use hearth_model::{FunctionKey, clock};
use moka::future::Cache;
use tokio::sync::RwLock;

use self::aws::Aws;
use self::master_key::MasterKey;
use crate::error::{Code, Result};
use crate::orgs::Orgs;

pub const MAX_VALUE_BYTES: usize = 64 << 10;
/// It is high because a credential can name a secret for each session.
const MAX_IN_AN_ORG: i64 = 10_000;
/// How long a rotation in AWS may go unseen. Hearth's own are kept until they change, and so outlast an outage.
pub const KEPT_FOR: Duration = Duration::from_secs(60);
/// So that a sandbox's every request is not one to the database or to AWS.
const FAILURES_KEPT_FOR: Duration = Duration::from_secs(5);
const MAX_CACHED_BYTES: u64 = 32 << 20;
const AUTHORITY: [&str; 1] = ["authority"];
const OPERATOR: [&str; 1] = ["operator"];

/// An org, a name, and the org's role if the secret is in AWS.
type Key = (String, String, Option<String>);
type Found = std::result::Result<Arc<Secret>, String>;

struct Lifetimes;

impl moka::Expiry<Key, Found> for Lifetimes {
    fn expire_after_create(&self, (.., role): &Key, found: &Found, _: std::time::Instant) -> Option<Duration> {
        if found.is_ok() { role.as_ref().map(|_| KEPT_FOR) } else { Some(FAILURES_KEPT_FOR) }
    }
}

pub struct Secrets {
    db: Db,
    key: MasterKey,
    orgs: Arc<Orgs>,
    aws: Aws,
    known: Cache<Key, Found>,
    /// So that no read puts a value back into the cache that has just been replaced.
    changing: RwLock<()>,
    /// By org and function: those of its current version's webhooks.
    signing: parking_lot::RwLock<BTreeMap<String, BTreeMap<String, Vec<String>>>>,
}

/// A function's `[secret_env]`, with the values.
#[derive(Default)]
pub struct SecretEnv {
    pub variables: BTreeMap<String, String>,
    /// It changes when a value does. Empty if there are none.
    pub stamp: String,
}

/// Fails unless a server of this database has used the key in `file`.
pub async fn check_master_key(db: &Db, file: &Path) -> anyhow::Result<()> {
    let is_known = db.has_authority(&MasterKey::open(file, false)?.digest(b"")).await?;
    anyhow::ensure!(is_known, "{} is not this server's master key; give the server's --config", file.display());
    Ok(())
}

impl Secrets {
    /// The master key is in the `named` file, or else in `own`, which is made while there is no secret.
    pub async fn open(db: Db, orgs: Arc<Orgs>, named: Option<&Path>, own: &Path) -> anyhow::Result<Arc<Self>> {
        let oldest = db.oldest_secret().await?;
        let key = MasterKey::open(named.unwrap_or(own), named.is_none() && oldest.is_none())?;
        let weigh = |_: &Key, found: &Found| 1024 + found.as_ref().map_or(0, |secret| secret.value.len() as u32);
        let known = Cache::builder().max_capacity(MAX_CACHED_BYTES).weigher(weigh).expire_after(Lifetimes).build();
        let secrets =
            Self { db, key, orgs, aws: Aws::new(), known, changing: RwLock::default(), signing: Default::default() };
        if let Some((org, name)) = oldest
            && let Err(cause) = secrets.unseal(&org, &name).await
        {
            tracing::warn!(org, "{cause}");
        }
        Ok(Arc::new(secrets))
    }

    /// It is made at the first start, and lasts as long as the master key.
    pub async fn authority(&self) -> anyhow::Result<AuthorityKeys> {
        let fresh = AuthorityKeys::generate()?;
        let sealed = self.key.seal(&fresh.key, &AUTHORITY)?;
        let (certificate, sealed) = self.db.authority(&self.key.digest(b""), &fresh.certificate, &sealed).await?;
        let key =
            self.key.unseal(&sealed, &AUTHORITY).context("the table `authorities` is damaged; delete its rows")?;
        Ok(AuthorityKeys { certificate, key })
    }

    /// Without `hosts`, it keeps those that it has, so that a rotation cannot widen them by mistake.
    pub async fn set(&self, org: &str, name: &str, value: &str, hosts: Option<Patterns>) -> Result<SecretRecord> {
        check_secret_name(name).map_err(|cause| Code::Invalid.because(cause))?;
        if !(1..=MAX_VALUE_BYTES).contains(&value.len()) || value.contains('\0') {
            return Err(Code::Invalid.because("a secret's `value` is 1 byte to 64 KiB of text, with no NUL"));
        }
        let _alone = self.changing.write().await;
        let old = self.db.secret(org, name).await?;
        if old.is_none() && self.db.count_secrets(org).await? >= MAX_IN_AN_ORG {
            return Err(Code::Conflict
                .because(format!("an org has at most {MAX_IN_AN_ORG} secrets; remove some with `hearth secret rm`")));
        }
        let hosts = match hosts {
            Some(hosts) => serde_json::json!(hosts).to_string(),
            None => old.map_or("[]".into(), |old| old.hosts),
        };
        let sealed = self.key.seal(value, &[org, name, &hosts]).map_err(|error| Code::Unavailable.because(error))?;
        let record = SecretRecord { org: org.into(), name: name.into(), hosts, sealed, updated_at: clock::now() };
        // First, so that a caller that leaves halfway cannot leave the old value in the cache.
        self.known.invalidate(&(org.into(), name.into(), None)).await;
        self.db.set_secret(&record).await?;
        Ok(record)
    }

    /// Returns up to `limit` of the org's secrets whose names come after `after`.
    pub async fn list(&self, org: &str, after: &str, limit: i64) -> Result<Vec<SecretRecord>> {
        Ok(self.db.secrets(org, after, limit).await?)
    }

    /// Returns a secret's record, in which its value is still encrypted.
    pub async fn record(&self, org: &str, name: &str) -> Result<Option<SecretRecord>> {
        Ok(self.db.secret(org, name).await?)
    }

    pub async fn remove(&self, org: &str, name: &str) -> Result<()> {
        let _alone = self.changing.write().await;
        self.known.invalidate(&(org.into(), name.into(), None)).await;
        match self.db.remove_secret(org, name).await? {
            true => Ok(()),
            false => {
                Err(Code::NotFound.because(format!("there is no secret {name:?}; `hearth secret list` shows them")))
            }
        }
    }

    /// After another host has changed some.
    pub async fn forget(&self) {
        let _alone = self.changing.write().await;
        self.known.invalidate_all();
    }

    pub fn seal_operator_key(&self, key: &str) -> Result<String> {
        self.key.seal(key, &OPERATOR).map_err(|error| Code::Unavailable.because(error))
    }

    pub fn unseal_operator_key(&self, sealed: &str) -> Option<String> {
        self.key.unseal(sealed, &OPERATOR)
    }

    /// The key of the authority under which hosts meet.
    pub fn cluster_seed(&self) -> [u8; 32] {
        self.key.cluster_seed
    }

    /// For one sandbox and one purpose. Only the master key can make it.
    pub fn token(&self, purpose: &str, sandbox: &str) -> String {
        self.key.digest(format!("token\0{purpose}\0{sandbox}").as_bytes())
    }

    /// For a value that is kept in a sandbox's record, and goes with that.
    pub fn seal_own(&self, org: &str, name: &str, value: &str, is_hidden: bool) -> Result<String> {
        let sealed = self.key.seal(&serde_json::json!((value, is_hidden)).to_string(), &[org, name]);
        sealed.map_err(|error| Code::Unavailable.because(error))
    }

    pub fn unseal_own(&self, org: &str, name: &str, sealed: &str) -> Found {
        let opened = self.key.unseal(sealed, &[org, name]).and_then(|json| serde_json::from_str(&json).ok());
        let (value, is_hidden) =
            opened.ok_or_else(|| format!("{name:?} is under another master key; set the rule again"))?;
        Ok(Arc::new(Secret { value, hosts: Patterns::default(), is_hidden }))
    }

    pub fn set_signing(&self, function: &FunctionKey, names: Vec<String>) {
        let mut signing = self.signing.write();
        let of_org = signing.entry(function.org.clone()).or_default();
        if names.is_empty() {
            of_org.remove(&function.name)
        } else {
            of_org.insert(function.name.clone(), names)
        };
    }

    /// A function whose webhook has this secret.
    pub fn signer(&self, org: &str, name: &str) -> Option<String> {
        let signing = self.signing.read();
        signing
            .get(org)?
            .iter()
            .find(|(_, names)| names.iter().any(|one| one == name))
            .map(|(function, _)| function.clone())
    }

    /// For a sandbox's use. The error may be shown to it.
    pub async fn get(&self, org: &str, name: &str) -> Found {
        match self.signer(org, name) {
            Some(function) => Err(format!(
                "the secret {name:?} signs a webhook of the function {function:?}, so no sandbox may use it; set another"
            )),
            None => self.for_signatures(org, name).await,
        }
    }

    pub async fn for_signatures(&self, org: &str, name: &str) -> Found {
        let Some(reference) = name.strip_prefix(AWS_PREFIX) else {
            let key = (org.into(), name.into(), None);
            if let Some(found) = self.known.get(&key).await {
                return found;
            }
            let _not_now = self.changing.read().await;
            return self.known.get_with(key, Box::pin(self.unseal(org, name))).await;
        };
        let no_role = || format!("{name:?} needs the org's `aws_role`, which the operator sets with `hearth org set`");
        let role = self.orgs.settings(org).aws_role.ok_or_else(no_role)?;
        let read = async {
            let value = Box::pin(self.aws.read(org, &role, reference)).await;
            let value = value.map_err(|cause| format!("the secret {name:?} cannot be read: {cause}"))?;
            Ok(Arc::new(Secret { value, hosts: Patterns::default(), is_hidden: true }))
        };
        self.known.get_with((org.into(), name.into(), Some(role.clone())), read).await
    }

    async fn unseal(&self, org: &str, name: &str) -> Found {
        let record = self.db.secret(org, name).await.map_err(|_| "the server's database failed; try again")?;
        let record = record.ok_or_else(|| format!("there is no secret {name:?}; set it with `hearth secret set`"))?;
        let value =
            self.key.unseal(&record.sealed, &[org, name, &record.hosts]).zip(serde_json::from_str(&record.hosts).ok());
        let unreadable = || {
            format!(
                "the secret {name:?} is damaged, or under another master key than the server's; restore that key, or set it again"
            )
        };
        value.map(|(value, hosts)| Arc::new(Secret { value, hosts, is_hidden: true })).ok_or_else(unreadable)
    }

    /// `wanted` has a secret's name for each variable.
    pub async fn environment(
        &self,
        org: &str,
        wanted: &BTreeMap<String, String>,
    ) -> std::result::Result<SecretEnv, String> {
        let mut variables = BTreeMap::new();
        for (variable, name) in wanted {
            let secret = self.get(org, name).await.and_then(|secret| match secret.hosts.0.is_empty() {
                true => Ok(secret),
                false => {
                    Err(format!("the secret {name:?} has `hosts`, so it cannot enter a sandbox; use a [[credential]]"))
                }
            });
            variables.insert(
                variable.clone(),
                secret.map_err(|cause| format!("`secret_env.{variable}`: {cause}"))?.value.clone(),
            );
        }
        let stamp = if wanted.is_empty() {
            String::new()
        } else {
            self.key.digest(serde_json::json!([org, variables]).to_string().as_bytes())
        };
        Ok(SecretEnv { variables, stamp })
    }
}
