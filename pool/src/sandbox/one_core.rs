//! This module decides when a pooled sandbox is held to one core of the host.
//!
//! On gVisor, each system call wakes one thread and then another. A program that answers many quick calls spends much of
//! its time on those wake-ups, and they are cheaper within one core. But a program that makes one system call after
//! another is quicker on two cores, and so is one whose core is busy with other work. So each hold begins with a trial,
//! and is given up if the calls take longer than before.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The calls are judged over periods of at least this long.
const PERIOD: Duration = Duration::from_millis(500);
/// A sandbox that answers fewer calls a second is left alone.
const MIN_CALLS_PER_SECOND: f64 = 1000.0;
/// A trial fails if the mean time of a call has grown by more than this factor. Less than that may be noise.
const MAX_SLOWDOWN: f64 = 1.15;
/// A hold ends after this long, because the program or the host's other work may have changed since its trial.
const MAX_HOLD: Duration = Duration::from_secs(10);
/// The time from a failed trial to the next.
const RETRY_DELAY: Duration = Duration::from_secs(30);

/// The calls that a sandbox has answered in one period.
#[derive(Default)]
struct Calls {
    count: u32,
    total_time: Duration,
}

/// Collects the times of a sandbox's calls.
#[derive(Default)]
pub(super) struct CallMeter(Mutex<Calls>);

impl CallMeter {
    pub fn record(&self, took: Duration) {
        let mut calls = self.0.lock();
        calls.count = calls.count.saturating_add(1);
        calls.total_time = calls.total_time.saturating_add(took);
    }
}

/// Which cores a sandbox may run on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Cores {
    All,
    One,
}

/// A busy sandbox goes round these states. Too few calls end a trial or a hold at once.
///
/// ```text
/// Free -> Trial -> Held          -> Free
///               -> AwaitingRetry -> Free
/// ```
#[derive(Clone, Copy)]
enum State {
    Free,
    Trial { mean_before: Duration },
    Held { until: Instant },
    AwaitingRetry { until: Instant },
}

impl State {
    fn cores(self) -> Cores {
        match self {
            Self::Free | Self::AwaitingRetry { .. } => Cores::All,
            Self::Trial { .. } | Self::Held { .. } => Cores::One,
        }
    }
}

/// The decisions for one sandbox.
pub(super) struct OneCorePolicy {
    state: State,
    period_began_at: Instant,
}

impl OneCorePolicy {
    pub fn new(now: Instant) -> Self {
        Self { state: State::Free, period_began_at: now }
    }

    /// Judges the calls in `meter` if a period is over. Returns the sandbox's cores if they are to change.
    pub fn step(&mut self, meter: &CallMeter, now: Instant) -> Option<Cores> {
        let period = now - self.period_began_at;
        if period < PERIOD {
            return None;
        }
        self.period_began_at = now;
        let calls = std::mem::take(&mut *meter.0.lock());

        let cores_before = self.state.cores();
        let is_busy = f64::from(calls.count) / period.as_secs_f64() >= MIN_CALLS_PER_SECOND;
        let mean = calls.total_time.checked_div(calls.count).unwrap_or_default();
        self.state = match self.state {
            State::Trial { mean_before } if mean > mean_before.mul_f64(MAX_SLOWDOWN) => {
                State::AwaitingRetry { until: now + RETRY_DELAY }
            }
            State::AwaitingRetry { until } if now < until => self.state,
            _ if !is_busy => State::Free,
            State::Free => State::Trial { mean_before: mean },
            State::Trial { .. } => State::Held { until: now + MAX_HOLD },
            State::Held { until } if now < until => self.state,
            State::Held { .. } | State::AwaitingRetry { .. } => State::Free,
        };
        Some(self.state.cores()).filter(|&cores| cores != cores_before)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_micros(200);
    const SLOW: Duration = Duration::from_micros(300);

    /// Runs a program for some periods. `calls_in` gives the number and the time of its calls in a period, from that
    /// period's number and cores. Returns the cores that the program had in each period.
    fn simulate(periods: usize, calls_in: impl Fn(usize, Cores) -> (u32, Duration)) -> Vec<Cores> {
        let mut now = Instant::now();
        let mut policy = OneCorePolicy::new(now);
        let meter = CallMeter::default();
        let mut cores = Cores::All;
        let mut history = Vec::new();
        for period in 0..periods {
            history.push(cores);
            let (count, took) = calls_in(period, cores);
            (0..count).for_each(|_| meter.record(took));
            now += PERIOD;
            cores = policy.step(&meter, now).unwrap_or(cores);
        }
        history
    }

    fn periods_on_one_core(history: &[Cores]) -> usize {
        history.iter().filter(|&&cores| cores == Cores::One).count()
    }

    #[test]
    fn a_program_that_gains_is_held_nearly_all_the_time() {
        let history = simulate(200, |_, cores| (2000, if cores == Cores::One { QUICK } else { SLOW }));
        assert!(periods_on_one_core(&history) >= 190, "{history:?}");
    }

    #[test]
    fn a_program_that_loses_is_tried_only_twice_a_minute() {
        let history = simulate(120, |_, cores| (2000, if cores == Cores::One { SLOW } else { QUICK }));
        assert_eq!(periods_on_one_core(&history), 2);
    }

    #[test]
    fn a_trial_that_leaves_few_calls_is_not_repeated_at_once() {
        let history = simulate(20, |_, cores| if cores == Cores::One { (400, SLOW) } else { (600, QUICK) });
        assert_eq!(periods_on_one_core(&history), 1);
    }

    #[test]
    fn a_quiet_moment_does_not_bring_the_next_trial_forward() {
        let history = simulate(40, |period, cores| {
            let count = if period % 4 == 3 { 0 } else { 2000 };
            (count, if cores == Cores::One { SLOW } else { QUICK })
        });
        assert_eq!(periods_on_one_core(&history), 1);
    }

    #[test]
    fn a_program_with_few_calls_is_never_held() {
        assert_eq!(periods_on_one_core(&simulate(20, |_, _| (400, QUICK))), 0);
    }

    #[test]
    fn a_hold_ends_with_the_calls() {
        let history = simulate(6, |period, _| (if period < 4 { 2000 } else { 0 }, QUICK));
        assert_eq!(history[4..], [Cores::One, Cores::All]);
    }

    #[test]
    fn a_program_that_begins_to_lose_is_released() {
        let has_become_slow = |period, cores| period >= 5 && cores == Cores::One;
        let history = simulate(60, |period, cores| (2000, if has_become_slow(period, cores) { SLOW } else { QUICK }));
        assert_eq!(periods_on_one_core(&history[25..]), 0);
    }
}
