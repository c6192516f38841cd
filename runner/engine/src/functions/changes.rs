//! Rollback and removal, and the steps that all changes to a function share.
//!
//! Each change runs to its end even if its caller leaves, and changes nothing if it fails.

use std::sync::Arc;
use std::time::Duration;

use hearth_db::{KEPT_VERSIONS, VersionRecord};
use hearth_model::FunctionKey;
use hearth_pool::SandboxFactory;

use super::registry::{Function, Functions};
use super::turns::{ChangeKind, Turn};
use super::version::Version;
use crate::error::{Code, Error, Result};

/// How long a switch waits for the pool's first sandbox. The version has already shown that it can start.
const FIRST_SANDBOX_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_POOL_EVERY: Duration = Duration::from_millis(10);
const MAX_REMOVAL_TRIES: usize = 5;

impl Functions {
    /// Goes back to version `to`, or else to the version before the current one.
    pub(crate) async fn rollback(self: &Arc<Self>, key: FunctionKey, to: Option<i64>) -> Result<Arc<Function>> {
        // A function that does not exist fails at once, without interrupting its first deploy.
        self.get(&key)?;
        self.in_turn(key, ChangeKind::RollbackOrRemoval, async move |functions, key, turn| {
            functions.rollback_in_turn(&key, to, &turn).await
        })
        .await
    }

    async fn rollback_in_turn(&self, key: &FunctionKey, to: Option<i64>, turn: &Turn) -> Result<Arc<Function>> {
        let function = self.get(key)?;
        let current = function.current_version().record.number;
        if to == Some(current) {
            return Ok(function);
        }
        let record = rollback_target(self.versions(key).await?, current, to)?;
        self.refuse_shared_signing_secret(key, &record.settings)?;

        // A version that no longer starts must not replace one that does.
        let version = Version::from_record(self.services.clone(), function.telemetry.clone(), record);
        let (trial, _origin) = turn.unless_overtaken(version.clone().start()).await??;
        trial.destroy().await;

        self.services.db.set_current_version(key, version.record.number).await?;
        Ok(self.switch_to(version).await)
    }

    /// Removes a function, with its logs and metrics. Requests that are in a sandbox already finish there.
    pub(crate) async fn remove(self: &Arc<Self>, key: FunctionKey, force: bool) -> Result<()> {
        self.in_turn(key, ChangeKind::RollbackOrRemoval, async move |functions, key, _turn| {
            functions.get(&key)?;
            functions.remove_records(&key, force).await?;
            functions.stop_serving(&key);
            functions.services.storage.collect().await;
            tracing::info!(org = key.org, function = key.name, "removed");
            Ok(())
        })
        .await
    }

    /// Deletes the function from the database. Without `force`, its unfinished and failed invocations prevent that.
    async fn remove_records(&self, key: &FunctionKey, force: bool) -> Result<()> {
        let mut tries = 1;
        loop {
            match self.services.db.remove_function(key, force).await.map_err(Error::from) {
                Ok(None) => return Ok(()),
                Ok(Some((unfinished, failed))) => {
                    return Err(Code::Conflict.because(format!(
                        "the function has {unfinished} unfinished and {failed} failed invocations, counting delayed calls \
                         and unsent callbacks; to delete those too, add `--force` or `?force=true`"
                    )));
                }
                // On PostgreSQL, a new session can be committed between two statements of the removal.
                Err(error) if force && error.code() == Code::Conflict && tries < MAX_REMOVAL_TRIES => tries += 1,
                Err(error) => return Err(error),
            }
        }
    }

    /// Runs `change` after all earlier changes to the function, in a task that goes on if the caller leaves.
    pub(super) async fn in_turn<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        self: &Arc<Self>,
        key: FunctionKey,
        kind: ChangeKind,
        change: impl FnOnce(Arc<Self>, FunctionKey, Turn) -> F + Send + 'static,
    ) -> Result<T> {
        let (ticket, _caller_is_waiting) = self.turns.join(&key, kind)?;
        let functions = self.clone();
        let wait_and_change = async move {
            let turn = ticket.wait_for_turn().await;
            let outcome = change(functions.clone(), key, turn).await;
            functions.change_ended.notify_one();
            outcome
        };
        self.services.tasks.run_detached(wait_and_change).await
    }

    /// Serves a version, and waits a moment for its pool, so that the caller's first request finds a warm sandbox. It
    /// then gives the heap's free pages back to the kernel.
    pub(super) async fn switch_to(&self, version: Arc<Version>) -> Arc<Function> {
        let record = &version.record;
        let function = self.serve(version.clone());
        tracing::info!(org = function.key.org, function = function.key.name, version = record.number, "now serving");

        if record.settings.warm > 0 {
            let _ = tokio::time::timeout(FIRST_SANDBOX_TIMEOUT, wait_for_first_sandbox(&function)).await;
        }
        // Unpacking and storing a version takes much memory for a short time.
        crate::blocking(crate::heap::trim).await;
        function
    }
}

async fn wait_for_first_sandbox(function: &Function) {
    while let counts = function.pool.counts()
        && counts.warm + counts.busy == 0
    {
        tokio::time::sleep(POLL_POOL_EVERY).await;
    }
}

/// Picks version `to` from `newest_first`, or else the newest version that is older than `current`.
fn rollback_target(newest_first: Vec<VersionRecord>, current: i64, to: Option<i64>) -> Result<VersionRecord> {
    let mut versions = newest_first.into_iter();
    match to {
        Some(number) => versions.find(|version| version.number == number).ok_or_else(|| {
            Code::NotFound.because(format!("there is no version {number}; the newest {KEPT_VERSIONS} are kept"))
        }),
        None => versions
            .find(|version| version.number < current)
            .ok_or_else(|| Code::Conflict.because(format!("there is no version before {current} to go back to"))),
    }
}
