//! Keeps each function's base snapshot up with the secrets in its `[secret_env]`.

use std::sync::Arc;

use futures_util::future::join_all;
use hearth_db::SecretRecord;
use hearth_gateway::Patterns;
use hearth_model::FunctionKey;
use hearth_model::config::Settings;
use hearth_pool::SandboxFactory;

use super::turns::Change;
use super::{Function, Functions, Version};
use crate::error::{Code, Result};
use crate::failpoint;
use crate::secrets::KEPT_FOR;

impl Functions {
    /// Those whose `[secret_env]` has such a secret.
    fn holding(&self, is_meant: impl Fn(&str, &str) -> bool) -> Vec<(FunctionKey, Arc<Function>)> {
        let holds = |key: &FunctionKey, function: &Function| {
            function.current_version().record.settings.secret_env.values().any(|name| is_meant(&key.org, name))
        };
        let table = self.table.read();
        table
            .iter()
            .filter(|(key, function)| holds(key, function))
            .map(|(key, function)| (key.clone(), function.clone()))
            .collect()
    }

    fn refuse_if_held(&self, org: &str, name: &str) -> Result<()> {
        match self.holding(|of, held| (of, held) == (org, name)).first() {
            Some((function, _)) => Err(Code::Conflict.because(format!(
                "the function {:?} has this secret in its `[secret_env]`; deploy it without that first",
                function.name
            ))),
            None => Ok(()),
        }
    }

    /// For settings that are about to be the function's: no sandbox of the org may use its webhooks' secrets.
    pub(super) fn refuse_shared_signing(&self, key: &FunctionKey, settings: &Settings) -> Result<()> {
        let others: Vec<_> = self.list(&key.org).iter().map(|function| function.current_version()).collect();
        let others = others.iter().map(|version| &version.record).filter(|record| record.function != *key);
        for (function, user) in others.map(|record| (&record.function, &record.settings)).chain([(key, settings)]) {
            if let Some(name) = settings.triggers.signing_secrets().find(|name| user.hands_out(name)) {
                return Err(Code::Invalid.because(format!(
                    "the function {:?} has the secret {name:?} in `[secret_env]` or a `[[credential]]`, so it cannot also sign a webhook; set another",
                    function.name
                )));
            }
        }
        Ok(())
    }

    /// Once it returns, no request goes to a pooled sandbox that has the old value.
    pub async fn set_secret(
        self: &Arc<Self>,
        org: String,
        name: String,
        value: String,
        hosts: Option<Patterns>,
    ) -> Result<SecretRecord> {
        if hosts.as_ref().is_some_and(|hosts| !hosts.0.is_empty()) {
            self.refuse_if_held(&org, &name)?;
        }
        let functions = self.clone();
        let set = async move {
            let record = functions.services.secrets.set(&org, &name, &value, hosts).await?;
            let holders = functions.holding(|of, held| (of, held) == (&org, &name));
            functions.renew_all(holders.into_iter().map(|(key, _)| key)).await.map(|()| record)
        };
        self.services.tasks.run_detached(set).await
    }

    pub async fn remove_secret(&self, org: &str, name: &str) -> Result<()> {
        self.refuse_if_held(org, name)?;
        if let Some(function) = self.services.secrets.signer(org, name) {
            let advice = "deploy it without that first";
            return Err(Code::Conflict
                .because(format!("the function {function:?} has this secret in a `[[webhook]]`; {advice}")));
        }
        self.services.secrets.remove(org, name).await
    }

    /// A rotation in AWS is seen only by asking. This also repeats a renewal that has failed.
    pub(super) async fn keep_following_secrets(self: Arc<Self>) {
        loop {
            tokio::time::sleep(KEPT_FOR).await;
            // A function that is being changed is skipped, so that renewals do not pile up behind a deploy.
            for (key, function) in self.holding(|_, _| true) {
                if !self.turns.is_changing(&key) {
                    self.renew_if_outdated(key, function);
                }
            }
        }
    }

    /// After another host has changed some.
    pub async fn follow_secrets(self: &Arc<Self>) -> Result<()> {
        self.services.secrets.forget().await;
        for (key, function) in self.holding(|_, _| true) {
            self.renew_if_outdated(key, function);
        }
        Ok(())
    }

    /// Returns at once, as the function's turn may be long in coming and other functions must not wait for it.
    fn renew_if_outdated(self: &Arc<Self>, key: FunctionKey, function: Arc<Function>) {
        let functions = self.clone();
        self.services.tasks.spawn(async move {
            if function.current_version().has_old_secrets().await {
                let _ = functions.renew(key).await;
            }
        });
    }

    /// Renews all of them at once, so that neither a failure nor a long wait leaves another with the old value.
    async fn renew_all(self: &Arc<Self>, keys: impl Iterator<Item = FunctionKey>) -> Result<()> {
        let renewals =
            keys.map(|key| async move { self.renew(key.clone()).await.err().map(|error| (key.name, error)) });
        let failures = Vec::from_iter(join_all(renewals).await.into_iter().flatten());
        let Some((_, first)) = failures.first() else { return Ok(()) };
        let names = Vec::from_iter(failures.iter().map(|(name, _)| &**name)).join(", ");
        Err(first.code().because(format!(
            "the secret is set, but these functions still have its old value: {names}. Hearth tries again each minute, \
             or you can set it again. The cause: {first}"
        )))
    }

    async fn renew(self: &Arc<Self>, key: FunctionKey) -> Result<()> {
        failpoint::reach(&format!("renewal-of-{}", key.name)).await?;
        self.in_turn(key, Change::Renewal, async |functions, key, _turn| functions.serve_anew(&key).await).await
    }

    /// The current version then finds its base snapshot outdated, and boots until that is rebuilt. Call it in turn.
    pub(super) async fn serve_anew(&self, key: &FunctionKey) -> Result<()> {
        let Ok(function) = self.get(key) else { return Ok(()) };
        let services = &self.services;
        let number = function.current_version().record.number;
        if let Some(record) = services.db.versions(key).await?.into_iter().find(|version| version.number == number) {
            let version = Version::new(services.clone(), function.telemetry.clone(), record);
            self.serve(version.clone());
            // Otherwise the old value would stay in the store until the next request.
            if version.pool_config().warm == 0 {
                services.tasks.spawn(version.refresh_base());
            }
        }
        Ok(())
    }

    /// For a deploy to tell: the credentials that would be refused now.
    pub(super) async fn unusable_credentials(&self, version: &Version) -> Vec<String> {
        let org = &version.record.function.org;
        let mut causes = Vec::new();
        for credential in &version.record.settings.rules.credentials {
            let Some(name) = credential.secret_name(None) else { continue };
            let hosts = credential.hosts();
            let meets = |bound: &hearth_gateway::Pattern| bound.covers(&hosts) || hosts.covers(bound);
            match self.services.secrets.get(org, &name).await {
                Ok(secret) if secret.hosts.0.is_empty() || secret.hosts.0.iter().any(meets) => {}
                Ok(_) => causes
                    .push(format!("the credential for {hosts}: that is not among the `hosts` of the secret {name:?}")),
                Err(cause) => causes.push(format!("the credential for {hosts}: {cause}")),
            }
        }
        causes
    }
}
