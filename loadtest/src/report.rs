//! Results, as `--json` prints them and a comparison reads them.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::record::{Histogram, histogram};

#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct Latency {
    pub mean: f64,
    pub p50: f64,
    pub p90: f64,
    pub p95: f64,
    pub p99: f64,
    pub p999: f64,
    pub max: f64,
}

fn millis_at(times: &Histogram, percentile: f64) -> f64 {
    times.value_at_percentile(percentile) as f64 / 1000.0
}

impl Latency {
    pub(crate) fn of(times: &Histogram) -> Self {
        let [p50, p90, p95, p99, p999, max] = [50.0, 90.0, 95.0, 99.0, 99.9, 100.0].map(|at| millis_at(times, at));
        Self { mean: times.mean().round() / 1000.0, p50, p90, p95, p99, p999, max }
    }
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Group {
    pub requests: u64,
    pub latency_ms: Latency,
    /// Percentiles with their milliseconds, as far as there are requests to tell them.
    pub curve: Vec<[f64; 2]>,
}

impl Group {
    pub(crate) fn of(times: &Histogram) -> Self {
        let slower =
            (0..).map(|step| 10_f64.powf(-f64::from(step) / 8.0)).take_while(|part| part * times.len() as f64 >= 0.75);
        let curve =
            slower.map(|part| (1e8 * (1.0 - part)).round() / 1e6).map(|at| [at, millis_at(times, at)]).collect();
        Self { requests: times.len(), latency_ms: Latency::of(times), curve }
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Errors {
    #[serde(flatten)]
    pub group: Group,
    pub example: String,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Moment {
    pub second: f64,
    pub requests: u64,
    pub errors: u64,
    pub latency_ms: Latency,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolDepth {
    #[serde(default)]
    pub second: f64,
    pub warm: u64,
    pub busy: u64,
    pub live: u64,
    pub queued: u64,
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub rule: String,
    /// `None` if no request was of that kind.
    pub found: Option<f64>,
    pub unit: String,
    pub holds: bool,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Run {
    pub name: String,
    pub load: String,
    pub seconds: f64,
    #[serde(flatten)]
    pub all: Group,
    pub errors: u64,
    /// Successes a second.
    pub rate: f64,
    /// From when a request was due until the generator took it up.
    pub lag_ms: Latency,
    pub by_start: BTreeMap<String, Group>,
    pub by_error: BTreeMap<String, Errors>,
    /// Of each moment in the timeline. One in which nothing was due is left out.
    pub step_seconds: f64,
    pub timeline: Vec<Moment>,
    pub pool: Vec<PoolDepth>,
    pub warnings: Vec<String>,
    pub thresholds: Vec<Verdict>,
    #[serde(skip)]
    pub(crate) histogram: Option<Histogram>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    pub requests: u64,
    pub errors: u64,
    pub latency_ms: Latency,
    pub passed: bool,
    pub runs: Vec<Run>,
}

impl Report {
    pub fn of(runs: Vec<Run>) -> Self {
        let mut all = histogram(3);
        runs.iter().filter_map(|run| run.histogram.as_ref()).for_each(|times| all += times);
        let passed = runs.iter().flat_map(|run| &run.thresholds).all(|verdict| verdict.holds);
        Self {
            requests: all.len(),
            errors: runs.iter().map(|run| run.errors).sum(),
            latency_ms: Latency::of(&all),
            passed,
            runs,
        }
    }
}
