//! Reads an image from local files: what `docker save` writes, an OCI archive, or an OCI layout.

use std::fs::File;
use std::io;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::manifest::{Descriptor, MAX_DOCUMENT_BYTES, Manifest, parse_document};
use crate::archive;
use crate::archive::{Content, ROOT_BOUNDS};

/// An image whose files are in a folder.
pub struct SavedImage {
    /// The folder's canonical path.
    folder: PathBuf,
}

/// An item of Docker's `manifest.json`, which names files and not digests.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct DockerManifest {
    config: String,
    layers: Vec<String>,
}

impl From<DockerManifest> for Manifest {
    fn from(docker: DockerManifest) -> Self {
        let descriptor = |path| Descriptor { digest: path, ..Descriptor::default() };
        let layers = docker.layers.into_iter().map(descriptor).collect();
        Self { manifests: Vec::new(), config: descriptor(docker.config), layers }
    }
}

impl SavedImage {
    /// Opens the folder or the archive at `path`. An archive is unpacked into `scratch`.
    pub fn open(path: &Path, scratch: &Path) -> io::Result<Self> {
        if path.is_dir() {
            return Ok(Self { folder: path.canonicalize()? });
        }
        let folder = scratch.join("saved");
        archive::unpack(path, &folder, Content::Root, ROOT_BOUNDS).map_err(io::Error::other)?;
        Ok(Self { folder: folder.canonicalize()? })
    }

    /// Returns the OCI index, or else the one image that Docker's own manifest lists.
    pub fn top_manifest(&self) -> io::Result<Manifest> {
        if let Ok(index) = self.read_document("index.json") {
            return parse_document(&index, "index.json");
        }
        let Ok(document) = self.read_document("manifest.json") else {
            return Err(io::Error::other(
                "it has no index.json or manifest.json; for a plain filesystem, use `rootfs`",
            ));
        };

        let mut images: Vec<DockerManifest> = parse_document(&document, "manifest.json")?;
        if images.len() != 1 {
            return Err(io::Error::other("it holds several images, or none; save only one"));
        }
        Ok(images.remove(0).into())
    }

    /// Returns the file that `name`, a digest or a relative path, refers to.
    pub fn path_of(&self, name: &str) -> io::Result<PathBuf> {
        let path = match name.split_once(':') {
            Some((algorithm, hex)) => self.folder.join(format!("blobs/{algorithm}/{hex}")),
            None => self.folder.join(name),
        };
        // Docker links equal layers to each other, so links are followed, but never out of the folder.
        match path.canonicalize() {
            Ok(resolved) if resolved.starts_with(&self.folder) && resolved.is_file() => Ok(resolved),
            _ => Err(io::Error::other(format!("it lacks {name:?}; save the image again"))),
        }
    }

    /// Reads a JSON document. One that is too large is cut short, and so fails to parse.
    pub fn read_document(&self, name: &str) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(self.path_of(name)?)?.take(MAX_DOCUMENT_BYTES).read_to_end(&mut bytes)?;
        Ok(bytes)
    }
}
