//! What the routes for commands and files share: deadlines for a guest, and its failures in a caller's terms.

use std::cell::Cell;
use std::io;
use std::time::Duration;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use hearth_engine::error::{Code, Error, Result};
use hearth_engine::sandboxes::UseGuard;
use hearth_link::message::Refusal;
use hearth_pool::{WorkError, format_size};
use tokio::io::AsyncRead;
use tokio::time::{Instant, sleep_until, timeout};
use tokio_util::io::StreamReader;

use crate::request_body::Incoming;

/// For any one step of a guest's. It is long because a snapshot holds the guest up.
pub const TIMEOUT: Duration = Duration::from_secs(300);

pub fn late() -> Error {
    Code::Timeout.because("the sandbox did nothing for 5 minutes")
}

pub async fn explain(visit: &UseGuard, error: WorkError) -> Error {
    match error {
        WorkError::Refused(Refusal::NotFound(cause)) => Code::NotFound.because(cause),
        WorkError::Refused(Refusal::Invalid(cause)) => Code::Invalid.because(cause),
        WorkError::Refused(Refusal::DiskFull) => Code::TooLarge.because(format!(
            "the sandbox's `disk` of {} is full; delete some files",
            format_size(visit.sandbox.limits().disk_bytes)
        )),
        WorkError::Input(error) => error.downcast().unwrap_or_else(|error| Code::Invalid.because(error)),
        WorkError::Broken(error) => {
            Code::FunctionFailed.because(visit.sandbox.explain_failure(&error.to_string()).await)
        }
    }
}

pub async fn ask<T>(visit: &UseGuard, work: impl Future<Output = std::result::Result<T, WorkError>>) -> Result<T> {
    match timeout(TIMEOUT, work).await.map_err(|_| late())? {
        Ok(answer) => Ok(answer),
        Err(error) => Err(explain(visit, error).await),
    }
}

/// Like `ask`, for work that reads the request's body. The time starts anew with each piece.
pub async fn upload<T>(
    visit: &UseGuard,
    body: Incoming,
    work: impl AsyncFnOnce(&mut (dyn AsyncRead + Unpin)) -> std::result::Result<T, WorkError>,
) -> Result<T> {
    let pieces = stream::try_unfold(body, async |mut body| {
        Ok(body.next().await.map_err(io::Error::other)?.map(|piece| (piece, body)))
    });
    upload_from(visit, pieces, work).await
}

pub async fn upload_from<T>(
    visit: &UseGuard,
    pieces: impl Stream<Item = io::Result<Bytes>>,
    work: impl AsyncFnOnce(&mut (dyn AsyncRead + Unpin)) -> std::result::Result<T, WorkError>,
) -> Result<T> {
    let last_piece = Cell::new(Instant::now());
    let pieces = pieces.inspect(|_| last_piece.set(Instant::now()));
    let mut reader = StreamReader::new(Box::pin(pieces));
    let stall = async {
        while last_piece.get().elapsed() < TIMEOUT {
            sleep_until(last_piece.get() + TIMEOUT).await;
        }
    };
    tokio::select! {
        outcome = work(&mut reader) => ask(visit, async { outcome }).await,
        () = stall => Err(late()),
    }
}
