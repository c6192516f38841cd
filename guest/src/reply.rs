//! Writes replies to the host's requests, in the forms that [`hearth_link::message`] describes.

use std::io;

use hearth_link::Stream;
use hearth_link::message::{self, Refusal};
use serde::Serialize;
use tokio::io::AsyncWriteExt;

use crate::error::is_unknown_user;

/// Sends one message.
pub async fn send(stream: &mut Stream, message: impl Serialize) -> io::Result<()> {
    stream.write_all(&message::encode(&message)?).await
}

/// Sends the empty reply, which means that the request has been carried out.
pub async fn send_done(stream: &mut Stream) -> io::Result<()> {
    send(stream, ()).await
}

/// Sends a refusable reply: the value, or a [`Refusal`] that is made from the error.
pub async fn send_result<T: Serialize>(stream: &mut Stream, result: io::Result<T>) -> io::Result<()> {
    send(stream, result.map_err(to_refusal)).await
}

/// Sends a refusable reply that refuses the request because of `error`.
pub async fn send_refusal(stream: &mut Stream, error: io::Error) -> io::Result<()> {
    send_result::<()>(stream, Err(error)).await
}

/// Sends a list, as one `Some` message for each item and a final `None`.
pub async fn send_list<T: Serialize>(stream: &mut Stream, items: impl IntoIterator<Item = T>) -> io::Result<()> {
    for item in items {
        send(stream, Some(item)).await?;
    }
    send(stream, None::<T>).await
}

fn to_refusal(error: io::Error) -> Refusal {
    match error.kind() {
        io::ErrorKind::NotFound => Refusal::NotFound(error.to_string()),
        io::ErrorKind::StorageFull => Refusal::DiskFull,
        _ if is_unknown_user(&error) => Refusal::UnknownUser(error.to_string()),
        _ => Refusal::Invalid(error.to_string()),
    }
}
