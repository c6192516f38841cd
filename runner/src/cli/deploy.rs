//! `hearth deploy` packs a folder, uploads it, and follows the build. `hearth up` uses the same steps.

use std::fs::File;
use std::io::Seek;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, anyhow, bail, ensure};
use bytesize::ByteSize;
use flate2::Compression;
use flate2::write::GzEncoder;
use hearth_engine::setup::progress;
use hearth_model::config::{BaseImage, Project, check_name, name_from_folder};
use reqwest::Method;
use serde_json::{Value, json};

use super::args::function_name;
use super::client::Client;
use super::listing::Listing;
use super::output::{Format, elements, escape_controls, plain, table};

/// An upload above this size gets a hint about its largest entries.
const LARGE_UPLOAD_BYTES: u64 = 10 << 20;
/// The most paths that a message names.
const MAX_NAMED_PATHS: usize = 8;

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
    /// Also move the function's sessions to the new version, each when it is idle
    #[arg(long)]
    upgrade_sessions: bool,
}

/// A folder whose settings have been checked.
pub struct CheckedFolder {
    path: PathBuf,
    pub name: String,
    project: Project,
    no_cache: bool,
    upgrade_sessions: bool,
}

/// What `hearth up --watch` compares to notice that a file has changed.
#[derive(Clone, PartialEq)]
pub struct FileStamp {
    path: PathBuf,
    modified: SystemTime,
    bytes: u64,
}

impl Folder {
    /// Reads and checks the folder's settings. The server checks them again, but this finds mistakes before the upload.
    pub fn check(self) -> anyhow::Result<CheckedFolder> {
        let shown = self.path.display();
        let path = self.path.canonicalize().with_context(|| format!("cannot open {shown}"))?;
        ensure!(path.is_dir(), "{shown} is a file; give the folder that holds the function");
        let label = self.path.strip_prefix(".").unwrap_or(&self.path);
        // The server sees only what is uploaded, and must come to the same plan.
        let left_out: Vec<_> = Listing::preview(&path)?.left_out.iter().map(|entry| path.join(entry)).collect();
        let project = Project::read_without(&path, label, &left_out)?;

        let name = self
            .name
            .or(project.name.clone())
            .unwrap_or_else(|| name_from_folder(&path.file_name().unwrap_or_default().to_string_lossy()));
        check_name(&name).map_err(|cause| anyhow!("{cause} (give one with --name, or as `name` in hearth.toml)"))?;
        Ok(CheckedFolder { path, name, project, no_cache: self.no_cache, upgrade_sessions: self.upgrade_sessions })
    }

    /// Returns a stamp for each file that would be uploaded, except editors' temporary files and those in
    /// `node_modules`. The result changes when any of the stamped files does. Returns `None` if the folder cannot be
    /// listed.
    pub fn file_stamps(&self) -> Option<Vec<FileStamp>> {
        let folder = self.path.canonicalize().ok()?;
        let mut stamps = Vec::new();
        for path in Listing::preview(&folder).ok()?.entries {
            if !is_editor_file(&path)
                && let Ok(metadata) = folder.join(&path).symlink_metadata()
                && !metadata.is_dir()
                && let Ok(modified) = metadata.modified()
            {
                stamps.push(FileStamp { path, modified, bytes: metadata.len() });
            }
        }
        Some(stamps)
    }
}

impl CheckedFolder {
    /// Prints each choice that detection has made, with the file that decided it.
    fn print_plan(&self) {
        let decisions = self.project.plan.decisions.iter();
        let rows: Vec<_> = decisions
            .map(|decision| [format!("{}:", decision.subject), format!("{} ({})", decision.choice, decision.file)])
            .map(|row| row.map(|cell| escape_controls(&cell)))
            .collect();
        table(&rows).lines().for_each(progress);
    }

    /// Lists the files to upload, and reports anything in the list that may surprise the user.
    fn list(&self) -> anyhow::Result<Listing> {
        let listing = match &self.project.source {
            BaseImage::Dockerfile(dockerfile) => Listing::of_context(&self.path, dockerfile)?,
            _ => Listing::of(&self.path, self.project.plan.installs_node_modules)?,
        };
        report_left_out(&listing);
        report_paths(
            "these links are absolute, so they will name places in the sandbox and not here",
            &listing.absolute_links,
        );
        if listing.bytes > LARGE_UPLOAD_BYTES {
            progress(&escape_controls(&format!(
                "the largest are {}; .hearthignore leaves files out",
                listing.largest()
            )));
        }
        Ok(listing)
    }

    /// Uploads the folder, waits for the build, and returns the function as the API describes it.
    pub async fn deploy(&self, client: &Client) -> anyhow::Result<Value> {
        self.print_plan();
        let path = self.path.clone();
        let listing = self.list()?;
        let files = listing.files;
        let entries = listing.entries.into_iter().map(move |entry| (path.join(&entry), entry));
        let archive = hearth_engine::blocking(move || pack(entries)).await?;
        let bytes = archive.metadata()?.len();
        let plural = if files == 1 { "" } else { "s" };
        progress(&format!("deploying {} ({files} file{plural}, {})", self.name, ByteSize(bytes)));

        let mut query = super::source::prepare_build(client, &self.project.source, &self.path, self.no_cache).await?;
        if self.upgrade_sessions {
            query += if query.is_empty() { "?upgrade_sessions=true" } else { "&upgrade_sessions=true" };
        }
        let request = client.request(Method::PUT, &format!("/v1/functions/{}{query}", self.name));
        let request = request.header("content-type", "application/gzip").header("content-length", bytes);
        let deployed = client.follow_build(request.body(tokio::fs::File::from_std(archive))).await?;
        print_warnings(&deployed);
        Ok(deployed)
    }
}

fn is_editor_file(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.starts_with(".#") || [".swp", ".swx", "~"].iter().any(|suffix| name.ends_with(suffix))
}

pub fn report_left_out(listing: &Listing) {
    report_paths("leaving out (`!NAME` in .hearthignore takes an ignored file along)", &listing.left_out);
}

/// Prints `heading` with the first few paths, unless there are none.
fn report_paths(heading: &str, paths: &[PathBuf]) {
    if paths.is_empty() {
        return;
    }
    let mut names = path_names(&paths[..paths.len().min(MAX_NAMED_PATHS)]);
    if paths.len() > MAX_NAMED_PATHS {
        names.push(format!("and {} more", paths.len() - MAX_NAMED_PATHS));
    }
    progress(&escape_controls(&format!("{heading}: {}", names.join(", "))));
}

fn path_names(paths: &[PathBuf]) -> Vec<String> {
    paths.iter().map(|path| path.display().to_string()).collect()
}

/// Prints the warnings of a deploy or a rollback, and how many sessions it has left on other code.
pub fn print_warnings(function: &Value) {
    for warning in elements(&function["warnings"]) {
        progress(&format!("warning: {}", plain(warning)));
    }
    if let Some(count @ 1..) = function["outdated_sessions"].as_u64() {
        let settings = &function["settings"]["session"];
        let outlook = if settings["upgrades_all"] == true {
            "each is upgraded once it is idle"
        } else if settings["upgrade"] == "idle" {
            "each is upgraded before its next request"
        } else {
            "`hearth sandbox upgrade ID` or `hearth deploy --upgrade-sessions` moves them to this version"
        };
        let sessions = if count == 1 { "1 session runs".into() } else { format!("{count} sessions run") };
        progress(&format!("{sessions} older code; {outlook}"));
    }
}

/// Writes a tar.gz into an unnamed temporary file, and rewinds the file. Each entry is a local path and its name in the
/// archive.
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

/// Prints the plan, and the files that a deploy would upload.
pub fn dry_run(folder: Folder, format: Format) -> anyhow::Result<()> {
    let folder = folder.check()?;
    folder.print_plan();
    let listing = folder.list()?;
    let uploaded = path_names(&listing.entries);
    let list =
        json!({"items": uploaded, "left_out": path_names(&listing.left_out), "plan": folder.project.plan.decisions});
    format.show(&list, || uploaded.iter().map(|path| format!("{path}\n")).collect())
}

pub async fn run(client: &Client, folder: Folder, format: Format) -> anyhow::Result<()> {
    let folder = folder.check()?;
    let deployed = tokio::select! {
        deployed = folder.deploy(client) => deployed?,
        Ok(()) = tokio::signal::ctrl_c() => bail!(
            "interrupted. Once it is uploaded, a deploy goes on in the server, until the function is next deployed, rolled back or removed"
        ),
    };
    let no_origin = "";
    format.show(&deployed, || {
        format!(
            "{0} is at version {1}, and answers at /fn/{0}\n{2}",
            folder.name,
            deployed["version"],
            describe_triggers(&deployed, no_origin)
        )
    })
}

/// Returns a line for each of a function's webhooks and schedules. `origin` is the scheme and address to put in front
/// of a webhook's path, and may be empty.
pub fn describe_triggers(function: &Value, origin: &str) -> String {
    let mut text = String::new();
    for webhook in elements(&function["settings"]["webhooks"]) {
        text += &format!("the webhook {} is at {origin}{}\n", plain(&webhook["name"]), plain(&webhook["url"]));
    }
    for schedule in elements(&function["settings"]["schedules"]) {
        text += &format!("the schedule {} next ticks at {}\n", schedule["cron"], plain(&schedule["next_at"]));
    }
    text
}
