//! Deploys a new version: builds it, takes its base snapshot, checks that a copy works, stores it, and switches to it.
//!
//! The old version serves until the last step, so a deploy that fails before that changes nothing.

use std::path::Path;
use std::sync::Arc;

use hearth_db::{NewVersion, VersionRecord};
use hearth_model::config::{Project, Settings, check_name};
use hearth_model::{FunctionKey, clock};
use hearth_pool::{LaunchSpec, Pinned, SnapshotImage, SnapshotOutcome, SnapshotPoint};
use hearth_store::Written;
use serde_json::Value;

use super::build::Built;
use super::registry::{Function, Functions};
use super::stored_snapshot;
use super::turns::{ChangeKind, Turn};
use super::version::{self, Unpacked, Version};
use crate::builds::BuildOptions;
use crate::egress::EgressContext;
use crate::error::{Code, Error, Result};
use crate::secrets::SecretEnv;
use crate::services::Services;
use crate::storage::{Content, Scratch};
use crate::telemetry::FunctionTelemetry;

pub struct Deployed {
    pub function: Arc<Function>,
    /// Problems that did not stop the deploy, for its caller to read.
    pub warnings: Vec<String>,
}

impl Functions {
    /// Deploys the archive in `upload`, and returns once the new version answers requests.
    pub(crate) async fn deploy(
        self: &Arc<Self>,
        key: FunctionKey,
        upload: Scratch,
        options: BuildOptions,
    ) -> Result<Deployed> {
        check_name(&key.name).map_err(|cause| Code::Invalid.because(cause))?;
        self.in_turn(key, ChangeKind::Deploy, async move |functions, key, turn| {
            functions.deploy_in_turn(&key, &upload, &turn, &options).await
        })
        .await
    }

    async fn deploy_in_turn(
        &self,
        key: &FunctionKey,
        upload: &Path,
        turn: &Turn,
        options: &BuildOptions,
    ) -> Result<Deployed> {
        let telemetry = self.telemetry(key)?;
        let outcome = self.add_version(key, upload, &telemetry, turn, options).await;
        // A success may have pushed out an old version, and a failure may have left objects in the store.
        self.services.storage.collect_soon();
        // A first deploy that fails leaves no function, so nothing else would ever remove its logs.
        if outcome.is_err() && self.get(key).is_err() {
            telemetry.remove_logs();
        }
        let (version, mut warnings) = outcome?;

        let function = self.switch_to(version.clone()).await;
        // A secret may have been rotated while the version was starting.
        if version.has_old_secrets().await {
            self.reload_current_version(key).await?;
        }
        warnings.extend(self.credential_warnings(&version).await);
        Ok(Deployed { function, warnings })
    }

    /// Does all of a deploy but the switch. Returns the new version, and any warnings.
    async fn add_version(
        &self,
        key: &FunctionKey,
        upload: &Path,
        telemetry: &Arc<FunctionTelemetry>,
        turn: &Turn,
        options: &BuildOptions,
    ) -> Result<(Arc<Version>, Vec<String>)> {
        let services = &self.services;
        let storage = &services.storage;
        let archive = Content::new("code", upload, Value::Null);
        let code = storage.layers.get(&archive.id, || version::unpack_code(storage, upload)).await?;
        let project = read_project(&code).await?;
        let built = turn.unless_overtaken(Box::pin(self.build(&key.org, &project, upload, code, options))).await??;
        self.refuse_shared_signing_secret(key, &built.settings)?;
        services.check_fits_quota(&key.org, built.settings.limits.memory_bytes)?;

        let mut candidate = Candidate::new(services, key, built, telemetry, turn).await?;
        if !project.plan.release.is_empty() {
            let program =
                version::with_secrets(&candidate.launch_spec(&candidate.built.settings), &candidate.secrets).program;
            let egress = candidate.egress.clone();
            let steps = &project.plan.release;
            let releasing = self.run_release_steps(key, &mut candidate.built, steps, program, egress, options);
            turn.unless_overtaken(Box::pin(releasing)).await??;
        }
        let command = candidate.built.settings.command.join(" ");
        let command = command.trim_start_matches("/bin/sh -c ");
        options.build_log.say(format!("starting it with `{command}`, and taking its snapshot")).await;
        let point = candidate.take_snapshot().await?;
        options.build_log.say(stored_snapshot::explain(&point, candidate.built.settings.snapshot)).await;

        // A version whose copies do not work must not replace one that does.
        let launch_spec = candidate.launch_spec(&candidate.built.settings);
        let image = SnapshotImage { files: candidate.snapshot_files.clone(), taken: point.taken };
        turn.unless_overtaken(services.host.verify_base_snapshot(&launch_spec, image)).await??;

        let record = candidate.store(archive, &point).await?;
        let Candidate { egress, snapshot_files, secrets, warnings, .. } = candidate;
        let unpacked = Unpacked { egress, launch_spec, snapshot_files, point, secrets_stamp: secrets.stamp };
        Ok((Version::just_deployed(services.clone(), telemetry.clone(), record, unpacked), warnings))
    }
}

/// Reads `hearth.toml` and the project's other files from the layer that holds the code.
async fn read_project(code: &Pinned) -> Result<Project> {
    let folder = (**code).as_ref().join(hearth_templates::layer::CODE);
    let no_label = Path::new("");
    let project = crate::blocking(move || Project::read(&folder, no_label)).await;
    project.map_err(|error| Code::Invalid.because(error))
}

/// A version that has been built, and is not in the database yet.
struct Candidate<'a> {
    services: &'a Services,
    key: &'a FunctionKey,
    number: i64,
    built: Built,
    secrets: SecretEnv,
    egress: Arc<EgressContext>,
    telemetry: &'a FunctionTelemetry,
    turn: &'a Turn,
    snapshot_files: Arc<Scratch>,
    warnings: Vec<String>,
}

impl<'a> Candidate<'a> {
    async fn new(
        services: &'a Services,
        key: &'a FunctionKey,
        built: Built,
        telemetry: &'a Arc<FunctionTelemetry>,
        turn: &'a Turn,
    ) -> Result<Self> {
        let number = services.db.versions(key).await?.first().map_or(1, |newest| newest.number + 1);
        let secrets = services.secrets.environment(&key.org, &built.settings.secret_env).await;
        let secrets = secrets.map_err(|cause| Code::Invalid.because(cause))?;
        let egress =
            EgressContext::for_version(services.egress.clone(), key, number, &built.settings, telemetry.clone());
        let snapshot_files = Arc::new(services.storage.scratch_folder()?);
        Ok(Self {
            services,
            key,
            number,
            built,
            secrets,
            egress,
            telemetry,
            turn,
            snapshot_files,
            warnings: Vec::new(),
        })
    }

    fn launch_spec(&self, settings: &Settings) -> LaunchSpec {
        let logs = self.telemetry.log.sink(self.number);
        version::launch_spec(self.key, settings, self.built.layers.clone(), logs, self.egress.clone())
    }

    /// Takes the base snapshot. If the program ignores `$PORT`, then the port that it does use goes into the settings.
    async fn take_snapshot(&mut self) -> Result<SnapshotPoint> {
        let settings = &self.built.settings;
        let spec = version::with_secrets(&self.launch_spec(settings), &self.secrets);
        let finds_port = !settings.env.contains_key("PORT");
        let first_try = self.services.host.take_base_snapshot_or_find_port(
            &spec,
            settings.snapshot,
            &self.snapshot_files,
            finds_port,
        );
        let port = match self.turn.unless_overtaken(first_try).await?? {
            SnapshotOutcome::Snapshot(point) => return Ok(point),
            SnapshotOutcome::OtherPort(port) => port,
        };

        if let Ok(point) = self.take_snapshot_with(&Settings { port, ..settings.clone() }).await {
            self.built.settings.port = port;
            self.warnings.push(format!(
                "the program listens on {port} and not on $PORT; `PORT = {port}` under [env] saves the search"
            ));
            return Ok(point);
        }
        // That port was for something else, and the program was only slow to open `$PORT`.
        crate::data_dir::renew_folder(&self.snapshot_files)?;
        self.take_snapshot_with(&self.built.settings).await
    }

    async fn take_snapshot_with(&self, settings: &Settings) -> Result<SnapshotPoint> {
        let spec = version::with_secrets(&self.launch_spec(settings), &self.secrets);
        let taking = self.services.host.take_base_snapshot(&spec, settings.snapshot, &self.snapshot_files);
        Ok(self.turn.unless_overtaken(taking).await??)
    }

    /// Puts the code and the snapshot in the store, and commits the version as the function's current one.
    async fn store(&self, archive: Content<'_>, point: &SnapshotPoint) -> Result<VersionRecord> {
        let services = self.services;
        let built = &self.built;
        let about = stored_snapshot::describe(services, &self.secrets, point);
        let contents = [archive, Content::new("snapshot", &self.snapshot_files, about)];
        let commit = move |[code, base]: [Written; 2]| async move {
            let version = NewVersion {
                function: self.key,
                number: self.number,
                settings: &built.settings,
                release: &built.template.id,
                dependencies: built.dependencies.as_deref(),
                built: built.built.as_deref(),
                code: &code,
                base: &base,
                toolkit: services.toolkit(),
            };
            services.db.add_version(version).await?;
            Ok((code.object, base.object))
        };
        let (code, base) = match services.storage.add(&self.key.org, contents, commit).await {
            Err(Error::Failed { code: Code::Conflict, .. }) => {
                return Err(Code::Conflict.because("another change to the function came in between; deploy it again"));
            }
            outcome => outcome?,
        };
        Ok(VersionRecord {
            function: self.key.clone(),
            number: self.number,
            settings: built.settings.clone(),
            release: built.template.id.clone(),
            dependencies: built.dependencies.clone(),
            built: built.built.clone(),
            code,
            base,
            created_at: clock::now(),
        })
    }
}
