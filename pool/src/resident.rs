//! A kept sandbox's part of the host's memory.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::budget::{ASK_EVERY, Refusal, Standing, Tenant};
use crate::{Claim, Host, Sandbox};

/// For a sandbox of the org's that is just starting, or just answering, to come to rest.
const QUOTA_TIMEOUT: Duration = Duration::from_secs(3);

/// It counts for as long as it is held.
pub struct MemoryLease {
    host: Arc<Host>,
    claim: Claim,
    state: Mutex<State>,
    squeezed: Notify,
}

struct State {
    estimate: u64,
    is_admitted: bool,
    meter: Option<watch::Receiver<u64>>,
    idle_since: Option<Instant>,
    is_leaving: bool,
    is_wanting: bool,
}

impl Tenant for MemoryLease {
    fn claim(&self) -> Claim {
        self.claim.clone()
    }

    fn standing(&self) -> Standing {
        let state = self.state.lock();
        let need = state.meter.as_ref().map_or(state.estimate, |meter| *meter.borrow());
        Standing {
            sandboxes: state.is_admitted.into(),
            used: if state.is_admitted { need } else { 0 },
            need,
            leaving: state.is_leaving.into(),
            has_resting: state.idle_since.is_some() && !state.is_leaving,
            can_drain: false,
            is_wanting: state.is_wanting,
            last_request: state.idle_since.unwrap_or_else(Instant::now),
        }
    }

    fn make_way(self: Arc<Self>, _: bool) {
        self.state.lock().is_leaving = true;
        self.squeezed.notify_one();
    }
}

impl MemoryLease {
    /// For a sandbox that is there already.
    pub fn admitted(host: &Arc<Host>, claim: Claim) -> Arc<Self> {
        Self::join(host, claim, 0, true)
    }

    /// Waits, without end, until about `estimate` bytes are free. Others make way meanwhile. `None` if its org's quota
    /// is all in use.
    pub async fn await_room(host: &Arc<Host>, claim: Claim, estimate: u64) -> Option<Arc<Self>> {
        let resident = Self::join(host, claim, estimate, false);
        let mut refusals = 0;
        while let Err(refusal) = host.budget.admit(&*resident, true, || resident.state.lock().is_admitted = true) {
            resident.state.lock().is_wanting = refusal == Refusal::NoMemory;
            refusals = if refusal == Refusal::OverQuota { refusals + 1 } else { 0 };
            if ASK_EVERY * refusals > QUOTA_TIMEOUT {
                return None;
            }
            tokio::time::sleep(ASK_EVERY).await;
        }
        resident.state.lock().is_wanting = false;
        Some(resident)
    }

    fn join(host: &Arc<Host>, claim: Claim, estimate: u64, is_admitted: bool) -> Arc<Self> {
        let state =
            State { estimate, is_admitted, meter: None, idle_since: None, is_leaving: false, is_wanting: false };
        let resident = Arc::new(Self { host: host.clone(), claim, state: Mutex::new(state), squeezed: Notify::new() });
        host.budget.join(Arc::<Self>::downgrade(&resident));
        resident
    }

    /// From now on, this sandbox's memory counts in place of the estimate.
    pub fn measure(&self, sandbox: &Sandbox) {
        let mut meter = sandbox.memory();
        let host = self.host.clone();
        self.state.lock().meter = Some(meter.clone());
        self.host.spawn(async move {
            while meter.changed().await.is_ok() {
                host.budget.relieve();
            }
        });
    }

    /// Only an idle one is asked to make way, and the one that has been so for longest goes first.
    pub fn set_idle_since(&self, since: Option<Instant>) {
        let was_busy = std::mem::replace(&mut self.state.lock().idle_since, since).is_none();
        if was_busy && since.is_some() {
            self.host.budget.relieve_if_over();
        }
    }

    /// Returns when the host wants this memory back. Answer by dropping this, or with `stay`.
    pub async fn squeezed(&self) {
        self.squeezed.notified().await;
    }

    pub fn stay(&self) {
        let mut state = self.state.lock();
        (state.is_leaving, state.idle_since) = (false, None);
    }
}

impl Drop for MemoryLease {
    fn drop(&mut self) {
        // The budget may be holding the last reference, under its lock.
        let host = self.host.clone();
        self.host.spawn(async move { host.budget.relieve() });
    }
}
