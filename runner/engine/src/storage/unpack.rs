//! Turns stored releases and toolkits into the folders that sandboxes mount and run from.

use std::path::Path;

use futures_util::future::try_join_all;
use hearth_db::Release;
use hearth_pool::Pinned;
use hearth_templates::archive::{self, Bounds, ROOT_BOUNDS};
use hearth_templates::layer;

use super::scratch::Scratch;
use super::{ARCHIVE, Storage};
use crate::error::{Code, Result};

impl Storage {
    /// Unpacks the archive in `folder` into a staged layer, in the form that the runtime needs.
    pub async fn make_layer(&self, folder: &Path, content: archive::Content, bounds: Bounds) -> Result<Scratch> {
        let archive = folder.join(ARCHIVE);
        let staged = self.layers.stage();
        let image_name = self.layer_image;
        crate::blocking(move || {
            layer::make(&archive, &staged, content, bounds, image_name)?;
            Ok(staged)
        })
        .await
    }

    /// Returns the layers of a release and of its ancestors, from the bottom up.
    pub async fn release_layers(&self, release: &str) -> Result<Vec<Pinned>> {
        let chain = self.db.release_chain(release).await?;
        try_join_all(chain.iter().map(|release| self.release_layer(release))).await
    }

    /// Returns a release's own layer, and unpacks it if need be.
    pub async fn release_layer(&self, release: &Release) -> Result<Pinned> {
        let unpack = async || {
            let (folder, _about) = self.fetch(&release.object).await?;
            self.make_layer(&folder, archive::Content::Root, ROOT_BOUNDS).await
        };
        self.layers.get_release(&release.id, unpack).await
    }

    /// Returns the folder of the toolkit with this id, and fetches it if need be.
    pub async fn toolkit(&self, id: &str) -> Result<Pinned> {
        let fetch = async || {
            let object = self.db.toolkit(Some(id)).await?;
            let object = object.ok_or_else(|| Code::Unavailable.because(format!("there is no toolkit {id}")))?;
            let (folder, _about) = self.fetch_into(self.layers.stage(), &object, |_| true).await?;
            Ok(folder)
        };
        self.layers.get_toolkit(id, fetch).await
    }
}
