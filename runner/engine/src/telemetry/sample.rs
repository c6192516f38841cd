//! What happened to one function during one step of its [history](crate::history).

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_pool::StartKind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The counts of one step. This is stored as JSON, so a new field needs a default.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Sample {
    /// The function's responses, by their `Hearth-Start`.
    pub starts: BTreeMap<String, u64>,
    /// How many of those had a 5xx status.
    pub server_errors: u64,
    /// The calls that Hearth answered with an error of its own.
    pub errors: u64,
    /// The function's responses, by their latency in microseconds. Rounding to two significant digits leaves at most
    /// 90 keys for each power of ten.
    pub latencies: BTreeMap<u64, u64>,
    pub pool: PoolSize,
}

/// The sandboxes of a function's pools, and the requests that wait for one.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct PoolSize {
    pub warm: usize,
    pub busy: usize,
    pub live: usize,
    pub queued: usize,
}

impl PoolSize {
    fn combine(self, other: Self, operation: fn(usize, usize) -> usize) -> Self {
        Self {
            warm: operation(self.warm, other.warm),
            busy: operation(self.busy, other.busy),
            live: operation(self.live, other.live),
            queued: operation(self.queued, other.queued),
        }
    }
}

impl Sample {
    pub fn count_response(&mut self, start: StartKind, status: u16, latency: Duration) {
        // Every call passes here, and looking the name up first saves an allocation.
        match self.starts.get_mut(start.as_str()) {
            Some(count) => *count += 1,
            None => drop(self.starts.insert(start.as_str().into(), 1)),
        }
        self.server_errors += u64::from(status >= 500);
        *self.latencies.entry(round_to_two_digits(latency.as_micros() as u64)).or_default() += 1;
    }

    /// Adds another host's sample of the same step.
    pub fn add_other_host(&mut self, other: &Self) {
        self.add_counts(other);
        self.pool = self.pool.combine(other.pool, usize::saturating_add);
    }

    /// Adds the sample of another step. The pool's sizes become the largest that were seen.
    pub fn add_other_step(&mut self, other: &Self) {
        self.add_counts(other);
        self.pool = self.pool.combine(other.pool, usize::max);
    }

    fn add_counts(&mut self, other: &Self) {
        for (start, count) in &other.starts {
            *self.starts.entry(start.clone()).or_default() += count;
        }
        for (&latency, count) in &other.latencies {
            *self.latencies.entry(latency).or_default() += count;
        }
        self.server_errors += other.server_errors;
        self.errors += other.errors;
    }

    /// Returns the latency within which `percent` of the responses came, or `None` if there were none.
    pub fn percentile(&self, percent: u64) -> Option<Duration> {
        let rank = (self.latencies.values().sum::<u64>() * percent).div_ceil(100);
        let mut seen = 0;
        for (&micros, count) in &self.latencies {
            seen += count;
            if seen >= rank {
                return Some(Duration::from_micros(micros));
            }
        }
        None
    }
}

fn round_to_two_digits(number: u64) -> u64 {
    let unit = 10_u64.pow(number.max(10).ilog10() - 1);
    (number + unit / 2) / unit * unit
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample_of(latencies_in_micros: impl IntoIterator<Item = u64>) -> Sample {
        let mut sample = Sample::default();
        for micros in latencies_in_micros {
            sample.count_response(StartKind::Warm, 200, Duration::from_micros(micros));
        }
        sample
    }

    #[test]
    fn a_percentile_is_a_measured_latency_to_two_digits() {
        let sample = sample_of([3_140; 98].into_iter().chain([317_000, 9_000_000]));
        assert_eq!(sample.percentile(50), Some(Duration::from_micros(3_100)));
        assert_eq!(sample.percentile(99), Some(Duration::from_millis(320)));
    }

    #[test]
    fn a_sample_stays_small_whatever_the_latencies() {
        assert_eq!(sample_of(1_000..10_000).latencies.len(), 91);
    }

    #[test]
    fn pools_add_up_over_hosts_but_not_over_time() {
        let one = Sample { pool: PoolSize { warm: 2, ..PoolSize::default() }, ..Sample::default() };
        let mut sum = one.clone();
        sum.add_other_step(&one);
        assert_eq!(sum.pool.warm, 2);
        sum.add_other_host(&one);
        assert_eq!(sum.pool.warm, 4);
    }

    /// Users' databases hold such samples, so this text never changes.
    #[test]
    fn a_stored_sample_is_read() {
        let stored = r#"{"starts": {"warm": 1}, "server_errors": 0, "errors": 0, "latencies": {"3100": 1},
            "pool": {"warm": 0, "busy": 0, "live": 0, "queued": 0}}"#;
        assert_eq!(serde_json::from_str::<Sample>(stored).unwrap(), sample_of([3_100]));
    }
}
