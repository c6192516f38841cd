//! A version's base snapshot as an object in the store: how it is described, fetched and replaced.
//!
//! The snapshot holds the values of `[secret_env]` in its memory. Its manifest therefore has a stamp of those values,
//! by which a snapshot from before a rotation is recognised.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use hearth_link::handshake::GUEST_VERSION;
use hearth_pool::{LaunchSpec, SnapshotImage, SnapshotPoint, SnapshotSetting, SnapshotTiming, StartError};
use hearth_store::{ObjectRef, Written};
use serde::Deserialize;
use serde_json::{Value, json};

use super::version::{Version, with_secrets};
use crate::base_snapshot::{Loaded, SnapshotSource};
use crate::error::Result;
use crate::secrets::SecretEnv;
use crate::services::Services;
use crate::storage::{About, Content};
use crate::telemetry::logs::NO_SANDBOX;

/// Another rebuild may replace the recorded snapshot while this one is being stored, which makes the commit fail.
const MAX_PUBLISH_TRIES: usize = 3;
/// The key in a manifest's `about` for the stamp of the secrets.
const SECRETS_KEY: &str = "secrets";
/// The key in a manifest's `about` for the `SnapshotPoint`.
const POINT_KEY: &str = "point";

/// Returns the `about` for the manifest of a base snapshot that this host has just taken.
pub(super) fn describe(services: &Services, secrets: &SecretEnv, point: &SnapshotPoint) -> Value {
    let mut about = json!(About::new(&services.host, services.toolkit(), GUEST_VERSION));
    about[SECRETS_KEY] = secrets.stamp.clone().into();
    about[POINT_KEY] = json!(point);
    about
}

/// Returns the stamp of the secrets in a snapshot. It is empty if the function has no `[secret_env]`.
fn stamp_in(about: &Value) -> &str {
    about[SECRETS_KEY].as_str().unwrap_or_default()
}

/// Returns when a snapshot was taken and why. The first release of Hearth stored no point, and took every snapshot
/// after the program's start.
fn point_in(about: &Value) -> SnapshotPoint {
    SnapshotPoint::deserialize(&about[POINT_KEY]).unwrap_or_else(|_| SnapshotPoint {
        taken: SnapshotTiming::AfterStart,
        reason: "an earlier release took it; it is taken again when a sandbox is next wanted".into(),
    })
}

#[async_trait]
impl SnapshotSource for Version {
    fn org(&self) -> &str {
        &self.record.function.org
    }

    async fn load(&self) -> std::result::Result<Loaded, StartError> {
        let services = &self.services;
        let stamp = self.secret_env().await?.stamp;
        self.snapshot_facts.lock().secrets_stamp = Some(stamp.clone());

        let (files, about) = match services.storage.fetch_some(&self.record.base, |_| true).await {
            Ok(fetched) => fetched,
            Err(error @ hearth_store::Error::Io(_)) => return Ok(Loaded::Unreachable(error.to_string())),
            Err(error) => return Ok(Loaded::Unusable(error.to_string())),
        };
        if stamp_in(&about) != stamp {
            self.log_for_owner(
                NO_SANDBOX,
                "a secret in `[secret_env]` has changed, so the base snapshot is taken again",
            );
            return Ok(Loaded::Outdated);
        }
        if let Err(cause) = About::check(&about, &services.host, services.toolkit()) {
            return Ok(Loaded::Unusable(cause));
        }

        let point = point_in(&about);
        let image = SnapshotImage { files: Arc::new(files), taken: point.taken };
        self.snapshot_facts.lock().point = Some(point);
        Ok(Loaded::Ready(image))
    }

    async fn rebuild(&self) -> Result<Option<SnapshotImage>> {
        let services = &self.services;
        let setting = self.record.settings.snapshot;
        let old = self.snapshot_facts.lock().object.clone();
        let files = services.storage.scratch_folder()?;
        let secrets = self.secret_env().await?;
        let spec = with_secrets(self.launch_spec().await?, &secrets);
        let point = services.host.take_base_snapshot(&spec, setting, &files).await?;

        let published = match self.publish(&old, &files, &secrets, &point).await {
            // The shared store may be out of reach, but the new snapshot can still serve this host.
            Err(_) if services.cluster.is_some() => Some(old),
            outcome => outcome?,
        };
        // The old snapshot may hold the old value of a secret, so it is deleted at once.
        services.storage.collect().await;
        let Some(object) = published else { return Ok(None) };

        self.log_for_owner(NO_SANDBOX, &format!("the base snapshot has been rebuilt; {}", explain(&point, setting)));
        let image = SnapshotImage { files: Arc::new(files), taken: point.taken };
        let mut facts = self.snapshot_facts.lock();
        facts.object = object;
        facts.point = Some(point);
        Ok(Some(image))
    }

    async fn prepare_boot(&self, spec: &LaunchSpec) -> std::result::Result<LaunchSpec, StartError> {
        self.add_secrets(spec).await
    }

    fn warn(&self, message: &str) {
        self.log_warning(NO_SANDBOX, message);
    }
}

impl Version {
    /// Returns the base snapshot in the store, or `None` unless this host is restoring from it. A session's first
    /// snapshot shares its pages.
    pub(crate) async fn base_object(&self) -> Option<ObjectRef> {
        self.base_snapshot.is_ready().await.then(|| self.snapshot_facts.lock().object.clone())
    }

    /// Returns when the base snapshot was taken and why, or `None` if its manifest cannot be read.
    pub async fn snapshot_point(&self) -> Option<SnapshotPoint> {
        let known = self.snapshot_facts.lock().point.clone();
        if known.is_some() {
            return known;
        }
        let about = self.services.storage.about(&self.record.base).await.ok()?;
        Some(point_in(&about))
    }

    /// Returns whether a secret in `[secret_env]` has changed since this version's sandboxes got their values.
    pub(super) async fn has_old_secrets(&self) -> bool {
        // A load that is under way may have read the old values, and not have recorded their stamp yet.
        self.base_snapshot.wait_for_load().await;
        let Some(stamp) = self.snapshot_facts.lock().secrets_stamp.clone() else { return false };
        self.secret_env().await.is_ok_and(|current| current.stamp != stamp)
    }

    /// Returns whether this host should change to `recorded`, the base snapshot that the database now names for this
    /// version. Hosts that cannot use each other's snapshots keep their own, or they would replace them for ever.
    pub(super) async fn should_switch_to(&self, recorded: &ObjectRef) -> Result<bool> {
        if *recorded == self.record.base || *recorded == self.snapshot_facts.lock().object {
            return Ok(false);
        }
        if !self.base_snapshot.is_ready_or_rebuilding() {
            return Ok(true);
        }
        let services = &self.services;
        let about = services.storage.about(recorded).await?;
        let has_current_secrets = stamp_in(&about) == self.secret_env().await?.stamp;
        Ok(has_current_secrets && About::check(&about, &services.host, services.toolkit()).is_ok())
    }

    /// Stores a rebuilt snapshot in place of `old`, and returns the snapshot that the database then names.
    ///
    /// Returns `None` if the version has been removed, or if a secret has been rotated during the rebuild: its old
    /// value must not be stored again.
    async fn publish(
        &self,
        old: &ObjectRef,
        files: &Path,
        secrets: &SecretEnv,
        point: &SnapshotPoint,
    ) -> Result<Option<ObjectRef>> {
        let mut tries = 1;
        loop {
            let Some(recorded) = self.recorded_base().await? else { return Ok(None) };
            if self.secret_env().await?.stamp != secrets.stamp {
                return Ok(None);
            }
            // If another rebuild came first, then its snapshot stays, unless that holds secrets from an earlier
            // rotation.
            if recorded != *old
                && let Ok(about) = self.services.storage.about(&recorded).await
                && stamp_in(&about) == secrets.stamp
            {
                return Ok(Some(recorded));
            }

            let content = Content::new("snapshot", files, describe(&self.services, secrets, point));
            match self.replace(recorded, content).await {
                Ok(object) => return Ok(Some(object)),
                Err(_) if tries < MAX_PUBLISH_TRIES => tries += 1,
                Err(error) => return Err(error),
            }
        }
    }

    /// Returns the base snapshot that the database names for this version now. The version is recognised by its code
    /// object, because a function that was removed and deployed again has the same version numbers.
    async fn recorded_base(&self) -> Result<Option<ObjectRef>> {
        let versions = self.services.db.versions(&self.record.function).await?;
        Ok(versions.into_iter().find(|version| version.code == self.record.code).map(|version| version.base))
    }

    /// Stores `content`, and has the database name it in place of `old`.
    async fn replace(&self, old: ObjectRef, content: Content<'_>) -> Result<ObjectRef> {
        let services = &self.services;
        let commit = move |[new]: [Written; 1]| async move {
            services.db.replace_base(&old.id, &new, services.toolkit()).await?;
            Ok(new.object)
        };
        services.storage.add(&self.record.function.org, [content], commit).await
    }
}

/// Tells the function's owner when the snapshot was taken and why. If Hearth made that choice, also says how to
/// overrule it.
pub(super) fn explain(point: &SnapshotPoint, setting: SnapshotSetting) -> String {
    let SnapshotPoint { taken, reason } = point;
    let (choice, way_out) = match taken {
        SnapshotTiming::AfterStart => (
            "after_start: each sandbox is a copy of the running program",
            "For each to start it afresh, set `snapshot = \"before_start\"` in hearth.toml",
        ),
        SnapshotTiming::BeforeStart => (
            "before_start: each sandbox starts the program itself, ahead of demand",
            "If copies may share random values, `snapshot = \"after_start\"` in hearth.toml starts them sooner",
        ),
    };
    match setting {
        SnapshotSetting::Auto => format!("its snapshot is {choice}, because {reason}. {way_out}"),
        _ => format!("its snapshot is {choice}, because {reason}"),
    }
}
