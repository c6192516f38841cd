//! The changes of state that need no snapshot: going live, draining, pausing, resuming, dying and ending.

use std::time::Duration;

use hearth_db::{RecordedState, SandboxRecord};
use hearth_model::clock;
use hearth_pool::{EndReason, StartKind, Work};
use tokio::time::{Instant, timeout_at};

use super::SandboxActor;
use crate::error::{Code, ForwardTarget, Result};
use crate::sandboxes::state::{Live, SandboxState};
use crate::sandboxes::timers::Event;

/// How long requests in flight may take to finish, before a pause or a suspend that a user asked for.
pub(super) const DRAIN_TIMEOUT: Duration = Duration::from_secs(5);

impl SandboxActor {
    /// Takes charge of a sandbox's processes. `record` must be in the database already, and says whether the sandbox is
    /// running or paused.
    pub fn go_live(&self, live: Live, record: SandboxRecord) {
        live.sandbox.mark_kept();
        live.memory.measure(&live.sandbox);
        let handle = self.handle.clone();
        live.sandbox.follow_exits(move |hint| handle.on_program_exit(hint));
        let state = if record.state == RecordedState::Paused {
            live.sandbox.freeze();
            SandboxState::Paused(live)
        } else {
            SandboxState::Running(live)
        };

        let mut shared = self.handle.shared.lock();
        shared.record = record;
        shared.set_state(state);
        // The snapshot may hold background commands. They count as running until the guest says that there are none.
        shared.commands_started += 1;
        shared.apply(Event::BackgroundCommands { are_running: true });
        drop(shared);
        self.handle.announce_change();
    }

    /// Resumes or wakes the sandbox if it is not running, and returns which of those it took.
    pub(super) async fn ensure_running(&mut self) -> Result<StartKind> {
        self.check_for_death().await?;
        if self.handle.has_left() {
            return Err(ForwardTarget::Sandbox(self.handle.id.clone()).into());
        }
        let Some(live) = self.live() else { return self.wake(None).await };
        if self.handle.recorded_state() == RecordedState::Running {
            return Ok(StartKind::Reuse);
        }

        live.sandbox.thaw();
        let mut shared = self.handle.shared.lock();
        shared.record.start = StartKind::Resume.as_str().into();
        shared.set_state(SandboxState::Running(live));
        drop(shared);
        self.handle.announce_change();
        Ok(StartKind::Resume)
    }

    /// Admits no more requests, and gives those in flight a moment to finish.
    pub(super) async fn drain(&mut self) {
        self.drain_within(DRAIN_TIMEOUT).await;
    }

    /// Admits no more requests, and returns whether those in flight have finished within `timeout`.
    pub(super) async fn drain_within(&mut self, timeout: Duration) -> bool {
        self.handle.shared.lock().stop_admitting();
        // Requests in a paused sandbox cannot finish, so there is no point in waiting for them.
        if self.handle.recorded_state() != RecordedState::Running {
            return true;
        }
        let deadline = Instant::now() + timeout;
        while self.handle.shared.lock().activity.uses > 0 {
            // A request may be waiting at the gate for this actor.
            self.save_for_gates().await;
            if timeout_at(deadline, self.handle.changed.notified()).await.is_err() {
                return self.handle.shared.lock().activity.uses == 0;
            }
        }
        true
    }

    /// Freezes a sandbox that is draining. In any other state, this does nothing.
    pub(super) async fn pause(&self) {
        let live = match self.handle.shared.lock().state() {
            SandboxState::Draining(live) => live.clone(),
            _ => return,
        };
        self.report_interrupted_work("paused").await;
        live.sandbox.pause().await;
        self.handle.shared.lock().set_state(SandboxState::Paused(live));
        self.handle.announce_change();
        self.try_write_record().await;
    }

    /// Logs that the sandbox is being paused or suspended in the middle of its own work, if it is.
    pub(super) async fn report_interrupted_work(&self, how: &str) {
        let (work, is_within_limit, goes_on) = {
            let shared = self.handle.shared.lock();
            (shared.activity.work, shared.activity.is_working(clock::now()), shared.notices.was_working)
        };
        if work == Work::Working && !goes_on {
            let advice = if is_within_limit { "" } else { "; raise `background`, or queue the work" };
            let message = format!("the sandbox's work was cut short: it is {how} until its next use{advice}");
            self.warn(&message).await;
        }
    }

    /// Destroys the sandbox's processes, gives its memory back, and goes to `next`.
    pub(super) async fn end_processes(&self, next: SandboxState) {
        self.handle.shared.lock().stop_admitting();
        let live = self.live();
        if let Some(live) = &live {
            live.sandbox.destroy().await;
            live.files.close().await;
        }
        let mut shared = self.handle.shared.lock();
        shared.set_state(next);
        let version = shared.version.take();
        drop(shared);
        // Dropping these takes other locks, so it must not happen under the handle's.
        drop((live, version));
    }

    /// Handles a death that the actor's loop has not seen yet, and returns whether there was one. It fails if
    /// the sandbox has ended because the server is stopping.
    pub(super) async fn check_for_death(&self) -> Result<bool> {
        let Some(live) = self.live().filter(|live| !live.sandbox.is_alive()) else { return Ok(false) };
        let reason = live.sandbox.ended().await;
        // A closing host leaves its kept sandboxes for the next server to adopt, so their records must stand.
        if self.services.host.is_closing() {
            return Err(Code::Unavailable.because("the server is stopping"));
        }
        self.on_death(&reason).await;
        Ok(true)
    }

    /// Records that the sandbox has died.
    pub(super) async fn on_death(&self, reason: &EndReason) {
        self.warn(&format!("{reason}. Its next use goes back to what was last saved")).await;
        self.end_processes(SandboxState::Failed(reason.to_string())).await;
        self.try_write_record().await;
    }

    pub(super) async fn delete(&self) -> Result<()> {
        self.services.db.remove_sandbox(&self.handle.record()).await?;
        // The name of a deleted session is free at once, without waiting for its processes to end.
        self.leave_table();
        self.clean_up(SandboxState::Deleted).await;
        self.services.storage.collect_soon();
        Ok(())
    }

    /// Removes every trace of the sandbox from this host, and goes to `last`, which ends the actor.
    pub(super) async fn clean_up(&self, last: SandboxState) {
        self.end_processes(last).await;
        self.services.egress.forget_sandbox(&self.handle.id);
        // This comes last, because the same sandbox can be given a new actor as soon as it is out of the table.
        self.leave_table();
    }

    fn leave_table(&self) {
        let record = self.handle.record();
        self.sandboxes.table.lock().remove(&record);
    }

    /// Writes the record after a change that is not worth failing for, such as a pause. A loss that is
    /// not written here is written before the next wake, or found by the next server.
    pub(super) async fn try_write_record(&self) {
        if let Err(error) = self.services.db.update_sandbox(&self.handle.record()).await
            && !self.was_removed_by_other_host().await
        {
            tracing::warn!(sandbox = self.handle.id, "a sandbox's state was not recorded: {error}");
        }
    }

    pub(super) async fn write_record_if_stale(&self) {
        let is_stale = std::mem::take(&mut self.handle.shared.lock().is_record_stale);
        if is_stale {
            self.try_write_record().await;
        }
    }
}
