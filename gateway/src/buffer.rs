//! Holds a request's body in memory, so that it can be signed or sent again. The orgs share a budget for that.

use std::time::Duration;

use bytes::Bytes;
use hearth_fair::Permit;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body as _, Incoming};
use tokio::time::timeout;

use crate::gateway::SandboxGateway;
use crate::refusal::Refusal;

/// The most bytes of bodies that all sandboxes of a host may have in memory together.
pub(crate) const MAX_BUFFERED_BYTES: usize = 256 << 20;
const MAX_BODY_BYTES: usize = 32 << 20;
/// How long a body may take to find room in memory, and to arrive.
const BUFFERING_TIMEOUT: Duration = Duration::from_secs(60);

/// A body in memory. It holds its share of [`MAX_BUFFERED_BYTES`] until it has been sent.
struct BufferedBody {
    bytes: Bytes,
    _permit: Permit,
}

impl AsRef<[u8]> for BufferedBody {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl SandboxGateway {
    pub(crate) async fn buffer(&self, body: Incoming) -> Result<Bytes, Refusal> {
        if body.is_end_stream() {
            return Ok(Bytes::new());
        }
        let seconds = BUFFERING_TIMEOUT.as_secs();
        let too_slow = |_| Refusal::denied(format!("the request's body did not arrive within {seconds} s"));
        timeout(BUFFERING_TIMEOUT, self.read_within_budget(body)).await.map_err(too_slow)?
    }

    async fn read_within_budget(&self, body: Incoming) -> Result<Bytes, Refusal> {
        let unreadable = || {
            let mebibytes = MAX_BODY_BYTES >> 20;
            Refusal::denied(format!(
                "the request's body broke off, or has more than the {mebibytes}MiB that can be held"
            ))
        };
        let length = body.size_hint().exact().map_or(MAX_BODY_BYTES, |length| length as usize);
        if length > MAX_BODY_BYTES {
            return Err(unreadable());
        }
        let permit = self.shared.buffered_bytes.acquire_many(self.tenant.org(), length).await;
        let bytes = Limited::new(body, length).collect().await.map_err(|_| unreadable())?.to_bytes();
        Ok(Bytes::from_owner(BufferedBody { bytes, _permit: permit }))
    }
}
