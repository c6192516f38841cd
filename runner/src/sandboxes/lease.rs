//! Room for one request to a function: in its pool, or in a session.

use std::sync::Arc;
use std::time::Duration;

use hearth_pool::{Lease, LeaseError, StartError, format_size};
use humantime::format_duration;

use super::{Kept, Sandboxes};
use crate::db::VersionRecord;
use crate::error::{Code, Result};
use crate::functions::{Function, Version};

/// A short `timeout` is meant for the function, not for the wait in which its sandbox starts.
const MIN_QUEUE_TIMEOUT: Duration = Duration::from_secs(30);
/// For a request that never reached the function.
pub const MAX_TRIES: usize = 3;

impl Sandboxes {
    /// `is_retry` is for a request that has had its turn. Only an `insider` is told of the host's troubles.
    pub async fn lease(
        &self,
        function: &Function,
        session: Option<&Arc<Kept>>,
        is_retry: bool,
        insider: bool,
    ) -> Result<(Lease, Arc<Version>)> {
        if let Some(kept) = session {
            return self.lease_in_session(kept).await;
        }
        let pool = &function.pool;
        let timeout = {
            let VersionRecord { function, settings, .. } = &pool.source().record;
            self.services.check_fit(&function.org, settings.limits.memory_bytes)?;
            settings.timeout().max(MIN_QUEUE_TIMEOUT)
        };
        let Ok(outcome) = tokio::time::timeout(timeout, pool.lease(is_retry)).await else {
            if pool.is_over_quota() {
                return Err(self.services.over_quota(&pool.source().record.function.org));
            }
            let waited = format_duration(timeout);
            return Err(Code::Overloaded.because(match pool.is_short_of_memory() {
                true => {
                    let limit = format_size(self.services.host.memory().1);
                    format!("no sandbox came free in {waited}, and the host has no memory for another within {limit}; raise the server's `limits.memory`")
                }
                false => format!("no sandbox came free in {waited}; raise `pool.max`"),
            }));
        };
        // Callers may be strangers, so the program's output stays in the log.
        outcome.map_err(|error| match error {
            LeaseError::QueueFull => Code::Overloaded.because(
                "every sandbox is busy and the queue is full; raise `pool.max`, `concurrency` or `pool.queue`",
            ),
            LeaseError::Closed => Code::NotFound.because("the function has been removed"),
            LeaseError::Start(StartError::Host(cause)) if insider => Code::Unavailable.because(cause),
            LeaseError::Start(StartError::Host(_)) => {
                Code::Unavailable.because("no sandbox could be started; the function's log says why")
            }
            LeaseError::Start(error) => Code::FunctionFailed.because(format!("the function did not start: {error}")),
        })
    }

    async fn lease_in_session(&self, kept: &Arc<Kept>) -> Result<(Lease, Arc<Version>)> {
        let version =
            async || self.version_of(kept).await?.ok_or_else(|| Code::NotFound.because("the function is gone"));
        let before = version().await?;
        let slot = kept.slot(&before.record.settings, before.record.settings.timeout().max(MIN_QUEUE_TIMEOUT)).await?;
        let visit = kept.enter().await?;
        // It may have been upgraded meanwhile.
        Ok((Lease::of_kept(visit.sandbox.clone(), visit.start, None, (visit, slot)), version().await?))
    }
}
