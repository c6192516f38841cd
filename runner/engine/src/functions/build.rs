//! A function's layers: its template's, its dependencies, its code, and what its `build` writes.

use std::path::Path;

use hearth_db::Release;
use hearth_model::config::{Project, Settings};
use hearth_pool::Pinned;

use super::Functions;
use super::version::SANDBOX_UID;
use crate::builds::{BuildOptions, Job, Product, key};
use crate::error::{Code, Result};
use crate::setup::digest;
use crate::storage::ARCHIVE;

/// Of the function's own variables, only these reach the installers, so that no other spoils the cache.
const INSTALLERS_VARIABLES: [&str; 2] = ["PIP_", "NPM_CONFIG_"];

pub(super) struct Built {
    pub settings: Settings,
    pub template: Release,
    pub dependencies: Option<String>,
    pub built: Option<String>,
    /// From the bottom up.
    pub layers: Vec<Pinned>,
}

impl Functions {
    /// Cancel safe.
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
        let settings = project.settings(&template.defaults).map_err(|error| Code::Invalid.because(error))?;
        self.services.check_fits_quota(org, settings.limits.memory_bytes)?;
        let job = |beneath: &[Pinned], steps: &Vec<_>, is_passed: &dyn Fn(&str) -> bool| {
            let mut env = template.defaults.env.clone();
            env.extend(settings.inherited_env.get_key_value("PATH").map(|(name, path)| (name.clone(), path.clone())));
            env.extend(settings.env.clone().into_iter().filter(|(name, _)| is_passed(name)));
            Job {
                env,
                dir: "/app".into(),
                product: Product::Function { memory_bytes: settings.limits.memory_bytes },
                app_owner: Some(SANDBOX_UID),
                ..Job::on(org, &template, beneath.into(), steps.clone())
            }
        };
        let mut layers = storage.roots(&template.id).await?;
        let mut dependencies = None;
        let mut built = None;
        if !plan.dependencies.is_empty() {
            options.build_log.say("installing dependencies").await;
            let is_passed =
                |name: &str| INSTALLERS_VARIABLES.iter().any(|start| name.to_uppercase().starts_with(start));
            let release = self.builds.run(job(&layers, &plan.dependencies, &is_passed), options).await?;
            layers.push(storage.root(&release).await?);
            dependencies = Some(release.id);
        }
        layers.push(code);
        if !plan.with_code.is_empty() {
            options.build_log.say("building").await;
            let archive = upload.join(ARCHIVE);
            let seed = key(&(&template.id, &dependencies, crate::blocking(move || digest([archive.as_path()])).await?));
            let release = self
                .builds
                .run(Job { seed, parent: None, ..job(&layers, &plan.with_code, &|_| true) }, options)
                .await?;
            layers.push(storage.root(&release).await?);
            built = Some(release.id);
        }
        Ok(Built { settings, template, dependencies, built, layers })
    }
}
