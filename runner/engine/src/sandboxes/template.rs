//! Starts the sandboxes that are made from a template, and so belong to no function.

use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use hearth_db::Release;
use hearth_model::config::DEFAULT_LIMITS;
use hearth_pool::{
    EndReason, LaunchSpec, LogSink, Origin, Pinned, PoolConfig, Program, Protocol, QuotaCharge, Sandbox,
    SandboxFactory, SandboxName, SnapshotImage, SnapshotPoint, SnapshotSetting, SnapshotTiming, StartCommand,
    StartError,
};
use hearth_runtime::Limits;
use hearth_templates::image::Defaults;
use hearth_templates::instructions::build_variables;

use crate::base_snapshot::{BaseSnapshot, Loaded, SnapshotSource};
use crate::builds::{BuildLog, wait_for_slot};
use crate::egress::EgressContext;
use crate::error::{self, Code, Error};
use crate::failpoint::hurried;
use crate::services::Services;

const START_TIMEOUT: Duration = Duration::from_secs(30);
/// How long a template's ready check may go on failing.
const READY_TIMEOUT: Duration = Duration::from_secs(600);
/// The size of the pool of a template that does not set `warm`.
const DEFAULT_WARM: usize = 2;
const RECENT: Duration = Duration::from_secs(900);
const DEFAULT_USER: &str = "sandbox";

#[derive(Clone, PartialEq, Eq, Hash)]
pub(super) struct TemplateKey {
    pub org: String,
    pub release: String,
}

/// One release of a template, as a source of sandboxes for one org.
pub(super) struct Template {
    pub key: TemplateKey,
    services: Arc<Services>,
    /// How to start a sandbox with the template's own limits.
    pub spec: LaunchSpec,
    warm: usize,
    snapshot_setting: SnapshotSetting,
    base_snapshot: Arc<BaseSnapshot>,
    last_start: parking_lot::Mutex<Option<Instant>>,
    /// This is held while a build tries the start command, which is before the release has a tag.
    trial: tokio::sync::Mutex<()>,
}

/// Returns the limits of a sandbox whose creator has chosen none.
pub fn default_limits(defaults: &Defaults) -> Limits {
    let own = &defaults.sandbox;
    Limits {
        memory_bytes: own.memory_bytes.unwrap_or(DEFAULT_LIMITS.memory_bytes),
        cpus: own.millicpus.map_or(DEFAULT_LIMITS.cpus, |millicpus| f64::from(millicpus) / 1000.0),
        disk_bytes: own.disk_bytes.unwrap_or(DEFAULT_LIMITS.disk_bytes),
    }
}

fn start_command(defaults: &Defaults) -> Option<StartCommand> {
    let start = defaults.sandbox.start.clone()?;
    let program = Program {
        argv: start.command,
        env: build_variables(defaults),
        dir: defaults.workdir.clone().unwrap_or_default(),
        user: start.user.or(defaults.user.clone()).unwrap_or(DEFAULT_USER.into()),
        ..Program::default()
    };
    Some(StartCommand { program, ready_check: start.ready, timeout: hurried(READY_TIMEOUT) })
}

/// Returns the error for the creator of a sandbox, or the builder of a template, that did not start.
pub(super) fn start_error(error: StartError) -> Error {
    match error {
        StartError::Host(_) => error.into(),
        StartError::Function { cause, output } if output.trim().is_empty() => Code::FunctionFailed.because(cause),
        StartError::Function { cause, output } => {
            Code::FunctionFailed.because(format!("{cause}. Its last output:\n{}", output.trim_end()))
        }
    }
}

impl Template {
    pub fn new(
        services: Arc<Services>,
        org: &str,
        release: &Release,
        layers: Vec<Pinned>,
        logs: Arc<dyn LogSink>,
    ) -> Self {
        let defaults = &release.defaults;
        let spec = LaunchSpec {
            org: org.into(),
            layers,
            limits: default_limits(defaults),
            toolkit: None,
            program: Program { dir: "/home/sandbox".into(), user: DEFAULT_USER.into(), ..Program::default() },
            protocol: Protocol::None,
            has_sudo: defaults.sandbox.sudo == Some(true),
            start_command: start_command(defaults),
            timeout: START_TIMEOUT,
            warmup: Vec::new(),
            after_restore: None,
            logs,
            egress: Some(EgressContext::for_template(services.egress.clone(), org)),
            habits: Arc::default(),
            connection: hearth_pool::ConnectionSetting::Relay,
        };
        let snapshot_setting = match defaults.sandbox.start.as_ref().map(|start| start.is_in_snapshot) {
            None | Some(Some(true)) => SnapshotSetting::AfterStart,
            Some(Some(false)) => SnapshotSetting::BeforeStart,
            Some(None) => SnapshotSetting::Auto,
        };
        Self {
            key: TemplateKey { org: org.into(), release: release.id.clone() },
            base_snapshot: BaseSnapshot::new(services.clone(), None),
            services,
            spec,
            warm: defaults.sandbox.warm.unwrap_or(DEFAULT_WARM),
            snapshot_setting,
            last_start: parking_lot::Mutex::default(),
            trial: tokio::sync::Mutex::default(),
        }
    }

    /// Starts a sandbox with these limits. The base snapshot fixes some limits at the template's, so a sandbox that
    /// changes those has to boot.
    pub async fn start_as(
        self: &Arc<Self>,
        name: SandboxName,
        limits: Limits,
    ) -> Result<(Sandbox, Origin), StartError> {
        *self.last_start.lock() = Some(Instant::now());
        let host = &self.services.host;
        let runtime = host.runtime();
        let spec = LaunchSpec { limits, ..self.spec.clone() };
        let fits_snapshot = runtime.conflicting_limit(&self.spec.limits, &limits).is_none()
            && runtime.cores(&self.spec.limits) == runtime.cores(&limits);
        if fits_snapshot {
            self.base_snapshot.start(self.clone(), &spec, name).await
        } else {
            Ok((host.boot(&spec, name).await?, Origin::Boot))
        }
    }

    /// Takes the base snapshot, unless that has been done or tried.
    pub async fn prepare(self: &Arc<Self>) {
        if self.base_snapshot.is_ready().await {
            return;
        }
        // Without room, the snapshot is left to the first sandbox, whose creator gets the error if there is still none.
        if let Ok(_memory) = self.services.reserve_memory(self.quota_charge(), None).await {
            self.base_snapshot.clone().refresh(self.clone()).await;
        }
    }

    pub fn has_recent_sandbox(&self) -> bool {
        self.last_start.lock().is_some_and(|start| start.elapsed() < RECENT)
    }

    pub fn is_trying_start_command(&self) -> bool {
        self.trial.try_lock().is_err()
    }

    /// Fails unless the start command gets a copy of the base snapshot ready. That snapshot is then used on this host.
    pub async fn try_start_command(&self, build_log: &BuildLog) -> error::Result<()> {
        let _trial = self.trial.lock().await;
        if self.spec.start_command.is_none() || self.base_snapshot.is_ready_or_rebuilding() {
            return Ok(());
        }
        let _slot = wait_for_slot(&self.services.rebuilds, &self.key.org, build_log).await?;
        let _memory = self.services.reserve_memory(self.quota_charge(), None).await?;
        build_log.say("running the start command, and waiting up to 10 minutes for its ready check to pass").await;
        let (image, point) = self.take_snapshot().await?;
        self.services.host.verify_base_snapshot(&self.spec, image.clone()).await.map_err(start_error)?;
        self.base_snapshot.replace(image).await;

        if self.snapshot_setting == SnapshotSetting::Auto && point.taken == SnapshotTiming::BeforeStart {
            build_log.say(format!("each sandbox runs the start command itself, because {}", point.reason)).await;
        }
        Ok(())
    }

    async fn take_snapshot(&self) -> error::Result<(SnapshotImage, SnapshotPoint)> {
        let files = self.services.storage.scratch_folder()?;
        let taking = self.services.host.take_base_snapshot(&self.spec, self.snapshot_setting, &files);
        let point = taking.await.map_err(start_error)?;
        Ok((SnapshotImage { files: Arc::new(files), taken: point.taken }, point))
    }
}

/// A template's base snapshot holds nothing that cannot be made again, so each server takes its own and never stores it.
#[async_trait]
impl SnapshotSource for Template {
    fn org(&self) -> &str {
        &self.key.org
    }

    async fn load(&self) -> Result<Loaded, StartError> {
        Ok(match self.take_snapshot().await {
            Ok((image, _point)) => Loaded::Ready(image),
            Err(error) => Loaded::Unusable(error.to_string()),
        })
    }

    async fn rebuild(&self) -> error::Result<Option<SnapshotImage>> {
        self.take_snapshot().await.map(|(image, _point)| Some(image))
    }

    /// A template has no log of its own, so problems with its snapshot go to the server's log only.
    fn warn(&self, message: &str) {
        tracing::warn!(org = self.key.org, release = self.key.release, "about a template: {message}");
    }
}

#[async_trait]
impl SandboxFactory for Template {
    fn pool_config(&self) -> PoolConfig {
        PoolConfig {
            warm: self.warm,
            max: 2 * self.warm.max(1),
            queue: 0,
            concurrency: 1,
            single_use: true,
            linger: Duration::ZERO,
            background: Duration::ZERO,
        }
    }

    fn quota_charge(&self) -> QuotaCharge {
        QuotaCharge { org: self.key.org.as_str().into(), memory: self.spec.limits.memory_bytes }
    }

    async fn start(self: Arc<Self>) -> Result<(Sandbox, Origin), StartError> {
        self.start_as(SandboxName::fresh(), self.spec.limits).await
    }

    fn on_exit(&self, sandbox: &str, reason: &EndReason) {
        tracing::warn!(sandbox, "an unused sandbox has ended: {reason}");
    }
}
