//! This module is the part of a pool's state machine that decides when sandboxes are started, frozen and retired.

use std::time::Duration;

use tokio::time::Instant;

use super::event::{Action, Cut};
use super::forecast::Forecast;
use super::used::Used;
use super::{MEMORY_PRESSURE_DELAY, PoolState, RETIRE_AFTER};
use crate::budget::ReclaimScope;
use crate::sandbox::Work;

/// The most starts at once for waiting requests. By the time that these are done, the running sandboxes have often
/// emptied the queue.
const MAX_PARALLEL_STARTS: usize = 8;
/// The most starts at once for refilling the warm list.
const MAX_PARALLEL_REFILLS: usize = 2;
/// How often a pool that keeps requests waiting looks whether its sandboxes have stalled.
const GROWTH_REVIEW_INTERVAL: Duration = Duration::from_millis(10);

impl<S: Clone> PoolState<S> {
    /// Returns when the pool next needs an `Event::Tick`.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timers = [
            self.backoff_until,
            self.refills_paused_until,
            self.refills_deferred_until,
            self.trim_at,
            self.review_growth_at,
            self.forecast.review_at,
            self.warm.next_freeze_at(),
        ];
        let used_deadlines = self.serving.iter().chain(&self.leaving).flat_map(|used| {
            let retire_at = (used.is_frozen && !used.is_terminating).then(|| used.active_at + RETIRE_AFTER);
            [used.probe_at(), used.runs_until(), retire_at]
        });
        timers.into_iter().chain(used_deadlines).flatten().min()
    }

    /// Brings the pool's sandboxes in line with demand. This runs after every event.
    pub(super) fn scale(&mut self, now: Instant) {
        self.freeze_or_release_idle(now);
        self.end_leaving(now);
        self.probe_idle(now);
        self.trim_warm_surplus(now);
        while let Some(sandbox) = self.warm.next_to_freeze(now) {
            self.actions.push(Action::Freeze(sandbox));
        }
        self.start_needed_sandboxes(now);
        self.watch_growth(now);
    }

    /// Takes the measurements that a pool needs while its number of sandboxes is in question.
    fn watch_growth(&mut self, now: Instant) {
        clear_if_due(&mut self.review_growth_at, now);
        let load = self.load(now);
        let floor = self.growth.floor();
        if self.config.single_use || self.config.max <= floor || !load.has_requests || load.busy + load.lacking <= floor
        {
            return;
        }
        if load.lacking > 0 && self.growth.start_limit(load, now) < self.config.max {
            self.review_growth_at.get_or_insert(now + GROWTH_REVIEW_INTERVAL);
        }
        if !self.is_sampling_cpu {
            self.is_sampling_cpu = true;
            // While a pool scales out for requests that wait, its new sandboxes use much CPU for a moment.
            let skips_cold = self.growth.may_be_waiting(load, now);
            let is_sampled =
                |used: &&Used<S>| used.is_in_use(now) && !(skips_cold && used.is_cold(self.config.concurrency));
            let sampled = self.serving.iter().filter(is_sampled);
            self.actions.push(Action::SampleCpu(sampled.map(|used| used.sandbox.clone()).collect()));
        }
    }

    /// Gives up one sandbox, as the host is short of memory. A frozen used sandbox goes first, then a warm one, then one
    /// that is doing nothing, and then, if `scope` allows it, the active one with the fewest requests. This also pauses
    /// refills and resets the forecast, so that the memory is not taken again at once.
    pub(super) fn reclaim_one(&mut self, scope: ReclaimScope, now: Instant) {
        self.refills_paused_until = Some(now + MEMORY_PRESSURE_DELAY);
        self.forecast = Forecast::default();

        let taking_requests = self.serving.iter_mut().filter(|serving| !serving.is_draining);
        let least_busy = self
            .leaving
            .iter_mut()
            .chain(taking_requests)
            .filter(|used| used.is_inactive() || scope == ReclaimScope::Any)
            .min_by_key(|used| (!used.is_frozen, !used.is_inactive(), used.requests));
        match least_busy {
            Some(used) if used.is_frozen || self.warm.is_empty() => {
                used.is_draining = true;
                used.destroy_at_once = Some(Cut::Memory);
            }
            _ => self.trim_warm_to(self.warm.len().saturating_sub(1)),
        }
    }

    /// Retires warm sandboxes until only `count` are left.
    pub(super) fn trim_warm_to(&mut self, count: usize) {
        while self.warm.len() > count
            && let Some(warm) = self.warm.take()
        {
            self.actions.push(Action::Retire(warm.sandbox));
        }
    }

    /// Freezes the idle sandboxes that have run long enough, and lets those leave that will get no more requests.
    fn freeze_or_release_idle(&mut self, now: Instant) {
        for serving in &mut self.serving {
            if !serving.is_draining && serving.runs_until().is_some_and(|until| until <= now) {
                if serving.work == Work::Working {
                    self.actions.push(Action::Report(serving.sandbox.clone(), Cut::Background));
                }
                serving.is_frozen = true;
                self.actions.push(Action::Freeze(serving.sandbox.clone()));
            }
        }
        let is_done = |serving: &mut Used<S>| {
            let is_long_idle = serving.is_frozen && now >= serving.active_at + RETIRE_AFTER;
            serving.is_idle() && (serving.is_draining || is_long_idle)
        };
        self.leaving.extend(self.serving.extract_if(.., is_done));
    }

    /// Destroys the leaving sandboxes that may not linger, and terminates those that have lingered long enough.
    fn end_leaving(&mut self, now: Instant) {
        let may_linger = self.leaving.iter().filter(|leaving| leaving.destroy_at_once.is_none()).count();
        if may_linger > self.config.max {
            let mut candidates: Vec<_> =
                self.leaving.iter_mut().filter(|used| used.destroy_at_once.is_none()).collect();
            candidates.sort_by_key(|leaving| leaving.work == Work::Working);
            for leaving in candidates.into_iter().take(may_linger - self.config.max) {
                leaving.destroy_at_once = Some(Cut::TooManyLingering);
            }
        }

        self.leaving.retain_mut(|leaving| {
            if let Some(cut) = leaving.destroy_at_once {
                if leaving.may_be_working(now) && !leaving.is_terminating {
                    self.actions.push(Action::Report(leaving.sandbox.clone(), cut));
                }
                self.actions.push(Action::Retire(leaving.sandbox.clone()));
                return false;
            }
            let has_run_long_enough = leaving.runs_until().is_some_and(|until| until <= now);
            if has_run_long_enough && leaving.work == Work::Working {
                let cut = if self.is_closed { Cut::Closed } else { Cut::Background };
                self.actions.push(Action::Report(leaving.sandbox.clone(), cut));
            }
            if has_run_long_enough || (leaving.is_frozen && !leaving.is_terminating) {
                leaving.is_terminating = true;
                self.actions.push(Action::Terminate(leaving.sandbox.clone()));
            }
            true
        });
    }

    fn probe_idle(&mut self, now: Instant) {
        for used in self.serving.iter_mut().chain(&mut self.leaving) {
            if used.probe_at().is_some_and(|at| at <= now) {
                used.begin_probe(now);
                self.actions.push(Action::Probe(used.slot, used.sandbox.clone(), used.work));
            }
        }
    }

    /// Retires the warm sandboxes beyond the target: at once if the forecast has fallen, and otherwise when they have
    /// been surplus for `RETIRE_AFTER`.
    fn trim_warm_surplus(&mut self, now: Instant) {
        let has_forecast_fallen = self.forecast.review(self.config.warm, now);
        if has_forecast_fallen {
            self.trim_at = Some(now);
        }

        let target = self.warm_target();
        if self.warm.len() <= target {
            self.trim_at = None;
            return;
        }
        let trim_at = *self.trim_at.get_or_insert(now + RETIRE_AFTER);
        if trim_at <= now {
            self.trim_at = None;
            self.trim_warm_to(target);
        }
    }

    /// Returns how many warm sandboxes to keep. Idle used sandboxes cover part of the forecast.
    fn warm_target(&self) -> usize {
        if self.config.warm == 0 {
            return 0;
        }
        let idle = self.serving.iter().filter(|serving| serving.is_idle()).count();
        self.forecast.needed.saturating_sub(idle).max(self.config.warm)
    }

    fn start_needed_sandboxes(&mut self, now: Instant) {
        clear_if_due(&mut self.backoff_until, now);
        clear_if_due(&mut self.refills_paused_until, now);
        clear_if_due(&mut self.refills_deferred_until, now);

        let wanted_starts = self.wanted_starts(now);
        while self.starting.len() < wanted_starts && self.live.len() - self.leaving.len() < self.config.max {
            self.last_slot += 1;
            self.starting.push((self.last_slot, now));
            self.live.push(self.last_slot);
            self.actions.push(Action::Start(self.last_slot));
        }
    }

    /// Returns how many starts should be under way, if `max` allows them.
    fn wanted_starts(&self, now: Instant) -> usize {
        let load = self.load(now);
        let limit = if self.config.single_use { usize::MAX } else { self.growth.start_limit(load, now) };
        let allowed = limit.saturating_sub(self.in_rotation(now).count() + self.warm.len());
        let for_waiters = load.lacking.min(allowed).min(MAX_PARALLEL_STARTS);
        if self.backoff_until.is_some() {
            // If the waiting requests have no sandbox to wait for, one start is tried anyway, so that they get an
            // answer.
            return if self.has_reusable_sandbox() { 0 } else { for_waiters.min(1) };
        }
        if load.lacking > 0 || self.must_refills_wait() {
            return for_waiters;
        }
        self.warm_target().saturating_sub(self.warm.len()).min(MAX_PARALLEL_REFILLS)
    }

    fn must_refills_wait(&self) -> bool {
        let is_half_full = 2 * self.warm.len() >= self.warm_target();
        self.refills_paused_until.is_some() || (self.refills_deferred_until.is_some() && is_half_full)
    }
}

fn clear_if_due(timer: &mut Option<Instant>, now: Instant) {
    if timer.is_some_and(|at| at <= now) {
        *timer = None;
    }
}
