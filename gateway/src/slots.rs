//! Limits on open connections. Each connection counts against its sandbox's limit, and against its org's share of the
//! host's limit.

use std::sync::Arc;

use hearth_fair::Permit;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::gateway::{MAX_CONNECTIONS, SandboxGateway};

/// The right to keep one connection open. Drop it when the connection closes.
pub(crate) struct Slot {
    _sandbox_permit: OwnedSemaphorePermit,
    _org_permit: Permit,
}

/// The limit that a new connection would exceed. The message is shown to the sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub(crate) enum LimitReached {
    #[error("the sandbox has {MAX_CONNECTIONS} connections open; close some")]
    SandboxConnections,
    #[error("the sandbox has {MAX_CONNECTIONS} requests' connections open; send fewer at once")]
    UpstreamConnections,
    #[error(
        "the org's sandboxes hold its whole share of the host's connections; close some, or ask the operator to \
         raise the server's limit on open files"
    )]
    OrgShare,
}

impl SandboxGateway {
    /// Takes a slot for a connection that the sandbox has opened.
    pub(crate) fn connection_slot(&self) -> Result<Slot, LimitReached> {
        self.take_slot(&self.connections, LimitReached::SandboxConnections)
    }

    /// Takes a slot for a connection that the gateway opens for the sandbox's HTTP requests.
    pub(crate) fn upstream_slot(&self) -> Result<Slot, LimitReached> {
        self.take_slot(&self.upstream_connections, LimitReached::UpstreamConnections)
    }

    fn take_slot(&self, sandbox_limit: &Arc<Semaphore>, when_full: LimitReached) -> Result<Slot, LimitReached> {
        let sandbox_permit = sandbox_limit.clone().try_acquire_owned().map_err(|_| when_full)?;
        let org_permit = self.shared.connections.try_acquire(self.tenant.org()).ok_or(LimitReached::OrgShare)?;
        Ok(Slot { _sandbox_permit: sandbox_permit, _org_permit: org_permit })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{SandboxOf, gateway};

    #[test]
    fn one_orgs_connections_leave_some_for_another_org() {
        let gateway = gateway(8);
        let greedy = gateway.for_sandbox(SandboxOf("greedy"));
        let held: Vec<_> = std::iter::from_fn(|| greedy.connection_slot().ok()).collect();

        assert_eq!(held.len(), 4);
        assert_eq!(gateway.for_sandbox(SandboxOf("greedy")).upstream_slot().err(), Some(LimitReached::OrgShare));
        assert!(gateway.for_sandbox(SandboxOf("other")).connection_slot().is_ok());
    }
}
