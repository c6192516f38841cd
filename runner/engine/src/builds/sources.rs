//! What a recipe or a function begins from. A client fetches an image itself and uploads its root, so its credentials stay
//! with it, and no org can have the server call an address.

use std::sync::Arc;

use hearth_db::Release;
use hearth_model::DEFAULT_ORG;
use hearth_model::config::BaseImage;
use hearth_templates::image::{Image, own_architecture};

use super::{BuildOptions, Builds, builder};
use crate::error::{Code, Result};
use crate::storage::ARCHIVE;

/// In the cache of builds.
pub fn image_key(image: &Image) -> String {
    builder::key(&("image", &image.digest))
}

impl Builds {
    pub async fn source(self: &Arc<Self>, org: &str, source: &BaseImage, options: &BuildOptions) -> Result<Release> {
        let db = &self.services.db;
        match (source, &options.source) {
            (BaseImage::Template(wanted), _) => self.find(org, wanted, &options.build_log).await,
            (_, Some(id)) => {
                let release = db.release(id).await?.filter(|release| release.org == org);
                release.ok_or_else(|| Code::NotFound.because(format!("there is no release {id:?}; upload the source again")))
            }
            (BaseImage::Image(reference), None) if org == DEFAULT_ORG => {
                let failed = |error| Code::Invalid.because(format!("cannot use the image {reference}: {error}"));
                let image = Image::in_registry(reference, own_architecture()).await.map_err(failed)?;
                let key = image_key(&image);
                let defaults = image.defaults.clone();
                let storage = &self.services.storage;
                if let Some(release) = db.cached_release(org, &key).await? {
                    return Ok(release);
                }
                let scratch = storage.scratch_folder()?;
                let folder = storage.scratch_folder()?;
                let root = image.root(&scratch, own_architecture(), &|line| options.build_log.mention(line)).await.map_err(failed)?;
                std::fs::rename(root, folder.join(ARCHIVE))?;
                self.add_release(org, &key, None, defaults, folder).await
            }
            _ => Err(Code::Invalid.because(
                "the server does not fetch this source itself; use `hearth deploy` or `hearth template build`, which upload it",
            )),
        }
    }
}
