//! Finds the release that a recipe or a function begins from: a template, or an image.
//!
//! A client normally fetches an image itself, and uploads its root file system. The registry's credentials then stay
//! with the client, and no org can make the server call an address of its choice.

use std::sync::Arc;

use hearth_db::Release;
use hearth_model::DEFAULT_ORG;
use hearth_model::config::BaseImage;
use hearth_templates::image::{Image, Login, PUBLIC_REGISTRIES, is_in_public_registry, own_architecture};

use super::Builds;
use super::build_log::BuildLog;
use super::job::{BuildOptions, key};
use crate::error::{Code, Result};
use crate::storage::ARCHIVE;

const NOT_UPLOADED: &str =
    "the server does not fetch this source itself; use `hearth deploy` or `hearth template build`, which upload it";

/// Returns the key under which the release of an image is cached.
pub fn image_key(image: &Image) -> String {
    key(&("image", &image.digest, &image.defaults))
}

impl Builds {
    /// Returns the release that `base` names: a template's, the one that the client has uploaded, or an image that the
    /// server pulls.
    pub(crate) async fn source(
        self: &Arc<Self>,
        org: &str,
        base: &BaseImage,
        options: &BuildOptions,
    ) -> Result<Release> {
        let uploaded = options.source.as_deref();
        match (base, uploaded) {
            (BaseImage::Template(wanted), _) => self.find(org, wanted, &options.build_log).await,
            (BaseImage::Image(reference), _) => self.image(org, reference, uploaded, &options.build_log).await,
            (_, Some(id)) => self.uploaded_release(org, id).await,
            (_, None) => Err(Code::Invalid.because(NOT_UPLOADED)),
        }
    }

    /// Returns an image's release. `uploaded` is its id, if the client has fetched the image.
    pub(super) async fn image(
        &self,
        org: &str,
        reference: &str,
        uploaded: Option<&str>,
        build_log: &BuildLog,
    ) -> Result<Release> {
        match uploaded {
            Some(id) => self.uploaded_release(org, id).await,
            // The default org is the operator's, who may have the server call any registry.
            None if org == DEFAULT_ORG => self.pull_image(org, reference, Login::OwnAccount, build_log).await,
            None => Err(Code::Invalid.because(NOT_UPLOADED)),
        }
    }

    /// Returns the release of an image for a client that cannot upload it. Only the default org may name any registry, and
    /// use the server's own credentials.
    pub(super) async fn pull_for(
        &self,
        org: &str,
        reference: &str,
        login: Option<Login>,
        build_log: &BuildLog,
    ) -> Result<Release> {
        if org != DEFAULT_ORG && !is_in_public_registry(reference) {
            return Err(Code::Invalid.because(format!(
                "for this org, the server pulls only from {}. Make a template of {reference} with `hearth template build`, \
                 and start from that",
                PUBLIC_REGISTRIES.join(", ")
            )));
        }
        let default_login = if org == DEFAULT_ORG { Login::OwnAccount } else { Login::Anonymous };
        self.pull_image(org, reference, login.unwrap_or(default_login), build_log).await
    }

    async fn uploaded_release(&self, org: &str, id: &str) -> Result<Release> {
        match self.services.db.release(id).await? {
            Some(release) if release.org == org => Ok(release),
            _ => Err(Code::NotFound.because(format!("there is no release {id:?}; upload the source again"))),
        }
    }

    /// Downloads an image and makes a release of it, unless the org has one with the same digest already.
    async fn pull_image(&self, org: &str, reference: &str, login: Login, build_log: &BuildLog) -> Result<Release> {
        let cannot_use = |error| Code::Invalid.because(format!("cannot use the image {reference}: {error}"));
        let mut image = Image::in_registry(reference, login, own_architecture()).await.map_err(cannot_use)?;
        let cache_key = image_key(&image);
        if let Some(release) = self.cached_source(org, &cache_key).await? {
            return Ok(release);
        }

        let defaults = image.defaults.clone();
        // This waits for the org's earlier image, so the free disk space is measured only afterwards.
        let downloads = self.services.storage.source_folder(org).await?;
        image.max_bytes = self.disk_room(org).await?.bytes;
        let folder = self.services.storage.scratch_folder()?;
        let progress = |line: &str| build_log.try_say(line);
        let tar = image.root(&downloads, own_architecture(), &progress).await.map_err(cannot_use)?;
        std::fs::rename(tar, folder.join(ARCHIVE))?;
        self.add_release(org, &cache_key, None, defaults, folder).await
    }
}
