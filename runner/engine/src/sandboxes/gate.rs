//! The output gate, which holds a kept sandbox's answer back until what the sandbox has done is saved.
//!
//! A caller that has an answer therefore knows that its work survives the death of the sandbox and of its host. The
//! setting `durable` says what is saved.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::RecordedState;
use hearth_model::config::Durable;
use tokio::time::{Instant, sleep, timeout};

use super::file_log::Remainder;
use super::handle::{Command, SandboxHandle, Save, UseGuard};
use super::state::Live;
use crate::error::{Code, Error, Result};
use crate::failpoint;

/// How long an answer waits at the gate, including whatever the actor has to finish first.
const GATE_TIMEOUT: Duration = Duration::from_secs(600);
/// The pause between two commits during a stream. After a commit that took longer, the pause is as long as that.
const STREAM_COMMIT_INTERVAL: Duration = Duration::from_millis(400);
/// An old guest stops its programs for each commit, so its pauses are this many times as long as a commit.
const OLD_GUEST_PACE: u32 = 4;
/// With this count, the guest is always asked. A program may write without sending anything, and so without a notice.
const ALL_NOTICES: u64 = u64::MAX;
/// No snapshot holds this many deltas, so a new one is always taken.
const ALL_DELTAS: i64 = i64::MAX;

/// The gate for one use of a sandbox. The default gate, which a pooled sandbox has, is always open.
#[derive(Default)]
pub struct OutputGate(Option<KeptGate>);

struct KeptGate {
    handle: Arc<SandboxHandle>,
    live: Live,
    /// This keeps the sandbox from being paused before the answer has passed.
    _guard: Option<UseGuard>,
}

impl UseGuard {
    /// Returns a gate for this use. The sandbox counts as busy for as long as the gate exists.
    pub fn gate(&self) -> OutputGate {
        self.gate_holding(Some(self.clone()))
    }

    /// Returns a gate that does not make the sandbox count as busy.
    pub fn detached_gate(&self) -> OutputGate {
        self.gate_holding(None)
    }

    fn gate_holding(&self, guard: Option<UseGuard>) -> OutputGate {
        OutputGate(Some(KeptGate { handle: self.handle.clone(), live: self.live.clone(), _guard: guard }))
    }
}

impl OutputGate {
    /// Returns whether everything that the sandbox has sent so far may reach the caller at once.
    pub fn is_open(&self) -> bool {
        let Some(gate) = &self.0 else { return true };
        match gate.durable() {
            Durable::Files if gate.live.sandbox.has_old_guest() => false,
            Durable::Files => gate.live.files.has_committed(gate.live.sandbox.change_notices()),
            Durable::Memory => false,
            Durable::None => true,
        }
    }

    /// Waits until everything that the sandbox has sent so far may reach the caller. After an error, it must not.
    pub async fn pass(&self) -> Result<()> {
        match &self.0 {
            // The box keeps the futures of calls that need no commit small.
            Some(gate) if !self.is_open() => Box::pin(gate.save()).await.map_err(withheld),
            _ => Ok(()),
        }
    }

    /// Commits the sandbox's files again and again, for a stream whose pieces are passed on as they come. This returns
    /// only if a commit fails, and is cancel safe.
    pub async fn commit_continually(&self) -> Error {
        let Some(gate) = &self.0 else { return std::future::pending().await };
        sleep(STREAM_COMMIT_INTERVAL).await;
        let Err(error) = Box::pin(gate.commit_continually()).await;
        // A suspend has saved the files, and has cut this commit off. The stream itself then ends with that cause.
        if gate.live.sandbox.was_retired() {
            return std::future::pending().await;
        }
        withheld(error)
    }
}

/// Returns the error for the caller. It is never one that would have the request forwarded, and so run again.
fn withheld(error: Error) -> Error {
    Code::Unavailable.because(format!("the sandbox's work could not be saved, so it may be lost: {error}"))
}

impl KeptGate {
    fn durable(&self) -> Durable {
        self.handle.shared.lock().record.spec.settings.durable
    }

    async fn save(&self) -> Result<()> {
        let save = async {
            match self.durable() {
                Durable::Files => self.commit_files(self.live.sandbox.change_notices()).await,
                Durable::Memory => self.ask_actor(Save::Memory).await,
                Durable::None => Ok(()),
            }
        };
        timeout(GATE_TIMEOUT, save)
            .await
            .map_err(|_| Code::Unavailable.because("that took more than 10 minutes"))??;
        failpoint::reach("gate-passed").await
    }

    async fn commit_continually(&self) -> Result<Infallible> {
        loop {
            let began = Instant::now();
            let is_running = self.handle.recorded_state() == RecordedState::Running && self.live.sandbox.is_alive();
            match self.durable() {
                Durable::Files if is_running => self.commit_files(ALL_NOTICES).await?,
                // Committed files that are newer than the saved memory would make that memory useless.
                Durable::Memory if is_running && self.may_have_changed().await? => self.ask_actor(Save::Memory).await?,
                _ => {}
            }
            let pace = if self.live.sandbox.has_old_guest() { OLD_GUEST_PACE } else { 1 };
            sleep(STREAM_COMMIT_INTERVAL.max(began.elapsed() * pace)).await;
        }
    }

    async fn may_have_changed(&self) -> Result<bool> {
        Ok(self.live.sandbox.has_old_guest() || self.live.files.fetch_detached().await?)
    }

    /// Commits the changes that the guest's first `notices` stand for.
    async fn commit_files(&self, notices: u64) -> Result<()> {
        if self.live.sandbox.has_old_guest() {
            // Such a guest cannot tell what has changed, so only a new snapshot of all files will do.
            return self.ask_actor(Save::Files { through: ALL_DELTAS }).await;
        }
        let files = self.live.files.clone();
        match files.commit_detached(notices).await? {
            Remainder::Nothing => {}
            Remainder::Fold => self.ask_actor_without_waiting(Save::Files { through: files.last_number() }),
            Remainder::Snapshot(through) => self.ask_actor(Save::Files { through }).await?,
        }
        Ok(())
    }

    async fn ask_actor(&self, save: Save) -> Result<()> {
        self.handle.ask(|reply| Command::Save { save, epoch: self.live.files.epoch, reply }).await
    }

    fn ask_actor_without_waiting(&self, save: Save) {
        let (reply, _unread) = tokio::sync::oneshot::channel();
        let _ = self.handle.commands.try_send(Command::Save { save, epoch: self.live.files.epoch, reply });
    }
}
