//! Makes the changes to one function run one at a time, in the order of their arrival.
//!
//! A change whose program is slow to start can be overtaken. A later rollback or removal always interrupts it, and so
//! does any later change if its own caller has left.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use hearth_fair::{FairSemaphore, Permit, Share};
use hearth_model::{DEFAULT_ORG, FunctionKey};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::error::{Code, Result};

/// How many changes one function may have, counting the one that is running.
const MAX_CHANGES: usize = 9;
/// How many functions may be deployed at once. Each deploy runs a sandbox outside the memory budget. One org gets at
/// most half of these.
const MAX_DEPLOYING: usize = 32;
/// The same bound for each org, other than the operator's.
const MAX_DEPLOYING_PER_ORG: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ChangeKind {
    Deploy,
    RollbackOrRemoval,
    /// The current version is served afresh, after a secret has changed.
    Renewal,
}

/// The ticket numbers of a function's newest changes. Numbers begin at 1, so 0 means that there has been none.
#[derive(Clone, Copy, Default)]
struct Newest {
    any: u64,
    rollback_or_removal: u64,
}

/// The changes to one function. Each of their tickets holds a reference to this.
#[derive(Default)]
struct ChangeQueue {
    /// The change whose turn it is holds this. Tokio's mutex is fair, which gives the order.
    running: Arc<tokio::sync::Mutex<()>>,
    newest: watch::Sender<Newest>,
    /// The function's deploys share one slot, as only one of them runs at a time.
    deploy_slot: Mutex<Weak<Permit>>,
}

/// The queues of changes of all functions.
pub struct Turns {
    queues: Mutex<BTreeMap<FunctionKey, Weak<ChangeQueue>>>,
    deploy_slots: FairSemaphore,
}

/// A change's place in its function's queue.
pub struct Ticket {
    queue: Arc<ChangeQueue>,
    number: u64,
    caller_left: CancellationToken,
    _deploy_slot: Option<Arc<Permit>>,
}

/// The right to change a function. Dropping it lets the next change run.
pub struct Turn {
    ticket: Ticket,
    _running: OwnedMutexGuard<()>,
}

impl Default for Turns {
    fn default() -> Self {
        Self { queues: Mutex::default(), deploy_slots: FairSemaphore::new(MAX_DEPLOYING, Share::Half) }
    }
}

impl Turns {
    /// Returns whether a change to the function is running or waiting.
    pub fn is_changing(&self, key: &FunctionKey) -> bool {
        self.queues.lock().get(key).is_some_and(|queue| queue.strong_count() > 0)
    }

    /// Joins the function's queue. The change's caller must hold the returned guard for as long as it waits for the
    /// outcome, because dropping the guard says that the caller has left.
    pub fn join(&self, key: &FunctionKey, kind: ChangeKind) -> Result<(Ticket, DropGuard)> {
        let mut queues = self.queues.lock();
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(key).and_then(Weak::upgrade).unwrap_or_default();
        // Each ticket holds one reference, and `queue` is one more.
        if Arc::strong_count(&queue) > MAX_CHANGES {
            return Err(Code::Overloaded
                .because(format!("{MAX_CHANGES} changes to this function are under way; try again when one is done")));
        }
        let deploy_slot = if kind == ChangeKind::Deploy { Some(self.deploy_slot(&key.org, &queue)?) } else { None };
        queues.insert(key.clone(), Arc::downgrade(&queue));

        let number = queue.newest.borrow().any + 1;
        queue.newest.send_modify(|newest| {
            newest.any = number;
            if kind == ChangeKind::RollbackOrRemoval {
                newest.rollback_or_removal = number;
            }
        });
        let caller_left = CancellationToken::new();
        let ticket = Ticket { queue, number, caller_left: caller_left.clone(), _deploy_slot: deploy_slot };
        Ok((ticket, caller_left.drop_guard()))
    }

    /// Returns the slot that the function's other deploys hold, or else takes a free one.
    fn deploy_slot(&self, org: &str, queue: &ChangeQueue) -> Result<Arc<Permit>> {
        let mut shared_slot = queue.deploy_slot.lock();
        if let Some(slot) = shared_slot.upgrade() {
            return Ok(slot);
        }
        let deploying = self.deploy_slots.held_by(org);
        if org != DEFAULT_ORG && deploying >= MAX_DEPLOYING_PER_ORG {
            return Err(Code::Overloaded
                .because(format!("the org is deploying {deploying} functions; try again when one is done")));
        }
        let slot = self.deploy_slots.try_acquire(org).map(Arc::new).ok_or_else(|| {
            Code::Overloaded.because("too many functions are being deployed; try again when one is done")
        })?;
        *shared_slot = Arc::downgrade(&slot);
        Ok(slot)
    }
}

impl Ticket {
    pub async fn wait_for_turn(self) -> Turn {
        let running = self.queue.running.clone().lock_owned().await;
        Turn { ticket: self, _running: running }
    }

    /// Waits until a later change has the right to interrupt this one.
    async fn overtaken(&self) {
        let mut for_rollbacks = self.queue.newest.subscribe();
        let mut for_any = self.queue.newest.subscribe();
        let later_rollback =
            async { drop(for_rollbacks.wait_for(|newest| newest.rollback_or_removal > self.number).await) };
        let later_change_after_caller_left = async {
            self.caller_left.cancelled().await;
            drop(for_any.wait_for(|newest| newest.any > self.number).await);
        };
        tokio::select! {
            () = later_rollback => {}
            () = later_change_after_caller_left => {}
        }
    }
}

impl Turn {
    /// Runs a slow step of the change, and fails if the change is overtaken meanwhile. `work` must be cancel safe.
    pub async fn unless_overtaken<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            () = self.ticket.overtaken() => Err(Code::Conflict
                .because("a later change to the function came while this version was starting, so this one was given up")),
            outcome = work => Ok(outcome),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks for a change to each of these functions, and returns those that were admitted.
    fn join_all(turns: &Turns, org: &str, change: ChangeKind, functions: impl Iterator<Item = usize>) -> Vec<Ticket> {
        let key = |number: usize| FunctionKey { org: org.into(), name: number.to_string() };
        functions.filter_map(|number| turns.join(&key(number), change).ok()).map(|(ticket, _)| ticket).collect()
    }

    #[test]
    fn one_function_has_at_most_9_changes() {
        assert_eq!(join_all(&Turns::default(), "acme", ChangeKind::Deploy, [0; 20].into_iter()).len(), 9);
    }

    #[test]
    fn an_org_deploys_at_most_4_functions_at_once() {
        assert_eq!(join_all(&Turns::default(), "acme", ChangeKind::Deploy, 0..20).len(), 4);
    }

    #[test]
    fn the_default_orgs_deploys_leave_room_for_another_org() {
        let turns = Turns::default();
        let held = join_all(&turns, DEFAULT_ORG, ChangeKind::Deploy, 0..40);
        assert_eq!(held.len(), 16);
        assert_eq!(join_all(&turns, "acme", ChangeKind::Deploy, 0..4).len(), 4);
    }

    #[test]
    fn rotations_do_not_count_as_deploys() {
        let turns = Turns::default();
        let _held = join_all(&turns, "acme", ChangeKind::Renewal, 0..40);
        assert_eq!(join_all(&turns, "acme", ChangeKind::Deploy, 40..44).len(), 4);
    }

    fn join(turns: &Turns, kind: ChangeKind) -> (Ticket, DropGuard) {
        turns.join(&FunctionKey { org: "acme".into(), name: "app".into() }, kind).unwrap()
    }

    async fn is_overtaken(ticket: Ticket) -> bool {
        ticket.wait_for_turn().await.unless_overtaken(async {}).await.is_err()
    }

    #[tokio::test]
    async fn a_rollback_interrupts_an_earlier_deploy() {
        let turns = Turns::default();
        let (deploy, _caller) = join(&turns, ChangeKind::Deploy);
        let _rollback = join(&turns, ChangeKind::RollbackOrRemoval);
        assert!(is_overtaken(deploy).await);
    }

    #[tokio::test]
    async fn a_deploy_waits_for_an_earlier_one_whose_caller_is_waiting() {
        let turns = Turns::default();
        let (first, _caller) = join(&turns, ChangeKind::Deploy);
        let _second = join(&turns, ChangeKind::Deploy);
        assert!(!is_overtaken(first).await);
    }

    #[tokio::test]
    async fn a_deploy_interrupts_an_earlier_one_whose_caller_has_left() {
        let turns = Turns::default();
        let (first, caller) = join(&turns, ChangeKind::Deploy);
        drop(caller);
        let _second = join(&turns, ChangeKind::Deploy);
        assert!(is_overtaken(first).await);
    }
}
