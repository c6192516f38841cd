//! This module decides how late a sandbox's timers may fire.
//!
//! An older gVisor wakes over a thousand times a second even if its program is idle, which takes 2 to 4% of a core. Fifty
//! such sandboxes would leave a small host no CPU for starts, or for the server itself. So a nearly idle sandbox wakes
//! less often while the host is overloaded. Its timers would then be late in any case.

use std::time::Duration;

use tokio::time::Instant;

/// This is Linux's default.
pub(super) const USUAL_SLACK: Duration = Duration::from_micros(50);
const IDLE_SLACK: Duration = Duration::from_millis(10);
/// A sandbox is idle if it uses less than one part in this many of a core.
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
    has_idle_slack: bool,
    /// The previous reading, if the host was overloaded at the last step.
    previous: Option<CpuReading>,
}

impl SlackPolicy {
    /// Returns the sandbox's slack if it is to change. Give a `reading` only while the host is overloaded.
    pub fn step(&mut self, reading: Option<CpuReading>) -> Option<Duration> {
        let is_idle = match (std::mem::replace(&mut self.previous, reading), reading) {
            (Some(before), Some(now)) => now.used.saturating_sub(before.used) < (now.at - before.at) / IDLE_CPU_DIVISOR,
            _ => false,
        };
        if is_idle == self.has_idle_slack {
            return None;
        }
        self.has_idle_slack = is_idle;
        Some(if is_idle { IDLE_SLACK } else { USUAL_SLACK })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Takes one step a second, and returns the changes. Each item is the milliseconds of CPU that the sandbox has used
    /// so far, or `None` if the host is not overloaded.
    fn changes(used_millis: &[Option<u64>]) -> Vec<Option<Duration>> {
        let mut policy = SlackPolicy::default();
        let mut at = Instant::now();
        let step = |millis: &Option<u64>| {
            at += Duration::from_secs(1);
            policy.step(millis.map(|millis| CpuReading { at, used: Duration::from_millis(millis) }))
        };
        used_millis.iter().map(step).collect()
    }

    #[test]
    fn an_idle_sandbox_has_more_slack_only_during_an_overload() {
        let expected = [None, None, Some(IDLE_SLACK), None, Some(USUAL_SLACK)];
        assert_eq!(changes(&[None, Some(0), Some(30), Some(40), None]), expected);
    }

    #[test]
    fn a_busy_sandbox_keeps_its_usual_slack() {
        assert_eq!(changes(&[Some(0), Some(200), Some(400)]), [None; 3]);
    }

    #[test]
    fn a_sandbox_that_begins_to_work_gets_its_usual_slack_back() {
        assert_eq!(changes(&[Some(0), Some(30), Some(230)]), [None, Some(IDLE_SLACK), Some(USUAL_SLACK)]);
    }
}
