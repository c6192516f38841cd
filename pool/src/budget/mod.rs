//! This module shares the host's memory between its consumers, which are the pools and the kept sandboxes.
//!
//! Memory is measured, not reserved: a consumer counts with what its sandboxes use now. Before a consumer starts a
//! sandbox, it asks [`Budget::admit`]. That checks the org's `quota` first and then the host's `policy`, both of which
//! are pure functions of the consumers' `usage`.
//!
//! A start is *urgent* if a request is waiting for it. Any other start is a *refill* of a warm pool.

mod policy;
mod quota;
#[cfg(test)]
mod tests;
mod usage;

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::Mutex;

pub use self::quota::{Quota, QuotaCharge, QuotaUsage};
use self::usage::Decision;
pub(crate) use self::usage::{ReclaimScope, Urgency, Usage};

/// How often an urgent start that was denied asks again.
pub(crate) const ADMISSION_RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A pool or a kept sandbox, as the budget sees it. The budget may hold its own lock while it calls these methods.
pub(crate) trait Consumer: Send + Sync {
    /// Returns what each of the consumer's sandboxes counts against its org's quota.
    fn quota_charge(&self) -> QuotaCharge;

    fn usage(&self) -> Usage;

    /// Asks the consumer to give up one sandbox. This does not wait for the memory to be free.
    fn reclaim(self: Arc<Self>, scope: ReclaimScope);
}

/// Why a sandbox may not be started now.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Denial {
    /// The host is short of memory.
    NoMemory,
    /// The org is at its quota, and another of its sandboxes is being given up. This wait delays no other org.
    QuotaBeingFreed,
    /// The org is at its quota, and none of its sandboxes can be given up.
    OverQuota,
}

/// A function that returns the quota of the org with the given name.
type QuotaLookup = Box<dyn Fn(&str) -> Quota + Send + Sync>;

/// The host's limit on memory, and the consumers that share it.
pub(crate) struct Budget {
    /// The source of quotas. Until it is set, no org has a quota.
    pub quota_of: OnceLock<QuotaLookup>,
    /// The most bytes of memory that all consumers may use together.
    pub limit: u64,
    /// This lock is held during each decision, so that two starts cannot be given the same free memory.
    consumers: Mutex<Vec<Weak<dyn Consumer>>>,
    /// Whether `enforce_limit` last found the host over its limit.
    was_over_limit: AtomicBool,
}

impl Budget {
    pub fn new(limit: u64) -> Self {
        Self { quota_of: OnceLock::new(), limit, consumers: Mutex::default(), was_over_limit: AtomicBool::new(false) }
    }

    /// Adds a consumer, which counts until it is dropped.
    pub fn register(&self, consumer: Weak<dyn Consumer>) {
        let mut consumers = self.consumers.lock();
        consumers.retain(|consumer| consumer.strong_count() > 0);
        consumers.push(consumer);
    }

    /// Returns the bytes that all consumers use together.
    pub fn used(&self) -> u64 {
        self.consumers.lock().iter().filter_map(Weak::upgrade).map(|consumer| consumer.usage().used_bytes).sum()
    }

    /// Adds up the sandboxes and the memory of one org's consumers.
    pub fn quota_usage(&self, org: &str) -> QuotaUsage {
        let consumers: Vec<_> = self.consumers.lock().iter().filter_map(Weak::upgrade).collect();
        let mut total = QuotaUsage::default();
        for consumer in &consumers {
            let charge = consumer.quota_charge();
            if *charge.org == *org {
                let usage = consumer.usage();
                total.sandboxes += usage.sandboxes;
                total.reserved += usage.sandboxes * charge.memory;
                total.used += usage.used_bytes;
            }
        }
        total
    }

    /// Decides whether `requester` may start a sandbox. If it may, this calls `reserve` under the budget's lock, and
    /// `reserve` must add the new sandbox to the requester's usage.
    ///
    /// An urgent requester that is denied should ask again soon, as another consumer may have been told to free memory.
    pub fn admit(&self, requester: &dyn Consumer, urgency: Urgency, reserve: impl FnOnce()) -> Result<(), Denial> {
        let org = requester.quota_charge().org;
        let quota = self.limiting_quota(&org);

        self.with_consumers(|consumers, usages| {
            let is_requester = |consumer: &Arc<dyn Consumer>| std::ptr::addr_eq(&**consumer, requester);
            // A consumer that has not been registered is denied.
            let Some(requester) = consumers.iter().position(is_requester) else { return Err(Denial::NoMemory) };
            let charges: Vec<_> = consumers.iter().map(|consumer| consumer.quota_charge()).collect();

            if let Some(quota) = quota {
                match quota.decide_start(&org, usages, &charges, requester, urgency) {
                    Decision::Admit => {}
                    Decision::OverQuota => return Err(Denial::OverQuota),
                    decision => {
                        reclaim_if_decided(consumers, decision);
                        return Err(Denial::QuotaBeingFreed);
                    }
                }
            }

            let orgs: Vec<&str> = charges.iter().map(|charge| &*charge.org).collect();
            let decision = policy::decide_start(self.limit, usages, &orgs, requester, urgency);
            if decision != Decision::Admit {
                reclaim_if_decided(consumers, decision);
                return Err(Denial::NoMemory);
            }
            reserve();
            Ok(())
        })
    }

    /// Reclaims one sandbox if the host is over its limit, and if any consumer can give one up. Call this whenever a
    /// consumer's memory has changed.
    pub fn enforce_limit(&self) {
        self.with_consumers(|consumers, usages| {
            self.was_over_limit.store(policy::bytes_after_exits(usages) > self.limit, Ordering::Relaxed);
            reclaim_if_decided(consumers, policy::decide_after_growth(self.limit, usages));
        });
    }

    /// Calls `enforce_limit` only if the host was last found over its limit, which is cheap enough for the path of a
    /// request. Call this when a sandbox has become reclaimable.
    pub fn enforce_limit_if_over(&self) {
        if self.was_over_limit.load(Ordering::Relaxed) {
            self.enforce_limit();
        }
    }

    /// Returns the org's quota, or `None` if the org has no limit at all.
    fn limiting_quota(&self, org: &str) -> Option<Quota> {
        let quota_of = self.quota_of.get()?;
        let quota = quota_of(org);
        if quota == Quota::default() { None } else { Some(quota) }
    }

    /// Calls `decide` under the budget's lock, with all consumers and the usage of each, in the same order.
    fn with_consumers<T>(&self, decide: impl FnOnce(&[Arc<dyn Consumer>], &[Usage]) -> T) -> T {
        let registered = self.consumers.lock();
        let consumers: Vec<_> = registered.iter().filter_map(Weak::upgrade).collect();
        let usages: Vec<_> = consumers.iter().map(|consumer| consumer.usage()).collect();
        decide(&consumers, &usages)
    }
}

fn reclaim_if_decided(consumers: &[Arc<dyn Consumer>], decision: Decision) {
    if let Decision::Reclaim { consumer, scope } = decision {
        consumers[consumer].clone().reclaim(scope);
    }
}
