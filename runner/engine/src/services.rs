//! The parts of the server that functions, kept sandboxes and builds all stand on, and the quota checks that they
//! share.
//!
//! This is private to the engine. A module that needs only one or two of these parts is given just those.

use std::sync::Arc;
use std::time::Duration;

use hearth_db::{Db, Quotas};
use hearth_fair::FairSemaphore;
use hearth_model::DEFAULT_ORG;
use hearth_pool::{Host, MemoryLease, Quota, QuotaCharge, format_size};

use crate::cluster::{Cluster, HostLease};
use crate::egress::Egress;
use crate::error::{Code, Error, Result};
use crate::failpoint::hurried;
use crate::orgs::Orgs;
use crate::secrets::Secrets;
use crate::storage::Storage;
use crate::tasks::Tasks;

/// How long a new sandbox waits for others to free the memory that it needs.
const MEMORY_TIMEOUT: Duration = Duration::from_secs(60);
/// The memory that a new sandbox is assumed to use until it has been measured.
const FIRST_MEMORY_ESTIMATE: u64 = 32 << 20;

pub(crate) struct Services {
    pub db: Db,
    pub storage: Storage,
    pub host: Arc<Host>,
    pub egress: Arc<Egress>,
    pub orgs: Arc<Orgs>,
    pub secrets: Arc<Secrets>,
    /// This is `None` on a host that runs alone.
    pub cluster: Option<Arc<Cluster>>,
    pub host_lease: Arc<HostLease>,
    pub tasks: Tasks,
    /// Bounds the rebuilds of base snapshots, because their sandboxes are outside the memory budget.
    pub rebuilds: FairSemaphore,
}

impl Services {
    /// Has the host hold each org to its quotas, and to its share of the disk. The operator's org has no such share.
    pub fn enforce_quotas(&self) {
        let orgs = self.orgs.clone();
        self.host.enforce_quotas(move |org| {
            let Quotas { sandboxes, memory, .. } = orgs.quotas(org);
            Quota { sandboxes, memory }
        });
        let free_space = self.storage.free_space.clone();
        self.host.share_disk(move |org| if org == DEFAULT_ORG { None } else { free_space.bytes().ok() });
    }

    /// Returns the id of the toolkit (the runtime's programs and the guest) that new sandboxes run on.
    pub fn toolkit(&self) -> &str {
        &self.host.runtime().fingerprint().build
    }

    /// Fails with [`Error::Forward`] if this host is draining and another can take new work.
    pub fn check_takes_work(&self) -> Result<()> {
        match &self.cluster {
            Some(cluster) => cluster.check_takes_new_work(),
            None => Ok(()),
        }
    }

    /// Fails if the disk is full, or the org has used up its `storage` quota. Call this before adding something new to
    /// the store, but not before saving an existing sandbox, which must never lose its state to a quota.
    pub async fn check_storage(&self, org: &str) -> Result<()> {
        self.storage.check_room()?;
        let Some(quota) = self.orgs.quotas(org).storage else { return Ok(()) };
        if self.db.stored_bytes(org).await?.unsigned_abs() < quota {
            return Ok(());
        }
        Err(Code::TooLarge.because(format!(
            "the org has used its `storage` quota of {}; delete sandboxes, snapshots, functions or templates, or ask \
             the operator",
            format_size(quota)
        )))
    }

    /// Fails if a sandbox with this much `memory` would exceed the org's quota even as the org's only sandbox.
    pub fn check_fits_quota(&self, org: &str, memory: u64) -> Result<()> {
        match self.orgs.quotas(org).memory {
            Some(quota) if memory > quota => Err(Code::Overloaded.because(format!(
                "a sandbox of {} can never fit the org's `memory` quota of {}; lower `memory`, or ask the operator",
                format_size(memory),
                format_size(quota)
            ))),
            _ => Ok(()),
        }
    }

    /// Reserves memory for a sandbox that belongs to no pool. It waits up to [`MEMORY_TIMEOUT`] for the org's quota and
    /// the host's budget to allow that. `estimate` is the memory that the sandbox is likely to use, if that is known.
    pub async fn reserve_memory(&self, claim: QuotaCharge, estimate: Option<u64>) -> Result<Arc<MemoryLease>> {
        let org = claim.org.clone();
        self.check_fits_quota(&org, claim.memory)?;
        let waiting = MemoryLease::await_room(&self.host, claim, estimate.unwrap_or(FIRST_MEMORY_ESTIMATE));
        match tokio::time::timeout(hurried(MEMORY_TIMEOUT), waiting).await {
            Ok(Some(lease)) => Ok(lease),
            Ok(None) => Err(self.quota_error(&org)),
            Err(_) => Err(Code::Overloaded.because(format!(
                "busy sandboxes hold all of the host's {}; try again, or raise the server's `limits.memory`",
                format_size(self.memory_limit())
            ))),
        }
    }

    /// Returns the memory that all sandboxes of this host may use together.
    pub fn memory_limit(&self) -> u64 {
        let (_used, limit) = self.host.memory();
        limit
    }

    /// Returns the error for an org whose busy sandboxes take up its whole quota.
    pub fn quota_error(&self, org: &str) -> Error {
        let Quotas { sandboxes, memory, .. } = self.orgs.quotas(org);
        let mut quotas = Vec::new();
        quotas.extend(sandboxes.map(|count| format!("{count} live sandboxes")));
        quotas.extend(memory.map(|bytes| format!("{} of `memory`", format_size(bytes))));
        Code::Overloaded.because(format!(
            "busy sandboxes hold the org's quota of {}; let some end, or ask the operator",
            quotas.join(" and ")
        ))
    }
}
