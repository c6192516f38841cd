//! Defines the Prometheus metrics. `docs/observability.md` lists them for users.
//!
//! Each label is either a function that exists or one of a few fixed words, so the number of series is bounded.

use std::collections::BTreeMap;
use std::time::Duration;

use hearth_model::FunctionKey;
use hearth_pool::StartKind;
use parking_lot::Mutex;
use prometheus::core::Collector;
use prometheus::proto::Metric;
use prometheus::{
    Gauge, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, IntGaugeVec, Opts, Registry,
};

use super::sample::Sample;
use crate::error::Code;

/// The upper bounds of the buckets of every histogram.
pub const SECONDS: [f64; 15] =
    [0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 15.0, 60.0];

/// The metrics of the host as a whole.
pub struct HostMetrics {
    pub memory_used: IntGauge,
    pub memory_limit: IntGauge,
    pub kept: IntGaugeVec,
    pub forwarded: IntCounter,
    pub has_lease: IntGauge,
    pub is_draining: IntGauge,
    pub hosts: IntGauge,
    pub certificate_expiry: Gauge,
}

impl HostMetrics {
    pub fn register(registry: &Registry) -> prometheus::Result<Self> {
        let gauge = |name, help| {
            let gauge = IntGauge::with_opts(Opts::new(name, help).namespace("hearth"))?;
            registry.register(Box::new(gauge.clone())).map(|()| gauge)
        };
        let kept = IntGaugeVec::new(Opts::new("hearth_sandboxes", "Sessions and API-made sandboxes."), &["state"])?;
        registry.register(Box::new(kept.clone()))?;
        let forwarded = IntCounter::new("hearth_forwarded_requests_total", "Requests passed to another host.")?;
        registry.register(Box::new(forwarded.clone()))?;
        let certificate_expiry =
            Gauge::new("hearth_certificate_expiry_timestamp_seconds", "When the front door's certificate expires.")?;
        registry.register(Box::new(certificate_expiry.clone()))?;
        Ok(Self {
            certificate_expiry,
            kept,
            forwarded,
            has_lease: gauge("lease_held", "1 while this host may serve its sessions and sandboxes.")?,
            is_draining: gauge("draining", "1 while this host sends new work to others.")?,
            hosts: gauge("hosts_up", "Hosts that take work, as this one last saw.")?,
            memory_used: gauge("memory_used_bytes", "Memory that sandboxes hold.")?,
            memory_limit: gauge("memory_limit_bytes", "The most that they may hold.")?,
        })
    }
}

/// One function's metrics, which are registered for as long as the function exists.
pub struct FunctionMetrics {
    responses: IntCounterVec,
    errors: IntCounterVec,
    response_seconds: HistogramVec,
    pub start_seconds: HistogramVec,
    pub sandbox_failures: IntCounterVec,
    pub sandboxes: IntGaugeVec,
    pub queued: IntGauge,
    pub backlog: IntGaugeVec,
    pub backlog_age: IntGauge,
    pub attempts: IntCounterVec,
    pub deliveries: IntCounterVec,
    /// What has happened since the history last took a sample.
    sample: Mutex<Sample>,
}

/// A function's totals since this host started.
#[derive(Default, serde::Serialize, schemars::JsonSchema)]
pub struct Tally {
    /// The number of responses for each value of `Hearth-Start`.
    starts: BTreeMap<String, u64>,
    /// The number of Hearth's errors and of the function's own 5xx responses.
    errors: u64,
    /// For each bucket, the number of responses that took no longer than its bound.
    latencies: [u64; SECONDS.len()],
}

impl Tally {
    pub fn responses(&self) -> u64 {
        self.starts.values().sum()
    }
}

impl FunctionMetrics {
    /// Returns the function's totals, as its metrics stand now.
    pub fn tally(&self) -> Tally {
        let mut tally = Tally::default();
        for series in series_of(&self.response_seconds) {
            let histogram = series.get_histogram();
            tally.starts.insert(label_of(&series, "start").unwrap_or_default().into(), histogram.get_sample_count());
            for (sum, bucket) in tally.latencies.iter_mut().zip(histogram.get_bucket()) {
                *sum += bucket.cumulative_count();
            }
        }
        let server_errors = series_of(&self.responses).filter(|series| label_of(series, "status") == Some("5xx"));
        for series in server_errors.chain(series_of(&self.errors)) {
            tally.errors += series.get_counter().get_value() as u64;
        }
        tally
    }

    pub fn new(function: &FunctionKey) -> prometheus::Result<Self> {
        let opts = |name: &str, help: &str| {
            Opts::new(name, help)
                .namespace("hearth")
                .const_label("org", &function.org)
                .const_label("function", &function.name)
        };
        let timing = |name, help| HistogramOpts::from(opts(name, help)).buckets(SECONDS.into());
        Ok(Self {
            responses: IntCounterVec::new(
                opts("responses_total", "Responses that the function gave."),
                &["start", "status"],
            )?,
            errors: IntCounterVec::new(
                opts("errors_total", "Invocations that Hearth answered with an error."),
                &["code"],
            )?,
            response_seconds: HistogramVec::new(
                timing("response_seconds", "From a request's head to its response's."),
                &["start"],
            )?,
            start_seconds: HistogramVec::new(
                timing("sandbox_start_seconds", "Time to make a sandbox ready."),
                &["origin"],
            )?,
            sandbox_failures: IntCounterVec::new(
                opts("sandbox_failures_total", "Sandboxes that did not start, or died."),
                &["cause"],
            )?,
            sandboxes: IntGaugeVec::new(opts("pool_sandboxes", "Pooled sandboxes on this host."), &["state"])?,
            queued: IntGauge::with_opts(opts("pool_queued_requests", "Requests that wait for a sandbox."))?,
            backlog: IntGaugeVec::new(
                opts("backlog_invocations", "Queued invocations that have not succeeded."),
                &["state"],
            )?,
            backlog_age: IntGauge::with_opts(opts(
                "backlog_age_seconds",
                "Since the oldest unfinished invocation arrived.",
            ))?,
            attempts: IntCounterVec::new(
                opts("attempts_total", "Attempts of queued invocations."),
                &["trigger", "outcome"],
            )?,
            deliveries: IntCounterVec::new(
                opts("webhook_deliveries_total", "Deliveries to its webhooks."),
                &["outcome"],
            )?,
            sample: Mutex::default(),
        })
    }

    /// Counts a response whose head came `waited` after the request's.
    pub fn count_response(&self, start: StartKind, status: u16, waited: Duration) {
        let class = ["1xx", "2xx", "3xx", "4xx", "5xx"][usize::from(status.clamp(100, 599) / 100 - 1)];
        self.responses.with_label_values(&[start.as_str(), class]).inc();
        self.response_seconds.with_label_values(&[start.as_str()]).observe(waited.as_secs_f64());
        self.sample.lock().count_response(start, status, waited);
    }

    /// Counts a call that Hearth answered with an error.
    pub fn count_error(&self, code: Code) {
        self.errors.with_label_values(&[code.name()]).inc();
        self.sample.lock().errors += 1;
    }

    /// Returns the responses and errors since the last call of this.
    pub(crate) fn take_sample(&self) -> Sample {
        std::mem::take(&mut *self.sample.lock())
    }

    fn collectors(&self) -> [Box<dyn Collector>; 11] {
        [
            Box::new(self.responses.clone()),
            Box::new(self.errors.clone()),
            Box::new(self.response_seconds.clone()),
            Box::new(self.start_seconds.clone()),
            Box::new(self.sandbox_failures.clone()),
            Box::new(self.sandboxes.clone()),
            Box::new(self.queued.clone()),
            Box::new(self.backlog.clone()),
            Box::new(self.backlog_age.clone()),
            Box::new(self.attempts.clone()),
            Box::new(self.deliveries.clone()),
        ]
    }

    pub fn register(&self, registry: &Registry) -> prometheus::Result<()> {
        self.collectors().into_iter().try_for_each(|collector| registry.register(collector))
    }

    pub fn unregister(&self, registry: &Registry) -> prometheus::Result<()> {
        self.collectors().into_iter().try_for_each(|collector| registry.unregister(collector))
    }
}

/// Returns a metric's current values, one for each combination of labels.
fn series_of(metric: &dyn Collector) -> impl Iterator<Item = Metric> {
    metric.collect().into_iter().flat_map(|mut family| family.take_metric())
}

fn label_of<'a>(series: &'a Metric, name: &str) -> Option<&'a str> {
    series.get_label().iter().find(|pair| pair.name() == name).map(|pair| pair.value())
}
