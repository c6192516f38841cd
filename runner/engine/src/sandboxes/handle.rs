//! The handle to a kept sandbox.
//!
//! A request to a running sandbox takes one mutex here, and does not wait for the sandbox's actor. Everything else is
//! sent to the actor as a [`Command`].

use std::sync::Arc;
use std::time::Duration;

use hearth_db::{HOST_WAS_LOST, PendingNotices, RecordedState, SandboxRecord, SnapshotKind, SnapshotRecord};
use hearth_model::clock;
use hearth_model::config::{Settings, Term};
use hearth_pool::{Sandbox, StartKind};
use parking_lot::Mutex;
use tokio::sync::mpsc::error::TrySendError;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio::time::Instant;

use super::requests::{Change, Fork};
use super::state::{Live, SandboxState};
use super::timers::{Activity, Event};
use super::usage::UsageHistory;
use crate::cluster::HostLease;
use crate::error::{Code, ForwardTarget, Result};
use crate::functions::Version;

/// How many commands may wait for one sandbox's actor.
pub(super) const MAX_WAITING_COMMANDS: usize = 4096;
/// How long a request waits for a wake, including whatever the actor has to finish first.
const WAKE_TIMEOUT: Duration = Duration::from_secs(600);
/// A term that is renewed by use lasts at least this long.
const MIN_RENEWAL_MILLIS: i64 = 300_000;

pub(super) type Reply<T> = oneshot::Sender<Result<T>>;

/// A request to a sandbox's actor, with the channel for its answer.
pub(super) enum Command {
    Enter(Reply<UseGuard>),
    Fork(Fork, Reply<Vec<Arc<SandboxHandle>>>),
    Snapshot {
        kind: SnapshotKind,
        name: Option<String>,
        reply: Reply<SnapshotRecord>,
    },
    Change(Change, Reply<()>),
    /// The gate needs something saved of the processes of `epoch`.
    Save {
        save: Save,
        epoch: i64,
        reply: Reply<()>,
    },
}

/// What the gate cannot save by itself.
#[derive(Clone, Copy)]
pub(super) enum Save {
    /// The deltas up to this number must be in a snapshot.
    Files {
        through: i64,
    },
    Memory,
}

/// What everyone but the actor holds of a kept sandbox.
pub struct SandboxHandle {
    pub id: String,
    pub(super) shared: Mutex<Shared>,
    pub(super) commands: mpsc::Sender<Command>,
    /// Wakes the actor after a change to `shared`, which may have moved its next timer.
    pub(super) changed: Notify,
    pub(super) host_lease: Arc<HostLease>,
    pub(super) usage: Mutex<UsageHistory>,
}

/// What the handle and the actor share.
pub(super) struct Shared {
    /// Change this only with `set_state`, which keeps `activity` in step.
    state: SandboxState,
    pub activity: Activity,
    /// The sandbox's record. Its `state`, `active_at` and `notices` may be out of date, so read it through
    /// [`SandboxHandle::record`], which fills those in.
    pub record: SandboxRecord,
    /// The losses that callers have yet to be told of. A failure's cause is in `state` instead.
    pub notices: PendingNotices,
    /// Whether the actor has to write the record again.
    pub is_record_stale: bool,
    /// The function's version, once it has been looked up.
    pub version: Option<Arc<Version>>,
    /// How a new sandbox was started, until its first request has been told.
    pub first_start: Option<StartKind>,
    /// Counts the background commands that were started, so that the actor can tell if one began while it was asking
    /// the guest about the others.
    pub commands_started: u64,
    request_slots: Option<RequestSlots>,
}

/// Bounds the requests that a session's program has at once.
struct RequestSlots {
    semaphore: Arc<Semaphore>,
    /// The `session.concurrency` that the semaphore was made for. An upgrade may change that.
    count: usize,
}

impl Shared {
    pub fn state(&self) -> &SandboxState {
        &self.state
    }

    /// Goes to `next`, as far as [`SandboxState::after_attempting`] allows.
    pub fn set_state(&mut self, next: SandboxState) {
        let before = self.state.recorded();
        self.state = self.state.after_attempting(next);
        self.activity.change_state(before, self.state.recorded(), clock::now());
    }

    /// Makes new requests wait for the actor, if the sandbox is running.
    pub fn stop_admitting(&mut self) {
        if let SandboxState::Running(live) = &self.state {
            self.set_state(SandboxState::Draining(live.clone()));
        }
    }

    /// Undoes `stop_admitting`.
    pub fn admit_again(&mut self) {
        if let SandboxState::Draining(live) = &self.state {
            self.set_state(SandboxState::Running(live.clone()));
        }
    }

    pub fn apply(&mut self, event: Event) {
        self.activity.apply(event, self.state.recorded(), clock::now());
    }

    /// Returns since when the sandbox has been idle, if it could be suspended now to free its memory.
    pub fn idle_since(&self, now: i64) -> Option<i64> {
        self.activity.idle_since(self.state.recorded(), now)
    }

    /// Returns whether the session is to be moved to `version` without being asked.
    pub fn needs_upgrade(&self, version: i64) -> bool {
        let spec = &self.record.spec;
        let runs_another = spec.function.as_ref().is_some_and(|(_name, number)| *number != version);
        runs_another && spec.settings.declined_version != Some(version)
    }

    /// Returns whether the session needs that move, and is idle.
    pub fn is_due_for_upgrade(&self, version: i64, now: i64) -> bool {
        self.needs_upgrade(version) && !self.activity.is_busy(self.state.recorded()) && !self.activity.is_working(now)
    }
}

impl SandboxHandle {
    /// Returns the handle, and the commands for its actor.
    pub(super) fn new(record: SandboxRecord, host_lease: Arc<HostLease>) -> (Arc<Self>, mpsc::Receiver<Command>) {
        let mut notices = record.notices.clone();
        let failure = notices.failure.take();
        let state = match record.state {
            RecordedState::Suspended => SandboxState::Suspended,
            RecordedState::Running | RecordedState::Paused => SandboxState::Starting,
            RecordedState::Failed => SandboxState::Failed(failure.unwrap_or_else(|| HOST_WAS_LOST.into())),
        };
        let id = record.id.clone();
        let shared = Shared {
            state,
            activity: Activity::new(record.state, record.active_at),
            record,
            notices,
            is_record_stale: false,
            version: None,
            first_start: None,
            commands_started: 0,
            request_slots: None,
        };
        let (commands, inbox) = mpsc::channel(MAX_WAITING_COMMANDS);
        let shared = Mutex::new(shared);
        (Arc::new(Self { id, shared, commands, changed: Notify::new(), host_lease, usage: Mutex::default() }), inbox)
    }

    /// Returns the sandbox's record as of this moment.
    pub fn record(&self) -> SandboxRecord {
        let shared = self.shared.lock();
        let state = shared.state.recorded();
        let active_at = if shared.activity.is_busy(state) { clock::now() } else { shared.activity.active_at };
        let mut notices = shared.notices.clone();
        if let SandboxState::Failed(cause) = &shared.state {
            notices.failure = Some(cause.clone());
        }
        SandboxRecord { state, active_at, notices, ..shared.record.clone() }
    }

    pub fn term(&self) -> Option<Term> {
        self.shared.lock().record.spec.settings.term
    }

    /// Returns whether the sandbox's term allows it to be used. A term that is over and renews on use is renewed first.
    pub async fn ensure_term(&self) -> Result<bool> {
        let Some(term) = self.term().filter(Term::is_over) else { return Ok(true) };
        if term.renews_on_use {
            self.change(Change::Renew { span: term.span.max(MIN_RENEWAL_MILLIS), may_shorten: false }).await?;
        }
        Ok(term.renews_on_use)
    }

    /// Returns a guard through which to use the sandbox. A paused sandbox is resumed first, and a suspended one is
    /// woken.
    pub async fn enter(self: &Arc<Self>) -> Result<UseGuard> {
        if let Some(guard) = self.try_enter(StartKind::Reuse) {
            return Ok(guard);
        }
        self.host_lease.check()?;
        match tokio::time::timeout(WAKE_TIMEOUT, self.ask(Command::Enter)).await {
            Ok(outcome) => outcome,
            Err(_) => {
                Err(Code::Unavailable.because("the sandbox has not woken in 10 minutes; the server's log may say why"))
            }
        }
    }

    /// Returns a guard if the sandbox is running and may be used right now. `start` is what it took to get there,
    /// although a new sandbox's first guard says how the sandbox was created instead.
    pub(super) fn try_enter(self: &Arc<Self>, start: StartKind) -> Option<UseGuard> {
        let mut shared = self.shared.lock();
        let SandboxState::Running(live) = &shared.state else { return None };
        if !live.sandbox.is_alive() || !self.host_lease.is_held() {
            return None;
        }
        let live = live.clone();
        shared.apply(Event::UseBegan);
        let start = shared.first_start.take().unwrap_or(start);
        drop(shared);

        self.announce_change();
        Some(UseGuard { handle: self.clone(), sandbox: live.sandbox.clone(), live, start })
    }

    /// Waits until the session's program may be sent one more request. `session.concurrency` bounds the requests that
    /// it has at once, and `pool.queue` bounds those that wait.
    pub(crate) async fn slot(&self, settings: &Settings, timeout: Duration) -> Result<OwnedSemaphorePermit> {
        let count = settings.session.concurrency;
        let semaphore = self.request_semaphore(count);
        let busy = |why| {
            Code::Overloaded
                .because(format!("the session has {count} requests, and {why}; raise `session.concurrency`"))
        };
        // The handle holds one reference, and so does each permit and each waiter, this one included.
        if Arc::strong_count(&semaphore) > 1 + count + settings.queue {
            return Err(busy("its queue is full"));
        }
        match tokio::time::timeout(timeout, semaphore.acquire_owned()).await {
            Ok(Ok(permit)) => Ok(permit),
            Ok(Err(_)) | Err(_) => Err(busy("none ended in time")),
        }
    }

    /// Returns the semaphore for `count` requests at once. One that was made for another count is replaced.
    fn request_semaphore(&self, count: usize) -> Arc<Semaphore> {
        let mut shared = self.shared.lock();
        shared.request_slots.take_if(|slots| slots.count != count);
        let new_slots = || RequestSlots { semaphore: Arc::new(Semaphore::new(count)), count };
        shared.request_slots.get_or_insert_with(new_slots).semaphore.clone()
    }

    /// Has the actor make a change. The change is made even if the caller stops waiting.
    pub async fn change(&self, change: Change) -> Result<()> {
        self.ask(|reply| Command::Change(change, reply)).await
    }

    /// Takes a snapshot that is kept until the user deletes it.
    pub async fn snapshot(&self, kind: SnapshotKind, name: Option<String>) -> Result<SnapshotRecord> {
        self.ask(|reply| Command::Snapshot { kind, name, reply }).await
    }

    /// Sends a command to the actor, and waits for its answer.
    pub(super) async fn ask<T>(&self, command: impl FnOnce(Reply<T>) -> Command) -> Result<T> {
        let (reply, answer) = oneshot::channel();
        if let Err(TrySendError::Full(_)) = self.commands.try_send(command(reply)) {
            return Err(Code::Overloaded.because("too many calls are waiting for this sandbox"));
        }
        // An actor that waits for requests to end looks at its inbox only when it is notified.
        self.changed.notify_one();
        if let Ok(outcome) = answer.await {
            return outcome;
        }
        // The actor has ended without answering.
        Err(match self.shared.lock().state {
            SandboxState::Deleted => Code::NotFound.because("the sandbox has been deleted"),
            SandboxState::Leaving { .. } | SandboxState::Gone => ForwardTarget::Sandbox(self.id.clone()).into(),
            _ => Code::Unavailable.because("the server is stopping"),
        })
    }

    /// Has the next server or host wake the sandbox at once, if the sandbox is working now.
    pub(super) fn note_interrupted_work(&self) {
        let mut shared = self.shared.lock();
        shared.notices.was_working |= shared.activity.is_working(clock::now());
    }

    pub(super) fn recorded_state(&self) -> RecordedState {
        self.shared.lock().state.recorded()
    }

    pub(super) fn has_left(&self) -> bool {
        self.shared.lock().state.has_left()
    }

    /// Records that the sandbox is no longer this host's. No request gets in after this, and the actor cleans up.
    pub(super) fn mark_leaving(&self) {
        let mut shared = self.shared.lock();
        let leaving = shared.state.leaving();
        shared.set_state(leaving);
        self.changed.notify_one();
    }

    pub(super) fn apply(&self, event: Event) {
        self.shared.lock().apply(event);
        self.announce_change();
    }

    /// Tells the memory budget and the actor of a change to the activity or the state. Call this with the lock
    /// released.
    pub(super) fn announce_change(&self) {
        self.report_idleness();
        self.changed.notify_one();
    }

    /// Tells the memory budget since when the sandbox has been idle, so that it can pick one to suspend.
    pub(super) fn report_idleness(&self) {
        let shared = self.shared.lock();
        let Some(memory) = shared.state.live().map(|live| live.memory.clone()) else { return };
        let now = clock::now();
        let idle_for = shared.idle_since(now).map(|since| Duration::from_millis(now.abs_diff(since)));
        drop(shared);

        memory
            .set_idle_since(idle_for.map(|idle_for| Instant::now().checked_sub(idle_for).unwrap_or_else(Instant::now)));
    }
}

/// Gives access to a running sandbox, which counts as busy for as long as a guard exists.
pub struct UseGuard {
    pub(super) handle: Arc<SandboxHandle>,
    pub(super) live: Live,
    pub sandbox: Arc<Sandbox>,
    /// What it took to get the sandbox running for this use.
    pub start: StartKind,
}

impl UseGuard {
    /// Records that a command was started which goes on after this guard is dropped. The sandbox counts as busy until
    /// that command ends.
    pub fn note_background_command(&self) {
        self.handle.shared.lock().commands_started += 1;
        self.handle.apply(Event::BackgroundCommands { are_running: true });
    }
}

impl Clone for UseGuard {
    fn clone(&self) -> Self {
        self.handle.apply(Event::UseBegan);
        Self { handle: self.handle.clone(), live: self.live.clone(), sandbox: self.sandbox.clone(), start: self.start }
    }
}

impl Drop for UseGuard {
    fn drop(&mut self) {
        self.handle.apply(Event::UseEnded);
    }
}
