//! This module decides when a pooled sandbox is pinned to cores of the host. `core_plan` chooses the cores.
//!
//! On gVisor, each system call passes from a thread of the program to a thread of the sentry, and back. A program that
//! answers many quick calls spends most of its time on that, and more of it when Linux keeps moving those threads. But
//! a pinned sandbox cannot leave a core that is busy with other work. So a sandbox stays pinned only if its calls do not
//! become slower in a short trial, and the trial is repeated regularly.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// The calls are judged over periods of at least this long.
const PERIOD: Duration = Duration::from_millis(200);
/// A sandbox that answers fewer calls a second is left alone.
const MIN_CALLS_PER_SECOND: f64 = 500.0;
/// A change by less than this factor may be noise.
const NOISE: f64 = 1.15;
/// A sandbox is unpinned after this long, because the program or the host's other work may have changed since its trial.
const MAX_PINNED_TIME: Duration = Duration::from_secs(10);
/// The time from a failed trial to the next. It doubles with each failure in a row, up to `MAX_RETRY_DELAY`.
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(400);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(30);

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

/// How quickly a sandbox answered in one period.
#[derive(Clone, Copy)]
struct Speed {
    calls_per_second: f64,
    mean_time: Duration,
}

impl Speed {
    /// Calls also take longer when more callers have come. So a longer time counts only if the rate has not risen.
    fn is_worse_than(self, before: Self) -> bool {
        let takes_longer = self.mean_time > before.mean_time.mul_f64(NOISE);
        let has_more_calls = self.calls_per_second > before.calls_per_second * NOISE;
        takes_longer && !has_more_calls
    }
}

/// A busy sandbox goes round these states. Too few calls unpin it at once.
///
/// ```text
/// Free -> Trial -> Pinned        -> Free
///               -> AwaitingRetry -> Free
/// ```
#[derive(Clone, Copy)]
enum State {
    Free,
    Trial { before: Speed },
    Pinned { until: Instant },
    AwaitingRetry { until: Instant },
}

/// The decisions for one sandbox.
pub(super) struct PinningPolicy {
    state: State,
    period_began_at: Instant,
    retry_delay: Duration,
}

impl PinningPolicy {
    pub fn new(now: Instant) -> Self {
        Self { state: State::Free, period_began_at: now, retry_delay: FIRST_RETRY_DELAY }
    }

    pub fn should_pin(&self) -> bool {
        matches!(self.state, State::Trial { .. } | State::Pinned { .. })
    }

    /// Begins a new period after the sandbox was frozen. Failed trials still count.
    pub fn resume(&mut self, now: Instant) {
        self.period_began_at = now;
        if self.should_pin() {
            self.state = State::Free;
        }
    }

    /// Judges the calls in `meter`, if a period is over.
    pub fn step(&mut self, meter: &CallMeter, now: Instant) {
        let period = now - self.period_began_at;
        if period < PERIOD {
            return;
        }
        self.period_began_at = now;
        let calls = std::mem::take(&mut *meter.0.lock());
        let speed = Speed {
            calls_per_second: f64::from(calls.count) / period.as_secs_f64(),
            mean_time: calls.total_time.checked_div(calls.count).unwrap_or_default(),
        };

        self.state = match self.state {
            State::Trial { before } if speed.is_worse_than(before) => {
                let until = now + self.retry_delay;
                self.retry_delay = (2 * self.retry_delay).min(MAX_RETRY_DELAY);
                State::AwaitingRetry { until }
            }
            State::AwaitingRetry { until } if now < until => self.state,
            _ if speed.calls_per_second < MIN_CALLS_PER_SECOND => State::Free,
            State::Free => State::Trial { before: speed },
            State::Trial { .. } => {
                self.retry_delay = FIRST_RETRY_DELAY;
                State::Pinned { until: now + MAX_PINNED_TIME }
            }
            State::Pinned { until } if now < until => self.state,
            State::Pinned { .. } | State::AwaitingRetry { .. } => State::Free,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const QUICK: Duration = Duration::from_micros(200);
    const SLOW: Duration = Duration::from_micros(300);
    const PERIODS_IN_A_MINUTE: usize = 300;

    /// Runs a program for some periods. `calls_in` gives the number and the time of its calls in a period, from that
    /// period's number and whether the program is pinned. Returns whether it was pinned in each period.
    fn simulate(periods: usize, calls_in: impl Fn(usize, bool) -> (u32, Duration)) -> Vec<bool> {
        let mut now = Instant::now();
        let mut policy = PinningPolicy::new(now);
        let meter = CallMeter::default();
        let mut history = Vec::new();
        for period in 0..periods {
            history.push(policy.should_pin());
            let (count, took) = calls_in(period, policy.should_pin());
            (0..count).for_each(|_| meter.record(took));
            now += PERIOD;
            policy.step(&meter, now);
        }
        history
    }

    fn count_pinned(history: &[bool]) -> usize {
        history.iter().filter(|&&is_pinned| is_pinned).count()
    }

    #[test]
    fn a_program_that_gains_is_pinned_nearly_all_the_time() {
        let history = simulate(200, |_, is_pinned| (1000, if is_pinned { QUICK } else { SLOW }));
        assert!(count_pinned(&history) >= 195, "{history:?}");
    }

    #[test]
    fn a_program_that_always_loses_is_soon_tried_only_twice_a_minute() {
        let history = simulate(2 * PERIODS_IN_A_MINUTE, |_, is_pinned| (1000, if is_pinned { SLOW } else { QUICK }));
        assert_eq!(count_pinned(&history[PERIODS_IN_A_MINUTE..]), 2);
    }

    #[test]
    fn one_slow_moment_during_a_trial_costs_less_than_a_second() {
        let history = simulate(10, |period, _| (1000, if period == 1 { SLOW } else { QUICK }));
        assert_eq!(history[1..7], [true, false, false, false, true, true]);
    }

    #[test]
    fn more_callers_do_not_fail_a_trial() {
        let history = simulate(3, |period, _| if period == 0 { (500, QUICK) } else { (1000, SLOW) });
        assert_eq!(history, [false, true, true]);
    }

    #[test]
    fn a_trial_that_leaves_few_calls_is_not_repeated_at_once() {
        let history = simulate(5, |_, is_pinned| if is_pinned { (80, SLOW) } else { (120, QUICK) });
        assert_eq!(count_pinned(&history), 1);
    }

    #[test]
    fn a_quiet_moment_does_not_bring_the_next_trial_forward() {
        let history = simulate(2 * PERIODS_IN_A_MINUTE, |period, is_pinned| {
            let count = if period % 4 == 3 && !is_pinned { 0 } else { 1000 };
            (count, if is_pinned { SLOW } else { QUICK })
        });
        assert_eq!(count_pinned(&history[PERIODS_IN_A_MINUTE..]), 2);
    }

    #[test]
    fn a_freeze_does_not_bring_the_next_trial_forward() {
        let now = Instant::now();
        let mut policy = PinningPolicy::new(now);
        policy.state = State::AwaitingRetry { until: now + MAX_RETRY_DELAY };
        policy.resume(now);

        let meter = CallMeter::default();
        (0..1000).for_each(|_| meter.record(QUICK));
        policy.step(&meter, now + PERIOD);
        assert!(!policy.should_pin());
    }

    #[test]
    fn a_program_with_few_calls_is_never_pinned() {
        assert_eq!(count_pinned(&simulate(20, |_, _| (80, QUICK))), 0);
    }

    #[test]
    fn a_program_is_unpinned_when_its_calls_end() {
        let history = simulate(6, |period, _| (if period < 4 { 1000 } else { 0 }, QUICK));
        assert_eq!(history[4..], [true, false]);
    }

    #[test]
    fn a_program_that_begins_to_lose_is_unpinned() {
        let history = simulate(60, |period, is_pinned| (1000, if period >= 5 && is_pinned { SLOW } else { QUICK }));
        assert!(count_pinned(&history[53..]) <= 2, "{history:?}");
    }
}
