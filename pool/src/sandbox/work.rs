//! This module finds out whether a sandbox is working between requests, and lets its processes end in good order.

use std::sync::Arc;
use std::time::Duration;

use hearth_link::message::{Request, Usage};
use tokio::time::timeout;

use super::Sandbox;
use super::task::TaskMessage;

/// How long a sandbox's processes get to end after `SIGTERM`.
pub const TERMINATION_GRACE: Duration = Duration::from_secs(10);

/// The first probe after a request is short, because a decision may be waiting for it.
const FIRST_PROBE_WINDOW: Duration = Duration::from_millis(100);
const PROBE_WINDOW: Duration = Duration::from_secs(1);
/// A guest that is this late with its answer is taken to be busy.
const PROBE_TIMEOUT: Duration = Duration::from_secs(5);
/// A sandbox works if it uses one part in this many of a core. A server that merely polls uses less.
const MIN_CPU_DIVISOR: u32 = 10;
/// CPU time is counted in steps of 10 ms, so less than this says nothing.
const MIN_CPU_TIME: Duration = Duration::from_millis(30);

/// What is known of a sandbox's own work since its last request.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Work {
    /// No probe has ended yet.
    Unknown,
    /// During the last probe, the sandbox used the CPU or had an outgoing request in flight.
    Working,
    Quiet,
}

impl Sandbox {
    /// Watches a running sandbox for a moment, and returns whether it works. `known` is the last such result.
    pub async fn probe_work(&self, known: Work) -> Work {
        self.close_expired_connections();
        let window = if known == Work::Unknown { FIRST_PROBE_WINDOW } else { PROBE_WINDOW };
        let outbound = || self.connections.get().map(|connections| connections.activity()).unwrap_or_default();
        let before = outbound();
        let uses_cpu = self.uses_cpu(window).await;
        let after = outbound();
        let has_outbound = before.has_request_in_flight || after.has_request_in_flight || before != after;
        if uses_cpu || has_outbound { Work::Working } else { Work::Quiet }
    }

    async fn uses_cpu(&self, window: Duration) -> bool {
        if !self.has_old_guest() {
            match timeout(window + PROBE_TIMEOUT, self.ask::<Duration>(&Request::MeasureCpu(window))).await {
                Ok(Ok(used)) => return used >= MIN_CPU_TIME.max(window / MIN_CPU_DIVISOR),
                Ok(Err(_)) => {}
                Err(_) => return true,
            }
        }
        // A probe must take its time even without an answer, because the next one follows at once.
        tokio::time::sleep(window).await;
        false
    }

    /// Returns the CPU time that the host has spent on the sandbox. Unlike [`Self::usage`], this does not wake the guest.
    pub fn cpu_time_on_host(&self) -> Duration {
        self.cpu_meter().map(|meter| meter.used()).unwrap_or_default()
    }

    /// Returns the host's memory that the sandbox held when it was last measured.
    pub fn memory_bytes(&self) -> u64 {
        *self.memory_bytes.borrow()
    }

    /// Asks the guest what the user's processes have used. Returns `None` if it is too old or too busy to answer.
    pub async fn usage(&self) -> Option<Usage> {
        timeout(PROBE_WINDOW, self.ask(&Request::Usage)).await.ok()?.ok()
    }

    /// Sends `SIGTERM` to the sandbox's processes, and destroys the sandbox once they have ended. If that takes longer
    /// than [`TERMINATION_GRACE`], `on_overdue` is called first. This returns without waiting.
    pub(crate) fn terminate(self: &Arc<Self>, on_overdue: impl FnOnce() + Send + 'static) {
        self.send_to_task(TaskMessage::OutliveProgram);
        self.thaw();
        let sandbox = self.clone();
        self.host.spawn(async move {
            if timeout(TERMINATION_GRACE, sandbox.ask::<()>(&Request::Terminate)).await.is_err() {
                on_overdue();
            }
            sandbox.retire();
        });
    }
}
