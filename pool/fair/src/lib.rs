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

/// The largest part of a semaphore's permits that one org may hold.
#[derive(Debug, Clone, Copy)]
pub enum Share {
    /// An org may hold every permit. Use this only for work that is short whatever the org does.
    All,
    /// An org may hold half of the permits that other orgs do not hold, rounded up. The rest stay free for the next
    /// org that asks.
    Half,
    /// An org may hold one permit.
    One,
}

/// A semaphore with one queue for each org. Clones share the same permits.
#[derive(Clone)]
pub struct FairSemaphore(Arc<Mutex<State>>);

/// Everything that the semaphore's lock protects.
struct State {
    share: Share,
    /// The number of permits that no org holds.
    free: usize,
    /// A counter that increases with each request and each grant, and so puts them in order.
    clock: u64,
    /// The accounts of the orgs that hold a permit or wait for one. Any other org has no entry.
    accounts: HashMap<Arc<str>, Account>,
}

/// The permits that one org holds, and its requests that wait.
struct Account {
    held: usize,
    /// The value of the clock at the org's last grant, or at its first request if it has had no grant.
    served_at: u64,
    /// The waiting requests by ticket. A ticket is the clock's value at the request, so the oldest comes first.
    waiters: BTreeMap<u64, Waiter>,
}

/// A request that waits for `count` permits.
struct Waiter {
    count: usize,
    grant: oneshot::Sender<()>,
}

/// One or more permits that an org holds. Dropping this value gives them back.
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

    /// Waits until the org may have one more permit. This is cancel safe.
    pub async fn acquire(&self, org: &str) -> Permit {
        self.acquire_many(org, 1).await
    }

    /// Waits until the org may have `count` more permits, and takes them together. This is cancel safe. It never
    /// returns if `count` is more than an org could hold while all permits are free.
    pub async fn acquire_many(&self, org: &str, count: usize) -> Permit {
        let (permit, granted) = self.request(org, count);
        // Only a grant or the permit's own drop removes the sender, so this cannot fail.
        let _ = granted.await;
        permit
    }

    /// Takes a permit at once, or returns `None` if `acquire` would wait.
    pub fn try_acquire(&self, org: &str) -> Option<Permit> {
        let (permit, mut granted) = self.request(org, 1);
        match granted.try_recv() {
            Ok(()) => Some(permit),
            // Dropping the permit withdraws the request.
            Err(_) => None,
        }
    }

    /// Returns whether any request is waiting.
    pub fn has_waiters(&self) -> bool {
        self.0.lock().accounts.values().any(|account| !account.waiters.is_empty())
    }

    /// Returns whether a request of this org is waiting.
    pub fn has_waiters_of(&self, org: &str) -> bool {
        self.0.lock().accounts.get(org).is_some_and(|account| !account.waiters.is_empty())
    }

    /// Returns how many permits the org holds.
    pub fn held_by(&self, org: &str) -> usize {
        self.0.lock().accounts.get(org).map_or(0, |account| account.held)
    }

    /// Adds a request to the org's queue, and returns its permit with a receiver that signals the grant. The permit
    /// exists before the grant, so that dropping it also cancels a request that still waits.
    fn request(&self, org: &str, count: usize) -> (Permit, oneshot::Receiver<()>) {
        let org = Arc::<str>::from(org);
        let (grant, granted) = oneshot::channel();

        let mut state = self.0.lock();
        state.clock += 1;
        let ticket = state.clock;
        let new_account = || Account { held: 0, served_at: ticket, waiters: BTreeMap::new() };
        let account = state.accounts.entry(org.clone()).or_insert_with(new_account);
        account.waiters.insert(ticket, Waiter { count, grant });
        state.grant_all_that_fit();

        (Permit { semaphore: self.clone(), org, ticket, count }, granted)
    }
}

impl Share {
    /// Returns whether an org that has `held` permits may take `wanted` more while `free` are left.
    fn allows(self, held: usize, wanted: usize, free: usize) -> bool {
        match self {
            Self::All => wanted <= free,
            // For a single permit, this holds exactly while the org has under half of `held + free`.
            Self::Half => held + wanted <= free,
            Self::One => held + wanted <= 1 && wanted <= free,
        }
    }
}

impl Account {
    /// Returns whether the org has a waiting request, and its oldest request fits its share.
    fn can_be_served(&self, share: Share, free: usize) -> bool {
        match self.waiters.values().next() {
            Some(oldest) => share.allows(self.held, oldest.count, free),
            None => false,
        }
    }
}

impl State {
    /// Grants requests until no more fit. The org that holds the fewest permits goes first. Among orgs that hold
    /// equally many, the org that was served longest ago goes first.
    fn grant_all_that_fit(&mut self) {
        loop {
            let eligible = self.accounts.values_mut().filter(|account| account.can_be_served(self.share, self.free));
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

        // A grant removes the request from the queue, so a request that is still there has taken nothing.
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
