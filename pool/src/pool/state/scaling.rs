//! This module is the part of a pool's state machine that decides when sandboxes are started, frozen and retired.

use tokio::time::Instant;

use super::event::Action;
use super::forecast::Forecast;
use super::{FREEZE_AFTER, MEMORY_PRESSURE_DELAY, PoolState, RETIRE_AFTER};
use crate::budget::ReclaimScope;

/// The most starts at once for waiting requests. By the time that these are done, the running sandboxes have often
/// emptied the queue.
const MAX_PARALLEL_STARTS: usize = 8;
/// The most starts at once for refilling the warm list.
const MAX_PARALLEL_REFILLS: usize = 2;

impl<S: Clone> PoolState<S> {
    /// Returns when the pool next needs an `Event::Tick`.
    pub fn next_deadline(&self) -> Option<Instant> {
        let timers = [
            self.backoff_until,
            self.refills_paused_until,
            self.trim_at,
            self.forecast.review_at,
            self.warm.next_freeze_at(),
        ];
        let idle_deadlines = self.serving.iter().filter(|serving| serving.is_idle()).map(|serving| {
            let idle_limit = if serving.is_frozen { RETIRE_AFTER } else { FREEZE_AFTER };
            serving.idle_since + idle_limit
        });
        timers.into_iter().flatten().chain(idle_deadlines).min()
    }

    /// Brings the pool's sandboxes in line with demand. This runs after every event.
    pub(super) fn scale(&mut self, now: Instant) {
        self.freeze_or_retire_idle(now);
        self.trim_warm_surplus(now);
        while let Some(sandbox) = self.warm.next_to_freeze(now) {
            self.actions.push(Action::Freeze(sandbox));
        }
        self.start_needed_sandboxes(now);
    }

    /// Gives up one sandbox, as the host is short of memory. A frozen used sandbox goes first, then a warm one, and
    /// then, if `scope` allows it, the active one with the fewest requests. This also pauses refills and resets the
    /// forecast, so that the memory is not taken again at once.
    pub(super) fn reclaim_one(&mut self, scope: ReclaimScope, now: Instant) {
        self.refills_paused_until = Some(now + MEMORY_PRESSURE_DELAY);
        self.forecast = Forecast::default();

        let least_busy = self
            .serving
            .iter_mut()
            .filter(|serving| !serving.is_draining && (serving.is_frozen || scope == ReclaimScope::Any))
            .min_by_key(|serving| (!serving.is_frozen, serving.requests));
        match least_busy {
            Some(serving) if serving.is_frozen || self.warm.is_empty() => serving.is_draining = true,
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

    /// Retires the used sandboxes that are drained or have long been idle, and freezes those that have been idle for a
    /// short while.
    fn freeze_or_retire_idle(&mut self, now: Instant) {
        self.serving.retain_mut(|serving| {
            if !serving.is_idle() {
                return true;
            }
            let idle_for = now - serving.idle_since;
            if serving.is_draining || idle_for >= RETIRE_AFTER {
                self.actions.push(Action::Retire(serving.sandbox.clone()));
                return false;
            }
            if idle_for >= FREEZE_AFTER && !serving.is_frozen {
                serving.is_frozen = true;
                self.actions.push(Action::Freeze(serving.sandbox.clone()));
            }
            true
        });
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

        let wanted_starts = self.wanted_starts();
        while self.starting.len() < wanted_starts && self.live.len() < self.config.max {
            self.last_slot += 1;
            self.starting.push(self.last_slot);
            self.live.push(self.last_slot);
            self.actions.push(Action::Start(self.last_slot));
        }
    }

    /// Returns how many starts should be under way, if `max` allows them.
    fn wanted_starts(&self) -> usize {
        let for_waiters = self.waiters.len().div_ceil(self.config.concurrency).min(MAX_PARALLEL_STARTS);
        if self.backoff_until.is_some() {
            // If the waiting requests have no sandbox to wait for, one start is tried anyway, so that they get an
            // answer.
            return if self.has_reusable_sandbox() { 0 } else { for_waiters.min(1) };
        }
        if for_waiters > 0 || self.refills_paused_until.is_some() {
            return for_waiters;
        }
        self.warm_target().saturating_sub(self.warm.len()).min(MAX_PARALLEL_REFILLS)
    }
}

fn clear_if_due(timer: &mut Option<Instant>, now: Instant) {
    if timer.is_some_and(|at| at <= now) {
        *timer = None;
    }
}
