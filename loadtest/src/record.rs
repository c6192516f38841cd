//! Collects a run's outcomes, in memory that does not grow with their number.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::report::{Errors, Group, Latency, Moment, PoolDepth, Run};

pub type Histogram = hdrhistogram::Histogram<u64>;

const MAX_MOMENTS: u32 = 300;
const MIN_MOMENT: Duration = Duration::from_millis(250);
/// Their names come from the server.
const MAX_GROUPS: usize = 32;
/// A lag is warned of if it is above this, and above a tenth of the same percentile of latency.
const HARMLESS_LAG_MILLIS: f64 = 5.0;

pub struct Failure {
    pub code: String,
    pub detail: String,
}

pub const WRONG_ANSWER: &str = "wrong_answer";

impl Failure {
    pub fn new(code: &str, detail: impl ToString) -> Self {
        Self { code: code.chars().take(40).collect(), detail: detail.to_string().trim().chars().take(300).collect() }
    }
}

/// With its `Hearth-Start`, if it had one.
pub type Outcome = Result<Option<String>, Failure>;

/// Of microseconds.
#[expect(clippy::unwrap_used, reason = "it fails only for more than 5 digits")]
pub fn histogram(digits: u8) -> Histogram {
    Histogram::new(digits).unwrap()
}

fn add(histogram: &mut Histogram, time: Duration) {
    // It grows as needed.
    let _ = histogram.record(time.as_micros() as u64);
}

fn group<T>(groups: &mut BTreeMap<String, (Histogram, T)>, name: String, first: T) -> &mut Histogram {
    let name = if groups.len() < MAX_GROUPS || groups.contains_key(&name) { name } else { "other".into() };
    &mut groups.entry(name).or_insert_with(|| (histogram(3), first)).0
}

pub struct Recorder {
    pub all: Histogram,
    pub errors: u64,
    lag: Histogram,
    /// By `max_in_flight`.
    pub held_back: u64,
    by_start: BTreeMap<String, (Histogram, ())>,
    /// With the first one's detail.
    by_error: BTreeMap<String, (Histogram, String)>,
    pub step: Duration,
    /// By when requests were due, with their errors.
    moments: BTreeMap<u32, (Histogram, u64)>,
    pub pool: Vec<PoolDepth>,
}

impl Recorder {
    pub fn new(duration: Duration) -> Self {
        let (by_start, by_error, moments, pool) = Default::default();
        let step = MIN_MOMENT.max(duration / MAX_MOMENTS);
        Self { all: histogram(3), errors: 0, lag: histogram(2), held_back: 0, by_start, by_error, step, moments, pool }
    }

    pub fn note_lag(&mut self, lag: Duration) {
        add(&mut self.lag, lag);
    }

    pub fn note(&mut self, due: Duration, latency: Duration, outcome: Outcome) {
        add(&mut self.all, latency);
        let moment = self.moments.entry(due.div_duration_f64(self.step) as u32).or_insert_with(|| (histogram(2), 0));
        add(&mut moment.0, latency);
        match outcome {
            Ok(None) => {}
            Ok(Some(start)) => add(group(&mut self.by_start, start, ()), latency),
            Err(Failure { code, detail }) => {
                (self.errors, moment.1) = (self.errors + 1, moment.1 + 1);
                add(group(&mut self.by_error, code, detail), latency);
            }
        }
    }

    pub fn finish(&self, name: &str, load: String, elapsed: Duration) -> Run {
        let latency_ms = Latency::of(&self.all);
        let lag_ms = Latency::of(&self.lag);
        let is_behind = lag_ms.p99 > HARMLESS_LAG_MILLIS.max(latency_ms.p99 / 10.0);
        let warnings = [
            is_behind.then(|| {
                format!("the generator fell behind: 1% of requests left over {:.0} ms late, which counts as latency; lower the load, or run it on a machine of its own", lag_ms.p99)
            }),
            (self.held_back > 0).then(|| format!("{} requests waited for --max-in-flight, which counts as latency", self.held_back)),
        ];
        let moment = |(number, (times, errors)): (&u32, &(Histogram, u64))| Moment {
            second: (self.step * *number).as_secs_f64(),
            requests: times.len(),
            errors: *errors,
            latency_ms: Latency::of(times),
        };
        let errors = |(code, (times, example)): (&String, &(Histogram, String))| {
            (code.clone(), Errors { group: Group::of(times), example: example.clone() })
        };
        Run {
            name: name.into(),
            load,
            seconds: elapsed.as_secs_f64(),
            all: Group::of(&self.all),
            errors: self.errors,
            rate: (self.all.len() - self.errors) as f64 / elapsed.as_secs_f64().max(1e-3),
            lag_ms,
            by_start: self.by_start.iter().map(|(start, (times, ()))| (start.clone(), Group::of(times))).collect(),
            by_error: self.by_error.iter().map(errors).collect(),
            step_seconds: self.step.as_secs_f64(),
            timeline: self.moments.iter().map(moment).collect(),
            pool: self.pool.clone(),
            warnings: warnings.into_iter().flatten().collect(),
            thresholds: Vec::new(),
            histogram: Some(self.all.clone()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_generator_that_falls_behind_is_told_of_and_a_slow_server_is_not_blamed_on_it() {
        let warnings = |lag, latency| {
            let mut recorder = Recorder::new(Duration::from_secs(1));
            recorder.note_lag(Duration::from_millis(lag));
            recorder.note(Duration::ZERO, Duration::from_millis(latency), Ok(None));
            recorder.finish("", String::new(), Duration::from_secs(1)).warnings.concat()
        };
        assert!(warnings(50, 60).contains("the generator fell behind"));
        assert_eq!([warnings(1, 2), warnings(50, 6000)], ["", ""]);
    }
}
