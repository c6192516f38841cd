//! Work on a sandbox's files that moves no content. It needs a guest of version 2, and its caller sets the deadline.

use std::io;

use hearth_link::Stream;
use hearth_link::message::{self, Request};
use hearth_link::paths::{Change, Details, PathRequest, Watch};
use serde::de::DeserializeOwned;

use super::Sandbox;
use super::work::{Result, list, refusable};

pub struct Changes(Stream);

impl Changes {
    /// Not cancel safe.
    pub async fn next(&mut self) -> io::Result<Change> {
        message::read(&mut self.0).await
    }
}

impl Sandbox {
    async fn begin<T: DeserializeOwned>(&self, request: PathRequest) -> Result<(T, Stream)> {
        let mut stream = self.open(&Request::Path(request))?;
        Ok((refusable(&mut stream).await?, stream))
    }

    async fn have<T: DeserializeOwned>(&self, request: PathRequest) -> Result<T> {
        Ok(self.begin(request).await?.0)
    }

    pub async fn home_of(&self, user: &str) -> Result<String> {
        self.have(PathRequest::Home(user.into())).await
    }

    pub async fn inspect(&self, path: String) -> Result<Details> {
        self.have(PathRequest::Inspect(path)).await
    }

    pub async fn list_folder(&self, path: String, depth: u32) -> Result<Vec<Details>> {
        list(self.begin::<()>(PathRequest::List { path, depth }).await?.1).await
    }

    /// `None` if it was there.
    pub async fn make_folder(&self, path: String, user: String) -> Result<Option<Details>> {
        self.have(PathRequest::MakeFolder { path, user }).await
    }

    pub async fn move_file(&self, from: String, to: String, user: String) -> Result<Details> {
        self.have(PathRequest::Move { from, to, user }).await
    }

    pub async fn watch_folder(&self, watch: Watch) -> Result<Changes> {
        Ok(Changes(self.begin::<()>(PathRequest::Watch(watch)).await?.1))
    }

    pub async fn add_watcher(&self, watch: Watch) -> Result<u32> {
        self.have(PathRequest::AddWatcher(watch)).await
    }

    pub async fn take_changes(&self, watcher: u32) -> Result<Vec<Change>> {
        list(self.begin::<()>(PathRequest::TakeChanges(watcher)).await?.1).await
    }

    pub async fn remove_watcher(&self, watcher: u32) -> Result<()> {
        self.have(PathRequest::RemoveWatcher(watcher)).await
    }
}
