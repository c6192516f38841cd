//! This module is the part of a sandbox's task that measures the sandbox, and notices when it has exceeded a limit.

use std::time::Duration;

use hearth_runtime::{Breach, Instance};
use tokio::time::Instant;

use super::{ProcessReport, SandboxTask};
use crate::sandbox::end_reason::EndReason;

/// The smallest change in memory that is published. Each one makes the budget look at all of its consumers.
const MIN_MEMORY_CHANGE: u64 = 1 << 20;
/// How long after a kill for lack of memory a failure is blamed on that kill. gVisor reports a process that the host
/// has killed as having exited with code 1, so only the time connects the two.
const RECENT_OOM_KILL: Duration = Duration::from_secs(2);

impl SandboxTask {
    /// Publishes the sandbox's memory, and fails if the sandbox must end for exceeding a limit. This also enforces the
    /// limits that no cgroup does.
    pub(super) fn check_limits(&mut self, instance: &dyn Instance) -> Result<(), EndReason> {
        let memory_bytes = instance.memory_bytes();
        // An overrun is over in a moment, and must not make the budget take memory from other sandboxes.
        self.publish_memory(memory_bytes.min(self.runtime_spec.limits.memory_bytes + super::memory::KERNEL_BYTES));

        let mut breach = instance.breach();
        if self.is_kept && breach == Some(Breach::Memory) {
            // A kept sandbox survives the kill of a process. The kill is only noted, to explain the next failure.
            self.note_oom_kills(instance);
            breach = None;
        }
        let memory_limit = self.runtime_spec.limits.memory_bytes;
        let has_memory_cgroup = self.host.runtime.enforcement().memory;
        if breach.is_none() && !has_memory_cgroup && !self.kills_greedy_processes && memory_bytes > memory_limit {
            breach = Some(Breach::Memory);
        }

        // With a cgroup, processes are counted well before the limit, as the kernel may leave none to count afterwards.
        // Without one, counting is expensive, and can wait until the limit has been exceeded.
        let may_run_out = has_memory_cgroup && memory_bytes > memory_limit / 4;
        if breach.is_some() || may_run_out {
            self.peak_processes = self.peak_processes.max(instance.processes());
        }

        if let Some(breach) = breach {
            return Err(self.reason_for_breach(breach));
        }
        if self.disk.has_outgrown_share(|| instance.disk_bytes()) {
            return Err(EndReason::OutOfDiskShare);
        }
        Ok(())
    }

    pub(super) fn reason_for_breach(&self, breach: Breach) -> EndReason {
        match breach {
            Breach::Memory => {
                EndReason::OutOfMemory { limit: self.runtime_spec.limits.memory_bytes, processes: self.peak_processes }
            }
            Breach::Threads => EndReason::TooManyProcesses,
        }
    }

    /// Counts the sandbox's processes, and checks whether the host has just killed one for lack of memory.
    pub(super) fn report_processes(&mut self, instance: &dyn Instance) -> ProcessReport {
        let processes = instance.processes();
        self.note_oom_kills(instance);
        let has_recent_oom_kill = self.last_oom_kill_at.is_some_and(|at| at.elapsed() < RECENT_OOM_KILL);
        ProcessReport { processes, has_recent_oom_kill }
    }

    /// Records the time if the host has killed another process since the last call.
    fn note_oom_kills(&mut self, instance: &dyn Instance) {
        let oom_kills = instance.oom_kills();
        if oom_kills > self.oom_kills {
            self.oom_kills = oom_kills;
            self.last_oom_kill_at = Some(Instant::now());
        }
    }

    /// Publishes the sandbox's memory, unless it is within `MIN_MEMORY_CHANGE` of the published value.
    fn publish_memory(&self, bytes: u64) {
        self.channels.memory_bytes.send_if_modified(|published| {
            let is_worth_publishing = published.abs_diff(bytes) >= MIN_MEMORY_CHANGE;
            if is_worth_publishing {
                *published = bytes;
            }
            is_worth_publishing
        });
    }
}
