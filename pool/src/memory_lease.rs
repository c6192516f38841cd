//! This module counts a sandbox that is in no pool, such as a kept sandbox, against the host's memory budget and its
//! org's quota.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio::time::Instant;

use crate::budget::{ADMISSION_RETRY_INTERVAL, Consumer, Denial, QuotaCharge, ReclaimScope, Urgency, Usage};
use crate::host::Host;
use crate::sandbox::Sandbox;

/// How long to keep asking while the org is over its quota. Another of the org's sandboxes may be just starting or
/// answering a request, and can be reclaimed once it is idle.
const QUOTA_TIMEOUT: Duration = Duration::from_secs(3);

/// One sandbox's share of the host's memory. The sandbox counts against the budget until this is dropped.
pub struct MemoryLease {
    host: Arc<Host>,
    charge: QuotaCharge,
    state: Mutex<LeaseState>,
    reclaim_signal: Notify,
}

#[derive(Default)]
struct LeaseState {
    /// The memory that counts until `measured_bytes` is set.
    estimated_bytes: u64,
    measured_bytes: Option<watch::Receiver<u64>>,
    /// Whether the budget has granted the memory. Until then, the lease counts as nothing.
    is_admitted: bool,
    /// Since when the sandbox has been idle, or `None` while it is busy.
    idle_since: Option<Instant>,
    /// Whether the budget has asked for the memory back, and the holder has not refused.
    is_being_reclaimed: bool,
    is_waiting_for_memory: bool,
}

impl MemoryLease {
    /// Returns a lease for a sandbox that is already running, without asking the budget.
    pub fn admitted(host: &Arc<Host>, charge: QuotaCharge) -> Arc<Self> {
        Self::register(host, charge, LeaseState { is_admitted: true, ..LeaseState::default() })
    }

    /// Waits, with no timeout, until about `estimated_bytes` are free. Other sandboxes are reclaimed meanwhile. Returns
    /// `None` if the org's quota stays fully in use.
    pub async fn await_room(host: &Arc<Host>, charge: QuotaCharge, estimated_bytes: u64) -> Option<Arc<Self>> {
        let lease = Self::register(host, charge, LeaseState { estimated_bytes, ..LeaseState::default() });
        let reserve = || lease.state.lock().is_admitted = true;
        let mut time_over_quota = Duration::ZERO;
        while let Err(denial) = host.budget.admit(&*lease, Urgency::Urgent, reserve) {
            lease.state.lock().is_waiting_for_memory = denial == Denial::NoMemory;
            if denial == Denial::OverQuota {
                time_over_quota += ADMISSION_RETRY_INTERVAL;
            } else {
                time_over_quota = Duration::ZERO;
            }
            if time_over_quota > QUOTA_TIMEOUT {
                return None;
            }
            tokio::time::sleep(ADMISSION_RETRY_INTERVAL).await;
        }
        lease.state.lock().is_waiting_for_memory = false;
        Some(lease)
    }

    fn register(host: &Arc<Host>, charge: QuotaCharge, state: LeaseState) -> Arc<Self> {
        let state = Mutex::new(state);
        let lease = Arc::new(Self { host: host.clone(), charge, state, reclaim_signal: Notify::new() });
        host.budget.register(Arc::<Self>::downgrade(&lease));
        lease
    }

    /// Makes the lease count the measured memory of `sandbox` in place of the estimate. Each change in that memory
    /// makes the budget enforce the host's limit.
    pub fn measure(&self, sandbox: &Sandbox) {
        let mut measured_bytes = sandbox.watch_memory();
        self.state.lock().measured_bytes = Some(measured_bytes.clone());

        let host = self.host.clone();
        self.host.spawn(async move {
            while measured_bytes.changed().await.is_ok() {
                host.budget.enforce_limit();
            }
        });
    }

    /// Records since when the sandbox has been idle, or `None` while it is busy. The budget reclaims only idle
    /// sandboxes, and begins with the one that has been idle for longest.
    pub fn set_idle_since(&self, since: Option<Instant>) {
        let previous = std::mem::replace(&mut self.state.lock().idle_since, since);
        if previous.is_none() && since.is_some() {
            self.host.budget.enforce_limit_if_over();
        }
    }

    /// Returns when the host wants this memory back. The holder must then drop the lease, or call `refuse_reclaim`.
    pub async fn reclaim_requested(&self) {
        self.reclaim_signal.notified().await;
    }

    /// Keeps the memory after the host has asked for it. The sandbox counts as busy until the next `set_idle_since`.
    pub fn refuse_reclaim(&self) {
        let mut state = self.state.lock();
        state.is_being_reclaimed = false;
        state.idle_since = None;
    }
}

impl Consumer for MemoryLease {
    fn quota_charge(&self) -> QuotaCharge {
        self.charge.clone()
    }

    fn usage(&self) -> Usage {
        let state = self.state.lock();
        let bytes = match &state.measured_bytes {
            Some(measured_bytes) => *measured_bytes.borrow(),
            None => state.estimated_bytes,
        };
        Usage {
            sandboxes: u64::from(state.is_admitted),
            used_bytes: if state.is_admitted { bytes } else { 0 },
            bytes_per_sandbox: bytes,
            exiting: usize::from(state.is_being_reclaimed),
            has_inactive: state.idle_since.is_some() && !state.is_being_reclaimed,
            can_drain: false,
            is_waiting_for_memory: state.is_waiting_for_memory,
            last_request: state.idle_since.unwrap_or_else(Instant::now),
        }
    }

    fn reclaim(self: Arc<Self>, _scope: ReclaimScope) {
        self.state.lock().is_being_reclaimed = true;
        self.reclaim_signal.notify_one();
    }
}

impl Drop for MemoryLease {
    fn drop(&mut self) {
        // The budget may be dropping the last reference while it holds its lock, so a direct call could deadlock.
        let host = self.host.clone();
        self.host.spawn(async move { host.budget.enforce_limit() });
    }
}
