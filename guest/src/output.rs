//! Carries the stdout or the stderr of the function's program to the host.
//!
//! Output waits in its pipe until the host asks for it, so the guest buffers nothing.

use std::io;
use std::os::fd::OwnedFd;

use hearth_link::Stream;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::Mutex;

const CHUNK_BYTES: usize = 64 << 10;

/// A pipe that any number of processes write to, and that one task at a time reads.
pub struct OutputPipe {
    reader: Mutex<OwnedFd>,
    /// The guest keeps a writer open, so that the pipe does not end when a process exits.
    writer: OwnedFd,
}

impl OutputPipe {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        Ok(Self { reader: Mutex::new(reader.into()), writer: writer.into() })
    }

    /// Returns a descriptor for a new process to write to.
    pub fn writer(&self) -> io::Result<OwnedFd> {
        self.writer.try_clone()
    }

    /// Copies the output to `stream` until the host closes its own half of that stream.
    pub async fn forward(&self, stream: &mut Stream) -> io::Result<()> {
        let (mut from_host, mut to_host) = tokio::io::split(stream);
        self.copy_until(&mut to_host, from_host.read(&mut [0])).await?;
        to_host.shutdown().await
    }

    /// Copies the output to `sink` until `stop` completes, and returns the result of `stop`.
    ///
    /// What is in the pipe at that moment is copied too. Later output is not, as a process may go on writing for ever.
    pub async fn copy_until<T>(
        &self,
        sink: &mut (impl AsyncWrite + Unpin),
        stop: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let reader = self.reader.lock().await;
        let mut pipe = pipe::Receiver::from_owned_fd(reader.try_clone()?)?;
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        let mut stop = std::pin::pin!(stop);
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut stop => break outcome?,
                count = pipe.read_buf(&mut chunk) => sink.write_all(&chunk[..count?]).await?,
            }
            chunk.clear();
        };

        let unread_bytes = rustix::io::ioctl_fionread(&pipe)?;
        tokio::io::copy(&mut pipe.take(unread_bytes), sink).await?;
        Ok(outcome)
    }
}
