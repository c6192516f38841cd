//! Waits for a sandbox's guest on behalf of the routes for commands and files.
//!
//! A sandbox's own code can make its guest hang, so every wait has a deadline. A guest's failures are turned into
//! errors that make sense to the caller.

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

use crate::request_body::BodyReader;

/// How long a guest may take over any one step. This is long because a guest stands still while a snapshot is taken.
pub const STEP_TIMEOUT: Duration = Duration::from_secs(300);

type GuestResult<T> = std::result::Result<T, WorkError>;

fn timeout_error() -> Error {
    Code::Timeout.because("the sandbox did nothing for 5 minutes")
}

/// Turns a guest's failure into an error for the caller.
pub async fn explain(guard: &UseGuard, error: WorkError) -> Error {
    match error {
        WorkError::Refused(Refusal::NotFound(cause)) => Code::NotFound.because(cause),
        WorkError::Refused(Refusal::Invalid(cause) | Refusal::UnknownUser(cause)) => Code::Invalid.because(cause),
        WorkError::Refused(Refusal::DiskFull) => {
            let disk = format_size(guard.sandbox.limits().disk_bytes);
            Code::TooLarge.because(format!("the sandbox's `disk` of {disk} is full; delete some files"))
        }
        // `upload` wraps the errors of the request's body in `io::Error`, and this unwraps them again.
        WorkError::Input(error) => error.downcast().unwrap_or_else(|error| Code::Invalid.because(error)),
        WorkError::Broken(error) => {
            Code::FunctionFailed.because(guard.sandbox.explain_failure(&error.to_string()).await)
        }
    }
}

/// Waits up to [`STEP_TIMEOUT`] for a request to the guest.
pub async fn call<T>(guard: &UseGuard, request: impl Future<Output = GuestResult<T>>) -> Result<T> {
    match timeout(STEP_TIMEOUT, request).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(error)) => Err(explain(guard, error).await),
        Err(_) => Err(timeout_error()),
    }
}

/// Does the same as [`call`] for a request that changes files, and also waits until that change is saved.
pub async fn change<T>(guard: &UseGuard, request: impl Future<Output = GuestResult<T>>) -> Result<T> {
    let answer = call(guard, request).await?;
    guard.gate().pass().await?;
    Ok(answer)
}

/// Runs `send`, which copies the request's body to the guest. The timeout starts again with each piece of the body.
pub async fn upload<T>(
    guard: &UseGuard,
    body: BodyReader,
    send: impl AsyncFnOnce(&mut (dyn AsyncRead + Unpin)) -> GuestResult<T>,
) -> Result<T> {
    upload_stream(guard, pieces_of(body), send).await
}

/// Turns a request's body into a stream.
pub fn pieces_of(body: BodyReader) -> impl Stream<Item = io::Result<Bytes>> {
    stream::try_unfold(body, async |mut body| {
        let piece = body.next().await.map_err(io::Error::other)?;
        Ok(piece.map(|piece| (piece, body)))
    })
}

/// Does the same as [`upload`] for any stream of bytes, such as one part of a form.
pub async fn upload_stream<T>(
    guard: &UseGuard,
    pieces: impl Stream<Item = io::Result<Bytes>>,
    send: impl AsyncFnOnce(&mut (dyn AsyncRead + Unpin)) -> GuestResult<T>,
) -> Result<T> {
    let last_piece_at = Cell::new(Instant::now());
    let pieces = pieces.inspect(|_| last_piece_at.set(Instant::now()));
    let mut reader = StreamReader::new(Box::pin(pieces));
    let stalled = async {
        while last_piece_at.get().elapsed() < STEP_TIMEOUT {
            sleep_until(last_piece_at.get() + STEP_TIMEOUT).await;
        }
    };

    let outcome = tokio::select! {
        outcome = send(&mut reader) => outcome,
        () = stalled => return Err(timeout_error()),
    };
    match outcome {
        Ok(answer) => Ok(answer),
        Err(error) => Err(explain(guard, error).await),
    }
}
