//! The kept sandboxes that this host owns, and the ways to look them up.

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;
use std::sync::Arc;

use futures_util::future::{BoxFuture, Shared};
use hearth_db::{RecordedState, SandboxRecord};
use hearth_fair::{FairSemaphore, Share};
use parking_lot::Mutex;
use tokio::sync::{RwLock, broadcast};

use super::handle::SandboxHandle;
use super::idempotency::IdempotencyKeys;
use super::preparation::Preparations;
use super::records::{SessionKey, session_key};
use super::template_cache::TemplateCache;
use crate::builds::Builds;
use crate::error::{Code, ForwardTarget, Result};
use crate::functions::{Functions, Version};
use crate::services::Services;
use crate::telemetry::logs::{Log, NO_VERSION, Stream};

const MAX_IDEMPOTENCY_KEYS_PER_ORG: u64 = 100_000;
const MAX_UNREAD_UPGRADES: usize = 1024;

/// The kept sandboxes that this host owns, of all orgs.
pub struct Sandboxes {
    pub(super) services: Arc<Services>,
    pub(super) functions: Arc<Functions>,
    pub(super) builds: Arc<Builds>,
    pub(super) table: Mutex<Table>,
    /// This is read-locked while a new sandbox is in the database but not yet in the table. Such a sandbox looks like
    /// one that another host has handed over, so whoever takes those up takes the write lock first.
    pub(super) registering: RwLock<()>,
    pub(super) templates: TemplateCache,
    pub(super) preparations: Preparations,
    /// Bounds the captures that run at once. A capture is bound by CPU and disk, and its sandbox stands still
    /// meanwhile.
    pub(super) captures: FairSemaphore,
    pub(super) idempotency_keys: IdempotencyKeys,
    /// Gets each session that has been upgraded.
    pub(super) upgraded: broadcast::Sender<SessionKey>,
}

/// The same handles under each of the keys by which they are looked up.
#[derive(Default)]
pub(super) struct Table {
    by_org_and_id: BTreeMap<(String, String), Arc<SandboxHandle>>,
    by_id: HashMap<String, Arc<SandboxHandle>>,
    pub sessions: HashMap<SessionKey, Arc<SandboxHandle>>,
    /// The sessions that are being created. All requests that arrive meanwhile wait for the same result.
    pub pending_sessions: HashMap<SessionKey, Shared<BoxFuture<'static, Result<Arc<SandboxHandle>>>>>,
}

impl Table {
    pub fn insert(&mut self, record: SandboxRecord, handle: &Arc<SandboxHandle>) {
        if let Some(key) = session_key(&record) {
            self.sessions.insert(key, handle.clone());
        }
        self.by_id.insert(record.id.clone(), handle.clone());
        self.by_org_and_id.insert((record.org, record.id), handle.clone());
    }

    pub fn remove(&mut self, record: &SandboxRecord) {
        // A newer sandbox may have taken the session's name already.
        if let Some(key) = session_key(record)
            && self.sessions.get(&key).is_some_and(|session| session.id == record.id)
        {
            self.sessions.remove(&key);
        }
        self.by_id.remove(&record.id);
        self.by_org_and_id.remove(&(record.org.clone(), record.id.clone()));
    }
}

impl Sandboxes {
    pub(super) fn new(
        services: Arc<Services>,
        functions: Arc<Functions>,
        builds: Arc<Builds>,
        logs_folder: PathBuf,
    ) -> Self {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        Self {
            templates: TemplateCache::new(services.clone(), logs_folder),
            preparations: Preparations::default(),
            services,
            functions,
            builds,
            table: Mutex::default(),
            registering: RwLock::default(),
            captures: FairSemaphore::new(2 * (cores + 1), Share::Half),
            idempotency_keys: IdempotencyKeys::new(MAX_IDEMPOTENCY_KEYS_PER_ORG),
            upgraded: broadcast::Sender::new(MAX_UNREAD_UPGRADES),
        }
    }

    /// Returns one of the org's sandboxes. Fails with a [`ForwardTarget`] if another host owns it.
    pub async fn get(self: &Arc<Self>, org: &str, id: &str) -> Result<Arc<SandboxHandle>> {
        match self.by_id(id).await? {
            Some(handle) if handle.shared.lock().record.org == org => Ok(handle),
            _ => Err(Code::NotFound.because(format!("there is no sandbox {id:?}; `hearth sandbox list` shows them"))),
        }
    }

    /// Returns a sandbox of any org. This is for callers that prove their access with the sandbox's own token.
    pub async fn by_id(self: &Arc<Self>, id: &str) -> Result<Option<Arc<SandboxHandle>>> {
        self.find(ForwardTarget::Sandbox(id.into())).await
    }

    /// Returns the sandbox or session that `target` names, if it is in this host's table.
    pub(super) fn find_here(&self, target: &ForwardTarget) -> Option<Arc<SandboxHandle>> {
        let table = self.table.lock();
        match target {
            ForwardTarget::Sandbox(id) => table.by_id.get(id).cloned(),
            ForwardTarget::Session(function, name) => table.sessions.get(&(function.clone(), name.clone())).cloned(),
            ForwardTarget::HostWithRoom(_) | ForwardTarget::Host(_) => None,
        }
    }

    pub(super) fn all_here(&self) -> Vec<Arc<SandboxHandle>> {
        self.table.lock().by_org_and_id.values().cloned().collect()
    }

    /// Returns the org's sandboxes on this host, in the order of their ids.
    pub(super) fn list_here(&self, org: &str) -> Vec<Arc<SandboxHandle>> {
        let table = self.table.lock();
        let from_org_on = table.by_org_and_id.range((org.into(), String::new())..);
        from_org_on.take_while(|((owner, _), _)| owner == org).map(|(_, handle)| handle.clone()).collect()
    }

    /// Returns the records of the org's sandboxes on all hosts, in the order of their ids.
    pub async fn records(&self, org: &str) -> Result<Vec<SandboxRecord>> {
        let here: Vec<_> = self.list_here(org).iter().map(|handle| handle.record()).collect();
        if self.services.cluster.is_none() {
            return Ok(here);
        }
        let mut records = self.services.db.sandboxes_on_other_nodes(org).await?;
        records.extend(here);
        // A sandbox that has just moved away is in both lists. The sort is stable, so the database's record is kept.
        records.sort_by(|one, other| one.id.cmp(&other.id));
        records.dedup_by(|one, other| one.id == other.id);
        Ok(records)
    }

    /// Returns the state of each sandbox on this host.
    pub(crate) fn states(&self) -> Vec<RecordedState> {
        self.table.lock().by_org_and_id.values().map(|handle| handle.recorded_state()).collect()
    }

    /// Returns the function's version that the sandbox runs, or `None` if it was not made from a function.
    pub async fn version_of(&self, handle: &SandboxHandle) -> Result<Option<Arc<Version>>> {
        let function = {
            let shared = handle.shared.lock();
            if let Some(version) = &shared.version {
                return Ok(Some(version.clone()));
            }
            shared.record.function()
        };
        let Some((key, number)) = &function else { return Ok(None) };
        let version = self.functions.version(key, *number).await?;

        // The session may have been upgraded during the look-up.
        let mut shared = handle.shared.lock();
        if shared.record.function() == function {
            shared.version = Some(version.clone());
        }
        Ok(Some(version))
    }

    /// Returns the log of those of an org's sandboxes that belong to no function.
    pub fn log(&self, org: &str) -> Arc<Log> {
        self.templates.log(org)
    }

    /// Writes a line of Hearth's own about a sandbox into [`Self::log`].
    pub fn log_event(&self, sandbox: &SandboxHandle, message: &str) {
        let org = sandbox.shared.lock().record.org.clone();
        self.log(&org).write(NO_VERSION, &sandbox.id, Stream::Hearth, &[format!("{message}\n").as_bytes()]);
    }

    /// Closes the warm pools of the releases that have lost their tags, and begins to open those that templates ask for.
    pub(crate) async fn follow_template_tags(self: &Arc<Self>) -> Result<()> {
        self.templates.forget_untagged().await?;
        let sandboxes = self.clone();
        self.services.tasks.spawn_until_closing(async move { drop(sandboxes.templates.open_warm_pools().await) });
        Ok(())
    }
}
