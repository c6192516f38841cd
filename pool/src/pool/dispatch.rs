//! This module connects a pool to its state machine. It passes events in, carries out the actions that come back, and
//! runs the timer that the state machine asks for.

use std::sync::{Arc, Weak};

use tokio::sync::Notify;
use tokio::time::{Instant, timeout_at};

use super::factory::SandboxFactory;
use super::lease::{Lease, Lender, StartKind};
use super::state::{Action, Cut, Event, GrantSource, Rejection, Slot};
use super::{Inner, LeaseError, Pool, PooledSandbox, cpu_sample};
use crate::sandbox::Work;

impl<F: SandboxFactory> Pool<F> {
    /// Locks the pool, lets `make_event` update it and name what has happened, and carries out the resulting actions.
    ///
    /// Sandboxes are told what to do under the lock, so that they get the actions in the order of the decisions.
    pub(super) fn apply(self: &Arc<Self>, make_event: impl FnOnce(&mut Inner<F>) -> Event<Arc<PooledSandbox<F>>>) {
        let mut results = Vec::new();
        let mut cuts = Vec::new();
        let mut inner = self.inner.lock();
        let event = make_event(&mut inner);
        for action in inner.state.step(event, Instant::now()) {
            match action {
                // A closing host starts nothing. The slot is never freed, so the state machine does not try again.
                Action::Start(_) if self.host.is_closing() => {}
                Action::Start(slot) => {
                    self.host.spawn(self.clone().run_slot(slot, inner.factory.clone()));
                }
                Action::Freeze(pooled) => pooled.sandbox.freeze(),
                Action::Thaw(pooled) => pooled.sandbox.thaw(),
                Action::Probe(slot, pooled, known) => self.probe(slot, pooled, known),
                Action::SampleCpu(used) => self.sample_cpu(&used),
                Action::Terminate(pooled) => {
                    let sandbox = pooled.sandbox.clone();
                    sandbox.terminate(move || pooled.factory.on_cut(pooled.sandbox.id(), Cut::Grace));
                }
                Action::Retire(pooled) => pooled.sandbox.retire(),
                Action::Report(pooled, cut) => cuts.push((pooled, cut)),
                Action::Grant { ticket, slot, sandbox: pooled, source } => {
                    let lease = self.new_lease(slot, &pooled, source);
                    results.push((inner.waiters.remove(&ticket), Ok((lease, pooled.factory.clone()))));
                }
                Action::Reject(ticket, rejection) => {
                    let error = inner.error_for(rejection);
                    results.push((inner.waiters.remove(&ticket), Err(error)));
                }
            }
        }
        self.advance_timer(&mut inner);
        self.publish_has_waiters(&inner);
        drop(inner);

        // This must be outside the lock. A lease that nobody receives is dropped here, and that calls `apply` again.
        for (waiter, result) in results {
            if let Some(waiter) = waiter {
                let _ = waiter.send(result);
            }
        }
        for (pooled, cut) in cuts {
            pooled.factory.on_cut(pooled.sandbox.id(), cut);
        }
    }

    fn probe(self: &Arc<Self>, slot: Slot, pooled: Arc<PooledSandbox<F>>, known: Work) {
        let pool = self.clone();
        self.host.spawn(async move {
            tokio::select! {
                biased;
                _ = pooled.sandbox.ended() => {}
                work = pooled.sandbox.probe_work(known) => pool.apply(|_| Event::Probed(slot, work)),
            }
        });
    }

    fn sample_cpu(self: &Arc<Self>, used: &[Arc<PooledSandbox<F>>]) {
        let pool = self.clone();
        let sandboxes = used.iter().map(|pooled| pooled.sandbox.clone()).collect();
        self.host.spawn(async move {
            let sample = cpu_sample::take(sandboxes, pool.host.cores).await;
            pool.apply(|_| Event::CpuSampled(sample));
        });
    }

    fn new_lease(self: &Arc<Self>, slot: Slot, pooled: &PooledSandbox<F>, source: GrantSource) -> Lease {
        let is_single_use = pooled.factory.pool_config().single_use;
        let lender = SlotLender { pool: self.clone(), slot, is_single_use, granted_at: Instant::now() };
        Lease::new(pooled.sandbox.clone(), StartKind::of_pooled(source, pooled.origin), Arc::new(lender))
    }

    /// Moves the timer earlier if the state machine needs that. The timer is never moved later, as a needless tick does
    /// no harm.
    fn advance_timer(&self, inner: &mut Inner<F>) {
        if let Some(deadline) = inner.state.next_deadline()
            && inner.next_tick_at.is_none_or(|next_tick_at| deadline < next_tick_at)
        {
            inner.next_tick_at = Some(deadline);
            self.timer_changed.notify_one();
        }
    }

    /// Updates `has_waiters`, and wakes its subscribers only if it has changed.
    fn publish_has_waiters(&self, inner: &Inner<F>) {
        let has_waiters = !inner.waiters.is_empty();
        self.has_waiters.send_if_modified(|published| {
            let has_changed = *published != has_waiters;
            *published = has_waiters;
            has_changed
        });
    }

    /// Sends the pool an `Event::Tick` each time that `next_tick_at` is reached, until the pool is dropped. The task
    /// holds no strong reference to the pool while it waits.
    pub(super) async fn run_timer(pool: Weak<Self>, timer_changed: Arc<Notify>) {
        loop {
            let next_tick_at = match pool.upgrade() {
                Some(pool) => pool.inner.lock().next_tick_at,
                None => return,
            };
            let Some(next_tick_at) = next_tick_at else {
                timer_changed.notified().await;
                continue;
            };

            let is_due = timeout_at(next_tick_at, timer_changed.notified()).await.is_err();
            if is_due && let Some(pool) = pool.upgrade() {
                pool.apply(|inner| {
                    inner.next_tick_at = None;
                    Event::Tick
                });
            }
        }
    }
}

impl<F: SandboxFactory> Inner<F> {
    /// Returns the error that a rejected request gets.
    fn error_for(&self, rejection: Rejection) -> LeaseError {
        match rejection {
            Rejection::QueueFull => LeaseError::QueueFull,
            Rejection::Closed => LeaseError::Closed,
            Rejection::StartFailed => match &self.last_start_error {
                Some(error) => LeaseError::Start(error.clone()),
                None => LeaseError::Closed,
            },
        }
    }
}

/// The lender of a pooled sandbox. It reports the end of a lease to the pool.
struct SlotLender<F: SandboxFactory> {
    pool: Arc<Pool<F>>,
    slot: Slot,
    is_single_use: bool,
    granted_at: Instant,
}

impl<F: SandboxFactory> Lender for SlotLender<F> {
    fn release(&self, is_clean: bool) {
        self.pool.apply(|_| Event::Released { slot: self.slot, is_clean, took: self.granted_at.elapsed() });
    }

    fn needs_clean_release(&self) -> bool {
        !self.is_single_use
    }

    fn allows_direct_connections(&self) -> bool {
        true
    }

    fn is_blocking_requests(&self) -> bool {
        self.pool.inner.lock().state.is_blocked_by(self.slot)
    }
}
