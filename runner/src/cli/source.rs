//! Gets a source on this machine, with this account's credentials, and uploads it unless the server has it.

use std::path::{Path, PathBuf};

use anyhow::Context;
use bytesize::ByteSize;
use hearth_engine::blocking;
use hearth_engine::builds::{image_key, key};
use hearth_engine::setup::{CacheDir, digest, progress};
use hearth_model::config::BaseImage;
use hearth_templates::base;
use hearth_templates::image::{Defaults, Image, flatten};
use reqwest::Method;
use serde_json::{Value, json};
use tempfile::TempDir;

use super::client::{Client, encoded};
use super::output::plain;

/// The query for a build. Paths count from `folder`.
pub async fn query(client: &Client, source: &BaseImage, folder: &Path, no_cache: bool) -> anyhow::Result<String> {
    let what = match source {
        BaseImage::Template(_) => return Ok(format!("?no_cache={no_cache}")),
        BaseImage::Image(reference) => format!("the image {reference}"),
        BaseImage::Archive(path) | BaseImage::Rootfs(path) => folder.join(path).display().to_string(),
        BaseImage::Debian { suite, .. } => format!("Debian {suite}"),
    };
    let architecture = plain(&client.get::<Value>("/v1/sources").await?["architecture"]);
    let release =
        upload(client, source, folder, &architecture, no_cache).await.with_context(|| format!("cannot use {what}"))?;
    Ok(format!("?no_cache={no_cache}&source={release}"))
}

async fn upload(
    client: &Client,
    source: &BaseImage,
    folder: &Path,
    architecture: &str,
    no_cache: bool,
) -> anyhow::Result<String> {
    // Not in /tmp, which is often memory.
    let in_cache = CacheDir::locate()
        .and_then(|cache| Ok(std::fs::create_dir_all(&cache.0).and_then(|()| TempDir::new_in(cache.0))?));
    let scratch = in_cache.or_else(|_| TempDir::new())?;
    let place = scratch.path().to_owned();
    let wanted = architecture.to_owned();
    let image = match source {
        BaseImage::Image(reference) => Image::in_registry(reference, architecture).await?,
        BaseImage::Archive(path) => Image::saved(&folder.join(path), &place, architecture).await?,
        BaseImage::Rootfs(path) => {
            let layers = [(folder.join(path), None)];
            let key = key(&("rootfs", digest([layers[0].0.as_path()])?));
            return offer(
                client,
                &key,
                &Defaults::default(),
                false,
                blocking(move || flatten(&layers, &place, &wanted)),
            )
            .await;
        }
        BaseImage::Debian { suite, packages } => {
            let key = key(&("debian", suite, packages));
            let suite = suite.clone();
            let packages = packages.clone();
            let bootstrap =
                move || flatten(&[(base::bootstrap(&suite, &packages, &place, &progress)?, None)], &place, &wanted);
            return offer(client, &key, &Defaults::default(), no_cache, blocking(bootstrap)).await;
        }
        BaseImage::Template(_) => anyhow::bail!("it is on the server"),
    };
    let key = image_key(&image);
    let defaults = image.defaults.clone();
    offer(client, &key, &defaults, false, image.root(&place, architecture, &progress)).await
}

/// `root` is awaited only if it is needed.
async fn offer(
    client: &Client,
    key: &str,
    defaults: &Defaults,
    afresh: bool,
    root: impl Future<Output = std::io::Result<PathBuf>>,
) -> anyhow::Result<String> {
    let route = format!("/v1/sources/{key}");
    let mut source: Value = client.get(&route).await?;
    if source["release"].is_null() || afresh {
        let root = tokio::fs::File::open(root.await?).await?;
        let bytes = root.metadata().await?.len();
        progress(&format!("uploading its files ({})", ByteSize(bytes)));
        let request =
            client.request(Method::PUT, &format!("{route}?defaults={}", encoded(&json!(defaults).to_string())));
        let pieces = tokio_util::io::ReaderStream::with_capacity(root, 256 << 10);
        source = client.json(request.header("content-length", bytes).body(reqwest::Body::wrap_stream(pieces))).await?;
    }
    Ok(plain(&source["release"]))
}
