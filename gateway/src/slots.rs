//! The bounds on open connections: a sandbox's own, and its org's share of the host's.

use std::sync::Arc;

use hearth_fair::Permit;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Gate, MAX_CONNECTIONS};

/// Held for as long as a connection is open.
pub(crate) struct Slot {
    _of_sandbox: OwnedSemaphorePermit,
    _of_org: Permit,
}

impl Gate {
    /// For a connection that the sandbox has opened. The error is shown to the sandbox.
    pub(crate) fn connection_slot(&self) -> Result<Slot, String> {
        self.slot(&self.connections, "connections open; close some")
    }

    /// For a connection that the gateway opens for the sandbox's requests.
    pub(crate) fn upstream_slot(&self) -> Result<Slot, String> {
        self.slot(&self.upstreams, "requests' connections open; send fewer at once")
    }

    fn slot(&self, own: &Arc<Semaphore>, when_full: &str) -> Result<Slot, String> {
        let of_sandbox =
            own.clone().try_acquire_owned().map_err(|_| format!("the sandbox has {MAX_CONNECTIONS} {when_full}"))?;
        let of_org = self.gateway.connections.try_acquire(self.tenant.org()).ok_or(
            "the org's sandboxes hold its whole share of the host's connections; close some, or ask the operator to \
             raise the server's limit on open files",
        )?;
        Ok(Slot { _of_sandbox: of_sandbox, _of_org: of_org })
    }
}

#[cfg(test)]
mod tests {
    use crate::testing::{SandboxOf, gateway};

    #[test]
    fn one_orgs_connections_leave_some_for_another_org() {
        let gateway = gateway(8);
        let greedy = gateway.gate(SandboxOf("greedy"));
        let held = Vec::from_iter(std::iter::from_fn(|| greedy.connection_slot().ok()));
        assert_eq!(held.len(), 4);
        assert!(gateway.gate(SandboxOf("greedy")).upstream_slot().is_err());
        assert!(gateway.gate(SandboxOf("other")).connection_slot().is_ok());
    }
}
