//! Kept sandboxes: sessions, and those made through the API. Unlike a pooled one, each has a record and loses nothing.

mod actor;
mod create;
mod handle;
mod idempotency;
mod life;
mod moves;
mod owners;
mod save;
mod template;
mod term;
mod wake;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use futures_util::future::{BoxFuture, Shared as SharedFuture, join_all};
use hearth_db::{Db, Keeping, SandboxRecord, SandboxSpec, SnapshotRecord, State, WakesFrom};
use hearth_fair::{FairSemaphore, Share};
use hearth_model::config::SandboxSettings;
use hearth_model::{FunctionKey, clock};
use hearth_pool::{Pool, QuotaCharge, StartKind};
use hearth_runtime::Instance;
use parking_lot::Mutex;
use tokio::sync::{Notify, RwLock, mpsc};

use self::actor::SandboxActor;
pub use self::create::NewSandbox;
use self::handle::Shared;
pub use self::handle::{Change, Fork, SandboxHandle, UseGuard};
use self::idempotency::IdempotencyKeys;
use self::life::Life;
pub use self::owners::Place;
use self::template::Template;
use crate::builds::Builds;
use crate::error::{Code, ForwardTarget, Result};
use crate::functions::{Functions, Version};
use crate::services::Services;

/// Calls that may wait for one sandbox's keeper.
const MAX_WAITING: usize = 4096;
/// For each org.
const MAX_IDEMPOTENCY_KEYS: u64 = 100_000;

type SessionKey = (FunctionKey, String);
/// An org, and a release's id.
type TemplateKey = (String, String);

#[derive(Default)]
struct Table {
    /// By org and id.
    all: BTreeMap<(String, String), Arc<SandboxHandle>>,
    by_id: HashMap<String, Arc<SandboxHandle>>,
    sessions: HashMap<SessionKey, Arc<SandboxHandle>>,
    making: HashMap<SessionKey, SharedFuture<BoxFuture<'static, Result<Arc<SandboxHandle>>>>>,
}

pub struct Sandboxes {
    services: Arc<Services>,
    functions: Arc<Functions>,
    builds: Arc<Builds>,
    table: Mutex<Table>,
    /// Read-locked while a new sandbox has a record and no keeper yet, so that it is not taken for one handed over.
    arriving: RwLock<()>,
    templates: Mutex<HashMap<TemplateKey, Arc<Template>>>,
    /// Each is opened by the first sandbox that could have used it.
    pools: Mutex<HashMap<TemplateKey, Arc<Pool<Template>>>>,
    /// A capture is bound by CPU and disk, and its sandbox stands still meanwhile.
    captures: FairSemaphore,
    created: IdempotencyKeys,
}

fn newborn(db: &Db, id: String, org: &str, lineage: SandboxSpec, start: StartKind) -> SandboxRecord {
    let now = clock::now();
    let start = start.as_str().into();
    SandboxRecord {
        id,
        org: org.into(),
        owner: db.node.clone(),
        epoch: 1,
        state: State::Running,
        start,
        session: None,
        snapshot: None,
        wakes_from: WakesFrom::Memory,
        lineage,
        news: Default::default(),
        active_at: now,
        created_at: now,
    }
}

fn lineage_of(version: &Version, toolkit: &str, session: Option<&str>) -> SandboxSpec {
    let record = &version.record;
    let settings = &version.record.settings;
    let program = settings.program(&record.function.name);
    SandboxSpec {
        function: Some((record.function.name.clone(), record.number)),
        release: record.release.clone(),
        toolkit: toolkit.into(),
        settings: SandboxSettings {
            template: settings.template.clone(),
            user: program.user,
            env: program.env,
            dir: program.dir,
            limits: settings.limits,
            timers: settings.session.timers,
            labels: BTreeMap::new(),
            rules: Default::default(),
            first_session: session.map(Into::into),
            term: None,
            has_public_ports: false,
            own_secrets: BTreeMap::new(),
        },
    }
}

impl Sandboxes {
    /// `orphans` are what an earlier server left of the sandboxes that `records` say are live.
    pub(crate) async fn open(
        services: Arc<Services>,
        functions: Arc<Functions>,
        builds: Arc<Builds>,
        records: Vec<SandboxRecord>,
        mut orphans: HashMap<String, Box<dyn Instance>>,
    ) -> Result<Arc<Self>> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        services.db.release_held_snapshots(None).await?;
        let all = Arc::new(Self {
            services,
            functions,
            builds,
            table: Mutex::default(),
            arriving: RwLock::default(),
            templates: Mutex::default(),
            pools: Mutex::default(),
            captures: FairSemaphore::new(2 * (cores + 1), Share::Half),
            created: IdempotencyKeys::new(MAX_IDEMPOTENCY_KEYS),
        });
        let take_up = records.into_iter().map(|record| {
            let all = &all;
            let orphan = orphans.remove(&record.id);
            async move {
                let mut keeper = all.keeper(record);
                if keeper.state().is_live() {
                    keeper.adopt(orphan).await?;
                }
                all.launch(keeper);
                Result::Ok(())
            }
        });
        join_all(take_up).await.into_iter().collect::<Result<()>>().map(|()| all.clone())
    }

    fn keeper(self: &Arc<Self>, record: SandboxRecord) -> SandboxActor {
        self.services.egress.set_sandbox(&record.id, &record.lineage.settings);
        let (commands, inbox) = mpsc::channel(MAX_WAITING);
        let id = record.id.clone();
        let life = Life::new(record.state, record.active_at);
        let shared = Shared {
            news: record.news.clone(),
            record,
            life,
            door: None,
            resident: None,
            version: None,
            first_start: None,
            commands_started: 0,
            slots: None,
            has_gone: false,
            is_unrecorded: false,
        };
        let kept = Arc::new(SandboxHandle {
            id,
            shared: Mutex::new(shared),
            commands,
            stirred: Notify::new(),
            host_lease: self.services.host_lease.clone(),
        });
        SandboxActor { all: self.clone(), kept, inbox, waiting: Default::default(), live: None, has_departed: false }
    }

    fn launch(&self, keeper: SandboxActor) -> Arc<SandboxHandle> {
        let kept = keeper.kept.clone();
        let record = keeper.kept.record();
        let mut table = self.table.lock();
        table.sessions.extend(session_key(&record).map(|key| (key, kept.clone())));
        table.by_id.insert(record.id.clone(), kept.clone());
        table.all.insert((record.org, record.id), kept.clone());
        self.services.tasks.spawn(Box::pin(keeper.run()));
        kept
    }

    /// For sandboxes that are not live yet.
    async fn register(self: &Arc<Self>, records: Vec<SandboxRecord>) -> Result<Vec<Arc<SandboxHandle>>> {
        let _arriving = self.arriving.read().await;
        self.services.db.add_sandboxes(&records).await?;
        Ok(records.into_iter().map(|record| self.launch(self.keeper(record))).collect())
    }

    fn forget(&self, record: &SandboxRecord) {
        let mut table = self.table.lock();
        if let Some(key) =
            session_key(record).filter(|key| table.sessions.get(key).is_some_and(|it| it.id == record.id))
        {
            table.sessions.remove(&key);
        }
        table.by_id.remove(&record.id);
        table.all.remove(&(record.org.clone(), record.id.clone()));
    }

    pub async fn get(self: &Arc<Self>, org: &str, id: &str) -> Result<Arc<SandboxHandle>> {
        let missing =
            || Code::NotFound.because(format!("there is no sandbox {id:?}; `hearth sandbox list` shows them"));
        self.by_id(id).await?.filter(|kept| kept.shared.lock().record.org == org).ok_or_else(missing)
    }

    /// For a caller who has no key, and so no org.
    pub async fn by_id(self: &Arc<Self>, id: &str) -> Result<Option<Arc<SandboxHandle>>> {
        self.find(ForwardTarget::Sandbox(id.into())).await
    }

    fn everyone(&self) -> Vec<Arc<SandboxHandle>> {
        self.table.lock().all.values().cloned().collect()
    }

    /// This host's, in the order of their ids.
    fn list(&self, org: &str) -> Vec<Arc<SandboxHandle>> {
        let table = self.table.lock();
        table
            .all
            .range((org.into(), String::new())..)
            .take_while(|((of, _), _)| of == org)
            .map(|(_, kept)| kept.clone())
            .collect()
    }

    pub fn states(&self) -> Vec<State> {
        self.table.lock().all.values().map(|kept| kept.shared.lock().life.state).collect()
    }

    /// The version that it runs, if it is a function's.
    pub async fn version_of(&self, kept: &SandboxHandle) -> Result<Option<Arc<Version>>> {
        let (known, function) = {
            let shared = kept.shared.lock();
            (shared.version.clone(), shared.record.function())
        };
        let (None, Some((key, number))) = (&known, &function) else { return Ok(known) };
        let version = self.functions.version(key, *number).await?;
        // An upgrade may have come in between.
        let mut shared = kept.shared.lock();
        if shared.record.function() == function {
            shared.version = Some(version.clone());
        }
        Ok(Some(version))
    }

    async fn template(&self, org: &str, release: &str) -> Result<Arc<Template>> {
        let key = (org.to_owned(), release.to_owned());
        if let Some(template) = self.templates.lock().get(&key) {
            return Ok(template.clone());
        }
        let layers = self.services.storage.roots(release).await?;
        Ok(self
            .templates
            .lock()
            .entry(key)
            .or_insert_with(|| Arc::new(Template::new(self.services.clone(), org, layers)))
            .clone())
    }

    /// Closes the warm pools of releases that no new sandbox can name any more.
    pub async fn forget_untagged_templates(&self) -> Result<()> {
        let tagged = self.services.db.tagged_releases().await?;
        self.templates.lock().retain(|(_, release), _| tagged.contains(release));
        self.pools.lock().extract_if(|(_, release), _| !tagged.contains(release)).for_each(|(_, pool)| pool.close());
        Ok(())
    }

    pub async fn snapshot(&self, org: &str, id_or_name: &str) -> Result<SnapshotRecord> {
        let missing = || {
            Code::NotFound.because(format!("there is no snapshot {id_or_name:?}; `hearth snapshot list` shows them"))
        };
        self.services.db.snapshot(org, id_or_name).await?.ok_or_else(missing)
    }

    /// Returns up to `limit` of the org's snapshots whose ids come after `after`. An empty `sandbox` means any.
    pub async fn snapshots(&self, org: &str, sandbox: &str, after: &str, limit: i64) -> Result<Vec<SnapshotRecord>> {
        Ok(self.services.db.snapshots(org, sandbox, after, limit).await?)
    }

    pub async fn delete_snapshot(&self, org: &str, id_or_name: &str) -> Result<()> {
        let snapshot = self.snapshot(org, id_or_name).await?;
        if snapshot.keeping != Keeping::Named {
            return Err(Code::Conflict.because("Hearth took this snapshot, and deletes it once no sandbox needs it"));
        }
        self.services.db.delete_snapshot(&snapshot.object.id).await?;
        for kept in self.list(org) {
            if let Some(last) = &mut kept.shared.lock().record.snapshot
                && last.object == snapshot.object
            {
                (last.name, last.keeping) = (None, Keeping::Deleted);
            }
        }
        self.services.storage.collect_soon();
        Ok(())
    }

    /// With `force`, also its sessions and their snapshots.
    pub async fn remove_function(&self, function: FunctionKey, force: bool) -> Result<()> {
        let is_its = |record: &SandboxRecord| record.function().is_some_and(|(of, _)| of == function);
        let count = self.records(&function.org).await?.into_iter().filter(is_its).count();
        let snapshots = self.services.db.count_named_snapshots(&function).await?;
        if !force && (count > 0 || snapshots > 0) {
            return Err(Code::Conflict.because(format!(
                "the function has {count} sessions and {snapshots} named snapshots; to delete those too, add `--force` or `?force=true`"
            )));
        }
        if !force {
            return self.functions.remove(function, force).await;
        }
        let sessions = || Vec::from_iter(self.list(&function.org).into_iter().filter(|kept| is_its(&kept.record())));
        // One that has been deleted meanwhile is no failure, and one that stays goes with the function's record.
        join_all(sessions().iter().map(|kept| kept.change(Change::Delete))).await;
        self.functions.remove(function.clone(), force).await?;
        // Callers may have made more, whose records have gone with it.
        drop(self.arriving.write().await);
        let end = async |kept: &Arc<SandboxHandle>| {
            if matches!(self.services.db.sandbox(&kept.id).await, Ok(None)) {
                kept.mark_gone();
                kept.commands.closed().await;
            }
        };
        join_all(sessions().iter().map(end)).await;
        Ok(())
    }

    /// For the server's end. One that cannot be saved is paused, for the next server to adopt.
    pub async fn suspend_all(&self) {
        let all = self.everyone();
        let save = async |kept: &Arc<SandboxHandle>| {
            if let Err(error) = kept.change(Change::Suspend).await
                && kept.change(Change::Pause).await.is_ok()
                && kept.record().state == State::Paused
            {
                tracing::warn!(sandbox = kept.id, "left paused for the next start: {error}");
            }
        };
        join_all(all.iter().map(save)).await;
    }
}

fn claim_of(org: &str, settings: &SandboxSettings) -> QuotaCharge {
    QuotaCharge { org: org.into(), memory: settings.limits.memory_bytes }
}

fn session_key(record: &SandboxRecord) -> Option<SessionKey> {
    Some((record.function()?.0, record.session.clone()?))
}
