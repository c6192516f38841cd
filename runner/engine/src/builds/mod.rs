//! Templates, and the builds that make their releases and functions' layers.
//!
//! A release is one layer of a root file system, with the id of the release beneath it. A template is a name and a tag
//! that point to a release. A build runs steps in a sandbox, and makes a new release of what they have written.

mod admission;
mod base_image;
mod build_log;
mod builtin;
mod disk;
mod indexes;
pub(crate) mod install;
mod job;
mod recipes;
mod releases;
mod run;
mod steps;
mod templates;

use std::sync::Arc;

use hearth_fair::{FairSemaphore, Share};
use tokio::sync::Mutex;

pub use self::base_image::image_key;
pub use self::build_log::BuildLog;
pub use self::builtin::is_builtin;
pub use self::job::{BuildOptions, key};
pub(crate) use self::job::{Job, Product};
pub use self::recipes::RECIPE;
use crate::services::Services;
use crate::setup::CacheDir;

/// How many sandboxes may run steps at once. One org gets at most half of these.
const MAX_BUILDS: usize = 4;
/// How many recipes may be unpacked on the disk, while they are built or wait for that. One org gets at most half.
const MAX_RECIPES: usize = 8;
/// How many orgs may add a release at once.
const MAX_UNPACKS: usize = 8;

pub struct Builds {
    services: Arc<Services>,
    cache: CacheDir,
    build_slots: FairSemaphore,
    recipe_slots: FairSemaphore,
    /// An org adds only one release at a time. Otherwise each would be offered the same free space on the disk.
    unpack_slots: FairSemaphore,
    /// Held while a built-in template is built, so that callers who want it at the same time share one build.
    building_builtin: Mutex<()>,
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
        })
    }
}
