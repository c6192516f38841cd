//! Relays bytes between a stream from the host and a TCP port that a program listens on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use hearth_link::{Stream, StreamReset};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

const CHUNK_BYTES: usize = 32 << 10;
/// The pause before another try, after connecting to a socket or accepting on one has failed.
pub const RETRY_INTERVAL: Duration = Duration::from_millis(10);

/// Connects to `port` on loopback, over IPv4 or else over IPv6.
pub async fn connect(port: u16) -> io::Result<TcpStream> {
    let socket = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(socket) => socket,
        Err(_) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await?,
    };
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Copies in both directions until both have ended. If `connection` is an error, the host learns that no byte has
/// reached the program.
pub async fn relay(stream: &mut Stream, connection: io::Result<TcpStream>) -> io::Result<()> {
    let mut socket = connection.map_err(|_| StreamReset::not_connected())?;
    let (mut from_program, mut to_program) = socket.split();
    let (mut from_host, mut to_host) = tokio::io::split(stream);

    let request = async {
        match copy(&mut from_host, &mut to_program).await {
            Ok(()) => Ok(()),
            Err(CopyError::Read(error)) => Err(error),
            // A program may answer without reading the whole request, and its answer must still get out.
            Err(CopyError::Write(_)) => tokio::io::copy(&mut from_host, &mut tokio::io::sink()).await.map(drop),
        }
    };
    let response = async { copy(&mut from_program, &mut to_host).await.map_err(io::Error::from) };
    tokio::try_join!(request, response)?;
    Ok(())
}

/// Says which side of a [`copy`] failed.
pub enum CopyError {
    Read(io::Error),
    Write(io::Error),
}

impl From<CopyError> for io::Error {
    fn from(error: CopyError) -> Self {
        match error {
            CopyError::Read(error) | CopyError::Write(error) => error,
        }
    }
}

/// Copies `source` to its end, and then shuts `sink` down.
pub async fn copy(
    source: &mut (impl AsyncRead + Unpin),
    sink: &mut (impl AsyncWrite + Unpin),
) -> Result<(), CopyError> {
    // The buffer is left uninitialised, so that a short exchange touches only one page of it.
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while source.read_buf(&mut chunk).await.map_err(CopyError::Read)? > 0 {
        sink.write_all(&chunk).await.map_err(CopyError::Write)?;
        chunk.clear();
    }
    sink.shutdown().await.map_err(CopyError::Write)
}
