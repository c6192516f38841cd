//! This module tells whether the host is saturated: its CPU is full, and it has many running sandboxes for each core.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// With fewer running sandboxes for each core, it is their work that fills the CPU, and not their number.
const MIN_SANDBOXES_PER_CORE: usize = 4;
/// The CPU is sampled over at least this long. The kernel counts idle time in steps of 10 ms.
const MIN_SAMPLE_TIME: Duration = Duration::from_millis(250);
/// The CPU is full if less than one part in this many of it is idle.
const IDLE_DIVISOR: u32 = 10;
/// A host counts as saturated for this long after each sample that shows it. Sandboxes wake less often meanwhile, which
/// frees some CPU, and must not end that state at once.
const SATURATION_TIME: Duration = Duration::from_secs(5);

/// Counts a sandbox as running until this is dropped.
pub(crate) struct Running {
    _reference: Arc<()>,
}

pub(crate) struct HostLoad {
    cores: usize,
    /// Each [`Running`] has a reference to this.
    running: Arc<()>,
    samples: Mutex<Samples>,
}

#[derive(Default)]
struct Samples {
    /// When the cores' idle time was last read, and what it was.
    latest: Option<(Instant, Duration)>,
    saturated_until: Option<Instant>,
}

impl HostLoad {
    pub fn new(cores: usize) -> Self {
        Self { cores, running: Arc::default(), samples: Mutex::default() }
    }

    pub fn count_running(&self) -> Running {
        Running { _reference: self.running.clone() }
    }

    /// Samples the CPU if that is due. `idle_time` returns for how long the cores have been idle in all.
    pub fn is_saturated(&self, now: Instant, idle_time: impl FnOnce() -> Duration) -> bool {
        let running_count = Arc::strong_count(&self.running) - 1;
        let mut samples = self.samples.lock();
        if running_count < MIN_SANDBOXES_PER_CORE * self.cores {
            samples.latest = None;
        } else if samples.latest.is_none_or(|(read_at, _)| now - read_at >= MIN_SAMPLE_TIME) {
            let idle = idle_time();
            if let Some((read_at, idle_before)) = samples.latest.replace((now, idle))
                && idle.saturating_sub(idle_before) < (now - read_at) * self.cores as u32 / IDLE_DIVISOR
            {
                samples.saturated_until = Some(now + SATURATION_TIME);
            }
        }
        samples.saturated_until.is_some_and(|until| now < until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Samples a host with one core once a second. Each item is the milliseconds for which it has been idle so far.
    fn is_saturated_at_each(sandboxes: usize, idle_millis: &[u64]) -> Vec<bool> {
        let load = HostLoad::new(1);
        let _running: Vec<_> = (0..sandboxes).map(|_| load.count_running()).collect();
        let mut now = Instant::now();
        let sample = |&millis: &u64| {
            now += Duration::from_secs(1);
            load.is_saturated(now, || Duration::from_millis(millis))
        };
        idle_millis.iter().map(sample).collect()
    }

    #[test]
    fn many_sandboxes_saturate_a_host_only_once_the_cpu_is_full() {
        assert_eq!(is_saturated_at_each(MIN_SANDBOXES_PER_CORE, &[0, 200, 250]), [false, false, true]);
    }

    #[test]
    fn a_few_sandboxes_that_fill_the_cpu_do_not_saturate_a_host() {
        assert_eq!(is_saturated_at_each(MIN_SANDBOXES_PER_CORE - 1, &[0, 0, 0]), [false; 3]);
    }

    #[test]
    fn saturation_ends_5_seconds_after_the_cpu_was_full() {
        let history = is_saturated_at_each(MIN_SANDBOXES_PER_CORE, &[0, 0, 500, 1000, 1500, 2000, 2500]);
        assert_eq!(history[5..], [true, false]);
    }
}
