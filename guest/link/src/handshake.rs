//! The handshake opens each new socket between a guest and its host.
//!
//! The guest sends `HRTH`, its version (2 bytes, big-endian), and a [`Hello`]. The host answers with a [`Welcome`]. The
//! layout of the first six bytes never changes, so that any host can name the version of any guest.

use std::io;
use std::ops::RangeInclusive;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::codec;

const MAGIC: [u8; 4] = *b"HRTH";
/// The version of the guest in this build. Raise it with any change to frames or messages.
pub const GUEST_VERSION: u16 = 3;
/// The guests that this host can talk to. A snapshot holds its guest, so restoring one can bring an old guest back.
pub const SUPPORTED_GUESTS: RangeInclusive<u16> = 1..=GUEST_VERSION;

/// The vsock port on which a microVM's guest listens.
pub const VSOCK_PORT: u32 = 52;

/// Identifies one run of one sandbox, from a boot or a restore until it stops. A copy of a sandbox has another id. A
/// restore of the same sandbox has another epoch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub sandbox: String,
    pub epoch: u64,
}

/// The guest's half of the handshake.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// How many bytes the guest has received on its most recent link, or 0 if it has had none.
    pub received: u64,
    /// The digest from the last `Trust` request. It is empty after a boot.
    pub roots: String,
}

/// The host's half of the handshake.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    /// A guest that already is this incarnation continues its link. Any other guest drops its streams and starts a new
    /// link.
    pub incarnation: Incarnation,
    /// How many bytes the host has received on this incarnation's link.
    pub received: u64,
    /// The host's time. A microVM needs it, because its clock is still that of its snapshot.
    pub time: SystemTime,
    /// Fresh random bytes. A microVM needs them, because its kernel's generator is still that of its snapshot.
    pub seed: [u8; 32],
}

/// The reason why the host could not complete a handshake.
#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the program in the sandbox is not Hearth's guest")]
    NotAGuest,
    #[error("the guest is version {0}, and this build supports {min} to {max}", min = SUPPORTED_GUESTS.start(), max = SUPPORTED_GUESTS.end())]
    Unsupported(u16),
    #[error("the handshake with the guest failed: {0}")]
    Io(#[from] io::Error),
}

/// Shakes hands as the guest, and returns the host's answer.
pub async fn greet<S: AsyncRead + AsyncWrite + Unpin>(socket: &mut S, hello: &Hello) -> io::Result<Welcome> {
    socket.write_all(&[&MAGIC[..], &GUEST_VERSION.to_be_bytes(), &codec::encode(hello)?].concat()).await?;
    codec::read(socket).await
}

/// Shakes hands as the host, and returns the guest's version and its greeting.
pub async fn welcome<S>(socket: &mut S, welcome: &Welcome) -> Result<(u16, Hello), HandshakeError>
where
    S: AsyncRead + AsyncWrite + Unpin,
{
    let mut opening = [0; 6];
    socket.read_exact(&mut opening).await?;
    let [magic @ .., high, low] = opening;
    if magic != MAGIC {
        return Err(HandshakeError::NotAGuest);
    }

    let version = u16::from_be_bytes([high, low]);
    if !SUPPORTED_GUESTS.contains(&version) {
        return Err(HandshakeError::Unsupported(version));
    }

    let hello = codec::read(socket).await?;
    socket.write_all(&codec::encode(welcome)?).await?;
    Ok((version, hello))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn a_welcome() -> Welcome {
        Welcome {
            incarnation: Incarnation { sandbox: "sb".into(), epoch: 3 },
            received: 9,
            time: SystemTime::now(),
            seed: [1; 32],
        }
    }

    /// Returns the host's error for a peer that sends `opening` and nothing more.
    async fn refusal(opening: &[u8]) -> String {
        let (mut host, mut guest) = tokio::io::duplex(64);
        guest.write_all(opening).await.unwrap();
        guest.shutdown().await.unwrap();
        welcome(&mut host, &a_welcome()).await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn each_end_receives_the_message_of_the_other() {
        let (mut host, mut guest) = tokio::io::duplex(3);
        let hello = Hello { received: 7, roots: "digest".into() };
        let sent = a_welcome();
        let (at_host, at_guest) = tokio::join!(welcome(&mut host, &sent), greet(&mut guest, &hello));
        assert_eq!(at_host.unwrap(), (GUEST_VERSION, hello));
        assert_eq!(at_guest.unwrap(), sent);
    }

    #[tokio::test]
    async fn an_unsupported_version_is_refused() {
        assert_eq!(refusal(b"HRTH\0\0").await, "the guest is version 0, and this build supports 1 to 3");
        assert_eq!(refusal(b"HRTH\0\x04").await, "the guest is version 4, and this build supports 1 to 3");
    }

    #[tokio::test]
    async fn a_program_that_is_not_a_guest_is_refused() {
        assert!(refusal(b"GET / ").await.contains("not Hearth's guest"));
    }

    #[tokio::test]
    async fn an_oversized_hello_is_refused() {
        assert!(refusal(b"HRTH\0\x01\xff\xff\xff\xff").await.contains("oversized"));
    }
}
