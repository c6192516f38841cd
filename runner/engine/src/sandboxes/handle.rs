//! The handle to a kept sandbox. Its keeper makes every change; using a running one needs only the lock here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{Kind, PendingNotices, SandboxRecord, SnapshotRecord};
use hearth_model::clock;
use hearth_model::config::{RulesChange, Settings, Term, Timer};
use hearth_pool::{FailureHint, MemoryLease, Sandbox, StartKind};
use parking_lot::Mutex;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::{Instant, timeout};

use super::life::{Event, Life};
use crate::cluster::HostLease;
use crate::error::{Code, ForwardTarget, Result};
use crate::functions::Version;

/// For a wake, and for whatever the keeper is doing before it.
const ENTRY_TIMEOUT: Duration = Duration::from_secs(600);

/// For a term that is renewed by use.
const MIN_RENEWAL_MILLIS: i64 = 300_000;

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

pub(super) enum Command {
    Enter(Reply<UseGuard>),
    Fork(Fork, Reply<Vec<Arc<SandboxHandle>>>),
    Snapshot(Kind, Option<String>, Reply<SnapshotRecord>),
    Change(Change, Reply<()>),
}

pub struct Fork {
    pub kind: Kind,
    pub count: usize,
    pub session: Option<String>,
    pub term: Option<Term>,
}

pub enum Change {
    Pause,
    Suspend,
    /// Starts afresh on the saved files.
    Salvage,
    Upgrade,
    /// Its term then ends after `span` milliseconds. Only one that may not be shortened can follow a term that is over.
    Renew {
        span: i64,
        may_shorten: bool,
    },
    /// Suspends it until its term is renewed.
    EndTerm {
        keeps_memory: bool,
    },
    Settings {
        timers: [Option<Timer>; 4],
        labels: Option<BTreeMap<String, String>>,
        rules: Box<RulesChange>,
    },
    /// To another host. With a time, only if the requests in it end within that.
    Move(Option<Duration>),
    CatchUp,
    Delete,
}

pub(super) struct Shared {
    /// Its `state` and `active_at` may be behind `life`'s, and its `news` are those last written.
    pub record: SandboxRecord,
    pub life: Life,
    /// Set while visitors may come straight in.
    pub door: Option<Arc<Sandbox>>,
    pub resident: Option<Arc<MemoryLease>>,
    /// The function's version, once it has been looked up.
    pub version: Option<Arc<Version>>,
    /// For the first visitor of a new sandbox.
    pub first_start: Option<StartKind>,
    pub news: PendingNotices,
    /// Counts the starts of background commands.
    pub commands_started: u64,
    /// Room for requests to the program, and how many that is.
    pub slots: Option<(Arc<Semaphore>, usize)>,
    /// It is no longer this host's, and its keeper is to end.
    pub has_gone: bool,
    /// The database is behind.
    pub is_unrecorded: bool,
}

pub struct SandboxHandle {
    pub id: String,
    pub(super) shared: Mutex<Shared>,
    pub(super) commands: mpsc::Sender<Command>,
    /// Tells the keeper that `life` has changed.
    pub(super) stirred: Notify,
    pub(super) host_lease: Arc<HostLease>,
}

/// Counts as activity for as long as it is held.
pub struct UseGuard {
    kept: Arc<SandboxHandle>,
    pub sandbox: Arc<Sandbox>,
    pub start: StartKind,
}

impl Clone for UseGuard {
    fn clone(&self) -> Self {
        self.kept.tell(Event::Entered);
        Self { kept: self.kept.clone(), sandbox: self.sandbox.clone(), start: self.start }
    }
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        self.kept.tell(Event::Left);
    }
}

impl UseGuard {
    /// A command goes on after this visit, and counts as activity until it ends.
    pub fn leaves_command(&self) {
        self.kept.shared.lock().commands_started += 1;
        self.kept.tell(Event::Commands(true));
    }
}

impl SandboxHandle {
    pub fn record(&self) -> SandboxRecord {
        let shared = self.shared.lock();
        let active_at = if shared.life.is_busy() { clock::now() } else { shared.life.active_at };
        SandboxRecord { state: shared.life.state, active_at, news: shared.news.clone(), ..shared.record.clone() }
    }

    pub(super) fn has_gone(&self) -> bool {
        self.shared.lock().has_gone
    }

    pub(super) fn mark_gone(&self) {
        let mut shared = self.shared.lock();
        (shared.has_gone, shared.door) = (true, None);
        self.stirred.notify_one();
    }

    pub fn term(&self) -> Option<Term> {
        self.shared.lock().record.lineage.settings.term
    }

    /// Renews a term that is over, if use does that. Returns whether it may be used.
    pub async fn ensure_term(&self) -> Result<bool> {
        match self.term().filter(Term::is_over) {
            Some(Term { renews_on_use: true, span, .. }) => self
                .change(Change::Renew { span: span.max(MIN_RENEWAL_MILLIS), may_shorten: false })
                .await
                .map(|()| true),
            over => Ok(over.is_none()),
        }
    }

    /// A recovery is told in the next response. One who calls the program is told even if another was first, as it is
    /// that caller's state which has gone.
    pub fn take_recovered(&self, is_invocation: bool) -> Option<String> {
        self.take_news(|news| match is_invocation {
            true => news.recovered.take(),
            false => news.recovered.clone().filter(|_| !std::mem::replace(&mut news.is_told_elsewhere, true)),
        })
    }

    pub fn take_restarted(&self) -> bool {
        self.take_news(|news| std::mem::take(&mut news.restarted).then_some(())).is_some()
    }

    /// The keeper then records that it has been told.
    fn take_news<T>(&self, take: impl FnOnce(&mut PendingNotices) -> Option<T>) -> Option<T> {
        take(&mut self.shared.lock().news).inspect(|_| self.stirred.notify_one())
    }

    pub(super) fn note_exit(&self, cause: FailureHint) {
        let mut shared = self.shared.lock();
        shared.news.restarted = true;
        self.stirred.notify_one();
        let version = shared.version.clone();
        drop(shared);
        version.inspect(|version| version.note(&self.id, &format!("the next request starts the program again{cause}")));
    }

    pub(super) fn tell(&self, event: Event) {
        self.shared.lock().life.step(event, clock::now());
        self.publish_idleness();
        self.stirred.notify_one();
    }

    pub(super) fn publish_idleness(&self) {
        let shared = self.shared.lock();
        let now = clock::now();
        let resident = shared.resident.clone();
        let since = shared.life.idle_since(now);
        drop(shared);
        let instant = |since: i64| {
            Instant::now().checked_sub(Duration::from_millis(now.abs_diff(since))).unwrap_or_else(Instant::now)
        };
        resident.inspect(|resident| resident.set_idle_since(since.map(instant)));
    }

    /// `None` while the door is shut.
    pub(super) fn try_enter(self: &Arc<Self>, start: Option<StartKind>) -> Option<UseGuard> {
        let mut shared = self.shared.lock();
        let sandbox = shared.door.clone().filter(|sandbox| sandbox.is_alive() && self.host_lease.holds())?;
        shared.life.step(Event::Entered, clock::now());
        let start = shared.first_start.take().or(start).unwrap_or(StartKind::Reuse);
        drop(shared);
        self.publish_idleness();
        // A checkpoint may have become due.
        self.stirred.notify_one();
        Some(UseGuard { kept: self.clone(), sandbox, start })
    }

    /// Resumes or wakes it if need be.
    pub async fn enter(self: &Arc<Self>) -> Result<UseGuard> {
        if let Some(visit) = self.try_enter(None) {
            return Ok(visit);
        }
        self.host_lease.check()?;
        let late =
            |_| Err(Code::Unavailable.because("the sandbox has not woken in 10 minutes; the server's log may say why"));
        timeout(ENTRY_TIMEOUT, self.ask(Command::Enter)).await.unwrap_or_else(late)
    }

    /// Waits in turn for room to call the program, within the session's `concurrency` and the pool's `queue`.
    pub async fn slot(&self, settings: &Settings, timeout: Duration) -> Result<OwnedSemaphorePermit> {
        let count = settings.session.concurrency;
        let slots = match &mut self.shared.lock().slots {
            Some((slots, known)) if *known == count => slots.clone(),
            other => other.insert((Arc::new(Semaphore::new(count)), count)).0.clone(),
        };
        let busy = |why| {
            Code::Overloaded
                .because(format!("the session has {count} requests, and {why}; raise `session.concurrency`"))
        };
        // The references are the sandbox's own, each permit's, and each waiter's.
        if Arc::strong_count(&slots) > 1 + count + settings.queue {
            return Err(busy("its queue is full"));
        }
        tokio::time::timeout(timeout, slots.acquire_owned())
            .await
            .ok()
            .and_then(|permit| permit.ok())
            .ok_or_else(|| busy("none ended in time"))
    }

    /// It is carried out even if the caller leaves.
    pub async fn change(&self, change: Change) -> Result<()> {
        self.ask(|reply| Command::Change(change, reply)).await
    }

    pub async fn snapshot(&self, kind: Kind, name: Option<String>) -> Result<SnapshotRecord> {
        self.ask(|reply| Command::Snapshot(kind, name, reply)).await
    }

    pub(super) async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        if let Err(mpsc::error::TrySendError::Full(_)) = self.commands.try_send(command(reply)) {
            return Err(Code::Overloaded.because("too many calls are waiting for this sandbox"));
        }
        answer.await.unwrap_or_else(|_| match self.has_gone() {
            true => Err(ForwardTarget::Sandbox(self.id.clone()).into()),
            false => Err(Code::NotFound.because("the sandbox has been deleted")),
        })
    }
}
