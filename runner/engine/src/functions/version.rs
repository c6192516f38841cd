//! One version of a function, as a source of sandboxes: from its base snapshot, or else from a boot.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hearth_db::VersionRecord;
use hearth_model::config::{Protocol, Settings};
use hearth_model::{CODE_BOUNDS, FunctionKey};
use hearth_pool::{
    EndReason, LaunchSpec, LogSink, Origin, Pinned, PoolConfig, QuotaCharge, Sandbox, SandboxFactory, SandboxName,
    StartError,
};
use hearth_templates::archive::Content;
use tokio::sync::{Mutex, OnceCell};
use tokio::time::Instant;

use super::base_snapshot::BaseSnapshot;
use crate::egress::EgressContext;
use crate::error::Result;
use crate::secrets::SecretEnv;
use crate::services::Services;
use crate::storage::{Scratch, Storage};
use crate::telemetry::FunctionTelemetry;
use crate::telemetry::logs::Stream;

/// A short `timeout` is meant for requests, not for loading a program.
const MIN_START_TIMEOUT: Duration = Duration::from_secs(30);
pub(super) const SANDBOX_UID: u32 = 1000;

pub struct Version {
    pub record: VersionRecord,
    pub telemetry: Arc<FunctionTelemetry>,
    pub(super) pass: Arc<EgressContext>,
    pub(super) services: Arc<Services>,
    blueprint: OnceCell<LaunchSpec>,
    pub(super) base: Mutex<BaseSnapshot>,
}

impl Version {
    /// Its files are fetched when its first sandbox is wanted.
    pub(super) fn new(services: Arc<Services>, telemetry: Arc<FunctionTelemetry>, record: VersionRecord) -> Arc<Self> {
        let VersionRecord { function, number, settings, .. } = &record;
        let pass =
            EgressContext::of_version(services.egress.clone(), function, *number, &settings.rules, telemetry.clone());
        let base = Mutex::new(BaseSnapshot::in_store(record.base.clone()));
        Arc::new(Self { record, telemetry, pass, services, blueprint: OnceCell::new(), base })
    }

    pub(super) fn unpacked(
        services: Arc<Services>,
        telemetry: Arc<FunctionTelemetry>,
        record: VersionRecord,
        pass: Arc<EgressContext>,
        blueprint: LaunchSpec,
        base: BaseSnapshot,
    ) -> Arc<Self> {
        Arc::new(Self { record, telemetry, pass, services, blueprint: blueprint.into(), base: Mutex::new(base) })
    }

    /// It lacks the values of `[secret_env]`, which only a boot needs.
    pub async fn blueprint(&self) -> std::result::Result<&LaunchSpec, StartError> {
        let record = &self.record;
        let storage = &self.services.storage;
        let fetch = async || {
            let unpack = async || unpack_code(storage, &storage.fetch(&record.code).await?.0).await;
            let code = storage.layers.get(&record.code.id, unpack).await?;
            let mut layers = storage.roots(record.dependencies.as_ref().unwrap_or(&record.release)).await?;
            layers.push(code);
            if let Some(built) = &record.built {
                layers.extend(storage.roots(built).await?);
            }
            let logs = self.telemetry.log.sink(record.number);
            Result::Ok(blueprint(&record.function, &record.settings, layers, logs, self.pass.clone()))
        };
        let lost = |error| StartError::Host(format!("the function's files cannot be had: {error}; deploy it again"));
        self.blueprint.get_or_try_init(fetch).await.map_err(lost)
    }

    pub(super) async fn secrets(&self) -> std::result::Result<SecretEnv, StartError> {
        let VersionRecord { function, settings, .. } = &self.record;
        self.services.secrets.environment(&function.org, &settings.secret_env).await.map_err(StartError::Host)
    }

    pub async fn blueprint_to_boot(&self) -> std::result::Result<LaunchSpec, StartError> {
        Ok(with_secrets(self.blueprint().await?, &self.secrets().await?))
    }

    pub async fn start_as(self: &Arc<Self>, name: SandboxName) -> std::result::Result<(Sandbox, Origin), StartError> {
        let blueprint = self.blueprint().await?;
        let host = &self.services.host;
        let mut failed = None;
        if let Some(image) = self.base_image().await? {
            match host.restore(blueprint, image.clone(), name.clone()).await {
                Err(StartError::Host(cause)) => failed = Some((image, cause)),
                outcome => return outcome.map(|sandbox| (sandbox, Origin::Restore)),
            }
        }
        // If the boot fails too, the fault is the host's and not the snapshot's.
        let sandbox = host.boot(&self.blueprint_to_boot().await?, name).await?;
        self.rebuild_if_unusable(failed).await;
        Ok((sandbox, Origin::Boot))
    }

    /// Tells both the operator and the function's owner.
    pub fn note(&self, sandbox: &str, news: &str) {
        let VersionRecord { function, number, .. } = &self.record;
        if self.telemetry.may_warn() {
            tracing::warn!(
                org = function.org,
                function = function.name,
                version = number,
                sandbox,
                news,
                "about a function"
            );
        }
        self.tell_owner(sandbox, news);
    }

    pub fn tell_owner(&self, sandbox: &str, news: &str) {
        self.telemetry.log.write(self.record.number, sandbox, Stream::Hearth, &[format!("{news}\n").as_bytes()]);
    }
}

#[async_trait]
impl SandboxFactory for Version {
    fn pool_config(&self) -> PoolConfig {
        self.record.settings.rules()
    }

    fn quota_charge(&self) -> QuotaCharge {
        QuotaCharge { org: self.record.function.org.as_str().into(), memory: self.record.settings.limits.memory_bytes }
    }

    async fn start(self: Arc<Self>) -> std::result::Result<(Sandbox, Origin), StartError> {
        let began = Instant::now();
        let metrics = &self.telemetry.metrics;
        let outcome = self.start_as(SandboxName::fresh()).await;
        match &outcome {
            Ok((_, origin)) => {
                let origin = if *origin == Origin::Boot { "boot" } else { "restore" };
                metrics.start_seconds.with_label_values(&[origin]).observe(began.elapsed().as_secs_f64());
            }
            Err(_) if self.services.host.is_closing() => {}
            Err(error) => {
                metrics.sandbox_failures.with_label_values(&["start"]).inc();
                self.note("-", &format!("a sandbox did not start: {error}"));
            }
        }
        outcome
    }

    fn on_exit(&self, sandbox: &str, end: &EndReason) {
        let cause = match end {
            EndReason::Exited(..) => "exit",
            EndReason::TooManyProcesses => "processes",
            EndReason::OutOfMemory { .. } => "memory",
            EndReason::OutOfDiskShare => "disk",
            EndReason::NotStarted(_) | EndReason::Lost(_) | EndReason::Retired => "lost",
        };
        self.telemetry.metrics.sandbox_failures.with_label_values(&[cause]).inc();
        self.note(sandbox, &end.to_string());
    }
}

/// Makes the layer that holds `/app`, from the folder that holds a version's archive.
pub(super) async fn unpack_code(storage: &Storage, files: &Path) -> Result<Scratch> {
    storage.make_layer(files, Content::Code { owner: SANDBOX_UID }, CODE_BOUNDS).await
}

pub(super) fn blueprint(
    function: &FunctionKey,
    settings: &Settings,
    layers: Vec<Pinned>,
    logs: Arc<dyn LogSink>,
    pass: Arc<EgressContext>,
) -> LaunchSpec {
    LaunchSpec {
        org: function.org.clone(),
        layers,
        toolkit: None,
        limits: settings.limits,
        program: settings.program(&function.name),
        protocol: match settings.protocol {
            Protocol::Http => hearth_pool::Protocol::Http { port: settings.port },
            Protocol::Stdio => hearth_pool::Protocol::Stdio,
            Protocol::Lambda => {
                hearth_pool::Protocol::Lambda { name: function.name.clone(), timeout: settings.timeout() }
            }
        },
        timeout: settings.timeout().max(MIN_START_TIMEOUT),
        warmup: settings.warmup.clone(),
        after_restore: settings.after_restore.clone(),
        logs,
        egress: Some(pass),
        keeps_alive: Arc::default(),
    }
}

pub(super) fn with_secrets(blueprint: &LaunchSpec, secrets: &SecretEnv) -> LaunchSpec {
    let mut blueprint = blueprint.clone();
    blueprint.program.env.extend(secrets.variables.clone());
    blueprint
}
