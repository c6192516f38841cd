//! The order in which a host starts sandboxes.

use std::time::Duration;

use hearth_fair::{FairSemaphore, Permit, Share};
use tokio::sync::watch;
use tokio::time::timeout;

/// How long a refill gives way to urgent starts. Without a bound, one slow program would stop every org's refills.
const MAX_REFILL_DELAY: Duration = Duration::from_secs(2);
/// How long a refill keeps its turn. A program that takes longer to start must not hold up other refills.
const MAX_REFILL_TURN: Duration = Duration::from_secs(10);

pub(crate) struct StartQueue {
    /// A start is bound by CPU, so more of them at once only makes each slower.
    slots: FairSemaphore,
    /// A refill holds one while its sandbox and its program start.
    refills: FairSemaphore,
    /// The number of starts that a request waits for.
    urgent: watch::Sender<usize>,
}

/// Held for as long as a pool's start takes.
pub(crate) enum Turn<'a> {
    Refill { _permit: Permit },
    Urgent(&'a StartQueue),
}

impl StartQueue {
    pub fn new(cores: usize) -> Self {
        Self {
            slots: FairSemaphore::new(cores + 1, Share::All),
            refills: FairSemaphore::new(2 * cores.div_ceil(2), Share::Half),
            urgent: watch::Sender::new(0),
        }
    }

    /// Held while the runtime boots or restores a sandbox.
    pub async fn slot(&self, org: &str) -> Permit {
        self.slots.acquire(org).await
    }

    /// One org's refills take at most half the cores, and each first gives way to starts that a request waits for.
    pub async fn refill_turn(&self, org: &str) -> Turn<'_> {
        let permit = self.refills.acquire(org).await;
        let _ = timeout(MAX_REFILL_DELAY, self.urgent.subscribe().wait_for(|&count| count == 0)).await;
        Turn::Refill { _permit: permit }
    }

    pub fn urgent_turn(&self) -> Turn<'_> {
        self.urgent.send_modify(|count| *count += 1);
        Turn::Urgent(self)
    }
}

impl Turn<'_> {
    /// Holds the turn while `start` runs, or for a refill, until `MAX_REFILL_TURN` is over.
    pub async fn during<T>(self, start: impl Future<Output = T>) -> T {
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
            queue.urgent.send_modify(|count| *count -= 1);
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
        let slow = Vec::from_iter(std::iter::from_fn(|| queue.refill_turn("slow").now_or_never()));
        assert_eq!(slow.len(), 1);
        assert!(queue.refill_turn("other").now_or_never().is_some());
    }

    #[tokio::test(start_paused = true)]
    async fn a_refill_that_never_ends_gives_its_turn_up() {
        let queue = StartQueue::new(2);
        let endless = queue.refill_turn("org").await.during(std::future::pending::<()>());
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
