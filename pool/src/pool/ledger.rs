//! A pool's decisions. No I/O and no clock: events and the time go in, actions come out.
//!
//! ```text
//! starting ──▶ shelf (unused, soon frozen) ──▶ serving (busy ⇄ idle ⇄ frozen) ──▶ retired ──▶ gone
//! ```
//!
//! A slot counts against `max` from `Action::Start` until `Event::Gone`, whatever version it runs.

use std::collections::VecDeque;
use std::time::Duration;

use serde::Serialize;
use tokio::time::Instant;

use super::forecast::Forecast;
use super::shelf::{Shelf, Unused};

pub(super) const FREEZE_AFTER: Duration = Duration::from_secs(1);
pub(super) const RETIRE_AFTER: Duration = Duration::from_secs(60);
/// A refill waits this long, so that the request that emptied the shelf has the CPU to itself.
const REFILL_DELAY: Duration = Duration::from_millis(25);
/// How long refills wait after the host was short of memory.
const SQUEEZED_FOR: Duration = Duration::from_secs(2);
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
/// Starts under way at once. By the time that they are done, the sandboxes at work have often served the queue.
const PARALLEL_STARTS: usize = 8;
const PARALLEL_REFILLS: usize = 2;

pub(super) type Slot = u64;
pub(super) type Ticket = u64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Rules {
    pub warm: usize,
    pub max: usize,
    pub queue: usize,
    /// At least 1.
    pub concurrency: usize,
    /// Each sandbox serves one request.
    pub single_use: bool,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct Census {
    /// Unused and ready.
    pub warm: usize,
    /// With a request in them.
    pub busy: usize,
    /// All, those being started or destroyed included.
    pub live: usize,
    pub queued: usize,
}

#[derive(Debug)]
pub(super) enum Event<S> {
    Arrived(Ticket),
    /// A request whose sandbox turned out to be dead. It has waited once, so it goes first.
    Returned(Ticket),
    Left(Ticket),
    Started(Slot, S),
    /// Also frees the slot.
    StartFailed(Slot),
    /// The start was not made: the host has no memory to spare, or the slot is no longer wanted. Frees the slot.
    StartSkipped(Slot),
    /// The host needs memory back: that of a sandbox at rest, or with `working`, that of any.
    Squeezed {
        working: bool,
    },
    /// `clean` is false if the request may still be running.
    Released {
        slot: Slot,
        clean: bool,
    },
    Died(Slot),
    Gone(Slot),
    /// A new version: all sandboxes so far are of the old one.
    Revised(Rules),
    Closed,
    Tick,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Found {
    Serving,
    OnShelf,
    JustStarted,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Refusal {
    QueueFull,
    StartFailed,
    Closed,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Action<S> {
    Start(Slot),
    Grant { ticket: Ticket, slot: Slot, sandbox: S, found: Found },
    Refuse(Ticket, Refusal),
    Freeze(S),
    Thaw(S),
    Retire(S),
}

struct Serving<S> {
    slot: Slot,
    sandbox: S,
    requests: usize,
    idle_since: Instant,
    frozen: bool,
    /// It takes no more requests, and is retired when it has none.
    draining: bool,
}

pub(super) struct Ledger<S> {
    rules: Rules,
    closed: bool,
    waiters: VecDeque<Ticket>,
    /// Of the current version.
    starting: Vec<Slot>,
    shelf: Shelf<S>,
    /// Oldest first, and served from the front, so that the rest go idle when load falls.
    serving: Vec<Serving<S>>,
    live: Vec<Slot>,
    forecast: Forecast,
    next_slot: Slot,
    backoff: Duration,
    retry_at: Option<Instant>,
    refill_at: Option<Instant>,
    trim_at: Option<Instant>,
    actions: Vec<Action<S>>,
}

impl<S: Clone> Ledger<S> {
    pub fn new(rules: Rules) -> Self {
        Self {
            rules,
            closed: false,
            waiters: VecDeque::new(),
            starting: Vec::new(),
            shelf: Shelf::new(rules.max),
            serving: Vec::new(),
            live: Vec::new(),
            forecast: Forecast::default(),
            next_slot: 0,
            backoff: FIRST_BACKOFF,
            retry_at: None,
            refill_at: None,
            trim_at: None,
            actions: Vec::new(),
        }
    }

    pub fn census(&self) -> Census {
        let busy = self.serving.iter().filter(|serving| serving.requests > 0).count();
        Census { warm: self.shelf.len(), busy, live: self.live.len(), queued: self.waiters.len() }
    }

    /// Whether the next request would wait for another to end. With `may_grow`, there is memory for more sandboxes.
    pub fn is_full(&self, may_grow: bool) -> bool {
        let has_room = |serving: &Serving<S>| !serving.draining && serving.requests < self.rules.concurrency;
        let to_come = if may_grow { self.rules.max.saturating_sub(self.serving.len()) } else { 0 };
        self.shelf.len() == 0
            && !self.serving.iter().any(has_room)
            && self.waiters.len() >= to_come * self.rules.concurrency
    }

    /// Gives an unused sandbox away for good. Its slot counts until `Event::Gone`.
    pub fn take_unused(&mut self, now: Instant) -> Option<S> {
        self.forecast.note(self.shelf.len() > 0, self.rules.max, now);
        let sandbox = self.shelf.take()?.sandbox;
        self.refill_at.get_or_insert(now + REFILL_DELAY);
        Some(sandbox)
    }

    pub fn is_starting(&self, slot: Slot) -> bool {
        self.starting.contains(&slot)
    }

    /// Whether requests wait, and only the end of a sandbox such as this one can serve them.
    pub fn is_held_up_by(&self, slot: Slot) -> bool {
        let is_stuck = !self.waiters.is_empty() && self.live.len() == self.serving.len() && !self.has_usable_sandbox();
        is_stuck && !self.rules.single_use && self.serving.iter().any(|serving| serving.slot == slot)
    }

    /// Whether it has a sandbox that is unused or frozen.
    pub fn has_resting(&self) -> bool {
        self.shelf.len() > 0 || self.serving.iter().any(|serving| serving.frozen)
    }

    /// Sandboxes that take requests and are not frozen.
    pub fn working(&self) -> usize {
        self.serving.iter().filter(|serving| !serving.frozen && !serving.draining).count()
    }

    /// Sandboxes that are being destroyed, or started only to be.
    pub fn leaving(&self) -> usize {
        self.live.len() - self.starting.len() - self.shelf.len() - self.serving.len()
    }

    /// When a `Tick` is next needed.
    pub fn deadline(&self) -> Option<Instant> {
        let idle = self.serving.iter().filter(|serving| serving.requests == 0);
        let idle = idle.map(|serving| serving.idle_since + if serving.frozen { RETIRE_AFTER } else { FREEZE_AFTER });
        [self.retry_at, self.refill_at, self.trim_at, self.forecast.revise_at, self.shelf.deadline()]
            .into_iter()
            .flatten()
            .chain(idle)
            .min()
    }

    pub fn step(&mut self, event: Event<S>, now: Instant) -> Vec<Action<S>> {
        match event {
            Event::Arrived(ticket) => self.admit(ticket, now),
            Event::Returned(ticket) if self.closed => self.admit(ticket, now),
            Event::Returned(ticket) => self.waiters.push_front(ticket),
            Event::Left(ticket) => self.waiters.retain(|&waiter| waiter != ticket),
            Event::Started(slot, sandbox) => self.welcome(slot, sandbox, now),
            Event::StartFailed(slot) => self.give_up(slot, now),
            Event::StartSkipped(slot) => {
                self.live.retain(|&live| live != slot);
                if self.take_starting(slot) {
                    self.refill_at = Some(now + SQUEEZED_FOR);
                }
            }
            Event::Squeezed { working } => self.make_way(working, now),
            Event::Released { slot, clean } => self.release(slot, clean, now),
            Event::Died(slot) => self.bury(slot, now),
            Event::Gone(slot) => self.live.retain(|&live| live != slot),
            Event::Revised(rules) => self.revise(rules),
            Event::Closed => {
                self.closed = true;
                self.revise(Rules { warm: 0, ..self.rules });
                self.refuse_waiters(Refusal::Closed);
            }
            Event::Tick => {}
        }
        self.serve_waiters(now);
        self.shrink(now);
        self.grow(now);
        std::mem::take(&mut self.actions)
    }

    /// A request for which a sandbox can still be started does not count against `queue`.
    fn admit(&mut self, ticket: Ticket, now: Instant) {
        if self.closed {
            return self.actions.push(Action::Refuse(ticket, Refusal::Closed));
        }
        self.waiters.push_back(ticket);
        self.serve_waiters(now);
        let room = self.rules.max.saturating_sub(self.serving.len()) * self.rules.concurrency;
        if self.waiters.len() > self.rules.queue + room {
            self.waiters.pop_back();
            self.actions.push(Action::Refuse(ticket, Refusal::QueueFull));
        } else if self.rules.single_use {
            self.forecast.note(self.waiters.is_empty(), self.rules.max, now);
        }
    }

    fn welcome(&mut self, slot: Slot, sandbox: S, now: Instant) {
        if !self.take_starting(slot) {
            self.actions.push(Action::Retire(sandbox));
        } else if let Some(ticket) = self.waiters.pop_front() {
            self.put_to_work(ticket, slot, sandbox, Found::JustStarted, now);
        } else {
            self.shelf.put(slot, sandbox, now);
        }
    }

    fn give_up(&mut self, slot: Slot, now: Instant) {
        self.live.retain(|&live| live != slot);
        if self.take_starting(slot) {
            self.back_off(now);
            if !self.has_usable_sandbox() {
                self.refuse_waiters(Refusal::StartFailed);
            }
        }
    }

    fn release(&mut self, slot: Slot, clean: bool, now: Instant) {
        if let Some(serving) = self.serving.iter_mut().find(|serving| serving.slot == slot) {
            serving.requests -= 1;
            serving.idle_since = now;
            serving.draining |= !clean;
        }
        if clean && self.retry_at.is_none() {
            self.backoff = FIRST_BACKOFF;
        }
    }

    fn bury(&mut self, slot: Slot, now: Instant) {
        self.serving.retain(|serving| serving.slot != slot);
        if self.shelf.remove(slot) {
            self.back_off(now);
        }
    }

    fn make_way(&mut self, working: bool, now: Instant) {
        (self.refill_at, self.forecast) = (Some(now + SQUEEZED_FOR), Forecast::default());
        let candidates = self.serving.iter_mut().filter(|serving| !serving.draining && (working || serving.frozen));
        match candidates.min_by_key(|serving| (!serving.frozen, serving.requests)) {
            Some(serving) if serving.frozen || self.shelf.len() == 0 => serving.draining = true,
            _ => self.trim(self.shelf.len().saturating_sub(1)),
        }
    }

    fn revise(&mut self, rules: Rules) {
        self.trim(0);
        self.serving.iter_mut().for_each(|serving| serving.draining = true);
        self.starting.clear();
        (self.rules, self.shelf) = (rules, Shelf::new(rules.max));
        (self.backoff, self.retry_at, self.refill_at) = (FIRST_BACKOFF, None, None);
    }

    fn serve_waiters(&mut self, now: Instant) {
        while let Some(&ticket) = self.waiters.front() {
            let has_room = |serving: &&mut Serving<S>| !serving.draining && serving.requests < self.rules.concurrency;
            if let Some(serving) = self.serving.iter_mut().find(has_room) {
                serving.requests += 1;
                let slot = serving.slot;
                let sandbox = serving.sandbox.clone();
                if std::mem::take(&mut serving.frozen) {
                    self.actions.push(Action::Thaw(sandbox.clone()));
                }
                self.actions.push(Action::Grant { ticket, slot, sandbox, found: Found::Serving });
            } else if let Some(Unused { slot, sandbox, is_frozen }) = self.shelf.take() {
                self.actions.extend(is_frozen.then(|| Action::Thaw(sandbox.clone())));
                self.put_to_work(ticket, slot, sandbox, Found::OnShelf, now);
            } else {
                return;
            }
            self.waiters.pop_front();
        }
    }

    fn put_to_work(&mut self, ticket: Ticket, slot: Slot, sandbox: S, found: Found, now: Instant) {
        self.actions.push(Action::Grant { ticket, slot, sandbox: sandbox.clone(), found });
        let draining = self.rules.single_use;
        // Only now is it known that no used sandbox would do.
        if !self.rules.single_use {
            self.forecast.note(found == Found::OnShelf, self.rules.max, now);
        }
        self.serving.push(Serving { slot, sandbox, requests: 1, idle_since: now, frozen: false, draining });
        self.refill_at.get_or_insert(now + REFILL_DELAY);
    }

    fn shrink(&mut self, now: Instant) {
        self.serving.retain_mut(|serving| {
            let idle_for = (serving.requests == 0).then(|| now - serving.idle_since);
            if idle_for.is_some_and(|idle_for| serving.draining || idle_for >= RETIRE_AFTER) {
                self.actions.push(Action::Retire(serving.sandbox.clone()));
                return false;
            }
            if idle_for >= Some(FREEZE_AFTER) && !std::mem::replace(&mut serving.frozen, true) {
                self.actions.push(Action::Freeze(serving.sandbox.clone()));
            }
            true
        });
        if self.forecast.revise(self.rules.warm, now) {
            self.trim_at = Some(now);
        }
        let stock = self.stock();
        if self.shelf.len() <= stock {
            self.trim_at = None;
        } else if *self.trim_at.get_or_insert(now + RETIRE_AFTER) <= now {
            self.trim_at = None;
            self.trim(stock);
        }
        while let Some(sandbox) = self.shelf.next_settled(now) {
            self.actions.push(Action::Freeze(sandbox));
        }
    }

    fn trim(&mut self, kept: usize) {
        while self.shelf.len() > kept
            && let Some(unused) = self.shelf.take()
        {
            self.actions.push(Action::Retire(unused.sandbox));
        }
    }

    /// How many unused sandboxes to keep. With `warm = 0`, none is ever made ahead.
    fn stock(&self) -> usize {
        let idle = self.serving.iter().filter(|serving| serving.requests == 0).count();
        if self.rules.warm == 0 { 0 } else { self.forecast.need.saturating_sub(idle).max(self.rules.warm) }
    }

    fn grow(&mut self, now: Instant) {
        self.retry_at.take_if(|at| *at <= now);
        self.refill_at.take_if(|at| *at <= now);
        let demand = self.waiters.len().div_ceil(self.rules.concurrency).min(PARALLEL_STARTS);
        let shortfall = self.stock().saturating_sub(self.shelf.len()).min(PARALLEL_REFILLS);
        let wanted = match self.retry_at {
            Some(_) if self.has_usable_sandbox() => 0,
            // With nothing to wait for, a caller gets a try of its own, and so an answer.
            Some(_) => demand.min(1),
            None if demand > 0 || self.refill_at.is_some() => demand,
            None => shortfall,
        };
        while self.starting.len() < wanted && self.live.len() < self.rules.max {
            self.next_slot += 1;
            self.starting.push(self.next_slot);
            self.live.push(self.next_slot);
            self.actions.push(Action::Start(self.next_slot));
        }
    }

    fn has_usable_sandbox(&self) -> bool {
        self.serving.iter().any(|serving| !serving.draining)
    }

    fn take_starting(&mut self, slot: Slot) -> bool {
        self.starting.extract_if(.., |&mut starting| starting == slot).count() > 0
    }

    fn back_off(&mut self, now: Instant) {
        self.retry_at = Some(now + self.backoff);
        self.backoff = MAX_BACKOFF.min(self.backoff * 2);
    }

    fn refuse_waiters(&mut self, why: Refusal) {
        self.actions.extend(self.waiters.drain(..).map(|ticket| Action::Refuse(ticket, why)));
    }
}
