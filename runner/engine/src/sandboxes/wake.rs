//! The keeper's ways to bring a sandbox to life: from its memory, from its files, afresh, or from an earlier server.

use std::sync::Arc;

use hearth_db::{Keeping, Kind, PendingNotices, SandboxRecord, SnapshotRecord, State, WakesFrom};
use hearth_model::config::SandboxSettings;
use hearth_pool::{
    EndReason, FILES, LaunchSpec, MemoryLease, Origin, Protocol, Sandbox, SandboxName, StartError, StartKind,
};
use hearth_runtime::Instance;

use super::actor::SandboxActor;
use super::claim_of;
use crate::error::{Code, Error, Result};
use crate::failpoint;
use crate::storage::About;

const CODE_FOLDER: &str = "/app";

/// A store that is down says nothing against the snapshot.
pub(super) fn unusable(snapshot: &SnapshotRecord, error: hearth_store::Error) -> Error {
    match error {
        hearth_store::Error::Io(_) => error.into(),
        _ => refuse(snapshot, error),
    }
}

fn refuse(snapshot: &SnapshotRecord, cause: impl std::fmt::Display) -> Error {
    Code::SnapshotUnusable.because(format!(
        "the snapshot {} cannot be restored here: {cause}. It is kept, for a server like the one that saved it; a resume or a fork of the kind `disk` starts afresh on its files",
        snapshot.object.id
    ))
}

impl SandboxActor {
    fn next_name(&self) -> SandboxName {
        SandboxName { id: self.kept.id.clone(), epoch: self.kept.record().epoch.unsigned_abs() + 1 }
    }

    async fn blueprint(&self, record: &SandboxRecord, toolkit: &str, will_boot: bool) -> Result<LaunchSpec> {
        let services = &self.all.services;
        let plain = match self.all.version_of(&self.kept).await? {
            Some(version) if will_boot => version.blueprint_to_boot().await?,
            Some(version) => version.blueprint().await?.clone(),
            None => self.all.template(&record.org, &record.lineage.release).await?.blueprint.clone(),
        };
        let toolkit = match toolkit == services.toolkit() {
            true => None,
            false => Some(services.storage.toolkit(toolkit).await?),
        };
        Ok(LaunchSpec { limits: record.lineage.settings.limits, toolkit, ..plain })
    }

    /// The sandbox is recorded as running only once it runs, and before anyone has used it. A crash in between loses
    /// nothing.
    pub async fn wake(&mut self, wakes_from: Option<WakesFrom>) -> Result<StartKind> {
        let services = self.all.services.clone();
        let mut record = self.kept.record();
        if record.state == State::Failed {
            let last = record.snapshot.as_ref().map_or("none", |last| &last.object.id);
            record.news = PendingNotices { recovered: Some(last.into()), ..PendingNotices::default() };
        }
        record.wakes_from = wakes_from.unwrap_or(record.wakes_from);
        let memory = record.snapshot.as_ref().filter(|_| record.wakes_from == WakesFrom::Memory);
        let estimate = memory
            .map(|snapshot| snapshot.logical_bytes.unsigned_abs().min(record.lineage.settings.limits.memory_bytes));
        if let Some((snapshot, bytes)) = memory.zip(estimate) {
            self.seek_better_host(snapshot, bytes).await?;
        }
        let resident =
            self.all.services.reserve_memory(claim_of(&record.org, &record.lineage.settings), estimate).await?;
        record.lineage.toolkit = memory.map_or(services.toolkit(), |snapshot| &snapshot.lineage.toolkit).into();
        let (sandbox, start) = match (memory, &record.snapshot) {
            (Some(snapshot), _) => self.restore(&record, snapshot).await?,
            (None, Some(snapshot)) => {
                let blueprint = self.blueprint(&record, services.toolkit(), true).await?;
                (self.boot_on_files(&blueprint, snapshot, None).await?, StartKind::Boot)
            }
            (None, None) => {
                let (sandbox, origin) = match self.all.version_of(&self.kept).await? {
                    Some(version) => version.start_as(self.next_name()).await?,
                    None => {
                        self.all
                            .template(&record.org, &record.lineage.release)
                            .await?
                            .start_as(self.next_name(), record.lineage.settings.limits)
                            .await?
                    }
                };
                (sandbox, if origin == Origin::Boot { StartKind::Boot } else { StartKind::Restore })
            }
        };
        (record.epoch, record.state, record.start) = (record.epoch + 1, State::Running, start.as_str().into());
        let commit = async {
            failpoint::reach("wake-restored").await?;
            Result::Ok(services.db.update_sandbox(&record).await?)
        };
        if let Err(error) = commit.await {
            sandbox.destroy().await;
            return Err(error);
        }
        let _ = failpoint::reach("wake-committed").await;
        if self.state() == State::Failed {
            self.kept.shared.lock().news = record.news.clone();
        }
        self.move_in(Arc::new(sandbox), resident, record);
        Ok(start)
    }

    async fn restore(&self, record: &SandboxRecord, snapshot: &SnapshotRecord) -> Result<(Sandbox, StartKind)> {
        let services = &self.all.services;
        let image = services.storage.image(&snapshot.object).await.map_err(|error| unusable(snapshot, error))?;
        let guest_version = About::check(&image.about, &services.host, &snapshot.lineage.toolkit)
            .map_err(|cause| refuse(snapshot, cause))?;
        failpoint::reach("wake-fetched").await?;
        let blueprint = self.blueprint(record, &snapshot.lineage.toolkit, false).await?;
        let is_copy = snapshot.sandbox != record.id;
        match services.host.wake(&blueprint, image, guest_version, self.next_name(), is_copy).await {
            Ok(sandbox) if is_copy => Ok((sandbox, StartKind::Restore)),
            Ok(sandbox) => {
                // Nobody else is likely to want it, and a microVM's next suspend can then reuse its memory file.
                if snapshot.keeping != Keeping::Named {
                    services.storage.forget_image(&snapshot.object.id).await;
                }
                Ok((sandbox, StartKind::Wake))
            }
            Err(StartError::Host(cause)) if !services.host.is_closing() => {
                // The next try then has a checked copy.
                services.storage.forget_image(&snapshot.object.id).await;
                Err(refuse(snapshot, cause))
            }
            Err(error) => Err(error.into()),
        }
    }

    /// With `except`, this is an upgrade, and the program must serve.
    async fn boot_on_files(
        &self,
        blueprint: &LaunchSpec,
        snapshot: &SnapshotRecord,
        except: Option<&str>,
    ) -> Result<Sandbox> {
        let services = &self.all.services;
        let (folder, _) =
            services.storage.fetch_some(&snapshot.object, |file| file == FILES).await.map_err(|error| match error {
                hearth_store::Error::Io(_) => Error::from(error),
                _ => Code::SnapshotUnusable
                    .because(format!("the files of the snapshot {} cannot be read: {error}", snapshot.object.id)),
            })?;
        let booted = services
            .host
            .boot_on_files(blueprint, self.next_name(), &folder.join(FILES), except, except.is_some())
            .await;
        booted.map_err(|error| match error {
            StartError::Function { cause, .. } if blueprint.protocol == Protocol::None => Code::Invalid.because(cause),
            error => error.into(),
        })
    }

    /// The new version and its first snapshot are committed together. Until then the session is suspended on the old.
    pub async fn upgrade(&mut self) -> Result<()> {
        let no_function = || Code::Conflict.because("only a session has a function to upgrade to");
        let (key, old) = self.kept.record().function().ok_or_else(no_function)?;
        let version = self.all.functions.get(&key)?.current_version();
        if version.record.number == old && self.kept.record().lineage.toolkit == self.all.services.toolkit() {
            return Ok(());
        }
        if self.state() == State::Failed {
            self.wake(None).await?;
        }
        self.drain().await;
        self.suspend().await?;
        let mut record = self.kept.record();
        let snapshot = record.snapshot.clone().ok_or_else(no_function)?;
        let SandboxSettings { labels, rules, first_session, .. } = record.lineage.settings;
        record.lineage = super::lineage_of(&version, self.all.services.toolkit(), first_session.as_deref());
        (record.lineage.settings.labels, record.lineage.settings.rules) = (labels, rules);
        (record.epoch, record.state, record.start) =
            (record.epoch + 1, State::Running, StartKind::Boot.as_str().into());

        let kept_old = |error: Error| error.context(format!("the session stays on version {old}"));
        let resident = self.all.services.reserve_memory(claim_of(&record.org, &record.lineage.settings), None).await?;
        let sandbox = self
            .boot_on_files(&version.blueprint_to_boot().await?, &snapshot, Some(CODE_FOLDER))
            .await
            .map_err(kept_old)?;
        let save = async {
            let capture = self.capture(&sandbox, Kind::Full, &record.lineage.toolkit).await?;
            self.store(&capture, record, Keeping::Automatic, None).await
        };
        if let Err(error) = save.await {
            sandbox.destroy().await;
            return Err(kept_old(error));
        }
        sandbox.proceed().await;
        let record = {
            let mut shared = self.kept.shared.lock();
            shared.version = Some(version);
            shared.record.clone()
        };
        self.move_in(Arc::new(sandbox), resident, record);
        Ok(())
    }

    /// For a sandbox that its record says is live. The epoch is raised first, so that no two links ever share one.
    pub async fn adopt(&mut self, instance: Option<Box<dyn Instance>>) -> Result<()> {
        let services = self.all.services.clone();
        let mut record = self.kept.record();
        let Some(instance) = instance else {
            self.mourn(&EndReason::Lost("it was gone when the server started".into())).await;
            return Ok(());
        };
        record.epoch += 1;
        services.db.update_sandbox(&record).await?;
        self.kept.shared.lock().record = record.clone();
        let blueprint = match self.blueprint(&record, &record.lineage.toolkit, false).await {
            Ok(blueprint) => blueprint,
            // One sandbox must not keep the server from starting.
            Err(error) => {
                if let Err(error) = instance.destroy().await {
                    tracing::warn!(sandbox = record.id, "a sandbox that an earlier server left remains: {error}");
                }
                self.mourn(&EndReason::Lost(error.to_string())).await;
                return Ok(());
            }
        };
        match services.host.adopt(&blueprint, instance, record.epoch.unsigned_abs()).await {
            Ok(sandbox) => self.move_in(
                Arc::new(sandbox),
                MemoryLease::admitted(&services.host, claim_of(&record.org, &record.lineage.settings)),
                record,
            ),
            Err(error) => self.mourn(&EndReason::Lost(error.to_string())).await,
        }
        Ok(())
    }
}
