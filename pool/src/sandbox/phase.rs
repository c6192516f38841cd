//! This module has the phases of a sandbox's life, which the sandbox's task publishes for others to wait on.
//!
//! ```text
//! Starting ──▶ Live (running ⇄ frozen) ──▶ Ended ──▶ Gone
//! ```
//!
//! A sandbox whose start fails skips `Live`, and also skips `Ended` if there is nothing to clean up.

use hearth_runtime::{CpuMeter, Liveness, SocketFolder};
use tokio::sync::watch;

use super::end_reason::EndReason;

#[derive(Clone)]
pub(super) enum Phase {
    Starting,
    /// The guest is connected.
    Live {
        /// This asks the kernel whether the sandbox's process is still alive.
        liveness: Liveness,
        cpu_meter: Box<CpuMeter>,
        socket_folder: Option<SocketFolder>,
    },
    /// The sandbox serves nothing more, and is being cleaned up.
    Ended(EndReason),
    /// The clean-up is over.
    Gone(EndReason),
}

impl Phase {
    fn end_reason(&self) -> Option<&EndReason> {
        match self {
            Self::Ended(reason) | Self::Gone(reason) => Some(reason),
            Self::Starting | Self::Live { .. } => None,
        }
    }
}

/// An observer of one sandbox's phases. It does not keep the sandbox alive.
pub(crate) struct PhaseWatcher(watch::Receiver<Phase>);

impl PhaseWatcher {
    pub(super) fn new(phase: watch::Receiver<Phase>) -> Self {
        Self(phase)
    }

    /// Waits until the sandbox is live, or its start has failed.
    pub async fn started(&mut self) {
        let _ = self.0.wait_for(|phase| !matches!(phase, Phase::Starting)).await;
    }

    /// Waits until the sandbox has ended, and returns why it did.
    pub async fn ended(&mut self) -> EndReason {
        let phase = self.0.wait_for(|phase| phase.end_reason().is_some()).await.ok();
        phase.and_then(|phase| phase.end_reason().cloned()).unwrap_or_else(task_failed)
    }

    /// Returns why the sandbox has ended, or `None` if it has not.
    pub fn end_reason(&self) -> Option<EndReason> {
        let phase = self.0.borrow();
        let is_task_gone = self.0.has_changed().is_err();
        match phase.end_reason() {
            Some(reason) => Some(reason.clone()),
            None if is_task_gone => Some(task_failed()),
            None => None,
        }
    }

    /// Waits until the sandbox has been cleaned up.
    pub async fn gone(&mut self) {
        let _ = self.0.wait_for(|phase| matches!(phase, Phase::Gone(_))).await;
    }
}

/// Returns the reason to report when the sandbox's task has stopped without publishing an end, as after a panic.
fn task_failed() -> EndReason {
    EndReason::Lost("its task failed".into())
}
