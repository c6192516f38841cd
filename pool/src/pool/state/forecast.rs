//! This module predicts how many warm sandboxes a pool needs. Once a pool has run out of them, the forecast is the
//! number that its busiest recent second asked for. The forecast falls again when such bursts stop.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

/// A burst is all the demands within a sliding window of this length.
const BURST_WINDOW: Duration = Duration::from_secs(1);
/// How often a raised forecast is compared with recent bursts, and lowered to match them.
pub(super) const REVIEW_INTERVAL: Duration = Duration::from_secs(30);

/// The recent demand for one pool's warm sandboxes, and the prediction that is made from it.
#[derive(Default)]
pub(super) struct Forecast {
    /// The number of warm sandboxes that the next burst is expected to take, or 0 if the forecast is not raised.
    pub needed: usize,
    /// When `review` is next due, if the forecast is raised.
    pub review_at: Option<Instant>,
    /// The times at which an unused sandbox was wanted, within the last `BURST_WINDOW`.
    recent_demands: VecDeque<Instant>,
    /// The size of the largest burst since `needed` was last set.
    largest_burst: usize,
}

impl Forecast {
    /// Records that an unused sandbox was wanted, and whether one was ready. The forecast never exceeds `max`.
    pub fn record_demand(&mut self, was_ready: bool, max: usize, now: Instant) {
        while self.recent_demands.front().is_some_and(|&at| now - at >= BURST_WINDOW) {
            self.recent_demands.pop_front();
        }
        self.recent_demands.push_back(now);
        while self.recent_demands.len() > max {
            self.recent_demands.pop_front();
        }

        let burst = self.recent_demands.len();
        self.largest_burst = self.largest_burst.max(burst);
        if !was_ready && burst > self.needed {
            self.needed = burst;
            self.largest_burst = 0;
            self.review_at = Some(now + REVIEW_INTERVAL);
        }
    }

    /// Lowers the forecast to the largest recent burst if a review is due, and returns whether the forecast fell.
    /// Bursts of `configured_warm` or fewer need no forecast, as the pool always keeps that many sandboxes ready.
    pub fn review(&mut self, configured_warm: usize, now: Instant) -> bool {
        let is_due = self.review_at.is_some_and(|at| at <= now);
        if !is_due {
            return false;
        }

        let previous = self.needed;
        self.needed = if self.largest_burst > configured_warm { previous.min(self.largest_burst) } else { 0 };
        self.largest_burst = 0;
        self.review_at = if self.needed > 0 { Some(now + REVIEW_INTERVAL) } else { None };
        self.needed < previous
    }
}
