//! Moves a session to its function's current version, and takes a sandbox back to one of its snapshots.
//!
//! Both first suspend the sandbox, and commit the change only once its new processes run. After a failure or a crash,
//! the sandbox is therefore suspended as it was.

use std::path::PathBuf;
use std::sync::Arc;

use hearth_db::{PendingNotices, RecordedState, Retention, SandboxRecord, SnapshotKind, SnapshotRecord, WakesFrom};
use hearth_model::clock;
use hearth_pool::{BootReason, LaunchSpec, SavedFiles, StartKind};

use super::SandboxActor;
use super::capture::Purpose;
use super::transitions::DRAIN_TIMEOUT;
use super::wake::mark_running;
use crate::error::{Code, Result};
use crate::failpoint;
use crate::functions::Version;
use crate::sandboxes::records::{quota_charge, session_key, session_spec};
use crate::sandboxes::state::Live;

/// The most paths that one line of the log names.
const MAX_NAMED_CONFLICTS: usize = 20;

impl SandboxActor {
    /// Returns the function's current version, or `None` if the session runs that on the current toolkit already.
    fn version_to_upgrade_to(&self) -> Result<Option<Arc<Version>>> {
        let record = self.handle.record();
        let Some((function, number)) = record.function() else {
            return Err(Code::Conflict.because("only a session has a function to upgrade to"));
        };
        let version = self.sandboxes.functions.get(&function)?.current_version();
        let is_current = version.record.number == number && record.spec.toolkit == self.services.toolkit();
        Ok(if is_current { None } else { Some(version) })
    }

    /// Carries out `Change::Upgrade`. Requests in flight get the function's `timeout` to finish.
    pub(super) async fn upgrade(&mut self) -> Result<()> {
        let Some(version) = self.version_to_upgrade_to()? else { return Ok(()) };
        let old_version = self.sandboxes.version_of(&self.handle).await?;
        self.drain_within(old_version.map_or(DRAIN_TIMEOUT, |old| old.record.settings.timeout().max(DRAIN_TIMEOUT)))
            .await;
        self.upgrade_to(version, RecordedState::Running).await
    }

    /// Carries out `Change::UpgradeIfIdle`. A failure is logged, and the session then serves on its old version.
    pub(super) async fn upgrade_if_idle(&mut self, is_wanted_now: bool) -> Result<()> {
        let Some(version) = self.version_to_upgrade_to()? else { return Ok(()) };
        let number = version.record.number;
        {
            let mut shared = self.handle.shared.lock();
            if !shared.is_due_for_upgrade(number, clock::now()) {
                return Ok(());
            }
            shared.stop_admitting();
        }
        let state =
            if is_wanted_now || self.live().is_some() { RecordedState::Running } else { RecordedState::Suspended };
        let Err(error) = self.upgrade_to(version, state).await else { return Ok(()) };
        if error.is_forward() {
            return Err(error);
        }

        self.warn(&format!("the upgrade to version {number} failed: {error}")).await;
        // The same code would fail on the same files again, and each try makes a request wait.
        if error.code() == Code::FunctionFailed {
            self.handle.shared.lock().record.spec.settings.declined_version = Some(number);
            self.try_write_record().await;
        }
        Err(error)
    }

    /// Boots `version` on the session's files, and commits it with a first snapshot. The session is left in `state`.
    async fn upgrade_to(&mut self, version: Arc<Version>, state: RecordedState) -> Result<()> {
        // A failed session may have no snapshot yet, and its callers have yet to be told of the recovery.
        if self.handle.recorded_state() == RecordedState::Failed {
            self.wake(None).await?;
            self.handle.shared.lock().stop_admitting();
        }
        self.suspend().await?;

        let before = self.handle.record();
        let old_number = before.function().map_or(0, |(_, number)| number);
        let (live, conflicts) = self
            .boot_and_commit(&version, &before, state)
            .await
            .map_err(|error| error.context(format!("the session stays on version {old_number}")))?;

        let record = {
            let mut shared = self.handle.shared.lock();
            shared.version = Some(version.clone());
            shared.record.clone()
        };
        log_upgrade(&version, &record, old_number, &conflicts);
        if let Some(session) = session_key(&record) {
            let _ = self.sandboxes.upgraded.send(session);
        }
        if state == RecordedState::Running {
            live.sandbox.proceed().await;
            self.go_live(live, record);
        } else {
            live.sandbox.destroy().await;
        }
        Ok(())
    }

    /// Returns the new processes, which are halted, and the paths at which the new code has replaced the session's.
    async fn boot_and_commit(
        &self,
        version: &Version,
        before: &SandboxRecord,
        state: RecordedState,
    ) -> Result<(Live, Vec<PathBuf>)> {
        let mut record = self.upgraded_record(version, before).await?;
        record.state = state;
        let memory = self.services.reserve_memory(quota_charge(&record.org, &record.spec.settings), None).await?;
        let spec = version.add_secrets(version.launch_spec().await?).await?;

        let (files, folder) = self.read_saved_files(before, before.saved_delta).await?;
        let (files, conflicts) = self.merge_code(files, before, &version.without_release_layer(&spec)).await?;
        let sandbox = self.boot_on(files, &folder, &spec, BootReason::Upgrade).await?;

        let continues_log = false;
        let live = Live::new(&self.services, Arc::new(sandbox), memory, &record, record.saved_delta, continues_log);
        let save = async {
            failpoint::reach("upgrade-booted").await?;
            let capture = self.capture(&live, Purpose::Snapshot(SnapshotKind::Full), &record.spec.toolkit).await?;
            self.store(&capture, record, Retention::Automatic, None).await
        };
        if let Err(error) = save.await {
            live.sandbox.destroy().await;
            return Err(error);
        }
        Ok((live, conflicts))
    }

    /// Returns the record that the session will have on `version`. It keeps its own labels, egress rules and
    /// repository, and any timers or `durable` that were set for it alone.
    async fn upgraded_record(&self, version: &Version, before: &SandboxRecord) -> Result<SandboxRecord> {
        let old = before.spec.settings.clone();
        let mut record = before.clone();
        record.spec = session_spec(version, self.services.toolkit(), old.first_session.as_deref());
        record.spec.settings.labels = old.labels;
        record.spec.settings.rules = old.rules;
        record.spec.settings.repository = old.repository;
        record.spec.settings.copy_of = old.copy_of;
        if let Some(old_version) = self.sandboxes.version_of(&self.handle).await? {
            let inherited = old_version.record.settings.session;
            if old.durable != inherited.durable {
                record.spec.settings.durable = old.durable;
            }
            if old.timers != inherited.timers {
                record.spec.settings.timers = old.timers;
            }
        }
        record.before_upgrade = before.snapshot.as_ref().map(|snapshot| snapshot.object.id.clone());
        mark_running(&mut record, StartKind::Boot);
        Ok(record)
    }

    /// Drops from `files` what must give way to the code of `new_spec`. Also returns the paths that both had changed.
    ///
    /// What release steps wrote does not count as code. A database that they have migrated anew would otherwise replace
    /// the session's own.
    async fn merge_code(
        &self,
        mut files: SavedFiles,
        before: &SandboxRecord,
        new_spec: &LaunchSpec,
    ) -> Result<(SavedFiles, Vec<PathBuf>)> {
        let paths = files.prepare_merge();
        if paths.is_empty() {
            return Ok((files, Vec::new()));
        }
        let host = &self.services.host;
        let mut old_spec = LaunchSpec { toolkit: None, ..self.launch_spec(before).await? };
        if let Some(old_version) = self.sandboxes.version_of(&self.handle).await? {
            old_spec = old_version.without_release_layer(&old_spec);
        }
        let (old, new) =
            tokio::try_join!(host.summarize_layers(&old_spec, &paths), host.summarize_layers(new_spec, &paths))?;
        let merge = move || files.merge_code(&paths, &old, &new).map(|conflicts| (files, conflicts));
        Ok(crate::blocking(merge).await?)
    }

    /// Carries out `Change::Rollback`.
    pub(super) async fn roll_back(&mut self, snapshot: SnapshotRecord) -> Result<()> {
        let before = self.handle.record();
        if snapshot.sandbox != before.id && before.before_upgrade.as_ref() != Some(&snapshot.object.id) {
            return Err(Code::Invalid.because(format!(
                "that snapshot is of the sandbox {}; to use it, create a sandbox from it",
                snapshot.sandbox
            )));
        }
        // The suspend below would let an automatic snapshot be collected, unless it is held.
        self.services.db.hold_snapshot(&snapshot.object.id).await?;
        self.drain().await;
        let outcome = match self.suspend().await {
            Ok(()) => self.wake_from(&snapshot).await,
            Err(error) => Err(error),
        };
        let _ = self.services.db.release_held_snapshots(Some(&snapshot.object.id)).await;
        self.services.storage.collect_soon();
        outcome?;
        self.tell_owner(&format!("rolled back to {}", snapshot.object.id)).await;
        Ok(())
    }

    /// Wakes a sandbox that is not live from `snapshot`, and drops whatever it has saved since.
    async fn wake_from(&mut self, snapshot: &SnapshotRecord) -> Result<()> {
        let mut record = self.handle.record();
        let own = std::mem::replace(&mut record.spec, snapshot.spec.clone()).settings;
        let settings = &mut record.spec.settings;
        settings.labels = own.labels;
        settings.rules = own.rules;
        settings.own_secrets = own.own_secrets;
        settings.timers = own.timers;
        settings.durable = own.durable;
        settings.term = own.term;
        settings.copy_of = own.copy_of;
        settings.has_public_ports = own.has_public_ports;
        // An automatic upgrade would undo the rollback at once.
        if let Some((function, _number)) = self.handle.record().function() {
            settings.declined_version = Some(self.sandboxes.functions.get(&function)?.current_version().record.number);
        }

        record.snapshot = Some(snapshot.clone());
        record.wakes_from = if snapshot.kind == SnapshotKind::Full { WakesFrom::Memory } else { WakesFrom::Files };
        // The number is new, so that the database takes this snapshot for the latest, and drops all rows.
        record.saved_delta = self.services.db.last_delta(&record.id).await? + 1;
        record.notices = PendingNotices { last_recovery: record.notices.last_recovery, ..PendingNotices::default() };
        let last_delta = record.saved_delta;
        let repeats_state = true;
        self.start_as_recorded(record, last_delta, repeats_state).await.map(drop)
    }
}

/// Tells the function's owner of an upgrade, and of the files that it has replaced.
fn log_upgrade(version: &Version, record: &SandboxRecord, old_number: i64, conflicts: &[PathBuf]) {
    let snapshot = record.before_upgrade.as_deref().unwrap_or_default();
    let line =
        format!("upgraded from version {old_number}, which ended its processes; {snapshot} has the state before");
    version.log_for_owner(&record.id, &line);
    if conflicts.is_empty() {
        return;
    }
    let mut named: Vec<_> =
        conflicts.iter().take(MAX_NAMED_CONFLICTS).map(|path| format!("{:?}", PathBuf::from("/").join(path))).collect();
    if conflicts.len() > MAX_NAMED_CONFLICTS {
        named.push(format!("and {} more", conflicts.len() - MAX_NAMED_CONFLICTS));
    }
    let named = named.join(", ");
    let line = format!(
        "the new code has replaced what the session had changed in {named}; {snapshot} has that until the next upgrade"
    );
    version.log_warning(&record.id, &line);
}
