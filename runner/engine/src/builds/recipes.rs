//! Builds a template from a recipe that a user has uploaded.

use std::path::Path;
use std::sync::Arc;

use hearth_db::Release;
use hearth_model::CODE_BOUNDS;
use hearth_model::config::{BaseImage, Recipe, TemplateRef};
use hearth_pool::Pinned;
use hearth_templates::archive::{self, Content};
use hearth_templates::project::Text;

use super::Builds;
use super::admission::wait_for_slot;
use super::job::{BuildOptions, Job, Product};
use crate::error::{Code, Result};
use crate::storage::{ARCHIVE, Scratch};

/// The recipe's name in an uploaded archive.
pub const RECIPE: &str = ".hearth-recipe.toml";
/// Each layer is a drive of a microVM, which has room for about 16. A function adds its own layers to a template's.
const MAX_TEMPLATE_LAYERS: usize = 8;

impl Builds {
    /// Builds the recipe in `upload`, for the caller to tag as `target`. `upload` holds an archive with [`RECIPE`] and
    /// the files that the recipe names. This is cancel safe.
    pub(crate) async fn build(
        self: &Arc<Self>,
        org: &str,
        target: &TemplateRef,
        upload: Scratch,
        options: &BuildOptions,
    ) -> Result<Release> {
        self.check_can_tag(org, target).await?;
        let slot = wait_for_slot(&self.recipe_slots, org, &options.build_log).await?;
        // The blocking task owns the folder and the slot, so that both last until it ends, even if the caller leaves.
        let (recipe, upload, _slot) = crate::blocking(move || (unpack_recipe(&upload), upload, slot)).await;
        let recipe = recipe?;
        if let BaseImage::Template(parent) = &recipe.source
            && parent.name == target.name
            && parent.tag() == target.tag()
        {
            return Err(
                Code::Invalid.because(format!("the parents form a cycle: {0} -> {0}; change `from`", target.name))
            );
        }

        let base = match &recipe.source {
            BaseImage::Dockerfile(dockerfile) => {
                let context =
                    self.services.storage.make_layer(&upload, Content::Code { owner: 0 }, CODE_BOUNDS).await?;
                self.build_dockerfile(org, dockerfile, Arc::new(context), Product::Template, options).await?
            }
            source => self.source(org, source, options).await?,
        };
        let job = self.job_for_recipe(org, &recipe, &base).await?;
        let changes_nothing = job.steps.is_empty() && job.defaults == base.defaults;
        if changes_nothing { Ok(base) } else { self.run(Job { caches_steps: true, ..job }, options).await }
    }

    /// Returns the job that runs a recipe's steps on top of `base`.
    pub(super) async fn job_for_recipe(&self, org: &str, recipe: &Recipe, base: &Release) -> Result<Job> {
        let layers = self.layers_to_build_on(base).await?;
        let defaults = recipe.defaults(&base.defaults);
        let dir = defaults.workdir.clone().unwrap_or("/".into());
        let has_sudo = defaults.sandbox.sudo == Some(true);
        Ok(Job {
            env: defaults.env.clone(),
            dir,
            has_sudo,
            defaults,
            ..Job::on(org, base, layers, recipe.steps.clone())
        })
    }

    /// Returns the layers of `base`. Fails if there is no room for another on top of them.
    pub(super) async fn layers_to_build_on(&self, base: &Release) -> Result<Vec<Pinned>> {
        let layers = self.services.storage.release_layers(&base.id).await?;
        if layers.len() >= MAX_TEMPLATE_LAYERS {
            let max_ancestors = MAX_TEMPLATE_LAYERS - 1;
            return Err(Code::Invalid
                .because(format!("a template has up to {max_ancestors} ancestors; join some recipes or stages")));
        }
        Ok(layers)
    }
}

/// Unpacks the archive in `upload` beside itself, and reads its recipe. This function blocks.
fn unpack_recipe(upload: &Path) -> Result<Recipe> {
    let folder = upload.join("unpacked");
    archive::unpack(&upload.join(ARCHIVE), &folder, Content::Code { owner: 0 }, CODE_BOUNDS)?;

    let invalid = |error| Code::Invalid.because(error);
    let path = folder.join(RECIPE);
    // A symbolic link could lead to any file of the host.
    let text = if path.is_symlink() { None } else { Text::read(&path, "the recipe").map_err(invalid)? };
    let text = text.ok_or_else(|| Code::Invalid.because(format!("the archive has no file {RECIPE} at its top")))?;
    Recipe::read(&text, &folder).map_err(invalid)
}
