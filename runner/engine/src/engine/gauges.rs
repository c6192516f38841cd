//! Renders `/metrics`. Counters are raised as things happen, whereas gauges are read here, at each scrape.

use hearth_db::RecordedState;

use super::Engine;
use crate::error::{Code, Result};

const KEPT_STATES: [(&str, RecordedState); 4] = [
    ("running", RecordedState::Running),
    ("paused", RecordedState::Paused),
    ("suspended", RecordedState::Suspended),
    ("failed", RecordedState::Failed),
];

impl Engine {
    /// Returns all metrics in Prometheus's text format. `certificate_expiry` is in Unix seconds, and `None` without TLS.
    pub async fn render_metrics(&self, certificate_expiry: Option<i64>) -> Result<String> {
        self.host_metrics.certificate_expiry.set(certificate_expiry.map_or(f64::INFINITY, |seconds| seconds as f64));
        self.triggers.update_gauges().await;
        self.measure_pools();
        self.measure_kept_sandboxes();
        self.measure_host();
        let text = prometheus::TextEncoder::new().encode_to_string(&self.registry.gather());
        text.map_err(|error| Code::Unavailable.because(error))
    }

    /// Counts a request that was forwarded to another host.
    pub fn count_forwarded(&self) {
        self.host_metrics.forwarded.inc();
    }

    fn measure_pools(&self) {
        for function in self.functions.all() {
            let counts = function.pool.counts();
            let metrics = &function.telemetry.metrics;
            let other = counts.live - counts.warm - counts.busy;
            for (state, count) in [("warm", counts.warm), ("busy", counts.busy), ("other", other)] {
                metrics.sandboxes.with_label_values(&[state]).set(count as i64);
            }
            metrics.queued.set(counts.queued as i64);
        }
    }

    fn measure_kept_sandboxes(&self) {
        let states = self.sandboxes.states();
        for (label, wanted) in KEPT_STATES {
            let count = states.iter().filter(|&&state| state == wanted).count();
            self.host_metrics.kept.with_label_values(&[label]).set(count as i64);
        }
    }

    fn measure_host(&self) {
        let metrics = &self.host_metrics;
        let hosts_up = match self.cluster() {
            Some(cluster) => cluster.view.borrow().nodes.values().filter(|node| node.takes_work()).count(),
            None => 1,
        };
        metrics.hosts.set(hosts_up as i64);
        metrics.has_lease.set(self.services.host_lease.is_held().into());
        metrics.is_draining.set(self.cluster().is_some_and(|cluster| cluster.is_draining()).into());

        let (used, limit) = self.services.host.memory();
        metrics.memory_used.set(used as i64);
        metrics.memory_limit.set(limit as i64);
    }
}
