//! Commands and files in a sandbox. No call here has a deadline: the caller sets it.

use std::io;
use std::sync::Arc;

use hearth_link::Stream;
use hearth_link::exec::{Event, Exec, Listed, Window};
use hearth_link::message::{self, FileEntry, FileKind, Refusal, Request};
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWriteExt, ReadHalf};
use tokio_util::task::AbortOnDropHandle;

use super::{Hint, Sandbox};

const MAX_LISTED: usize = 100_000;
/// Of all of a list's messages.
const MAX_LIST_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub enum WorkError {
    Refused(Refusal),
    /// The stream to the guest broke. `Sandbox::cause_or` says more.
    Broken(io::Error),
    /// The caller's own input failed.
    Input(io::Error),
}

impl From<io::Error> for WorkError {
    fn from(error: io::Error) -> Self {
        Self::Broken(error)
    }
}

pub(super) type Result<T> = std::result::Result<T, WorkError>;

pub enum Found {
    File(FileEntry, Stream),
    Folder(Vec<FileEntry>),
}

/// What a command does, from the oldest output that is kept.
pub struct Events {
    source: ReadHalf<Stream>,
    _feeding: Option<AbortOnDropHandle<io::Result<()>>>,
}

impl Events {
    /// Not cancel safe.
    pub async fn next(&mut self) -> io::Result<Event> {
        Event::read(&mut self.source).await
    }
}

pub(super) async fn refusable<T: DeserializeOwned>(source: &mut (impl AsyncRead + Unpin)) -> Result<T> {
    message::read::<std::result::Result<T, Refusal>>(source).await?.map_err(WorkError::Refused)
}

pub(super) async fn list<T: DeserializeOwned>(source: Stream) -> Result<Vec<T>> {
    let mut source = source.take(MAX_LIST_BYTES);
    let mut items = Vec::new();
    while let Some(item) = message::read(&mut source).await? {
        if items.len() == MAX_LISTED {
            return Err(WorkError::Refused(Refusal::Invalid(format!(
                "there are more than {MAX_LISTED} entries; list them with a command"
            ))));
        }
        items.push(item);
    }
    Ok(items)
}

impl Sandbox {
    pub(super) fn open(&self, request: &Request) -> Result<Stream> {
        let refused = |error: hearth_link::StreamReset| match self.is_alive() {
            true => WorkError::Refused(Refusal::Invalid(error.0)),
            false => WorkError::Broken(error.into()),
        };
        self.link.open(&request.encode()?).map_err(refused)
    }

    /// Sends all of `input`, unless the guest refuses sooner. If `input` fails, the guest sees no clean end.
    async fn send_all<T: DeserializeOwned>(&self, request: &Request, mut input: impl AsyncRead + Unpin) -> Result<T> {
        let mut stream = self.open(request)?;
        let mut piece = Vec::with_capacity(128 << 10);
        while input.read_buf(&mut piece).await.map_err(WorkError::Input)? > 0 && stream.write_all(&piece).await.is_ok()
        {
            piece.clear();
        }
        stream.shutdown().await?;
        refusable(&mut stream).await
    }

    /// Returns the pid. A background command has no events, and gets its input even if they are dropped.
    pub async fn exec(&self, exec: Exec, stdin: Vec<u8>) -> Result<(u32, Events)> {
        let is_background = exec.is_background;
        let (mut source, mut sink) = tokio::io::split(self.open(&Request::Exec(exec))?);
        let feeding = self.host.spawn(async move {
            sink.write_all(&stdin).await?;
            sink.shutdown().await
        });
        let _feeding = (!is_background).then(|| AbortOnDropHandle::new(feeding));
        Ok((refusable(&mut source).await?, Events { source, _feeding }))
    }

    pub async fn attach(&self, pid: u32) -> Result<Events> {
        self.events(&Request::Attach(pid)).await
    }

    /// Only what a running command does from now on.
    pub async fn follow(&self, pid: u32) -> Result<Events> {
        self.events(&Request::Follow(pid)).await
    }

    async fn events(&self, request: &Request) -> Result<Events> {
        let mut stream = self.open(request)?;
        refusable(&mut stream).await.map(|()| Events { source: tokio::io::split(stream).0, _feeding: None })
    }

    pub async fn feed(&self, pid: u32, input: impl AsyncRead + Unpin, closes: bool) -> Result<()> {
        self.send_all(&Request::Feed { pid, closes }, input).await
    }

    pub async fn signal(&self, pid: u32, number: i32) -> Result<()> {
        refusable(&mut self.open(&Request::Signal { pid, number })?).await
    }

    /// Without waiting, so that a destructor can call it.
    pub fn kill(&self, pid: u32) {
        if let Ok(stream) = self.open(&Request::Signal { pid, number: 9 }) {
            stream.handle().finish();
        }
    }

    pub async fn resize(&self, pid: u32, window: Window) -> Result<()> {
        refusable(&mut self.open(&Request::Resize { pid, window })?).await
    }

    pub async fn commands(&self) -> Result<Vec<Listed>> {
        list(self.open(&Request::Commands)?).await
    }

    /// Calls `hear` each time that the program ends, until the sandbox does. With no such program, it does nothing.
    pub fn follow_exits(self: &Arc<Self>, hear: impl Fn(Hint) + Send + Sync + 'static) {
        let (Ok(mut stream), sandbox) = (self.open(&Request::Exits), Arc::downgrade(self)) else { return };
        self.host.spawn(async move {
            while let Ok(exit) = message::read(&mut stream).await
                && let Some(sandbox) = sandbox.upgrade()
            {
                let bytes = sandbox.limits.memory_bytes;
                hear(if sandbox.is_just_out_of_memory().await {
                    Hint::OutOfMemory { bytes }
                } else {
                    Hint::Exited(exit)
                });
            }
        });
    }

    /// Returns once no command runs.
    pub async fn await_commands(&self) -> io::Result<()> {
        self.ask(&Request::AwaitCommands).await
    }

    pub async fn read_file(&self, path: &str) -> Result<Found> {
        let mut stream = self.open(&Request::ReadFile(path.into()))?;
        match refusable::<FileEntry>(&mut stream).await? {
            FileEntry { kind: FileKind::Folder, .. } => list(stream).await.map(Found::Folder),
            entry => Ok(Found::File(entry, stream)),
        }
    }

    pub async fn write_file(
        &self,
        path: &str,
        user: &str,
        mode: Option<u32>,
        content: impl AsyncRead + Unpin,
    ) -> Result<FileEntry> {
        self.send_all(&Request::WriteFile { path: path.into(), user: user.into(), mode }, content).await
    }

    pub async fn remove_file(&self, path: &str) -> Result<()> {
        refusable(&mut self.open(&Request::RemoveFile(path.into()))?).await
    }

    pub(crate) async fn import(&self, files: impl AsyncRead + Unpin, except: Option<&str>) -> Result<()> {
        self.send_all(&Request::Import { except: except.map(Into::into) }, files).await
    }
}
