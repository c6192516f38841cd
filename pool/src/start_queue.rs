//! This module orders the starts of sandboxes on one host. It limits how many run at once, shares them fairly between
//! orgs, and lets urgent starts, which a request waits for, go before the refills of warm pools.

use std::time::Duration;

use hearth_fair::{FairSemaphore, Permit, Share};
use tokio::sync::watch;
use tokio::time::timeout;

/// How long a refill waits for urgent starts to finish. Without a bound, one slow program would stop all refills.
const MAX_REFILL_DELAY: Duration = Duration::from_secs(2);
/// How long a refill keeps its turn. A program that takes longer to start must not hold up other refills.
const MAX_REFILL_TURN: Duration = Duration::from_secs(10);

/// The limits on concurrent starts.
pub(crate) struct StartQueue {
    /// The permits to boot or restore. That work is bound by CPU, so doing more at once only makes each start slower.
    runtime_permits: FairSemaphore,
    /// The permits to refill. A refill holds one while both its sandbox and its program start.
    refill_permits: FairSemaphore,
    /// The number of urgent starts that are under way.
    urgent_starts: watch::Sender<usize>,
}

/// A pool's permission to start one sandbox. The pool holds it for as long as the start takes.
pub(crate) enum Turn<'a> {
    Refill { _permit: Permit },
    Urgent(&'a StartQueue),
}

impl StartQueue {
    pub fn new(cores: usize) -> Self {
        Self {
            runtime_permits: FairSemaphore::new(cores + 1, Share::All),
            refill_permits: FairSemaphore::new(cores.next_multiple_of(2), Share::Half),
            urgent_starts: watch::Sender::new(0),
        }
    }

    /// Waits for a permit, which the caller must hold while the runtime boots or restores a sandbox.
    pub async fn runtime_permit(&self, org: &str) -> Permit {
        self.runtime_permits.acquire(org).await
    }

    /// Returns whether a sandbox waits for its permit to boot or restore.
    pub fn has_backlog(&self) -> bool {
        self.runtime_permits.has_waiters()
    }

    /// Waits for a turn to refill. One org's refills take at most half the cores, and each lets urgent starts go first.
    pub async fn refill_turn(&self, org: &str) -> Turn<'_> {
        let permit = self.refill_permits.acquire(org).await;
        let _ = timeout(MAX_REFILL_DELAY, self.urgent_starts.subscribe().wait_for(|&count| count == 0)).await;
        Turn::Refill { _permit: permit }
    }

    /// Returns a turn at once. New refills are delayed for as long as it is held.
    pub fn urgent_turn(&self) -> Turn<'_> {
        self.urgent_starts.send_modify(|count| *count += 1);
        Turn::Urgent(self)
    }
}

impl Turn<'_> {
    /// Runs `start` to its end while holding the turn. A refill gives its turn up early, after `MAX_REFILL_TURN`.
    pub async fn hold_during<T>(self, start: impl Future<Output = T>) -> T {
        let mut start = std::pin::pin!(start);
        if let Turn::Refill { .. } = self {
            if let Ok(outcome) = timeout(MAX_REFILL_TURN, &mut start).await {
                return outcome;
            }
            drop(self);
        }
        start.await
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        if let Turn::Urgent(queue) = self {
            queue.urgent_starts.send_modify(|count| *count -= 1);
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn one_orgs_slow_refills_leave_a_turn_for_another_org() {
        let queue = StartQueue::new(2);
        let slow_turn = queue.refill_turn("slow").now_or_never();
        assert!(slow_turn.is_some());
        assert!(queue.refill_turn("slow").now_or_never().is_none());
        assert!(queue.refill_turn("other").now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_refill_that_never_ends_gives_its_turn_up() {
        let queue = StartQueue::new(2);
        let endless = queue.refill_turn("org").await.hold_during(std::future::pending::<()>());
        let next = timeout(2 * MAX_REFILL_TURN, queue.refill_turn("org"));
        tokio::select! {
            () = endless => unreachable!(),
            turn = next => assert!(turn.is_ok()),
        }
    }

    #[tokio::test(start_paused = true)]
    async fn an_urgent_start_that_never_ends_only_delays_a_refill() {
        let queue = StartQueue::new(2);
        let _endless = queue.urgent_turn();
        assert!(queue.refill_turn("other").now_or_never().is_none());
        assert!(timeout(2 * MAX_REFILL_DELAY, queue.refill_turn("other")).await.is_ok());
    }
}
