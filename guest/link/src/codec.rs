//! Encodes and reads single messages. Each is JSON that follows its own length, in 4 big-endian bytes.

use std::io;

use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt};

/// The longest message that is read. The limit keeps a peer from making this end allocate much memory.
pub(crate) const MAX_MESSAGE_BYTES: usize = 64 << 10;

/// Returns the bytes of one message, including its length.
pub fn encode<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    Ok([&(json.len() as u32).to_be_bytes()[..], &json].concat())
}

/// Reads one message, and not a byte more.
pub async fn read<T: DeserializeOwned>(source: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    Ok(serde_json::from_slice(&read_bytes(source).await?)?)
}

/// Reads a length, and then that many bytes.
pub(crate) async fn read_bytes(source: &mut (impl AsyncRead + Unpin)) -> io::Result<Vec<u8>> {
    let length = source.read_u32().await? as usize;
    if length > MAX_MESSAGE_BYTES {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "an oversized message"));
    }
    let mut bytes = vec![0; length];
    source.read_exact(&mut bytes).await?;
    Ok(bytes)
}
