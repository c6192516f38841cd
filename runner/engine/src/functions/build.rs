//! Builds a function's layers: its template's, its dependencies, its code, and what its `build` commands write.

use std::path::Path;

use hearth_db::Release;
use hearth_model::config::{Project, Settings};
use hearth_pool::Pinned;
use hearth_templates::project::Step;

use super::registry::Functions;
use super::version::SANDBOX_UID;
use crate::builds::{BuildOptions, Job, Product, key};
use crate::error::{Code, Result};
use crate::setup::digest;
use crate::storage::ARCHIVE;

/// Of the function's `[env]`, only variables with these prefixes reach pip and npm. A change to any other variable
/// then leaves the installed dependencies cached.
const INSTALLER_PREFIXES: [&str; 2] = ["PIP_", "NPM_CONFIG_"];

/// The result of building a function.
pub(super) struct Built {
    pub settings: Settings,
    pub template: Release,
    /// The id of the release that holds the dependencies, if the function has any.
    pub dependencies: Option<String>,
    /// The id of the release that holds what the steps with the code wrote, if there are any.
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
        let template = self.builds.source(org, &project.source, options).await?;
        let mut settings = project.settings(&template.defaults).map_err(|error| Code::Invalid.because(error))?;
        settings.session.upgrades_all = options.upgrade_sessions;
        self.services.check_fits_quota(org, settings.limits.memory_bytes)?;
        let mut layers = storage.release_layers(&template.id).await?;

        let mut dependencies = None;
        if !plan.dependencies.is_empty() {
            options.build_log.say("installing dependencies").await;
            let mut job = new_job(org, &template, &settings, &layers, &plan.dependencies);
            job.env.extend(settings.env.clone().into_iter().filter(|(name, _)| is_for_installers(name)));
            let release = self.builds.run(job, options).await?;
            layers.push(storage.release_layer(&release).await?);
            dependencies = Some(release.id);
        }

        layers.push(code);

        let mut built = None;
        if !plan.with_code.is_empty() {
            options.build_log.say("building").await;
            let archive = upload.join(ARCHIVE);
            let code_digest = crate::blocking(move || digest([archive.as_path()])).await?;
            let mut job = new_job(org, &template, &settings, &layers, &plan.with_code);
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
