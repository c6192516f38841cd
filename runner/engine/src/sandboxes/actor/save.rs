//! Saves a sandbox: checkpoints, suspends, named snapshots, and what the gate cannot commit by itself.
//!
//! Each takes two steps. `capture` gets the sandbox as of one instant. Storing then copies the pages that have changed
//! into the store, and commits the snapshot to the database.

use hearth_db::{RecordedState, Retention, SandboxRecord, SnapshotKind, SnapshotRecord, WakesFrom};
use hearth_model::clock;
use hearth_model::config::Durable;
use hearth_pool::CHANGES;
use hearth_store::{ObjectRef, Written};

use super::SandboxActor;
use super::capture::{Capture, Purpose};
use crate::error::{Code, Error, Result};
use crate::failpoint;
use crate::sandboxes::handle::{Command, Save};
use crate::sandboxes::state::{Live, SandboxState};
use crate::sandboxes::timers::{Action, Event};
use crate::storage::{Content, SAVED_FILES};

impl SandboxActor {
    /// Stores a capture, and commits the snapshot and `record` in one transaction. `record` then becomes the handle's
    /// record. If the capture is a restore point, the sandbox wakes from it in future.
    pub(super) async fn store(
        &self,
        capture: &Capture,
        mut record: SandboxRecord,
        retention: Retention,
        name: Option<String>,
    ) -> Result<SnapshotRecord> {
        let services = &self.services;
        if capture.source.is_some() {
            hearth_runtime::image::repair(&capture.image).await.map_err(|error| Code::Unavailable.because(error))?;
        }
        let content = self.content_of(capture, &record).await?;
        let parent_id = previous_snapshot(&record).map(|previous| previous.object.id.clone());

        let org = record.org.clone();
        let kind = capture.kind;
        let restore_point = capture.source.as_ref().filter(|source| source.is_restore_point);
        let commit = async move |[written]: [Written; 1]| {
            let snapshot = SnapshotRecord {
                object: written.object.clone(),
                org: record.org.clone(),
                sandbox: record.id.clone(),
                kind,
                name,
                retention,
                parent: parent_id,
                spec: record.spec.clone(),
                logical_bytes: written.logical_bytes as i64,
                stored_bytes: written.stored_bytes as i64,
                created_at: clock::now(),
            };
            if let Some(source) = restore_point {
                record.snapshot = Some(snapshot.clone());
                record.wakes_from = if kind == SnapshotKind::Full { WakesFrom::Memory } else { WakesFrom::Files };
                record.saved_delta = source.files.as_ref().map_or(record.saved_delta, |point| point.number);
            }
            services.db.add_snapshot(&snapshot, &written, &record).await?;
            Ok((snapshot, record))
        };
        let (snapshot, record) = services.storage.add(&org, [content], commit).await?;
        // After the commit nothing may fail any more, but the server can still crash.
        let _ = failpoint::reach("save-committed").await;

        self.handle.shared.lock().record = record;
        if let Some(source) = restore_point {
            if let Some(point) = &source.files {
                source.live.files.on_saved(point);
            }
            if kind == SnapshotKind::Full {
                self.handle.apply(Event::Saved { taken_at: source.taken_at });
            }
        }
        services.storage.collect_soon();
        Ok(snapshot)
    }

    /// Writes the capture's change log into its folder, and chooses the objects that it shares pages with.
    async fn content_of<'a>(&self, capture: &'a Capture, record: &SandboxRecord) -> Result<Content<'a>> {
        let mut content = Content::new("snap", &capture.image, capture.about.clone());
        let previous = previous_snapshot(record);
        if let Some(source) = &capture.source
            && let Some(point) = &source.files
        {
            source.live.files.write(point, &capture.image.join(CHANGES)).await?;
            content.appended_file = point.continues_snapshot.then_some(CHANGES);
        }
        content.parent = previous.map(|previous| previous.object.clone());
        match previous {
            None => content.parent = self.base_snapshot_object().await?,
            Some(previous) if previous.kind == SnapshotKind::Disk && capture.kind == SnapshotKind::Full => {
                content.other_parent = self.base_snapshot_object().await?;
            }
            Some(_) => {}
        }
        Ok(content)
    }

    /// Returns the function's base snapshot, which a session's first snapshot shares most of its pages with.
    async fn base_snapshot_object(&self) -> Result<Option<ObjectRef>> {
        match self.sandboxes.version_of(&self.handle).await? {
            Some(version) => Ok(version.base_object().await),
            None => Ok(None),
        }
    }

    /// Stores a capture that copies are likely to be restored from soon.
    pub(super) async fn store_and_cache(
        &self,
        capture: Capture,
        retention: Retention,
        name: Option<String>,
    ) -> Result<SnapshotRecord> {
        let snapshot = self.store(&capture, self.handle.record(), retention, name).await?;
        // Only a new, full capture can be restored from its folder.
        if capture.kind == SnapshotKind::Full && capture.source.is_some() {
            self.services.storage.keep_image(&snapshot.object.id, capture.image, capture.about).await;
        }
        Ok(snapshot)
    }

    /// Saves the sandbox, and lets it run on.
    pub(super) async fn checkpoint(&self) -> Result<()> {
        self.save_and_continue(Purpose::Snapshot(SnapshotKind::Full)).await
    }

    async fn save_and_continue(&self, purpose: Purpose) -> Result<()> {
        let capture = self.capture_and_continue(purpose).await?;
        self.store(&capture, self.handle.record(), Retention::Automatic, None).await?;
        Ok(())
    }

    /// Saves a sandbox that a user has asked to pause. If that fails, it is paused all the same, and saved later.
    pub(super) async fn save_before_pause(&self) {
        let needs_save = {
            let shared = self.handle.shared.lock();
            shared.record.spec.settings.durable != Durable::None && shared.activity.has_unsaved_activity()
        };
        if needs_save && self.handle.recorded_state() == RecordedState::Running {
            let outcome = self.checkpoint().await;
            self.retry_later_if_failed(Action::Checkpoint, outcome).await;
            self.handle.shared.lock().stop_admitting();
        }
    }

    /// Serves all gates that are waiting, with one snapshot. That is captured after each of them has asked.
    pub(super) async fn save_for_gates(&mut self) {
        let requests = self.take_matching(|command| match command {
            Command::Save { save, epoch, reply } => Ok((save, epoch, reply)),
            other => Err(other),
        });
        let record = self.handle.record();
        let mut purpose = Purpose::Commit;
        let mut waiting = Vec::new();
        for (save, epoch, reply) in requests {
            let is_same_epoch = epoch == record.epoch;
            let is_saved = match save {
                _ if is_same_epoch && record.state == RecordedState::Suspended => true,
                Save::Files { through } => is_same_epoch && through <= record.saved_delta,
                Save::Memory => false,
            };
            if is_saved {
                let _ = reply.send(Ok(()));
            } else if !is_same_epoch {
                let _ = reply.send(Err(Code::Unavailable.because("the sandbox has ended")));
            } else {
                if let Save::Memory = save {
                    purpose = Purpose::Snapshot(SnapshotKind::Full);
                }
                waiting.push(reply);
            }
        }
        if !waiting.is_empty() {
            let outcome = self.save_and_continue(purpose).await;
            for reply in waiting {
                let _ = reply.send(outcome.clone());
            }
        }
    }

    /// Saves the sandbox and ends its processes. Call this only once it has stopped admitting requests. A sandbox that
    /// is not live is left alone. After a failure the sandbox is as it was before, and admits requests again.
    pub(super) async fn suspend(&self) -> Result<()> {
        let Some(live) = self.live() else { return Ok(()) };
        match self.save_as_suspended(&live).await {
            Ok((capture, snapshot)) => {
                self.report_interrupted_work("suspended").await;
                // The processes end first, so that a microVM's changed pages can go into the memory file that it ran
                // from.
                let Capture { image, about, source, .. } = capture;
                drop((live, source));
                self.end_processes(SandboxState::Suspended).await;
                self.services.storage.keep_image(&snapshot.object.id, image, about).await;
                Ok(())
            }
            Err(error) => {
                self.continue_after_capture(&live).await;
                let mut shared = self.handle.shared.lock();
                // The database may have recorded the suspend after all, and then refuses deltas until it is corrected.
                shared.is_record_stale = true;
                shared.admit_again();
                Err(error.context("the sandbox was not suspended"))
            }
        }
    }

    /// Captures and freezes the sandbox, and commits it as suspended. Its processes are left for the caller to end.
    async fn save_as_suspended(&self, live: &Live) -> Result<(Capture, SnapshotRecord)> {
        let capture =
            self.capture(live, Purpose::Snapshot(SnapshotKind::Full), &self.handle.record().spec.toolkit).await?;
        live.sandbox.freeze();
        let record = SandboxRecord { state: RecordedState::Suspended, ..self.handle.record() };
        let snapshot = self.store(&capture, record, Retention::Automatic, None).await?;
        Ok((capture, snapshot))
    }

    /// Returns the last snapshot, if the sandbox is suspended on it and it holds all that `kind` needs. A copy can then
    /// be made without waking the sandbox.
    pub(super) fn up_to_date_snapshot(&self, kind: SnapshotKind) -> Option<SnapshotRecord> {
        let record = self.handle.record();
        let holds_enough = kind == SnapshotKind::Disk || record.wakes_from == WakesFrom::Memory;
        if record.state == RecordedState::Suspended && holds_enough { record.snapshot } else { None }
    }

    /// Takes a snapshot that is kept until the user deletes it.
    pub(super) async fn take_named_snapshot(
        &mut self,
        kind: SnapshotKind,
        name: Option<String>,
    ) -> Result<SnapshotRecord> {
        let org = self.handle.record().org;
        self.services.check_storage(&org).await?;
        if let Some(name) = &name
            && self.services.db.snapshot(&org, name).await?.is_some()
        {
            return Err(Code::Conflict
                .because(format!("a snapshot is named {name:?} already; delete it, or choose another name")));
        }
        let capture = match self.up_to_date_snapshot(kind) {
            Some(snapshot) => self.copy_of(&snapshot, kind).await?,
            None => self.wake_and_capture(kind).await?,
        };
        self.store_and_cache(capture, Retention::Named, name).await
    }

    /// Fetches a stored snapshot as a capture of this `kind`, so that it can be stored again without a wake.
    async fn copy_of(&self, snapshot: &SnapshotRecord, kind: SnapshotKind) -> Result<Capture> {
        let is_wanted = |file: &str| kind == SnapshotKind::Full || SAVED_FILES.contains(&file);
        let fetched = self.services.storage.fetch_some(&snapshot.object, is_wanted).await;
        let (image, about) = fetched.map_err(|error| fetch_error(snapshot, error))?;
        Ok(Capture { image, kind, about, source: None })
    }
}

/// Returns the snapshot that the sandbox's next one may share pages with. A salvage is the way out of a snapshot that may
/// be damaged, so nothing new may depend on that snapshot.
fn previous_snapshot(record: &SandboxRecord) -> Option<&SnapshotRecord> {
    record.snapshot.as_ref().filter(|_| record.wakes_from != WakesFrom::Salvage)
}

/// Explains why a snapshot could not be fetched. A store that is down does not mean that the snapshot is bad.
pub(super) fn fetch_error(snapshot: &SnapshotRecord, error: hearth_store::Error) -> Error {
    match error {
        hearth_store::Error::Io(_) => error.into(),
        _ => unusable_error(snapshot, error),
    }
}

pub(super) fn unusable_error(snapshot: &SnapshotRecord, cause: impl std::fmt::Display) -> Error {
    Code::SnapshotUnusable.because(format!(
        "the snapshot {} cannot be restored here: {cause}. It is kept, for a server like the one that saved it; a resume \
         or a fork of the kind `disk` starts afresh on its files",
        snapshot.object.id
    ))
}
