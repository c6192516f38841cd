//! A token bucket.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

pub struct Allowance {
    at_once: u64,
    a_second: u64,
    /// When all that has been spent will have been earned back.
    full_at: Mutex<Instant>,
}

impl Allowance {
    pub fn new(at_once: u64, a_second: u64) -> Self {
        Self { at_once, a_second, full_at: Mutex::new(Instant::now()) }
    }

    fn time_to_earn(&self, amount: u64) -> Duration {
        Duration::from_secs_f64(amount as f64 / self.a_second as f64)
    }

    /// May overdraw. Returns how long it takes to earn the overdraft back.
    pub fn spend(&self, amount: u64) -> Duration {
        let mut full_at = self.full_at.lock();
        let now = Instant::now();
        *full_at = full_at.max(now) + self.time_to_earn(amount);
        full_at.saturating_duration_since(now + self.time_to_earn(self.at_once))
    }

    pub fn try_spend(&self, amount: u64) -> bool {
        let mut full_at = self.full_at.lock();
        let now = Instant::now();
        let later = full_at.max(now) + self.time_to_earn(amount);
        let is_covered = later <= now + self.time_to_earn(self.at_once);
        if is_covered {
            *full_at = later;
        }
        is_covered
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_burst_is_free_and_the_rest_comes_at_the_rate() {
        let allowance = Allowance::new(10, 2);
        tokio::time::advance(Duration::from_secs(100)).await;
        assert_eq!((allowance.spend(10), allowance.spend(4)), (Duration::ZERO, Duration::from_secs(2)));
        tokio::time::advance(Duration::from_secs(3)).await;
        assert_eq!([3, 2, 1].map(|amount| allowance.try_spend(amount)), [false, true, false]);
    }
}
