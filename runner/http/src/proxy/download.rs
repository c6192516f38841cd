//! Streams the body of a sandbox's response to the caller.

use std::io;

use actix_web::body::BodySize;
use bytes::Bytes;
use futures_util::FutureExt;
use hearth_engine::sandboxes::OutputGate;
use hearth_pool::{FailureProbe, Reply};
use humantime::format_duration;
use tokio::time::sleep;

use super::upload::Upload;
use crate::response_body::{BodySender, StreamError};

/// Returns a body that has arrived in one piece with its head, and may pass `gate`. Most do, and so need no stream.
/// Whatever is read of any other body is added to `first_pieces`.
pub fn take_if_whole(
    first_pieces: &mut Vec<io::Result<Bytes>>,
    reply: &mut Reply,
    size: BodySize,
    gate: &OutputGate,
) -> Option<Bytes> {
    if !first_pieces.is_empty() {
        return None;
    }
    match reply.next_piece().now_or_never()?.transpose()? {
        Ok(piece) if reply.is_over() && size == BodySize::Sized(piece.len() as u64) && gate.is_open() => Some(piece),
        piece => {
            first_pieces.push(piece);
            None
        }
    }
}

/// Copies `first_pieces` and then the rest of the body to `sender`. The body's end is held back until it has passed
/// `gate`. The function's timeout restarts with each chunk that the function sends or receives.
pub async fn run(
    first_pieces: Vec<io::Result<Bytes>>,
    reply: Reply,
    gate: OutputGate,
    probe: FailureProbe,
    upload: Upload,
    sender: BodySender,
) -> Result<(), StreamError> {
    let last_chunk = tokio::select! {
        biased;
        last_chunk = copy_all_but_last(first_pieces, reply, &probe, upload, &sender) => last_chunk?,
        error = gate.commit_continually() => return Err(StreamError::upstream(error)),
    };
    gate.pass().await.map_err(StreamError::upstream)?;
    // The sandbox must no longer count as in use by the time that the caller has the whole body.
    drop(gate);
    if last_chunk.is_some() {
        sender.send(last_chunk).await?;
    }
    sender.send(None).await
}

/// Copies the body. If its length is known, its last chunk would end it for the caller, and is returned instead.
async fn copy_all_but_last(
    first_pieces: Vec<io::Result<Bytes>>,
    mut reply: Reply,
    probe: &FailureProbe,
    mut upload: Upload,
    sender: &BodySender,
) -> Result<Option<Bytes>, StreamError> {
    // Once the response has begun, the two bodies may be a dialogue in which the caller has nothing to send for a
    // while.
    upload.disable_rate_check();

    let mut first_pieces = first_pieces.into_iter();
    let mut eviction = std::pin::pin!(reply.eviction());
    while first_pieces.len() > 0 || !reply.is_over() {
        let next_piece = async {
            match first_pieces.next() {
                Some(piece) => piece.map(Some),
                None => reply.next_piece().await,
            }
        };
        let chunk = tokio::select! {
            biased;
            () = &mut eviction => return Err(evicted()),
            chunk = next_piece => chunk,
            () = sender.caller_left() => return Err(StreamError::Caller),
            () = upload.progressed() => match upload.check() {
                Ok(()) => continue,
                Err(_) => return Err(StreamError::Caller),
            },
            () = sleep(sender.timeout) => {
                let waited = format_duration(sender.timeout);
                let advice = probe.hint().await.or_else("; raise `timeout`");
                return Err(StreamError::Upstream(format!("the function was silent for {waited}{advice}")));
            }
        };
        match chunk {
            Ok(chunk) if first_pieces.len() == 0 && reply.is_over() => return Ok(chunk),
            Ok(Some(chunk)) => sender.send(Some(chunk)).await?,
            Ok(None) => {}
            // The function is not to blame if the caller sent only part of the request's body.
            Err(_) if upload.check().is_err() => return Err(StreamError::Caller),
            Err(error) => return Err(StreamError::Upstream(probe.explain_failure(&error.to_string()).await)),
        }
    }
    Ok(None)
}

/// Returns the error for a response that is cut off because the pool has taken its sandbox away.
pub fn evicted() -> StreamError {
    StreamError::upstream("its sandbox is being replaced, and other requests need the room; raise `pool.max`")
}
