//! `hearth deploy`.

use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use flate2::Compression;
use flate2::write::GzEncoder;
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Client;
use super::function_name;
use super::listing::Listing;
use super::output::{Format, harmless, plain};
use crate::config::{self, check_name, name_from_folder};
use crate::setup::progress;

const LARGE_BYTES: u64 = 10 << 20;
const SLOW_AFTER: Duration = Duration::from_secs(10);
const MAX_NAMED: usize = 8;

#[derive(clap::Args)]
pub struct Folder {
    /// The function's folder
    #[arg(value_name = "DIR", default_value = ".")]
    path: PathBuf,
    /// The function's name [default: `name` in hearth.toml, else the folder's]
    #[arg(long, value_parser = function_name)]
    name: Option<String>,
}

/// A folder whose settings have been checked.
pub struct Checked {
    path: PathBuf,
    pub name: String,
}

impl Folder {
    /// The server checks again; this finds mistakes before any wait.
    pub fn check(self) -> anyhow::Result<Checked> {
        let shown = self.path.display();
        let path = self.path.canonicalize().with_context(|| format!("cannot open {shown}"))?;
        ensure!(path.is_dir(), "{shown} is a file; give the folder that holds the function");
        let label = self.path.strip_prefix(".").unwrap_or(&self.path);
        let (named, _) = config::read_function(&path, label)?;
        let name = self
            .name
            .or(named)
            .unwrap_or_else(|| name_from_folder(&path.file_name().unwrap_or_default().to_string_lossy()));
        check_name(&name).map_err(|cause| anyhow!("{cause} (give one with --name, or as `name` in hearth.toml)"))?;
        Ok(Checked { path, name })
    }
}

impl Checked {
    /// Also says what the user may not expect.
    fn list(&self) -> anyhow::Result<Listing> {
        let listing = Listing::of(&self.path)?;
        let tell = |news: &str, paths: &[PathBuf]| {
            let mut names: Vec<_> = paths.iter().take(MAX_NAMED).map(|path| path.display().to_string()).collect();
            names.extend((paths.len() > MAX_NAMED).then(|| format!("and {} more", paths.len() - MAX_NAMED)));
            if !names.is_empty() {
                progress(&harmless(&format!("{news}: {}", names.join(", "))));
            }
        };
        tell("leaving out (`!NAME` in .hearthignore takes an ignored file along)", &listing.left_out);
        tell("these links are absolute, so they will name places in the sandbox and not here", &listing.absolute_links);
        if listing.bytes > LARGE_BYTES {
            progress(&harmless(&format!("the largest are {}; .hearthignore leaves files out", listing.largest())));
        }
        Ok(listing)
    }

    pub async fn deploy(&self, client: &Client) -> anyhow::Result<Value> {
        let (path, listing) = (self.path.clone(), self.list()?);
        let files = listing.files;
        let archive = crate::blocking(move || pack(&path, &listing)).await?;
        let bytes = archive.metadata()?.len();
        progress(&format!(
            "deploying {} ({files} files, {}): starting it, and taking its snapshot",
            self.name,
            ByteSize(bytes)
        ));
        let request = client.request(Method::PUT, &format!("/v1/functions/{}", self.name));
        let request = request.header("content-type", "application/gzip").header("content-length", bytes);
        let mut deploying = std::pin::pin!(client.json::<Value>(request.body(tokio::fs::File::from_std(archive))));
        let deployed = match tokio::time::timeout(SLOW_AFTER, &mut deploying).await {
            Ok(outcome) => outcome,
            Err(_) => {
                progress(
                    "still waiting: for the program to listen on $PORT, for its `warmup`, or for an earlier deploy",
                );
                deploying.await
            }
        }?;
        for warning in deployed["warnings"].as_array().into_iter().flatten() {
            progress(&format!("warning: {}", plain(warning)));
        }
        Ok(deployed)
    }
}

/// An unnamed tar.gz, at its start.
fn pack(folder: &Path, listing: &Listing) -> anyhow::Result<File> {
    let file = tempfile::tempfile().context("cannot make a temporary file")?;
    let mut tar = tar::Builder::new(GzEncoder::new(file, Compression::fast()));
    tar.follow_symlinks(false);
    tar.sparse(false);
    for entry in &listing.entries {
        tar.append_path_with_name(folder.join(entry), entry)
            .with_context(|| format!("cannot pack {}", entry.display()))?;
    }
    let mut file = tar.into_inner()?.finish()?;
    file.rewind()?;
    Ok(file)
}

pub fn list(folder: Folder, format: Format) -> anyhow::Result<()> {
    let listing = folder.check()?.list()?;
    let [taken, left_out] = [listing.entries, listing.left_out]
        .map(|paths| paths.iter().map(|path| path.display().to_string()).collect::<Vec<_>>());
    format
        .show(&json!({"items": taken, "left_out": left_out}), || taken.iter().map(|path| format!("{path}\n")).collect())
}

pub async fn run(client: &Client, folder: Folder, format: Format) -> anyhow::Result<()> {
    let folder = folder.check()?;
    let deployed = folder.deploy(client).await?;
    format.show(&deployed, || {
        format!("{0} is at version {1}, and answers at /fn/{0}\n", folder.name, deployed["version"])
    })
}
