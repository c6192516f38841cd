//! This module has what all protocols share for requests to a sandbox: the type of a body, and the type of a failure.

use std::io;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use hearth_link::Stream;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper::body::Frame;
use tokio_util::io::ReaderStream;

/// The most that is read from the link for one piece of a streamed body.
const STREAMED_PIECE_BYTES: usize = 64 << 10;

/// The body of a request to a sandbox, or of its response.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// Why a request got no response. The variant says whether the request may be sent again, and the sandbox reused.
#[derive(Debug, thiserror::Error)]
pub enum SendError {
    /// No byte of the request reached the program, so it is safe to send the request again.
    #[error("{0}")]
    Unreached(String),
    /// The program may have acted on the request, and may still be working on it.
    #[error("{0}")]
    MayHaveRun(String),
    /// A Lambda handler, or a program that is run for each request, has failed. The sandbox is as usable as before.
    #[error("{0}")]
    RunFailed(String),
}

/// Returns a body that consists of `content`.
pub(super) fn whole_body(content: Bytes) -> Body {
    Full::new(content).map_err(|never| match never {}).boxed_unsync()
}

/// Returns a body that consists of the bytes that were `already_read` from a stream, and then the `rest` of it.
pub(super) fn streamed_body(already_read: Bytes, rest: Stream) -> Body {
    let pieces = stream::iter([Ok(already_read)]).chain(ReaderStream::with_capacity(rest, STREAMED_PIECE_BYTES));
    StreamBody::new(pieces.map_ok(Frame::data)).boxed_unsync()
}
