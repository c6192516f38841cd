//! An image in files: what `docker save` writes, an OCI archive, or an OCI layout.

use std::fs::File;
use std::io::{
    Read, {self},
};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::{Descriptor, MAX_DOCUMENT, Manifest, parse};
use crate::archive::{
    Content, ROOT_BOUNDS, {self},
};

/// Its folder, in canonical form.
pub(super) struct Saved(PathBuf);

/// An item of Docker's `manifest.json`, which names files and not digests.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Item {
    config: String,
    layers: Vec<String>,
}

impl Saved {
    pub fn open(path: &Path, scratch: &Path) -> io::Result<(Self, Manifest)> {
        let folder = if path.is_dir() { path.into() } else { scratch.join("saved") };
        if !path.is_dir() {
            archive::unpack(path, &folder, Content::Root, ROOT_BOUNDS).map_err(io::Error::other)?;
        }
        let saved = Self(folder.canonicalize()?);
        let manifest = match (saved.document("index.json"), saved.document("manifest.json")) {
            (Ok(index), _) => parse(&index, "index.json")?,
            (_, Ok(items)) => {
                let named = |digest| Descriptor { digest, ..Descriptor::default() };
                let [Item { config, layers }] = <[_; 1]>::try_from(parse::<Vec<_>>(&items, "manifest.json")?)
                    .map_err(|_| io::Error::other("it holds several images, or none; save only one"))?;
                Manifest {
                    config: named(config),
                    layers: layers.into_iter().map(named).collect(),
                    ..Manifest::default()
                }
            }
            _ => {
                return Err(io::Error::other(
                    "it has no index.json or manifest.json; for a plain filesystem, use `rootfs`",
                ));
            }
        };
        Ok((saved, manifest))
    }

    /// `name` is a digest or a path. Docker links equal layers to each other, so links are followed, but never out.
    pub fn place(&self, name: &str) -> io::Result<PathBuf> {
        let path =
            self.0.join(name.split_once(':').map_or(name.into(), |(kind, digits)| format!("blobs/{kind}/{digits}")));
        let inside = path.canonicalize().ok().filter(|path| path.starts_with(&self.0) && path.is_file());
        inside.ok_or_else(|| io::Error::other(format!("it lacks {name:?}; save the image again")))
    }

    pub fn document(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(self.place(name)?)?.take(MAX_DOCUMENT).read_to_end(&mut bytes).map(|_| bytes)
    }
}
