//! This module decides how late a sandbox's timers may fire.
//!
//! gVisor wakes over a thousand times a second while its program does little, and release 20240729 does so even while
//! its program does nothing. That takes 2 to 4% of a core, so fifty such sandboxes would leave a small host no CPU for
//! starts or for the server itself. A nearly idle sandbox therefore wakes less often while the host is saturated.

use std::time::Duration;

use tokio::time::Instant;

/// This is Linux's default.
pub(super) const USUAL_SLACK: Duration = Duration::from_micros(50);
const IDLE_SLACK: Duration = Duration::from_millis(10);
/// A sandbox counts as idle if it gets less than one part in this many of a core. A busy one that gets so little loses
/// nothing by that, because it waits as long for the CPU.
const IDLE_CPU_DIVISOR: u32 = 10;

/// The CPU time that a sandbox had used at some moment.
#[derive(Clone, Copy)]
pub(super) struct CpuReading {
    pub at: Instant,
    pub used: Duration,
}

/// The decisions for one sandbox.
#[derive(Default)]
pub(super) struct SlackPolicy {
    /// The previous reading, if the host was saturated at the last step.
    previous: Option<CpuReading>,
}

impl SlackPolicy {
    /// Returns the slack that the sandbox should have. Give a `reading` only while the host is saturated.
    pub fn step(&mut self, reading: Option<CpuReading>) -> Duration {
        let previous = std::mem::replace(&mut self.previous, reading);
        let Some((before, now)) = previous.zip(reading) else { return USUAL_SLACK };
        let is_idle = now.used.saturating_sub(before.used) < (now.at - before.at) / IDLE_CPU_DIVISOR;
        if is_idle { IDLE_SLACK } else { USUAL_SLACK }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes one step a second, and returns the slacks. Each item is the milliseconds of CPU that the sandbox has used
    /// so far, or `None` if the host is not saturated.
    fn slacks(used_millis: &[Option<u64>]) -> Vec<Duration> {
        let mut policy = SlackPolicy::default();
        let mut at = Instant::now();
        let step = |millis: &Option<u64>| {
            at += Duration::from_secs(1);
            policy.step(millis.map(|millis| CpuReading { at, used: Duration::from_millis(millis) }))
        };
        used_millis.iter().map(step).collect()
    }

    #[test]
    fn an_idle_sandbox_has_more_slack_only_while_the_host_is_saturated() {
        assert_eq!(slacks(&[None, Some(0), Some(30), None]), [USUAL_SLACK, USUAL_SLACK, IDLE_SLACK, USUAL_SLACK]);
    }

    #[test]
    fn a_busy_sandbox_keeps_its_usual_slack() {
        assert_eq!(slacks(&[Some(0), Some(200), Some(400)]), [USUAL_SLACK; 3]);
    }

    #[test]
    fn a_sandbox_that_begins_to_work_gets_its_usual_slack_back() {
        assert_eq!(slacks(&[Some(0), Some(30), Some(230)]), [USUAL_SLACK, IDLE_SLACK, USUAL_SLACK]);
    }
}
