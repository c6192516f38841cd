//! Joins a stream to a port that the program listens on.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use hearth_link::Stream;
use hearth_link::message::NOT_CONNECTED;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;

const PIECE: usize = 32 << 10;
pub const PROBE_EVERY: Duration = Duration::from_millis(10);

pub async fn connect(port: u16) -> io::Result<TcpStream> {
    let socket = match TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await {
        Ok(socket) => socket,
        Err(_) => TcpStream::connect((Ipv6Addr::LOCALHOST, port)).await?,
    };
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Returns once a connection to `port` has been made. The program sees one that is closed with nothing sent.
pub async fn await_port(port: u16) {
    let mut socket = loop {
        match connect(port).await {
            Ok(socket) => break socket,
            Err(_) => tokio::time::sleep(PROBE_EVERY).await,
        }
    };
    // Waiting for the program's close lets a restored copy fault in its accept path before any caller waits for it.
    let _ = socket.shutdown().await;
    let _ = tokio::time::timeout(PROBE_EVERY * 10, socket.read(&mut [0])).await;
}

pub async fn relay(stream: &mut Stream, connected: io::Result<TcpStream>) -> io::Result<()> {
    let mut socket = connected.map_err(|_| io::Error::other(NOT_CONNECTED))?;
    let (mut from_program, mut to_program) = socket.split();
    let (mut from_host, mut to_host) = tokio::io::split(stream);
    let inward = async {
        // A program may answer without reading the whole request. Its answer must still get out.
        if copy(&mut from_host, &mut to_program).await?.is_err() {
            tokio::io::copy(&mut from_host, &mut tokio::io::sink()).await?;
        }
        Ok(())
    };
    let outward = async { copy(&mut from_program, &mut to_host).await? };
    tokio::try_join!(inward, outward).map(drop)
}

/// Copies to the end, and passes that end on. The outer error is the reader's, the inner one the writer's.
pub async fn copy(
    from: &mut (impl AsyncRead + Unpin),
    to: &mut (impl AsyncWrite + Unpin),
) -> io::Result<io::Result<()>> {
    // Left uninitialised, so that a short exchange touches one page of it.
    let mut piece = Vec::with_capacity(PIECE);
    while from.read_buf(&mut piece).await? > 0 {
        if let Err(error) = to.write_all(&piece).await {
            return Ok(Err(error));
        }
        piece.clear();
    }
    Ok(to.shutdown().await)
}
