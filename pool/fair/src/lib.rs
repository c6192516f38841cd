//! A semaphore that shares its permits fairly between orgs.
//!
//! tokio's semaphore has one queue, so an org that asks for many permits makes all others wait. Here each org has its
//! own queue. A free permit goes to the waiting org that holds the fewest, and orgs that hold equally many take turns.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::oneshot;

/// The most that one org may hold.
#[derive(Debug, Clone, Copy)]
pub enum Share {
    /// Every permit. Use this only for work that is short whatever the org does.
    All,
    /// Half of the permits that other orgs do not hold, rounded up. The rest stays free for the next org to come.
    Half,
    /// One permit.
    One,
}

/// Clones share the same permits.
#[derive(Clone)]
pub struct FairSemaphore(Arc<Mutex<State>>);

struct State {
    share: Share,
    free: usize,
    /// It increases with each request and each grant, and so puts them in order.
    clock: u64,
    /// Only orgs that hold a permit or wait for one are here.
    accounts: HashMap<Arc<str>, Account>,
}

struct Account {
    held: usize,
    /// The clock at the org's last grant, or at its arrival if it has had none.
    served_at: u64,
    /// By ticket, which is the order of arrival.
    waiters: BTreeMap<u64, Waiter>,
}

struct Waiter {
    count: usize,
    grant: oneshot::Sender<()>,
}

/// Gives its permits back when it is dropped.
#[must_use]
pub struct Permit {
    semaphore: FairSemaphore,
    org: Arc<str>,
    ticket: u64,
    count: usize,
}

impl FairSemaphore {
    pub fn new(permits: usize, share: Share) -> Self {
        Self(Arc::new(Mutex::new(State { share, free: permits, clock: 0, accounts: HashMap::new() })))
    }

    /// Cancel safe.
    pub async fn acquire(&self, org: &str) -> Permit {
        self.acquire_many(org, 1).await
    }

    /// Cancel safe. It never returns if `count` is more than an org could hold on an idle host.
    pub async fn acquire_many(&self, org: &str, count: usize) -> Permit {
        let (permit, granted) = self.request(org, count);
        // Only a grant or the permit's own drop removes the sender, so this cannot fail.
        let _ = granted.await;
        permit
    }

    /// Returns `None` where `acquire` would wait.
    pub fn try_acquire(&self, org: &str) -> Option<Permit> {
        let (permit, mut granted) = self.request(org, 1);
        granted.try_recv().ok().map(|()| permit)
    }

    pub fn held_by(&self, org: &str) -> usize {
        self.0.lock().accounts.get(org).map_or(0, |account| account.held)
    }

    /// Joins the org's queue. The permit exists from now on, so that its drop also cancels a request that still waits.
    fn request(&self, org: &str, count: usize) -> (Permit, oneshot::Receiver<()>) {
        let org = Arc::<str>::from(org);
        let (grant, granted) = oneshot::channel();
        let mut state = self.0.lock();
        state.clock += 1;
        let ticket = state.clock;
        let new_account = || Account { held: 0, served_at: ticket, waiters: BTreeMap::new() };
        state.accounts.entry(org.clone()).or_insert_with(new_account).waiters.insert(ticket, Waiter { count, grant });
        state.grant_all_that_fit();
        (Permit { semaphore: self.clone(), org, ticket, count }, granted)
    }
}

impl Share {
    fn allows(self, held: usize, wanted: usize, free: usize) -> bool {
        match self {
            Self::All => wanted <= free,
            Self::Half => held + wanted <= free,
            Self::One => held + wanted <= 1 && wanted <= free,
        }
    }
}

impl State {
    fn grant_all_that_fit(&mut self) {
        loop {
            let is_eligible = |account: &&mut Account| {
                let first = account.waiters.first_key_value();
                first.is_some_and(|(_, waiter)| self.share.allows(account.held, waiter.count, self.free))
            };
            let eligible = self.accounts.values_mut().filter(is_eligible);
            let Some(account) = eligible.min_by_key(|account| (account.held, account.served_at)) else { return };
            let Some((_, waiter)) = account.waiters.pop_first() else { return };
            self.clock += 1;
            self.free -= waiter.count;
            account.held += waiter.count;
            account.served_at = self.clock;
            let _ = waiter.grant.send(());
        }
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        let state = &mut *self.semaphore.0.lock();
        let Some(account) = state.accounts.get_mut(&self.org) else { return };
        let was_granted = account.waiters.remove(&self.ticket).is_none();
        if was_granted {
            account.held -= self.count;
            state.free += self.count;
        }
        if account.held == 0 && account.waiters.is_empty() {
            state.accounts.remove(&self.org);
        }
        state.grant_all_that_fit();
    }
}
