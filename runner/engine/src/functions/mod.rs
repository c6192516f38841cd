//! The functions of this server, and the operations on them. HTTP surfaces are adapters over these.

mod base_snapshot;
mod build;
mod changes;
mod follow;
mod rotation;
mod turns;
mod version;

use std::collections::BTreeMap;
use std::sync::Arc;

use hearth_db::VersionRecord;
use hearth_model::FunctionKey;
use hearth_pool::Pool;
use parking_lot::RwLock;
use prometheus::Registry;
use tokio::sync::Notify;

pub use self::changes::Deployed;
pub use self::version::Version;
use crate::builds::Builds;
use crate::error::{Code, Result};
use crate::services::Services;
use crate::telemetry::FunctionTelemetry;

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

pub struct Functions {
    services: Arc<Services>,
    builds: Arc<Builds>,
    /// All of them, so that an invocation needs no query.
    table: RwLock<BTreeMap<FunctionKey, Arc<Function>>>,
    /// Tells the scheduler of a new current version.
    pub has_changed: Notify,
    /// A change on this host has ended, and may have crossed another host's.
    has_had_turn: Notify,
    /// Held to change which version is served.
    serving: parking_lot::ReentrantMutex<()>,
    turns: turns::Turns,
    logs: std::path::PathBuf,
    registry: Registry,
}

impl Functions {
    /// Loads every function, and starts to fill its pool.
    pub(crate) async fn open(
        services: Arc<Services>,
        builds: Arc<Builds>,
        logs: std::path::PathBuf,
        registry: Registry,
    ) -> Result<Arc<Self>> {
        let functions = Self {
            services,
            builds,
            table: RwLock::default(),
            has_changed: Notify::new(),
            has_had_turn: Notify::new(),
            serving: Default::default(),
            turns: Default::default(),
            logs,
            registry,
        };
        for record in functions.services.db.current_versions().await? {
            let telemetry = functions.telemetry(&record.function)?;
            functions.serve(Version::new(functions.services.clone(), telemetry, record));
        }
        let functions = Arc::new(functions);
        let services = &functions.services;
        services.tasks.spawn(
            services.tasks.closing.clone().run_until_cancelled_owned(functions.clone().keep_following_secrets()),
        );
        Ok(functions)
    }

    pub fn get(&self, key: &FunctionKey) -> Result<Arc<Function>> {
        let missing = || {
            Code::NotFound
                .because(format!("there is no function {:?}; `hearth function list` shows what is deployed", key.name))
        };
        self.table.read().get(key).cloned().ok_or_else(missing)
    }

    /// For a sandbox that has kept its version.
    pub async fn version(&self, key: &FunctionKey, number: i64) -> Result<Arc<Version>> {
        let function = self.get(key)?;
        if let current = function.current_version()
            && current.record.number == number
        {
            return Ok(current);
        }
        let record = self.services.db.versions(key).await?.into_iter().find(|version| version.number == number);
        let record = record.ok_or_else(|| Code::NotFound.because(format!("there is no version {number}")))?;
        Ok(Version::new(self.services.clone(), function.telemetry.clone(), record))
    }

    /// Returns the function's stored versions, newest first.
    pub async fn versions(&self, key: &FunctionKey) -> Result<Vec<VersionRecord>> {
        Ok(self.services.db.versions(key).await?)
    }

    /// Waits until a change to a function has ended on this host.
    pub(crate) async fn change_ended(&self) {
        self.has_had_turn.notified().await;
    }

    /// In the order of their names.
    pub fn list(&self, org: &str) -> Vec<Arc<Function>> {
        self.table.read().iter().filter(|(key, _)| key.org == org).map(|(_, function)| function.clone()).collect()
    }

    pub fn all(&self) -> Vec<Arc<Function>> {
        self.table.read().values().cloned().collect()
    }

    /// The function's journal, or a new one if there is no such function yet.
    fn telemetry(&self, key: &FunctionKey) -> Result<Arc<FunctionTelemetry>> {
        if let Ok(function) = self.get(key) {
            return Ok(function.telemetry.clone());
        }
        let telemetry = FunctionTelemetry::open(&self.logs, key).map_err(|error| Code::Unavailable.because(error))?;
        Ok(Arc::new(telemetry))
    }

    /// From now on, the function's requests go to this version.
    fn serve(&self, version: Arc<Version>) -> Arc<Function> {
        let _alone = self.serving.lock();
        let key = version.record.function.clone();
        version.pass.make_current();
        self.services.secrets.set_signing(&key, version.record.settings.triggers.signing_secrets().cloned().collect());
        if let Ok(function) = self.get(&key) {
            function.pool.switch_to(version);
            self.has_changed.notify_one();
            return function;
        }
        if let Err(error) = version.telemetry.metrics.register(&self.registry) {
            tracing::warn!(function = key.name, "the function has no metrics: {error}");
        }
        let telemetry = version.telemetry.clone();
        let function =
            Arc::new(Function { key: key.clone(), pool: Pool::open(self.services.host.clone(), version), telemetry });
        self.table.write().insert(key, function.clone());
        self.has_changed.notify_one();
        function
    }

    /// For one that is no longer in the database.
    fn stop_serving(&self, key: &FunctionKey) {
        let _alone = self.serving.lock();
        let Some(function) = self.table.write().remove(key) else { return };
        self.services.secrets.set_signing(key, Vec::new());
        function.pool.close();
        self.services.egress.forget_function(key);
        let _ = function.telemetry.metrics.unregister(&self.registry);
        function.telemetry.remove_logs();
    }
}
