//! Counts the requests that get a credential, against that credential's `limit`.
//!
//! A period begins with its first request. The counts are in this host's memory.

use std::collections::HashMap;
use std::time::Duration;

use hearth_gateway::Limit;
use parking_lot::Mutex;
use tokio::time::Instant;

/// The most periods that one org may have open. No open period is ever dropped, because that would reset its count.
const MAX_PERIODS_PER_ORG: usize = 100_000;
const PRUNE_EVERY: Duration = Duration::from_secs(60);

/// Says whose requests count together.
#[derive(PartialEq, Eq, Hash)]
pub(super) enum Spender {
    /// A session, or a sandbox that was made through the API, by its id.
    KeptSandbox(String),
    /// All pooled sandboxes of the function with this name.
    Pool(String),
}

struct Period {
    began: Instant,
    length: Duration,
    requests: u64,
}

impl Period {
    fn remaining(&self) -> Duration {
        self.length.saturating_sub(self.began.elapsed())
    }
}

struct OrgPeriods {
    by_spender_and_rule: HashMap<(Spender, blake3::Hash), Period>,
    pruned_at: Instant,
}

#[derive(Default)]
pub(super) struct LimitCounts(Mutex<HashMap<String, OrgPeriods>>);

impl LimitCounts {
    /// Counts one request. Once the limit is reached, it returns the time until the period ends.
    pub fn count(&self, org: &str, spender: Spender, rule: blake3::Hash, limit: Limit) -> Result<(), Duration> {
        let now = Instant::now();
        let mut orgs = self.0.lock();
        let new_org = || OrgPeriods { by_spender_and_rule: HashMap::new(), pruned_at: now };
        let OrgPeriods { by_spender_and_rule: periods, pruned_at } = orgs.entry(org.into()).or_insert_with(new_org);
        if now >= *pruned_at + PRUNE_EVERY {
            periods.retain(|_, period| !period.remaining().is_zero());
            *pruned_at = now;
        }

        let key = (spender, rule);
        if periods.len() >= MAX_PERIODS_PER_ORG && !periods.contains_key(&key) {
            return Err(PRUNE_EVERY);
        }
        let new_period = || Period { began: now, length: limit.period, requests: 0 };
        let period = periods.entry(key).or_insert_with(new_period);
        // A changed limit applies to the open period.
        period.length = limit.period;
        if period.remaining().is_zero() {
            *period = new_period();
        }
        if period.requests >= limit.requests {
            return Err(period.remaining());
        }
        period.requests += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    const MINUTE: Duration = Duration::from_secs(60);

    fn count(counts: &LimitCounts, requests: u64) -> Result<(), Duration> {
        counts.count("acme", Spender::Pool("app".into()), blake3::hash(b""), Limit { requests, period: 60 * MINUTE })
    }

    #[tokio::test(start_paused = true)]
    async fn a_reached_limit_holds_until_its_period_ends() {
        let counts = LimitCounts::default();
        assert_eq!([count(&counts, 2), count(&counts, 2)], [Ok(()), Ok(())]);
        advance(45 * MINUTE).await;
        assert_eq!(count(&counts, 2), Err(15 * MINUTE));
        advance(15 * MINUTE).await;
        assert_eq!(count(&counts, 2), Ok(()));
    }

    #[tokio::test(start_paused = true)]
    async fn a_raised_limit_keeps_the_count() {
        let counts = LimitCounts::default();
        assert_eq!([1, 1, 2, 2].map(|requests| count(&counts, requests).is_ok()), [true, false, true, false]);
    }
}
