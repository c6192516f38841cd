//! The first words on each socket. The guest speaks first: `HRTH`, its version (2 bytes, big-endian), then a
//! [`Hello`]. The host answers with a [`Welcome`]. The first six bytes never change, so that any host can name the
//! version of any guest.

use std::io;
use std::ops::RangeInclusive;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

use crate::message;

const MAGIC: [u8; 4] = *b"HRTH";
/// The version of the guest in this build. Raise it with any change to frames or messages.
pub const GUEST_VERSION: u16 = 3;
/// The guests that this host can talk to. A snapshot holds its guest, so old ones come back.
pub const SUPPORTED_GUESTS: RangeInclusive<u16> = 1..=GUEST_VERSION;

/// Where a microVM's guest listens.
pub const VSOCK_PORT: u32 = 52;

/// One life of one sandbox. A copy has another id, and a restore of the same sandbox another epoch.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub sandbox: String,
    pub epoch: u64,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hello {
    /// Bytes received on the link that the guest had last.
    pub received: u64,
    /// The digest of the last `Trust`. Empty after a boot.
    pub roots: String,
}

/// A guest that was already this incarnation goes on with its link. Any other resets its streams and starts anew.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Welcome {
    pub incarnation: Incarnation,
    pub received: u64,
    /// For a guest with a kernel of its own, whose clock and randomness are those of its snapshot.
    pub time: SystemTime,
    pub seed: [u8; 32],
}

#[derive(Debug, thiserror::Error)]
pub enum HandshakeError {
    #[error("the program in the sandbox is not Hearth's guest")]
    NotAGuest,
    #[error("the guest is version {0}, and this build supports {min} to {max}", min = SUPPORTED_GUESTS.start(), max = SUPPORTED_GUESTS.end())]
    Unsupported(u16),
    #[error("the handshake with the guest failed: {0}")]
    Io(#[from] io::Error),
}

/// The guest's half.
pub async fn greet<S: AsyncRead + AsyncWrite + Unpin>(socket: &mut S, hello: &Hello) -> io::Result<Welcome> {
    socket.write_all(&[&MAGIC[..], &GUEST_VERSION.to_be_bytes(), &message::encode(hello)?].concat()).await?;
    message::read(socket).await
}

/// The host's half. Also gives the guest's version.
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
    let hello = message::read(socket).await?;
    socket.write_all(&message::encode(welcome)?).await?;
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

    async fn refusal(opening: &[u8]) -> String {
        let (mut host, mut guest) = tokio::io::duplex(64);
        guest.write_all(opening).await.unwrap();
        guest.shutdown().await.unwrap();
        welcome(&mut host, &a_welcome()).await.unwrap_err().to_string()
    }

    #[tokio::test]
    async fn each_end_learns_where_the_other_stands() {
        let (mut host, mut guest) = tokio::io::duplex(3);
        let hello = Hello { received: 7, roots: "digest".into() };
        let sent = a_welcome();
        let (heard, told) = tokio::join!(welcome(&mut host, &sent), greet(&mut guest, &hello));
        assert_eq!((heard.unwrap(), told.unwrap()), ((GUEST_VERSION, hello), sent));
    }

    #[tokio::test]
    async fn guests_out_of_range_and_strangers_are_refused_with_the_cause() {
        assert_eq!(refusal(b"HRTH\0\0").await, "the guest is version 0, and this build supports 1 to 3");
        assert_eq!(refusal(b"HRTH\0\x04").await, "the guest is version 4, and this build supports 1 to 3");
        assert!(refusal(b"GET / ").await.contains("not Hearth's guest"));
        assert!(refusal(b"HRTH\0\x01\xff\xff\xff\xff").await.contains("oversized"));
    }
}
