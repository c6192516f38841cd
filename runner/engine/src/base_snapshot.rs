//! Starts sandboxes from a base snapshot, and replaces a snapshot that turns out to be unusable.
//!
//! Each version of a function has a base snapshot, and so does each template. If a snapshot cannot be fetched or
//! restored, sandboxes boot instead, which is slower. A snapshot that is bad is meanwhile taken again in the
//! background.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hearth_pool::{LaunchSpec, Origin, Protocol, Sandbox, SandboxName, SnapshotImage, StartError};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::services::Services;

/// The least time between two rebuilds, so that a snapshot which never works does not keep the host busy.
const REBUILD_EVERY: Duration = Duration::from_secs(60);
/// How soon a store that did not answer is asked again.
const RELOAD_EVERY: Duration = Duration::from_secs(30);

/// Where a base snapshot comes from: a version of a function, or a template.
#[async_trait]
pub trait SnapshotSource: Send + Sync + 'static {
    fn org(&self) -> &str;

    /// Gets the snapshot for its first use. An error here fails the start of the sandbox.
    async fn load(&self) -> Result<Loaded, StartError>;

    /// Takes a new snapshot. Returns `None` if that is out of date already, so that another may be taken at once.
    async fn rebuild(&self) -> crate::error::Result<Option<SnapshotImage>>;

    /// Adds to `spec` whatever a booted sandbox needs, and a restored one has in its memory already.
    async fn prepare_boot(&self, spec: &LaunchSpec) -> Result<LaunchSpec, StartError> {
        Ok(spec.clone())
    }

    /// Reports a problem to those who can do something about it.
    fn warn(&self, message: &str);
}

/// The result of [`SnapshotSource::load`].
pub enum Loaded {
    Ready(SnapshotImage),
    /// The snapshot has to be replaced, although nothing went wrong.
    Outdated,
    /// The snapshot has to be replaced, for this reason.
    Unusable(String),
    /// The store did not answer, for this reason. The snapshot itself may well be good.
    Unreachable(String),
}

/// Sandboxes are restored in the state `Ready`, and booted in all others.
///
/// ```text
/// NotLoaded ──▶ Ready ── a restore fails, and a boot works ──▶ Unusable ──▶ Rebuilding
///     │           ▲                                             ▲  ▲            │ │
///     └───────────│────── outdated or damaged ──────────────────┘  └── fails ───┘ │
///                 └───────────────────────────────────────────────────────────────┘
/// ```
enum Image {
    /// No load begins before `load_from`. A load that cannot reach the store stays in this state, with a later time.
    NotLoaded {
        load_from: Instant,
    },
    Ready(SnapshotImage),
    Unusable,
    Rebuilding,
}

struct State {
    image: Image,
    /// No rebuild begins before this time.
    rebuild_from: Instant,
}

/// The base snapshot of one version or template, as this host uses it.
pub struct BaseSnapshot {
    services: Arc<Services>,
    /// This stays locked during a load, so that all starts wait for one load.
    state: Mutex<State>,
}

impl BaseSnapshot {
    /// Creates the snapshot's state. Without an `image`, the snapshot is loaded when the first sandbox is wanted.
    pub(crate) fn new(services: Arc<Services>, image: Option<SnapshotImage>) -> Arc<Self> {
        let now = Instant::now();
        let image = image.map_or(Image::NotLoaded { load_from: now }, Image::Ready);
        Arc::new(Self { services, state: Mutex::new(State { image, rebuild_from: now }) })
    }

    /// Restores a sandbox if that is possible, and otherwise boots one. After a boot, it discards a snapshot that
    /// failed to restore, and has an unusable one rebuilt in the background.
    pub async fn start(
        self: &Arc<Self>,
        source: Arc<dyn SnapshotSource>,
        spec: &LaunchSpec,
        name: SandboxName,
    ) -> Result<(Sandbox, Origin), StartError> {
        let host = &self.services.host;
        let mut failed_restore = None;
        if let Some(image) = self.image(&*source).await? {
            match host.restore(spec, image.clone(), name.clone()).await {
                Ok(sandbox) => return Ok((sandbox, Origin::Restore)),
                // A boot would not help a program that fails by its own fault.
                Err(error @ StartError::Function { .. }) if spec.protocol != Protocol::None => return Err(error),
                Err(error) => failed_restore = Some((image, error)),
            }
        }

        // If the boot fails too, then the fault is the host's, and the snapshot is kept.
        let sandbox = host.boot(&source.prepare_boot(spec).await?, name).await?;
        if let Some((image, error)) = failed_restore {
            self.discard(&*source, &image, &error.to_string()).await;
        }
        self.rebuild_if_unusable(source).await;
        Ok((sandbox, Origin::Boot))
    }

    /// Loads the snapshot and replaces it if need be, as the next start would, but without starting a sandbox.
    pub async fn refresh(self: Arc<Self>, source: Arc<dyn SnapshotSource>) {
        if self.image(&*source).await.is_ok() {
            self.rebuild_if_unusable(source).await;
        }
    }

    /// Restores sandboxes from `image` from now on.
    pub async fn replace(&self, image: SnapshotImage) {
        self.state.lock().await.image = Image::Ready(image);
    }

    /// Waits for a load that is under way, and returns whether sandboxes can be restored.
    pub async fn is_ready(&self) -> bool {
        matches!(self.state.lock().await.image, Image::Ready(_))
    }

    /// Returns whether this host has a working snapshot or is taking one. During a load, it returns false without
    /// waiting.
    pub fn is_ready_or_rebuilding(&self) -> bool {
        self.state.try_lock().is_ok_and(|state| matches!(state.image, Image::Ready(_) | Image::Rebuilding))
    }

    /// Waits for a load that is under way.
    pub async fn wait_for_load(&self) {
        drop(self.state.lock().await);
    }

    /// Returns the image to restore from, or `None` if sandboxes have to boot for now. It loads the snapshot first if a
    /// load is due.
    async fn image(&self, source: &dyn SnapshotSource) -> Result<Option<SnapshotImage>, StartError> {
        let mut state = self.state.lock().await;
        if let Image::NotLoaded { load_from } = state.image
            && load_from <= Instant::now()
        {
            state.image = match source.load().await? {
                Loaded::Ready(image) => Image::Ready(image),
                Loaded::Outdated => Image::Unusable,
                Loaded::Unusable(cause) => {
                    self.warn_unusable(source, &cause);
                    Image::Unusable
                }
                Loaded::Unreachable(cause) => {
                    source.warn(&format!("sandboxes boot until the base snapshot can be fetched: {cause}"));
                    Image::NotLoaded { load_from: Instant::now() + RELOAD_EVERY }
                }
            };
        }
        match &state.image {
            Image::Ready(image) => Ok(Some(image.clone())),
            Image::NotLoaded { .. } | Image::Unusable | Image::Rebuilding => Ok(None),
        }
    }

    /// Stops using an image that could not be restored, unless it has been replaced in the meantime.
    async fn discard(&self, source: &dyn SnapshotSource, failed: &SnapshotImage, cause: &str) {
        let mut state = self.state.lock().await;
        if let Image::Ready(current) = &state.image
            && Arc::ptr_eq(&current.files, &failed.files)
        {
            self.warn_unusable(source, cause);
            state.image = Image::Unusable;
        }
    }

    fn warn_unusable(&self, source: &dyn SnapshotSource, cause: &str) {
        if !self.services.host.is_closing() {
            source.warn(&format!("the base snapshot cannot be used, so sandboxes boot until it is rebuilt: {cause}"));
        }
    }

    /// Starts a rebuild in the background if the snapshot is unusable, unless it is too soon after the last rebuild.
    async fn rebuild_if_unusable(self: &Arc<Self>, source: Arc<dyn SnapshotSource>) {
        let mut state = self.state.lock().await;
        if matches!(state.image, Image::Unusable) && state.rebuild_from <= Instant::now() {
            state.image = Image::Rebuilding;
            state.rebuild_from = Instant::now() + REBUILD_EVERY;
            self.services.tasks.spawn(self.clone().rebuild(source));
        }
    }

    async fn rebuild(self: Arc<Self>, source: Arc<dyn SnapshotSource>) {
        let permit = self.services.rebuilds.acquire(source.org()).await;
        let outcome = source.rebuild().await;
        drop(permit);

        let mut state = self.state.lock().await;
        // Every outcome but a new image leaves the snapshot unusable, so that a later start tries again.
        state.image = Image::Unusable;
        match outcome {
            Ok(Some(image)) => state.image = Image::Ready(image),
            Ok(None) => state.rebuild_from = Instant::now(),
            Err(_) if self.services.host.is_closing() => {}
            Err(error) => source.warn(&format!("the base snapshot could not be rebuilt: {error}")),
        }
    }
}
