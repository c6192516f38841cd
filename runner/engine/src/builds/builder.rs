//! Runs steps in a sandbox, and makes a layer of what they have written.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use hearth_db::Release;
use hearth_link::exec::{Event, Exec};
use hearth_link::message::{Exit, Refusal};
use hearth_model::DEFAULT_ORG;
use hearth_pool::{
    FILES, LaunchSpec, NullLogSink, Pinned, Program, Protocol, Sandbox, SandboxName, WorkError, format_size,
};
use hearth_runtime::Limits;
use hearth_store::ObjectRef;
use hearth_templates::built_layer;
use hearth_templates::image::Defaults;
use hearth_templates::project::{BuildFile, FileContent, Step};
use serde::Serialize;
use serde_json::Value;
use tokio::time::timeout;

use super::indexes::Indexes;
use super::{BuildLog, BuildOptions, Builds, Product};
use crate::blocking;
use crate::egress::EgressContext;
use crate::error::{Code, Error, Result};
use crate::failpoint::hurried;
use crate::setup::digest;
use crate::storage::{ARCHIVE, Content, Scratch};

const DISK: u64 = 16 << 30;
const MAX_CPUS: usize = 4;
/// For each step.
const TIMEOUT: Duration = Duration::from_secs(3600);
const MAX_LINE: usize = 1000;
const LAST_LINES: usize = 20;

const INSTALL: &str = r#"if command -v apt-get >/dev/null; then
  apt-get update -q && apt-get install -qy --no-install-recommends "$@" && apt-get clean && rm -rf /var/lib/apt/lists/*
elif command -v apk >/dev/null; then apk add --no-cache "$@"
elif dnf=$(command -v dnf || command -v microdnf); then $dnf install -y "$@" && $dnf clean all
else echo 'the source has no apt-get, apk or dnf; install packages in `steps`' >&2; exit 127; fi"#;

pub struct Job {
    pub org: String,
    pub beneath: Vec<Pinned>,
    /// It stands for all that is `beneath`.
    pub seed: String,
    pub steps: Vec<Step>,
    pub env: BTreeMap<String, String>,
    pub dir: String,
    pub product: Product,
    /// Of the release that it makes.
    pub parent: Option<String>,
    pub defaults: Defaults,
    /// Who gets what the steps leave in `/app`.
    pub app_owner: Option<u32>,
    /// Otherwise only the whole is cached.
    pub caches_steps: bool,
}

pub fn key(input: &impl Serialize) -> String {
    blake3::hash(&serde_json::to_vec(input).unwrap_or_default()).to_hex()[..32].into()
}

impl Job {
    pub fn on(org: &str, parent: &Release, beneath: Vec<Pinned>, steps: Vec<Step>) -> Self {
        Self {
            org: org.into(),
            beneath,
            seed: parent.id.clone(),
            steps,
            env: BTreeMap::new(),
            dir: "/".into(),
            product: Product::Template,
            parent: Some(parent.id.clone()),
            defaults: Defaults::default(),
            app_owner: None,
            caches_steps: false,
        }
    }

    /// For each step, a digest of it and of all before it. Blocks.
    fn keys(&self) -> std::io::Result<Vec<String>> {
        let describe = |file: &BuildFile| {
            let content = match &file.content {
                FileContent::Text(text) => key(text),
                FileContent::OnHost(path) => digest([path.as_path()])?,
            };
            std::io::Result::Ok((file.path.clone(), file.mode, content))
        };
        let mut keys: Vec<String> = Vec::new();
        for step in &self.steps {
            let before = keys.last().unwrap_or(&self.seed);
            keys.push(match step {
                Step::Packages(names) => key(&(before, names)),
                Step::Files(files) => key(&(before, files.iter().map(describe).collect::<std::io::Result<Vec<_>>>()?)),
                Step::Shell(line) => key(&(before, line, &self.env, &self.dir)),
            });
        }
        Ok(keys)
    }
}

fn title(step: &Step) -> String {
    match step {
        Step::Packages(names) => format!("install {}", names.join(" ")),
        Step::Files(files) if let [file] = &files[..] => format!("write {}", file.path),
        Step::Files(files) => format!("write {} files", files.len()),
        Step::Shell(line) => line.trim().into(),
    }
}

impl Builds {
    /// Cancel safe.
    pub async fn run(&self, job: Job, options: &BuildOptions) -> Result<Release> {
        let (keys, job) = blocking(move || (job.keys(), job)).await;
        let keys = keys?;
        let whole = key(&(keys.last().unwrap_or(&job.seed), &job.defaults, job.app_owner));
        if let Some(release) = self.services.db.cached_release(&job.org, &whole).await?.filter(|_| !options.no_cache) {
            options.build_log.say(format!("==> cached: {} steps", job.steps.len())).await;
            return Ok(release);
        }
        let folder = self.make_layer(&job, if job.caches_steps { &keys } else { &[] }, options).await?;
        self.add_release(&job.org, &whole, job.parent, job.defaults, folder).await
    }

    /// Returns a folder with the layer's tar. Each step that has a key is cached under that.
    pub(super) async fn make_layer(&self, job: &Job, keys: &[String], options: &BuildOptions) -> Result<Scratch> {
        let services = &self.services;
        let build_log = &options.build_log;
        let admission = self.admit(job, build_log).await?;
        let indexes = if job.org == DEFAULT_ORG { blocking(Indexes::of_this_host).await } else { Indexes::default() };
        for warning in &indexes.warnings {
            build_log.say(format!("warning: {warning}")).await;
        }
        let blueprint = self.blueprint(job, &indexes, admission.memory_bytes);
        let cached = self.last_cached(job, keys, options).await?;
        let (sandbox, done, mut parent) = match &cached {
            Some((done, object, saved)) => {
                let files = saved.join(FILES);
                (
                    services.host.boot_on_files(&blueprint, SandboxName::fresh(), &files, None, false).await?,
                    *done,
                    Some(object.clone()),
                )
            }
            None => (services.host.boot(&blueprint, SandboxName::fresh()).await?, 0, None),
        };
        admission.resident.measure(&sandbox);
        let worker = Worker { sandbox, job, indexes: &indexes, build_log };
        let mut saved = cached.map(|(.., saved)| Arc::new(saved));
        worker.write(&indexes.files()).await?;
        for (number, step) in job.steps.iter().enumerate() {
            let state = if number < done { " (cached)" } else { "" };
            build_log.say(format!("==> {}/{}{state}: {}", number + 1, job.steps.len(), title(step))).await;
            if number >= done {
                worker.take(step).await?;
                saved = None;
                if let Some(key) = keys.get(number) {
                    let files = saved.insert(Arc::new(self.save(&worker.sandbox).await?)).clone();
                    parent = Some(self.cache_step(&job.org, key, files, parent).await?);
                }
            }
        }
        build_log.say("saving the layer").await;
        let saved = match saved {
            Some(saved) => saved,
            None => Arc::new(self.save(&worker.sandbox).await?),
        };
        worker.check_user().await?;
        worker.sandbox.destroy().await;
        let folder = services.storage.scratch_folder()?;
        let owner = job.app_owner;
        let convert =
            move || built_layer::convert(&saved.join(FILES), &folder.join(ARCHIVE), owner, DISK).map(|()| folder);
        blocking(convert)
            .await
            .map_err(|error| Code::FunctionFailed.because(format!("what the build wrote cannot be kept: {error}")))
    }

    fn blueprint(&self, job: &Job, indexes: &Indexes, memory_bytes: u64) -> LaunchSpec {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from).min(MAX_CPUS) as f64;
        LaunchSpec {
            org: job.org.clone(),
            layers: job.beneath.clone(),
            limits: Limits { memory_bytes, cpus, disk_bytes: DISK },
            toolkit: None,
            program: Program { argv: Vec::new(), env: BTreeMap::new(), dir: job.dir.clone(), user: "root".into() },
            protocol: Protocol::None,
            timeout: Duration::from_secs(120),
            warmup: Vec::new(),
            after_restore: None,
            logs: Arc::new(NullLogSink),
            egress: Some(EgressContext::of_build(self.services.egress.clone(), &job.org, indexes.tokens.clone())),
            keeps_alive: Arc::default(),
        }
    }

    /// How many steps need not be run, and the files after them. One that cannot be read is passed over.
    async fn last_cached(
        &self,
        job: &Job,
        keys: &[String],
        options: &BuildOptions,
    ) -> Result<Option<(usize, ObjectRef, Scratch)>> {
        for (number, key) in keys.iter().enumerate().rev().filter(|_| !options.no_cache) {
            if let Some(object) = self.services.db.cached_step(&job.org, key).await?
                && let Ok((saved, _)) = self.services.storage.fetch(&object).await
            {
                return Ok(Some((number + 1, object, saved)));
            }
        }
        Ok(None)
    }

    async fn save(&self, sandbox: &Sandbox) -> Result<Scratch> {
        let folder = self.services.storage.scratch_folder()?;
        let save = async {
            sandbox.halt().await?;
            sandbox.save_files(&folder).await
        };
        save.await.map_err(|cause| Code::FunctionFailed.because(cause))?;
        sandbox.proceed().await;
        Ok(folder)
    }

    async fn cache_step(
        &self,
        org: &str,
        key: &str,
        files: Arc<Scratch>,
        parent: Option<ObjectRef>,
    ) -> Result<ObjectRef> {
        let services = self.services.clone();
        let org = org.to_owned();
        let key = key.to_owned();
        let store = async move {
            let db = &services.db;
            let org = &org;
            let key = &key;
            let publish = move |[files]: [hearth_store::Written; 1]| async move {
                db.add_step(org, key, &files).await.map(|()| files.object)
            };
            services.storage.add(org, [Content { parent, ..Content::new("step", &files, Value::Null) }], publish).await
        };
        self.services.tasks.run_detached(store).await
    }
}

struct Worker<'a> {
    sandbox: Sandbox,
    job: &'a Job,
    indexes: &'a Indexes,
    build_log: &'a BuildLog,
}

impl Worker<'_> {
    async fn take(&self, step: &Step) -> Result<()> {
        let shell = |line: &str| ["/bin/sh", "-ec", line, "sh"].map(String::from).to_vec();
        let mut last_lines = VecDeque::new();
        let work = async {
            match step {
                Step::Files(files) => self.write(files).await,
                Step::Packages(names) => {
                    self.execute([shell(INSTALL), names.clone()].concat(), &BTreeMap::new(), &mut last_lines).await
                }
                Step::Shell(line) => self.execute(shell(line), &self.job.env, &mut last_lines).await,
            }
        };
        let outcome = timeout(hurried(TIMEOUT), work)
            .await
            .unwrap_or_else(|_| Err(Code::Timeout.because("it did not end within an hour")));
        outcome.map_err(|error| {
            let output: String = last_lines.iter().map(|line| format!("\n    {line}")).collect();
            let heading = if output.is_empty() { "" } else { ". Its last output:" };
            error.code().because(format!("the step `{}` failed: {error}{heading}{output}", title(step)))
        })
    }

    /// It may make the user's home, so the layer is saved first.
    async fn check_user(&self) -> Result<()> {
        let Some(user) = self.job.defaults.user.clone() else { return Ok(()) };
        let program = Program { argv: vec!["true".into()], env: BTreeMap::new(), dir: "/".into(), user };
        let exec = Exec::plain(program);
        match self.sandbox.exec(exec, Vec::new()).await {
            Err(WorkError::Refused(Refusal::UnknownUser(cause))) => Err(Code::Invalid.because(cause)),
            // Any other failure is ignored, because an image need not have the program `true`.
            _ => Ok(()),
        }
    }

    async fn explain(&self, error: WorkError) -> Error {
        Code::FunctionFailed.because(match error {
            WorkError::Refused(Refusal::DiskFull) => format!("a build may write {}", format_size(DISK)),
            WorkError::Refused(Refusal::Invalid(cause) | Refusal::NotFound(cause) | Refusal::UnknownUser(cause)) => {
                cause
            }
            WorkError::Broken(error) | WorkError::Input(error) => {
                self.sandbox.explain_failure(&error.to_string()).await
            }
        })
    }

    async fn write(&self, files: &[BuildFile]) -> Result<()> {
        for BuildFile { path, mode, content } in files {
            let content: Box<dyn tokio::io::AsyncRead + Send + Unpin> = match content {
                FileContent::Text(text) => Box::new(text.as_bytes()),
                FileContent::OnHost(file) => Box::new(tokio::fs::File::open(file).await?),
            };
            let written = timeout(TIMEOUT, self.sandbox.write_file(path, "root", Some(*mode), content)).await;
            if let Err(error) = written.unwrap_or_else(|late| Err(WorkError::Broken(late.into()))) {
                return Err(self.explain(error).await);
            }
        }
        Ok(())
    }

    async fn execute(
        &self,
        argv: Vec<String>,
        env: &BTreeMap<String, String>,
        last_lines: &mut VecDeque<String>,
    ) -> Result<()> {
        let env = self.indexes.variables().chain(env.clone()).collect();
        let program = Program { argv, env, dir: self.job.dir.clone(), user: "root".into() };
        let exec = Exec::plain(program);
        let follow = async {
            let (_, mut events) = self.sandbox.exec(exec, Vec::new()).await?;
            let mut unfinished = [Vec::new(), Vec::new()];
            loop {
                let exit = match events.next().await? {
                    Event::Output(channel, bytes) => {
                        unfinished[channel as usize].extend(bytes);
                        None
                    }
                    Event::Dropped(_) => None,
                    Event::Ended(ending) => Some(ending.exit),
                };
                for line in unfinished.iter_mut().flat_map(|held| whole_lines(held, exit.is_some())).collect::<Vec<_>>()
                {
                    last_lines.drain(..(last_lines.len() + 1).saturating_sub(LAST_LINES));
                    last_lines.push_back(line.clone());
                    self.build_log.say(line).await;
                }
                if let Some(exit) = exit {
                    return Ok(exit);
                }
            }
        };
        match follow.await {
            Ok(Exit::Code(0)) => Ok(()),
            Ok(_) if self.sandbox.is_just_out_of_memory().await => Err(Code::FunctionFailed.because(format!(
                "out of memory at {}; for more, raise the function's `memory`, or ask the operator to raise the org's \
                 quota or `limits.memory`",
                format_size(self.sandbox.limits().memory_bytes)
            ))),
            Ok(exit) => Err(Code::FunctionFailed.because(format!("it {exit}"))),
            Err(error) => Err(self.explain(error).await),
        }
    }
}

/// Takes them from `held`. A progress bar's every redrawing is one.
fn whole_lines(held: &mut Vec<u8>, has_ended: bool) -> Vec<String> {
    let is_end = |byte: &u8| b"\r\n".contains(byte);
    let whole = held.iter().rposition(is_end).map_or(0, |at| at + 1);
    let taken: Vec<u8> =
        held.drain(..if has_ended || held.len() - whole > MAX_LINE { held.len() } else { whole }).collect();
    taken
        .split(is_end)
        .flat_map(|line| line.chunks(MAX_LINE))
        .map(|line| String::from_utf8_lossy(line).into())
        .collect()
}
