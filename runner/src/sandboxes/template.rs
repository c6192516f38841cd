//! A template's release with no program, as a source of sandboxes for one org.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hearth_pool::{
    BaseImage, Blueprint, Claim, End, Name, Origin, Pinned, Program, Protocol, Rules, Sandbox, SnapshotSetting, Source,
    StartError, Unheard,
};
use hearth_runtime::Limits;
use tokio::sync::OnceCell;

use crate::config::DEFAULT_LIMITS;
use crate::egress::Pass;
use crate::services::Services;

pub(super) struct Template {
    services: Arc<Services>,
    pub blueprint: Blueprint,
    /// The base snapshot. It takes a moment to make and holds nothing of value, so each server makes its own.
    image: OnceCell<BaseImage>,
}

impl Template {
    pub fn new(services: Arc<Services>, org: &str, layers: Vec<Pinned>) -> Self {
        let blueprint = Blueprint {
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
            patience: Duration::from_secs(30),
            warmup: Vec::new(),
            after_restore: None,
            logs: Arc::new(Unheard),
            egress: Some(Pass::of_template(services.egress.clone(), org)),
            keeps_alive: Arc::default(),
        };
        Self { services, blueprint, image: OnceCell::new() }
    }

    /// A snapshot fixes some of the limits, and others than its own mean a boot.
    pub async fn start_as(&self, name: Name, limits: Limits) -> Result<(Sandbox, Origin), StartError> {
        let (host, blueprint) = (&self.services.host, Blueprint { limits, ..self.blueprint.clone() });
        let runtime = host.runtime();
        if runtime.fixes(&DEFAULT_LIMITS, &limits).is_none() && runtime.cores(&DEFAULT_LIMITS) == runtime.cores(&limits)
        {
            let restore = async {
                host.restore(&blueprint, self.image.get_or_try_init(|| self.bake()).await?.clone(), name.clone()).await
            };
            match restore.await {
                Ok(sandbox) => return Ok((sandbox, Origin::Restore)),
                Err(error) if host.is_closing() => return Err(error),
                Err(error) => tracing::warn!("a template's base snapshot cannot be used, so a sandbox boots: {error}"),
            }
        }
        host.boot(&blueprint, name).await.map(|sandbox| (sandbox, Origin::Boot))
    }

    async fn bake(&self) -> Result<BaseImage, StartError> {
        let image = self.services.storage.scratch_folder().map_err(|error| StartError::Host(error.to_string()))?;
        let taken = self.services.host.bake(&self.blueprint, SnapshotSetting::AfterStart, &image).await?.taken;
        Ok(BaseImage { files: Arc::new(image), taken })
    }
}

#[async_trait]
impl Source for Template {
    fn rules(&self) -> Rules {
        Rules { warm: 2, max: 4, queue: 0, concurrency: 1, single_use: true }
    }

    fn claim(&self) -> Claim {
        Claim { org: self.blueprint.org.as_str().into(), memory: DEFAULT_LIMITS.memory_bytes }
    }

    async fn start(self: Arc<Self>) -> Result<(Sandbox, Origin), StartError> {
        self.start_as(Name::fresh(), DEFAULT_LIMITS).await
    }

    fn mourn(&self, sandbox: &str, end: &End) {
        tracing::warn!(sandbox, "an unused sandbox has ended: {end}");
    }
}
