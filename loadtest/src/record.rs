//! Collects the outcomes of a run's requests, in memory that does not grow with their number.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::failure::{Failure, Outcome};
use crate::histogram::{self, Histogram};
use crate::report::{ErrorGroup, Group, Interval, Latency, PoolDepth, Run};

const MAX_INTERVALS: u32 = 300;
const MIN_INTERVAL: Duration = Duration::from_millis(250);
/// The most groups of one kind. The server chooses their names, so it could otherwise create any number of them.
const MAX_GROUPS: usize = 32;
/// The generator's lag causes a warning only if its p99 is above this, and above a tenth of the latency's p99.
const HARMLESS_LAG_MILLIS: f64 = 5.0;

/// The running totals of one run.
pub struct Recorder {
    /// The latencies of all requests, failed or not.
    pub latencies: Histogram,
    pub errors: u64,
    /// The delays between when requests were due and when the generator started them.
    lags: Histogram,
    /// The number of requests that had to wait because of `--max-in-flight`.
    pub held_back: u64,
    by_start: BTreeMap<String, Histogram>,
    by_error: BTreeMap<String, ErrorTotals>,
    /// The length of each interval of the timeline.
    pub interval: Duration,
    /// The totals of each interval, by its number. A request counts in the interval in which it was due.
    timeline: BTreeMap<u32, IntervalTotals>,
    pub pool_samples: Vec<PoolDepth>,
}

struct ErrorTotals {
    latencies: Histogram,
    first_detail: String,
}

struct IntervalTotals {
    latencies: Histogram,
    errors: u64,
}

impl Recorder {
    /// Creates a recorder for a run that is planned to last `duration`.
    pub fn new(duration: Duration) -> Self {
        Self {
            latencies: histogram::precise(),
            errors: 0,
            lags: histogram::coarse(),
            held_back: 0,
            by_start: BTreeMap::new(),
            by_error: BTreeMap::new(),
            interval: MIN_INTERVAL.max(duration / MAX_INTERVALS),
            timeline: BTreeMap::new(),
            pool_samples: Vec::new(),
        }
    }

    pub fn record_lag(&mut self, lag: Duration) {
        histogram::record(&mut self.lags, lag);
    }

    /// Records a finished request. `due` counts from the run's start.
    pub fn record_request(&mut self, due: Duration, latency: Duration, outcome: Outcome) {
        histogram::record(&mut self.latencies, latency);

        let number = due.div_duration_f64(self.interval) as u32;
        let interval =
            self.timeline.entry(number).or_insert_with(|| IntervalTotals { latencies: histogram::coarse(), errors: 0 });
        histogram::record(&mut interval.latencies, latency);

        match outcome {
            Ok(None) => {}
            Ok(Some(start)) => histogram::record(group(&mut self.by_start, start, histogram::precise), latency),
            Err(Failure { code, detail }) => {
                self.errors += 1;
                interval.errors += 1;
                let create = || ErrorTotals { latencies: histogram::precise(), first_detail: detail };
                histogram::record(&mut group(&mut self.by_error, code, create).latencies, latency);
            }
        }
    }

    /// Returns the run's results. It has no target yet, and its thresholds have not been checked.
    pub fn finish(&self, name: &str, load: String, elapsed: Duration) -> Run {
        let error_group = |totals: &ErrorTotals| ErrorGroup {
            group: Group::of(&totals.latencies),
            example: totals.first_detail.clone(),
        };
        let timeline = self.timeline.iter().map(|(&number, totals)| Interval {
            second: (self.interval * number).as_secs_f64(),
            requests: totals.latencies.len(),
            errors: totals.errors,
            latency_ms: Latency::of(&totals.latencies),
        });
        let successes = self.latencies.len() - self.errors;

        Run {
            name: name.into(),
            target: String::new(),
            load,
            seconds: elapsed.as_secs_f64(),
            all: Group::of(&self.latencies),
            errors: self.errors,
            rate: successes as f64 / elapsed.as_secs_f64().max(1e-3),
            lag_ms: Latency::of(&self.lags),
            by_start: self.by_start.iter().map(|(start, latencies)| (start.clone(), Group::of(latencies))).collect(),
            by_error: self.by_error.iter().map(|(code, totals)| (code.clone(), error_group(totals))).collect(),
            step_seconds: self.interval.as_secs_f64(),
            timeline: timeline.collect(),
            pool: self.pool_samples.clone(),
            warnings: self.warnings(),
            thresholds: Vec::new(),
            histogram: Some(self.latencies.clone()),
        }
    }

    /// Returns a warning for each way in which the harness itself has added to the latencies.
    fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let lag_p99 = Latency::of(&self.lags).p99;
        let latency_p99 = Latency::of(&self.latencies).p99;
        if lag_p99 > HARMLESS_LAG_MILLIS.max(latency_p99 / 10.0) {
            warnings.push(format!(
                "the generator fell behind: 1% of requests left over {lag_p99:.0} ms late, which counts as latency; \
                 lower the load, or run it on a machine of its own"
            ));
        }
        if self.held_back > 0 {
            warnings.push(format!("{} requests waited for --max-in-flight, which counts as latency", self.held_back));
        }
        warnings
    }
}

/// Returns the group with this name, creating it if needed. Once there are `MAX_GROUPS`, new names share "other".
fn group<T>(groups: &mut BTreeMap<String, T>, name: String, create: impl FnOnce() -> T) -> &mut T {
    let name = if groups.len() < MAX_GROUPS || groups.contains_key(&name) { name } else { "other".into() };
    groups.entry(name).or_insert_with(create)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn warnings_for(lag_millis: u64, latency_millis: u64) -> String {
        let mut recorder = Recorder::new(Duration::from_secs(1));
        recorder.record_lag(Duration::from_millis(lag_millis));
        recorder.record_request(Duration::ZERO, Duration::from_millis(latency_millis), Ok(None));
        recorder.finish("", String::new(), Duration::from_secs(1)).warnings.concat()
    }

    #[test]
    fn a_generator_that_falls_behind_causes_a_warning() {
        assert!(warnings_for(50, 60).contains("the generator fell behind"));
    }

    #[test]
    fn a_tiny_lag_causes_no_warning() {
        assert_eq!(warnings_for(1, 2), "");
    }

    #[test]
    fn a_slow_server_is_not_blamed_on_the_generator() {
        assert_eq!(warnings_for(50, 6000), "");
    }
}
