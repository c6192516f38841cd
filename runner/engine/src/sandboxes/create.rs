//! New kept sandboxes: sessions, those made through the API, and forks.

use std::collections::BTreeMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::join_all;
use hearth_db::{Kind, SandboxRecord, SandboxSpec};
use hearth_model::config::{DEFAULT_LIMITS, RulesChange, SandboxSettings, TemplateRef, Term, Timer, Timers};
use hearth_model::{FunctionKey, clock};
use hearth_pool::{
    MemoryLease, Origin, Pool, QuotaCharge, Sandbox, SandboxFactory, SandboxName, StartError, StartKind,
};
use hearth_templates::image::Defaults;

use super::handle::{Change, Command, Fork, SandboxHandle};
use super::{Sandboxes, claim_of, lineage_of, newborn, save};
use crate::error::{Code, ForwardTarget, Result};

/// What is left out comes from the snapshot, or else from the defaults.
#[derive(Default)]
pub struct NewSandbox {
    pub template: Option<TemplateRef>,
    pub snapshot: Option<String>,
    pub env: BTreeMap<String, String>,
    pub memory: Option<u64>,
    pub cpus: Option<f64>,
    pub disk: Option<u64>,
    pub timers: [Option<Timer>; 4],
    pub labels: Option<BTreeMap<String, String>>,
    pub rules: RulesChange,
    /// These two are never the snapshot's.
    pub term: Option<Term>,
    pub has_public_ports: bool,
    /// For a template that names none.
    pub default_user: Option<&'static str>,
}

impl NewSandbox {
    fn apply(self, settings: &mut SandboxSettings) -> Result<()> {
        let limits = &mut settings.limits;
        limits.memory_bytes = self.memory.unwrap_or(limits.memory_bytes);
        limits.cpus = self.cpus.unwrap_or(limits.cpus);
        limits.disk_bytes = self.disk.unwrap_or(limits.disk_bytes);
        settings.env.extend(self.env);
        settings.timers = settings.timers.with(self.timers);
        settings.labels = self.labels.unwrap_or_default();
        (settings.term, settings.has_public_ports) =
            (self.term.map(|term| term.begun(clock::now())), self.has_public_ports);
        self.rules.apply(settings).map_err(|cause| Code::Invalid.because(cause))
    }
}

type Started = (Arc<Sandbox>, StartKind, Arc<MemoryLease>);

impl Sandboxes {
    /// Makes it on first use. Those who ask at once share one making.
    pub async fn session(self: &Arc<Self>, function: &FunctionKey, name: &str) -> Result<Arc<SandboxHandle>> {
        let key = (function.clone(), name.to_owned());
        let target = || ForwardTarget::Session(function.clone(), name.into());
        if let Some(kept) = self.find(target()).await? {
            return Ok(kept);
        }
        self.services.check_takes_work()?;
        let making = {
            let mut table = self.table.lock();
            if let Some(kept) = table.sessions.get(&key).filter(|kept| !kept.has_gone()) {
                return Ok(kept.clone());
            }
            let begin = || {
                let all = self.clone();
                let key = key.clone();
                let task = self.services.tasks.spawn(async move {
                    let outcome = all.make_session(&key.0, &key.1).await;
                    all.table.lock().making.remove(&key);
                    outcome
                });
                task.map(|outcome| outcome.unwrap_or_else(|error| Err(Code::Unavailable.because(error))))
                    .boxed()
                    .shared()
            };
            table.making.entry(key.clone()).or_insert_with(begin).clone()
        };
        match making.await {
            // Another host may have made it meanwhile.
            Err(error) if error.code() == Code::Conflict => self.find(target()).await?.ok_or(error),
            outcome => outcome,
        }
    }

    async fn make_session(self: &Arc<Self>, function: &FunctionKey, name: &str) -> Result<Arc<SandboxHandle>> {
        self.services.check_storage(&function.org).await?;
        let pool = self.functions.get(function)?.pool.clone();
        let (started, version) = match pool.take() {
            Some((sandbox, start, version)) => {
                ((sandbox, start, MemoryLease::admitted(&self.services.host, version.quota_charge())), version)
            }
            None => {
                let version = pool.factory();
                (self.start_with_room(version.quota_charge(), version.start_as(SandboxName::fresh())).await?, version)
            }
        };
        let kept = self
            .settle(started, &function.org, Some(name), lineage_of(&version, self.services.toolkit(), Some(name)))
            .await?;
        kept.shared.lock().version = Some(version);
        Ok(kept)
    }

    async fn start_with_room(
        &self,
        claim: QuotaCharge,
        start: impl Future<Output = std::result::Result<(Sandbox, Origin), StartError>>,
    ) -> Result<Started> {
        let resident = self.services.reserve_memory(claim, None).await?;
        let (sandbox, origin) = start.await?;
        Ok((Arc::new(sandbox), if origin == Origin::Boot { StartKind::Boot } else { StartKind::Restore }, resident))
    }

    async fn settle(
        self: &Arc<Self>,
        (sandbox, start, resident): Started,
        org: &str,
        session: Option<&str>,
        lineage: SandboxSpec,
    ) -> Result<Arc<SandboxHandle>> {
        let record = SandboxRecord {
            session: session.map(Into::into),
            ..newborn(&self.services.db, sandbox.id().into(), org, lineage, start)
        };
        let _arriving = self.arriving.read().await;
        self.services.db.add_sandboxes(std::slice::from_ref(&record)).await?;
        let mut keeper = self.keeper(record.clone());
        keeper.kept.shared.lock().first_start = Some(start);
        keeper.move_in(sandbox, resident, record);
        Ok(self.launch(keeper))
    }

    pub async fn create(self: &Arc<Self>, org: &str, new: NewSandbox) -> Result<Arc<SandboxHandle>> {
        self.services.check_takes_work()?;
        self.services.check_storage(org).await?;
        let all = self.clone();
        let org = org.to_owned();
        self.services
            .tasks
            .run_detached(async move {
                match new.snapshot.clone() {
                    Some(_) if new.template.is_some() => {
                        Err(Code::Invalid.because("give `template` or `snapshot`, and not both"))
                    }
                    Some(snapshot) => all.create_from_snapshot(&org, &snapshot, new).await,
                    None => all.create_from_template(&org, new).await,
                }
            })
            .await
    }

    /// For a while, the same `key` gives the same sandbox.
    pub async fn create_once(self: &Arc<Self>, org: &str, key: &[u8], new: NewSandbox) -> Result<Arc<SandboxHandle>> {
        let all = self.clone();
        let key = (org.to_owned(), blake3::hash(key));
        let once = async move {
            let create = async { all.create(&key.0, new).await.map(|kept| kept.id.clone()) };
            let id = all.created.of(&key.0).try_get_with(key.1, create).await.map_err(Arc::unwrap_or_clone)?;
            let moved =
                |_| Code::Conflict.because(format!("this key has made the sandbox {id}, which is no longer here"));
            all.get(&key.0, &id).await.map_err(|error| if error.is_forward() { moved(()) } else { error })
        };
        self.services.tasks.run_detached(once).await
    }

    async fn create_from_template(self: &Arc<Self>, org: &str, new: NewSandbox) -> Result<Arc<SandboxHandle>> {
        let wanted = new.template.clone().unwrap_or(TemplateRef::latest("base"));
        let release = self.builds.find(org, &wanted, &Default::default()).await?;
        let Defaults { env, workdir, user, .. } = release.defaults;
        let (labels, rules) = Default::default();
        let mut settings = SandboxSettings {
            template: wanted.name,
            user: user.unwrap_or(new.default_user.unwrap_or("sandbox").into()),
            env,
            dir: workdir.unwrap_or_default(),
            limits: DEFAULT_LIMITS,
            timers: Timers::SANDBOX,
            labels,
            rules,
            first_session: None,
            term: None,
            has_public_ports: false,
            own_secrets: BTreeMap::new(),
        };
        new.apply(&mut settings)?;

        let template = self.template(org, &release.id).await?;
        let open = || Pool::open(self.services.host.clone(), template.clone());
        let pool = (settings.limits == DEFAULT_LIMITS)
            .then(|| self.pools.lock().entry((org.into(), release.id.clone())).or_insert_with(open).clone());
        let started = match pool.and_then(|pool| pool.take()) {
            Some((sandbox, start, _)) => {
                (sandbox, start, MemoryLease::admitted(&self.services.host, claim_of(org, &settings)))
            }
            None => {
                self.start_with_room(claim_of(org, &settings), template.start_as(SandboxName::fresh(), settings.limits))
                    .await?
            }
        };
        // The start does not count against it.
        settings.term = settings.term.map(|term| term.begun(clock::now()));
        let lineage =
            SandboxSpec { function: None, release: release.id, toolkit: self.services.toolkit().into(), settings };
        self.settle(started, org, None, lineage).await
    }

    async fn create_from_snapshot(
        self: &Arc<Self>,
        org: &str,
        snapshot: &str,
        new: NewSandbox,
    ) -> Result<Arc<SandboxHandle>> {
        let snapshot = self.snapshot(org, snapshot).await?;
        let mut record = save::offspring(&self.services.db, &snapshot, snapshot.kind);
        new.apply(&mut record.lineage.settings)?;
        if snapshot.kind == Kind::Full
            && let Some(fixed) = self
                .services
                .host
                .runtime()
                .conflicting_limit(&snapshot.lineage.settings.limits, &record.lineage.settings.limits)
        {
            return Err(Code::Invalid
                .because(format!("a full snapshot fixes `{fixed}`; start from one of the kind `disk` to change it")));
        }
        let children = self.register(vec![record]).await?;
        self.wake_or_undo(&children).await.map(|()| children[0].clone())
    }

    pub async fn fork(self: &Arc<Self>, source: Arc<SandboxHandle>, fork: Fork) -> Result<Vec<Arc<SandboxHandle>>> {
        self.services.check_storage(&source.record().org).await?;
        if let Some(name) = &fork.session {
            let no_session =
                || Code::Invalid.because("`session` names the child of a session, and this sandbox has no function");
            let (function, _) = source.record().function().ok_or_else(no_session)?;
            let is_taken = match self.services.cluster {
                Some(_) => self.services.db.holding_of_session(&function, name).await?.is_some(),
                None => self.own(&ForwardTarget::Session(function, name.clone())).is_some(),
            };
            if is_taken {
                return Err(
                    Code::Conflict.because(format!("the session {name:?} exists; delete it, or choose another name"))
                );
            }
        }
        let all = self.clone();
        self.services
            .tasks
            .run_detached(async move {
                let children = source.ask(|reply| Command::Fork(fork, reply)).await?;
                all.wake_or_undo(&children).await.map(|()| children)
            })
            .await
    }

    /// One for which the host has no room stays suspended, as does one that has gone to another.
    /// Any other failure removes them all.
    async fn wake_or_undo(&self, children: &[Arc<SandboxHandle>]) -> Result<()> {
        let outcomes = join_all(children.iter().map(|child| async { child.enter().await.map(drop) })).await;
        let Some(error) = outcomes
            .into_iter()
            .filter_map(Result::err)
            .find(|error| error.code() != Code::Overloaded && !error.is_forward())
        else {
            return Ok(());
        };
        join_all(children.iter().map(|child| child.change(Change::Delete))).await;
        Err(error)
    }
}
