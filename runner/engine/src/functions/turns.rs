//! Changes to one function take turns. One whose program is slow to start gives way to a later rollback or removal,
//! and, once its own caller has left, to any later change.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use hearth_fair::{FairSemaphore, Permit, Share};
use hearth_model::{DEFAULT_ORG, FunctionKey};
use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::error::{Code, Result};

/// At one function, with the one whose turn it is.
const MAX_CHANGES: usize = 9;
/// Functions that are being deployed at once. Each runs a sandbox outside the memory budget. One org has at most half.
const MAX_DEPLOYING: usize = 32;
/// For any org but the operator's.
const MAX_DEPLOYING_IN_AN_ORG: usize = 4;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Deploy,
    Undo,
    /// Of the current version, after a secret has changed.
    Renewal,
}

/// The numbers of the newest changes, in the order of arrival.
#[derive(Clone, Copy, Default)]
struct Newest {
    change: u64,
    undo: u64,
}

#[derive(Default)]
struct Line {
    lock: Arc<tokio::sync::Mutex<()>>,
    newest: watch::Sender<Newest>,
    /// The function's deploys share one slot, as only one of them runs at a time.
    deploy_slot: Mutex<Weak<Permit>>,
}

pub struct Turns {
    lines: Mutex<BTreeMap<FunctionKey, Weak<Line>>>,
    deploy_slots: FairSemaphore,
}

impl Default for Turns {
    fn default() -> Self {
        Self { lines: Mutex::default(), deploy_slots: FairSemaphore::new(MAX_DEPLOYING, Share::Half) }
    }
}

pub struct Place {
    line: Arc<Line>,
    number: u64,
    caller_left: CancellationToken,
    _deploy_slot: Option<Arc<Permit>>,
}

pub struct Turn {
    place: Place,
    _lock: OwnedMutexGuard<()>,
}

impl Turns {
    pub fn is_changing(&self, key: &FunctionKey) -> bool {
        self.lines.lock().get(key).is_some_and(|line| line.strong_count() > 0)
    }

    /// The caller holds the guard for as long as it waits for the outcome.
    pub fn join(&self, key: &FunctionKey, change: Change) -> Result<(Place, DropGuard)> {
        let mut lines = self.lines.lock();
        lines.retain(|_, line| line.strong_count() > 0);
        let line = lines.get(key).and_then(Weak::upgrade).unwrap_or_default();
        if Arc::strong_count(&line) > MAX_CHANGES {
            return Err(Code::Overloaded
                .because(format!("{MAX_CHANGES} changes to this function are under way; try again when one is done")));
        }
        let deploy_slot = (change == Change::Deploy).then(|| self.deploy_slot(&key.org, &line)).transpose()?;
        lines.insert(key.clone(), Arc::downgrade(&line));
        let number = line.newest.borrow().change + 1;
        let caller_left = CancellationToken::new();
        line.newest.send_modify(|newest| {
            *newest = Newest { change: number, undo: if change == Change::Undo { number } else { newest.undo } };
        });
        Ok((
            Place { line, number, caller_left: caller_left.clone(), _deploy_slot: deploy_slot },
            caller_left.drop_guard(),
        ))
    }

    fn deploy_slot(&self, org: &str, line: &Line) -> Result<Arc<Permit>> {
        let mut shared = line.deploy_slot.lock();
        if let Some(slot) = shared.upgrade() {
            return Ok(slot);
        }
        let deploying = self.deploy_slots.held_by(org);
        if org != DEFAULT_ORG && deploying >= MAX_DEPLOYING_IN_AN_ORG {
            return Err(Code::Overloaded
                .because(format!("the org is deploying {deploying} functions; try again when one is done")));
        }
        let slot = self.deploy_slots.try_acquire(org).map(Arc::new).ok_or_else(|| {
            Code::Overloaded.because("too many functions are being deployed; try again when one is done")
        })?;
        *shared = Arc::downgrade(&slot);
        Ok(slot)
    }
}

impl Place {
    pub async fn turn(self) -> Turn {
        Turn { _lock: self.line.lock.clone().lock_owned().await, place: self }
    }
}

impl Turn {
    /// `work` must be cancel safe.
    pub async fn unless_overtaken<T>(&self, work: impl Future<Output = T>) -> Result<T> {
        let Place { line, number, caller_left, .. } = &self.place;
        let arrival =
            async |of: fn(&Newest) -> u64| drop(line.newest.subscribe().wait_for(|newest| of(newest) > *number).await);
        let abandoned = async {
            caller_left.cancelled().await;
            arrival(|newest| newest.change).await;
        };
        tokio::select! {
            biased;
            () = arrival(|newest| newest.undo) => {}
            () = abandoned => {}
            outcome = work => return Ok(outcome),
        }
        Err(Code::Conflict
            .because("a later change to the function came while this version was starting, so this one was given up"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Asks for a change to each of these functions, and returns those that were admitted.
    fn join_all(turns: &Turns, org: &str, change: Change, functions: impl Iterator<Item = usize>) -> Vec<Place> {
        let key = |number: usize| FunctionKey { org: org.into(), name: number.to_string() };
        functions.filter_map(|number| turns.join(&key(number), change).ok()).map(|(place, _)| place).collect()
    }

    #[test]
    fn one_function_has_at_most_9_changes() {
        assert_eq!(join_all(&Turns::default(), "acme", Change::Deploy, [0; 20].into_iter()).len(), 9);
    }

    #[test]
    fn an_org_deploys_at_most_4_functions_at_once() {
        assert_eq!(join_all(&Turns::default(), "acme", Change::Deploy, 0..20).len(), 4);
    }

    #[test]
    fn the_default_orgs_deploys_leave_room_for_another_org() {
        let turns = Turns::default();
        let held = join_all(&turns, DEFAULT_ORG, Change::Deploy, 0..40);
        assert_eq!(held.len(), 16);
        assert_eq!(join_all(&turns, "acme", Change::Deploy, 0..4).len(), 4);
    }

    #[test]
    fn rotations_do_not_count_as_deploys() {
        let turns = Turns::default();
        let _held = join_all(&turns, "acme", Change::Renewal, 0..40);
        assert_eq!(join_all(&turns, "acme", Change::Deploy, 40..44).len(), 4);
    }
}
