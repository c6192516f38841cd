//! Changes to one function take turns. One whose program is slow to start gives way to a later rollback or removal,
//! and, once its own caller has left, to any later change.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::{OwnedMutexGuard, watch};
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::db::{DEFAULT_ORG, FunctionKey};
use crate::error::{Code, Result};

/// At one function, with the one whose turn it is.
const MAX_CHANGES: usize = 9;
/// Functions that are being deployed at once. Each runs a sandbox outside the memory budget. Any org but the
/// operator's has a quarter of this.
const MAX_DEPLOYING: usize = 16;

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
}

#[derive(Default)]
pub struct Turns(Mutex<BTreeMap<FunctionKey, Weak<Line>>>);

pub struct Place {
    line: Arc<Line>,
    number: u64,
    caller_left: CancellationToken,
}

pub struct Turn {
    place: Place,
    _lock: OwnedMutexGuard<()>,
}

impl Turns {
    pub fn is_changing(&self, key: &FunctionKey) -> bool {
        self.0.lock().get(key).is_some_and(|line| line.strong_count() > 0)
    }

    /// The caller holds the guard for as long as it waits for the outcome.
    pub fn join(&self, key: &FunctionKey, change: Change) -> Result<(Place, DropGuard)> {
        let mut lines = self.0.lock();
        lines.retain(|_, line| line.strong_count() > 0);
        let line = lines.get(key).and_then(Weak::upgrade);
        if line.is_none() && change == Change::Deploy && lines.len() >= MAX_DEPLOYING {
            return Err(Code::Overloaded
                .because(format!("{MAX_DEPLOYING} functions are being deployed; try again when one is done")));
        }
        let of_org = lines.keys().filter(|other| other.org == key.org).count();
        if line.is_none() && change == Change::Deploy && key.org != DEFAULT_ORG && of_org >= MAX_DEPLOYING / 4 {
            return Err(Code::Overloaded
                .because(format!("the org is deploying {of_org} functions; try again when one is done")));
        }
        let line = line.unwrap_or_default();
        if Arc::strong_count(&line) > MAX_CHANGES {
            return Err(Code::Overloaded
                .because(format!("{MAX_CHANGES} changes to this function are under way; try again when one is done")));
        }
        lines.insert(key.clone(), Arc::downgrade(&line));
        let (number, caller_left) = (line.newest.borrow().change + 1, CancellationToken::new());
        line.newest.send_modify(|newest| {
            *newest = Newest { change: number, undo: if change == Change::Undo { number } else { newest.undo } };
        });
        Ok((Place { line, number, caller_left: caller_left.clone() }, caller_left.drop_guard()))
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
        let Place { line, number, caller_left } = &self.place;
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
#[test]
fn deploys_are_bounded_for_a_function_for_an_org_and_for_the_host() {
    let admitted = |org: &str, name: fn(usize) -> usize| {
        let (turns, key) = (Turns::default(), |at| FunctionKey { org: org.into(), name: name(at).to_string() });
        Vec::from_iter((0..20).filter_map(|at| turns.join(&key(at), Change::Deploy).ok())).len()
    };
    assert_eq!([admitted(DEFAULT_ORG, |_| 0), admitted("acme", |at| at), admitted(DEFAULT_ORG, |at| at)], [9, 4, 16]);
}
