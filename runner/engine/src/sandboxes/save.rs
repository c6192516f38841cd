//! The keeper's ways to save a sandbox: checkpoints, suspends, named snapshots and forks.

use std::sync::Arc;

use hearth_db::{Keeping, Kind, SandboxRecord, SnapshotRecord, State, WakesFrom};
use hearth_model::clock;
use hearth_pool::{FILES, Sandbox, SandboxName, StartKind};
use hearth_store::Written;
use serde_json::{Value, json};

use super::actor::SandboxActor;
use super::handle::{Command, Fork, Reply, SandboxHandle};
use super::life::Event;
use crate::error::{Code, Result};
use crate::failpoint;
use crate::storage::{About, Content, Scratch};

/// After the first, for a sandbox that dies during its capture.
const MAX_RETRIES: usize = 3;

/// A sandbox as of one instant, not yet in the store.
pub(super) struct Capture {
    image: Scratch,
    kind: Kind,
    about: Value,
    /// `None` for a copy of a snapshot.
    taken_at: Option<i64>,
}

impl Capture {
    fn becomes_last(&self) -> bool {
        self.kind == Kind::Full && self.taken_at.is_some()
    }
}

impl SandboxActor {
    /// The sandbox is left halted, even after a failure: follow this with `carry_on`, or end it.
    pub async fn capture(&self, sandbox: &Sandbox, kind: Kind, toolkit: &str) -> Result<Capture> {
        let services = &self.all.services;
        let _turn = self.all.captures.acquire(&self.kept.record().org).await;
        let image = services.storage.scratch_folder()?;
        let failed = |cause| Code::Unavailable.because(cause);
        sandbox.thaw();
        let taken_at = Some(clock::now());
        sandbox.halt().await.map_err(failed)?;
        failpoint::reach("capture-halted").await?;
        sandbox.save_files(&image).await.map_err(failed)?;
        failpoint::reach("capture-files-saved").await?;
        if kind == Kind::Full {
            sandbox.save_memory(&image).await.map_err(failed)?;
        }
        failpoint::reach("capture-done").await?;
        Ok(Capture {
            image,
            kind,
            about: json!(About::new(&services.host, toolkit, sandbox.guest_version())),
            taken_at,
        })
    }

    async fn carry_on(&self, sandbox: &Sandbox) {
        sandbox.thaw();
        sandbox.proceed().await;
        if self.state() == State::Paused {
            sandbox.freeze();
        }
    }

    /// Commits the snapshot together with `record`. A new full one becomes the sandbox's last.
    pub async fn store(
        &self,
        capture: &Capture,
        mut record: SandboxRecord,
        keeping: Keeping,
        name: Option<String>,
    ) -> Result<SnapshotRecord> {
        let services = &self.all.services;
        let base = self.all.version_of(&self.kept).await?;
        let base = futures_util::future::OptionFuture::from(base.as_ref().map(|version| version.base_object()))
            .await
            .flatten();
        let last = record.snapshot.as_ref().map(|snapshot| snapshot.object.clone());
        let last = last.filter(|_| record.wakes_from != WakesFrom::Salvage);
        let parent_id = last.as_ref().map(|parent| parent.id.clone());
        let content = Content { parent: last.or(base), ..Content::new("snap", &capture.image, capture.about.clone()) };
        let becomes_last = capture.becomes_last();
        let describe = |written: &Written, record: &SandboxRecord| SnapshotRecord {
            object: written.object.clone(),
            org: record.org.clone(),
            sandbox: record.id.clone(),
            kind: capture.kind,
            name,
            keeping,
            parent: parent_id,
            lineage: record.lineage.clone(),
            logical_bytes: written.logical_bytes as i64,
            stored_bytes: written.stored_bytes as i64,
            created_at: clock::now(),
        };
        let org = record.org.clone();
        let publish = async move |[written]: [Written; 1]| {
            let snapshot = describe(&written, &record);
            if becomes_last {
                (record.snapshot, record.wakes_from) = (Some(snapshot.clone()), WakesFrom::Memory);
            }
            services.db.add_snapshot(&snapshot, &written, &record).await.map(|()| (snapshot, record))
        };
        let (snapshot, record) = services.storage.add(&org, [content], publish).await?;
        // What is committed cannot fail any more, but the server can still die.
        let _ = failpoint::reach("save-committed").await;
        self.kept.shared.lock().record = record;
        if let Some(taken_at) = capture.taken_at.filter(|_| becomes_last) {
            self.kept.tell(Event::Saved(taken_at));
        }
        services.storage.collect_soon();
        Ok(snapshot)
    }

    /// For a snapshot that is likely to be restored soon.
    async fn keep_unpacked(&self, capture: Capture, snapshot: &SnapshotRecord) {
        if capture.becomes_last() {
            self.all.services.storage.keep_image(&snapshot.object.id, capture.image, capture.about).await;
        }
    }

    async fn store_for_copies(
        &self,
        capture: Capture,
        keeping: Keeping,
        name: Option<String>,
    ) -> Result<SnapshotRecord> {
        let snapshot = self.store(&capture, self.kept.record(), keeping, name).await?;
        self.keep_unpacked(capture, &snapshot).await;
        Ok(snapshot)
    }

    /// The door is shut. After a failure the sandbox is as it was.
    pub async fn suspend(&mut self) -> Result<()> {
        let Some(sandbox) = self.live.clone() else { return Ok(()) };
        let save = async {
            let capture = self.capture(&sandbox, Kind::Full, &self.kept.record().lineage.toolkit).await?;
            sandbox.freeze();
            let record = SandboxRecord { state: State::Suspended, ..self.kept.record() };
            Result::Ok((self.store(&capture, record, Keeping::Automatic, None).await?, capture))
        };
        match save.await {
            Ok((snapshot, capture)) => {
                // In this order, a microVM's diff can go into the memory file that it ran from.
                self.vacate(State::Suspended).await;
                self.keep_unpacked(capture, &snapshot).await;
                Ok(())
            }
            Err(error) => {
                self.carry_on(&sandbox).await;
                self.reopen();
                Err(error.context("the sandbox was not suspended"))
            }
        }
    }

    async fn capture_in_passing(&self, kind: Kind) -> Result<Capture> {
        let sandbox = self.live.as_ref().ok_or_else(|| Code::Unavailable.because("the sandbox has ended"))?;
        let capture = self.capture(sandbox, kind, &self.kept.record().lineage.toolkit).await;
        self.carry_on(sandbox).await;
        capture
    }

    pub async fn checkpoint(&mut self, kind: Kind) -> Result<SnapshotRecord> {
        let capture = self.capture_in_passing(kind).await?;
        self.store(&capture, self.kept.record(), Keeping::Automatic, None).await
    }

    /// The last snapshot, if the sandbox is suspended and that has all that `kind` needs.
    fn saved_state(&self, kind: Kind) -> Option<SnapshotRecord> {
        let record = self.kept.record();
        let suffices = kind == Kind::Disk || record.wakes_from == WakesFrom::Memory;
        record.snapshot.filter(|_| record.state == State::Suspended && suffices)
    }

    /// A sandbox that dies meanwhile is brought back and tried again.
    async fn capture_persistently(&mut self, kind: Kind) -> Result<Capture> {
        for _ in 0..=MAX_RETRIES {
            self.notice_death().await;
            if self.live.is_none() {
                self.wake(None).await?;
            }
            match self.capture_in_passing(kind).await {
                Err(_) if self.notice_death().await => {}
                outcome => return outcome,
            }
        }
        Err(Code::Conflict
            .because(format!("the sandbox died and was replaced during each of {} captures", MAX_RETRIES + 1)))
    }

    pub async fn name_snapshot(&mut self, kind: Kind, name: Option<String>) -> Result<SnapshotRecord> {
        let services = self.all.services.clone();
        let org = self.kept.record().org;
        services.check_storage(&org).await?;
        if let Some(name) = &name
            && services.db.snapshot(&org, name).await?.is_some()
        {
            return Err(Code::Conflict
                .because(format!("a snapshot is named {name:?} already; delete it, or choose another name")));
        }
        let capture = match self.saved_state(kind) {
            Some(saved) => {
                let fetched =
                    services.storage.fetch_some(&saved.object, |file| kind == Kind::Full || file == FILES).await;
                let (image, about) = fetched.map_err(|error| super::wake::unusable(&saved, error))?;
                Capture { image, kind, about, taken_at: None }
            }
            None => self.capture_persistently(kind).await?,
        };
        self.store_for_copies(capture, Keeping::Named, name).await
    }

    /// All forks that wait now share one capture, which therefore begins after each was asked for.
    pub async fn fork(&mut self, first: Fork, reply: Reply<Vec<Arc<SandboxHandle>>>) {
        let others = self
            .gather(|command| if let Command::Fork(fork, reply) = command { Ok((fork, reply)) } else { Err(command) });
        let forks: Vec<_> = [(first, reply)].into_iter().chain(others).collect();
        let kind = if forks.iter().any(|(fork, _)| fork.kind == Kind::Full) { Kind::Full } else { Kind::Disk };
        let snapshot = match self.saved_state(kind) {
            Some(saved) => Ok(saved),
            None => match self.capture_persistently(kind).await {
                Ok(capture) => self.store_for_copies(capture, Keeping::Held, None).await,
                Err(error) => Err(error),
            },
        };
        for (fork, reply) in forks {
            let _ = reply.send(async { self.create_forks(fork, snapshot.clone()?).await }.await);
        }
        if let Ok(snapshot) = snapshot {
            // If this fails, the next start does it.
            let _ = self.all.services.db.release_held_snapshots(Some(&snapshot.object.id)).await;
        }
    }

    async fn create_forks(&self, fork: Fork, snapshot: SnapshotRecord) -> Result<Vec<Arc<SandboxHandle>>> {
        failpoint::reach("fork-saved").await?;
        let mut source = self.kept.record();
        source.lineage.settings.term = fork.term.map(|term| term.begun(clock::now()));
        let child = |_| SandboxRecord {
            session: fork.session.clone(),
            // The source may have been given other timers, labels or rules since it was saved.
            lineage: hearth_db::SandboxSpec { settings: source.lineage.settings.clone(), ..snapshot.lineage.clone() },
            ..offspring(&self.all.services.db, &snapshot, fork.kind)
        };
        let children = self.all.register((0..fork.count).map(child).collect()).await?;
        let _ = failpoint::reach("fork-recorded").await;
        Ok(children)
    }
}

/// A new sandbox that has yet to be woken from `snapshot`.
pub(super) fn offspring(db: &hearth_db::Db, snapshot: &SnapshotRecord, kind: Kind) -> SandboxRecord {
    let keeps_memory = kind == Kind::Full && snapshot.kind == Kind::Full;
    SandboxRecord {
        state: State::Suspended,
        snapshot: Some(snapshot.clone()),
        wakes_from: if keeps_memory { WakesFrom::Memory } else { WakesFrom::Files },
        ..super::newborn(
            db,
            SandboxName::fresh().id,
            &snapshot.org,
            snapshot.lineage.clone(),
            if keeps_memory { StartKind::Restore } else { StartKind::Boot },
        )
    }
}
