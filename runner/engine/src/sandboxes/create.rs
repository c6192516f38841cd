//! Creates kept sandboxes: sessions, sandboxes from a template or a snapshot, and forks.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use futures_util::{FutureExt, TryFutureExt};
use hearth_db::{SandboxRecord, SandboxSpec, SnapshotKind};
use hearth_gateway::Credential;
use hearth_model::config::{Durable, Repository, SandboxSettings, TemplateRef, Timers, default_background_millis};
use hearth_model::{FunctionKey, clock};
use hearth_pool::{MemoryLease, Origin, QuotaCharge, Sandbox, SandboxFactory, SandboxName, StartKind};
use hearth_templates::image::Defaults;

use super::actor::SandboxActor;
use super::handle::{Command, SandboxHandle};
use super::records::{SessionKey, new_record, quota_charge, record_from_snapshot, session_spec, start_kind};
use super::registry::Sandboxes;
use super::requests::{Change, Fork, NewSandbox};
use super::state::Live;
use super::template::{default_limits, start_error};
use crate::builds::BuildLog;
use crate::error::{Code, Error, ForwardTarget, Result};

/// A sandbox that runs, and has no record yet.
struct Started {
    sandbox: Arc<Sandbox>,
    memory: Arc<MemoryLease>,
    start: StartKind,
}

impl Sandboxes {
    /// Returns a function's session, and creates it if this is its first use. `repository` is the one that a verified
    /// delivery from GitHub is about, and a new session belongs to it.
    pub async fn session(
        self: &Arc<Self>,
        function: &FunctionKey,
        name: &str,
        repository: Option<Repository>,
    ) -> Result<Arc<SandboxHandle>> {
        let session = self.find_or_create_session(function, name, repository).await?;
        if let Some(delivered) = repository {
            self.refuse_other_repository(function, &session, delivered)?;
        }
        Ok(session)
    }

    /// Fails if the session has a token for one repository, and the delivery is about another. A prompt in that delivery
    /// could otherwise use the token.
    fn refuse_other_repository(
        &self,
        function: &FunctionKey,
        session: &SandboxHandle,
        delivered: Repository,
    ) -> Result<()> {
        let record = session.record();
        let Some(own) = record.spec.settings.repository.filter(|own| own.id != delivered.id) else { return Ok(()) };
        let version = self.functions.get(function)?.current_version();
        let mut credentials =
            version.record.settings.rules.credentials.iter().chain(&record.spec.settings.rules.credentials);
        if credentials.any(Credential::needs_github_delivery) {
            return Err(Code::Forbidden.because(format!(
                "the session belongs to the repository {}, and this delivery is about {}; put `{{/repository/id}}` in the \
                 webhook's `session`",
                own.id, delivered.id
            )));
        }
        Ok(())
    }

    async fn find_or_create_session(
        self: &Arc<Self>,
        function: &FunctionKey,
        name: &str,
        repository: Option<Repository>,
    ) -> Result<Arc<SandboxHandle>> {
        let target = || ForwardTarget::Session(function.clone(), name.into());
        if let Some(session) = self.find(target()).await? {
            return Ok(session);
        }
        self.services.check_takes_work()?;

        let key = (function.clone(), name.to_owned());
        let creation = {
            let mut table = self.table.lock();
            // Another request may have created the session since the look-up above.
            if let Some(session) = table.sessions.get(&key).filter(|session| !session.has_left()) {
                return Ok(session.clone());
            }
            table
                .pending_sessions
                .entry(key.clone())
                .or_insert_with(|| self.spawn_creation(key, repository).shared())
                .clone()
        };
        match creation.await {
            // Another host may have created the session at the same time.
            Err(error) if error.code() == Code::Conflict => self.find(target()).await?.ok_or(error),
            outcome => outcome,
        }
    }

    /// Returns whether a session has processes on this host. Fails with a [`ForwardTarget`] if another host owns it.
    pub(crate) async fn is_session_live(self: &Arc<Self>, function: &FunctionKey, name: &str) -> Result<bool> {
        let session = self.find(ForwardTarget::Session(function.clone(), name.into())).await?;
        Ok(session.is_some_and(|session| session.recorded_state().is_live()))
    }

    /// Creates a session in a task of its own, so that the creation ends even if every request for it is dropped.
    fn spawn_creation(
        self: &Arc<Self>,
        key: SessionKey,
        repository: Option<Repository>,
    ) -> BoxFuture<'static, Result<Arc<SandboxHandle>>> {
        let sandboxes = self.clone();
        let task = self.services.tasks.spawn(async move {
            let (function, name) = &key;
            let outcome = sandboxes.create_session(function, name, repository).await;
            sandboxes.table.lock().pending_sessions.remove(&key);
            outcome
        });
        task.map(|joined| joined.unwrap_or_else(|panic| Err(Code::Unavailable.because(panic)))).boxed()
    }

    async fn create_session(
        self: &Arc<Self>,
        function: &FunctionKey,
        name: &str,
        repository: Option<Repository>,
    ) -> Result<Arc<SandboxHandle>> {
        self.services.check_storage(&function.org).await?;
        let pool = self.functions.get(function)?.pool.clone();
        let (started, version) = match pool.take() {
            Some((sandbox, start, version)) => {
                (self.keep_warm_sandbox(sandbox, start, version.quota_charge()), version)
            }
            None => {
                let version = pool.factory();
                let starting = version.start_as(SandboxName::fresh()).map_err(Error::from);
                (self.start_when_memory_allows(version.quota_charge(), starting).await?, version)
            }
        };
        let mut spec = session_spec(&version, self.services.toolkit(), Some(name));
        spec.settings.repository = repository;
        let session = self.register_started(started, &function.org, Some(name), spec).await?;
        session.shared.lock().version = Some(version);
        Ok(session)
    }

    /// Creates a sandbox that belongs to no function.
    pub async fn create(self: &Arc<Self>, org: &str, new: NewSandbox) -> Result<Arc<SandboxHandle>> {
        self.services.check_takes_work()?;
        self.services.check_storage(org).await?;
        if new.template.is_some() && new.snapshot.is_some() {
            return Err(Code::Invalid.because("give `template` or `snapshot`, and not both"));
        }
        let sandboxes = self.clone();
        let org = org.to_owned();
        let create = async move {
            match new.snapshot.clone() {
                Some(snapshot) => sandboxes.create_from_snapshot(&org, &snapshot, new).await,
                None => sandboxes.create_from_template(&org, new).await,
            }
        };
        self.services.tasks.run_detached(create).await
    }

    /// Does the same as `create`, except that a repeat of the same idempotency key returns the same sandbox. Only this
    /// host remembers the key, in memory and for an hour.
    pub async fn create_once(self: &Arc<Self>, org: &str, key: &[u8], new: NewSandbox) -> Result<Arc<SandboxHandle>> {
        let sandboxes = self.clone();
        let org = org.to_owned();
        let digest = blake3::hash(key);
        let find_or_create = async move {
            let create = async { Result::Ok(sandboxes.create(&org, new).await?.id.clone()) };
            let known_ids = sandboxes.idempotency_keys.of(&org);
            let id = known_ids.try_get_with(digest, create).await.map_err(Arc::unwrap_or_clone)?;
            match sandboxes.get(&org, &id).await {
                // The other host does not know the key, so forwarding the request would create a second sandbox.
                Err(Error::Forward(_)) => {
                    Err(Code::Conflict.because(format!("this key has made the sandbox {id}, which is no longer here")))
                }
                outcome => outcome,
            }
        };
        self.services.tasks.run_detached(find_or_create).await
    }

    async fn create_from_template(self: &Arc<Self>, org: &str, new: NewSandbox) -> Result<Arc<SandboxHandle>> {
        let wanted = new.template.clone().unwrap_or(TemplateRef::latest("base"));
        let release = self.builds.find(org, &wanted, &BuildLog::default()).await?;
        let mut settings = template_settings(wanted.name, release.defaults, new.default_user);
        new.apply(&mut settings)?;

        let template = self.templates.get(org, &release.id).await?;
        let charge = quota_charge(org, &settings);
        // Only sandboxes with the template's own limits are kept warm.
        let warm = if settings.limits == template.spec.limits { self.templates.pool(&template).take() } else { None };
        let started = match warm {
            Some((sandbox, start, _template)) => self.keep_warm_sandbox(sandbox, start, charge),
            None => {
                let starting = template.start_as(SandboxName::fresh(), settings.limits).map_err(start_error);
                self.start_when_memory_allows(charge, starting).await?
            }
        };

        // The term begins again, so that the time which the start took does not count against it.
        settings.term = settings.term.map(|term| term.begun(clock::now()));
        let spec =
            SandboxSpec { function: None, release: release.id, toolkit: self.services.toolkit().into(), settings };
        self.register_started(started, org, None, spec).await
    }

    async fn create_from_snapshot(
        self: &Arc<Self>,
        org: &str,
        snapshot: &str,
        new: NewSandbox,
    ) -> Result<Arc<SandboxHandle>> {
        let snapshot = self.snapshot(org, snapshot).await?;
        let mut record = record_from_snapshot(&self.services.db.node, &snapshot, snapshot.kind);
        new.apply(&mut record.spec.settings)?;

        let saved_limits = &snapshot.spec.settings.limits;
        if snapshot.kind == SnapshotKind::Full
            && let Some(fixed) =
                self.services.host.runtime().conflicting_limit(saved_limits, &record.spec.settings.limits)
        {
            return Err(Code::Invalid
                .because(format!("a full snapshot fixes `{fixed}`; start from one of the kind `disk` to change it")));
        }
        let created = self.register_suspended(vec![record]).await?;
        wake_or_delete_all(&created).await?;
        Ok(created[0].clone())
    }

    /// Makes copies of a sandbox, and wakes them.
    pub async fn fork(self: &Arc<Self>, source: Arc<SandboxHandle>, fork: Fork) -> Result<Vec<Arc<SandboxHandle>>> {
        let record = source.record();
        self.services.check_storage(&record.org).await?;
        if let Some(name) = &fork.session {
            self.check_session_name_is_free(&record, name).await?;
        }
        let fork_and_wake = async move {
            let copies = source.ask(|reply| Command::Fork(fork, reply)).await?;
            wake_or_delete_all(&copies).await?;
            Ok(copies)
        };
        self.services.tasks.run_detached(fork_and_wake).await
    }

    /// Fails unless a fork of `source` can become the session `name`. The database would refuse a duplicate too, but
    /// only after the cost of capturing `source`.
    async fn check_session_name_is_free(&self, source: &SandboxRecord, name: &str) -> Result<()> {
        let Some((function, _version)) = source.function() else {
            return Err(
                Code::Invalid.because("`session` names the child of a session, and this sandbox has no function")
            );
        };
        let is_taken = match self.services.cluster {
            Some(_) => self.services.db.session_owner(&function, name).await?.is_some(),
            None => self.find_here(&ForwardTarget::Session(function, name.into())).is_some(),
        };
        if is_taken {
            return Err(
                Code::Conflict.because(format!("the session {name:?} exists; delete it, or choose another name"))
            );
        }
        Ok(())
    }

    /// Counts a sandbox from a warm pool as a kept one. It has its memory already, so it does not wait for the budget.
    fn keep_warm_sandbox(&self, sandbox: Arc<Sandbox>, start: StartKind, charge: QuotaCharge) -> Started {
        Started { sandbox, memory: MemoryLease::admitted(&self.services.host, charge), start }
    }

    /// Waits for memory, and only then polls `starting`, which begins the start.
    async fn start_when_memory_allows(
        &self,
        charge: QuotaCharge,
        starting: impl Future<Output = Result<(Sandbox, Origin)>>,
    ) -> Result<Started> {
        let memory = self.services.reserve_memory(charge, None).await?;
        let (sandbox, origin) = starting.await?;
        Ok(Started { sandbox: Arc::new(sandbox), memory, start: start_kind(origin) })
    }

    /// Gives a running sandbox a record and an actor.
    async fn register_started(
        self: &Arc<Self>,
        started: Started,
        org: &str,
        session: Option<&str>,
        spec: SandboxSpec,
    ) -> Result<Arc<SandboxHandle>> {
        let db = &self.services.db;
        let mut record = new_record(&db.node, started.sandbox.id().into(), org, spec, started.start);
        record.session = session.map(Into::into);

        let _registering = self.registering.read().await;
        db.add_sandboxes(std::slice::from_ref(&record)).await?;
        let actor = SandboxActor::new(self, record.clone());
        actor.handle.shared.lock().first_start = Some(started.start);
        let is_restored = false;
        let live = Live::new(&self.services, started.sandbox, started.memory, &record, record.saved_delta, is_restored);
        actor.go_live(live, record);
        Ok(actor.spawn())
    }

    /// Stores the records of sandboxes that are not live yet, all or none, and gives each an actor.
    pub(super) async fn register_suspended(
        self: &Arc<Self>,
        records: Vec<SandboxRecord>,
    ) -> Result<Vec<Arc<SandboxHandle>>> {
        let _registering = self.registering.read().await;
        self.services.db.add_sandboxes(&records).await?;
        Ok(records.into_iter().map(|record| SandboxActor::new(self, record).spawn()).collect())
    }
}

/// Returns the settings of a sandbox for which the caller has given none.
fn template_settings(template: String, defaults: Defaults, default_user: Option<&str>) -> SandboxSettings {
    SandboxSettings {
        template,
        limits: default_limits(&defaults),
        user: defaults.user.unwrap_or_else(|| default_user.unwrap_or("sandbox").into()),
        env: defaults.env,
        dir: defaults.workdir.unwrap_or_default(),
        timers: Timers::SANDBOX,
        durable: Durable::default(),
        background_millis: default_background_millis(),
        declined_version: None,
        labels: BTreeMap::new(),
        rules: Default::default(),
        first_session: None,
        repository: None,
        term: None,
        has_public_ports: false,
        own_secrets: BTreeMap::new(),
        copy_of: None,
    }
}

/// Wakes new sandboxes, and deletes them all if one cannot be woken. It is not a failure if one stays suspended for
/// lack of memory, or has gone to another host.
async fn wake_or_delete_all(handles: &[Arc<SandboxHandle>]) -> Result<()> {
    let outcomes = join_all(handles.iter().map(|handle| async { handle.enter().await.map(drop) })).await;
    for outcome in outcomes {
        match outcome {
            Ok(()) | Err(Error::Failed { code: Code::Overloaded, .. } | Error::Forward(_)) => {}
            Err(error) => {
                join_all(handles.iter().map(|handle| handle.change(Change::Delete))).await;
                return Err(error);
            }
        }
    }
    Ok(())
}
