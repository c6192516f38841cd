//! This module is the part of a kept sandbox's task that kills a greedy process before the host's kernel would.
//!
//! On gVisor, the host's kernel sees the sandbox's memory as mostly that of gVisor's own kernel, and killing that loses
//! everything. So a kept sandbox gets headroom above its `memory`, at which it stalls instead of being killed. Once its
//! programs have more than `memory`, the guest is told to kill the largest of them.
//!
//! A process cannot be killed in the middle of a system call, and one call can fill 2 GiB. The sandbox may therefore
//! overrun its limit by that much for a moment. Only a few sandboxes of a host may do so at once. The guest halts all
//! processes meanwhile, so that the greedy one runs nothing more after that call.
//!
//! On cgroup v1, a sandbox that stalls is also refused memory in its system calls, which gVisor's kernel may not survive.
//! There, the memory is checked so often that the headroom is raised before the sandbox has filled it.

use std::time::Duration;

use futures_util::FutureExt;
use hearth_link::message::Request;
use hearth_runtime::{Breach, Instance};
use tokio::time::{Instant, sleep, timeout};

use super::SandboxTask;
use crate::sandbox::end_reason::EndReason;
use crate::sandbox::guest;

/// What gVisor's own kernel may use beyond the sandbox's `memory`.
pub(super) const KERNEL_BYTES: u64 = 192 << 20;
/// The sandbox stalls this far above its `memory`.
const HEADROOM_BYTES: u64 = 256 << 20;
/// The headroom during an overrun, a capture or a wake.
pub(super) const OVERRUN_BYTES: u64 = HEADROOM_BYTES + (2 << 30);
/// The cores that a sandbox gets beyond its `cpus` during an overrun. A long system call uses up the sandbox's CPU time,
/// so the guest would otherwise get to run only once that call was over.
const OVERRUN_CPUS: f64 = 1.0;
/// How long a capture or a wake raises the headroom. The pages that those write to files count as the sandbox's memory,
/// so a lower limit would make the sandbox wait for the disk.
pub(super) const IMAGE_HEADROOM_TIME: Duration = Duration::from_secs(15);
/// A sandbox that is still over its limit after this long is ended.
const OVERRUN_TIMEOUT: Duration = Duration::from_secs(30);
/// gVisor frees memory a moment after its process has ended. Memory that does not shrink for this long is in use.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(2);
/// A sandbox is taken to grow no faster than this.
const MAX_BYTES_PER_SECOND: f64 = (6u64 << 30) as f64;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A smaller change in memory is noise.
const MIN_CHANGE_BYTES: u64 = 8 << 20;

impl SandboxTask {
    /// Gives the sandbox its usual headroom, if that is due. This fails while the sandbox uses more, and is then tried at
    /// each check.
    async fn set_usual_headroom(&mut self, instance: &dyn Instance) {
        let stall_at = self.runtime_spec.limits.memory_bytes + HEADROOM_BYTES;
        let is_due = self.usual_headroom_at.is_some_and(|due_at| due_at <= Instant::now());
        if is_due && instance.stall_at(stall_at).await.is_ok() {
            self.usual_headroom_at = None;
        }
    }

    /// Gives the sandbox room for an overrun, a capture or a wake, for at least `duration`.
    pub(super) async fn raise_headroom(&mut self, instance: &dyn Instance, duration: Duration) {
        if self.kills_greedy_processes {
            self.usual_headroom_at = Some(Instant::now() + duration);
            let _ = instance.stall_at(self.runtime_spec.limits.memory_bytes + OVERRUN_BYTES).await;
        }
    }

    /// Puts off the next check of the memory for as short a time as there ever is between two.
    pub(super) fn postpone_memory_check(&mut self) {
        self.next_memory_check = self.next_memory_check.map(|due_at| due_at.max(Instant::now() + POLL_INTERVAL));
    }

    /// Has processes killed until the sandbox is within its `memory`. Fails if the sandbox must end instead.
    pub(super) async fn kill_greedy_processes(&mut self, instance: &dyn Instance) -> Result<(), EndReason> {
        if !self.kills_greedy_processes {
            return Ok(());
        }
        let used_bytes = instance.memory_bytes();
        if !instance.survives_stalls() {
            let free_bytes = (self.runtime_spec.limits.memory_bytes + HEADROOM_BYTES).saturating_sub(used_bytes);
            let time_to_fill = Duration::from_secs_f64(free_bytes as f64 / MAX_BYTES_PER_SECOND);
            self.next_memory_check = Some(Instant::now() + time_to_fill.max(POLL_INTERVAL));
        }
        if self.is_over_limit(instance, used_bytes) {
            self.end_overrun(instance).await?;
        }
        self.set_usual_headroom(instance).await;
        Ok(())
    }

    /// Waits for the sandbox's turn to overrun its limit, and then has processes killed. An error ends the sandbox, so
    /// the raised limits are then left as they are.
    async fn end_overrun(&mut self, instance: &dyn Instance) -> Result<(), EndReason> {
        let lost = |error: hearth_runtime::Error| EndReason::Lost(error.to_string());
        let host = self.host.clone();
        let org = self.runtime_spec.identity.org.clone();
        let mut turn = std::pin::pin!(host.overruns.acquire(&org));
        let _permit = match (&mut turn).now_or_never() {
            Some(permit) => permit,
            None => {
                // The freeze keeps the sandbox from growing while it waits.
                instance.freeze().await.map_err(lost)?;
                turn.await
            }
        };
        let cpus = self.runtime_spec.limits.cpus;
        self.raise_headroom(instance, Duration::ZERO).await;
        instance.raise_cpu_limit(cpus + OVERRUN_CPUS).map_err(lost)?;
        instance.thaw().await.map_err(lost)?;

        let began_at = Instant::now();
        let has_recovered = tokio::select! {
            outcome = timeout(OVERRUN_TIMEOUT, self.kill_until_within_limit(instance)) => outcome == Ok(true),
            () = instance.died() => false,
        };
        // The process's end is asked about only now, however long its memory took to be freed.
        if self.last_oom_kill_at > Some(began_at) {
            self.last_oom_kill_at = Some(Instant::now());
        }
        if !has_recovered {
            self.peak_processes = self.peak_processes.max(instance.processes());
            return Err(self.reason_for_breach(Breach::Memory));
        }
        instance.limit_cpu(cpus).map_err(lost)
    }

    /// Returns whether the sandbox has too much memory, given that it has `total` bytes in all.
    fn is_over_limit(&self, instance: &dyn Instance, total: u64) -> bool {
        let limit = self.runtime_spec.limits.memory_bytes;
        total > limit + KERNEL_BYTES || (total > limit && instance.program_memory_bytes() > limit)
    }

    /// Returns false if the sandbox is still over its limit and has no process left to kill.
    async fn kill_until_within_limit(&mut self, instance: &dyn Instance) -> bool {
        // The greedy process may have ended by itself already. So only one that is plainly too large is killed at once.
        let plainly_too_large = self.runtime_spec.limits.memory_bytes;
        self.kill_largest(plainly_too_large).await;
        while self.stays_over_limit(instance).await {
            let any_size = 0;
            if !self.kill_largest(any_size).await {
                return false;
            }
        }
        true
    }

    /// Waits while the sandbox's memory shrinks. Returns whether it stops shrinking, or grows, above the limit.
    async fn stays_over_limit(&self, instance: &dyn Instance) -> bool {
        let mut lowest = instance.memory_bytes();
        let mut shrank_at = Instant::now();
        while let bytes = instance.memory_bytes()
            && self.is_over_limit(instance, bytes)
        {
            if bytes + MIN_CHANGE_BYTES < lowest {
                lowest = bytes;
                shrank_at = Instant::now();
            } else if bytes > lowest + MIN_CHANGE_BYTES || shrank_at.elapsed() > RELEASE_TIMEOUT {
                return true;
            }
            sleep(POLL_INTERVAL).await;
        }
        false
    }

    /// Returns whether the guest has killed a process, which must have had at least `min_bytes`.
    async fn kill_largest(&mut self, min_bytes: u64) -> bool {
        let has_killed = guest::ask(&self.channels.link, &Request::KillLargest { min_bytes }).await.unwrap_or(false);
        if has_killed {
            self.last_oom_kill_at = Some(Instant::now());
        }
        has_killed
    }
}
