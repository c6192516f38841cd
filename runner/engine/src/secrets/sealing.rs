//! Uses the master key for everything other than orgs' secrets: the server's own keys, access tokens, and the values
//! that are stored with a sandbox.

use std::sync::Arc;

use anyhow::Context;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hearth_db::SealedValue;
use hearth_gateway::{AuthorityKeys, Patterns, Secret};

use super::Secrets;
use super::cache::Lookup;
use crate::error::Result;

const DERIVED_SECRET_DIGITS: usize = 32;

impl Secrets {
    /// Returns the certificate authority with which the gateway intercepts TLS. It is created at the first start.
    pub(crate) async fn gateway_authority(&self) -> anyhow::Result<AuthorityKeys> {
        // The database stores this candidate only if it has no authority for this master key yet.
        let candidate = AuthorityKeys::generate()?;
        let sealed_candidate = self.master_key.seal(&candidate.key, SealedValue::AuthorityKey)?;
        let (certificate, sealed_key) =
            self.db.authority(&self.master_key.id(), &candidate.certificate, &sealed_candidate).await?;

        let key = self.master_key.unseal(&sealed_key, SealedValue::AuthorityKey);
        let key = key.context("the table `authorities` is damaged; delete its rows")?;
        Ok(AuthorityKeys { certificate, key })
    }

    /// Encrypts the operator's API key, so that the hosts of a cluster can share it through the database.
    pub(crate) fn seal_operator_key(&self, key: &str) -> Result<String> {
        self.seal(key, SealedValue::OperatorKey)
    }

    /// Decrypts the operator's API key. Returns `None` if another master key encrypted it.
    pub(crate) fn unseal_operator_key(&self, sealed: &str) -> Option<String> {
        self.master_key.unseal(sealed, SealedValue::OperatorKey)
    }

    /// Returns the seed of the certificate authority with which hosts authenticate each other.
    pub(crate) fn cluster_seed(&self) -> [u8; 32] {
        self.master_key.cluster_seed
    }

    /// Returns an access token for one sandbox and one purpose. It need not be stored, because every host can compute
    /// it again, and nobody can without the master key.
    pub fn token(&self, purpose: &str, sandbox: &str) -> String {
        self.master_key.digest(format!("token\0{purpose}\0{sandbox}").as_bytes())
    }

    /// Returns the secret with which the holder of an API key signs requests as AWS's SDKs do. To check a signature, the
    /// server needs the secret itself, so that cannot be the API key, of which it has only a digest.
    pub fn aws_secret_of_key(&self, key_id: &str) -> String {
        self.lasting_secret(&format!("aws\0{key_id}"))
    }

    /// Returns the secret that signs those of an org's callbacks that name no other, as Standard Webhooks writes it.
    pub fn default_callback_secret(&self, org: &str) -> String {
        let digest = self.lasting_secret(&format!("callback\0{org}"));
        format!("whsec_{}", BASE64_STANDARD.encode(digest))
    }

    /// Derives a secret that stays the same when the master key is rotated.
    fn lasting_secret(&self, purpose: &str) -> String {
        self.server_key.digest(purpose).to_hex()[..DERIVED_SECRET_DIGITS].into()
    }

    /// Encrypts a value that is stored in a sandbox's record, and so is deleted with the sandbox. `is_hidden` becomes
    /// [`Secret::is_hidden`].
    pub fn seal_sandbox_secret(&self, org: &str, name: &str, value: &str, is_hidden: bool) -> Result<String> {
        self.seal(&serde_json::json!((value, is_hidden)).to_string(), SealedValue::SandboxSecret { org, name })
    }

    /// Decrypts the result of [`Self::seal_sandbox_secret`].
    pub(crate) fn unseal_sandbox_secret(&self, org: &str, name: &str, sealed: &str) -> Lookup {
        if let Some(json) = self.master_key.unseal(sealed, SealedValue::SandboxSecret { org, name })
            && let Ok((value, is_hidden)) = serde_json::from_str(&json)
        {
            return Ok(Arc::new(Secret { value, hosts: Patterns::default(), is_hidden }));
        }
        Err(format!("{name:?} is under another master key; set the rule again"))
    }
}
