//! Connects to a guest through the Unix socket that Firecracker offers as the host's end of the VM's vsock device.
//!
//! The host writes `CONNECT PORT`, and Firecracker answers with `OK PORT` once the guest has accepted. From then on the
//! socket carries the guest's bytes.

use std::io;
use std::path::Path;
use std::time::Duration;

use hearth_link::handshake::VSOCK_PORT;
use rustix::net::RecvFlags;
use tokio::io::{AsyncReadExt, AsyncWriteExt, Interest};
use tokio::net::UnixStream;

use super::jail::{self, VSOCK_SOCKET};

/// How long one attempt may take. Firecracker gives up on a silent guest sooner, unless the guest has not loaded its
/// vsock driver yet.
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const RETRY_INTERVAL: Duration = Duration::from_millis(2);
/// The longest answer from Firecracker: `OK`, a port and a line end.
const MAX_ANSWER_BYTES: usize = 16;

/// Returns a socket on which the guest has sent its first byte, and retries for as long as that takes. Until that byte
/// arrives, the vsock reset that follows a snapshot may still close the socket.
pub async fn connect(jail_root: &Path) -> UnixStream {
    loop {
        match tokio::time::timeout(ATTEMPT_TIMEOUT, try_connect(jail_root)).await {
            Ok(Ok(socket)) => return socket,
            Ok(Err(_)) | Err(_) => tokio::time::sleep(RETRY_INTERVAL).await,
        }
    }
}

async fn try_connect(jail_root: &Path) -> io::Result<UnixStream> {
    let mut socket = jail::connect(&jail_root.join(VSOCK_SOCKET)).await?;
    socket.write_all(format!("CONNECT {VSOCK_PORT}\n").as_bytes()).await?;
    skip_answer(&mut socket).await?;
    wait_for_first_byte(&socket).await?;
    Ok(socket)
}

/// Reads Firecracker's answer one byte at a time, so that none of the guest's bytes is consumed.
async fn skip_answer(socket: &mut UnixStream) -> io::Result<()> {
    for _ in 0..MAX_ANSWER_BYTES {
        if socket.read_u8().await? == b'\n' {
            return Ok(());
        }
    }
    Err(io::ErrorKind::InvalidData.into())
}

/// Waits until the guest has sent a byte, and leaves that byte in the socket.
async fn wait_for_first_byte(socket: &UnixStream) -> io::Result<()> {
    let peek = || {
        let (length, _) = rustix::net::recv(socket, &mut [0], RecvFlags::PEEK)?;
        Ok(length)
    };
    match socket.async_io(Interest::READABLE, peek).await? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        _ => Ok(()),
    }
}
