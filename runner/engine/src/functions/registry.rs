//! The table of functions, and the switch from one version to another.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use hearth_db::VersionRecord;
use hearth_model::FunctionKey;
use hearth_pool::{Pool, RunOn};
use parking_lot::{ReentrantMutex, RwLock};
use prometheus::Registry;
use tokio::sync::{Notify, watch};

use super::turns::Turns;
use super::version::Version;
use crate::builds::Builds;
use crate::error::{Code, Result};
use crate::services::Services;
use crate::telemetry::FunctionTelemetry;

/// A function that this host serves.
pub struct Function {
    pub key: FunctionKey,
    pub pool: Arc<Pool<Version>>,
    pub telemetry: Arc<FunctionTelemetry>,
}

impl Function {
    /// Returns the version that new requests go to.
    pub fn current_version(&self) -> Arc<Version> {
        self.pool.factory()
    }
}

/// All functions that this host serves, of all orgs.
pub struct Functions {
    pub(super) services: Arc<Services>,
    pub(super) builds: Arc<Builds>,
    table: RwLock<BTreeMap<FunctionKey, Arc<Function>>>,
    /// Held while a function is added, removed or switched to another version. It is reentrant because `follow` holds
    /// it around a check and a call of `serve` or `stop_serving`.
    pub(super) switching: ReentrantMutex<()>,
    pub(super) turns: Turns,
    /// Notified when a function has got a new current version.
    has_changed: watch::Sender<()>,
    /// Notified when any change to a function has ended on this host.
    pub(super) change_ended: Notify,
    logs_folder: PathBuf,
    /// Each function's metrics are registered here for as long as it is served.
    metrics_registry: Registry,
}

impl Functions {
    /// Loads every function, and starts to fill its pool.
    pub(crate) async fn open(
        services: Arc<Services>,
        builds: Arc<Builds>,
        logs_folder: PathBuf,
        metrics_registry: Registry,
    ) -> Result<Arc<Self>> {
        let functions = Arc::new(Self {
            services: services.clone(),
            builds,
            table: RwLock::default(),
            switching: ReentrantMutex::default(),
            turns: Turns::default(),
            has_changed: watch::Sender::new(()),
            change_ended: Notify::new(),
            logs_folder,
            metrics_registry,
        });
        for record in services.db.current_versions().await? {
            let telemetry = functions.telemetry(&record.function)?;
            functions.serve(Version::from_record(services.clone(), telemetry, record));
        }
        services.tasks.spawn_until_closing(functions.clone().poll_secrets());
        Ok(functions)
    }

    pub fn get(&self, key: &FunctionKey) -> Result<Arc<Function>> {
        self.table.read().get(key).cloned().ok_or_else(|| {
            Code::NotFound
                .because(format!("there is no function {:?}; `hearth function list` shows what is deployed", key.name))
        })
    }

    /// Returns the org's functions, in the order of their names.
    pub fn list(&self, org: &str) -> Vec<Arc<Function>> {
        self.table.read().values().filter(|function| function.key.org == org).cloned().collect()
    }

    /// Returns the functions of all orgs.
    pub fn all(&self) -> Vec<Arc<Function>> {
        self.table.read().values().cloned().collect()
    }

    /// Returns the function's stored versions, newest first.
    pub async fn versions(&self, key: &FunctionKey) -> Result<Vec<VersionRecord>> {
        Ok(self.services.db.versions(key).await?)
    }

    /// Returns one version of a function. A session keeps its version through deploys, so this may be an older one.
    pub(crate) async fn version(&self, key: &FunctionKey, number: i64) -> Result<Arc<Version>> {
        let function = self.get(key)?;
        let current = function.current_version();
        if current.record.number == number {
            return Ok(current);
        }
        let version = self.load_version(&function, number).await?;
        version.ok_or_else(|| Code::NotFound.because(format!("there is no version {number}")))
    }

    /// Reads a version from the database afresh, even if it is the current one.
    pub(super) async fn load_version(&self, function: &Function, number: i64) -> Result<Option<Arc<Version>>> {
        let record = self.versions(&function.key).await?.into_iter().find(|record| record.number == number);
        Ok(record.map(|record| Version::from_record(self.services.clone(), function.telemetry.clone(), record)))
    }

    /// Waits until any change to a function has ended on this host.
    pub(crate) async fn change_ended(&self) {
        self.change_ended.notified().await;
    }

    /// Returns a channel that changes whenever a function has got a new current version.
    pub(crate) fn follow_versions(&self) -> watch::Receiver<()> {
        self.has_changed.subscribe()
    }

    /// Returns the function's logs and metrics. If the function is not served yet, they are opened for it.
    pub(super) fn telemetry(&self, key: &FunctionKey) -> Result<Arc<FunctionTelemetry>> {
        if let Ok(function) = self.get(key) {
            return Ok(function.telemetry.clone());
        }
        let telemetry = FunctionTelemetry::open(&self.logs_folder, key);
        Ok(Arc::new(telemetry.map_err(|error| Code::Unavailable.because(error))?))
    }

    /// Sends the function's requests to this version from now on, and applies its egress rules and webhook secrets. A
    /// function that is new is added to the table.
    pub(super) fn serve(&self, version: Arc<Version>) -> Arc<Function> {
        let _switching = self.switching.lock();
        let key = version.record.function.clone();
        version.egress.make_current();
        let signing_secrets = version.record.settings.triggers.signing_secrets().cloned().collect();
        self.services.secrets.set_webhook_secrets(&key, signing_secrets);

        let function = match self.get(&key) {
            Ok(function) => {
                function.pool.switch_to(version);
                function
            }
            Err(_) => self.add(key, version),
        };
        self.has_changed.send_replace(());
        function
    }

    fn add(&self, key: FunctionKey, version: Arc<Version>) -> Arc<Function> {
        let telemetry = version.telemetry.clone();
        if let Err(error) = telemetry.metrics.register(&self.metrics_registry) {
            tracing::warn!(function = key.name, "the function has no metrics: {error}");
        }
        let pool = Pool::open(self.services.host.clone(), version);
        let function = Arc::new(Function { key: key.clone(), pool, telemetry });
        self.table.write().insert(key, function.clone());
        function
    }

    /// Drops a function that is no longer in the database, with its pool, its metrics and its logs.
    pub(super) fn stop_serving(&self, key: &FunctionKey) {
        let _switching = self.switching.lock();
        let Some(function) = self.table.write().remove(key) else { return };
        self.services.secrets.set_webhook_secrets(key, Vec::new());
        function.pool.close(RunOn::NoLonger);
        self.services.egress.forget_function(key);
        let _ = function.telemetry.metrics.unregister(&self.metrics_registry);
        function.telemetry.remove_logs();
    }
}
