//! A template's release with no program, as a source of sandboxes for one org.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hearth_model::config::DEFAULT_LIMITS;
use hearth_pool::{
    EndReason, LaunchSpec, NullLogSink, Origin, Pinned, PoolConfig, Program, Protocol, QuotaCharge, Sandbox,
    SandboxFactory, SandboxName, SnapshotImage, SnapshotSetting, StartError,
};
use hearth_runtime::Limits;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::egress::EgressContext;
use crate::services::Services;

const REBUILD_EVERY: Duration = Duration::from_secs(60);

pub(super) struct Template {
    services: Arc<Services>,
    pub blueprint: LaunchSpec,
    base: Mutex<BaseSnapshot>,
}

/// It takes a moment to make and holds nothing of value, so each server makes its own.
#[derive(Default)]
struct BaseSnapshot {
    image: Option<SnapshotImage>,
    /// Whether one has been tried before, so that the next is a rebuild.
    has_been_baked: bool,
    rebuilt_at: Option<Instant>,
}

impl Template {
    pub fn new(services: Arc<Services>, org: &str, layers: Vec<Pinned>) -> Self {
        let blueprint = LaunchSpec {
            org: org.into(),
            layers,
            limits: DEFAULT_LIMITS,
            toolkit: None,
            program: Program {
                argv: Vec::new(),
                env: Default::default(),
                dir: "/home/sandbox".into(),
                user: "sandbox".into(),
            },
            protocol: Protocol::None,
            timeout: Duration::from_secs(30),
            warmup: Vec::new(),
            after_restore: None,
            logs: Arc::new(NullLogSink),
            egress: Some(EgressContext::of_template(services.egress.clone(), org)),
            keeps_alive: Arc::default(),
        };
        Self { services, blueprint, base: Mutex::default() }
    }

    /// A snapshot fixes some of the limits, and others than its own mean a boot.
    pub async fn start_as(&self, name: SandboxName, limits: Limits) -> Result<(Sandbox, Origin), StartError> {
        let host = &self.services.host;
        let blueprint = LaunchSpec { limits, ..self.blueprint.clone() };
        let runtime = host.runtime();
        let fits_snapshot = runtime.conflicting_limit(&DEFAULT_LIMITS, &limits).is_none()
            && runtime.cores(&DEFAULT_LIMITS) == runtime.cores(&limits);
        let mut failed = None;
        if fits_snapshot && let Some(image) = self.base_image().await {
            match host.restore(&blueprint, image.clone(), name.clone()).await {
                Ok(sandbox) => return Ok((sandbox, Origin::Restore)),
                Err(error) if host.is_closing() => return Err(error),
                Err(error) => failed = Some((image, error)),
            }
        }
        // If the boot fails too, the fault is the host's and not the snapshot's.
        let sandbox = host.boot(&blueprint, name).await?;
        if let Some((failed, error)) = failed {
            let mut base = self.base.lock().await;
            if base.image.take_if(|image| Arc::ptr_eq(&image.files, &failed.files)).is_some() {
                tracing::warn!("a template's base snapshot cannot be used, so it is taken again: {error}");
            }
        }
        Ok((sandbox, Origin::Boot))
    }

    /// `None` means that sandboxes must boot for now.
    async fn base_image(&self) -> Option<SnapshotImage> {
        let mut base = self.base.lock().await;
        if base.image.is_none() && base.rebuilt_at.is_none_or(|at| at.elapsed() >= REBUILD_EVERY) {
            match self.bake().await {
                Ok(image) => base.image = Some(image),
                Err(_) if self.services.host.is_closing() => {}
                Err(error) => tracing::warn!("a template's base snapshot cannot be taken, so sandboxes boot: {error}"),
            }
            base.rebuilt_at = base.has_been_baked.then(Instant::now);
            base.has_been_baked = true;
        }
        base.image.clone()
    }

    async fn bake(&self) -> Result<SnapshotImage, StartError> {
        let image = self.services.storage.scratch_folder().map_err(|error| StartError::Host(error.to_string()))?;
        let taken =
            self.services.host.take_base_snapshot(&self.blueprint, SnapshotSetting::AfterStart, &image).await?.taken;
        Ok(SnapshotImage { files: Arc::new(image), taken })
    }
}

#[async_trait]
impl SandboxFactory for Template {
    fn pool_config(&self) -> PoolConfig {
        PoolConfig { warm: 2, max: 4, queue: 0, concurrency: 1, single_use: true }
    }

    fn quota_charge(&self) -> QuotaCharge {
        QuotaCharge { org: self.blueprint.org.as_str().into(), memory: DEFAULT_LIMITS.memory_bytes }
    }

    async fn start(self: Arc<Self>) -> Result<(Sandbox, Origin), StartError> {
        self.start_as(SandboxName::fresh(), DEFAULT_LIMITS).await
    }

    fn on_exit(&self, sandbox: &str, end: &EndReason) {
        tracing::warn!(sandbox, "an unused sandbox has ended: {end}");
    }
}
