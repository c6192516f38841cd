//! Gives a sandbox processes again: from its saved memory, from its saved files, from the start, or by adopting those
//! that an earlier server left running.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use futures_util::FutureExt;
use hearth_db::{PendingNotices, RecordedState, Recovery, Retention, SandboxRecord, SnapshotRecord, WakesFrom};
use hearth_model::clock;
use hearth_model::config::Durable;
use hearth_pool::{
    BootReason, CHANGES, EndReason, FILES, LaunchSpec, MemoryLease, Protocol, Sandbox, SandboxName, SavedFiles,
    StartError, StartKind,
};
use hearth_runtime::Instance;

use super::SandboxActor;
use super::save::{fetch_error, unusable_error};
use crate::error::{Code, Result};
use crate::failpoint;
use crate::functions::Version;
use crate::sandboxes::file_log::rows;
use crate::sandboxes::records::{quota_charge, start_kind};
use crate::sandboxes::state::Live;
use crate::storage::{About, SAVED_FILES, Scratch};

// `Hearth-Recovered` has one of these words if it does not name a snapshot.
const NEWEST_FILES: &str = "files";
const NOTHING_SAVED: &str = "none";
const OLD_GUEST_WARNING: &str = "this sandbox's memory is of an older Hearth, so each answer waits until all files are saved; \
    upgrade the session, or suspend the sandbox and resume it with the kind `disk`";

impl SandboxActor {
    /// Wakes a sandbox that is suspended or has failed. `wakes_from` overrides what its record says. If another host is
    /// better placed, the sandbox is given to that host, and this fails with `Error::Forward`.
    ///
    /// The sandbox is recorded as running only once it runs, and before any request has used it. A crash at any point
    /// therefore loses nothing.
    pub(super) async fn wake(&mut self, wakes_from: Option<WakesFrom>) -> Result<StartKind> {
        let mut record = self.handle.record();
        if record.state == RecordedState::Failed {
            self.record_loss_if_missed(&record).await?;
        }
        let failure = record.notices.failure.take();
        let last_delta = self.read_last_saved(&mut record).await?;
        record.wakes_from = wakes_from.unwrap_or(record.wakes_from);
        if let Some(cause) = &failure {
            record.notices = loss_notices(&record, last_delta, cause);
        }

        let recovery = record.notices.last_recovery.clone().filter(|_| failure.is_some());
        let repeats_state = false;
        let start = self.start_as_recorded(record, last_delta, repeats_state).await?;
        if let Some(Recovery { went_back_to, restarted, .. }) = recovery {
            let how = match (went_back_to.as_str(), restarted) {
                (NOTHING_SAVED, _) => "has started afresh, as nothing had been saved".into(),
                (NEWEST_FILES, _) => "has started again on its newest files, without its memory".into(),
                (snapshot, true) => format!("has started again on the files of {snapshot}, without its memory"),
                (snapshot, false) => format!("has gone back to {snapshot}, with its memory"),
            };
            self.warn(&format!("the sandbox {how}")).await;
        }
        Ok(start)
    }

    /// Stores a loss that could not be stored when it happened. The org's subscriptions learn of it only in that way.
    async fn record_loss_if_missed(&self, failed: &SandboxRecord) -> Result<()> {
        let db = &self.services.db;
        if db.sandbox(&failed.id).await?.is_some_and(|stored| stored.state.is_live() && stored.epoch <= failed.epoch) {
            db.update_sandbox(failed).await?;
        }
        Ok(())
    }

    /// Reads into `record` what the database has of the sandbox, and returns the number of its last delta.
    /// The saved memory is of no use if a delta is newer.
    async fn read_last_saved(&self, record: &mut SandboxRecord) -> Result<i64> {
        let db = &self.services.db;
        // The answer to the commit of its last snapshot, upgrade or rollback may have been lost.
        if let Some(stored) = db.sandbox(&record.id).await?.filter(|stored| stored.saved_delta > record.saved_delta) {
            if let Some(snapshot) = &stored.snapshot
                && snapshot.spec.function != record.spec.function
            {
                let own = std::mem::replace(&mut record.spec, snapshot.spec.clone()).settings;
                record.spec.settings.labels = own.labels;
                record.spec.settings.rules = own.rules;
            }
            record.before_upgrade = stored.before_upgrade;
            record.snapshot = stored.snapshot;
            record.wakes_from = stored.wakes_from;
            record.saved_delta = stored.saved_delta;
        }
        let last_delta = db.last_delta(&record.id).await?;
        if last_delta > record.saved_delta && record.wakes_from == WakesFrom::Memory {
            record.wakes_from = WakesFrom::Files;
        }
        Ok(last_delta)
    }

    /// Starts processes on what `record` says and on the deltas up to `last_delta`, commits `record` as running, and goes
    /// live. `repeats_state` means that other processes have gone on from the same memory before.
    pub(super) async fn start_as_recorded(
        &mut self,
        mut record: SandboxRecord,
        last_delta: i64,
        repeats_state: bool,
    ) -> Result<StartKind> {
        // Saved memory can be restored only on the toolkit that saved it. A boot uses the current toolkit.
        let saved_memory = record.snapshot.clone().filter(|_| record.wakes_from == WakesFrom::Memory);
        record.spec.toolkit = self.services.toolkit().to_owned();
        let mut memory_estimate = None;
        if let Some(snapshot) = &saved_memory {
            let bytes = snapshot.logical_bytes.unsigned_abs().min(record.spec.settings.limits.memory_bytes);
            self.move_if_better_elsewhere(snapshot, bytes).await?;
            record.spec.toolkit = snapshot.spec.toolkit.clone();
            memory_estimate = Some(bytes);
        }
        let charge = quota_charge(&record.org, &record.spec.settings);
        let memory = self.services.reserve_memory(charge, memory_estimate).await?;

        let version = self.version_in(&record).await?;
        let (sandbox, start) = match &saved_memory {
            Some(snapshot) => self.restore(&record, snapshot, repeats_state).await?,
            None if record.snapshot.is_some() || last_delta > 0 => {
                (self.boot_on_saved_files(&record, last_delta).await?, StartKind::Boot)
            }
            None => self.start_from_the_beginning(&record).await?,
        };
        mark_running(&mut record, start);
        if let Err(error) = self.commit_wake(&record, last_delta).await {
            sandbox.destroy().await;
            return Err(error);
        }
        {
            let mut shared = self.handle.shared.lock();
            shared.version = version;
            if repeats_state || shared.state().recorded() == RecordedState::Failed {
                shared.notices = record.notices.clone();
            }
        }
        if sandbox.has_old_guest() && record.spec.settings.durable == Durable::Files {
            self.warn(OLD_GUEST_WARNING).await;
        }
        let live = Live::new(&self.services, Arc::new(sandbox), memory, &record, last_delta, saved_memory.is_some());
        self.go_live(live, record);
        Ok(start)
    }

    async fn commit_wake(&self, record: &SandboxRecord, last_delta: i64) -> Result<()> {
        failpoint::reach("wake-restored").await?;
        self.services.db.update_sandbox(record).await?;
        if self.handle.recorded_state() == RecordedState::Failed {
            self.services.db.remove_deltas_after(&record.id, last_delta).await?;
        }
        let _ = failpoint::reach("wake-committed").await;
        Ok(())
    }

    /// Returns the function's version that `record` names, which may not be the one that the sandbox has run so far.
    async fn version_in(&self, record: &SandboxRecord) -> Result<Option<Arc<Version>>> {
        match record.function() {
            Some((function, number)) if record.function() != self.handle.record().function() => {
                Ok(Some(self.sandboxes.functions.version(&function, number).await?))
            }
            _ => self.sandboxes.version_of(&self.handle).await,
        }
    }

    /// Starts a sandbox that died before its first snapshot, as if it were new.
    async fn start_from_the_beginning(&self, record: &SandboxRecord) -> Result<(Sandbox, StartKind)> {
        let (sandbox, origin) = match self.sandboxes.version_of(&self.handle).await? {
            Some(version) => version.start_as(self.next_name()).await?,
            None => {
                let template = self.sandboxes.templates.get(&record.org, &record.spec.release).await?;
                template.start_as(self.next_name(), record.spec.settings.limits).await?
            }
        };
        Ok((sandbox, start_kind(origin)))
    }

    async fn restore(
        &self,
        record: &SandboxRecord,
        snapshot: &SnapshotRecord,
        repeats_state: bool,
    ) -> Result<(Sandbox, StartKind)> {
        let storage = &self.services.storage;
        let host = &self.services.host;
        let image = storage.image(&snapshot.object).await.map_err(|error| fetch_error(snapshot, error))?;
        let guest_version = About::check(&image.about, host, &snapshot.spec.toolkit)
            .map_err(|cause| unusable_error(snapshot, cause))?;
        failpoint::reach("wake-fetched").await?;

        let spec = self.launch_spec(record).await?;
        let is_copy = repeats_state || snapshot.sandbox != record.id;
        match host.wake(&spec, image, guest_version, self.next_name(), is_copy).await {
            Ok(sandbox) if is_copy => Ok((sandbox, StartKind::Restore)),
            Ok(sandbox) => {
                // No other sandbox is likely to want this image, and a microVM's next suspend can reuse its memory
                // file.
                if snapshot.retention != Retention::Named {
                    storage.forget_image(&snapshot.object.id).await;
                }
                Ok((sandbox, StartKind::Wake))
            }
            Err(_) if let Err(disk_full) = storage.check_room() => Err(disk_full),
            Err(StartError::Host(cause)) if !host.is_closing() => {
                // The cached image may be damaged. The next try fetches it from the store, which verifies it.
                storage.forget_image(&snapshot.object.id).await;
                Err(unusable_error(snapshot, cause))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn boot_on_saved_files(&self, record: &SandboxRecord, last_delta: i64) -> Result<Sandbox> {
        let mut spec = self.launch_spec(record).await?;
        if let Some(version) = self.version_in(record).await? {
            spec = version.add_secrets(&spec).await?;
        }
        let (files, folder) = self.read_saved_files(record, last_delta).await?;
        self.boot_on(files, &folder, &spec, BootReason::Continue).await
    }

    /// Reads the files of the sandbox's snapshot, with its deltas up to `last_delta`. Their contents are in the folder
    /// that is also returned.
    pub(super) async fn read_saved_files(
        &self,
        record: &SandboxRecord,
        last_delta: i64,
    ) -> Result<(SavedFiles, Scratch)> {
        let storage = &self.services.storage;
        let unreadable = |cause: &dyn Display| {
            let id = record.snapshot.as_ref().map_or(&record.id, |snapshot| &snapshot.object.id);
            Code::SnapshotUnusable.because(format!("the files of the snapshot {id} cannot be read: {cause}"))
        };
        let folder = match &record.snapshot {
            Some(snapshot) => match storage.fetch_some(&snapshot.object, |file| SAVED_FILES.contains(&file)).await {
                Ok((folder, _about)) => folder,
                Err(error @ hearth_store::Error::Io(_)) => return Err(error.into()),
                Err(error) => return Err(unreadable(&error)),
            },
            None => storage.scratch_folder()?,
        };

        // If the snapshot has no change log, the first of the rows is whole.
        let log = folder.join(CHANGES);
        if last_delta > record.saved_delta {
            rows::append(&self.services.db, &record.id, record.saved_delta + 1..=last_delta, &log).await?;
        }
        let source = if log.exists() { log } else { folder.join(FILES) };
        let files = crate::blocking(move || SavedFiles::read(&source)).await.map_err(|error| unreadable(&error))?;
        Ok((files, folder))
    }

    /// Boots a sandbox on `files`, which it gets through an archive in `folder`.
    pub(super) async fn boot_on(
        &self,
        files: SavedFiles,
        folder: &Path,
        spec: &LaunchSpec,
        reason: BootReason,
    ) -> Result<Sandbox> {
        let archive = folder.join("to-import");
        let path = archive.clone();
        crate::blocking(move || files.write_archive(&path)).await?;
        match self.services.host.boot_on_files(spec, self.next_name(), &archive, reason).await {
            Ok(sandbox) => Ok(sandbox),
            Err(_) if let Err(disk_full) = self.services.storage.check_room() => Err(disk_full),
            // Without a program to blame, the cause lies in the request, such as a `disk` too small for the files.
            Err(StartError::Function { cause, .. }) if spec.protocol == Protocol::None => {
                Err(Code::Invalid.because(cause))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns how to run the sandbox with the limits and the toolkit in its record. It lacks the values of secrets.
    pub(super) async fn launch_spec(&self, record: &SandboxRecord) -> Result<LaunchSpec> {
        let mut spec = match self.version_in(record).await? {
            Some(version) => version.launch_spec().await?.clone(),
            None => self.sandboxes.templates.get(&record.org, &record.spec.release).await?.spec.clone(),
        };
        spec.limits = record.spec.settings.limits;
        if record.spec.toolkit != self.services.toolkit() {
            spec.toolkit = Some(self.services.storage.toolkit(&record.spec.toolkit).await?);
        }
        Ok(spec)
    }

    /// Returns the name of the sandbox's next set of processes. Each set has an epoch of its own.
    fn next_name(&self) -> SandboxName {
        SandboxName { id: self.handle.id.clone(), epoch: self.handle.record().epoch.unsigned_abs() + 1 }
    }

    /// Takes charge of the processes that an earlier server left for `record`, which says that the sandbox is live. If
    /// they are missing or cannot be adopted, the sandbox has failed, which must not keep the server from starting.
    pub async fn adopt(&mut self, mut record: SandboxRecord, instance: Option<Box<dyn Instance>>) -> Result<()> {
        let Some(instance) = instance else {
            self.on_death(&EndReason::Lost("it was gone when the server started".into())).await;
            return Ok(());
        };
        // The epoch is raised before the guest is contacted, so that no two links ever have the same epoch.
        record.epoch += 1;
        self.services.db.update_sandbox(&record).await?;
        self.handle.shared.lock().record = record.clone();
        let last_delta = self.services.db.last_delta(&record.id).await?;

        match self.reconnect(&record, instance).await {
            Ok(sandbox) => {
                let charge = quota_charge(&record.org, &record.spec.settings);
                let memory = MemoryLease::admitted(&self.services.host, charge);
                // The earlier server may have fetched a delta and not committed it, so the guest's log cannot go on.
                let continues_log = false;
                let live = Live::new(&self.services, Arc::new(sandbox), memory, &record, last_delta, continues_log);
                self.go_live(live, record);
            }
            Err(cause) => self.on_death(&EndReason::Lost(cause)).await,
        }
        Ok(())
    }

    /// Connects to the guest of a sandbox that an earlier server left running. The error says why that failed.
    async fn reconnect(
        &self,
        record: &SandboxRecord,
        instance: Box<dyn Instance>,
    ) -> std::result::Result<Sandbox, String> {
        let spec = match self.launch_spec(record).await {
            Ok(spec) => spec,
            Err(error) => {
                if let Err(error) = instance.destroy().await {
                    tracing::warn!(sandbox = record.id, "a sandbox that an earlier server left remains: {error}");
                }
                return Err(error.to_string());
            }
        };
        if !instance.liveness().is_alive() || instance.died().now_or_never().is_some() {
            let _ = instance.destroy().await;
            return Err("it was gone when the server started".into());
        }
        self.services.host.adopt(&spec, instance, record.epoch.unsigned_abs()).await.map_err(|error| error.to_string())
    }
}

/// Changes a record to say that a new set of processes is running.
pub(super) fn mark_running(record: &mut SandboxRecord, start: StartKind) {
    record.epoch += 1;
    record.state = RecordedState::Running;
    record.start = start.as_str().into();
}

/// Returns what callers are to be told of a sandbox that has died of `cause`, and now starts as `record` says.
fn loss_notices(record: &SandboxRecord, last_delta: i64, cause: &str) -> PendingNotices {
    let went_back_to = match &record.snapshot {
        _ if last_delta > record.saved_delta => NEWEST_FILES.into(),
        Some(snapshot) => snapshot.object.id.clone(),
        None => NOTHING_SAVED.into(),
    };
    let restarted = record.snapshot.is_none() || record.wakes_from != WakesFrom::Memory;
    let recovery = Recovery { at: clock::now(), cause: cause.into(), went_back_to: went_back_to.clone(), restarted };
    PendingNotices {
        recovered: Some(went_back_to),
        restarted,
        last_recovery: Some(recovery),
        ..PendingNotices::default()
    }
}
