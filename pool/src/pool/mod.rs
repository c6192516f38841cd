//! This module is a function's warm pool. A pool keeps sandboxes ready, queues requests, and gives each a [`Lease`].
//!
//! The decisions are made by the state machine in `state`. [`Pool`] turns what happens into events for that machine,
//! and `dispatch` carries out the actions that come back. `slot_task` starts and tracks each sandbox.

mod config;
mod cpu_sample;
mod dispatch;
mod factory;
mod footprint;
mod lease;
mod reply;
mod slot_task;
mod state;

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

pub use self::config::{PoolConfig, PoolCounts};
pub use self::factory::{Origin, SandboxFactory};
use self::footprint::Footprint;
pub use self::lease::{FailureProbe, Lease, StartKind};
pub use self::reply::Reply;
pub use self::state::{Cut, RunOn};
use self::state::{Event, GrantSource, PoolState, Ticket};
use crate::budget::{Consumer, Denial, QuotaCharge, ReclaimScope, Usage};
use crate::host::Host;
use crate::sandbox::Sandbox;
use crate::startup::StartError;

/// Why a request got no lease.
#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error("the queue is full")]
    QueueFull,
    #[error(transparent)]
    Start(StartError),
    #[error("the pool is closed")]
    Closed,
}

/// A lease together with the factory that made its sandbox, which tells the caller which version will serve it.
type LeaseResult<F> = Result<(Lease, Arc<F>), LeaseError>;

/// A sandbox that belongs to a pool.
struct PooledSandbox<F> {
    sandbox: Arc<Sandbox>,
    origin: Origin,
    factory: Arc<F>,
    /// The token that `Pool::take` cancels, so that the slot's task stops tracking the sandbox.
    given_away: CancellationToken,
}

/// The part of a pool that its lock protects.
struct Inner<F: SandboxFactory> {
    state: PoolState<Arc<PooledSandbox<F>>>,
    /// The factory of the current version.
    factory: Arc<F>,
    /// Where to send the result for each waiting request.
    waiters: HashMap<Ticket, oneshot::Sender<LeaseResult<F>>>,
    last_ticket: Ticket,
    /// The error that waiting requests get when they are rejected for a failed start.
    last_start_error: Option<StartError>,
    /// When the timer task will next send an `Event::Tick`.
    next_tick_at: Option<Instant>,
    footprint: Footprint,
    last_request: Instant,
}

/// The sandboxes of one function or template, and the requests that wait for them.
pub struct Pool<F: SandboxFactory> {
    host: Arc<Host>,
    inner: Mutex<Inner<F>>,
    /// The signal that wakes the timer task when `next_tick_at` has moved earlier, or the pool has been dropped.
    timer_changed: Arc<Notify>,
    /// Whether any request is waiting, which makes the pool's starts urgent.
    has_waiters: watch::Sender<bool>,
}

impl<F: SandboxFactory> Pool<F> {
    /// Creates a pool, which begins to start warm sandboxes at once. It keeps them until `close` is called.
    pub fn open(host: Arc<Host>, factory: Arc<F>) -> Arc<Self> {
        let inner = Inner {
            state: PoolState::new(factory.pool_config(), host.cores),
            factory,
            waiters: HashMap::new(),
            last_ticket: 0,
            last_start_error: None,
            next_tick_at: None,
            footprint: Footprint::default(),
            last_request: Instant::now(),
        };
        let pool = Arc::new(Self {
            host,
            inner: Mutex::new(inner),
            timer_changed: Arc::default(),
            has_waiters: watch::Sender::new(false),
        });

        pool.host.budget.register(Arc::<Self>::downgrade(&pool));
        let timer = Self::run_timer(Arc::downgrade(&pool), pool.timer_changed.clone());
        pool.host.spawn(pool.host.closing.clone().run_until_cancelled_owned(timer));
        // The first tick starts the warm sandboxes.
        pool.apply(|_| Event::Tick);
        pool
    }

    /// Returns the factory of the current version.
    pub fn factory(&self) -> Arc<F> {
        self.inner.lock().factory.clone()
    }

    /// Returns whether a start has just had to wait for the host's memory.
    pub fn is_short_of_memory(&self) -> bool {
        self.inner.lock().footprint.is_waiting_for_memory()
    }

    /// Returns whether a start is waiting because the org's quota is fully in use.
    pub fn is_over_quota(&self) -> bool {
        self.inner.lock().footprint.current_denial() == Some(Denial::OverQuota)
    }

    /// Returns whether a new request would have to wait for another to end.
    pub fn is_full(&self) -> bool {
        let inner = self.inner.lock();
        let may_grow = inner.footprint.current_denial().is_none();
        inner.state.is_full(may_grow, Instant::now())
    }

    pub fn counts(&self) -> PoolCounts {
        self.inner.lock().state.counts()
    }

    /// Switches to a new version. Requests that are already in a sandbox finish there. All others, including those that
    /// are waiting, get the new version.
    pub fn switch_to(self: &Arc<Self>, factory: Arc<F>) {
        self.apply(|inner| {
            inner.factory = factory;
            Event::VersionChanged(inner.factory.pool_config())
        });
    }

    /// Rejects all waiting and future requests. Requests that are already in a sandbox finish.
    ///
    /// This may be called again, to let the used sandboxes run on for less long.
    pub fn close(self: &Arc<Self>, run_on: RunOn) {
        self.apply(|_| Event::Closed(run_on));
    }

    /// Returns whether any sandbox has had a request, and is not being destroyed yet.
    pub fn has_used_sandboxes(&self) -> bool {
        self.inner.lock().state.used_count() > 0
    }

    /// Waits in the queue until a sandbox can take the request. A caller that drops the future only loses its place in
    /// the queue.
    ///
    /// Set `is_retry` for a request that has had a lease before, but never reached the function. It then goes first.
    pub async fn lease(self: &Arc<Self>, mut is_retry: bool) -> LeaseResult<F> {
        loop {
            let (lease, factory) = self.wait_in_queue(is_retry).await?;
            match lease.into_alive() {
                Some(lease) => return Ok((lease, factory)),
                None => is_retry = true,
            }
        }
    }

    /// Takes a warm sandbox out of the pool for good, if one is ready now. The pool starts another in its place.
    pub fn take(self: &Arc<Self>) -> Option<(Arc<Sandbox>, StartKind, Arc<F>)> {
        loop {
            let mut taken = None;
            self.apply(|inner| {
                inner.last_request = Instant::now();
                taken = inner.state.take_warm(inner.last_request);
                Event::Tick
            });
            let pooled = taken?;
            if pooled.sandbox.is_alive() {
                pooled.given_away.cancel();
                pooled.sandbox.thaw();
                let start = StartKind::of_pooled(GrantSource::Warm, pooled.origin);
                return Some((pooled.sandbox.clone(), start, pooled.factory.clone()));
            }
        }
    }

    /// Queues one request, and waits for its lease or its rejection. The lease's sandbox may have died meanwhile.
    async fn wait_in_queue(self: &Arc<Self>, is_retry: bool) -> LeaseResult<F> {
        let (sender, receiver) = oneshot::channel();
        let mut guard = WaitGuard { pool: self, ticket: None };
        self.apply(|inner| {
            inner.last_ticket += 1;
            let ticket = inner.last_ticket;
            inner.waiters.insert(ticket, sender);
            inner.last_request = Instant::now();
            guard.ticket = Some(ticket);
            if is_retry { Event::Retried(ticket) } else { Event::Arrived(ticket) }
        });

        let result = receiver.await.unwrap_or(Err(LeaseError::Closed));
        // The request has left the queue, so the guard must not cancel it.
        guard.ticket = None;
        result
    }
}

impl<F: SandboxFactory> Consumer for Pool<F> {
    fn quota_charge(&self) -> QuotaCharge {
        self.factory().quota_charge()
    }

    fn usage(&self) -> Usage {
        let inner = self.inner.lock();
        Usage {
            sandboxes: inner.footprint.bytes_by_slot.len() as u64,
            used_bytes: inner.footprint.bytes_by_slot.values().sum(),
            bytes_per_sandbox: inner.footprint.bytes_per_sandbox(),
            exiting: inner.state.exiting(),
            has_inactive: inner.state.has_inactive(),
            can_drain: inner.state.has_active() && !inner.footprint.has_just_drained(),
            is_waiting_for_memory: inner.footprint.is_waiting_for_memory(),
            last_request: inner.last_request,
        }
    }

    fn reclaim(self: Arc<Self>, scope: ReclaimScope) {
        self.apply(|inner| {
            if scope == ReclaimScope::Any {
                inner.footprint.record_drain();
            }
            Event::Reclaim(scope)
        });
    }
}

impl<F: SandboxFactory> Drop for Pool<F> {
    fn drop(&mut self) {
        // The timer task wakes, finds that the pool is gone, and ends.
        self.timer_changed.notify_one();
    }
}

/// A guard that takes a request out of the queue if its caller stops waiting.
struct WaitGuard<'a, F: SandboxFactory> {
    pool: &'a Arc<Pool<F>>,
    /// The request's ticket, for as long as the request has no result.
    ticket: Option<Ticket>,
}

impl<F: SandboxFactory> Drop for WaitGuard<'_, F> {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            self.pool.apply(|inner| {
                inner.waiters.remove(&ticket);
                Event::Cancelled(ticket)
            });
        }
    }
}
