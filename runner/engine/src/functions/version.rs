//! One version of a function, as the source of its sandboxes.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use hearth_db::VersionRecord;
use hearth_model::config::{Protocol, Settings};
use hearth_model::{CODE_BOUNDS, FunctionKey};
use hearth_pool::{
    Cut, EndReason, LaunchSpec, LogSink, Origin, Pinned, PoolConfig, QuotaCharge, Sandbox, SandboxFactory, SandboxName,
    SnapshotImage, SnapshotPoint, StartError,
};
use hearth_store::ObjectRef;
use hearth_templates::archive::Content;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use crate::base_snapshot::BaseSnapshot;
use crate::egress::EgressContext;
use crate::error;
use crate::secrets::SecretEnv;
use crate::services::Services;
use crate::storage::{Scratch, Storage};
use crate::telemetry::FunctionTelemetry;
use crate::telemetry::logs::{NO_SANDBOX, Stream};

/// A program has at least this long to start. A short `timeout` is meant for requests, and not for loading the program.
const MIN_START_TIMEOUT: Duration = Duration::from_secs(30);
/// The id of the user `sandbox`, who owns the code folder.
pub(super) const SANDBOX_UID: u32 = 1000;

/// One version of a function, from which this host can start sandboxes.
pub struct Version {
    pub record: VersionRecord,
    pub telemetry: Arc<FunctionTelemetry>,
    pub(super) egress: Arc<EgressContext>,
    pub(super) services: Arc<Services>,
    pub(super) base_snapshot: Arc<BaseSnapshot>,
    pub(super) snapshot_facts: Mutex<SnapshotFacts>,
    launch_spec: OnceCell<LaunchSpec>,
}

/// What this host knows of the base snapshot that it uses for a version.
pub(super) struct SnapshotFacts {
    /// The snapshot in the store. After a rebuild, this differs from the one in the version's record.
    pub object: ObjectRef,
    /// This is known once the snapshot has been loaded or rebuilt.
    pub point: Option<SnapshotPoint>,
    /// Identifies the values of `[secret_env]` that the version's sandboxes have. This is known once the first sandbox
    /// has been wanted.
    pub secrets_stamp: Option<String>,
}

/// What a deploy has on the disk already, so that the new version need not fetch it from the store.
pub(super) struct Unpacked {
    pub egress: Arc<EgressContext>,
    pub launch_spec: LaunchSpec,
    pub snapshot_files: Pinned,
    pub point: SnapshotPoint,
    pub secrets_stamp: String,
}

impl Version {
    /// Creates a version from its record. Its layers and base snapshot are fetched when its first sandbox is wanted.
    pub(super) fn from_record(
        services: Arc<Services>,
        telemetry: Arc<FunctionTelemetry>,
        record: VersionRecord,
    ) -> Arc<Self> {
        let VersionRecord { function, number, settings, .. } = &record;
        let egress =
            EgressContext::for_version(services.egress.clone(), function, *number, settings, telemetry.clone());
        let facts = SnapshotFacts { object: record.base.clone(), point: None, secrets_stamp: None };
        Arc::new(Self {
            record,
            telemetry,
            egress,
            base_snapshot: BaseSnapshot::new(services.clone(), None),
            services,
            snapshot_facts: Mutex::new(facts),
            launch_spec: OnceCell::new(),
        })
    }

    /// Creates a version from what its deploy has left on the disk.
    pub(super) fn just_deployed(
        services: Arc<Services>,
        telemetry: Arc<FunctionTelemetry>,
        record: VersionRecord,
        unpacked: Unpacked,
    ) -> Arc<Self> {
        let image = SnapshotImage { files: unpacked.snapshot_files, taken: unpacked.point.taken };
        let facts = SnapshotFacts {
            object: record.base.clone(),
            point: Some(unpacked.point),
            secrets_stamp: Some(unpacked.secrets_stamp),
        };
        Arc::new(Self {
            record,
            telemetry,
            egress: unpacked.egress,
            base_snapshot: BaseSnapshot::new(services.clone(), Some(image)),
            services,
            snapshot_facts: Mutex::new(facts),
            launch_spec: unpacked.launch_spec.into(),
        })
    }

    /// Starts a sandbox of this version: from its base snapshot if possible, and otherwise by booting.
    pub(crate) async fn start_as(self: &Arc<Self>, name: SandboxName) -> Result<(Sandbox, Origin), StartError> {
        let spec = self.launch_spec().await?;
        self.base_snapshot.start(self.clone(), spec, name).await
    }

    /// Returns how to run this version, and unpacks its layers on the first call. The result lacks the values of
    /// `[secret_env]`, which only a boot needs.
    pub(crate) async fn launch_spec(&self) -> Result<&LaunchSpec, StartError> {
        let record = &self.record;
        let unpack = async || {
            let layers = self.unpack_layers().await?;
            let logs = self.telemetry.log.sink(record.number);
            error::Result::Ok(launch_spec(&record.function, &record.settings, layers, logs, self.egress.clone()))
        };
        self.launch_spec
            .get_or_try_init(unpack)
            .await
            .map_err(|error| StartError::Host(format!("the function's files cannot be had: {error}; deploy it again")))
    }

    /// Returns the layers from the bottom up: the template, the dependencies, the code, and what `build` wrote.
    async fn unpack_layers(&self) -> error::Result<Vec<Pinned>> {
        let record = &self.record;
        let storage = &self.services.storage;
        let fetch_code = async || {
            let (folder, _about) = storage.fetch(&record.code).await?;
            unpack_code(storage, &folder).await
        };

        // The dependencies are a release on top of the template's, so their layers include the template's.
        let mut layers = storage.release_layers(record.dependencies.as_ref().unwrap_or(&record.release)).await?;
        if !record.settings.has_dockerfile {
            layers.push(storage.layers.get(&record.code.id, fetch_code).await?);
        }
        if let Some(built) = &record.built {
            layers.extend(storage.release_layers(built).await?);
        }
        Ok(layers)
    }

    /// Returns `spec` without the files that this version's release steps wrote.
    pub(crate) fn without_release_layer(&self, spec: &LaunchSpec) -> LaunchSpec {
        let mut spec = spec.clone();
        if self.record.settings.has_release_layer {
            spec.layers.pop();
        }
        spec
    }

    /// Returns the current values of `[secret_env]`.
    pub(super) async fn secret_env(&self) -> Result<SecretEnv, StartError> {
        let VersionRecord { function, settings, .. } = &self.record;
        self.services.secrets.environment(&function.org, &settings.secret_env).await.map_err(StartError::Host)
    }

    /// Returns `spec` with the current values of `[secret_env]` in its environment.
    pub(crate) async fn add_secrets(&self, spec: &LaunchSpec) -> Result<LaunchSpec, StartError> {
        Ok(with_secrets(spec, &self.secret_env().await?))
    }

    /// Writes a warning to the server's log, for the operator, and to the function's log, for its owner. The server's
    /// log is skipped while the function causes too many warnings.
    pub fn log_warning(&self, sandbox: &str, message: &str) {
        let VersionRecord { function, number, .. } = &self.record;
        if self.telemetry.may_warn() {
            tracing::warn!(
                org = function.org,
                function = function.name,
                version = number,
                sandbox,
                news = message,
                "about a function"
            );
        }
        self.log_for_owner(sandbox, message);
    }

    /// Writes a line to the function's log only.
    pub(crate) fn log_for_owner(&self, sandbox: &str, message: &str) {
        self.telemetry.log.write(self.record.number, sandbox, Stream::Hearth, &[format!("{message}\n").as_bytes()]);
    }
}

#[async_trait]
impl SandboxFactory for Version {
    fn pool_config(&self) -> PoolConfig {
        self.record.settings.pool_config()
    }

    fn quota_charge(&self) -> QuotaCharge {
        QuotaCharge { org: self.record.function.org.as_str().into(), memory: self.record.settings.limits.memory_bytes }
    }

    async fn start(self: Arc<Self>) -> Result<(Sandbox, Origin), StartError> {
        let began = Instant::now();
        let metrics = &self.telemetry.metrics;
        let outcome = self.start_as(SandboxName::fresh()).await;
        match &outcome {
            Ok((_, origin)) => {
                let label = if *origin == Origin::Boot { "boot" } else { "restore" };
                metrics.start_seconds.with_label_values(&[label]).observe(began.elapsed().as_secs_f64());
            }
            Err(_) if self.services.host.is_closing() => {}
            Err(error) => {
                metrics.sandbox_failures.with_label_values(&["start"]).inc();
                self.log_warning(NO_SANDBOX, &format!("a sandbox did not start: {error}"));
            }
        }
        outcome
    }

    fn on_exit(&self, sandbox: &str, reason: &EndReason) {
        let label = match reason {
            EndReason::Exited(..) => "exit",
            EndReason::TooManyProcesses => "processes",
            EndReason::OutOfMemory { .. } => "memory",
            EndReason::OutOfDiskShare => "disk",
            EndReason::NotStarted(_) | EndReason::Lost(_) | EndReason::Retired => "lost",
        };
        self.telemetry.metrics.sandbox_failures.with_label_values(&[label]).inc();
        self.log_warning(sandbox, &reason.to_string());
    }

    fn on_cut(&self, sandbox: &str, cut: Cut) {
        self.log_for_owner(sandbox, &format!("any work that this sandbox had left was cut short: {cut}"));
    }
}

/// Makes the layer that holds `/app`, from the folder that holds a version's archive.
pub(super) async fn unpack_code(storage: &Storage, folder: &Path) -> error::Result<Scratch> {
    storage.make_layer(folder, Content::Code { owner: SANDBOX_UID }, CODE_BOUNDS).await
}

/// Returns how to run a function with these settings and layers, without the values of its secrets.
pub(super) fn launch_spec(
    function: &FunctionKey,
    settings: &Settings,
    layers: Vec<Pinned>,
    logs: Arc<dyn LogSink>,
    egress: Arc<EgressContext>,
) -> LaunchSpec {
    let protocol = match settings.protocol {
        Protocol::Http => hearth_pool::Protocol::Http { port: settings.port },
        Protocol::Stdio => hearth_pool::Protocol::Stdio,
        Protocol::Lambda => hearth_pool::Protocol::Lambda { name: function.name.clone(), timeout: settings.timeout() },
    };
    let mut program = settings.program(&function.name);
    // Only a server that runs as root can keep the owners that a Dockerfile has set.
    program.keeps_dir_owner = settings.has_dockerfile && rustix::process::geteuid().is_root();
    LaunchSpec {
        org: function.org.clone(),
        layers,
        toolkit: None,
        limits: settings.limits,
        program,
        protocol,
        connection: settings.connection,
        timeout: settings.timeout().max(MIN_START_TIMEOUT),
        warmup: settings.warmup.clone(),
        after_restore: settings.after_restore.clone(),
        logs,
        egress: Some(egress),
        has_sudo: false,
        start_command: None,
        habits: Arc::default(),
    }
}

pub(super) fn with_secrets(spec: &LaunchSpec, secrets: &SecretEnv) -> LaunchSpec {
    let mut spec = spec.clone();
    spec.program.env.extend(secrets.variables.clone());
    spec
}
