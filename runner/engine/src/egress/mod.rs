//! Wires the gateway to sandboxes: whose rules hold for each, and where its decisions are recorded.

mod context;
mod roots;

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use hearth_gateway::{Gateway, Outcome, Rules};
use hearth_model::FunctionKey;
use hearth_model::config::{GatewaySettings, SandboxSettings};
use hearth_pool::Roots;
use parking_lot::{Mutex, RwLock};
use prometheus::{IntCounterVec, Opts, Registry};
use rustix::process::{Resource, getrlimit};

pub use self::context::{EgressContext, Tokens};
use crate::cluster::HostLease;
use crate::orgs::Orgs;
use crate::secrets::Secrets;
use crate::telemetry::EGRESS_LOG_FOLDER;
use crate::telemetry::logs::Log;

/// What a kept sandbox has of its own.
#[derive(Clone)]
struct Own {
    rules: Arc<Rules>,
    session: Option<String>,
    secrets: Arc<BTreeMap<String, String>>,
    /// It has passed to another host.
    is_barred: bool,
}

pub struct Egress {
    orgs: Arc<Orgs>,
    secrets: Arc<Secrets>,
    decisions: IntCounterVec,
    host_lease: Arc<HostLease>,
    gateway: Arc<Gateway>,
    roots: Roots,
    /// Of each function's current version.
    functions: RwLock<HashMap<FunctionKey, Arc<Rules>>>,
    /// By id.
    kept: RwLock<HashMap<String, Own>>,
    logs: PathBuf,
    /// For sandboxes that have no function.
    orgs_logs: Mutex<HashMap<String, Arc<Log>>>,
}

impl Egress {
    pub async fn open(
        settings: GatewaySettings,
        orgs: Arc<Orgs>,
        secrets: Arc<Secrets>,
        host_lease: Arc<HostLease>,
        logs: PathBuf,
        registry: &Registry,
    ) -> anyhow::Result<Arc<Self>> {
        let keys = secrets.authority().await?;
        let GatewaySettings { policy, extra_roots } = settings;
        let certificate = keys.certificate.clone();
        let (store, roots) = crate::blocking(move || roots::gather(&extra_roots, &certificate)).await?;
        let opts = Opts::new("hearth_egress_decisions_total", "Connections and requests that the gateway has judged.");
        let decisions = IntCounterVec::new(opts, &["org", "function", "outcome"])?;
        registry.register(Box::new(decisions.clone()))?;
        let open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let gateway = Gateway::new(policy, &keys, store, (open_files / 2) as usize)?;
        Ok(Arc::new(Self {
            orgs,
            secrets,
            decisions,
            host_lease,
            gateway,
            roots,
            functions: RwLock::default(),
            kept: RwLock::default(),
            logs,
            orgs_logs: Mutex::default(),
        }))
    }

    /// Cuts the open connections that a change of policy has forbidden.
    pub fn reconsider(&self) {
        self.gateway.recheck_connections();
    }

    pub fn set_function(&self, function: &FunctionKey, rules: Arc<Rules>) {
        self.functions.write().insert(function.clone(), rules);
        self.reconsider();
    }

    pub fn forget_function(&self, function: &FunctionKey) {
        self.functions.write().remove(function);
        for outcome in Outcome::ALL {
            let _ = self.decisions.remove_label_values(&[&function.org, &function.name, outcome.name()]);
        }
    }

    /// Before the sandbox runs anything of its user's, and after each change.
    pub fn set_sandbox(&self, id: &str, settings: &SandboxSettings) {
        let rules = Arc::new(settings.rules.clone());
        let secrets = Arc::new(settings.own_secrets.clone());
        let mut kept = self.kept.write();
        let is_barred = kept.get(id).is_some_and(|own| own.is_barred);
        if kept.insert(id.into(), Own { rules, session: settings.first_session.clone(), secrets, is_barred }).is_some()
        {
            self.reconsider();
        }
    }

    pub fn bar_sandbox(&self, id: &str) {
        self.kept.write().get_mut(id).into_iter().for_each(|own| own.is_barred = true);
        self.reconsider();
    }

    /// Once it has ended.
    pub fn forget_sandbox(&self, id: &str) {
        self.kept.write().remove(id);
    }

    pub fn orgs_log(&self, org: &str) -> Arc<Log> {
        let open = || Arc::new(Log::open(self.logs.join(org).join(EGRESS_LOG_FOLDER)));
        self.orgs_logs.lock().entry(org.into()).or_insert_with(open).clone()
    }
}
