//! Builds the templates that Hearth ships. Each is built once for all orgs, and is also kept in the cache folder, from
//! which servers on other data dirs copy it.

use std::path::Path;
use std::sync::Arc;

use hearth_db::Release;
use hearth_model::DEFAULT_ORG;
use hearth_model::config::{BaseImage, Recipe};
use hearth_templates::builtin::Builtin;
use hearth_templates::project::Text;

use super::build_log::BuildLog;
use super::disk::DiskRoom;
use super::job::{BuildOptions, Job, Product};
use super::releases::ReleaseSpec;
use super::{Builds, install};
use crate::blocking;
use crate::error::{Code, Result};
use crate::storage::{ARCHIVE, Scratch};

/// How many digits of its cache key a template's file in the cache folder has in its name.
const KEY_DIGITS_IN_NAME: usize = 12;

impl Builds {
    /// Returns a built-in template's release, or `None` if it has not been built yet.
    pub(super) async fn builtin_release(&self, builtin: &Builtin) -> Result<Option<Release>> {
        Ok(self.services.db.tagged(DEFAULT_ORG, &builtin.stored_name(), "latest").await?)
    }

    /// Returns a built-in template's release, and builds it if there is none. With `rebuild`, it is built in any case,
    /// which gets today's packages. The build goes on if the caller leaves.
    pub(crate) async fn build_builtin(
        self: &Arc<Self>,
        name: &str,
        rebuild: bool,
        build_log: &BuildLog,
    ) -> Result<Release> {
        let builds = self.clone();
        let name = name.to_owned();
        let build_log = build_log.lossy();
        let build = async move {
            let _building = builds.building_builtin.lock().await;
            let building = builds.find_or_build_builtin(&name, rebuild, &build_log);
            let outcome = builds.services.tasks.closing.run_until_cancelled(building).await;
            outcome.unwrap_or_else(|| Err(Code::Unavailable.because("the server is stopping")))
        };
        self.services.tasks.run_detached(Box::pin(build)).await
    }

    /// Does the work of [`Self::build_builtin`]. A parent that is missing is built first, but none is ever rebuilt.
    async fn find_or_build_builtin(&self, name: &str, rebuild: bool, build_log: &BuildLog) -> Result<Release> {
        let db = &self.services.db;
        let builtin = Builtin::named(name).ok_or_else(|| Code::NotFound.because(format!("{name} is not built in")))?;
        if !rebuild && let Some(release) = self.builtin_release(builtin).await? {
            return Ok(release);
        }
        let cannot_build = |error: anyhow::Error| {
            Code::Unavailable.because(error.context(format!("cannot build the template {name}")))
        };
        let recipe = parse_recipe(name, builtin.recipe).map_err(cannot_build)?;

        // Only `base` has no parent. It is made from Debian's packages, outside any sandbox.
        let BaseImage::Template(parent) = &recipe.source else {
            build_log.say("building the template base; this takes about a minute").await;
            return install::copy_base(&self.cache, db, &self.services.storage, rebuild).await.map_err(cannot_build);
        };
        let rebuild_parent = false;
        let parent = Box::pin(self.find_or_build_builtin(&parent.name, rebuild_parent, build_log)).await?;
        let mut job = Job { product: Product::Builtin, ..self.job_for_recipe(DEFAULT_ORG, &recipe, &parent).await? };
        job.steps.extend(builtin.last_step());
        let cache_key = job.result_key(&job.step_keys()?);
        let folder = self.copy_or_build_layer(name, &cache_key, &job, rebuild, build_log).await?;

        let spec = ReleaseSpec { org: DEFAULT_ORG.into(), cache_key, parent: Some(parent.id), defaults: job.defaults };
        let release = self.add_release_within(DiskRoom::UNLIMITED, spec, folder).await?;
        db.tag(DEFAULT_ORG, &builtin.stored_name(), "latest", &release.id).await?;
        Ok(release)
    }

    /// Returns a folder with the tar of a built-in template's layer, which comes from the cache folder if it is there
    /// and `rebuild` is not set. A layer that is built is also copied to the cache folder.
    async fn copy_or_build_layer(
        &self,
        name: &str,
        cache_key: &str,
        job: &Job,
        rebuild: bool,
        build_log: &BuildLog,
    ) -> Result<Scratch> {
        let cached_tar = self.cache.0.join(format!("{name}-{}.tar", &cache_key[..KEY_DIGITS_IN_NAME]));
        let _lock = self.cache.lock_template(name).await;
        if cached_tar.exists() && !rebuild {
            build_log.say(format!("copying the template {name} from the cache folder")).await;
            let folder = self.services.storage.scratch_folder()?;
            std::os::unix::fs::symlink(&cached_tar, folder.join(ARCHIVE))?;
            return Ok(folder);
        }

        build_log.say(format!("building the template {name}, once; this takes some minutes")).await;
        let options = BuildOptions { build_log: build_log.clone(), ..BuildOptions::default() };
        let no_step_keys = &[];
        let folder = self.make_layer(job, no_step_keys, &options).await?;
        let cache = self.cache.clone();
        let tar = folder.join(ARCHIVE);
        if let Err(error) = blocking(move || cache.copy_in(&tar, cached_tar)).await {
            tracing::warn!("the template {name} is not kept for other data dirs: {error:#}");
        }
        Ok(folder)
    }
}

fn parse_recipe(name: &str, text: &str) -> anyhow::Result<Recipe> {
    Ok(Recipe::read(&Text::decode(text.as_bytes(), name)?, Path::new(""))?)
}
