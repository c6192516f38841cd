//! `hearth deploy`.

use std::fs::File;
use std::io::Seek;
use std::path::PathBuf;
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail, ensure};
use bytesize::ByteSize;
use flate2::Compression;
use flate2::write::GzEncoder;
use hearth_engine::setup::progress;
use hearth_model::config::{Project, check_name, name_from_folder};
use reqwest::Method;
use serde_json::{Value, json};

use super::client::Client;
use super::function_name;
use super::listing::Listing;
use super::output::{Format, harmless, plain};

const LARGE_BYTES: u64 = 10 << 20;
const MAX_NAMED: usize = 8;

#[derive(Clone, clap::Args)]
pub struct Folder {
    /// The function's folder
    #[arg(value_name = "DIR", default_value = ".")]
    path: PathBuf,
    /// The function's name [default: `name` in hearth.toml, else the folder's]
    #[arg(long, value_parser = function_name)]
    name: Option<String>,
    /// Install and build again, even if nothing has changed
    #[arg(long)]
    no_cache: bool,
}

/// A folder whose settings have been checked.
pub struct Checked {
    path: PathBuf,
    pub name: String,
    project: Project,
    no_cache: bool,
}

impl Folder {
    /// The server checks again; this finds mistakes before any wait.
    pub fn check(self) -> anyhow::Result<Checked> {
        let shown = self.path.display();
        let path = self.path.canonicalize().with_context(|| format!("cannot open {shown}"))?;
        ensure!(path.is_dir(), "{shown} is a file; give the folder that holds the function");
        let label = self.path.strip_prefix(".").unwrap_or(&self.path);
        let project = Project::read(&path, label)?;
        let name = self
            .name
            .or(project.name.clone())
            .unwrap_or_else(|| name_from_folder(&path.file_name().unwrap_or_default().to_string_lossy()));
        check_name(&name).map_err(|cause| anyhow!("{cause} (give one with --name, or as `name` in hearth.toml)"))?;
        Ok(Checked { path, name, project, no_cache: self.no_cache })
    }

    /// It differs once a file that would be uploaded does, but for an editor's own.
    pub fn state(&self) -> Option<Vec<(PathBuf, SystemTime, u64)>> {
        let path = self.path.canonicalize().ok()?;
        let stamp = |entry: PathBuf| {
            let metadata = path.join(&entry).symlink_metadata().ok().filter(|metadata| !metadata.is_dir())?;
            Some((entry, metadata.modified().ok()?, metadata.len()))
        };
        let is_editors = |entry: &PathBuf| {
            let name = entry.file_name().unwrap_or_default().to_string_lossy();
            name.starts_with(".#") || [".swp", ".swx", "~"].iter().any(|end| name.ends_with(end))
        };
        Some(
            Listing::of(&path, true)
                .ok()?
                .entries
                .into_iter()
                .filter(|entry| !is_editors(entry))
                .filter_map(stamp)
                .collect(),
        )
    }
}

impl Checked {
    /// Also says what the user may not expect.
    fn list(&self) -> anyhow::Result<Listing> {
        let listing = Listing::of(&self.path, self.project.plan.installs_node_modules)?;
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
        let path = self.path.clone();
        let listing = self.list()?;
        let files = listing.files;
        let archive =
            hearth_engine::blocking(move || pack(listing.entries.into_iter().map(|entry| (path.join(&entry), entry))))
                .await?;
        let bytes = archive.metadata()?.len();
        progress(&format!(
            "deploying {} ({files} file{}, {})",
            self.name,
            if files == 1 { "" } else { "s" },
            ByteSize(bytes)
        ));
        let query = super::source::query(client, &self.project.source, &self.path, self.no_cache).await?;
        let request = client.request(Method::PUT, &format!("/v1/functions/{}{query}", self.name));
        let request = request.header("content-type", "application/gzip").header("content-length", bytes);
        let deployed = client.follow(request.body(tokio::fs::File::from_std(archive))).await?;
        warn(&deployed);
        Ok(deployed)
    }
}

pub fn warn(function: &Value) {
    for warning in function["warnings"].as_array().into_iter().flatten() {
        progress(&format!("warning: {}", plain(warning)));
    }
}

/// An unnamed tar.gz, at its start. Each entry is a path here, and its name there.
pub fn pack(entries: impl Iterator<Item = (PathBuf, PathBuf)>) -> anyhow::Result<File> {
    let file = tempfile::tempfile().context("cannot make a temporary file")?;
    let mut tar = tar::Builder::new(GzEncoder::new(file, Compression::fast()));
    tar.follow_symlinks(false);
    tar.sparse(false);
    for (path, entry) in entries {
        tar.append_path_with_name(path, &entry).with_context(|| format!("cannot pack {}", entry.display()))?;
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
    let deployed = tokio::select! {
        deployed = folder.deploy(client) => deployed?,
        Ok(()) = tokio::signal::ctrl_c() => bail!(
            "interrupted. Once it is uploaded, a deploy goes on in the server, until the function is next deployed, rolled back or removed"
        ),
    };
    format.show(&deployed, || {
        format!(
            "{0} is at version {1}, and answers at /fn/{0}\n{2}",
            folder.name,
            deployed["version"],
            triggers(&deployed, "")
        )
    })
}

/// A line for each of a function's webhooks and schedules.
pub fn triggers(function: &Value, origin: &str) -> String {
    let all = |kind: &str| function["settings"][kind].as_array().into_iter().flatten();
    let webhook = |it: &Value| format!("the webhook {} is at {origin}{}\n", plain(&it["name"]), plain(&it["url"]));
    let schedule = |it: &Value| format!("the schedule {} next ticks at {}\n", it["cron"], plain(&it["next_at"]));
    all("webhooks").map(webhook).chain(all("schedules").map(schedule)).collect()
}
