//! Provides the source of a build: an image, an archive, a root file system or a Debian suite. The source is fetched on
//! this machine, with this account's credentials, and is uploaded unless the server already has it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use hearth_engine::blocking;
use hearth_engine::builds::{image_key, key};
use hearth_engine::setup::{CacheDir, digest, progress};
use hearth_model::config::BaseImage;
use hearth_templates::base;
use hearth_templates::image::{Defaults, Image, Login, flatten};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::client::{Client, encoded};
use super::output::plain;

const UPLOAD_CHUNK_BYTES: usize = 256 << 10;

/// Uploads a build's source if necessary, and returns the query string for the request that starts the build. Paths in
/// `source` are relative to `folder`.
pub async fn prepare_build(
    client: &Client,
    source: &BaseImage,
    folder: &Path,
    no_cache: bool,
) -> anyhow::Result<String> {
    if let BaseImage::Template(_) = source {
        return Ok(format!("?no_cache={no_cache}"));
    }
    let architecture = plain(&client.get::<Value>("/v1/sources").await?["architecture"]);
    let sources = match source {
        BaseImage::Dockerfile(dockerfile) => {
            dockerfile.images(&architecture)?.into_iter().map(BaseImage::Image).collect()
        }
        other => vec![other.clone()],
    };

    let mut releases = Vec::new();
    for source in sources {
        let uploaded = upload(client, &source, folder, &architecture, no_cache).await;
        releases.push(uploaded.with_context(|| format!("cannot use {}", describe(&source, folder)))?);
    }
    let source = if releases.is_empty() { String::new() } else { format!("&source={}", releases.join(",")) };
    Ok(format!("?no_cache={no_cache}{source}"))
}

fn describe(source: &BaseImage, folder: &Path) -> String {
    match source {
        BaseImage::Template(template) => format!("the template {template}"),
        BaseImage::Image(reference) => format!("the image {reference}"),
        BaseImage::Archive(path) | BaseImage::Rootfs(path) => folder.join(path).display().to_string(),
        BaseImage::Debian { suite, .. } => format!("Debian {suite}"),
        BaseImage::Dockerfile(dockerfile) => dockerfile.name.clone(),
    }
}

/// Makes sure that the server has the source, and returns the id of its release. `no_cache` affects only a Debian
/// suite, because the key of any other source is derived from its content.
async fn upload(
    client: &Client,
    source: &BaseImage,
    folder: &Path,
    architecture: &str,
    no_cache: bool,
) -> anyhow::Result<String> {
    // The cache is preferred to /tmp, which is often in memory.
    let in_cache = CacheDir::locate()
        .and_then(|cache| Ok(std::fs::create_dir_all(&cache.0).and_then(|()| TempDir::new_in(cache.0))?));
    let scratch = in_cache.or_else(|_| TempDir::new())?;
    let scratch_path = scratch.path().to_owned();
    let owned_architecture = architecture.to_owned();

    let image = match source {
        BaseImage::Image(reference) => Image::in_registry(reference, Login::OwnAccount, architecture).await?,
        BaseImage::Archive(path) => Image::saved(&folder.join(path), &scratch_path, architecture).await?,
        BaseImage::Rootfs(path) => {
            let force = false;
            let layers = [(folder.join(path), None)];
            let key = key(&("rootfs", digest([layers[0].0.as_path()])?));
            let root = blocking(move || flatten(&layers, &scratch_path, &owned_architecture));
            return ensure_uploaded(client, &key, &Defaults::default(), force, root).await;
        }
        BaseImage::Debian { suite, packages } => {
            let key = key(&("debian", suite, packages));
            let suite = suite.clone();
            let packages = packages.clone();
            let bootstrap = move || {
                let layer = base::bootstrap(&suite, &packages, &scratch_path, &progress)?;
                flatten(&[(layer, None)], &scratch_path, &owned_architecture)
            };
            return ensure_uploaded(client, &key, &Defaults::default(), no_cache, blocking(bootstrap)).await;
        }
        BaseImage::Template(_) | BaseImage::Dockerfile(_) => anyhow::bail!("the server builds it"),
    };

    let key = image_key(&image);
    let defaults = image.defaults.clone();
    let force = false;
    ensure_uploaded(client, &key, &defaults, force, image.root(&scratch_path, architecture, &progress)).await
}

/// Returns the release that the server has under `key`. If it has none, or with `force`, uploads the archive that
/// `root` produces. Otherwise `root` is never awaited.
async fn ensure_uploaded(
    client: &Client,
    key: &str,
    defaults: &Defaults,
    force: bool,
    root: impl Future<Output = std::io::Result<PathBuf>>,
) -> anyhow::Result<String> {
    let route = format!("/v1/sources/{key}");
    let mut source: Value = client.get(&route).await?;
    if source["release"].is_null() || force {
        let root = tokio::fs::File::open(root.await?).await?;
        let bytes = root.metadata().await?.len();
        progress(&format!("uploading its files ({})", ByteSize(bytes)));
        let request =
            client.request(Method::PUT, &format!("{route}?defaults={}", encoded(&json!(defaults).to_string())));
        let chunks = tokio_util::io::ReaderStream::with_capacity(root, UPLOAD_CHUNK_BYTES);
        source = client.json(request.header("content-length", bytes).body(reqwest::Body::wrap_stream(chunks))).await?;
    }
    Ok(plain(&source["release"]))
}
