//! Moves a sandbox to another host. It is suspended here, given away in the database, and woken there from the store.

use std::time::Duration;

use hearth_db::{RecordedState, SandboxRecord, SnapshotRecord, WakesFrom};
use hearth_runtime::Fingerprint;

use super::SandboxActor;
use crate::error::{Code, ForwardTarget, Result};
use crate::sandboxes::state::SandboxState;
use crate::storage::About;

impl SandboxActor {
    /// Carries out `Change::Move`.
    pub(super) async fn move_away(&mut self, timeout: Option<Duration>) -> Result<()> {
        let Some(cluster) = self.services.cluster.clone() else { return Ok(()) };
        let has_drained = self.drain_within(timeout.unwrap_or_default()).await;
        if !has_drained && timeout.is_some() {
            self.handle.shared.lock().admit_again();
            return Err(Code::Conflict.because("the sandbox is busy"));
        }
        let is_running = self.handle.recorded_state() == RecordedState::Running;
        let is_working = is_running && self.handle.shared.lock().activity.has_background_commands;
        self.handle.note_interrupted_work();
        self.suspend().await?;

        let mut record = self.handle.record();
        record.notices.was_working |= is_working;
        let required = self.required_host(&record).await?;
        // The sandbox arrives suspended, so it needs no memory yet.
        let memory_needed = 0;
        // Even if no host can restore the sandbox's memory, it needs an owner, for its timers and its files.
        let new_owner = cluster
            .host_for_sandbox(required.as_ref(), memory_needed)
            .or_else(|| cluster.host_for_sandbox(None, memory_needed));
        let new_owner = new_owner.ok_or_else(|| Code::Conflict.because("no other host takes work"))?;
        self.give_to(&new_owner, &record).await
    }

    /// Returns the kind of host that can restore the sandbox's memory, or `None` if any host will do.
    async fn required_host(&self, record: &SandboxRecord) -> Result<Option<Fingerprint>> {
        let Some(snapshot) = &record.snapshot else { return Ok(None) };
        if record.wakes_from != WakesFrom::Memory {
            return Ok(None);
        }
        match self.services.storage.about(&snapshot.object).await {
            Ok(about) => Ok(About::fingerprint(&about)),
            Err(error @ hearth_store::Error::Io(_)) => Err(error.into()),
            // A damaged snapshot is equally useless on every host.
            Err(_) => Ok(None),
        }
    }

    /// Before a wake, gives the sandbox to another host if this one cannot restore it, lacks `bytes` of memory for it,
    /// or is draining. It then fails with a [`ForwardTarget`], so that the request follows the sandbox. The sandbox
    /// stays if this host has its image cached, or if no other host is suitable.
    pub(super) async fn move_if_better_elsewhere(&self, snapshot: &SnapshotRecord, bytes: u64) -> Result<()> {
        let services = &self.services;
        let Some(cluster) = &services.cluster else { return Ok(()) };
        // A wake from an image on this host's disk is faster than any move.
        if services.storage.has_image(&snapshot.object.id) {
            return Ok(());
        }
        let record = self.handle.record();
        let (used, limit) = services.host.memory();
        let Some(required) = self.required_host(&record).await? else { return Ok(()) };

        // The toolkit does not matter, because any host can fetch that from the store.
        let here = Fingerprint { build: required.build.clone(), ..services.host.runtime().fingerprint().clone() };
        let new_owner = if required.mismatch(&here).is_some() {
            // This host cannot restore the sandbox at all, so another will do even if it has no memory free.
            cluster.host_for_sandbox(Some(&required), 0)
        } else if used + bytes > limit || cluster.is_draining() {
            cluster.host_for_sandbox(Some(&required), bytes)
        } else {
            None
        };
        let Some(new_owner) = new_owner else { return Ok(()) };
        self.give_to(&new_owner, &record).await?;
        Err(ForwardTarget::Sandbox(record.id).into())
    }

    /// Gives a sandbox that is not live to another host.
    ///
    /// This actor ends even if the hand-over fails, because a failed query may still have been committed. If the
    /// sandbox turns out to be this host's after all, it gets a new actor.
    async fn give_to(&self, new_owner: &str, record: &SandboxRecord) -> Result<()> {
        let db = &self.services.db;
        db.update_sandbox(record).await?;
        let outcome = db.hand_over(&record.id, new_owner).await;
        self.handle.mark_leaving();
        if let Some(snapshot) = &record.snapshot {
            self.services.storage.forget_image(&snapshot.object.id).await;
        }
        self.clean_up(SandboxState::Gone).await;

        // The new owner may also have handed the sandbox straight back.
        if outcome.is_err() || db.sandbox_owner(&record.id).await?.is_some_and(|recorded| recorded.owner == db.node) {
            self.sandboxes.reconcile().await?;
        }
        Ok(outcome?)
    }

    /// Carries out `Change::CatchUp`. A commit whose answer was lost may have given the sandbox a newer snapshot, so
    /// that is read back before the record is written again.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let db = &self.services.db;
        if let Some(recorded) = db.sandbox(&self.handle.id).await?
            && recorded.owner == db.node
        {
            let mut shared = self.handle.shared.lock();
            shared.record.snapshot = recorded.snapshot;
            shared.record.wakes_from = recorded.wakes_from;
            shared.record.saved_delta = recorded.saved_delta;
            shared.is_record_stale = true;
        }
        Ok(())
    }
}
