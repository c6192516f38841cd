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

use hearth_pool::Pool;
use parking_lot::RwLock;
use prometheus::Registry;
use tokio::sync::Notify;

pub use self::changes::{CODE_BOUNDS, Deployed};
pub use self::version::Version;
use crate::allowance::Allowance;
use crate::db::{FunctionKey, State};
use crate::egress::LOG_FOLDER;
use crate::error::{Code, Result};
use crate::logs::Log;
use crate::metrics::{FunctionMetrics, HostMetrics};
use crate::services::Services;
use crate::templates::Templates;

const WARNINGS_AT_ONCE: u64 = 100;
const WARNINGS_A_SECOND: u64 = 1;

/// What outlasts a function's versions.
pub struct Journal {
    pub log: Arc<Log>,
    pub egress_log: Arc<Log>,
    pub metrics: FunctionMetrics,
    warnings: Allowance,
}

impl Journal {
    fn remove(&self) {
        self.egress_log.remove();
        self.log.remove();
    }

    /// A function that fails at every request must not flood the server's own log. Its metrics count them all.
    pub fn may_warn(&self) -> bool {
        self.warnings.try_spend(1)
    }
}

pub struct Function {
    pub pool: Arc<Pool<Version>>,
    pub journal: Arc<Journal>,
}

pub struct Functions {
    pub services: Arc<Services>,
    pub templates: Arc<Templates>,
    /// All of them, so that an invocation needs no query.
    table: RwLock<BTreeMap<FunctionKey, Arc<Function>>>,
    /// Tells the scheduler of a new current version.
    pub has_changed: Notify,
    /// A change on this host has ended, and may have crossed another host's.
    pub has_had_turn: Notify,
    /// Held to change which version is served.
    serving: parking_lot::ReentrantMutex<()>,
    turns: turns::Turns,
    logs: std::path::PathBuf,
    registry: Registry,
    pub host_metrics: HostMetrics,
}

impl Functions {
    /// Loads every function, and starts to fill its pool.
    pub async fn open(
        services: Arc<Services>,
        templates: Arc<Templates>,
        logs: std::path::PathBuf,
    ) -> Result<Arc<Self>> {
        let registry = Registry::new();
        let registered = registry.register(Box::new(services.egress.decisions.clone()));
        let host_metrics = registered
            .and_then(|()| HostMetrics::register(&registry))
            .map_err(|error| Code::Unavailable.because(error))?;
        let functions = Self {
            services,
            templates,
            table: RwLock::default(),
            has_changed: Notify::new(),
            has_had_turn: Notify::new(),
            serving: Default::default(),
            turns: Default::default(),
            logs,
            registry,
            host_metrics,
        };
        for record in functions.services.db.current_versions().await? {
            let journal = functions.journal(&record.function)?;
            functions.serve(Version::new(functions.services.clone(), journal, record));
        }
        let functions = Arc::new(functions);
        let services = &functions.services;
        services.detach(services.closing.clone().run_until_cancelled_owned(functions.clone().keep_following_secrets()));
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
        if let current = function.pool.source()
            && current.record.number == number
        {
            return Ok(current);
        }
        let record = self.services.db.versions(key).await?.into_iter().find(|version| version.number == number);
        let record = record.ok_or_else(|| Code::NotFound.because(format!("there is no version {number}")))?;
        Ok(Version::new(self.services.clone(), function.journal.clone(), record))
    }

    /// In the order of their names.
    pub fn list(&self, org: &str) -> Vec<Arc<Function>> {
        self.table.read().iter().filter(|(key, _)| key.org == org).map(|(_, function)| function.clone()).collect()
    }

    pub fn all(&self) -> Vec<Arc<Function>> {
        self.table.read().values().cloned().collect()
    }

    /// `kept` has the state of each kept sandbox.
    pub fn render_metrics(&self, kept: &[State]) -> prometheus::Result<String> {
        for function in self.table.read().values() {
            let census = function.pool.census();
            let metrics = &function.journal.metrics;
            for (state, count) in
                [("warm", census.warm), ("busy", census.busy), ("other", census.live - census.warm - census.busy)]
            {
                metrics.sandboxes.with_label_values(&[state]).set(count as i64);
            }
            metrics.queued.set(census.queued as i64);
        }
        for (name, state) in [
            ("running", State::Running),
            ("paused", State::Paused),
            ("suspended", State::Suspended),
            ("failed", State::Failed),
        ] {
            self.host_metrics
                .kept
                .with_label_values(&[name])
                .set(kept.iter().filter(|&&found| found == state).count() as i64);
        }
        let cluster = self.services.cluster.as_ref();
        let hosts = cluster.map_or(1, |it| it.view.borrow().nodes.values().filter(|node| node.takes_work()).count());
        self.host_metrics.hosts.set(hosts as i64);
        self.host_metrics.has_lease.set(self.services.egress.tenure.holds().into());
        self.host_metrics.is_draining.set(cluster.is_some_and(|cluster| cluster.is_draining()).into());
        let (used, limit) = self.services.host.memory();
        self.host_metrics.memory_used.set(used as i64);
        self.host_metrics.memory_limit.set(limit as i64);
        prometheus::TextEncoder::new().encode_to_string(&self.registry.gather())
    }

    /// The function's journal, or a new one if there is no such function yet.
    fn journal(&self, key: &FunctionKey) -> Result<Arc<Journal>> {
        if let Ok(function) = self.get(key) {
            return Ok(function.journal.clone());
        }
        let metrics = FunctionMetrics::new(key).map_err(|error| Code::Unavailable.because(error))?;
        let folder = self.logs.join(&key.org).join(&key.name);
        Ok(Arc::new(Journal {
            egress_log: Arc::new(Log::open(folder.join(LOG_FOLDER))),
            log: Arc::new(Log::open(folder)),
            metrics,
            warnings: Allowance::new(WARNINGS_AT_ONCE, WARNINGS_A_SECOND),
        }))
    }

    /// From now on, the function's requests go to this version.
    fn serve(&self, version: Arc<Version>) -> Arc<Function> {
        let _alone = self.serving.lock();
        let key = version.record.function.clone();
        version.pass.make_current();
        self.services
            .egress
            .secrets
            .set_signing(&key, version.record.settings.triggers.signing_secrets().cloned().collect());
        if let Ok(function) = self.get(&key) {
            function.pool.switch_to(version);
            self.has_changed.notify_one();
            return function;
        }
        if let Err(error) = version.journal.metrics.register(&self.registry) {
            tracing::warn!(function = key.name, "the function has no metrics: {error}");
        }
        let journal = version.journal.clone();
        let function = Arc::new(Function { pool: Pool::open(self.services.host.clone(), version), journal });
        self.table.write().insert(key, function.clone());
        self.has_changed.notify_one();
        function
    }

    /// For one that is no longer in the database.
    fn stop_serving(&self, key: &FunctionKey) {
        let _alone = self.serving.lock();
        let Some(function) = self.table.write().remove(key) else { return };
        self.services.egress.secrets.set_signing(key, Vec::new());
        function.pool.close();
        self.services.egress.forget_function(key);
        let _ = function.journal.metrics.unregister(&self.registry);
        function.journal.remove();
    }
}
