//! A program's stdout or stderr. It waits in its pipe until the host asks, so the guest buffers nothing.

use std::io;
use std::os::fd::OwnedFd;

use hearth_link::Stream;
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::sync::Mutex;

const PIECE: usize = 64 << 10;

pub struct Output {
    reader: Mutex<OwnedFd>,
    /// Kept, so that the pipe never reports an end.
    writer: OwnedFd,
}

impl Output {
    pub fn new() -> io::Result<Self> {
        let (reader, writer) = io::pipe()?;
        Ok(Self { reader: Mutex::new(reader.into()), writer: writer.into() })
    }

    pub fn writer(&self) -> io::Result<OwnedFd> {
        self.writer.try_clone()
    }

    /// Ends after the host's half-close.
    pub async fn forward(&self, stream: &mut Stream) -> io::Result<()> {
        let (mut from_host, mut to_host) = tokio::io::split(stream);
        self.copy_until(&mut to_host, from_host.read(&mut [0])).await?;
        to_host.shutdown().await
    }

    /// After `end`, copies only what is in the pipe already: something may go on writing for ever.
    pub async fn copy_until<T>(
        &self,
        to: &mut (impl AsyncWrite + Unpin),
        end: impl Future<Output = io::Result<T>>,
    ) -> io::Result<T> {
        let reader = self.reader.lock().await;
        let mut pipe = pipe::Receiver::from_owned_fd(reader.try_clone()?)?;
        let mut piece = Vec::with_capacity(PIECE);
        let mut end = std::pin::pin!(end);
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut end => break outcome?,
                count = pipe.read_buf(&mut piece) => to.write_all(&piece[..count?]).await?,
            }
            piece.clear();
        };
        let waiting = rustix::io::ioctl_fionread(&pipe)?;
        tokio::io::copy(&mut pipe.take(waiting), to).await?;
        Ok(outcome)
    }
}
