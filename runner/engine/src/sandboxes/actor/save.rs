//! Saves a sandbox: checkpoints, suspends and named snapshots.
//!
//! Each takes two steps. A capture writes the halted sandbox to a scratch folder. Storing then copies the pages that
//! have changed into the store, and commits the snapshot to the database.

use hearth_db::{RecordedState, Retention, SandboxRecord, SnapshotKind, SnapshotRecord, WakesFrom};
use hearth_model::clock;
use hearth_pool::{FILES, Sandbox};
use hearth_store::{ObjectRef, Written};
use serde_json::{Value, json};

use super::SandboxActor;
use crate::error::{Code, Error, Result};
use crate::failpoint;
use crate::sandboxes::state::SandboxState;
use crate::sandboxes::timers::Event;
use crate::storage::{About, Content, Scratch};

/// How many captures are tried of a sandbox that keeps dying during them.
const MAX_CAPTURES: usize = 4;

/// A sandbox as of one instant, which is not in the store yet.
pub(super) struct Capture {
    image: Scratch,
    kind: SnapshotKind,
    /// Describes the host that took the capture, so that another can tell whether it can restore it.
    about: Value,
    /// This is `None` for a copy of a snapshot that is stored already.
    taken_at: Option<i64>,
}

impl Capture {
    /// Returns when the capture was taken, if it is the one that the sandbox should wake from in future. That needs a
    /// new capture which includes the memory.
    fn restore_point(&self) -> Option<i64> {
        self.taken_at.filter(|_| self.kind == SnapshotKind::Full)
    }
}

impl SandboxActor {
    /// Captures a sandbox that runs on `toolkit`. The sandbox is left halted, even after a failure, so the caller must
    /// either call `continue_after_capture` or destroy it.
    pub(super) async fn capture(&self, sandbox: &Sandbox, kind: SnapshotKind, toolkit: &str) -> Result<Capture> {
        let _permit = self.sandboxes.captures.acquire(&self.handle.record().org).await;
        let image = self.services.storage.scratch_folder()?;
        let unavailable = |cause| Code::Unavailable.because(cause);

        // The guest does the halting, so it must not be frozen.
        sandbox.thaw();
        let taken_at = clock::now();
        sandbox.halt().await.map_err(unavailable)?;
        failpoint::reach("capture-halted").await?;
        sandbox.save_files(&image).await.map_err(unavailable)?;
        failpoint::reach("capture-files-saved").await?;
        if kind == SnapshotKind::Full {
            sandbox.save_memory(&image).await.map_err(unavailable)?;
        }
        failpoint::reach("capture-done").await?;

        let about = json!(About::new(&self.services.host, toolkit, sandbox.guest_version()));
        Ok(Capture { image, kind, about, taken_at: Some(taken_at) })
    }

    /// Puts a halted sandbox back as it was: running, or paused.
    async fn continue_after_capture(&self, sandbox: &Sandbox) {
        sandbox.thaw();
        sandbox.proceed().await;
        if self.handle.recorded_state() == RecordedState::Paused {
            sandbox.freeze();
        }
    }

    async fn capture_and_continue(&self, kind: SnapshotKind) -> Result<Capture> {
        let live = self.live().ok_or_else(|| Code::Unavailable.because("the sandbox has ended"))?;
        let capture = self.capture(&live.sandbox, kind, &self.handle.record().spec.toolkit).await;
        self.continue_after_capture(&live.sandbox).await;
        capture
    }

    /// Captures the sandbox, and wakes it first if need be. If it dies meanwhile, it is woken and captured again.
    pub(super) async fn wake_and_capture(&mut self, kind: SnapshotKind) -> Result<Capture> {
        for _ in 0..MAX_CAPTURES {
            self.check_for_death().await?;
            if self.live().is_none() {
                self.wake(None).await?;
            }
            let outcome = self.capture_and_continue(kind).await;
            if outcome.is_ok() || !self.check_for_death().await? {
                return outcome;
            }
        }
        Err(Code::Conflict.because(format!("the sandbox died and was replaced during each of {MAX_CAPTURES} captures")))
    }

    /// Stores a capture, and commits the snapshot and `record` in one transaction. `record` then becomes the handle's
    /// record. If the capture is new and has the memory, the sandbox wakes from it in future.
    pub(super) async fn store(
        &self,
        capture: &Capture,
        mut record: SandboxRecord,
        retention: Retention,
        name: Option<String>,
    ) -> Result<SnapshotRecord> {
        let services = &self.services;
        // A salvage is the way out of a snapshot that may be damaged, so nothing new may depend on that snapshot.
        let previous = match &record.snapshot {
            Some(snapshot) if record.wakes_from != WakesFrom::Salvage => Some(snapshot.object.clone()),
            _ => None,
        };
        let parent_id = previous.as_ref().map(|previous| previous.id.clone());
        let shares_pages_with = previous.or(self.base_snapshot_object().await?);
        let content =
            Content { parent: shares_pages_with, ..Content::new("snap", &capture.image, capture.about.clone()) };

        let org = record.org.clone();
        let kind = capture.kind;
        let restore_point = capture.restore_point();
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
            if restore_point.is_some() {
                record.snapshot = Some(snapshot.clone());
                record.wakes_from = WakesFrom::Memory;
            }
            services.db.add_snapshot(&snapshot, &written, &record).await?;
            Ok((snapshot, record))
        };
        let (snapshot, record) = services.storage.add(&org, [content], commit).await?;
        // After the commit nothing may fail any more, but the server can still crash.
        let _ = failpoint::reach("save-committed").await;

        self.handle.shared.lock().record = record;
        if let Some(taken_at) = restore_point {
            self.handle.apply(Event::Saved { taken_at });
        }
        services.storage.collect_soon();
        Ok(snapshot)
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
        self.cache_image(capture, &snapshot).await;
        Ok(snapshot)
    }

    /// Keeps the files of a new, full capture on the disk, so that a restore need not fetch them from the store. Any
    /// other capture is dropped.
    async fn cache_image(&self, capture: Capture, snapshot: &SnapshotRecord) {
        if capture.restore_point().is_some() {
            self.services.storage.keep_image(&snapshot.object.id, capture.image, capture.about).await;
        }
    }

    /// Saves the sandbox, and lets it run on.
    pub(super) async fn checkpoint(&self) -> Result<()> {
        let capture = self.capture_and_continue(SnapshotKind::Full).await?;
        self.store(&capture, self.handle.record(), Retention::Automatic, None).await?;
        Ok(())
    }

    /// Saves the sandbox and ends its processes. Call this only once it has stopped admitting requests. A sandbox that
    /// is not live is left alone. After a failure the sandbox is as it was before, and admits requests again.
    pub(super) async fn suspend(&self) -> Result<()> {
        let Some(sandbox) = self.live().map(|live| live.sandbox) else { return Ok(()) };
        match self.save_as_suspended(&sandbox).await {
            Ok((capture, snapshot)) => {
                // The processes end first, so that a microVM's changed pages can go into the memory file that it ran
                // from.
                self.end_processes(SandboxState::Suspended).await;
                self.cache_image(capture, &snapshot).await;
                Ok(())
            }
            Err(error) => {
                self.continue_after_capture(&sandbox).await;
                self.handle.shared.lock().admit_again();
                Err(error.context("the sandbox was not suspended"))
            }
        }
    }

    /// Captures and freezes the sandbox, and commits it as suspended. Its processes are left for the caller to end.
    async fn save_as_suspended(&self, sandbox: &Sandbox) -> Result<(Capture, SnapshotRecord)> {
        let capture = self.capture(sandbox, SnapshotKind::Full, &self.handle.record().spec.toolkit).await?;
        sandbox.freeze();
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
        let is_wanted = |file: &str| kind == SnapshotKind::Full || file == FILES;
        let fetched = self.services.storage.fetch_some(&snapshot.object, is_wanted).await;
        let (image, about) = fetched.map_err(|error| fetch_error(snapshot, error))?;
        Ok(Capture { image, kind, about, taken_at: None })
    }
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
