//! The results of a load test. `--json` prints these types and `--compare` reads them back, so their field names are a
//! stored format.

use std::collections::BTreeMap;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use crate::histogram::{self, Histogram, millis_at};

/// The points on a percentile curve for each further nine, as from 90% to 99%.
const CURVE_POINTS_PER_NINE: f64 = 8.0;
/// A curve ends where fewer requests than this would be slower. It is just under 1, to include the slowest request.
const MIN_SLOWER_REQUESTS: f64 = 0.75;

/// A summary of durations, in milliseconds.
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

impl Latency {
    pub(crate) fn of(durations: &Histogram) -> Self {
        Self {
            mean: durations.mean().round() / 1000.0,
            p50: millis_at(durations, 50.0),
            p90: millis_at(durations, 90.0),
            p95: millis_at(durations, 95.0),
            p99: millis_at(durations, 99.0),
            p999: millis_at(durations, 99.9),
            max: millis_at(durations, 100.0),
        }
    }
}

/// The figures for a set of requests.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Group {
    pub requests: u64,
    pub latency_ms: Latency,
    /// Pairs of a percentile and its latency in milliseconds, up to the highest percentile that the data can support.
    pub curve: Vec<[f64; 2]>,
}

impl Group {
    pub(crate) fn of(latencies: &Histogram) -> Self {
        Self { requests: latencies.len(), latency_ms: Latency::of(latencies), curve: percentile_curve(latencies) }
    }
}

fn percentile_curve(latencies: &Histogram) -> Vec<[f64; 2]> {
    let mut curve = Vec::new();
    for point in 0.. {
        let slower_share = 10_f64.powf(-f64::from(point) / CURVE_POINTS_PER_NINE);
        if slower_share * (latencies.len() as f64) < MIN_SLOWER_REQUESTS {
            break;
        }
        // The percentile is rounded to six decimal places.
        let percentile = (1e8 * (1.0 - slower_share)).round() / 1e6;
        curve.push([percentile, millis_at(latencies, percentile)]);
    }
    curve
}

/// The requests that failed with one error code.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ErrorGroup {
    #[serde(flatten)]
    pub group: Group,
    /// The detail of the first such failure.
    pub example: String,
}

/// The requests that were due in one interval of a run.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Interval {
    /// The interval's start, counted from the run's start.
    pub second: f64,
    pub requests: u64,
    pub errors: u64,
    pub latency_ms: Latency,
}

/// A sample of the function's pool, as the API reports it.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PoolDepth {
    /// When the sample was taken, counted from the run's start. The harness adds this to the API's figures.
    #[serde(default)]
    pub second: f64,
    pub warm: u64,
    pub busy: u64,
    pub live: u64,
    pub queued: u64,
}

/// The result of checking one threshold.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Verdict {
    pub rule: String,
    /// The measured value, or `None` if the run had no request of the kind that the rule is about.
    pub found: Option<f64>,
    pub unit: String,
    pub holds: bool,
}

/// The results of one plan.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Run {
    pub name: String,
    /// The method and the path that were called, or else the scenario. A report from the first release has none.
    #[serde(default)]
    pub target: String,
    /// A description of the load.
    pub load: String,
    pub seconds: f64,
    #[serde(flatten)]
    pub all: Group,
    pub errors: u64,
    /// The successful requests per second.
    pub rate: f64,
    /// The delay between when a request was due and when the generator started it.
    pub lag_ms: Latency,
    /// The successful requests, by their `Hearth-Start` header.
    pub by_start: BTreeMap<String, Group>,
    /// The failed requests, by their error code.
    pub by_error: BTreeMap<String, ErrorGroup>,
    /// The length of each interval of the timeline.
    pub step_seconds: f64,
    /// The intervals in which any request was due.
    pub timeline: Vec<Interval>,
    pub pool: Vec<PoolDepth>,
    pub warnings: Vec<String>,
    pub thresholds: Vec<Verdict>,
    /// All latencies, for the report's overall percentiles. A run that was read from a file has none.
    #[serde(skip)]
    pub(crate) histogram: Option<Histogram>,
}

impl Run {
    pub(crate) fn error_percent(&self) -> f64 {
        100.0 * self.errors as f64 / self.all.requests.max(1) as f64
    }
}

/// The results of all runs of one command, with their totals.
#[derive(Debug, Serialize, Deserialize)]
pub struct Report {
    /// When the first run began, in RFC 3339. A report from the first release has neither this nor `version`.
    #[serde(default)]
    pub began: String,
    /// The version of the program that made the report.
    #[serde(default)]
    pub version: String,
    pub requests: u64,
    pub errors: u64,
    pub latency_ms: Latency,
    /// Whether every threshold of every run holds.
    pub passed: bool,
    pub runs: Vec<Run>,
}

impl Report {
    pub fn of(runs: Vec<Run>, began: SystemTime) -> Self {
        let mut all_latencies = histogram::precise();
        for latencies in runs.iter().filter_map(|run| run.histogram.as_ref()) {
            all_latencies += latencies;
        }
        Self {
            began: humantime::format_rfc3339_seconds(began).to_string(),
            version: env!("CARGO_PKG_VERSION").into(),
            requests: all_latencies.len(),
            errors: runs.iter().map(|run| run.errors).sum(),
            latency_ms: Latency::of(&all_latencies),
            passed: runs.iter().flat_map(|run| &run.thresholds).all(|verdict| verdict.holds),
            runs,
        }
    }

    /// Returns the rules that are not met, in all runs.
    pub fn unmet_rules(&self) -> Vec<&str> {
        let verdicts = self.runs.iter().flat_map(|run| &run.thresholds);
        verdicts.filter(|verdict| !verdict.holds).map(|verdict| &*verdict.rule).collect()
    }
}
