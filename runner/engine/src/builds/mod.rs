//! Templates: their releases and tags, and the builds that make releases and functions' layers.

mod admission;
mod build_log;
mod builder;
mod builtin;
mod disk;
mod indexes;
pub(crate) mod install;
mod sources;

use std::path::Path;
use std::sync::Arc;

use hearth_db::{NewRelease, Release};
use hearth_fair::{FairSemaphore, Share};
use hearth_model::config::{BaseImage, Recipe, TemplateRef};
use hearth_model::{CODE_BOUNDS, DEFAULT_ORG};
use hearth_templates::archive::{
    Content, {self},
};
use hearth_templates::image::Defaults;
use hearth_templates::project::Text;
use tokio::sync::Mutex;

pub use self::admission::Product;
pub use self::build_log::BuildLog;
pub use self::builder::{Job, key};
pub use self::builtin::is_builtin;
use self::disk::DiskRoom;
pub use self::sources::image_key;
use crate::error::{Code, Result};
use crate::services::Services;
use crate::setup::{CacheDir, digest};
use crate::storage::{
    ARCHIVE, Scratch, {self},
};

/// Its name in an upload.
pub const RECIPE: &str = ".hearth-recipe.toml";
/// Each is a drive of a microVM, which has room for about 16.
const MAX_LAYERS: usize = 8;
/// Sandboxes that run steps. One org has at most half of these.
const MAX_BUILDS: usize = 4;
/// Recipes that lie unpacked on the disk while they are built or wait for that. One org has at most half of these.
const MAX_RECIPES: usize = 8;
const MAX_UNPACKS: usize = 8;
const MAX_TAGS: usize = 1000;

#[derive(Clone, Default)]
pub struct BuildOptions {
    /// The release that a client has uploaded for the recipe's or the function's source.
    pub source: Option<String>,
    pub no_cache: bool,
    pub build_log: BuildLog,
}

pub struct Builds {
    services: Arc<Services>,
    cache: CacheDir,
    builds: FairSemaphore,
    recipes: FairSemaphore,
    /// An org adds one release at a time, or each would be offered the same room on the disk.
    unpacks: FairSemaphore,
    /// So that those who want a built-in one at once share one build.
    builtin: Mutex<()>,
}

impl Builds {
    pub(crate) fn new(services: Arc<Services>, cache: CacheDir) -> Arc<Self> {
        Arc::new(Self {
            services,
            cache,
            builds: FairSemaphore::new(MAX_BUILDS, Share::Half),
            unpacks: FairSemaphore::new(MAX_UNPACKS, Share::One),
            recipes: FairSemaphore::new(MAX_RECIPES, Share::Half),
            builtin: Mutex::default(),
        })
    }

    /// A built-in one is built first, if this is its first use.
    pub async fn find(self: &Arc<Self>, org: &str, wanted: &TemplateRef, build_log: &BuildLog) -> Result<Release> {
        let db = &self.services.db;
        let owner = if is_builtin(&wanted.name) { DEFAULT_ORG } else { org };
        match db.tagged(owner, &wanted.name, wanted.tag()).await? {
            Some(release) => Ok(release),
            None if is_builtin(&wanted.name) && wanted.tag() == "latest" => {
                self.build_builtin(&wanted.name, false, build_log).await
            }
            None => {
                let all = db.tags(owner).await?;
                let tags = all.iter().filter(|(name, ..)| *name == wanted.name).map(|(_, tag, _)| &**tag);
                let is_near = |name: &&str| strsim::damerau_levenshtein(name, &wanted.name) <= wanted.name.len() / 4;
                let near =
                    all.iter().map(|(name, ..)| &**name).find(is_near).or_else(|| builtin::names().find(is_near));
                let tags: Vec<_> = tags.take(20).collect();
                let is_unknown = tags.is_empty() && !is_builtin(&wanted.name);
                let code = if is_unknown { Code::UnknownTemplate } else { Code::NotFound };
                Err(code.because(match tags {
                    _ if is_unknown => format!(
                        "there is no template {:?}; {} For an image from a registry, write `image = \"{wanted}\"`",
                        wanted.name,
                        near.map_or("`hearth template list` shows them.".into(), |near| format!(
                            "did you mean {near:?}?"
                        ))
                    ),
                    none if none.is_empty() => {
                        format!("the template {} has no tag {:?}, only latest", wanted.name, wanted.tag())
                    }
                    tags => {
                        format!("the template {} has no tag {:?}, only {}", wanted.name, wanted.tag(), tags.join(", "))
                    }
                }))
            }
        }
    }

    /// Returns the release that was made from the uploaded source with this cache key, if the server still has it.
    pub async fn cached_source(&self, org: &str, key: &str) -> Result<Option<Release>> {
        Ok(self.services.db.cached_release(org, key).await?)
    }

    /// The org's and the built-in ones, with `None` for those that have not been built yet.
    pub async fn list(&self, org: &str) -> Result<Vec<(String, String, Option<Release>)>> {
        let db = &self.services.db;
        let mut all = Vec::new();
        for name in builtin::names() {
            all.push((name.into(), "latest".into(), db.tagged(DEFAULT_ORG, name, "latest").await?));
        }
        let own = db.tags(org).await?.into_iter().filter(|(name, ..)| !is_builtin(name));
        all.extend(own.map(|(name, tag, release)| (name, tag, Some(release))));
        Ok(all)
    }

    async fn check_target(&self, org: &str, target: &TemplateRef) -> Result<()> {
        refuse_builtin(target)?;
        let tags = self.services.db.tags(org).await?;
        match tags.len() < MAX_TAGS || tags.iter().any(|(name, tag, _)| (name, &**tag) == (&target.name, target.tag()))
        {
            true => Ok(()),
            false => Err(Code::Conflict
                .because(format!("an org has up to {MAX_TAGS} tags; remove some with `hearth template rm`"))),
        }
    }

    pub async fn tag(&self, org: &str, target: &TemplateRef, release: &Release) -> Result<()> {
        self.check_target(org, target).await?;
        self.services.db.tag(org, &target.name, target.tag(), &release.id).await?;
        self.services.storage.collect_soon();
        Ok(())
    }

    /// Without a tag, all of the template's.
    pub async fn remove(self: &Arc<Self>, org: &str, target: &TemplateRef) -> Result<()> {
        refuse_builtin(target)?;
        if target.tag.is_some() || !self.services.db.tags(org).await?.iter().any(|(name, ..)| *name == target.name) {
            self.find(org, target, &BuildLog::default()).await?;
        }
        let users = self.services.db.untag(org, &target.name, target.tag.as_deref().unwrap_or_default()).await?;
        if !users.is_empty() {
            return Err(Code::Conflict.because(format!(
                "its release is in use by {}; remove those first{}",
                users.join(", "),
                if users.iter().any(|user| user.contains("function")) {
                    " (a function keeps its last 10 versions)"
                } else {
                    ""
                }
            )));
        }
        self.services.storage.collect_soon();
        Ok(())
    }

    /// `upload` holds an archive with `RECIPE` and the files that it names. Cancel safe.
    pub async fn build(
        self: &Arc<Self>,
        org: &str,
        target: &TemplateRef,
        upload: Scratch,
        options: &BuildOptions,
    ) -> Result<Release> {
        self.check_target(org, target).await?;
        let turn = admission::await_turn(&self.recipes, org, &options.build_log).await?;
        let unpack = move || {
            let folder = upload.join("unpacked");
            archive::unpack(&upload.join(ARCHIVE), &folder, Content::Code { owner: 0 }, CODE_BOUNDS)?;
            let text =
                Some(folder.join(RECIPE)).filter(|path| !path.is_symlink()).map(|path| Text::read(&path, "the recipe"));
            let text = text.transpose().map_err(|error| Code::Invalid.because(error))?.flatten();
            let text =
                text.ok_or_else(|| Code::Invalid.because(format!("the archive has no file {RECIPE} at its top")))?;
            Result::Ok((Recipe::read(&text, &folder).map_err(|error| Code::Invalid.because(error))?, upload, turn))
        };
        let (recipe, _upload, _turn) = crate::blocking(unpack).await?;
        if matches!(&recipe.source, BaseImage::Template(parent) if (&parent.name, parent.tag()) == (&target.name, target.tag()))
        {
            return Err(
                Code::Invalid.because(format!("the parents form a cycle: {0} -> {0}; change `from`", target.name))
            );
        }
        let source = self.source(org, &recipe.source, options).await?;
        let release = match self.job(org, &recipe, &source).await? {
            job if job.steps.is_empty() && job.defaults == source.defaults => source,
            job => self.run(Job { caches_steps: true, ..job }, options).await?,
        };
        self.tag(org, target, &release).await.map(|()| release)
    }

    async fn job(&self, org: &str, recipe: &Recipe, source: &Release) -> Result<Job> {
        let beneath = self.services.storage.roots(&source.id).await?;
        let defaults = recipe.defaults(&source.defaults);
        if beneath.len() >= MAX_LAYERS {
            return Err(
                Code::Invalid.because(format!("a template has up to {} ancestors; join some recipes", MAX_LAYERS - 1))
            );
        }
        let dir = defaults.workdir.clone().unwrap_or("/".into());
        Ok(Job { env: defaults.env.clone(), dir, defaults, ..Job::on(org, source, beneath, recipe.steps.clone()) })
    }

    /// `folder` holds the layer's tar. It is unpacked first, so that no release exists that cannot be used. Cancel safe.
    pub async fn add_release(
        &self,
        org: &str,
        key: &str,
        parent: Option<String>,
        defaults: Defaults,
        folder: Scratch,
    ) -> Result<Release> {
        let _permit = self.unpacks.acquire(org).await;
        let room = self.disk_room(org).await?;
        self.add_release_within(room, org, key, parent, defaults, folder).await
    }

    async fn add_release_within(
        &self,
        room: DiskRoom,
        org: &str,
        key: &str,
        parent: Option<String>,
        defaults: Defaults,
        folder: Scratch,
    ) -> Result<Release> {
        let services = self.services.clone();
        let release = (org.to_owned(), key.to_owned(), parent, defaults);
        let store = async move { store_release(&services.db, &services.storage, release, &folder, room).await };
        self.services.tasks.run_detached(store).await
    }
}

/// For the server's own setup, which no org's share bounds. Not cancel safe.
pub async fn add_release(
    db: &hearth_db::Db,
    storage: &storage::Storage,
    release: (String, String, Option<String>, Defaults),
    folder: &Path,
) -> Result<Release> {
    store_release(db, storage, release, folder, DiskRoom::UNLIMITED).await
}

/// Not cancel safe.
async fn store_release(
    db: &hearth_db::Db,
    storage: &storage::Storage,
    (org, key, parent, defaults): (String, String, Option<String>, Defaults),
    folder: &Path,
    room: DiskRoom,
) -> Result<Release> {
    let tar = folder.join(ARCHIVE);
    let content = crate::blocking(move || digest([tar.as_path()])).await?;
    let new = &NewRelease { id: builder::key(&(&org, &parent, &defaults, content)), org, parent, defaults, key };
    let unpack = async || storage.make_layer(folder, Content::Root, room.bounds()).await;
    let add = async {
        let layer = storage.layers.get_root(&new.id, unpack).await.map_err(|error| room.explain(error))?;
        let place = (*layer).as_ref().to_owned();
        let unpacked_bytes = crate::blocking(move || disk::unpacked_bytes(&place)).await?;
        let publish = move |[mut content]: [hearth_store::Written; 1]| async move {
            // A compressed or a sparse tar is smaller than what it takes on the disk.
            content.logical_bytes = content.logical_bytes.max(unpacked_bytes);
            db.add_release(new, &content).await
        };
        storage.add(&new.org, [storage::Content::new("release", folder, serde_json::Value::Null)], publish).await
    };
    add.await.inspect_err(|_| storage.layers.doubt_root(&new.id))?;
    Ok(db.release(&new.id).await?.ok_or(sqlx::Error::RowNotFound)?)
}

fn refuse_builtin(target: &TemplateRef) -> Result<()> {
    match is_builtin(&target.name) {
        true => Err(Code::Conflict.because(format!(
            "{} is built in, and every org shares it, so it cannot be changed or removed",
            target.name
        ))),
        false => Ok(()),
    }
}
