//! Returns the values of secrets, and enforces which secret may be used for what.
//!
//! A secret that signs a webhook is never given to a sandbox, which could otherwise forge deliveries. A secret that is
//! limited to some hosts is never put in a sandbox's environment, from where it could be sent anywhere.

use std::collections::BTreeMap;
use std::sync::Arc;

use aws_credential_types::Credentials;
use hearth_gateway::{AWS_PREFIX, Patterns, Secret};
use hearth_model::FunctionKey;

use super::Secrets;
use super::cache::{CacheKey, Lookup};

/// A function's `[secret_env]`, with the secrets' values filled in.
#[derive(Default)]
pub struct SecretEnv {
    pub variables: BTreeMap<String, String>,
    /// A keyed hash of the variables, which changes when a value does. It is empty if there are no variables.
    pub stamp: String,
}

impl Secrets {
    /// Records which secrets sign the function's webhooks. An empty list clears the record.
    pub(crate) fn set_webhook_secrets(&self, function: &FunctionKey, names: Vec<String>) {
        let mut webhook_secrets = self.webhook_secrets.write();
        let by_function = webhook_secrets.entry(function.org.clone()).or_default();
        if names.is_empty() {
            by_function.remove(&function.name);
        } else {
            by_function.insert(function.name.clone(), names);
        }
    }

    /// Returns the name of a function that has a webhook which is signed with the secret `name`, if there is one.
    pub(crate) fn webhook_function(&self, org: &str, name: &str) -> Option<String> {
        let webhook_secrets = self.webhook_secrets.read();
        let by_function = webhook_secrets.get(org)?;
        let (function, _) = by_function.iter().find(|(_, names)| names.iter().any(|other| other == name))?;
        Some(function.clone())
    }

    /// Returns a secret for use by a sandbox, or on its behalf by the gateway.
    pub(crate) async fn for_sandbox(&self, org: &str, name: &str) -> Lookup {
        if let Some(function) = self.webhook_function(org, name) {
            return Err(format!(
                "the secret {name:?} signs a webhook of the function {function:?}, so no sandbox may use it; set another"
            ));
        }
        self.read(org, name).await
    }

    /// Returns a secret for checking a webhook's signature, or for signing a callback. The value must not reach a
    /// sandbox.
    pub(crate) async fn for_signatures(&self, org: &str, name: &str) -> Lookup {
        self.read(org, name).await
    }

    /// Returns whether the database still has this value, which a cache may have kept after another host replaced it.
    pub(crate) async fn is_current(&self, org: &str, name: &str, secret: &Secret) -> Result<bool, String> {
        Ok(self.read_from_database(org, name).await?.value == secret.value)
    }

    /// Returns short-lived keys of an org's role in AWS.
    pub(crate) async fn assume_aws_role(&self, org: &str, role: &str, region: &str) -> Result<Credentials, String> {
        self.aws.assume_role(org, role, region).await
    }

    /// Fills in a function's `[secret_env]`. `secret_names` has a secret's name for each variable.
    pub(crate) async fn environment(
        &self,
        org: &str,
        secret_names: &BTreeMap<String, String>,
    ) -> Result<SecretEnv, String> {
        if secret_names.is_empty() {
            return Ok(SecretEnv::default());
        }
        let mut variables = BTreeMap::new();
        for (variable, name) in secret_names {
            let value =
                self.for_variable(org, name).await.map_err(|cause| format!("`secret_env.{variable}`: {cause}"))?;
            variables.insert(variable.clone(), value);
        }
        let stamp = self.master_key.digest(serde_json::json!([org, variables]).to_string().as_bytes());
        Ok(SecretEnv { variables, stamp })
    }

    async fn for_variable(&self, org: &str, name: &str) -> Result<String, String> {
        let secret = self.for_sandbox(org, name).await?;
        if !secret.hosts.0.is_empty() {
            return Err(format!("the secret {name:?} has `hosts`, so it cannot enter a sandbox; use a [[credential]]"));
        }
        Ok(secret.value.clone())
    }

    /// Returns a secret from the cache, or else from where it is stored.
    async fn read(&self, org: &str, name: &str) -> Lookup {
        if let Some(reference) = name.strip_prefix(AWS_PREFIX) {
            return self.read_from_aws(org, name, reference).await;
        }
        let key = CacheKey::stored(org, name);
        if let Some(cached) = self.cache.get(&key).await {
            return cached;
        }
        let _guard = self.change_lock.read().await;
        self.cache.get_with(key, Box::pin(self.read_from_database(org, name))).await
    }

    /// Returns a secret from AWS, through the cache. `reference` is `name` without its prefix.
    async fn read_from_aws(&self, org: &str, name: &str, reference: &str) -> Lookup {
        let Some(role) = self.orgs.settings(org).aws_role else {
            return Err(format!("{name:?} needs the org's `aws_role`, which the operator sets with `hearth org set`"));
        };
        let fetch = async {
            match Box::pin(self.aws.read(org, &role, reference)).await {
                Ok(value) => Ok(Arc::new(Secret { value, hosts: Patterns::default(), is_hidden: true })),
                Err(cause) => Err(format!("the secret {name:?} cannot be read: {cause}")),
            }
        };
        self.cache.get_with(CacheKey::in_aws(org, name, &role), fetch).await
    }

    /// Reads and decrypts a secret, without using the cache.
    async fn read_from_database(&self, org: &str, name: &str) -> Lookup {
        let record = self.db.secret(org, name).await.map_err(|_| "the server's database failed; try again")?;
        let record = record.ok_or_else(|| format!("there is no secret {name:?}; set it with `hearth secret set`"))?;

        if let Some(value) = self.master_key.unseal(&record.sealed, record.place())
            && let Ok(hosts) = serde_json::from_str(&record.hosts)
        {
            return Ok(Arc::new(Secret { value, hosts, is_hidden: true }));
        }
        Err(format!("the secret {name:?} is damaged, or under another master key than the server's; set it again"))
    }
}

#[cfg(test)]
mod tests {
    use hearth_db::{Db, sqlite_url};
    use hearth_model::DEFAULT_ORG;
    use tempfile::TempDir;

    use super::*;
    use crate::data_dir::DataDir;
    use crate::orgs::Orgs;
    use crate::secrets::KeyFile;

    /// Returns the secrets of a new database, in which "token" is set to "one".
    async fn open_with_token(folder: &TempDir, hosts: Option<Patterns>) -> Arc<Secrets> {
        let db = Db::open(&sqlite_url(&folder.path().join("test.db")), "node").await.unwrap();
        let orgs = Orgs::open(db.clone()).await.unwrap();
        let secrets = Secrets::open(db, orgs, &KeyFile::of(&DataDir(folder.path().into()), None)).await.unwrap();
        secrets.set(DEFAULT_ORG, "token", "one", hosts).await.unwrap();
        secrets
    }

    async fn environment(secrets: &Secrets) -> Result<SecretEnv, String> {
        secrets.environment(DEFAULT_ORG, &[("TOKEN".into(), "token".into())].into()).await
    }

    fn one_host() -> Option<Patterns> {
        Some(serde_json::from_str(r#"["example.com"]"#).unwrap())
    }

    #[tokio::test]
    async fn a_secret_that_signs_a_webhook_is_kept_from_sandboxes() {
        let folder = TempDir::new().unwrap();
        let secrets = open_with_token(&folder, None).await;
        secrets.set_webhook_secrets(&hearth_db::testing::function(), vec!["token".into()]);
        assert!(secrets.for_sandbox(DEFAULT_ORG, "token").await.is_err());
        assert!(secrets.for_signatures(DEFAULT_ORG, "token").await.is_ok());
    }

    #[tokio::test]
    async fn a_secret_with_hosts_cannot_enter_an_environment() {
        let folder = TempDir::new().unwrap();
        let secrets = open_with_token(&folder, one_host()).await;
        assert!(environment(&secrets).await.is_err_and(|cause| cause.contains("has `hosts`")));
    }

    #[tokio::test]
    async fn a_rotation_keeps_the_secrets_hosts() {
        let folder = TempDir::new().unwrap();
        let secrets = open_with_token(&folder, one_host()).await;
        secrets.set(DEFAULT_ORG, "token", "two", None).await.unwrap();
        assert_eq!(secrets.for_sandbox(DEFAULT_ORG, "token").await.unwrap().hosts.0.len(), 1);
    }

    #[tokio::test]
    async fn a_rotation_changes_the_environment_at_once() {
        let folder = TempDir::new().unwrap();
        let secrets = open_with_token(&folder, None).await;
        let before = environment(&secrets).await.unwrap();

        secrets.set(DEFAULT_ORG, "token", "two", None).await.unwrap();
        let after = environment(&secrets).await.unwrap();
        assert_eq!(after.variables["TOKEN"], "two");
        assert_ne!(after.stamp, before.stamp);
    }
}
