//! Holds the gateway, together with the egress rules that can change while a sandbox runs.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use hearth_db::SandboxRecord;
use hearth_gateway::{Gateway, Outcome, Rules};
use hearth_model::FunctionKey;
use hearth_model::config::{GatewaySettings, Repository};
use hearth_pool::Roots;
use parking_lot::{Mutex, RwLock};
use prometheus::{IntCounterVec, Opts, Registry};
use rustix::process::{Resource, getrlimit};

use super::context::FunctionAccess;
use super::limits::LimitCounts;
use super::roots;
use crate::calls::OpenCalls;
use crate::cluster::HostLease;
use crate::minting::Minter;
use crate::orgs::Orgs;
use crate::secrets::Secrets;
use crate::telemetry::EGRESS_LOG_FOLDER;
use crate::telemetry::logs::Log;

/// The egress settings of one kept sandbox. A pooled sandbox has none of its own.
#[derive(Clone)]
pub(super) struct KeptSandboxEgress {
    pub rules: Arc<Rules>,
    /// The session that the sandbox was created for. A credential can name a separate secret for each session.
    pub first_session: Option<String>,
    /// The session that the sandbox is. For a fork, that is another one or none.
    pub session: Option<String>,
    /// The repository whose verified delivery made the session.
    pub repository: Option<Repository>,
    /// The encrypted values that are stored in the sandbox's record, by the names that `rules` use.
    pub sealed_secrets: Arc<BTreeMap<String, String>>,
    /// Whether all traffic is refused, because another host has taken the sandbox over.
    pub is_blocked: bool,
}

/// The gateway, and the current rules of the functions and kept sandboxes on this host.
pub struct Egress {
    pub(super) gateway: Arc<Gateway>,
    /// The certificates that sandboxes are given to trust.
    pub(super) roots: Roots,
    pub(super) orgs: Arc<Orgs>,
    pub(super) secrets: Arc<Secrets>,
    pub(super) minter: Arc<Minter>,
    pub(super) limit_counts: LimitCounts,
    pub(super) host_lease: Arc<HostLease>,
    pub(super) decision_counts: IntCounterVec,
    pub(crate) open_calls: Arc<OpenCalls>,
    /// What each function's current version may reach.
    function_access: RwLock<HashMap<FunctionKey, FunctionAccess>>,
    /// The settings of each kept sandbox, by its id.
    kept_sandboxes: RwLock<HashMap<String, KeptSandboxEgress>>,
    logs_folder: PathBuf,
    org_logs: Mutex<HashMap<String, Arc<Log>>>,
}

impl Egress {
    /// Loads the certificates, and creates the gateway.
    pub(crate) async fn open(
        settings: GatewaySettings,
        orgs: Arc<Orgs>,
        secrets: Arc<Secrets>,
        minter: Arc<Minter>,
        host_lease: Arc<HostLease>,
        logs_folder: PathBuf,
        registry: &Registry,
    ) -> anyhow::Result<Arc<Self>> {
        let GatewaySettings { policy, extra_roots } = settings;
        let authority = secrets.gateway_authority().await?;
        let authority_pem = authority.certificate.clone();
        let (upstream_roots, roots) = crate::blocking(move || roots::load(&extra_roots, &authority_pem)).await?;

        let opts = Opts::new("hearth_egress_decisions_total", "Connections and requests that the gateway has judged.");
        let decision_counts = IntCounterVec::new(opts, &["org", "function", "outcome"])?;
        registry.register(Box::new(decision_counts.clone()))?;

        // The gateway may use half of the server's file descriptors.
        let max_open_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let gateway = Gateway::new(policy, &authority, upstream_roots, (max_open_files / 2) as usize)?;
        Ok(Arc::new(Self {
            gateway,
            roots,
            orgs,
            secrets,
            minter,
            limit_counts: LimitCounts::default(),
            host_lease,
            decision_counts,
            open_calls: Arc::default(),
            function_access: RwLock::default(),
            kept_sandboxes: RwLock::default(),
            logs_folder,
            org_logs: Mutex::default(),
        }))
    }

    /// Cuts the open connections that the current rules forbid. Call this after any change of rules.
    pub fn recheck_connections(&self) {
        self.gateway.recheck_connections();
    }

    /// Returns what the function's current version may reach.
    pub(super) fn function_access(&self, function: &FunctionKey) -> Option<FunctionAccess> {
        self.function_access.read().get(function).cloned()
    }

    /// Replaces the function's rules, and cuts the open connections that they forbid.
    pub(super) fn set_function_access(&self, function: &FunctionKey, access: FunctionAccess) {
        self.function_access.write().insert(function.clone(), access);
        self.recheck_connections();
    }

    /// Drops the rules and the metrics of a function that has been removed.
    pub fn forget_function(&self, function: &FunctionKey) {
        self.function_access.write().remove(function);
        for outcome in Outcome::ALL {
            let _ = self.decision_counts.remove_label_values(&[&function.org, &function.name, outcome.name()]);
        }
    }

    pub(super) fn kept_sandbox(&self, id: &str) -> Option<KeptSandboxEgress> {
        self.kept_sandboxes.read().get(id).cloned()
    }

    /// Sets a kept sandbox's egress rules. Call this before the sandbox runs any of its user's code, and again after
    /// each change of its settings. A change cuts the open connections that the new rules forbid. A blocked sandbox
    /// stays blocked.
    pub fn set_sandbox(&self, record: &SandboxRecord) {
        let settings = &record.spec.settings;
        let mut kept_sandboxes = self.kept_sandboxes.write();
        let egress = KeptSandboxEgress {
            rules: Arc::new(settings.rules.clone()),
            first_session: settings.first_session.clone(),
            session: record.session.clone(),
            repository: settings.repository,
            sealed_secrets: Arc::new(settings.own_secrets.clone()),
            is_blocked: kept_sandboxes.get(&record.id).is_some_and(|sandbox| sandbox.is_blocked),
        };
        let previous = kept_sandboxes.insert(record.id.clone(), egress);
        // A template's start command may have made connections before the sandbox had any rules.
        if previous.is_some() || settings.rules != Rules::default() {
            self.recheck_connections();
        }
    }

    /// Refuses all traffic from this host's copy of a sandbox that another host has taken over.
    pub fn block_sandbox(&self, id: &str) {
        if let Some(sandbox) = self.kept_sandboxes.write().get_mut(id) {
            sandbox.is_blocked = true;
        }
        self.recheck_connections();
    }

    /// Drops a sandbox's egress rules. Call this only after its processes have ended.
    pub fn forget_sandbox(&self, id: &str) {
        self.kept_sandboxes.write().remove(id);
    }

    /// Returns the log of the gateway's decisions for those of an org's sandboxes that belong to no function.
    pub fn org_log(&self, org: &str) -> Arc<Log> {
        let open = || Arc::new(Log::open(self.logs_folder.join(org).join(EGRESS_LOG_FOLDER)));
        self.org_logs.lock().entry(org.into()).or_insert_with(open).clone()
    }
}
