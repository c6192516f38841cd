//! Deploy, rollback and removal. Each runs to its end even if its caller leaves, and changes nothing if it fails.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use hearth_db::{KEPT_VERSIONS, NewVersion};
use hearth_model::FunctionKey;
use hearth_model::config::{Project, Settings, check_name};
use hearth_pool::{SandboxFactory, SnapshotImage, SnapshotOutcome};
use hearth_store::Written;
use serde_json::Value;

use super::base_snapshot::{
    BaseSnapshot, {self},
};
use super::build::Built;
use super::turns::{Change, Turn};
use super::version::{
    Version, {self},
};
use super::{Function, Functions};
use crate::builds::BuildOptions;
use crate::egress::EgressContext;
use crate::error::{Code, Error, Result};
use crate::storage::{Content, Scratch};

/// How long a deploy waits for the pool's first sandbox, which the version has already shown that it can start.
const FILL_TIMEOUT: Duration = Duration::from_secs(5);
const MAX_REMOVAL_TRIES: usize = 5;

pub struct Deployed {
    pub function: Arc<Function>,
    pub warnings: Vec<String>,
}

impl Functions {
    /// `upload` holds the archive. Returns once the new version answers requests.
    pub async fn deploy(
        self: &Arc<Self>,
        key: FunctionKey,
        upload: Scratch,
        options: BuildOptions,
    ) -> Result<Deployed> {
        check_name(&key.name).map_err(|cause| Code::Invalid.because(cause))?;
        self.in_turn(key, Change::Deploy, async move |functions, key, turn| {
            let telemetry = functions.telemetry(&key)?;
            let outcome = functions.add_version(&key, &upload, telemetry.clone(), &turn, &options).await;
            functions.services.storage.collect_soon();
            if outcome.is_err() && functions.get(&key).is_err() {
                telemetry.remove_logs();
            }
            let (version, warning) = outcome?;
            let function = functions.switch(version.clone()).await;
            // A secret may have been rotated while the version was starting.
            if version.has_old_secrets().await {
                functions.serve_anew(&key).await?;
            }
            let warnings = warning.into_iter().chain(functions.unusable_credentials(&version).await).collect();
            Ok(Deployed { function, warnings })
        })
        .await
    }

    /// Goes back to version `to`, or to the one before the current.
    pub async fn rollback(self: &Arc<Self>, key: FunctionKey, to: Option<i64>) -> Result<Arc<Function>> {
        self.get(&key)?;
        self.in_turn(key, Change::Undo, async move |functions, key, turn| {
            let function = functions.get(&key)?;
            let services = &functions.services;
            let current = function.current_version().record.number;
            let mut versions = services.db.versions(&key).await?.into_iter();
            let record = match to {
                Some(number) if number == current => return Ok(function),
                Some(number) => versions.find(|version| version.number == number).ok_or_else(|| {
                    Code::NotFound.because(format!("there is no version {number}; the newest {KEPT_VERSIONS} are kept"))
                }),
                None => versions.find(|version| version.number < current).ok_or_else(|| {
                    Code::Conflict.because(format!("there is no version before {current} to go back to"))
                }),
            }?;
            functions.refuse_shared_signing(&key, &record.settings)?;
            let version = Version::new(services.clone(), function.telemetry.clone(), record);
            turn.unless_overtaken(version.clone().start()).await??.0.destroy().await;
            services.db.set_current_version(&key, version.record.number).await?;
            Ok(functions.switch(version).await)
        })
        .await
    }

    /// Requests that are in a sandbox finish there.
    pub async fn remove(self: &Arc<Self>, key: FunctionKey, force: bool) -> Result<()> {
        self.in_turn(key, Change::Undo, async move |functions, key, _turn| {
            functions.get(&key)?;
            let mut tries = 1;
            let left = loop {
                match functions.services.db.remove_function(&key, force).await.map_err(Error::from) {
                    // In PostgreSQL a new session can come between the statements.
                    Err(error) if force && error.code() == Code::Conflict && tries < MAX_REMOVAL_TRIES => tries += 1,
                    outcome => break outcome?,
                }
            };
            if let Some((unfinished, failed)) = left {
                return Err(Code::Conflict.because(format!(
                    "the function has {unfinished} unfinished and {failed} failed invocations; to delete those too, add `--force` or `?force=true`"
                )));
            }
            functions.stop_serving(&key);
            functions.services.storage.collect().await;
            tracing::info!(org = key.org, function = key.name, "removed");
            Ok(())
        })
        .await
    }

    pub(super) async fn in_turn<T: Send + 'static, F: Future<Output = Result<T>> + Send>(
        self: &Arc<Self>,
        key: FunctionKey,
        kind: Change,
        change: impl FnOnce(Arc<Self>, FunctionKey, Turn) -> F + Send + 'static,
    ) -> Result<T> {
        let functions = self.clone();
        let (place, _presence) = self.turns.join(&key, kind)?;
        let in_turn = async move {
            let outcome = change(functions.clone(), key, place.turn().await).await;
            functions.has_had_turn.notify_one();
            outcome
        };
        self.services.tasks.run_detached(in_turn).await
    }

    async fn add_version(
        &self,
        key: &FunctionKey,
        upload: &Path,
        telemetry: Arc<crate::telemetry::FunctionTelemetry>,
        turn: &Turn,
        options: &BuildOptions,
    ) -> Result<(Arc<Version>, Option<String>)> {
        let services = &self.services;
        let db = &services.db;
        let storage = &services.storage;
        let host = &services.host;
        let archive = Content::new("code", upload, Value::Null);
        let code = storage.layers.get(&archive.id, || version::unpack_code(storage, upload)).await?;
        let folder = (*code).as_ref().join(hearth_templates::layer::CODE);
        let project = crate::blocking(move || Project::read(&folder, Path::new(""))).await;
        let project = project.map_err(|error| Code::Invalid.because(error))?;
        let Built { mut settings, template, dependencies, built, layers } =
            turn.unless_overtaken(Box::pin(self.build(&key.org, &project, upload, code, options))).await??;
        self.refuse_shared_signing(key, &settings)?;
        services.check_fits_quota(&key.org, settings.limits.memory_bytes)?;
        let number = db.versions(key).await?.first().map_or(1, |newest| newest.number + 1);

        let secrets = services.secrets.environment(&key.org, &settings.secret_env).await;
        let secrets = secrets.map_err(|cause| Code::Invalid.because(cause))?;
        let pass = EgressContext::of_version(services.egress.clone(), key, number, &settings.rules, telemetry.clone());
        let blueprint = |settings: &Settings| {
            version::blueprint(key, settings, layers.clone(), telemetry.log.sink(number), pass.clone())
        };
        let image = Arc::new(storage.scratch_folder()?);
        let bake = async |settings: &Settings| {
            let blueprint = version::with_secrets(&blueprint(settings), &secrets);
            Result::Ok(turn.unless_overtaken(host.take_base_snapshot(&blueprint, settings.snapshot, &image)).await??)
        };
        options
            .build_log
            .say(format!(
                "starting it with `{}`, and taking its snapshot",
                settings.command.join(" ").trim_start_matches("/bin/sh -c ")
            ))
            .await;
        let mut warning = None;
        let first_try = version::with_secrets(&blueprint(&settings), &secrets);
        let finds_port = !settings.env.contains_key("PORT");
        let baked = host.take_base_snapshot_or_find_port(&first_try, settings.snapshot, &image, finds_port);
        let point = match turn.unless_overtaken(baked).await?? {
            SnapshotOutcome::Snapshot(point) => point,
            SnapshotOutcome::OtherPort(port) => match bake(&Settings { port, ..settings.clone() }).await {
                Ok(point) => {
                    warning = Some(format!(
                        "the program listens on {port} and not on $PORT; `PORT = {port}` under [env] saves the search"
                    ));
                    settings.port = port;
                    point
                }
                // It was a side port, and the program only slow to open its own.
                Err(_) => {
                    crate::data_dir::renew_folder(&image)?;
                    bake(&settings).await?
                }
            },
        };
        options.build_log.say(base_snapshot::explain(&point, settings.snapshot)).await;
        let blueprint = blueprint(&settings);
        // A version whose copies do not work must not replace one that does.
        turn.unless_overtaken(
            host.verify_base_snapshot(&blueprint, SnapshotImage { files: image.clone(), taken: point.taken }),
        )
        .await??;

        let contents = [archive, Content::new("snapshot", &image, base_snapshot::about(services, &secrets, &point))];
        let new_settings = &settings;
        let release_id = &template.id;
        let toolkit = services.toolkit();
        let layer_ids = (dependencies.as_deref(), built.as_deref());
        let publish = move |[code, base]: [Written; 2]| async move {
            let version = NewVersion {
                function: key,
                number,
                settings: new_settings,
                release: release_id,
                dependencies: layer_ids.0,
                built: layer_ids.1,
                code: &code,
                base: &base,
                toolkit,
            };
            db.add_version(version).await.map(|()| (code.object, base.object))
        };
        let (code, base) = storage.add(&key.org, contents, publish).await.map_err(|error| match error.code() {
            Code::Conflict => error.code().because("another change to the function came in between; deploy it again"),
            _ => error,
        })?;
        let record = hearth_db::VersionRecord {
            function: key.clone(),
            number,
            settings,
            release: template.id,
            dependencies,
            built,
            code,
            base,
            created_at: hearth_model::clock::now(),
        };
        let base = BaseSnapshot::unpacked(record.base.clone(), image, point, secrets.stamp);
        Ok((Version::unpacked(services.clone(), telemetry, record, pass, blueprint, base), warning))
    }

    async fn switch(&self, version: Arc<Version>) -> Arc<Function> {
        let record = &version.record;
        let function = self.serve(version.clone());
        tracing::info!(
            org = record.function.org,
            function = record.function.name,
            version = record.number,
            "now serving"
        );
        let filled = async {
            while let census = function.pool.counts()
                && census.warm + census.busy < record.settings.warm.min(1)
            {
                tokio::time::sleep(Duration::from_millis(10)).await;
            }
        };
        let _ = tokio::time::timeout(FILL_TIMEOUT, filled).await;
        crate::blocking(crate::heap::trim).await;
        function
    }
}
