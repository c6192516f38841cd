//! How many unused sandboxes a pool is likely to need: once it has run out, as many as its busiest recent second took.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

const WINDOW: Duration = Duration::from_secs(1);
pub(super) const REVISE_EVERY: Duration = Duration::from_secs(30);

#[derive(Default)]
pub(super) struct Forecast {
    /// When one was wanted, within the last `WINDOW`.
    wanted: VecDeque<Instant>,
    pub need: usize,
    /// Since `need` was last set.
    peak: usize,
    pub revise_at: Option<Instant>,
}

impl Forecast {
    /// One was wanted. The forecast stays within `max`.
    pub fn note(&mut self, was_ready: bool, max: usize, now: Instant) {
        while self.wanted.pop_front_if(|at| now - *at >= WINDOW).is_some() {}
        self.wanted.push_back(now);
        self.wanted.drain(..self.wanted.len().saturating_sub(max));
        self.peak = self.peak.max(self.wanted.len());
        if !was_ready && self.wanted.len() > self.need {
            (self.need, self.peak, self.revise_at) = (self.wanted.len(), 0, Some(now + REVISE_EVERY));
        }
    }

    /// Returns whether it has fallen. With `warm` or less there is nothing to follow.
    pub fn revise(&mut self, warm: usize, now: Instant) -> bool {
        if self.revise_at.take_if(|at| *at <= now).is_none() {
            return false;
        }
        let before = self.need;
        let peak = std::mem::take(&mut self.peak);
        self.need = if peak > warm { before.min(peak) } else { 0 };
        self.revise_at = (self.need > 0).then_some(now + REVISE_EVERY);
        self.need < before
    }
}
