//! Adds the versions of its languages that a project asks for, and the tools that install its packages.
//!
//! Each becomes a layer on top of a built-in template. No code of the project's runs in such a layer, so the default org
//! owns it and all orgs share it. Exact releases and pairs of languages are too many for that: one org could fill the
//! disk with them. They belong to the org that asks for them, and count against its share.

use hearth_db::Release;
use hearth_model::DEFAULT_ORG;
use hearth_templates::project::{Language, Plan, Step, Version, VersionRequirement};

use super::Builds;
use super::job::{BuildOptions, Job, Product};
use crate::error::{Code, Result};

impl Builds {
    /// Returns a release that has `template` and the toolchains that `plan` needs. A template that is not built in was
    /// chosen for what it holds, so it is only checked. This is cancel safe.
    pub(crate) async fn add_toolchains(
        &self,
        org: &str,
        template: &Release,
        is_builtin: bool,
        plan: &Plan,
        options: &BuildOptions,
    ) -> Result<Release> {
        let deploy = Deploy { builds: self, org, options };
        let mut release = template.clone();
        for requirement in &plan.versions {
            if !is_builtin {
                deploy.check_language(template, requirement).await?;
                continue;
            }
            let is_shared = release.id == template.id && !requirement.pins_older_release();
            release = deploy.add_language(if is_shared { DEFAULT_ORG } else { org }, release, requirement).await?;
        }

        if is_builtin && let Some(step) = &plan.shared_tools {
            match deploy.add_layer(&release.org, &release, step.clone()).await {
                Ok(with_tools) => release = with_tools,
                // The server's package index may be a private one that lacks the tools.
                Err(error) if error.code() == Code::FunctionFailed => {
                    options.build_log.say(format!("going on without the step `{}`", step.title())).await;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(release)
    }
}

/// A deploy that needs toolchains.
struct Deploy<'a> {
    builds: &'a Builds,
    org: &'a str,
    options: &'a BuildOptions,
}

impl Deploy<'_> {
    /// Fails if the template has a version that the project rules out.
    async fn check_language(&self, template: &Release, requirement: &VersionRequirement) -> Result<()> {
        let name = requirement.language.name();
        let line = match self.version_in(template, requirement.language).await? {
            Some(version) if requirement.allows(version) => format!("using {name} {version}"),
            Some(version) => {
                return Err(Code::Invalid.because(format!(
                    "{requirement}, and its template or image has {name} {version}; allow that version, or remove \
                     `template` or `image`"
                )));
            }
            None => format!("warning: {requirement}, and its template or image has no {name} on PATH to check"),
        };
        self.options.build_log.say(line).await;
        Ok(())
    }

    /// Returns `release` if it has an allowed version, and otherwise a release of the org `owner` that adds one.
    async fn add_language(
        &self,
        owner: &str,
        mut release: Release,
        requirement: &VersionRequirement,
    ) -> Result<Release> {
        let name = requirement.language.name();
        let mut version = self.version_in(&release, requirement.language).await?;
        if !version.is_some_and(|version| requirement.allows(version)) {
            let step = requirement.install_step().map_err(|error| Code::Invalid.because(error))?;
            let outcome = self.add_layer(owner, &release, step).await;
            release = outcome.map_err(|error| error.code().because(format!("{requirement}, but {error}")))?;
            version = self.version_in(&release, requirement.language).await?;
        }

        let version = version.ok_or_else(|| Code::FunctionFailed.because(format!("the new {name} does not start")))?;
        if !requirement.allows(version) {
            return Err(Code::Invalid.because(format!(
                "{requirement}, and the server has {version} of that series; allow that version, or look for a newer one \
                 with `hearth deploy --no-cache` in the org {owner}"
            )));
        }
        self.options.build_log.say(format!("using {name} {version}")).await;
        Ok(release)
    }

    /// Returns the release that `step` makes on top of `parent`, from the cache of the org `owner` if it is there.
    async fn add_layer(&self, owner: &str, parent: &Release, step: Step) -> Result<Release> {
        let builds = self.builds;
        let is_shared = owner == DEFAULT_ORG;
        let job = Job {
            product: if is_shared { Product::Builtin } else { Product::Template },
            env: parent.defaults.env.clone(),
            defaults: parent.defaults.clone(),
            ..Job::on(owner, parent, builds.services.storage.release_layers(&parent.id).await?, vec![step])
        };
        let cache_key = job.result_key(&job.step_keys()?);
        let no_cache = self.options.no_cache && owner == self.org;
        if !no_cache && let Some(release) = builds.services.db.cached_release(owner, &cache_key).await? {
            return Ok(release);
        }

        let build_log = self.options.build_log.lossy();
        build_log.say("preparing a layer that later deploys reuse").await;
        let options = BuildOptions { build_log, no_cache, ..BuildOptions::default() };
        if !is_shared {
            return builds.run(job, &options).await;
        }

        // A deploy that needs the same layer waits here, and then finds it in the cache.
        let _building = builds.building_toolchain.lock().await;
        if !no_cache && let Some(cause) = builds.failed_layers.get(&cache_key).await {
            return Err(Code::FunctionFailed.because(format!("within the last minutes, {cause}")));
        }
        let outcome = builds.run(job, &options).await;
        if let Err(error) = &outcome
            && error.code() == Code::FunctionFailed
        {
            builds.failed_layers.insert(cache_key, error.to_string()).await;
        }
        outcome
    }

    /// Returns the version of a language on a release's `PATH`, or `None` if it has none that starts.
    async fn version_in(&self, release: &Release, language: Language) -> Result<Option<Version>> {
        let builds = self.builds;
        let key = (release.id.clone(), language);
        if let Some(version) = builds.language_versions.get(&key).await {
            return Ok(Some(version));
        }

        let layers = builds.services.storage.release_layers(&release.id).await?;
        let job = Job { env: release.defaults.env.clone(), ..Job::on(self.org, release, layers, Vec::new()) };
        let version = match builds.output_of(&job, &language.version_step()).await {
            Err(error) if error.code() == Code::FunctionFailed => None,
            outcome => Version::from_output(&outcome?),
        };
        if let Some(version) = version {
            builds.language_versions.insert(key, version).await;
        }
        Ok(version)
    }
}
