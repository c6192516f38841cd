//! Gives a sandbox processes again: from its saved memory, from its saved files, from the start, or by adopting those
//! that an earlier server left running.

use std::sync::Arc;

use hearth_db::{PendingNotices, RecordedState, Retention, SandboxRecord, SnapshotKind, SnapshotRecord, WakesFrom};
use hearth_pool::{
    BootReason, EndReason, FILES, LaunchSpec, MemoryLease, Protocol, Sandbox, SandboxName, StartError, StartKind,
};
use hearth_runtime::Instance;

use super::SandboxActor;
use super::save::{fetch_error, unusable_error};
use crate::error::{Code, Result};
use crate::failpoint;
use crate::functions::Version;
use crate::sandboxes::records::{quota_charge, session_spec, start_kind};
use crate::sandboxes::state::Live;
use crate::storage::About;

impl SandboxActor {
    /// Wakes a sandbox that is suspended or has failed. `wakes_from` overrides what its record says. If another host is
    /// better placed, the sandbox is given to that host, and this fails with `Error::Forward`.
    ///
    /// The sandbox is recorded as running only once it runs, and before any request has used it. A crash at any point
    /// therefore loses nothing.
    pub(super) async fn wake(&mut self, wakes_from: Option<WakesFrom>) -> Result<StartKind> {
        let mut record = self.handle.record();
        let had_failed = record.state == RecordedState::Failed;
        if had_failed {
            let last = record.snapshot.as_ref().map_or("none", |snapshot| &snapshot.object.id);
            record.notices = PendingNotices { recovered: Some(last.into()), ..PendingNotices::default() };
        }
        record.wakes_from = wakes_from.unwrap_or(record.wakes_from);

        // Saved memory can be restored only on the toolkit that saved it. A boot uses the current toolkit.
        let mut toolkit = self.services.toolkit().to_owned();
        let mut memory_estimate = None;
        if record.wakes_from == WakesFrom::Memory
            && let Some(snapshot) = &record.snapshot
        {
            let bytes = snapshot.logical_bytes.unsigned_abs().min(record.spec.settings.limits.memory_bytes);
            self.move_if_better_elsewhere(snapshot, bytes).await?;
            toolkit = snapshot.spec.toolkit.clone();
            memory_estimate = Some(bytes);
        }
        record.spec.toolkit = toolkit;
        let charge = quota_charge(&record.org, &record.spec.settings);
        let memory = self.services.reserve_memory(charge, memory_estimate).await?;

        let (sandbox, start) = self.start_processes(&record).await?;
        mark_running(&mut record, start);
        if let Err(error) = self.commit_wake(&record).await {
            sandbox.destroy().await;
            return Err(error);
        }
        if had_failed {
            self.handle.shared.lock().notices = record.notices.clone();
        }
        self.go_live(Live { sandbox: Arc::new(sandbox), memory }, record);
        Ok(start)
    }

    async fn commit_wake(&self, record: &SandboxRecord) -> Result<()> {
        failpoint::reach("wake-restored").await?;
        self.services.db.update_sandbox(record).await?;
        let _ = failpoint::reach("wake-committed").await;
        Ok(())
    }

    /// Restores or boots the sandbox, as its record says.
    async fn start_processes(&self, record: &SandboxRecord) -> Result<(Sandbox, StartKind)> {
        match &record.snapshot {
            Some(snapshot) if record.wakes_from == WakesFrom::Memory => self.restore(record, snapshot).await,
            Some(snapshot) => {
                let mut spec = self.launch_spec(record).await?;
                if let Some(version) = self.sandboxes.version_of(&self.handle).await? {
                    spec = version.add_secrets(&spec).await?;
                }
                Ok((self.boot_on_files(&spec, snapshot, BootReason::Continue).await?, StartKind::Boot))
            }
            None => self.start_from_the_beginning(record).await,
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

    async fn restore(&self, record: &SandboxRecord, snapshot: &SnapshotRecord) -> Result<(Sandbox, StartKind)> {
        let storage = &self.services.storage;
        let host = &self.services.host;
        let image = storage.image(&snapshot.object).await.map_err(|error| fetch_error(snapshot, error))?;
        let guest_version = About::check(&image.about, host, &snapshot.spec.toolkit)
            .map_err(|cause| unusable_error(snapshot, cause))?;
        failpoint::reach("wake-fetched").await?;

        let spec = self.launch_spec(record).await?;
        let is_copy = snapshot.sandbox != record.id;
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
            Err(StartError::Host(cause)) if !host.is_closing() => {
                // The cached image may be damaged. The next try fetches it from the store, which verifies it.
                storage.forget_image(&snapshot.object.id).await;
                Err(unusable_error(snapshot, cause))
            }
            Err(error) => Err(error.into()),
        }
    }

    async fn boot_on_files(&self, spec: &LaunchSpec, snapshot: &SnapshotRecord, reason: BootReason) -> Result<Sandbox> {
        let folder = match self.services.storage.fetch_some(&snapshot.object, |file| file == FILES).await {
            Ok((folder, _about)) => folder,
            Err(error @ hearth_store::Error::Io(_)) => return Err(error.into()),
            Err(error) => {
                let id = &snapshot.object.id;
                return Err(
                    Code::SnapshotUnusable.because(format!("the files of the snapshot {id} cannot be read: {error}"))
                );
            }
        };
        match self.services.host.boot_on_files(spec, self.next_name(), &folder.join(FILES), reason).await {
            Ok(sandbox) => Ok(sandbox),
            // Without a program to blame, the cause lies in the request, such as a `disk` too small for the files.
            Err(StartError::Function { cause, .. }) if spec.protocol == Protocol::None => {
                Err(Code::Invalid.because(cause))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// Returns how to run the sandbox with the limits and the toolkit in its record. It lacks the values of secrets.
    async fn launch_spec(&self, record: &SandboxRecord) -> Result<LaunchSpec> {
        let mut spec = match self.sandboxes.version_of(&self.handle).await? {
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

    /// Moves a session to its function's current version and to the current toolkit, keeping its files.
    ///
    /// The new version and its first snapshot are committed together. Until then, the session is suspended on the old.
    pub(super) async fn upgrade(&mut self) -> Result<()> {
        let not_a_session = || Code::Conflict.because("only a session has a function to upgrade to");
        let before = self.handle.record();
        let (function, old_number) = before.function().ok_or_else(not_a_session)?;
        let version = self.sandboxes.functions.get(&function)?.current_version();
        if version.record.number == old_number && before.spec.toolkit == self.services.toolkit() {
            return Ok(());
        }

        // A failed session may have no snapshot yet, and its callers have yet to be told of the recovery.
        if before.state == RecordedState::Failed {
            self.wake(None).await?;
        }
        self.drain().await;
        self.suspend().await?;

        let record = self.upgraded_record(&version);
        let snapshot = record.snapshot.clone().ok_or_else(not_a_session)?;
        let memory = self.services.reserve_memory(quota_charge(&record.org, &record.spec.settings), None).await?;
        let spec = version.add_secrets(version.launch_spec().await?).await?;
        let sandbox = self
            .boot_and_commit(&spec, &snapshot, record)
            .await
            .map_err(|error| error.context(format!("the session stays on version {old_number}")))?;

        let record = {
            let mut shared = self.handle.shared.lock();
            shared.version = Some(version);
            shared.record.clone()
        };
        self.go_live(Live { sandbox: Arc::new(sandbox), memory }, record);
        Ok(())
    }

    /// Returns the record that the session will have on `version`. It keeps its own labels and egress rules.
    fn upgraded_record(&self, version: &Version) -> SandboxRecord {
        let mut record = self.handle.record();
        let old = record.spec.settings;
        record.spec = session_spec(version, self.services.toolkit(), old.first_session.as_deref());
        record.spec.settings.labels = old.labels;
        record.spec.settings.rules = old.rules;
        mark_running(&mut record, StartKind::Boot);
        record
    }

    /// Boots the new version on the files of `snapshot`, and commits `record` with a first snapshot of the result.
    async fn boot_and_commit(
        &self,
        spec: &LaunchSpec,
        snapshot: &SnapshotRecord,
        record: SandboxRecord,
    ) -> Result<Sandbox> {
        let sandbox = self.boot_on_files(spec, snapshot, BootReason::Upgrade).await?;
        let save = async {
            let capture = self.capture(&sandbox, SnapshotKind::Full, &record.spec.toolkit).await?;
            self.store(&capture, record, Retention::Automatic, None).await
        };
        if let Err(error) = save.await {
            sandbox.destroy().await;
            return Err(error);
        }
        sandbox.proceed().await;
        Ok(sandbox)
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

        match self.reconnect(&record, instance).await {
            Ok(sandbox) => {
                let charge = quota_charge(&record.org, &record.spec.settings);
                let memory = MemoryLease::admitted(&self.services.host, charge);
                self.go_live(Live { sandbox: Arc::new(sandbox), memory }, record);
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
        self.services.host.adopt(&spec, instance, record.epoch.unsigned_abs()).await.map_err(|error| error.to_string())
    }
}

/// Changes a record to say that a new set of processes is running.
fn mark_running(record: &mut SandboxRecord, start: StartKind) {
    record.epoch += 1;
    record.state = RecordedState::Running;
    record.start = start.as_str().into();
}
