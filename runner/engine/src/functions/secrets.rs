//! The rules between functions and secrets: which secrets a function may use, and what a rotation does to it.
//!
//! A secret in `[secret_env]` is in the memory of the function's base snapshot and of all its sandboxes. So a new value
//! needs a renewal, which replaces the pool's sandboxes and takes the snapshot again.

use std::sync::Arc;

use futures_util::future::join_all;
use hearth_db::SecretRecord;
use hearth_gateway::{Credential, Pattern, Patterns, Secret};
use hearth_model::FunctionKey;
use hearth_model::config::Settings;

use super::registry::{Function, Functions};
use super::turns::ChangeKind;
use super::version::Version;
use crate::error::{Code, Result};
use crate::failpoint;
use crate::secrets::AWS_VALUE_LIFETIME;

impl Functions {
    /// Sets a secret. Once this has succeeded, no request goes to a pooled sandbox that has the old value.
    pub async fn set_secret(
        self: &Arc<Self>,
        org: String,
        name: String,
        value: String,
        hosts: Option<Patterns>,
    ) -> Result<SecretRecord> {
        // A secret with `hosts` may go only to those hosts, so no sandbox may hold it.
        if hosts.as_ref().is_some_and(|hosts| !hosts.0.is_empty()) {
            self.refuse_if_in_secret_env(&org, &name)?;
        }
        let functions = self.clone();
        let set_and_renew = async move {
            let record = functions.services.secrets.set(&org, &name, &value, hosts).await?;
            functions.renew_all(&functions.with_secret_in_env(&org, &name)).await?;
            Ok(record)
        };
        self.services.tasks.run_detached(set_and_renew).await
    }

    /// Removes a secret, unless a function needs it to start or to verify a webhook.
    pub async fn remove_secret(&self, org: &str, name: &str) -> Result<()> {
        self.refuse_if_in_secret_env(org, name)?;
        if let Some(function) = self.services.secrets.webhook_function(org, name) {
            return Err(Code::Conflict.because(format!(
                "the function {function:?} has this secret in a `[[webhook]]`; deploy it without that first"
            )));
        }
        self.services.secrets.remove(org, name).await
    }

    fn refuse_if_in_secret_env(&self, org: &str, name: &str) -> Result<()> {
        match self.with_secret_in_env(org, name).first() {
            Some(function) => Err(Code::Conflict.because(format!(
                "the function {:?} has this secret in its `[secret_env]`; deploy it without that first",
                function.key.name
            ))),
            None => Ok(()),
        }
    }

    /// Returns the org's functions that have this secret in their `[secret_env]`.
    fn with_secret_in_env(&self, org: &str, name: &str) -> Vec<Arc<Function>> {
        let mut functions = self.list(org);
        functions
            .retain(|function| function.current_version().record.settings.secret_env.values().any(|used| used == name));
        functions
    }

    /// Returns the functions of all orgs that have a `[secret_env]`.
    fn with_any_secret_in_env(&self) -> Vec<Arc<Function>> {
        let mut functions = self.all();
        functions.retain(|function| !function.current_version().record.settings.secret_env.is_empty());
        functions
    }

    /// Fails if a webhook in `settings`, which the function `key` is about to get, has a secret that any function of
    /// the org also gives to its sandboxes. Such a sandbox could forge deliveries.
    pub(super) fn refuse_shared_signing_secret(&self, key: &FunctionKey, settings: &Settings) -> Result<()> {
        let refuse_if_used_by = |user: &FunctionKey, user_settings: &Settings| {
            let Some(name) = settings.triggers.signing_secrets().find(|name| user_settings.exposes_secret(name)) else {
                return Ok(());
            };
            Err(Code::Invalid.because(format!(
                "the function {:?} has the secret {name:?} in `[secret_env]` or a `[[credential]]`, so it cannot also \
                 sign a webhook; set another",
                user.name
            )))
        };
        for other in self.list(&key.org).iter().filter(|function| function.key != *key) {
            refuse_if_used_by(&other.key, &other.current_version().record.settings)?;
        }
        refuse_if_used_by(key, settings)
    }

    /// Returns a warning for each of the version's credentials that the gateway would refuse to add right now.
    pub(super) async fn credential_warnings(&self, version: &Version) -> Vec<String> {
        let org = &version.record.function.org;
        let mut warnings = Vec::new();
        for credential in &version.record.settings.rules.credentials {
            // A name that depends on the session cannot be checked yet.
            for name in credential.secret_names(None) {
                let secret = self.services.secrets.for_sandbox(org, &name).await;
                if let Err(cause) = secret.and_then(|secret| check_hosts(credential, &name, &secret)) {
                    warnings.push(format!("the credential for {}: {cause}", credential.hosts()));
                }
            }
        }
        warnings
    }

    /// Looks for changed secrets at intervals, because AWS does not announce a rotation. This also repeats any renewal
    /// that has failed.
    pub(super) async fn poll_secrets(self: Arc<Self>) {
        loop {
            tokio::time::sleep(AWS_VALUE_LIFETIME).await;
            for function in self.with_any_secret_in_env() {
                // A function that is being changed is skipped, so that renewals do not pile up behind a deploy.
                if !self.turns.is_changing(&function.key) {
                    self.spawn_renewal_if_outdated(function);
                }
            }
        }
    }

    /// Drops the cached secrets and starts to renew the functions that need it, after another host has changed a
    /// secret.
    pub(crate) async fn follow_secrets(self: &Arc<Self>) -> Result<()> {
        self.services.secrets.clear_cache().await;
        for function in self.with_any_secret_in_env() {
            self.spawn_renewal_if_outdated(function);
        }
        Ok(())
    }

    /// Renews the function if it has an old secret. Each function gets a task, because its turn may be long in coming
    /// and the other functions must not wait for it.
    fn spawn_renewal_if_outdated(self: &Arc<Self>, function: Arc<Function>) {
        let functions = self.clone();
        self.services.tasks.spawn(async move {
            if function.current_version().has_old_secrets().await {
                let _ = functions.renew(function.key.clone()).await;
            }
        });
    }

    /// Renews the functions all at once, so that one's failure or long wait does not leave the others with the old
    /// value.
    async fn renew_all(self: &Arc<Self>, functions: &[Arc<Function>]) -> Result<()> {
        let outcomes = join_all(functions.iter().map(|function| self.renew(function.key.clone()))).await;
        let mut failed_names = Vec::new();
        let mut first_error = None;
        for (function, outcome) in functions.iter().zip(outcomes) {
            if let Err(error) = outcome {
                failed_names.push(function.key.name.as_str());
                first_error.get_or_insert(error);
            }
        }
        let Some(error) = first_error else { return Ok(()) };
        Err(error.code().because(format!(
            "the secret is set, but these functions still have its old value: {}. Hearth tries again each minute, or you \
             can set it again. The cause: {error}",
            failed_names.join(", ")
        )))
    }

    async fn renew(self: &Arc<Self>, key: FunctionKey) -> Result<()> {
        failpoint::reach(&format!("renewal-of-{}", key.name)).await?;
        self.in_turn(key, ChangeKind::Renewal, async |functions, key, _turn| {
            functions.reload_current_version(&key).await
        })
        .await
    }

    /// Serves the current version afresh, which retires its pooled sandboxes. The fresh version finds that its base
    /// snapshot has old secrets, and boots sandboxes until that is rebuilt. Call this only in the function's turn.
    pub(super) async fn reload_current_version(&self, key: &FunctionKey) -> Result<()> {
        let Ok(function) = self.get(key) else { return Ok(()) };
        let number = function.current_version().record.number;
        let Some(version) = self.load_version(&function, number).await? else { return Ok(()) };
        self.serve(version.clone());
        // Without a warm pool, no sandbox starts until the next request, and the old value would stay in the store.
        if version.record.settings.warm == 0 {
            self.services.tasks.spawn(version.base_snapshot.clone().refresh(version));
        }
        Ok(())
    }
}

/// Fails if the secret's `hosts` keep the credential from ever using it.
fn check_hosts(credential: &Credential, name: &str, secret: &Secret) -> std::result::Result<(), String> {
    if let Some(token_service) = credential.token_destination() {
        return secret.check_may_go_to(name, token_service);
    }
    let hosts = credential.hosts();
    let overlaps = |allowed: &Pattern| allowed.covers(&hosts) || hosts.covers(allowed);
    if secret.hosts.0.is_empty() || secret.hosts.0.iter().any(overlaps) {
        return Ok(());
    }
    Err(format!("that is not among the `hosts` of the secret {name:?}"))
}
