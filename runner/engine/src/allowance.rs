//! A token bucket, which limits the rate of requests, log output and warnings.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A bucket that holds up to `burst` tokens, and gains `per_second` tokens each second. It starts full.
pub struct Allowance {
    burst: u64,
    per_second: u64,
    /// When the bucket will be full again. Storing this instead of a count means that nothing has to refill the bucket.
    full_at: Mutex<Instant>,
}

impl Allowance {
    pub fn new(burst: u64, per_second: u64) -> Self {
        Self { burst, per_second, full_at: Mutex::new(Instant::now()) }
    }

    /// Takes `amount` tokens even if the bucket has fewer. Returns how long it takes to earn the overdraft back.
    pub fn spend(&self, amount: u64) -> Duration {
        let mut full_at = self.full_at.lock();
        let now = Instant::now();
        *full_at = full_at.max(now) + self.time_to_earn(amount);
        full_at.saturating_duration_since(now + self.time_to_earn(self.burst))
    }

    /// Takes `amount` tokens if the bucket has that many. Returns whether it did.
    pub fn try_spend(&self, amount: u64) -> bool {
        let mut full_at = self.full_at.lock();
        let now = Instant::now();
        let new_full_at = full_at.max(now) + self.time_to_earn(amount);
        let has_enough = new_full_at <= now + self.time_to_earn(self.burst);
        if has_enough {
            *full_at = new_full_at;
        }
        has_enough
    }

    fn time_to_earn(&self, amount: u64) -> Duration {
        Duration::from_secs_f64(amount as f64 / self.per_second as f64)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_idle_bucket_saves_up_no_more_than_its_burst() {
        let allowance = Allowance::new(10, 2);
        advance(Duration::from_secs(100)).await;
        assert_eq!(allowance.spend(10), Duration::ZERO);
        assert!(!allowance.try_spend(1));
    }

    #[tokio::test(start_paused = true)]
    async fn an_overdraft_is_earned_back_at_the_rate() {
        let allowance = Allowance::new(10, 2);
        assert_eq!(allowance.spend(14), Duration::from_secs(2));

        advance(Duration::from_secs(3)).await;
        assert!(allowance.try_spend(2));
        assert!(!allowance.try_spend(1));
    }

    #[tokio::test(start_paused = true)]
    async fn a_refused_spend_takes_nothing() {
        let allowance = Allowance::new(10, 2);
        assert!(!allowance.try_spend(11));
        assert!(allowance.try_spend(10));
    }
}
