//! This module sends a request to a sandbox, by the protocol that the sandbox's program speaks.

use std::time::Duration;

use hyper::Request;
use tokio::time::Instant;

use super::Sandbox;
use super::body::{Body, SendError};
use super::connection::ResponseAndConnection;
use super::http::HttpTarget;
use crate::spec::Protocol;

/// The sandbox's limits are checked after a request that took at least this long.
///
/// A program may answer although the kernel has killed one of its processes for lack of memory. That must fail this
/// request, and not the next one. A quicker request cannot have used much memory, so it is spared the check.
const CHECK_LIMITS_AFTER: Duration = Duration::from_millis(20);

impl Sandbox {
    /// Sends a request to the program, or to whatever listens on `port`. Returns once the response's head has arrived.
    /// Even a request that was answered fails if the sandbox is found to have exceeded a limit meanwhile.
    pub(crate) async fn send(
        &self,
        request: Request<Body>,
        port: Option<u16>,
    ) -> Result<ResponseAndConnection, SendError> {
        let sent_at = Instant::now();
        let answer = self.send_by_protocol(request, port).await?;
        if sent_at.elapsed() >= CHECK_LIMITS_AFTER
            && let Some(reason) = self.ended_by_limit().await
        {
            return Err(SendError::MayHaveRun(reason.to_string()));
        }
        Ok(answer)
    }

    async fn send_by_protocol(
        &self,
        request: Request<Body>,
        port: Option<u16>,
    ) -> Result<ResponseAndConnection, SendError> {
        let target = match (port, &self.protocol) {
            (Some(port), _) => HttpTarget::OtherPort(port),
            (None, Protocol::Http { port }) => HttpTarget::Program(*port),
            (None, Protocol::Lambda { name, timeout }) => {
                return Ok((self.send_lambda(request, name, *timeout).await?, None));
            }
            (None, Protocol::Stdio | Protocol::None) => return Ok((self.send_stdio(request).await?, None)),
        };
        self.send_http(request, target).await
    }
}
