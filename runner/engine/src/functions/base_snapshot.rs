//! A version's base snapshot: fetched from the store when it is first wanted, and rebuilt when it cannot be used.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hearth_link::handshake::GUEST_VERSION;
use hearth_pool::{Pinned, SnapshotImage, SnapshotPoint, SnapshotSetting, SnapshotTiming, StartError};
use hearth_store::{ObjectRef, Written};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::version::{Version, with_secrets};
use crate::error::Result;
use crate::secrets::SecretEnv;
use crate::services::Services;
use crate::storage::{About, Content};

const REBUILD_EVERY: Duration = Duration::from_secs(60);
const REFETCH_EVERY: Duration = Duration::from_secs(30);
/// Another rebuild may replace the recorded snapshot while this one is being stored.
const MAX_PUBLISH_TRIES: usize = 3;
/// In a base snapshot's `about`: the stamp of the secrets that are in it.
const SECRETS: &str = "secrets";
/// In a base snapshot's `about`: its `SnapshotPoint`.
const POINT: &str = "point";

pub(super) fn about(services: &Services, secrets: &SecretEnv, point: &SnapshotPoint) -> Value {
    let mut about = json!(About::new(&services.host, services.toolkit(), GUEST_VERSION));
    about[SECRETS] = secrets.stamp.clone().into();
    about[POINT] = json!(point);
    about
}

fn stamp_in(about: &Value) -> &str {
    about[SECRETS].as_str().unwrap_or_default()
}

fn point_in(about: &Value) -> SnapshotPoint {
    SnapshotPoint::deserialize(&about[POINT]).unwrap_or_else(|_| SnapshotPoint {
        taken: SnapshotTiming::AfterStart,
        reason: "an earlier release took it; it is taken again when a sandbox is next wanted".into(),
    })
}

enum Image {
    InStore,
    Unpacked(SnapshotImage),
    Unusable,
    Rebuilding,
}

pub(super) struct BaseSnapshot {
    object: ObjectRef,
    image: Image,
    /// Known once the image has been fetched or rebuilt.
    point: Option<SnapshotPoint>,
    /// Of the secrets in the image, or in the sandboxes that were booted for lack of one.
    stamp: Option<String>,
    fetch_from: Instant,
    rebuild_from: Instant,
}

impl BaseSnapshot {
    pub fn in_store(object: ObjectRef) -> Self {
        let now = Instant::now();
        Self { object, image: Image::InStore, point: None, stamp: None, fetch_from: now, rebuild_from: now }
    }

    pub fn unpacked(object: ObjectRef, files: Pinned, point: SnapshotPoint, stamp: String) -> Self {
        let mut base = Self { stamp: Some(stamp), ..Self::in_store(object) };
        base.use_image(files, point);
        base
    }

    fn use_image(&mut self, files: Pinned, point: SnapshotPoint) {
        self.image = Image::Unpacked(SnapshotImage { files, taken: point.taken });
        self.point = Some(point);
    }
}

impl Version {
    /// For a session's first snapshot to share pages with, once it is known to be whole.
    pub async fn base_object(&self) -> Option<ObjectRef> {
        let base = self.base.lock().await;
        matches!(base.image, Image::Unpacked(_)).then(|| base.object.clone())
    }

    /// `None` if the snapshot's manifest cannot be read.
    pub async fn snapshot_point(&self) -> Option<SnapshotPoint> {
        // It is locked for as long as a fetch takes, and the manifest alone is read sooner.
        let known = self.base.try_lock().ok().and_then(|base| base.point.clone());
        match known {
            Some(point) => Some(point),
            None => Some(point_in(&self.services.storage.about(&self.record.base).await.ok()?)),
        }
    }

    pub(super) async fn has_old_secrets(&self) -> bool {
        let known = self.base.lock().await.stamp.clone();
        known.is_some() && self.secrets().await.is_ok_and(|secrets| Some(secrets.stamp) != known)
    }

    /// Whether to change to the base snapshot that the records now name. Hosts that cannot use each other's keep their own.
    pub(super) async fn prefers(&self, recorded: &ObjectRef) -> Result<bool> {
        let Services { storage, host, .. } = &*self.services;
        // It is locked for as long as a fetch takes, and other functions' changes must not wait for that.
        match self.base.try_lock().as_deref() {
            _ if *recorded == self.record.base => return Ok(false),
            Ok(BaseSnapshot { object, .. }) if object == recorded => return Ok(false),
            Ok(BaseSnapshot { image: Image::Unpacked(_) | Image::Rebuilding, .. }) => {}
            _ => return Ok(true),
        }
        let about = storage.about(recorded).await?;
        let stamp = self.secrets().await?.stamp;
        Ok(stamp_in(&about) == stamp && About::check(&about, host, self.services.toolkit()).is_ok())
    }

    /// `None` means that sandboxes must boot for now.
    pub(super) async fn base_image(&self) -> std::result::Result<Option<SnapshotImage>, StartError> {
        let mut base = self.base.lock().await;
        if matches!(base.image, Image::InStore) && base.fetch_from <= Instant::now() {
            self.fetch_base(&mut base).await?;
        }
        Ok(if let Image::Unpacked(image) = &base.image { Some(image.clone()) } else { None })
    }

    async fn fetch_base(&self, base: &mut BaseSnapshot) -> std::result::Result<(), StartError> {
        let Services { storage, host, .. } = &*self.services;
        let stamp = base.stamp.insert(self.secrets().await?.stamp).clone();
        match storage.fetch_some(&self.record.base, |_| true).await {
            Ok((_, about)) if stamp_in(&about) != stamp => {
                self.tell_owner("-", "a secret in `[secret_env]` has changed, so the base snapshot is taken again");
                base.image = Image::Unusable;
            }
            Ok((files, about)) => match About::check(&about, host, self.services.toolkit()) {
                Ok(_) => base.use_image(Arc::new(files), point_in(&about)),
                Err(cause) => self.give_up_on(base, &cause),
            },
            // A store that is down says nothing against the snapshot.
            Err(error @ hearth_store::Error::Io(_)) => {
                base.fetch_from = Instant::now() + REFETCH_EVERY;
                self.note("-", &format!("sandboxes boot until the base snapshot can be fetched: {error}"));
            }
            Err(error) => self.give_up_on(base, &error.to_string()),
        }
        Ok(())
    }

    fn give_up_on(&self, base: &mut BaseSnapshot, cause: &str) {
        self.note("-", &format!("the base snapshot cannot be used, so sandboxes boot until it is rebuilt: {cause}"));
        base.image = Image::Unusable;
    }

    /// Does what the next start would do for an outdated base snapshot, and starts no sandbox for a request.
    pub(super) async fn refresh_base(self: Arc<Self>) {
        if self.base_image().await.is_ok() {
            self.rebuild_if_unusable(None).await;
        }
    }

    /// `failed` is an image that could not be restored although a boot then worked, with the cause.
    pub(super) async fn rebuild_if_unusable(self: &Arc<Self>, failed: Option<(SnapshotImage, String)>) {
        let mut base = self.base.lock().await;
        if let (Some((failed, cause)), Image::Unpacked(current)) = (failed, &base.image)
            && Arc::ptr_eq(&failed.files, &current.files)
        {
            self.give_up_on(&mut base, &cause);
        }
        if matches!(base.image, Image::Unusable) && base.rebuild_from <= Instant::now() {
            base.image = Image::Rebuilding;
            base.rebuild_from = Instant::now() + REBUILD_EVERY;
            self.services.tasks.spawn(self.clone().rebuild(base.object.clone()));
        }
    }

    async fn rebuild(self: Arc<Self>, old: ObjectRef) {
        let Services { storage, host, .. } = &*self.services;
        let bake = async {
            let _permit = self.services.rebuilds.acquire(&self.record.function.org).await;
            let files = storage.scratch_folder()?;
            let secrets = self.secrets().await?;
            let blueprint = with_secrets(self.blueprint().await?, &secrets);
            let point = host.take_base_snapshot(&blueprint, self.record.settings.snapshot, &files).await?;
            let object = match self.publish(&old, &files, &secrets, &point).await {
                // The store may be out of reach. The image serves this host all the same.
                Err(_) if self.services.cluster.is_some() => Some(old),
                outcome => outcome?,
            };
            storage.collect().await;
            Result::Ok(object.map(|object| (object, files, point)))
        };
        let outcome = bake.await;
        let mut base = self.base.lock().await;
        base.image = Image::Unusable;
        match outcome {
            Ok(Some((object, files, point))) => {
                let explanation = explain(&point, self.record.settings.snapshot);
                self.tell_owner("-", &format!("the base snapshot has been rebuilt; {explanation}"));
                base.object = object;
                base.use_image(Arc::new(files), point);
            }
            Ok(None) => base.rebuild_from = Instant::now(),
            Err(_) if host.is_closing() => {}
            Err(error) => self.note("-", &format!("the base snapshot could not be rebuilt: {error}")),
        }
    }

    /// Records a rebuilt snapshot in place of `old`, and returns the one that is then recorded. Returns `None` if a
    /// secret in it has been rotated meanwhile, as the old value must not be stored again.
    async fn publish(
        &self,
        old: &ObjectRef,
        files: &Path,
        secrets: &SecretEnv,
        point: &SnapshotPoint,
    ) -> Result<Option<ObjectRef>> {
        let Services { db, storage, .. } = &*self.services;
        let mut tries = 1;
        loop {
            let mut versions = db.versions(&self.record.function).await?.into_iter();
            let Some(recorded) = versions.find(|version| version.code == self.record.code) else { return Ok(None) };
            let recorded = recorded.base;
            if self.secrets().await?.stamp != secrets.stamp {
                return Ok(None);
            }
            // Another rebuild has been first. It is replaced only if it was for an earlier rotation.
            if recorded != *old && storage.about(&recorded).await.is_ok_and(|about| stamp_in(&about) == secrets.stamp) {
                return Ok(Some(recorded));
            }
            let content = Content::new("snapshot", files, about(&self.services, secrets, point));
            let toolkit = self.services.toolkit();
            let replace = move |[new]: [Written; 1]| async move {
                db.replace_base(&recorded.id, &new, toolkit).await.map(|()| new.object)
            };
            match storage.add(&self.record.function.org, [content], replace).await {
                Err(_) if tries < MAX_PUBLISH_TRIES => tries += 1,
                outcome => return outcome.map(Some),
            }
        }
    }
}

/// Says when the snapshot was taken and why, and how to overrule a choice that Hearth has made.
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
