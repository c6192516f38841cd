//! Copies a WebSocket's bytes between a caller and a sandbox, after the handshake. The frames are not parsed.

use std::time::Duration;

use actix_web::web;
use bytes::BytesMut;
use futures_util::StreamExt;
use hearth_engine::sandboxes::OutputGate;
use hearth_pool::Reply;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::download::evicted;
use crate::response_body::{BodySender, StreamError};
use crate::websocket::READ_BUFFER_BYTES;

/// How long the function has to close its end after the caller has. If it does not, its sandbox is not used again.
const CLOSING_TIMEOUT: Duration = Duration::from_millis(250);

/// Runs the WebSocket until one side closes it, or both are silent for the function's `timeout`. `reply` holds the
/// lease on the sandbox meanwhile, and `gate` commits what the sandbox writes.
pub async fn run(
    upgrade: OnUpgrade,
    reply: Reply,
    gate: OutputGate,
    from_caller: web::Payload,
    to_caller: BodySender,
) -> Result<(), StreamError> {
    let outcome = tokio::select! {
        biased;
        outcome = copy_until_closed(upgrade, reply, from_caller, &to_caller) => outcome,
        error = gate.commit_continually() => return Err(StreamError::upstream(error)),
    };
    // The last messages are committed however the WebSocket has ended.
    let passed = gate.pass().await;
    outcome?;
    passed.map_err(StreamError::upstream)?;
    to_caller.send(None).await
}

async fn copy_until_closed(
    upgrade: OnUpgrade,
    mut reply: Reply,
    mut from_caller: web::Payload,
    to_caller: &BodySender,
) -> Result<(), StreamError> {
    let connection = upgrade.await.map_err(StreamError::upstream)?;
    let (mut from_function, mut to_function) = tokio::io::split(TokioIo::new(connection));
    let activity = Notify::new();

    let caller_closed = async {
        copy_to_function(&mut from_caller, &mut to_function, &activity).await;
        sleep(CLOSING_TIMEOUT).await;
    };
    let caller_left = async {
        to_caller.caller_left().await;
        sleep(CLOSING_TIMEOUT).await;
    };
    let went_silent = async { while timeout(to_caller.timeout, activity.notified()).await.is_ok() {} };
    tokio::select! {
        biased;
        outcome = copy_to_caller(&mut from_function, to_caller, &activity) => outcome?,
        () = reply.eviction() => return Err(evicted()),
        () = caller_closed => return Err(StreamError::Caller),
        () = caller_left => return Err(StreamError::Caller),
        () = went_silent => {
            let waited = humantime::format_duration(to_caller.timeout);
            let cause = format!("the WebSocket was silent both ways for {waited}; send pings, or raise `timeout`");
            return Err(StreamError::Upstream(cause));
        }
    }

    // The function closed its end, so its sandbox can be used again.
    reply.complete();
    Ok(())
}

/// Copies until the caller closes its end, and then passes that close on.
async fn copy_to_function(from: &mut web::Payload, to: &mut (impl AsyncWrite + Unpin), activity: &Notify) {
    while let Some(Ok(chunk)) = from.next().await {
        // A failed write is ignored, because a function that has stopped reading may still have bytes to send.
        let _ = to.write_all(&chunk).await;
        activity.notify_one();
    }
    let _ = to.shutdown().await;
}

/// Copies until the function closes its end.
async fn copy_to_caller(
    from: &mut (impl AsyncRead + Unpin),
    to: &BodySender,
    activity: &Notify,
) -> Result<(), StreamError> {
    let mut buffer = BytesMut::with_capacity(READ_BUFFER_BYTES);
    while from.read_buf(&mut buffer).await.map_err(StreamError::upstream)? > 0 {
        // Reading goes on after the caller has left, in order to see whether the function closes its end in time.
        if let Err(error) = to.send(Some(buffer.split().freeze())).await
            && !to.has_caller_left()
        {
            return Err(error);
        }
        activity.notify_one();
        buffer.reserve(READ_BUFFER_BYTES);
    }
    Ok(())
}
