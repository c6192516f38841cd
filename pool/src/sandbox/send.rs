//! This module sends a request to a sandbox, by the protocol that the sandbox's program speaks.

use std::time::Duration;

use hyper::Request;
use tokio::runtime::Handle;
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

/// Whom in a sandbox a request is for.
#[derive(Clone)]
pub(crate) enum Target {
    Program,
    /// The program of a sandbox that will never be captured, and so may have direct connections. The handle is that of
    /// the caller's runtime.
    PooledProgram(Handle),
    /// Whatever listens on this port.
    Port(u16),
}

impl Sandbox {
    /// Sends a request, and returns once the response's head has arrived.
    /// Even a request that was answered fails if the sandbox is found to have exceeded a limit meanwhile.
    pub(crate) async fn send(
        &self,
        request: Request<Body>,
        target: Target,
    ) -> Result<ResponseAndConnection, SendError> {
        let sent_at = Instant::now();
        let is_pooled = matches!(target, Target::PooledProgram(_));
        let answer = self.send_by_protocol(request, target).await?;
        let took = sent_at.elapsed();
        if is_pooled {
            self.call_meter.record(took);
        }
        if took >= CHECK_LIMITS_AFTER
            && let Some(reason) = self.ended_by_limit().await
        {
            return Err(SendError::MayHaveRun(reason.to_string()));
        }
        Ok(answer)
    }

    async fn send_by_protocol(
        &self,
        request: Request<Body>,
        target: Target,
    ) -> Result<ResponseAndConnection, SendError> {
        let target = match (&target, &self.protocol) {
            (Target::Port(port), _) => HttpTarget::OtherPort(*port),
            (Target::Program, Protocol::Http { port }) => HttpTarget::Program(*port),
            (Target::PooledProgram(runtime), Protocol::Http { port }) => HttpTarget::PooledProgram(*port, runtime),
            (_, Protocol::Lambda { name, timeout }) => {
                return Ok((self.send_lambda(request, name, *timeout).await?, None));
            }
            (_, Protocol::Stdio | Protocol::None) => return Ok((self.send_stdio(request).await?, None)),
        };
        self.send_http(request, target).await
    }
}
