//! The task that owns a kept sandbox. It does one thing at a time: a command, a chore, or the news of a death.

use std::collections::VecDeque;
use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, OptionFuture};
use hearth_db::{Kind, SandboxRecord, State, WakesFrom};
use hearth_model::clock;
use hearth_pool::{EndReason, MemoryLease, Sandbox, StartKind};
use tokio::sync::mpsc;
use tokio::time::sleep;

use super::Sandboxes;
use super::handle::{Change, Command, Reply, SandboxHandle, Shared, UseGuard};
use super::life::{Chore, Event};
use crate::error::{Code, Result};

/// For requests in flight, before a pause or a suspend that was asked for.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);
/// The wall clock may jump.
const MAX_SLEEP_MILLIS: i64 = 3_600_000;

pub(super) struct SandboxActor {
    pub all: Arc<Sandboxes>,
    pub kept: Arc<SandboxHandle>,
    pub inbox: mpsc::Receiver<Command>,
    /// Taken from the inbox to find those that can share a wake or a capture.
    pub waiting: VecDeque<Command>,
    pub live: Option<Arc<Sandbox>>,
    pub has_departed: bool,
}

impl SandboxActor {
    pub async fn run(mut self) {
        // Ends when no command runs any more. The number is `commands_started` when it was asked.
        let mut quiet: Option<(u64, BoxFuture<'static, ()>)> = None;
        let mut asked_at = 0;
        while !self.has_departed {
            if self.kept.has_gone() {
                return self.depart().await;
            }
            self.kept.publish_idleness();
            self.record_news().await;
            let (started, resident, alarm) = {
                let shared = self.kept.shared.lock();
                let now = clock::now();
                let chore = Self::next_chore(&shared, now).map(|(at, _)| at);
                let alarm = chore.into_iter().chain(shared.life.backoff_ends(now)).min().map(|at| at - now);
                (shared.commands_started, shared.resident.clone(), alarm)
            };
            if let Some(sandbox) = self.live.clone().filter(|_| asked_at != started) {
                quiet = Some((started, async move { drop(sandbox.await_commands().await) }.boxed()));
                asked_at = started;
            }
            let alarm = alarm.map(|millis| sleep(Duration::from_millis(millis.min(MAX_SLEEP_MILLIS).unsigned_abs())));
            let next_command = async {
                match self.waiting.pop_front() {
                    Some(command) => Some(command),
                    None => self.inbox.recv().await,
                }
            };
            let hush = async {
                let Some((started, none_runs)) = &mut quiet else { return pending().await };
                none_runs.await;
                *started
            };
            tokio::select! {
                biased;
                () = self.all.services.tasks.closing.cancelled() => return,
                Some(end) = OptionFuture::from(self.live.as_ref().map(|sandbox| sandbox.ended())) => self.mourn(&end).await,
                started = hush => {
                    quiet = None;
                    let mut shared = self.kept.shared.lock();
                    if shared.commands_started == started {
                        shared.life.step(Event::Commands(false), clock::now());
                    }
                }
                Some(command) = next_command => self.obey(command).await,
                Some(()) = OptionFuture::from(resident.as_ref().map(|resident| resident.reclaim_requested())) => self.make_way().await,
                Some(()) = OptionFuture::from(alarm) => self.do_chore().await,
                () = self.kept.stirred.notified() => {}
            }
        }
    }

    /// Takes the waiting commands that `pick` accepts, wherever they stand in the line.
    pub fn gather<T>(&mut self, pick: impl Fn(Command) -> std::result::Result<T, Command>) -> Vec<T> {
        while self.waiting.len() < super::MAX_WAITING
            && let Ok(command) = self.inbox.try_recv()
        {
            self.waiting.push_back(command);
        }
        let line = std::mem::take(&mut self.waiting).into_iter();
        line.filter_map(|command| pick(command).map_err(|other| self.waiting.push_back(other)).ok()).collect()
    }

    async fn obey(&mut self, command: Command) {
        match command {
            Command::Enter(reply) if reply.is_closed() => {}
            Command::Enter(reply) => self.admit(reply).await,
            Command::Fork(fork, reply) => self.fork(fork, reply).await,
            Command::Snapshot(kind, name, reply) => drop(reply.send(self.name_snapshot(kind, name).await)),
            Command::Change(change, reply) => drop(reply.send(self.change(change).await)),
        }
    }

    /// All who wait share one wake, and its failure too.
    async fn admit(&mut self, first: Reply<UseGuard>) {
        let outcome = self.ensure_running().await;
        let others = self.gather(|command| if let Command::Enter(reply) = command { Ok(reply) } else { Err(command) });
        for reply in [first].into_iter().chain(others) {
            let died = || {
                let death = || Code::Unavailable.because("the sandbox died as it woke; try again");
                self.kept.host_lease.check().err().unwrap_or_else(death)
            };
            let _ = reply.send(outcome.clone().and_then(|start| self.kept.try_enter(Some(start)).ok_or_else(died)));
        }
        if let Ok(StartKind::Resume) = outcome {
            self.persist().await;
        }
    }

    pub async fn ensure_running(&mut self) -> Result<StartKind> {
        self.notice_death().await;
        let Some(sandbox) = self.live.clone() else { return self.wake(None).await };
        if self.state() == State::Running {
            return Ok(StartKind::Reuse);
        }
        sandbox.thaw();
        self.kept.shared.lock().record.start = StartKind::Resume.as_str().into();
        self.kept.tell(Event::Became(State::Running));
        self.reopen();
        Ok(StartKind::Resume)
    }

    async fn change(&mut self, change: Change) -> Result<()> {
        self.notice_death().await;
        match change {
            Change::Pause => {
                self.drain().await;
                self.pause().await;
                Ok(())
            }
            Change::Suspend => {
                self.drain().await;
                self.suspend().await
            }
            Change::Salvage if self.live.is_some() => {
                Err(Code::Conflict.because("the sandbox is live, and would lose what is not saved; suspend it first"))
            }
            Change::Salvage => self.wake(Some(WakesFrom::Salvage)).await.map(drop),
            Change::Upgrade => self.upgrade().await,
            Change::Renew { span, may_shorten } => self.renew(span, may_shorten).await,
            Change::EndTerm { keeps_memory } => self.end_term(keeps_memory).await,
            Change::Settings { timers, labels, rules } => {
                let mut record = self.kept.record();
                let settings = &mut record.lineage.settings;
                settings.timers = settings.timers.with(timers);
                settings.labels = labels.unwrap_or_else(|| settings.labels.clone());
                rules.apply(settings).map_err(|cause| Code::Invalid.because(cause))?;
                self.all.services.db.update_sandbox(&record).await?;
                self.all.services.egress.set_sandbox(&record.id, &record.lineage.settings);
                self.kept.shared.lock().record = record;
                Ok(())
            }
            Change::Move(timeout) => self.move_away(timeout).await,
            Change::CatchUp => self.catch_up().await,
            Change::Delete => self.delete().await,
        }
    }

    /// A session whose invocation waits to be retried only seems idle.
    async fn is_awaited(&self) -> bool {
        let Some((function, session)) = super::session_key(&self.kept.record()) else { return false };
        !matches!(self.all.services.db.first_of_session(&function, &session).await, Ok(None))
    }

    fn next_chore(Shared { life, record, .. }: &Shared, now: i64) -> Option<(i64, Chore)> {
        let settings = &record.lineage.settings;
        life.next_chore(&settings.timers, now)
            .into_iter()
            .chain(settings.term.and_then(|term| life.end_of(term, now)))
            .min()
    }

    fn due_chore(shared: &Shared) -> Option<Chore> {
        let now = clock::now();
        let (at, chore) = Self::next_chore(shared, now)?;
        (at <= now).then_some(chore)
    }

    async fn do_chore(&mut self) {
        let expected = Self::due_chore(&self.kept.shared.lock());
        if expected == Some(Chore::Delete) && self.is_awaited().await {
            return self.kept.tell(Event::Awaited);
        }
        // Deciding and shutting the door are one step, so that no visitor slips in between.
        let chore = {
            let mut shared = self.kept.shared.lock();
            let Some(chore) = Self::due_chore(&shared).filter(|&chore| Some(chore) == expected) else { return };
            shared.door.take_if(|_| chore != Chore::Checkpoint);
            chore
        };
        let outcome = match chore {
            Chore::Pause => return self.pause().await,
            Chore::Suspend => self.suspend_when_due().await,
            Chore::Checkpoint => self.checkpoint(Kind::Full).await.map(drop),
            Chore::Delete => self.delete().await,
        };
        self.try_again_later(chore, outcome).await;
    }

    async fn make_way(&mut self) {
        let is_idle = {
            let mut shared = self.kept.shared.lock();
            let is_idle = shared.life.idle_since(clock::now()).is_some();
            shared.door.take_if(|_| is_idle);
            is_idle
        };
        if is_idle {
            let outcome = self.suspend().await;
            self.try_again_later(Chore::Suspend, outcome).await;
        }
        self.kept.shared.lock().resident.iter().for_each(|resident| resident.refuse_reclaim());
    }

    async fn try_again_later(&mut self, chore: Chore, outcome: Result<()>) {
        if let Err(error) = outcome {
            self.kept.tell(Event::SaveFailed);
            self.reopen();
            self.note(&format!(
                "{} failed, and will be tried again: {error}",
                format!("an automatic {chore:?}").to_lowercase()
            ))
            .await;
        }
    }

    /// Shuts the door, and gives those inside a moment to finish.
    pub async fn drain(&self) {
        self.drain_within(DRAIN_TIMEOUT).await;
    }

    /// Returns whether nothing is running in it for a visitor any more.
    pub async fn drain_within(&self, timeout: Duration) -> bool {
        self.kept.shared.lock().door = None;
        let emptied = async {
            while self.kept.shared.lock().life.visits > 0 {
                self.kept.stirred.notified().await;
            }
        };
        self.state() != State::Running || tokio::time::timeout(timeout, emptied).await.is_ok()
    }

    pub fn reopen(&self) {
        let mut shared = self.kept.shared.lock();
        shared.door = self.live.clone().filter(|_| shared.life.state == State::Running && !shared.has_gone);
    }

    pub fn state(&self) -> State {
        self.kept.shared.lock().life.state
    }

    async fn pause(&self) {
        if let Some(sandbox) = self.live.as_ref().filter(|_| self.state() == State::Running) {
            sandbox.freeze();
            self.kept.tell(Event::Became(State::Paused));
            self.persist().await;
        }
    }

    /// For a change that is not worth failing for: after a crash, the sandbox is only taken for a little less idle.
    async fn persist(&self) {
        if let Err(error) = self.all.services.db.update_sandbox(&self.kept.record()).await {
            tracing::warn!(sandbox = self.kept.id, "a sandbox's state was not recorded: {error}");
        }
    }

    /// So that a loss is told once, whenever the server ends.
    async fn record_news(&self) {
        let have_changed = {
            let shared = &mut *self.kept.shared.lock();
            std::mem::replace(&mut shared.record.news, shared.news.clone()) != shared.news
                || std::mem::take(&mut shared.is_unrecorded)
        };
        if have_changed {
            self.persist().await;
        }
    }

    async fn delete(&mut self) -> Result<()> {
        self.all.services.db.remove_sandbox(&self.kept.id).await?;
        self.all.forget(&self.kept.record());
        self.depart().await;
        self.all.services.storage.collect_soon();
        Ok(())
    }

    /// It leaves the table last, so that a sandbox which comes back finds nothing of its earlier stay.
    pub async fn depart(&mut self) {
        self.has_departed = true;
        self.vacate(State::Suspended).await;
        self.all.services.egress.forget_sandbox(&self.kept.id);
        self.all.forget(&self.kept.record());
    }

    /// `record` is in the database already.
    pub fn move_in(&mut self, sandbox: Arc<Sandbox>, resident: Arc<MemoryLease>, record: SandboxRecord) {
        sandbox.mark_kept();
        resident.measure(&sandbox);
        let kept = self.kept.clone();
        sandbox.follow_exits(move |cause| kept.note_exit(cause));
        if record.state == State::Paused {
            sandbox.freeze();
        }
        let state = record.state;
        let mut shared = self.kept.shared.lock();
        // It may have commands from before. The guest will soon say.
        (shared.record, shared.resident, shared.commands_started) =
            (record, Some(resident), shared.commands_started + 1);
        drop(shared);
        self.live = Some(sandbox);
        self.kept.tell(Event::Became(state));
        self.kept.tell(Event::Commands(true));
        self.reopen();
    }

    /// Ends the sandbox's processes, and gives its memory back.
    pub async fn vacate(&mut self, state: State) {
        self.kept.shared.lock().door = None;
        OptionFuture::from(self.live.take().as_ref().map(|sandbox| sandbox.destroy())).await;
        let mut shared = self.kept.shared.lock();
        let released = (shared.resident.take(), shared.version.take());
        shared.life.step(Event::Became(state), clock::now());
        drop((shared, released));
    }

    /// Returns whether it had died.
    pub async fn notice_death(&mut self) -> bool {
        let Some(sandbox) = self.live.clone().filter(|sandbox| !sandbox.is_alive()) else { return false };
        self.mourn(&sandbox.ended().await).await;
        true
    }

    pub async fn mourn(&mut self, end: &EndReason) {
        // The host has left it for the next server.
        if self.all.services.host.is_closing() {
            self.live = None;
            return;
        }
        let last = self.kept.record().snapshot.map_or("its beginning".into(), |snapshot| snapshot.object.id);
        self.note(&format!("{end}. Its next use goes back to {last}")).await;
        self.kept.shared.lock().news.failure = Some(end.to_string());
        self.vacate(State::Failed).await;
        self.persist().await;
    }

    /// Tells the operator, and a function's owner too.
    async fn note(&self, news: &str) {
        match self.all.version_of(&self.kept).await {
            Ok(Some(version)) => version.note(&self.kept.id, news),
            _ => tracing::warn!(sandbox = self.kept.id, news, "about a sandbox"),
        }
    }
}
