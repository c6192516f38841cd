//! Runs a job: boots its sandbox, skips the steps that are cached, and makes a layer of what the steps have written.

use std::sync::Arc;
use std::time::Duration;

use hearth_db::Release;
use hearth_model::DEFAULT_ORG;
use hearth_pool::{BootReason, FILES, LaunchSpec, NullLogSink, Program, Protocol, Sandbox, SandboxName};
use hearth_runtime::Limits;
use hearth_store::{ObjectRef, Written};
use hearth_templates::built_layer::{self, Rules};
use hearth_templates::project::Step;
use serde_json::Value;

use super::Builds;
use super::admission::Admission;
use super::build_log::BuildLog;
use super::indexes::Indexes;
use super::job::{BuildOptions, Job};
use super::steps::{BUILD_DISK_BYTES, StepRunner};
use crate::blocking;
use crate::egress::EgressContext;
use crate::error::{Code, Result};
use crate::storage::{ARCHIVE, Content, Scratch};

const MAX_CPUS: usize = 4;
const BOOT_TIMEOUT: Duration = Duration::from_secs(120);

/// What the first steps of a job have written, as it is kept in the cache.
struct CachedState {
    steps_done: usize,
    object: ObjectRef,
    /// A folder with the sandbox's saved files.
    saved: Arc<Scratch>,
}

impl Builds {
    /// Returns the release that the job makes, from the cache if possible. This is cancel safe.
    pub(crate) async fn run(&self, job: Job, options: &BuildOptions) -> Result<Release> {
        let (step_keys, job) = blocking(move || (job.step_keys(), job)).await;
        let step_keys = step_keys?;
        let result_key = job.result_key(&step_keys);
        if !options.no_cache
            && job.first_forced_step.is_none()
            && let Some(release) = self.services.db.cached_release(&job.org, &result_key).await?
        {
            options.build_log.say(format!("==> cached: {} steps", job.steps.len())).await;
            return Ok(release);
        }
        let folder = self.make_layer(&job, if job.caches_steps { &step_keys } else { &[] }, options).await?;
        self.add_release(&job.org, &result_key, job.parent, job.defaults, folder).await
    }

    /// Runs the job's steps, and returns a folder with the tar of the new layer. If there are `step_keys`, then the
    /// state after each step is cached under its key.
    pub(super) async fn make_layer(&self, job: &Job, step_keys: &[String], options: &BuildOptions) -> Result<Scratch> {
        let build_log = &options.build_log;
        let admission = self.admit(job, build_log).await?;
        // The host's package indexes and their tokens are the operator's, so other orgs do not get them.
        let gets_indexes = job.org == DEFAULT_ORG && job.function.is_none();
        let indexes = if gets_indexes { blocking(Indexes::of_this_host).await? } else { Indexes::default() };
        for warning in &indexes.warnings {
            build_log.say(format!("warning: {warning}")).await;
        }

        let first_to_run = if options.no_cache { Some(0) } else { job.first_forced_step };
        let reusable_keys = first_to_run.and_then(|first| step_keys.get(..first)).unwrap_or(step_keys);
        let cached = self.newest_cached_state(&job.org, reusable_keys).await?;
        let spec = self.launch_spec(job, &indexes, admission.memory_bytes);
        let host = &self.services.host;
        let sandbox = match &cached {
            Some(CachedState { saved, .. }) => {
                host.boot_on_files(&spec, SandboxName::fresh(), &saved.join(FILES), BootReason::Continue).await?
            }
            None => host.boot(&spec, SandboxName::fresh()).await?,
        };
        admission.memory.measure(&sandbox);

        let runner = StepRunner { sandbox: &sandbox, job, indexes: &indexes, build_log };
        runner.write_files(&indexes.files()).await?;
        let is_dockerfile = job.steps.iter().any(|step| matches!(step, Step::Instruction { .. }));
        if !is_dockerfile {
            runner.write_files(indexes.yarn_file().as_slice()).await?;
        }
        let cached = self.run_steps(&runner, step_keys, cached, options).await?;

        build_log.say("saving the layer").await;
        let saved = match cached {
            Some(cached) if cached.steps_done == job.steps.len() => cached.saved,
            _ => Arc::new(self.save_files(&sandbox).await?),
        };
        // This check may create the user's home folder, so it comes after the files have been saved.
        runner.check_user_exists().await?;
        sandbox.destroy().await;
        self.convert_to_tar(saved, Rules { app_owner: job.app_owner, is_dockerfile, max_bytes: BUILD_DISK_BYTES }).await
    }

    /// Boots a sandbox on the job's layers, only to look at them. Hold the admission for as long as the sandbox runs.
    pub(super) async fn boot_to_read(&self, job: &Job) -> Result<(Admission, Sandbox)> {
        let admission = self.admit(job, &BuildLog::default()).await?;
        let spec = self.launch_spec(job, &Indexes::default(), admission.memory_bytes);
        let sandbox = self.services.host.boot(&spec, SandboxName::fresh()).await?;
        admission.memory.measure(&sandbox);
        Ok((admission, sandbox))
    }

    /// Runs one step in the job's sandbox, keeps nothing of it, and returns the last line of its output.
    pub(super) async fn output_of(&self, job: &Job, step: &Step) -> Result<String> {
        let no_log = BuildLog::default();
        let no_indexes = Indexes::default();
        let (_admission, sandbox) = self.boot_to_read(job).await?;
        let output = StepRunner { sandbox: &sandbox, job, indexes: &no_indexes, build_log: &no_log }.run(step).await;
        sandbox.destroy().await;
        output
    }

    /// Runs the steps that come after `cached`, and returns the newest cached state.
    async fn run_steps(
        &self,
        runner: &StepRunner<'_>,
        step_keys: &[String],
        mut cached: Option<CachedState>,
        options: &BuildOptions,
    ) -> Result<Option<CachedState>> {
        let job = runner.job;
        let cached_steps = cached.as_ref().map_or(0, |cached| cached.steps_done);
        for (index, step) in job.steps.iter().enumerate() {
            let is_cached = index < cached_steps;
            let note = if is_cached { " (cached)" } else { "" };
            runner.build_log.say(format!("==> {}/{}{note}: {}", index + 1, job.steps.len(), step.title())).await;
            if is_cached {
                continue;
            }

            // The previous cached state's files can be large, so they are dropped before the step runs.
            let previous = cached.take().map(|cached| cached.object);
            if let Some(on_step) = &options.on_step {
                on_step(index);
            }
            runner.run(step).await?;
            if let Some(key) = step_keys.get(index) {
                let saved = Arc::new(self.save_files(runner.sandbox).await?);
                let object = self.store_cached_state(&job.org, key, saved.clone(), previous).await?;
                cached = Some(CachedState { steps_done: index + 1, object, saved });
            }
        }
        Ok(cached)
    }

    fn launch_spec(&self, job: &Job, indexes: &Indexes, memory_bytes: u64) -> LaunchSpec {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_CPUS) as f64;
        let egress = match &job.function {
            Some(function) => function.egress.clone(),
            None => EgressContext::for_build(self.services.egress.clone(), &job.org, indexes.tokens.clone()),
        };
        LaunchSpec {
            org: job.org.clone(),
            layers: job.layers.clone(),
            limits: Limits { memory_bytes, cpus, disk_bytes: BUILD_DISK_BYTES },
            toolkit: None,
            program: Program { dir: job.dir.clone(), user: job.user().into(), ..Program::default() },
            protocol: Protocol::None,
            timeout: BOOT_TIMEOUT,
            warmup: Vec::new(),
            after_restore: None,
            logs: Arc::new(NullLogSink),
            egress: Some(egress),
            has_sudo: job.has_sudo,
            start_command: None,
            habits: Arc::default(),
            connection: hearth_pool::ConnectionSetting::Relay,
        }
    }

    /// Returns the cached state that saves the most steps. One that cannot be fetched is passed over.
    async fn newest_cached_state(&self, org: &str, step_keys: &[String]) -> Result<Option<CachedState>> {
        for (index, key) in step_keys.iter().enumerate().rev() {
            if let Some(object) = self.services.db.cached_step(org, key).await?
                && let Ok((saved, _about)) = self.services.storage.fetch(&object).await
            {
                return Ok(Some(CachedState { steps_done: index + 1, object, saved: Arc::new(saved) }));
            }
        }
        Ok(None)
    }

    /// Caches the saved files under `key`. Only the pages that differ from the `previous` cached state are stored.
    pub(super) async fn store_cached_state(
        &self,
        org: &str,
        key: &str,
        saved: Arc<Scratch>,
        previous: Option<ObjectRef>,
    ) -> Result<ObjectRef> {
        let services = self.services.clone();
        let org = org.to_owned();
        let key = key.to_owned();
        let store = async move {
            let content = Content { parent: previous, ..Content::new("step", &saved, Value::Null) };
            let db = &services.db;
            let org = &org;
            let commit = move |[written]: [Written; 1]| async move {
                db.add_step(org, &key, &written).await?;
                Ok(written.object)
            };
            services.storage.add(org, [content], commit).await
        };
        self.services.tasks.run_detached(store).await
    }

    /// Returns a folder with everything that the sandbox has written. The sandbox then runs on.
    async fn save_files(&self, sandbox: &Sandbox) -> Result<Scratch> {
        let folder = self.services.storage.scratch_folder()?;
        let failed = |cause| Code::FunctionFailed.because(cause);
        sandbox.halt().await.map_err(failed)?;
        sandbox.save_files(&folder).await.map_err(failed)?;
        sandbox.proceed().await;
        Ok(folder)
    }

    /// Returns a folder with the layer's tar, which is made of the sandbox's saved files.
    async fn convert_to_tar(&self, saved: Arc<Scratch>, rules: Rules) -> Result<Scratch> {
        let folder = self.services.storage.scratch_folder()?;
        blocking(move || match built_layer::convert(&saved.join(FILES), &folder.join(ARCHIVE), rules) {
            Ok(()) => Ok(folder),
            Err(error) => Err(Code::FunctionFailed.because(format!("what the build wrote cannot be kept: {error}"))),
        })
        .await
    }
}
