//! `hearth sandbox cp`.

use std::fs::{
    Permissions, {self},
};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use hearth_engine::setup::progress;
use reqwest::{Method, Response};
use serde_json::{Value, json};

use super::client::{Client, encoded};
use super::output::{harmless, print};
use super::sandbox::route;

/// A sandbox may claim folders without end.
const MAX_ENTRIES: usize = 1_000_000;

#[derive(clap::Args)]
pub struct Copy {
    /// A local path, ID:/PATH, or - for stdin
    from: String,
    /// The same, or - for stdout. A folder's contents go into it; a file goes into it if it ends in / or is a local folder
    to: String,
}

/// The sandbox and the path in it.
fn remote(place: &str) -> Option<(&str, &str)> {
    place.split_once(':').filter(|_| !place.starts_with(['.', '/']))
}

struct Files<'a> {
    client: &'a Client,
    sandbox: String,
}

impl Copy {
    pub async fn run(self, client: &Client) -> anyhow::Result<()> {
        let ((sandbox, path), is_upload) = match (remote(&self.from), remote(&self.to)) {
            (None, Some(to)) => (to, true),
            (Some(from), None) => (from, false),
            _ => bail!("exactly one of the two is ID:/PATH; begin a local path that has a colon with ./"),
        };
        ensure!(
            path.starts_with('/'),
            "the path in the sandbox must be absolute, such as {sandbox}:/home/sandbox/{path}"
        );
        let files = Files { client, sandbox: route(client, sandbox).await? };
        if is_upload {
            files.upload(Path::new(&self.from), path).await
        } else {
            files.download(path, Path::new(&self.to)).await
        }
    }
}

impl Files<'_> {
    fn target(&self, path: &str) -> String {
        format!("{}/files/{}", self.sandbox, encoded(path))
    }

    async fn upload(&self, from: &Path, to: &str) -> anyhow::Result<()> {
        if from == Path::new("-") {
            let body = reqwest::Body::wrap_stream(tokio_util::io::ReaderStream::new(tokio::io::stdin()));
            return self.client.send(self.client.request(Method::PUT, &self.target(to)).body(body)).await.map(drop);
        }
        let into = |name: &std::ffi::OsStr, folder: &str| {
            anyhow::Ok(format!(
                "{}/{}",
                folder.trim_end_matches('/'),
                name.to_str().with_context(|| format!("{name:?} is not UTF-8"))?
            ))
        };
        let to = if to.ends_with('/') && !from.is_dir() {
            into(from.file_name().unwrap_or_default(), to)?
        } else {
            to.into()
        };
        let mut pending = vec![(from.to_owned(), to)];
        while let Some((from, to)) = pending.pop() {
            let cannot_read = || format!("cannot read {}", from.display());
            let metadata = from.metadata().with_context(cannot_read)?;
            if !metadata.is_dir() {
                let request = self.client.request(
                    Method::PUT,
                    &format!("{}?mode={:o}", self.target(&to), metadata.permissions().mode() & 0o777),
                );
                self.client.send(request.body(tokio::fs::File::open(&from).await.with_context(cannot_read)?)).await?;
                continue;
            }
            let entries =
                fs::read_dir(&from).and_then(Iterator::collect::<std::io::Result<Vec<_>>>).with_context(cannot_read)?;
            if entries.is_empty() {
                self.client
                    .post(&format!("{}/exec", self.sandbox), &json!({"command": ["mkdir", "-p", "--", to]}))
                    .await?;
            }
            for entry in entries {
                match entry.file_type()? {
                    kind if (kind.is_dir() || kind.is_file()) && entry.file_name().to_str().is_some() => {
                        pending.push((entry.path(), into(&entry.file_name(), &to)?))
                    }
                    _ => pass_over(&entry.path().to_string_lossy()),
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
            if response.headers().contains_key("hearth-file-mode") {
                if count == 0 && (to.is_dir() || to.to_string_lossy().ends_with('/')) {
                    to.extend(Path::new(&from).file_name());
                }
                save(response, &to).await.with_context(|| format!("cannot copy to {}", to.display()))?;
                continue;
            }
            ensure!(to != Path::new("-"), "{from} is a folder; give a folder to copy it to");
            fs::create_dir_all(&to).with_context(|| format!("cannot make {}", to.display()))?;
            let list: Value = serde_json::from_slice(&response.bytes().await?)?;
            for entry in list["items"].as_array().into_iter().flatten() {
                let (name, inner): (&str, PathBuf) =
                    entry["name"].as_str().map(|name| (name, to.join(name))).unwrap_or_default();
                // The sandbox chooses these names, and they must not lead out of the folder.
                ensure!(
                    !matches!(name, "" | "." | "..") && !name.contains('/') && !inner.is_symlink(),
                    "{} cannot be written safely",
                    inner.display()
                );
                count += 1;
                ensure!(count <= MAX_ENTRIES, "there are more than {MAX_ENTRIES} files; pack them with tar first");
                match entry["kind"].as_str().filter(|_| !name.contains(char::REPLACEMENT_CHARACTER)) {
                    Some("file" | "folder") => pending.push((format!("{from}/{name}"), inner)),
                    _ => pass_over(&format!("{from}/{name}")),
                }
            }
        }
        Ok(())
    }
}

fn pass_over(path: &str) {
    progress(&harmless(&format!(
        "not copied, as it is a link, a special file, or has a name that is not UTF-8: {path}"
    )));
}

/// What was there stays until all has come.
async fn save(mut response: Response, to: &Path) -> anyhow::Result<()> {
    if to == Path::new("-") {
        while let Some(piece) = response.chunk().await? {
            print(piece)?;
        }
        return Ok(());
    }
    let mode =
        response.headers().get("hearth-file-mode").and_then(|mode| u32::from_str_radix(mode.to_str().ok()?, 8).ok());
    let folder = to.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    ensure!(to.metadata().ok().is_none_or(|old| old.is_file()), "it is not a plain file; use - for stdout");
    let mut file = tempfile::Builder::new()
        .permissions(Permissions::from_mode(mode.unwrap_or(0o644) & 0o777 | 0o600))
        .tempfile_in(folder)?;
    while let Some(piece) = response.chunk().await? {
        file.write_all(&piece)?;
    }
    Ok(file.persist(to).map(drop)?)
}
