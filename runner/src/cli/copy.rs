//! `hearth sandbox cp` copies files and folders between this machine and a sandbox, with one request for each file.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use hearth_engine::setup::progress;
use reqwest::{Method, Response};
use serde_json::{Value, json};

use super::args::sandbox_route;
use super::client::{Client, encoded};
use super::output::{escape_controls, items, print};

/// The most entries that a download takes. A hostile sandbox could otherwise report folders without end.
const MAX_ENTRIES: usize = 1_000_000;
/// The header that holds a file's mode. A response without it is the listing of a folder.
const MODE_HEADER: &str = "hearth-file-mode";

#[derive(clap::Args)]
pub struct Copy {
    /// A local path, ID:/PATH, or - for stdin
    from: String,
    /// A local path, ID:/PATH, or - for stdout. A folder's contents are copied into it. A file is copied into it if it
    /// ends in / or is a local folder
    to: String,
}

/// Splits `ID:/PATH` into the sandbox and the path. Returns `None` for a local path.
fn split_remote(argument: &str) -> Option<(&str, &str)> {
    if argument.starts_with(['.', '/']) { None } else { argument.split_once(':') }
}

/// The file API of one sandbox.
struct SandboxFiles<'a> {
    client: &'a Client,
    /// The sandbox's route.
    sandbox: String,
}

impl Copy {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let ((sandbox, path), is_upload) = match (split_remote(&self.from), split_remote(&self.to)) {
            (None, Some(to)) => (to, true),
            (Some(from), None) => (from, false),
            _ => bail!("exactly one of the two is ID:/PATH; begin a local path that has a colon with ./"),
        };
        ensure!(
            path.starts_with('/'),
            "the path in the sandbox must be absolute, such as {sandbox}:/home/sandbox/{path}"
        );
        let files = SandboxFiles { client, sandbox: sandbox_route(client, sandbox).await? };
        if is_upload {
            files.upload(Path::new(&self.from), path).await
        } else {
            files.download(path, Path::new(&self.to)).await
        }
    }
}

impl SandboxFiles<'_> {
    fn target(&self, path: &str) -> String {
        format!("{}/files/{}", self.sandbox, encoded(path))
    }

    async fn upload(&self, from: &Path, to: &str) -> anyhow::Result<()> {
        if from == Path::new("-") {
            let body = reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::new(tokio::io::stdin()));
            return self.client.send(self.client.request(Method::PUT, &self.target(to)).body(body)).await.map(drop);
        }

        let is_file_into_folder = to.ends_with('/') && !from.is_dir();
        let to = if is_file_into_folder { join_remote(to, from.file_name().unwrap_or_default())? } else { to.into() };
        let mut pending = vec![(from.to_owned(), to)];
        while let Some((from, to)) = pending.pop() {
            let cannot_read = || format!("cannot read {}", from.display());
            let metadata = from.metadata().with_context(cannot_read)?;
            if !metadata.is_dir() {
                let target = format!("{}?mode={:o}", self.target(&to), metadata.permissions().mode() & 0o777);
                let file = tokio::fs::File::open(&from).await.with_context(cannot_read)?;
                self.client.send(self.client.request(Method::PUT, &target).body(file)).await?;
                continue;
            }

            let entries: Vec<_> = fs::read_dir(&from).and_then(Iterator::collect).with_context(cannot_read)?;
            // Uploading a file creates its folders, so only an empty folder has to be created explicitly.
            if entries.is_empty() {
                let command = json!({"command": ["mkdir", "-p", "--", to]});
                let result = self.client.post(&format!("{}/exec", self.sandbox), &command).await?;
                let cause = result["stderr"].as_str().unwrap_or_default().trim();
                ensure!(result["exit_code"] == 0, "cannot create the folder {to}: {cause}");
            }
            for entry in entries {
                let kind = entry.file_type()?;
                if (kind.is_dir() || kind.is_file()) && entry.file_name().to_str().is_some() {
                    pending.push((entry.path(), join_remote(&to, &entry.file_name())?));
                } else {
                    report_skipped(&entry.path().to_string_lossy());
                }
            }
        }
        Ok(())
    }

    async fn download(&self, from: &str, to: &Path) -> anyhow::Result<()> {
        let mut pending = vec![(from.to_owned(), to.to_owned())];
        let mut count = 0;
        while let Some((from, mut to)) = pending.pop() {
            let response = self.client.send(self.client.request(Method::GET, &self.target(&from))).await?;
            if response.headers().contains_key(MODE_HEADER) {
                let is_only_file = count == 0;
                if is_only_file && (to.is_dir() || to.to_string_lossy().ends_with('/')) {
                    to.extend(Path::new(&from).file_name());
                }
                save(response, &to).await.with_context(|| format!("cannot copy to {}", to.display()))?;
                continue;
            }

            ensure!(to != Path::new("-"), "{from} is a folder; give a folder to copy it to");
            fs::create_dir_all(&to).with_context(|| format!("cannot make {}", to.display()))?;
            let list: Value = serde_json::from_slice(&response.bytes().await?)?;
            for entry in items(&list) {
                let name = entry["name"].as_str().unwrap_or_default();
                let inner = to.join(name);
                // The sandbox chooses these names, and they must not lead out of the folder.
                ensure!(
                    !matches!(name, "" | "." | "..") && !name.contains('/') && !inner.is_symlink(),
                    "{} cannot be written safely",
                    inner.display()
                );

                count += 1;
                ensure!(count <= MAX_ENTRIES, "there are more than {MAX_ENTRIES} files; pack them with tar first");

                // The server replaces the bytes of a name that are not UTF-8, so such a file cannot be requested.
                let has_exact_name = !name.contains(char::REPLACEMENT_CHARACTER);
                match entry["kind"].as_str() {
                    Some("file" | "folder") if has_exact_name => pending.push((format!("{from}/{name}"), inner)),
                    _ => report_skipped(&format!("{from}/{name}")),
                }
            }
        }
        Ok(())
    }
}

/// Returns the path of `name` in a folder of the sandbox.
fn join_remote(folder: &str, name: &OsStr) -> anyhow::Result<String> {
    let name = name.to_str().with_context(|| format!("{name:?} is not UTF-8"))?;
    Ok(format!("{}/{name}", folder.trim_end_matches('/')))
}

fn report_skipped(path: &str) {
    progress(&escape_controls(&format!(
        "not copied, as it is a link, a special file, or has a name that is not UTF-8: {path}"
    )));
}

/// Writes a response's body to a file, or to stdout for `-`. An existing file is replaced only once the whole body has
/// arrived.
async fn save(mut response: Response, to: &Path) -> anyhow::Result<()> {
    if to == Path::new("-") {
        while let Some(chunk) = response.chunk().await? {
            print(chunk)?;
        }
        return Ok(());
    }

    let mode = response.headers().get(MODE_HEADER).and_then(|mode| u32::from_str_radix(mode.to_str().ok()?, 8).ok());
    let folder = to.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(to.metadata().ok().is_none_or(|old| old.is_file()), "it is not a plain file; use - for stdout");

    // The sandbox cannot set special bits such as setuid, and the owner can always read and write the file.
    let permissions = Permissions::from_mode((mode.unwrap_or(0o644) & 0o777) | 0o600);
    let mut file = tempfile::Builder::new().permissions(permissions).tempfile_in(folder)?;
    while let Some(chunk) = response.chunk().await? {
        file.write_all(&chunk)?;
    }
    Ok(file.persist(to).map(drop)?)
}
