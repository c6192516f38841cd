//! Templates, and the builds that make their releases and functions' layers.
//!
//! A release is one layer of a root file system, with the id of the release beneath it. A template is a name and a tag
//! that point to a release. A build runs steps in a sandbox, and makes a new release of what they have written.

mod admission;
mod background;
mod base_image;
mod build_id;
mod build_log;
mod builtin;
mod disk;
mod dockerfile;
mod indexes;
pub(crate) mod install;
mod instructions;
mod job;
mod recipes;
mod releases;
mod run;
mod steps;
mod templates;
mod toolchains;

use std::sync::Arc;
use std::time::Duration;

use hearth_fair::{FairSemaphore, Share};
use hearth_templates::project::{Language, Version};
use moka::future::Cache;
use tokio::sync::Mutex;

pub(crate) use self::admission::wait_for_slot;
use self::background::BackgroundBuilds;
pub use self::background::{BackgroundBuild, BuildState, Stage};
pub use self::base_image::image_key;
pub use self::build_id::{as_uuid, build_order, is_build_id};
pub use self::build_log::BuildLog;
pub use self::instructions::{Instructions, Source};
pub use self::job::{BuildOptions, key};
pub(crate) use self::job::{FunctionIdentity, Job, Product};
pub use self::recipes::RECIPE;
pub use self::templates::ListedTemplate;
use crate::services::Services;
use crate::setup::CacheDir;

/// How many sandboxes may run steps at once. One org gets at most half of these.
const MAX_BUILDS: usize = 4;
/// How many recipes may be unpacked on the disk, while they are built or wait for that. One org gets at most half.
const MAX_RECIPES: usize = 8;
/// How many orgs may add a release at once.
const MAX_UNPACKS: usize = 8;
const MAX_CACHED_VERSIONS: u64 = 1000;
/// A shared layer is built at no org's cost, so one that fails is not tried again for this long.
const RETRY_LAYER_AFTER: Duration = Duration::from_secs(300);

pub struct Builds {
    services: Arc<Services>,
    cache: CacheDir,
    build_slots: FairSemaphore,
    recipe_slots: FairSemaphore,
    /// An org adds only one release at a time. Otherwise each would be offered the same free space on the disk.
    unpack_slots: FairSemaphore,
    /// Held while a built-in template is built, so that callers who want it at the same time share one build.
    building_builtin: Mutex<()>,
    /// The same, for a layer with a language or its tools.
    building_toolchain: Mutex<()>,
    /// The version of a language in the release with a given id.
    language_versions: Cache<(String, Language), Version>,
    /// Why the shared layer with a given cache key has just failed to build.
    failed_layers: Cache<String, String>,
    background: BackgroundBuilds,
}

impl Builds {
    pub(crate) fn new(services: Arc<Services>, cache: CacheDir) -> Arc<Self> {
        Arc::new(Self {
            services,
            cache,
            build_slots: FairSemaphore::new(MAX_BUILDS, Share::Half),
            recipe_slots: FairSemaphore::new(MAX_RECIPES, Share::Half),
            unpack_slots: FairSemaphore::new(MAX_UNPACKS, Share::One),
            building_builtin: Mutex::default(),
            building_toolchain: Mutex::default(),
            language_versions: Cache::new(MAX_CACHED_VERSIONS),
            failed_layers: Cache::builder().time_to_live(RETRY_LAYER_AFTER).build(),
            background: BackgroundBuilds::default(),
        })
    }
}
