//! This module finds out why a request or a command failed, by combining what the guest knows with what the host sees.

use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::Instant;

use super::Sandbox;
use super::end_reason::{EXIT_NOTICE_DELAY, EndReason};
use super::hint::FailureHint;
use super::task::{ProcessReport, TaskMessage};

/// This many processes can keep a guest from answering, although no limit is reached.
const OVERLOADING_PROCESSES: u64 = 64;
/// How long to wait for a dead sandbox's task to publish why the sandbox ended.
const END_REASON_TIMEOUT: Duration = EXIT_NOTICE_DELAY.saturating_mul(8);

impl Sandbox {
    /// Returns the best explanation of a failure that the caller saw as `symptom`. If the sandbox is ending, that is
    /// the reason for its end. Otherwise it is `symptom`, followed by any limit that the sandbox has reached.
    pub async fn explain_failure(&self, symptom: &str) -> String {
        let symptom_with_hint = async {
            tokio::time::sleep(EXIT_NOTICE_DELAY).await;
            let hint = self.hint().await;
            // Asking for a hint fails at once if the sandbox has just died, and its task is then about to say why.
            if !self.is_alive() {
                tokio::time::sleep(END_REASON_TIMEOUT).await;
            }
            format!("{symptom}{hint}")
        };
        let mut phases = self.watch_phases();
        tokio::select! {
            biased;
            reason = phases.ended() => reason.to_string(),
            explanation = symptom_with_hint => explanation,
        }
    }

    /// Returns a likely cause of a failure that the program did not explain.
    pub(crate) async fn hint(&self) -> FailureHint {
        let report = self.request_process_report();
        let guest_hint = FailureHint::from_guest(&self.link, &self.limits).await;
        let report = report.await.unwrap_or_default();
        match guest_hint {
            FailureHint::Exited(_) if report.has_recent_oom_kill => {
                FailureHint::OutOfMemory { bytes: self.limits.memory_bytes }
            }
            FailureHint::None if report.processes >= OVERLOADING_PROCESSES => {
                FailureHint::ManyProcesses { processes: report.processes }
            }
            FailureHint::None if self.recorder.is_flooded() => FailureHint::LogFlood,
            hint => hint,
        }
    }

    /// Returns whether one of the sandbox's processes has just been killed for lack of memory.
    pub async fn is_just_out_of_memory(&self) -> bool {
        // A guest with its own kernel kills its own processes, which the host cannot see.
        if self.host.runtime.has_own_kernel() {
            let hint = FailureHint::from_guest(&self.link, &self.limits).await;
            return matches!(hint, FailureHint::OutOfMemory { .. });
        }
        self.request_process_report().await.is_ok_and(|report| report.has_recent_oom_kill)
    }

    /// Has the task check the sandbox's limits now. If the sandbox ends for exceeding one, this returns the reason.
    pub(super) async fn ended_by_limit(&self) -> Option<EndReason> {
        let (passed, check) = oneshot::channel();
        self.send_to_task(TaskMessage::CheckLimits { asked_at: Instant::now(), passed });
        if check.await.is_ok() {
            return None;
        }
        let reason = self.watch_phases().ended().await;
        if reason.is_exceeded_limit() { Some(reason) } else { None }
    }

    fn request_process_report(&self) -> oneshot::Receiver<ProcessReport> {
        let (reply, report) = oneshot::channel();
        self.send_to_task(TaskMessage::ReportProcesses(reply));
        report
    }
}
