//! Operations on functions and orgs that involve more than one part of the engine.

use std::sync::Arc;

use hearth_db::OrgSettings;
use hearth_model::FunctionKey;
use hearth_model::config::Repository;
use tokio::task::JoinHandle;

use super::{Engine, unenforced_limits};
use crate::builds::BuildOptions;
use crate::calls::{Chain, SandboxCaller};
use crate::error::{Error, Result};
use crate::functions::{Deployed, Function};
use crate::invoke::{Call, Exchange, Invoked};
use crate::sandboxes::SandboxHandle;
use crate::storage::Scratch;
use crate::telemetry::logs::{Log, NO_SANDBOX};

/// What an org uses. All but `stored_bytes` count this host alone.
pub struct OrgUsage {
    /// Live sandboxes, pooled or kept.
    pub sandboxes: u64,
    /// The sum of those sandboxes' `memory` settings.
    pub memory_bytes: u64,
    pub memory_used_bytes: u64,
    pub stored_bytes: i64,
    /// Requests that the org's functions have answered since the host started.
    pub requests: u64,
}

impl Engine {
    /// Takes one request to a sandbox of a function. See [`crate::invoke`].
    pub async fn invoke<E: Exchange>(&self, call: Call<'_>, exchange: E) -> Invoked<E::Response> {
        self.invoker.invoke(call, exchange).await
    }

    /// Returns the session that a waiting caller names, and creates it if this is its first use. `repository` is set
    /// only for a verified delivery from GitHub.
    pub async fn session_for(
        &self,
        chain: &Chain,
        function: &Function,
        name: &str,
        repository: Option<Repository>,
    ) -> Result<Arc<SandboxHandle>> {
        self.invoker.session_for(chain, function, name, repository).await
    }

    /// Writes to the calling function's log that a request of one of its sandboxes was refused. Many programs show only
    /// the status, or do not look at it.
    pub fn log_refusal(&self, caller: &SandboxCaller, target: &str, error: &Error) {
        let key = FunctionKey { org: caller.org.clone(), name: caller.function.clone() };
        if error.code().http_status() < 500
            && let Ok(function) = self.functions.get(&key)
            && function.telemetry.may_warn()
        {
            function.current_version().log_for_owner(NO_SANDBOX, &format!("a call to {target:?} was refused: {error}"));
        }
    }

    /// Starts `work` on the main runtime, for a handler whose work is too heavy for an HTTP worker.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.services.tasks.spawn(work)
    }

    /// Fails if the org has used up its `storage` quota. Call this before receiving an upload.
    pub async fn check_storage(&self, org: &str) -> Result<()> {
        self.services.check_storage(org).await
    }

    /// Returns an empty folder in which to save the uploaded archive of a function's code or a recipe.
    pub fn upload_folder(&self, org: &str) -> Result<Scratch> {
        self.services.storage.upload_folder(org)
    }

    /// Returns an empty folder in which to save an uploaded image or root file system. It first waits for the org's
    /// previous such upload.
    pub async fn source_folder(&self, org: &str) -> Result<Scratch> {
        self.services.storage.source_folder(org).await
    }

    /// Deploys the archive in `upload`, and returns once the new version answers requests.
    pub async fn deploy(&self, function: FunctionKey, upload: Scratch, options: BuildOptions) -> Result<Deployed> {
        let deployed = self.functions.deploy(function, upload, options).await?;
        let mut warnings = Vec::from_iter(unenforced_limits(&self.services.host));
        warnings.extend(deployed.warnings);
        warnings.extend(self.triggers.webhook_warnings(&deployed.function.current_version()).await);
        warnings.extend(self.permission_warnings(&deployed.function));
        Ok(Deployed { function: deployed.function, warnings })
    }

    /// Returns a warning for each name in the function's `permissions.invoke` that no function has.
    fn permission_warnings(&self, function: &Function) -> Vec<String> {
        let version = function.current_version();
        let is_missing = |name: &&String| {
            self.functions.get(&FunctionKey { org: function.key.org.clone(), name: (*name).clone() }).is_err()
        };
        let missing = version.record.settings.permissions.other_functions().filter(is_missing);
        missing.map(|name| format!("`permissions.invoke` lists {name:?}, which is not deployed")).collect()
    }

    /// Goes back to version `to`, or else to the version before the current one.
    pub async fn rollback(&self, function: FunctionKey, to: Option<i64>) -> Result<Deployed> {
        let function = self.functions.rollback(function, to).await?;
        let warnings = self.triggers.webhook_warnings(&function.current_version()).await;
        Ok(Deployed { function, warnings })
    }

    /// Counts the function's sessions, on all hosts, that do not run its current version.
    pub async fn count_outdated_sessions(&self, function: &Function) -> Result<i64> {
        Ok(self.services.db.count_sessions_not_on(&function.key, function.current_version().record.number).await?)
    }

    /// Removes a function. With `force`, also removes its sessions, and its unfinished and failed invocations.
    pub async fn remove_function(&self, function: FunctionKey, force: bool) -> Result<()> {
        self.triggers.remove_function(function, force).await
    }

    pub async fn org_usage(&self, org: &str) -> Result<OrgUsage> {
        let held = self.services.host.quota_usage(org);
        let stored_bytes = self.services.db.stored_bytes(org).await?;
        let functions = self.functions.list(org);
        Ok(OrgUsage {
            sandboxes: held.sandboxes,
            memory_bytes: held.reserved,
            memory_used_bytes: held.used,
            stored_bytes,
            requests: functions.iter().map(|function| function.telemetry.metrics.tally().responses()).sum(),
        })
    }

    /// Changes an org's settings, and cuts the open connections that its new egress rules forbid.
    pub async fn change_org(&self, org: String, change: impl FnOnce(&mut OrgSettings) + Send + 'static) -> Result<()> {
        let orgs = self.orgs.clone();
        let egress = self.services.egress.clone();
        let change_and_enforce = async move {
            orgs.change(&org, change).await?;
            egress.recheck_connections();
            Ok(())
        };
        self.services.tasks.run_detached(change_and_enforce).await
    }

    /// Returns the log that holds the gateway's decisions about a kept sandbox. That is its function's log if it is a
    /// session, and otherwise the log that the org's other sandboxes share. Without a `sandbox`, it is that shared log
    /// too.
    pub async fn egress_log(&self, org: &str, sandbox: Option<&str>) -> Result<Arc<Log>> {
        if let Some(id) = sandbox
            && let Some(record) = self.services.db.sandbox(id).await?
            && record.org == org
            && let Some((function, _version)) = record.function()
        {
            return Ok(self.functions.get(&function)?.telemetry.egress_log.clone());
        }
        Ok(self.services.egress.org_log(org))
    }
}
