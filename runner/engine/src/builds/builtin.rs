//! The templates that Hearth ships. Each is built once for all orgs, and kept in the cache folder for other data dirs.

use std::path::Path;
use std::sync::Arc;

use hearth_db::Release;
use hearth_model::config::Recipe;
use hearth_model::{DEFAULT_ORG, config};
use hearth_templates::RECIPES;
use hearth_templates::project::Text;

use super::disk::DiskRoom;
use super::{BuildLog, BuildOptions, Builds, Job, Product, builder};
use crate::blocking;
use crate::builds::install;
use crate::error::{Code, Result};
use crate::storage::ARCHIVE;

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    RECIPES.iter().map(|(name, _)| *name)
}

pub fn is_builtin(name: &str) -> bool {
    names().any(|builtin| builtin == name)
}

impl Builds {
    /// With `afresh`, it gets today's packages. It goes on if the caller leaves.
    pub async fn build_builtin(self: &Arc<Self>, name: &str, afresh: bool, build_log: &BuildLog) -> Result<Release> {
        let all = self.clone();
        let name = name.to_owned();
        let build_log = build_log.lossy();
        let build = async move {
            let _alone = all.builtin.lock().await;
            let built = all.services.tasks.closing.run_until_cancelled(all.ensure(&name, afresh, &build_log)).await;
            built.unwrap_or_else(|| Err(Code::Unavailable.because("the server is stopping")))
        };
        self.services.tasks.run_detached(Box::pin(build)).await
    }

    async fn ensure(&self, name: &str, afresh: bool, build_log: &BuildLog) -> Result<Release> {
        let db = &self.services.db;
        let storage = &self.services.storage;
        if let Some(release) = db.tagged(DEFAULT_ORG, name, "latest").await?.filter(|_| !afresh) {
            return Ok(release);
        }
        let failed = |error: anyhow::Error| {
            Code::Unavailable.because(error.context(format!("cannot build the template {name}")))
        };
        let text = RECIPES.iter().find(|(builtin, _)| *builtin == name).map_or("", |(_, text)| text);
        let recipe = Text::decode(text.as_bytes(), name).and_then(|text| Recipe::read(&text, Path::new("")));
        let recipe = recipe.map_err(|error| failed(error.into()))?;
        let config::BaseImage::Template(parent) = &recipe.source else {
            build_log.say("building the template base; this takes about a minute").await;
            return install::copy_base(&self.cache, db, storage, afresh).await.map_err(failed);
        };
        let parent = Box::pin(self.ensure(&parent.name, false, build_log)).await?;
        let job = Job { product: Product::Builtin, ..self.job(DEFAULT_ORG, &recipe, &parent).await? };
        let key = builder::key(&(&parent.id, text));
        let cached = self.cache.0.join(format!("{name}-{}.tar", &key[..12]));
        let turn = self.cache.take_turn(name).await;
        let folder = if cached.exists() && !afresh {
            build_log.say(format!("copying the template {name} from the cache folder")).await;
            let folder = storage.scratch_folder()?;
            std::os::unix::fs::symlink(&cached, folder.join(ARCHIVE)).map(|()| folder)?
        } else {
            build_log.say(format!("building the template {name}, once; this takes some minutes")).await;
            let options = BuildOptions { build_log: build_log.clone(), ..BuildOptions::default() };
            let folder = self.make_layer(&job, &[], &options).await?;
            let cache = self.cache.clone();
            let tar = folder.join(ARCHIVE);
            if let Err(error) = blocking(move || cache.keep(&tar, cached)).await {
                tracing::warn!("the template {name} is not kept for other data dirs: {error:#}");
            }
            folder
        };
        drop(turn);
        let release = self
            .add_release_within(DiskRoom::UNLIMITED, DEFAULT_ORG, &key, Some(parent.id), job.defaults, folder)
            .await?;
        db.tag(DEFAULT_ORG, name, "latest", &release.id).await?;
        Ok(release)
    }
}
