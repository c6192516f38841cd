//! Records how much CPU, memory and disk the sandboxes of E2B's API use.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hearth_link::message::Usage;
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
    /// The guest's last answer, and the host's own count of CPU time just after it.
    last_answer: Option<(Usage, Duration)>,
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
        let previous = self.usage.lock().last_answer;
        let answer = match previous {
            Some((_, host_time)) if sandbox.cpu_time_on_host().abs_diff(host_time) < MIN_ACTIVITY => previous,
            _ => sandbox.usage().await.map(|usage| (usage, sandbox.cpu_time_on_host())).or(previous),
        };
        let (usage, _) = answer.unwrap_or_default();
        let cpu_time = previous.map_or(Duration::ZERO, |(before, _)| usage.cpu_time.saturating_sub(before.cpu_time));

        let limits = sandbox.limits();
        let at = clock::now();
        let mut history = self.usage.lock();
        let millis = history.samples.back().map_or(1, |last| at - last.at).max(1);
        if history.samples.len() == MAX_SAMPLES {
            history.samples.pop_front();
        }
        history.last_answer = answer;
        history.samples.push_back(UsageSample {
            at,
            busy_cores: (cpu_time.as_secs_f64() * 1000.0 / millis as f64).min(limits.cpus.ceil()),
            memory_bytes: sandbox.memory_bytes().min(limits.memory_bytes),
            disk_bytes: usage.disk_bytes.min(limits.disk_bytes),
        });
    }
}
