//! One slot of a pool: it waits for its turn and for memory, gets its sandbox, and follows that until it is gone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::ledger::{Event, Slot};
use super::{Member, Pool, SandboxFactory};
use crate::budget::{ASK_EVERY, Refusal, Standing, Tenant};
use crate::starts::Turn;
use crate::{Claim, End};

/// For a function's first sandbox, before any has been measured.
const FIRST_ESTIMATE: u64 = 32 << 20;
/// A working sandbox needs a moment to finish its requests.
const DRAIN_EVERY: Duration = Duration::from_millis(500);

/// A pool's part of the host's memory.
#[derive(Default)]
pub(super) struct Footprint {
    by_slot: HashMap<Slot, u64>,
    /// Of the newest sandbox, when it was ready.
    fresh: Option<u64>,
    last_refusal: Option<(Instant, Refusal)>,
    last_drain: Option<Instant>,
}

impl Footprint {
    fn need(&self) -> u64 {
        self.fresh.unwrap_or(FIRST_ESTIMATE)
    }

    /// Why a start is waiting, if one is.
    pub fn refusal(&self) -> Option<Refusal> {
        self.last_refusal.filter(|(at, _)| at.elapsed() < ASK_EVERY * 5).map(|(_, refusal)| refusal)
    }

    pub fn is_wanting(&self) -> bool {
        self.refusal() == Some(Refusal::NoMemory)
    }
}

impl<V: SandboxFactory> Tenant for Pool<V> {
    fn claim(&self) -> Claim {
        self.source().claim()
    }

    fn standing(&self) -> Standing {
        let state = self.state.lock();
        Standing {
            sandboxes: state.memory.by_slot.len() as u64,
            used: state.memory.by_slot.values().sum(),
            need: state.memory.need(),
            leaving: state.ledger.leaving(),
            has_resting: state.ledger.has_resting(),
            can_drain: state.ledger.working() > 0
                && state.memory.last_drain.is_none_or(|at| at.elapsed() >= DRAIN_EVERY),
            is_wanting: state.memory.is_wanting(),
            last_request: state.last_request,
        }
    }

    fn make_way(self: Arc<Self>, working: bool) {
        self.apply(|state| {
            state.memory.last_drain = working.then(Instant::now).or(state.memory.last_drain);
            Event::Squeezed { working }
        });
    }
}

impl<V: SandboxFactory> Pool<V> {
    pub(super) async fn fill(self: Arc<Self>, slot: Slot, source: Arc<V>) {
        let last_event = match self.await_room(slot).await {
            None => Event::StartSkipped(slot),
            Some(turn) => match turn.during(source.clone().start()).await {
                Err(error) => {
                    self.state.lock().last_failure = Some(error);
                    Event::StartFailed(slot)
                }
                Ok((sandbox, origin)) => {
                    self.follow(
                        slot,
                        Member { sandbox: Arc::new(sandbox), origin, source, taken: CancellationToken::new() },
                    )
                    .await;
                    Event::Gone(slot)
                }
            },
        };
        self.apply(|state| {
            state.memory.by_slot.remove(&slot);
            last_event
        });
        self.host.budget.relieve();
    }

    /// A refill becomes urgent when a request arrives, and a start stops being so when the requests have been served.
    async fn await_room(&self, slot: Slot) -> Option<Turn<'_>> {
        let org = self.claim().org;
        let mut has_waiters = self.has_waiters.subscribe();
        loop {
            let refill_turn = tokio::select! {
                biased;
                () = self.host.closing.cancelled() => return None,
                _ = has_waiters.wait_for(|&has| has) => None,
                turn = self.host.starts.refill_turn(&org) => Some(turn),
            };
            if !self.state.lock().ledger.is_starting(slot) {
                return None;
            }
            let reserve = || {
                let memory = &mut self.state.lock().memory;
                memory.by_slot.insert(slot, memory.need());
            };
            match self.host.budget.admit(self, refill_turn.is_none(), reserve) {
                Ok(()) => return Some(refill_turn.unwrap_or_else(|| self.host.starts.urgent_turn())),
                Err(_) if refill_turn.is_some() => return None,
                Err(refusal) => self.state.lock().memory.last_refusal = Some((Instant::now(), refusal)),
            }
            tokio::time::sleep(ASK_EVERY).await;
        }
    }

    async fn follow(self: &Arc<Self>, slot: Slot, member: Member<V>) {
        let Member { sandbox, source, .. } = &member;
        let taken = member.taken.clone();
        let id = sandbox.id().to_owned();
        let source = source.clone();
        let mut watch = sandbox.watch();
        let mut memory = sandbox.memory();
        self.apply(|state| {
            state.memory.fresh = Some(*memory.borrow()).filter(|&bytes| bytes > 0);
            Event::Started(slot, Arc::new(member))
        });
        let end = loop {
            let bytes = *memory.borrow_and_update();
            self.state.lock().memory.by_slot.insert(slot, bytes);
            self.host.budget.relieve();
            tokio::select! {
                biased;
                () = taken.cancelled() => return,
                end = watch.ended() => break end,
                Ok(()) = memory.changed() => {}
            }
        };
        self.apply(|_| Event::Died(slot));
        watch.gone().await;
        if end != End::Retired {
            source.mourn(&id, &end);
        }
    }
}
