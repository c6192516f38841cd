//! This module reads, writes and watches the files in a sandbox. No method here has a timeout, so the caller must set
//! one. The methods that send a `PathRequest` need a guest of version 2 or later.

use std::io;
use std::path::PathBuf;

use hearth_link::Stream;
use hearth_link::changes::Summary;
use hearth_link::copy::{Destination, Selection};
use hearth_link::disk::RawPath;
use hearth_link::message::{self, FileEntry, FileKind, Request};
use hearth_link::paths::{Change, PathDetails, PathRequest, Watch};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncWriteExt};

use super::Sandbox;
use super::guest::{WorkResult, read_list, read_refusable};

/// How many paths are summarized in one request, so that its reply stays within the limits of a list.
const PATHS_PER_SUMMARY: usize = 10_000;

/// What a path in a sandbox holds.
pub enum FileOrFolder {
    /// A file's metadata, and a stream of its content.
    File(FileEntry, Stream),
    Folder(Vec<FileEntry>),
}

/// The changes in a watched folder, as they happen.
pub struct Changes(Stream);

impl Changes {
    /// Waits for the next change. This is not cancel safe.
    pub async fn next(&mut self) -> io::Result<Change> {
        message::read(&mut self.0).await
    }
}

impl Sandbox {
    /// Opens a file for reading, or lists a folder.
    pub async fn read_file(&self, path: &str) -> WorkResult<FileOrFolder> {
        let mut stream = self.open_stream(&Request::ReadFile(path.into()))?;
        let entry: FileEntry = read_refusable(&mut stream).await?;
        if entry.kind == FileKind::Folder {
            return Ok(FileOrFolder::Folder(read_list(stream).await?));
        }
        Ok(FileOrFolder::File(entry, stream))
    }

    /// Creates or replaces a file. Whatever this creates belongs to `user`.
    pub async fn write_file(
        &self,
        path: &str,
        user: &str,
        mode: Option<u32>,
        content: impl AsyncRead + Unpin,
    ) -> WorkResult<FileEntry> {
        self.upload(&Request::WriteFile { path: path.into(), user: user.into(), mode }, content).await
    }

    pub async fn remove_file(&self, path: &str) -> WorkResult<()> {
        self.ask_refusable(&Request::RemoveFile(path.into())).await
    }

    /// Returns a stream with a tar of the selected files.
    pub async fn pack(&self, selection: Selection) -> WorkResult<Stream> {
        let mut stream = self.open_stream(&Request::Pack(selection))?;
        read_refusable::<()>(&mut stream).await?;
        Ok(stream)
    }

    /// Writes the files of a tar that [`Self::pack`] has made.
    pub async fn unpack(&self, destination: Destination, tar: impl AsyncRead + Unpin) -> WorkResult<()> {
        self.upload(&Request::Unpack(destination), tar).await
    }

    pub async fn ensure_folder(&self, folder: Destination) -> WorkResult<()> {
        self.ask_refusable(&Request::EnsureFolder(folder)).await
    }

    /// Unpacks an archive of saved files.
    pub(crate) async fn import(&self, archive: impl AsyncRead + Unpin) -> WorkResult<()> {
        self.upload(&Request::Import {}, archive).await
    }

    /// Returns what the sandbox has at each of `paths`, which have no leading slash.
    pub(crate) async fn summarize(&self, paths: &[PathBuf]) -> WorkResult<Vec<Summary>> {
        let mut summaries = Vec::new();
        for paths in paths.chunks(PATHS_PER_SUMMARY) {
            let mut stream = self.open_stream(&Request::Summarize)?;
            for path in paths.iter().map(|path| Some(RawPath::of(path))).chain([None]) {
                stream.write_all(&message::encode(&path)?).await?;
            }
            summaries.extend(read_list::<Summary>(stream).await?.into_iter().take(paths.len()));
        }
        Ok(summaries)
    }

    /// Returns the path of a user's home folder.
    pub async fn home_of(&self, user: &str) -> WorkResult<String> {
        self.ask_about_path(PathRequest::Home(user.into())).await
    }

    /// Returns the metadata of a file or folder.
    pub async fn inspect(&self, path: String) -> WorkResult<PathDetails> {
        self.ask_about_path(PathRequest::Inspect(path)).await
    }

    /// Lists a folder's entries, down to `depth` levels.
    pub async fn list_folder(&self, path: String, depth: u32) -> WorkResult<Vec<PathDetails>> {
        let stream = self.open_path_stream(PathRequest::List { path, depth }).await?;
        read_list(stream).await
    }

    /// Creates a folder that belongs to `user`. Returns `None` if the folder already exists.
    pub async fn make_folder(&self, path: String, user: String) -> WorkResult<Option<PathDetails>> {
        self.ask_about_path(PathRequest::MakeFolder { path, user }).await
    }

    pub async fn move_file(&self, from: String, to: String, user: String) -> WorkResult<PathDetails> {
        self.ask_about_path(PathRequest::Move { from, to, user }).await
    }

    /// Watches a folder for as long as the result is held.
    pub async fn watch_folder(&self, watch: Watch) -> WorkResult<Changes> {
        let stream = self.open_path_stream(PathRequest::Watch(watch)).await?;
        Ok(Changes(stream))
    }

    /// Makes the guest collect a folder's changes for `take_changes`, and returns the id of the new watcher.
    pub async fn add_watcher(&self, watch: Watch) -> WorkResult<u32> {
        self.ask_about_path(PathRequest::AddWatcher(watch)).await
    }

    /// Returns the changes that a watcher has collected since the last call.
    pub async fn take_changes(&self, watcher: u32) -> WorkResult<Vec<Change>> {
        let stream = self.open_path_stream(PathRequest::TakeChanges(watcher)).await?;
        read_list(stream).await
    }

    pub async fn remove_watcher(&self, watcher: u32) -> WorkResult<()> {
        self.ask_about_path(PathRequest::RemoveWatcher(watcher)).await
    }

    async fn ask_about_path<T: DeserializeOwned>(&self, request: PathRequest) -> WorkResult<T> {
        self.ask_refusable(&Request::Path(request)).await
    }

    /// Sends a request whose reply is a sequence of messages, and returns their stream once the guest has accepted it.
    async fn open_path_stream(&self, request: PathRequest) -> WorkResult<Stream> {
        let mut stream = self.open_stream(&Request::Path(request))?;
        read_refusable::<()>(&mut stream).await?;
        Ok(stream)
    }
}
