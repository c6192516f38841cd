//! OCI and Docker images, from a registry or a saved archive, as one root filesystem.

mod flatten;
mod registry;
mod saved;

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use bytesize::ByteSize;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

pub use self::flatten::flatten;
use self::registry::Registry;
pub use self::registry::check_reference;
use self::saved::Saved;
use crate::Progress;

const MAX_DOCUMENT: u64 = 4 << 20;
const MAX_LAYERS: usize = 256;
/// An index may name another, as in what `docker save` writes.
const MAX_INDEXES: usize = 4;

/// What a template gives its functions and sandboxes, unless they say otherwise. Stored as JSON.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Defaults {
    pub env: BTreeMap<String, String>,
    pub workdir: Option<String>,
    pub user: Option<String>,
    pub command: Vec<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Descriptor {
    digest: String,
    size: u64,
    platform: Option<Platform>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
struct Platform {
    os: String,
    architecture: String,
}

/// Or an index, which has `manifests`.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Manifest {
    manifests: Vec<Descriptor>,
    config: Descriptor,
    layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
struct Config {
    #[serde(flatten)]
    platform: Platform,
    config: Option<Process>,
    rootfs: Rootfs,
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Process {
    env: Option<Vec<String>>,
    working_dir: Option<String>,
    user: Option<String>,
    entrypoint: Option<Vec<String>>,
    cmd: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Rootfs {
    diff_ids: Option<Vec<String>>,
}

enum Origin {
    Registry(Box<Registry>),
    Saved(Saved),
}

pub struct Image {
    /// Of its configuration, which has the digest of every layer.
    pub digest: String,
    pub defaults: Defaults,
    origin: Origin,
    /// Each with the digest of its tar.
    layers: Vec<(Descriptor, String)>,
}

fn parse<T: DeserializeOwned>(bytes: &[u8], what: &str) -> io::Result<T> {
    serde_json::from_slice(bytes).map_err(|error| io::Error::other(format!("its {what} is not an image's: {error}")))
}

fn sha256(bytes: &[u8]) -> String {
    format!("sha256:{}", hex::encode(<sha2::Sha256 as sha2::Digest>::digest(bytes)))
}

fn verified(bytes: Vec<u8>, digest: &str) -> io::Result<Vec<u8>> {
    if digest.starts_with("sha256:") && sha256(&bytes) != digest { Err(mismatch(digest)) } else { Ok(bytes) }
}

fn mismatch(digest: &str) -> io::Error {
    io::Error::other(format!("the content of {digest} does not match that digest; push or save the image again"))
}

/// In the words of images.
pub fn own_architecture() -> &'static str {
    match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    }
}

fn wrong_architecture(found: &str, wanted: &str) -> io::Error {
    io::Error::other(format!(
        "it is for {found}, and the server needs linux/{wanted}; build it with `--platform linux/{wanted}`"
    ))
}

fn choose(mut listed: Vec<Descriptor>, architecture: &str) -> io::Result<Descriptor> {
    let name = |platform: &Platform| format!("{}/{}", platform.os, platform.architecture);
    let found: Vec<_> =
        listed.iter().flat_map(|entry| &entry.platform).map(name).filter(|name| name != "unknown/unknown").collect();
    listed.retain(|entry| {
        entry.platform.as_ref().is_none_or(|platform| name(platform) == format!("linux/{architecture}"))
    });
    listed.dedup_by(|one, other| one.digest == other.digest);
    match &listed[..] {
        [] => Err(wrong_architecture(&found.join(", "), architecture)),
        [Descriptor { platform: None, .. }, _, ..] => Err(io::Error::other("it holds several images; save only one")),
        [first, ..] => Ok(first.clone()),
    }
}

impl Image {
    /// Fetches only its description.
    pub async fn in_registry(reference: &str, architecture: &str) -> io::Result<Self> {
        let (registry, top) = Registry::open(reference).await?;
        Self::describe(Origin::Registry(registry.into()), parse(&top, "manifest")?, architecture).await
    }

    /// `path` is what `docker save` wrote, or an OCI archive or layout. `scratch` must last as long as the image. Blocks.
    pub async fn saved(path: &Path, scratch: &Path, architecture: &str) -> io::Result<Self> {
        let (saved, top) = Saved::open(path, scratch)?;
        Self::describe(Origin::Saved(saved), top, architecture).await
    }

    async fn describe(origin: Origin, mut manifest: Manifest, architecture: &str) -> io::Result<Self> {
        for _ in 0..MAX_INDEXES {
            if !manifest.manifests.is_empty() {
                let digest = choose(manifest.manifests, architecture)?.digest;
                let bytes = match &origin {
                    Origin::Registry(registry) => registry.manifest(&digest).await?,
                    Origin::Saved(saved) => saved.document(&digest)?,
                };
                manifest = parse(&verified(bytes, &digest)?, "manifest")?;
            }
        }
        if manifest.config.digest.is_empty()
            || manifest.config.size > MAX_DOCUMENT
            || manifest.layers.len() > MAX_LAYERS
        {
            return Err(io::Error::other(format!("it is not an image of schema 2 with up to {MAX_LAYERS} layers")));
        }
        let mut bytes = Vec::new();
        match &origin {
            Origin::Registry(registry) => registry.blob(&manifest.config, &mut bytes).await?,
            Origin::Saved(saved) => {
                bytes = verified(saved.document(&manifest.config.digest)?, &manifest.config.digest)?
            }
        }
        let Config { platform, config, rootfs } = parse(&bytes, "configuration")?;
        if (&*platform.os, &*platform.architecture) != ("linux", architecture) {
            return Err(wrong_architecture(&format!("{}/{}", platform.os, platform.architecture), architecture));
        }
        let process = config.unwrap_or_default();
        let digests = rootfs.diff_ids.unwrap_or_default();
        if digests.len() != manifest.layers.len() {
            return Err(io::Error::other("its manifest and its configuration do not list the same layers"));
        }
        let variables = process.env.iter().flatten().filter_map(|variable| variable.split_once('='));
        let defaults = Defaults {
            env: variables.map(|(name, value)| (name.into(), value.into())).collect(),
            workdir: process.working_dir.filter(|folder| !folder.is_empty()),
            user: process.user.filter(|user| !user.is_empty()),
            command: process.entrypoint.into_iter().chain(process.cmd).flatten().collect(),
        };
        Ok(Self {
            digest: sha256(&bytes),
            defaults,
            origin,
            layers: manifest.layers.into_iter().zip(digests).collect(),
        })
    }

    /// Returns its root as a tar in `scratch`.
    pub async fn root(self, scratch: &Path, architecture: &str, progress: Progress<'_>) -> io::Result<PathBuf> {
        let mut layers = Vec::new();
        for (number, (layer, digest)) in (1..).zip(&self.layers) {
            let file = match &self.origin {
                Origin::Saved(saved) => saved.place(&layer.digest)?,
                Origin::Registry(registry) => {
                    progress(&format!("pulling layer {number} of {} ({})", self.layers.len(), ByteSize(layer.size)));
                    let file = scratch.join(format!("layer-{number}"));
                    registry.blob(layer, &mut io::BufWriter::new(std::fs::File::create(&file)?)).await.map(|()| file)?
                }
            };
            layers.push((file, Some(digest.clone())));
        }
        progress("joining the layers");
        let scratch = scratch.to_owned();
        let architecture = architecture.to_owned();
        tokio::task::spawn_blocking(move || flatten(&layers, &scratch, &architecture)).await?
    }
}
