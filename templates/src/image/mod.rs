//! Reads an OCI or Docker image, from a registry or from a saved archive, and turns it into one root filesystem.
//!
//! An [`Image`] is opened first, which reads only its description. Its digest then shows whether the layers have to be
//! fetched at all. Error messages here say "it" for the image, because callers put the image's name in front.

mod credentials;
mod digest;
mod flatten;
mod manifest;
mod platform;
mod registry;
mod sandbox_defaults;
mod saved;
mod tree;

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;

pub use self::flatten::flatten;
pub use self::manifest::Defaults;
use self::manifest::{Config, Descriptor, MAX_DOCUMENT_BYTES, Manifest, parse_document};
pub use self::platform::own_architecture;
use self::registry::Registry;
pub use self::registry::{Login, PUBLIC_REGISTRIES, check_reference, is_in_public_registry};
pub use self::sandbox_defaults::{SandboxDefaults, Start};
use self::saved::SavedImage;
use crate::Progress;

const MAX_LAYERS: usize = 256;
/// How many indexes are followed to reach a manifest. An index may name another, as in what `docker save` writes.
const MAX_INDEX_DEPTH: usize = 4;

/// An image whose description has been read.
pub struct Image {
    /// The digest of the image's configuration. That lists the digest of every layer, so it identifies the image.
    pub digest: String,
    pub defaults: Defaults,
    /// The most that the layers may take together, whether compressed or not.
    pub max_bytes: u64,
    origin: ImageLocation,
    layers: Vec<Layer>,
}

struct Layer {
    /// The layer as it is stored, which is usually compressed.
    blob: Descriptor,
    /// The digest of the uncompressed tar.
    tar_digest: String,
}

/// Where an image's documents and layers are read from.
enum ImageLocation {
    Registry(Box<Registry>),
    Saved(SavedImage),
}

impl ImageLocation {
    async fn read_manifest(&self, digest: &str) -> io::Result<Manifest> {
        let bytes = match self {
            Self::Registry(registry) => registry.manifest(digest).await?,
            Self::Saved(saved) => saved.read_document(digest)?,
        };
        digest::verify(&bytes, digest)?;
        parse_document(&bytes, "manifest")
    }

    async fn read_config(&self, config: &Descriptor) -> io::Result<Vec<u8>> {
        match self {
            Self::Registry(registry) => {
                let mut bytes = Vec::new();
                registry.download_blob(config, &mut bytes).await?;
                Ok(bytes)
            }
            Self::Saved(saved) => {
                let bytes = saved.read_document(&config.digest)?;
                digest::verify(&bytes, &config.digest)?;
                Ok(bytes)
            }
        }
    }
}

fn too_large(max_bytes: u64) -> io::Error {
    io::Error::other(format!("it is larger than the {} that the org has room for", ByteSize(max_bytes)))
}

impl Image {
    /// Opens an image in a registry. This downloads none of its layers.
    pub async fn in_registry(reference: &str, login: Login, architecture: &str) -> io::Result<Self> {
        let (registry, manifest) = Registry::open(reference, login).await?;
        let manifest = parse_document(&manifest, "manifest")?;
        Self::from_manifest(ImageLocation::Registry(Box::new(registry)), manifest, architecture).await
    }

    /// Opens what `docker save` wrote, an OCI archive, or an OCI layout. The folder `scratch` must last as long as the
    /// image. This blocks while it unpacks an archive.
    pub async fn saved(path: &Path, scratch: &Path, architecture: &str) -> io::Result<Self> {
        let saved = SavedImage::open(path, scratch)?;
        let manifest = saved.top_manifest()?;
        Self::from_manifest(ImageLocation::Saved(saved), manifest, architecture).await
    }

    /// Follows `manifest`, which may be an index, to the image for `architecture`, and reads its configuration.
    async fn from_manifest(origin: ImageLocation, mut manifest: Manifest, architecture: &str) -> io::Result<Self> {
        for _ in 0..MAX_INDEX_DEPTH {
            if !manifest.is_index() {
                break;
            }
            let chosen = manifest.choose_for(architecture)?;
            manifest = origin.read_manifest(&chosen.digest).await?;
        }
        let has_usable_config = !manifest.config.digest.is_empty() && manifest.config.size <= MAX_DOCUMENT_BYTES;
        if !has_usable_config || manifest.layers.len() > MAX_LAYERS {
            return Err(io::Error::other(format!("it is not an image of schema 2 with up to {MAX_LAYERS} layers")));
        }

        let config_bytes = origin.read_config(&manifest.config).await?;
        let config: Config = parse_document(&config_bytes, "configuration")?;
        if !config.platform.is_linux_on(architecture) {
            return Err(platform::wrong_platform(&config.platform.name(), architecture));
        }

        let tar_digests = config.rootfs.diff_ids.unwrap_or_default();
        if tar_digests.len() != manifest.layers.len() {
            return Err(io::Error::other("its manifest and its configuration do not list the same layers"));
        }
        let layers = manifest.layers.into_iter().zip(tar_digests).map(|(blob, tar_digest)| Layer { blob, tar_digest });

        Ok(Self {
            digest: digest::sha256(&config_bytes),
            defaults: config.config.unwrap_or_default().into(),
            max_bytes: u64::MAX,
            origin,
            layers: layers.collect(),
        })
    }

    /// Fetches the layers, joins them into one tar in `scratch`, and returns the tar's path.
    pub async fn root(self, scratch: &Path, architecture: &str, progress: Progress<'_>) -> io::Result<PathBuf> {
        let max_bytes = self.max_bytes;
        if self.layers.iter().fold(0u64, |sum, layer| sum.saturating_add(layer.blob.size)) > max_bytes {
            return Err(too_large(max_bytes));
        }
        let mut files = Vec::new();
        for (index, Layer { blob, tar_digest }) in self.layers.iter().enumerate() {
            let file = match &self.origin {
                ImageLocation::Saved(saved) => saved.path_of(&blob.digest)?,
                ImageLocation::Registry(registry) => {
                    let number = index + 1;
                    progress(&format!("pulling layer {number} of {} ({})", self.layers.len(), ByteSize(blob.size)));
                    let file = scratch.join(format!("layer-{number}"));
                    registry.download_blob(blob, &mut io::BufWriter::new(File::create(&file)?)).await?;
                    file
                }
            };
            files.push((file, Some(tar_digest.clone())));
        }

        progress("joining the layers");
        let scratch = scratch.to_owned();
        let architecture = architecture.to_owned();
        tokio::task::spawn_blocking(move || flatten::flatten_within(&files, &scratch, &architecture, max_bytes)).await?
    }
}
