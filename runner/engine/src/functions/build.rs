//! Builds a function's layers: its template's, its toolchains, its dependencies, its code, and what its `build`
//! commands and release steps write.

use std::path::Path;
use std::sync::Arc;

use hearth_db::Release;
use hearth_model::FunctionKey;
use hearth_model::config::{BaseImage, Project, Settings};
use hearth_pool::{Pinned, Program};
use hearth_templates::builtin::is_reserved;
use hearth_templates::project::Step;

use super::registry::Functions;
use super::version::SANDBOX_UID;
use crate::builds::{BuildOptions, FunctionIdentity, Job, Product, key};
use crate::egress::EgressContext;
use crate::error::{Code, Result};
use crate::setup::digest;
use crate::storage::ARCHIVE;

/// Of the function's `[env]`, only variables with these prefixes reach the installers. A change to any other
/// variable then leaves the installed dependencies cached.
#[rustfmt::skip]
const INSTALLER_PREFIXES: &[&str] = &[
    "GOFLAGS", "GONOPROXY", "GONOSUMDB", "GOPRIVATE", "GOPROXY", "GOSUMDB", "NPM_CONFIG_", "PIP_", "PIPENV_", "PNPM_",
    "POETRY_", "UV_", "YARN_",
];
const SANDBOX_HOME: &str = "/home/sandbox";

/// The result of building a function.
pub(super) struct Built {
    pub settings: Settings,
    pub template: Release,
    /// The id of the release that holds the dependencies or else the toolchains, if the function has any.
    pub dependencies: Option<String>,
    /// The id of the release that holds what the last steps with the code wrote, if there are any.
    pub built: Option<String>,
    /// All the layers, from the bottom up.
    pub layers: Vec<Pinned>,
}

impl Functions {
    /// Runs the project's build steps, and returns the version's settings and layers. `upload` holds the code's
    /// archive, and `code` is the layer that it unpacks to. This is cancel safe.
    pub(super) async fn build(
        &self,
        org: &str,
        project: &Project,
        upload: &Path,
        code: Pinned,
        options: &BuildOptions,
    ) -> Result<Built> {
        let storage = &self.services.storage;
        let plan = &project.plan;
        let template = match &project.source {
            BaseImage::Dockerfile(dockerfile) => {
                self.services.check_fits_quota(org, project.memory_bytes())?;
                let product = Product::Function { memory_bytes: project.memory_bytes() };
                self.builds.build_dockerfile(org, dockerfile, code.clone(), product, options).await?
            }
            source => self.builds.source(org, source, options).await?,
        };
        let mut settings = project.settings(&template.defaults).map_err(|error| Code::Invalid.because(error))?;
        settings.session.upgrades_all = options.upgrade_sessions;
        self.services.check_fits_quota(org, settings.limits.memory_bytes)?;
        let is_builtin = matches!(&project.source, BaseImage::Template(template) if is_reserved(&template.name));
        let toolchains = self.builds.add_toolchains(org, &template, is_builtin, plan, options).await?;
        let mut layers = storage.release_layers(&toolchains.id).await?;

        let job_for = |layers: &[Pinned], steps: &[Step]| {
            let mut job = new_job(org, &toolchains, &settings, layers, steps);
            // Some packages download a program into the home folder as they are installed, and look for it there later.
            if plan.installs_node_modules && settings.user == "sandbox" {
                job.env.insert("HOME".into(), SANDBOX_HOME.into());
                job.steps.insert(0, Step::Shell(format!("mkdir -p {SANDBOX_HOME}")));
            }
            job
        };

        let mut dependencies = (toolchains.id != template.id).then(|| toolchains.id.clone());
        if !plan.dependencies.is_empty() {
            options.build_log.say("installing dependencies").await;
            let mut job = job_for(&layers, &plan.dependencies);
            job.env.extend(settings.env.clone().into_iter().filter(|(name, _)| is_for_installers(name)));
            let release = self.builds.run(job, options).await?;
            layers.push(storage.release_layer(&release).await?);
            dependencies = Some(release.id);
        }

        if !settings.has_dockerfile {
            layers.push(code);
        }

        let mut built = None;
        if !plan.with_code.is_empty() {
            options.build_log.say("building").await;
            let archive = upload.join(ARCHIVE);
            let code_digest = crate::blocking(move || digest([archive.as_path()])).await?;
            let mut job = job_for(&layers, &plan.with_code);
            job.env.extend(settings.env.clone());
            // These steps lie on the code, which is not a release. So they have no parent, and their cache key has to
            // cover everything beneath them.
            job.parent = None;
            job.seed = key(&(&template.id, &dependencies, code_digest));
            let release = self.builds.run(job, options).await?;
            layers.push(storage.release_layer(&release).await?);
            built = Some(release.id);
        }
        Ok(Built { settings, template, dependencies, built, layers })
    }

    /// Runs the release steps as `program` would run, and adds what they write as the top layer. This is cancel safe.
    pub(super) async fn run_release_steps(
        &self,
        function: &FunctionKey,
        built: &mut Built,
        steps: &[Step],
        program: Program,
        egress: Arc<EgressContext>,
        options: &BuildOptions,
    ) -> Result<()> {
        options.build_log.say("running the release steps").await;
        let job = Job {
            env: program.env,
            parent: built.built.clone(),
            // The cache only holds the layer until its version is stored. Each deploy replaces the last one's entry.
            seed: key(&("release", &function.name)),
            function: Some(FunctionIdentity { user: program.user, egress }),
            ..new_job(&function.org, &built.template, &built.settings, &built.layers, steps)
        };
        let release = self.builds.run(job, &BuildOptions { no_cache: true, ..options.clone() }).await?;
        built.layers.push(self.services.storage.release_layer(&release).await?);
        built.built = Some(release.id);
        built.settings.has_release_layer = true;
        Ok(())
    }
}

/// Returns a job that runs `steps` in the code folder, on top of `layers`, with the template's variables.
fn new_job(org: &str, template: &Release, settings: &Settings, layers: &[Pinned], steps: &[Step]) -> Job {
    let mut env = template.defaults.env.clone();
    if let Some(path) = settings.inherited_env.get("PATH") {
        env.insert("PATH".into(), path.clone());
    }
    Job {
        env,
        dir: "/app".into(),
        product: Product::Function { memory_bytes: settings.limits.memory_bytes },
        app_owner: Some(SANDBOX_UID),
        ..Job::on(org, template, layers.into(), steps.into())
    }
}

fn is_for_installers(variable: &str) -> bool {
    INSTALLER_PREFIXES.iter().any(|prefix| variable.to_uppercase().starts_with(prefix))
}
