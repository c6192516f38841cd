//! This module is the task that runs for each slot of a pool. The task waits for its turn and for memory, starts a
//! sandbox, and reports on that sandbox to the pool until it is gone.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::factory::SandboxFactory;
use super::state::{Event, Slot};
use super::{Pool, PooledSandbox};
use crate::budget::{ADMISSION_RETRY_INTERVAL, Consumer, Urgency};
use crate::sandbox::EndReason;
use crate::start_queue::Turn;

impl<F: SandboxFactory> Pool<F> {
    /// Runs a slot from `Action::Start` until the event that frees it.
    pub(super) async fn run_slot(self: Arc<Self>, slot: Slot, factory: Arc<F>) {
        let last_event = match self.await_admission(slot).await {
            None => Event::StartSkipped(slot),
            Some(turn) => match turn.hold_during(factory.clone().start()).await {
                Err(error) => {
                    self.inner.lock().last_start_error = Some(error);
                    Event::StartFailed(slot)
                }
                Ok((sandbox, origin)) => {
                    let given_away = CancellationToken::new();
                    let pooled = PooledSandbox { sandbox: Arc::new(sandbox), origin, factory, given_away };
                    self.track_sandbox(slot, pooled).await;
                    Event::Gone(slot)
                }
            },
        };
        self.apply(|inner| {
            inner.footprint.bytes_by_slot.remove(&slot);
            last_event
        });
        self.host.budget.enforce_limit();
    }

    /// Waits for a [`Turn`] to start, and for the budget's permission. Returns `None` if the start is to be skipped:
    /// the host is closing, the slot is no longer wanted, or the budget has denied a refill.
    ///
    /// The start is urgent for as long as any request waits in the pool, so its urgency can change while it waits.
    async fn await_admission(&self, slot: Slot) -> Option<Turn<'_>> {
        let org = self.quota_charge().org;
        let mut has_waiters = self.has_waiters.subscribe();
        loop {
            let refill_turn = tokio::select! {
                biased;
                () = self.host.closing.cancelled() => return None,
                _ = has_waiters.wait_for(|&has_waiters| has_waiters) => None,
                turn = self.host.start_queue.refill_turn(&org) => Some(turn),
            };
            if !self.inner.lock().state.is_starting(slot) {
                return None;
            }

            let urgency = if refill_turn.is_some() { Urgency::Refill } else { Urgency::Urgent };
            let reserve = || self.inner.lock().footprint.reserve(slot);
            match self.host.budget.admit(self, urgency, reserve) {
                Ok(()) => return Some(refill_turn.unwrap_or_else(|| self.host.start_queue.urgent_turn())),
                Err(_) if urgency == Urgency::Refill => return None,
                Err(denial) => self.inner.lock().footprint.record_denial(denial),
            }
            tokio::time::sleep(ADMISSION_RETRY_INTERVAL).await;
        }
    }

    /// Hands a started sandbox to the pool, and keeps its memory up to date in the budget. Returns once the sandbox is
    /// gone or has been given away.
    async fn track_sandbox(self: &Arc<Self>, slot: Slot, pooled: PooledSandbox<F>) {
        let given_away = pooled.given_away.clone();
        let id = pooled.sandbox.id().to_owned();
        let factory = pooled.factory.clone();
        let mut phases = pooled.sandbox.watch_phases();
        let mut memory = pooled.sandbox.watch_memory();
        self.apply(|inner| {
            inner.footprint.newest_sandbox_bytes = *memory.borrow();
            Event::Started(slot, Arc::new(pooled))
        });

        let reason = loop {
            let bytes = *memory.borrow_and_update();
            self.inner.lock().footprint.bytes_by_slot.insert(slot, bytes);
            self.host.budget.enforce_limit();
            tokio::select! {
                biased;
                () = given_away.cancelled() => return,
                reason = phases.ended() => break reason,
                Ok(()) = memory.changed() => {}
            }
        };

        self.apply(|_| Event::Died(slot));
        phases.gone().await;
        if reason != EndReason::Retired {
            factory.on_exit(&id, &reason);
        }
    }
}
