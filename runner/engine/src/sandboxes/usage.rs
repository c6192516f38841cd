//! Records how much CPU, memory and disk the sandboxes of E2B's API use.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hearth_model::clock;
use tokio::time::{MissedTickBehavior, interval};

use super::handle::SandboxHandle;
use super::registry::Sandboxes;
use super::state::SandboxState;

const SAMPLE_EVERY: Duration = Duration::from_secs(5);
/// An hour's worth.
const MAX_SAMPLES: usize = 720;
const SAMPLES_AT_ONCE: usize = 64;
/// A sandbox that has had less of the host's CPU since its last sample is idle, and its guest is not woken.
const MIN_ACTIVITY: Duration = Duration::from_millis(3);

/// What a sandbox was using at one time.
#[derive(Clone, Copy)]
pub struct UsageSample {
    /// Milliseconds since the Unix epoch.
    pub at: i64,
    /// How many cores were busy, on average, since the previous sample.
    pub busy_cores: f64,
    pub memory_bytes: u64,
    pub disk_bytes: u64,
}

/// The samples of one sandbox on this host.
#[derive(Default)]
pub(super) struct UsageHistory {
    samples: VecDeque<UsageSample>,
    last_totals: Option<Totals>,
}

/// What a sandbox had used by the end of a sample. The host counts the CPU time, and only the guest knows the disk.
#[derive(Clone, Copy)]
struct Totals {
    cpu_time: Duration,
    disk_bytes: u64,
}

impl Sandboxes {
    /// Samples each running sandbox that has a term, for ever.
    pub(super) async fn sample_usage(self: Arc<Self>) {
        let mut ticks = interval(SAMPLE_EVERY);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            let handles = self.all_here().into_iter().filter(|handle| handle.term().is_some());
            let samplings: Vec<_> = handles.map(|handle| async move { handle.take_sample().await }).collect();
            // Counting only drives the samplings to their end.
            stream::iter(samplings).buffer_unordered(SAMPLES_AT_ONCE).count().await;
        }
    }
}

impl SandboxHandle {
    /// Returns the samples, from the oldest on. A new sandbox is sampled first.
    pub async fn usage_samples(&self) -> Vec<UsageSample> {
        if self.usage.lock().samples.is_empty() {
            self.take_sample().await;
        }
        self.usage.lock().samples.iter().copied().collect()
    }

    /// Adds a sample if the sandbox is running. This does not count as a use of the sandbox.
    async fn take_sample(&self) {
        let sandbox = match self.shared.lock().state() {
            SandboxState::Running(live) => live.sandbox.clone(),
            _ => return,
        };
        let cpu_total = sandbox.cpu_time_on_host();
        let previous = self.usage.lock().last_totals;
        let cpu_time = previous.map_or(Duration::ZERO, |previous| cpu_total.saturating_sub(previous.cpu_time));
        let is_idle = previous.is_some() && cpu_time < MIN_ACTIVITY;
        let answer = if is_idle { None } else { sandbox.usage().await };
        let disk_bytes = answer.map(|usage| usage.disk_bytes).or(previous.map(|totals| totals.disk_bytes)).unwrap_or(0);

        let limits = sandbox.limits();
        let at = clock::now();
        let mut history = self.usage.lock();
        let millis = history.samples.back().map_or(1, |last| at - last.at).max(1);
        if history.samples.len() == MAX_SAMPLES {
            history.samples.pop_front();
        }
        // The question to the guest is left out, so that it does not make the sandbox look busy.
        history.last_totals = Some(Totals { cpu_time: sandbox.cpu_time_on_host(), disk_bytes });
        history.samples.push_back(UsageSample {
            at,
            busy_cores: (cpu_time.as_secs_f64() * 1000.0 / millis as f64).min(limits.cpus.ceil()),
            memory_bytes: sandbox.memory_bytes().min(limits.memory_bytes),
            disk_bytes: disk_bytes.min(limits.disk_bytes),
        });
    }
}
