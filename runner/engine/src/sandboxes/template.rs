//! Starts the sandboxes that are made from a template, and so run no program of their own.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hearth_model::config::DEFAULT_LIMITS;
use hearth_pool::{
    EndReason, LaunchSpec, NullLogSink, Origin, Pinned, Pool, PoolConfig, Program, Protocol, QuotaCharge, RunOn,
    Sandbox, SandboxFactory, SandboxName, SnapshotImage, SnapshotSetting, StartError,
};
use hearth_runtime::Limits;
use parking_lot::Mutex;

use crate::base_snapshot::{BaseSnapshot, Loaded, SnapshotSource};
use crate::egress::EgressContext;
use crate::error;
use crate::services::Services;

const START_TIMEOUT: Duration = Duration::from_secs(30);
const POOL: PoolConfig = PoolConfig {
    warm: 2,
    max: 4,
    queue: 0,
    concurrency: 1,
    single_use: true,
    linger: Duration::ZERO,
    background: Duration::ZERO,
};

#[derive(Clone, PartialEq, Eq, Hash)]
struct TemplateKey {
    org: String,
    release: String,
}

/// The template releases that sandboxes have been made from. Orgs share neither a base snapshot nor a pool.
pub(super) struct TemplateCache {
    services: Arc<Services>,
    templates: Mutex<HashMap<TemplateKey, Arc<Template>>>,
    pools: Mutex<HashMap<TemplateKey, Arc<Pool<Template>>>>,
}

impl TemplateCache {
    pub fn new(services: Arc<Services>) -> Self {
        Self { services, templates: Mutex::default(), pools: Mutex::default() }
    }

    /// Returns a release as the org uses it. Its layers are unpacked on the first use.
    pub async fn get(&self, org: &str, release: &str) -> error::Result<Arc<Template>> {
        let key = TemplateKey { org: org.into(), release: release.into() };
        if let Some(template) = self.templates.lock().get(&key) {
            return Ok(template.clone());
        }
        let layers = self.services.storage.release_layers(release).await?;
        let new_template = || Arc::new(Template::new(self.services.clone(), key.clone(), layers));
        Ok(self.templates.lock().entry(key.clone()).or_insert_with(new_template).clone())
    }

    /// Returns the template's warm pool, which is opened by the first sandbox that could have come from it.
    pub fn pool(&self, template: &Arc<Template>) -> Arc<Pool<Template>> {
        let open = || Pool::open(self.services.host.clone(), template.clone());
        self.pools.lock().entry(template.key.clone()).or_insert_with(open).clone()
    }

    /// Drops the releases that no tag names any more, and closes their pools.
    pub async fn forget_untagged(&self) -> error::Result<()> {
        let tagged = self.services.db.tagged_releases().await?;
        self.templates.lock().retain(|key, _| tagged.contains(&key.release));
        for (_, pool) in self.pools.lock().extract_if(|key, _| !tagged.contains(&key.release)) {
            pool.close(RunOn::NoLonger);
        }
        Ok(())
    }
}

/// One release of a template, as a source of sandboxes for one org.
pub(super) struct Template {
    key: TemplateKey,
    services: Arc<Services>,
    pub spec: LaunchSpec,
    base_snapshot: Arc<BaseSnapshot>,
}

impl Template {
    fn new(services: Arc<Services>, key: TemplateKey, layers: Vec<Pinned>) -> Self {
        let program = Program { dir: "/home/sandbox".into(), user: "sandbox".into(), ..Program::default() };
        let spec = LaunchSpec {
            org: key.org.clone(),
            layers,
            limits: DEFAULT_LIMITS,
            toolkit: None,
            program,
            protocol: Protocol::None,
            timeout: START_TIMEOUT,
            warmup: Vec::new(),
            after_restore: None,
            logs: Arc::new(NullLogSink),
            egress: Some(EgressContext::for_template(services.egress.clone(), &key.org)),
            keeps_alive: Arc::default(),
            connection: hearth_pool::ConnectionSetting::Relay,
        };
        Self { key, base_snapshot: BaseSnapshot::new(services.clone(), None), services, spec }
    }

    /// Starts a sandbox with these limits. The base snapshot fixes some limits at their defaults, so a sandbox that
    /// changes those has to boot.
    pub async fn start_as(
        self: &Arc<Self>,
        name: SandboxName,
        limits: Limits,
    ) -> Result<(Sandbox, Origin), StartError> {
        let host = &self.services.host;
        let runtime = host.runtime();
        let spec = LaunchSpec { limits, ..self.spec.clone() };
        let fits_snapshot = runtime.conflicting_limit(&DEFAULT_LIMITS, &limits).is_none()
            && runtime.cores(&DEFAULT_LIMITS) == runtime.cores(&limits);
        if fits_snapshot {
            self.base_snapshot.start(self.clone(), &spec, name).await
        } else {
            Ok((host.boot(&spec, name).await?, Origin::Boot))
        }
    }

    async fn take_snapshot(&self) -> error::Result<SnapshotImage> {
        let files = self.services.storage.scratch_folder()?;
        let point = self.services.host.take_base_snapshot(&self.spec, SnapshotSetting::AfterStart, &files).await?;
        Ok(SnapshotImage { files: Arc::new(files), taken: point.taken })
    }
}

/// A template's base snapshot is quick to take and holds nothing of value, so each server takes its own and never
/// stores it.
#[async_trait]
impl SnapshotSource for Template {
    fn org(&self) -> &str {
        &self.key.org
    }

    async fn load(&self) -> Result<Loaded, StartError> {
        Ok(match self.take_snapshot().await {
            Ok(image) => Loaded::Ready(image),
            Err(error) => Loaded::Unusable(error.to_string()),
        })
    }

    async fn rebuild(&self) -> error::Result<Option<SnapshotImage>> {
        self.take_snapshot().await.map(Some)
    }

    /// A template has no log of its own, so problems with its snapshot go to the server's log only.
    fn warn(&self, message: &str) {
        tracing::warn!(org = self.key.org, release = self.key.release, "about a template: {message}");
    }
}

#[async_trait]
impl SandboxFactory for Template {
    fn pool_config(&self) -> PoolConfig {
        POOL
    }

    fn quota_charge(&self) -> QuotaCharge {
        QuotaCharge { org: self.key.org.as_str().into(), memory: DEFAULT_LIMITS.memory_bytes }
    }

    async fn start(self: Arc<Self>) -> Result<(Sandbox, Origin), StartError> {
        self.start_as(SandboxName::fresh(), DEFAULT_LIMITS).await
    }

    fn on_exit(&self, sandbox: &str, reason: &EndReason) {
        tracing::warn!(sandbox, "an unused sandbox has ended: {reason}");
    }
}
