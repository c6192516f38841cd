//! The task that owns a kept sandbox.
//!
//! The actor does one thing at a time: a command, a timer's action, or the clean-up after a death. That is why many
//! requests cause only one wake. Only the loss of the sandbox to another host can come in between. This file has the
//! loop, and the other files add the operations to [`SandboxActor`].

mod capture;
mod fork;
mod moves;
mod save;
mod term;
mod transitions;
mod upgrade;
mod wake;
mod watch;

use std::collections::VecDeque;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{SandboxRecord, WakesFrom};
use hearth_model::clock;
use hearth_pool::{EndReason, StartKind, Work};
use tokio::sync::mpsc;

use self::watch::Watch;
use super::handle::{Command, MAX_WAITING_COMMANDS, Reply, SandboxHandle, Shared, UseGuard};
use super::records::session_key;
use super::registry::Sandboxes;
use super::requests::Change;
use super::state::{Live, SandboxState};
use super::timers::{Action, Event, Policy, Scheduled};
use crate::error::{Code, Result};
use crate::failpoint;
use crate::services::Services;

/// The actor looks at its timers at least this often, because the wall clock may jump.
const MAX_SLEEP_MILLIS: i64 = 3_600_000;

/// The state of the task that makes all changes to one kept sandbox.
pub(super) struct SandboxActor {
    pub handle: Arc<SandboxHandle>,
    sandboxes: Arc<Sandboxes>,
    services: Arc<Services>,
    inbox: mpsc::Receiver<Command>,
    /// Commands that `take_matching` took from the inbox and did not want. They are next in line.
    deferred: VecDeque<Command>,
}

/// Why the actor has woken up.
enum Wakeup {
    ServerClosing,
    Died(EndReason),
    /// No background command was running, as of the time when this many had been started.
    CommandsEnded(u64),
    /// A probe for work has ended. It began at this value of `Activity::use_count`.
    Probed(u64, Work),
    Command(Command),
    /// The host is short of memory, and would like this sandbox's.
    MemoryWanted,
    TimerDue,
    /// Something in `Shared` has changed.
    Changed,
}

impl SandboxActor {
    /// Creates the actor and its handle, and sets the sandbox's egress rules. Nobody can reach the sandbox until
    /// `spawn` is called.
    pub fn new(sandboxes: &Arc<Sandboxes>, record: SandboxRecord) -> Self {
        let services = sandboxes.services.clone();
        services.egress.set_sandbox(&record);
        let (handle, inbox) = SandboxHandle::new(record, services.host_lease.clone());
        Self { handle, sandboxes: sandboxes.clone(), services, inbox, deferred: VecDeque::new() }
    }

    /// Puts the sandbox in the table, and starts the task.
    pub fn spawn(self) -> Arc<SandboxHandle> {
        let handle = self.handle.clone();
        let tasks = self.services.tasks.clone();
        let record = handle.record();
        self.sandboxes.table.lock().insert(record, &handle);
        tasks.spawn(Box::pin(self.run()));
        handle
    }

    async fn run(mut self) {
        let mut commands = Watch::new();
        let mut work = Watch::new();
        while !self.has_ended() {
            if self.handle.has_left() {
                return self.clean_up(SandboxState::Gone).await;
            }
            self.handle.report_idleness();
            self.write_record_if_stale().await;
            match self.next_wakeup(&mut commands, &mut work).await {
                Wakeup::ServerClosing => return,
                // A closing host leaves its kept sandboxes for the next server to adopt, so their records must stand.
                Wakeup::Died(_) if self.services.host.is_closing() => {
                    return self.services.tasks.closing.cancelled().await;
                }
                Wakeup::Died(reason) => self.on_death(&reason).await,
                Wakeup::CommandsEnded(commands_started) => self.on_commands_ended(commands_started),
                Wakeup::Probed(use_count, work) => self.on_probed(use_count, work),
                Wakeup::Command(command) => self.execute(command).await,
                Wakeup::MemoryWanted => self.free_memory_if_idle().await,
                Wakeup::TimerDue => self.perform_due_action().await,
                Wakeup::Changed => continue,
            }
            // The sandbox may have been halted meanwhile, which a probe would take for idleness.
            work.cancel();
        }
    }

    fn has_ended(&self) -> bool {
        matches!(self.handle.shared.lock().state(), SandboxState::Gone | SandboxState::Deleted)
    }

    /// Waits until there is something to do. If several things are ready, the one that is listed first wins.
    async fn next_wakeup(&mut self, commands: &mut Watch<()>, work: &mut Watch<Work>) -> Wakeup {
        let live = self.live();
        let until_timer = {
            let shared = self.handle.shared.lock();
            let now = clock::now();
            let mut probe_at = shared.activity.probe_at(shared.state().recorded(), &policy(&shared), now);
            if let Some(live) = &live {
                commands.follow_commands(&live.sandbox, shared.commands_started);
                if probe_at.take_if(|at| *at <= now).is_some() && !work.is_open() {
                    work.probe(&live.sandbox, shared.activity.work, shared.activity.use_count);
                }
            }
            time_until_timer(&shared, probe_at, now)
        };
        let next_command = async {
            match self.deferred.pop_front() {
                Some(command) => Some(command),
                None => self.inbox.recv().await,
            }
        };
        tokio::select! {
            biased;
            () = self.services.tasks.closing.cancelled() => Wakeup::ServerClosing,
            reason = or_never(live.as_ref().map(|live| live.sandbox.ended())) => Wakeup::Died(reason),
            (commands_started, ()) = commands.answered() => Wakeup::CommandsEnded(commands_started),
            (use_count, work) = work.answered() => Wakeup::Probed(use_count, work),
            Some(command) = next_command => Wakeup::Command(command),
            () = or_never(live.as_ref().map(|live| live.memory.reclaim_requested())) => Wakeup::MemoryWanted,
            () = or_never(until_timer.map(tokio::time::sleep)) => Wakeup::TimerDue,
            () = self.handle.changed.notified() => Wakeup::Changed,
        }
    }

    fn live(&self) -> Option<Live> {
        self.handle.shared.lock().state().live().cloned()
    }

    fn on_commands_ended(&self, commands_started: u64) {
        let mut shared = self.handle.shared.lock();
        // The answer is out of date if another command has been started since the guest was asked.
        if shared.commands_started == commands_started {
            shared.apply(Event::BackgroundCommands { are_running: false });
        }
    }

    fn on_probed(&self, use_count: u64, work: Work) {
        let mut shared = self.handle.shared.lock();
        if shared.activity.use_count == use_count {
            let background_millis = policy(&shared).background_millis;
            shared.apply(Event::Probed { work, background_millis });
        }
    }

    async fn execute(&mut self, command: Command) {
        match command {
            // Nothing is woken for a request whose caller has left.
            Command::Enter(reply) if reply.is_closed() => {}
            Command::Enter(reply) => self.admit_waiting_requests(reply).await,
            Command::Fork(fork, reply) => self.fork(fork, reply).await,
            Command::Snapshot { kind, name, reply } => drop(reply.send(self.take_named_snapshot(kind, name).await)),
            Command::Change(change, reply) => drop(reply.send(self.change(change).await)),
            save @ Command::Save { .. } => {
                self.deferred.push_front(save);
                self.save_for_gates().await;
            }
        }
    }

    /// Takes every waiting command that `pick` accepts, so that they can share one piece of work. `pick` returns the
    /// others as its error, and they keep their order.
    fn take_matching<T>(&mut self, pick: impl Fn(Command) -> std::result::Result<T, Command>) -> Vec<T> {
        while self.deferred.len() < MAX_WAITING_COMMANDS
            && let Ok(command) = self.inbox.try_recv()
        {
            self.deferred.push_back(command);
        }
        let mut picked = Vec::new();
        for command in std::mem::take(&mut self.deferred) {
            match pick(command) {
                Ok(wanted) => picked.push(wanted),
                Err(other) => self.deferred.push_back(other),
            }
        }
        picked
    }

    /// Gets the sandbox running, and lets in all the requests that wait. They share one wake, and also its failure.
    async fn admit_waiting_requests(&mut self, first: Reply<UseGuard>) {
        let outcome = self.ensure_running().await;
        let others = self.take_matching(|command| match command {
            Command::Enter(reply) => Ok(reply),
            other => Err(other),
        });
        for reply in [first].into_iter().chain(others) {
            let _ = reply.send(outcome.clone().and_then(|start| self.enter_after_wake(start)));
        }
        // A resume is recorded only now, so that the requests do not wait for the database.
        if let Ok(StartKind::Resume) = outcome {
            self.try_write_record().await;
        }
    }

    /// Returns a guard for one waiting request. It fails if the host has lost its lease, or the sandbox has died again.
    fn enter_after_wake(&self, start: StartKind) -> Result<UseGuard> {
        if let Some(guard) = self.handle.try_enter(start) {
            return Ok(guard);
        }
        self.services.host_lease.check()?;
        Err(Code::Unavailable.because("the sandbox died as it woke; try again"))
    }

    async fn change(&mut self, change: Change) -> Result<()> {
        self.check_for_death().await?;
        match change {
            Change::Pause => {
                self.drain().await;
                self.save_before_pause().await;
                self.pause().await;
                Ok(())
            }
            Change::Suspend => {
                self.drain().await;
                self.suspend().await
            }
            Change::Salvage if self.live().is_some() => {
                Err(Code::Conflict.because("the sandbox is live, and would lose what is not saved; suspend it first"))
            }
            Change::Salvage => self.wake(Some(WakesFrom::Salvage)).await.map(drop),
            Change::Upgrade => self.upgrade().await,
            Change::UpgradeIfIdle { is_wanted_now } => self.upgrade_if_idle(is_wanted_now).await,
            Change::Rollback(snapshot) => self.roll_back(*snapshot).await,
            Change::Renew { span, may_shorten } => self.renew_term(span, may_shorten).await,
            Change::EndTerm { keeps_memory } => self.end_term(keeps_memory).await,
            Change::Settings { timers, durable, labels, rules } => {
                let mut record = self.handle.record();
                let settings = &mut record.spec.settings;
                settings.timers = settings.timers.with(timers);
                settings.durable = durable.unwrap_or(settings.durable);
                if let Some(labels) = labels {
                    settings.labels = labels;
                }
                rules.apply(settings).map_err(|cause| Code::Invalid.because(cause))?;
                self.services.db.update_sandbox(&record).await?;
                self.services.egress.set_sandbox(&record);
                self.handle.shared.lock().record = record;
                Ok(())
            }
            Change::Move(timeout) => self.move_away(timeout).await,
            Change::CatchUp => self.catch_up().await,
            Change::Delete => self.delete().await,
        }
    }

    /// Does what a timer calls for, if that is still due.
    async fn perform_due_action(&mut self) {
        let Some(action) = due_action(&self.handle.shared.lock()) else { return };
        if action == Action::Delete && self.has_queued_invocations().await {
            return self.handle.apply(Event::NeededByQueue);
        }
        // This task serves no request while it queues for a capture, and after a burst that queue would take minutes.
        if action == Action::Checkpoint && self.sandboxes.captures.has_waiters_of(&self.handle.record().org) {
            return self.handle.apply(Event::CapturesAreWaiting);
        }
        if action == Action::Checkpoint && self.services.host.has_waiting_starts() {
            self.handle.apply(Event::StartsAreWaiting);
        }
        {
            // The last check and the end of admission happen under one lock, so that no request gets in between them.
            let mut shared = self.handle.shared.lock();
            if due_action(&shared) != Some(action) {
                return;
            }
            if action != Action::Checkpoint {
                shared.stop_admitting();
            }
        }
        let outcome = match action {
            Action::Pause => return self.pause().await,
            Action::Suspend => self.suspend_on_timer().await,
            Action::Checkpoint => self.checkpoint().await,
            Action::Delete => self.delete().await,
        };
        self.retry_later_if_failed(action, outcome).await;
    }

    /// Returns whether the session has unfinished invocations. While one waits for its time, the session only seems
    /// idle. If the database does not answer, the session is taken to have some.
    async fn has_queued_invocations(&self) -> bool {
        let Some((function, session)) = session_key(&self.handle.record()) else { return false };
        self.services.db.has_invocations_for(&function, &session).await.unwrap_or(true)
    }

    /// Suspends the sandbox because the host is short of memory, unless it has become busy since it was picked.
    async fn free_memory_if_idle(&mut self) {
        let is_idle = {
            let mut shared = self.handle.shared.lock();
            let is_idle = shared.idle_since(clock::now()).is_some();
            if is_idle {
                shared.stop_admitting();
            }
            is_idle
        };
        if is_idle {
            let outcome = self.suspend().await;
            self.retry_later_if_failed(Action::Suspend, outcome).await;
        }
        // If the sandbox is still live, the budget has to pick another.
        if let Some(live) = self.live() {
            live.memory.refuse_reclaim();
        }
    }

    /// After a failure, puts the next try off, lets requests in again, and logs a warning.
    async fn retry_later_if_failed(&self, action: Action, outcome: Result<()>) {
        let Err(error) = outcome else { return };
        self.handle.apply(Event::ActionFailed);
        self.handle.shared.lock().admit_again();
        if self.was_removed_by_other_host().await {
            return;
        }
        let action = format!("{action:?}").to_lowercase();
        self.warn(&format!("an automatic {action} failed, and will be tried again: {error}")).await;
    }

    /// Returns whether the sandbox's record is gone, as it is once another host has removed the function. This host
    /// ends the sandbox a moment later, so a save that fails in between loses nothing.
    async fn was_removed_by_other_host(&self) -> bool {
        self.services.cluster.is_some() && matches!(self.services.db.sandbox_owner(&self.handle.id).await, Ok(None))
    }

    /// Writes a line to the function's log, if the sandbox is a session.
    async fn tell_owner(&self, message: &str) {
        if let Ok(Some(version)) = self.sandboxes.version_of(&self.handle).await {
            version.log_for_owner(&self.handle.id, message);
        }
    }

    /// Writes a warning to the server's log, and to the function's log too if the sandbox is a session.
    async fn warn(&self, message: &str) {
        match self.sandboxes.version_of(&self.handle).await {
            Ok(Some(version)) => version.log_warning(&self.handle.id, message),
            _ => {
                tracing::warn!(sandbox = self.handle.id, news = message, "about a sandbox");
                self.sandboxes.log_event(&self.handle, message);
            }
        }
    }
}

fn policy(shared: &Shared) -> Policy {
    let mut policy = Policy::of(&shared.record.spec.settings);
    policy.saves_when_idle &= failpoint::replacement("no-idle-saves").is_none();
    policy
}

/// Returns the sandbox's next action, whether a timer or the end of its term calls for it.
fn next_action(shared: &Shared, now: i64) -> Option<Scheduled> {
    let settings = &shared.record.spec.settings;
    let by_timer = shared.activity.next_action(shared.state().recorded(), &policy(shared), now);
    let by_term = settings.term.and_then(|term| shared.activity.action_at_end_of(term, now));
    by_timer.into_iter().chain(by_term).min()
}

fn due_action(shared: &Shared) -> Option<Action> {
    let now = clock::now();
    next_action(shared, now).filter(|next| next.at <= now).map(|next| next.action)
}

/// Returns how long the actor may sleep, or `None` if no timer is running.
fn time_until_timer(shared: &Shared, probe_at: Option<i64>, now: i64) -> Option<Duration> {
    let action_at = next_action(shared, now).map(|next| next.at);
    let earliest = [action_at, probe_at, shared.activity.backoff_ends_at(now)].into_iter().flatten().min()?;
    Some(Duration::from_millis((earliest - now).min(MAX_SLEEP_MILLIS).unsigned_abs()))
}

/// Waits for the future, or for ever if there is none.
async fn or_never<T>(future: Option<impl Future<Output = T>>) -> T {
    match future {
        Some(future) => future.await,
        None => pending().await,
    }
}
