//! Streams the body of a sandbox's response to the caller.

use hearth_pool::{FailureProbe, Reply};
use humantime::format_duration;
use tokio::time::sleep;

use super::upload::Upload;
use crate::response_body::{BodySender, StreamError};

/// Copies the body to `sender`. The function's timeout restarts with each chunk that the function sends or receives.
pub async fn run(
    mut reply: Reply,
    probe: FailureProbe,
    mut upload: Upload,
    sender: BodySender,
) -> Result<(), StreamError> {
    // Once the response has begun, the two bodies may be a dialogue in which the caller has nothing to send for a
    // while.
    upload.disable_rate_check();

    let mut eviction = std::pin::pin!(reply.eviction());
    while !reply.is_over() {
        let chunk = tokio::select! {
            biased;
            () = &mut eviction => return Err(evicted()),
            chunk = reply.next_piece() => chunk,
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
            Ok(Some(chunk)) => sender.send(Some(chunk)).await?,
            Ok(None) => {}
            // The function is not to blame if the caller sent only part of the request's body.
            Err(_) if upload.check().is_err() => return Err(StreamError::Caller),
            Err(error) => return Err(StreamError::Upstream(probe.explain_failure(&error.to_string()).await)),
        }
    }
    sender.send(None).await
}

/// Returns the error for a response that is cut off because the pool has taken its sandbox away.
pub fn evicted() -> StreamError {
    StreamError::upstream("its sandbox is being replaced, and other requests need the room; raise `pool.max`")
}
