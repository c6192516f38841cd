//! This module decides whether a request should wait for a busy sandbox, or get another one.
//!
//! It goes by three measurements: how long a request takes, how long a start takes, and who uses the host's CPU. The
//! first of these rules that applies gives the pool's **limit**:
//!
//! 1. If the pool has **stalled**, so that no request has ended for as long as a start takes and for at least
//!    [`MIN_STALL`], there is no limit.
//! 2. If the pool's own sandboxes fill the CPU, the limit is the **target**. That falls with each such sample of the CPU,
//!    down to a floor, because more sandboxes would only slow each other.
//! 3. If requests take longer than a start, there is no limit. A sandbox's first requests seldom count for that.
//! 4. Otherwise, the limit is as many sandboxes as make the wait shorter than a start, or the target if that is more.
//!    The target rises with each sample at which requests are waiting.
//!
//! The limit always applies to starts. It applies to the use of existing sandboxes only for a minute after rule 2 did. A
//! sandbox that long requests have filled, such as streams, does not count towards it.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// How long a start is taken to last until one has been measured.
const FIRST_START_TIME: Duration = Duration::from_millis(100);
/// A start counts as no longer than this, so that a wait for memory or for a turn does not keep later requests waiting.
const MAX_START_TIME: Duration = Duration::from_millis(500);
/// A shorter time without progress is no stall. A CPU quota alone can stop a sandbox for up to 100 ms, and so can the
/// wait to learn whether a new version keeps its connections alive.
pub(super) const MIN_STALL: Duration = Duration::from_millis(150);
/// The times are medians of this many measurements, so that one long stream or slow start changes nothing.
const MEASUREMENTS: usize = 15;
/// The CPU is full if less than this share of it is free, or less than this much of one core. Quick calls leave that
/// much idle between their wake-ups, however many sandboxes serve them.
const MIN_FREE_SHARE: f64 = 0.15;
const MIN_FREE_CORES: f64 = 0.75;
/// A pool that uses less than this share of the CPU is not what fills it, and is not held back for that.
const MIN_OWN_SHARE: f64 = 0.25;
/// A sandbox may use this much of a core while its program only waits, because an older gVisor's timers never rest.
const WAITING_CORES: f64 = 0.04;
/// Requests that take this long may be waiting for an upstream, however many sandboxes share the CPU.
const MIN_WAITING_TIME: Duration = Duration::from_millis(50);
/// How much of its busy sandboxes a pool that fills the CPU keeps using after each sample.
const KEPT_SHARE: f64 = 0.5;
/// For this long after the pool has filled the CPU, it leaves sandboxes beyond its limit idle.
const CPU_BOUND_MEMORY: Duration = Duration::from_secs(60);
/// An older sample says nothing about the present. Sampling stops with the load.
const MAX_SAMPLE_AGE: Duration = Duration::from_secs(2);

/// How the host's CPU was used for a moment. Each share is from 0 to 1.
#[derive(Debug, Clone, Copy)]
pub struct CpuSample {
    pub free_share: f64,
    /// The share of the pool's sandboxes that were sampled.
    pub own_share: f64,
}

/// What a pool is doing at one moment.
#[derive(Clone, Copy)]
pub(super) struct Load {
    pub has_requests: bool,
    /// The sandboxes that are serving a request, without those that long requests have filled.
    pub busy: usize,
    /// The further sandboxes that it would take to serve all waiting requests at once.
    pub lacking: usize,
}

/// The measurements of one pool, and the limit that follows from them.
pub(super) struct Growth {
    cores: usize,
    /// How many sandboxes the samples of the CPU have shown to be useful.
    target: usize,
    service_time: Median,
    start_time: Median,
    /// When a request last ended, or an idle pool got one.
    progress_at: Option<Instant>,
    /// Whether this version has had a sample. The first is of cold requests, which can leave the CPU free.
    has_sample: bool,
    /// Whether the last sample showed that the pool fills the CPU.
    last_was_cpu_bound: bool,
    /// When a sample last showed that.
    cpu_bound_at: Option<Instant>,
}

impl Growth {
    pub fn new(cores: usize) -> Self {
        Self {
            cores,
            target: cores + 1,
            service_time: Median::new(Duration::ZERO),
            start_time: Median::new(FIRST_START_TIME),
            progress_at: None,
            has_sample: false,
            last_was_cpu_bound: false,
            cpu_bound_at: None,
        }
    }

    /// Forgets all measurements, which were of another version.
    pub fn reset(&mut self) {
        *self = Self::new(self.cores);
    }

    /// Returns the lowest limit. It is one more than the cores, because a sandbox waits between two requests.
    pub fn floor(&self) -> usize {
        self.cores + 1
    }

    pub fn on_started(&mut self, took: Duration) {
        self.start_time.add(took.min(MAX_START_TIME));
    }

    /// Notes that a pool without any request has got one. `sandboxes` is how many it still has from earlier load.
    pub fn on_first_request(&mut self, sandboxes: usize, now: Instant) {
        self.progress_at = Some(now);
        self.target = self.target.min(sandboxes).max(self.floor());
    }

    /// Notes the end of a request. `is_cold` says whether it was one of its sandbox's first.
    pub fn on_request_ended(&mut self, took: Duration, is_cold: bool, now: Instant) {
        // More sandboxes would only bring more cold requests. So one of those may raise the estimate only if it took as
        // long as a stall.
        if !is_cold || took < self.service_time.value || took >= self.start_time.value.max(MIN_STALL) {
            self.service_time.add(took);
        }
        self.progress_at = Some(now);
    }

    pub fn on_cpu_sample(&mut self, sample: CpuSample, load: Load, now: Instant) {
        let is_full = sample.free_share < MIN_FREE_SHARE.max(MIN_FREE_CORES / self.cores as f64);
        let waiting_cores = if self.may_be_waiting(load, now) { load.busy as f64 * WAITING_CORES } else { 0.0 };
        self.last_was_cpu_bound = is_full && sample.own_share - waiting_cores / self.cores as f64 >= MIN_OWN_SHARE;
        if self.last_was_cpu_bound {
            self.cpu_bound_at = Some(now);
            self.target = ((load.busy as f64 * KEPT_SHARE) as usize).max(self.floor());
        } else if load.lacking > 0 && self.has_sample {
            // This many more would fill the CPU. The bounds also take care of a division by zero.
            let more = load.busy as f64 * sample.free_share / sample.own_share;
            self.target = self.target.max(load.busy + (more as usize).min(load.busy).max(1));
        }
        self.has_sample = true;
    }

    /// Returns the most sandboxes that the pool should start for its requests, if `max` allows them.
    pub fn start_limit(&self, load: Load, now: Instant) -> usize {
        let start_time = self.start_time.value;
        let stalled_for = self.stalled_for(load, now);
        let service_time = self.service_time.value.max(stalled_for);
        if stalled_for >= start_time {
            return usize::MAX;
        }
        if self.is_cpu_bound(now) {
            return self.target;
        }
        if service_time >= start_time {
            return usize::MAX;
        }
        // With this many sandboxes, the last request in the queue waits for as long as a start takes.
        let share = service_time.div_duration_f64(service_time + start_time);
        let needed = (share * (load.busy + load.lacking) as f64).ceil() as usize;
        needed.max(self.target)
    }

    /// Returns the most sandboxes that should serve requests. Usually, any that exists may do so.
    pub fn use_limit(&self, load: Load, now: Instant) -> usize {
        if self.was_cpu_bound_within(CPU_BOUND_MEMORY, now) { self.start_limit(load, now) } else { usize::MAX }
    }

    /// Returns whether requests take so long that they may be waiting for an upstream, and not for the CPU.
    pub fn may_be_waiting(&self, load: Load, now: Instant) -> bool {
        self.service_time.value.max(self.stalled_for(load, now)) >= MIN_WAITING_TIME
    }

    /// Returns how long the pool has had requests without ending one, or zero if that is less than [`MIN_STALL`].
    fn stalled_for(&self, load: Load, now: Instant) -> Duration {
        let since_progress = self.progress_at.map_or(Duration::ZERO, |at| now - at);
        if load.has_requests && since_progress >= MIN_STALL { since_progress } else { Duration::ZERO }
    }

    pub fn is_cpu_bound(&self, now: Instant) -> bool {
        self.last_was_cpu_bound && self.was_cpu_bound_within(MAX_SAMPLE_AGE, now)
    }

    fn was_cpu_bound_within(&self, period: Duration, now: Instant) -> bool {
        self.cpu_bound_at.is_some_and(|at| now - at < period)
    }
}

/// The median of the latest durations.
struct Median {
    latest: VecDeque<Duration>,
    value: Duration,
}

impl Median {
    fn new(value: Duration) -> Self {
        Self { latest: VecDeque::new(), value }
    }

    fn add(&mut self, duration: Duration) {
        self.latest.truncate(MEASUREMENTS - 1);
        self.latest.push_front(duration);

        let mut space = [Duration::ZERO; MEASUREMENTS];
        let durations = &mut space[..self.latest.len()];
        durations.copy_from_slice(self.latest.make_contiguous());
        self.value = *durations.select_nth_unstable(self.latest.len() / 2).1;
    }
}
