//! This module is the state machine that makes a pool's decisions. It does no I/O and reads no clock: events and the
//! time go in, and actions come out. A property test can therefore drive it through random histories.
//!
//! ```text
//! starting ──▶ warm (unused, soon frozen) ──▶ serving (busy ⇄ idle ⇄ frozen) ──▶ leaving ──▶ exiting ──▶ gone
//! ```
//!
//! A slot counts against `max` from `Action::Start` until `Event::Gone`, whichever version it runs. The exception
//! is a **leaving** sandbox, which takes no more requests, and lingers or has had `SIGTERM`.
//!
//! This file matches requests with sandboxes. `scaling` decides when sandboxes are started, frozen and retired,
//! `growth` limits how many serve at once, and `used` says how long a used sandbox runs on.

mod event;
mod forecast;
mod growth;
mod scaling;
#[cfg(test)]
mod tests;
mod used;
mod warm_list;

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

pub(super) use self::event::{Action, Event, GrantSource, Rejection, Slot, Ticket};
pub use self::event::{Cut, RunOn};
use self::forecast::Forecast;
pub(super) use self::growth::CpuSample;
use self::growth::{Growth, Load};
use self::used::Used;
use self::warm_list::{WarmList, WarmSandbox};
use super::config::{PoolConfig, PoolCounts};
use crate::sandbox::Work;

/// How long a used sandbox is idle, or a warm one is surplus, before it ends. A longer `linger` comes first.
const RETIRE_AFTER: Duration = Duration::from_secs(60);
/// How long a refill waits after a warm sandbox was taken, so that the request that took it has the CPU to itself.
const REFILL_DELAY: Duration = Duration::from_millis(25);
/// How long a refill may wait after a sandbox was given away, whose first work comes only with its owner's next
/// request. On two cores, that work takes up to four times as long if a refill runs at the same time.
const LONG_REFILL_DELAY: Duration = Duration::from_millis(500);
/// How long refills wait after the host was short of memory.
const MEMORY_PRESSURE_DELAY: Duration = Duration::from_secs(2);
/// The wait after a failed start. It doubles with each further failure, up to `MAX_BACKOFF`.
const FIRST_BACKOFF: Duration = Duration::from_millis(250);
const MAX_BACKOFF: Duration = Duration::from_secs(30);

/// The sandboxes and waiting requests of one pool. `S` is a handle to a sandbox.
pub(super) struct PoolState<S> {
    config: PoolConfig,
    is_closed: bool,
    waiters: VecDeque<Ticket>,
    /// The slots that are starting a sandbox of the current version, each with the time at which it began.
    starting: Vec<(Slot, Instant)>,
    warm: WarmList<S>,
    /// The used sandboxes, oldest first. Requests go to the first that has room, so the rest go idle when load falls.
    serving: Vec<Used<S>>,
    /// The used sandboxes that have no request and will get none, oldest first.
    leaving: Vec<Used<S>>,
    /// All slots, from their start until they are gone.
    live: Vec<Slot>,
    forecast: Forecast,
    growth: Growth,
    is_sampling_cpu: bool,
    /// When to look again whether the waiting requests should get more sandboxes.
    review_growth_at: Option<Instant>,
    last_slot: Slot,
    /// The wait that will follow the next failed start.
    backoff: Duration,
    /// When the wait after a failed start is over.
    backoff_until: Option<Instant>,
    /// No refill starts before this time.
    refills_paused_until: Option<Instant>,
    /// Until this time, refills start only if the warm list is below half of its target.
    refills_deferred_until: Option<Instant>,
    /// When the surplus of warm sandboxes is to be retired.
    trim_at: Option<Instant>,
    /// The actions that the current `step` will return.
    actions: Vec<Action<S>>,
}

impl<S: Clone> PoolState<S> {
    pub fn new(config: PoolConfig, cores: usize) -> Self {
        Self {
            config,
            is_closed: false,
            waiters: VecDeque::new(),
            starting: Vec::new(),
            warm: WarmList::new(config.max),
            serving: Vec::new(),
            leaving: Vec::new(),
            live: Vec::new(),
            forecast: Forecast::default(),
            growth: Growth::new(cores),
            is_sampling_cpu: false,
            review_growth_at: None,
            last_slot: 0,
            backoff: FIRST_BACKOFF,
            backoff_until: None,
            refills_paused_until: None,
            refills_deferred_until: None,
            trim_at: None,
            actions: Vec::new(),
        }
    }

    pub fn counts(&self) -> PoolCounts {
        let busy = self.serving.iter().filter(|serving| !serving.is_idle()).count();
        PoolCounts { warm: self.warm.len(), busy, live: self.live.len(), queued: self.waiters.len() }
    }

    fn in_rotation(&self, now: Instant) -> impl Iterator<Item = &Used<S>> {
        self.serving.iter().filter(move |serving| serving.is_in_rotation(self.config.concurrency, now))
    }

    fn load(&self, now: Instant) -> Load {
        Load {
            has_requests: !self.serving.iter().all(Used::is_idle),
            busy: self.in_rotation(now).filter(|serving| !serving.is_idle()).count(),
            lacking: self.waiters.len().div_ceil(self.config.concurrency),
        }
    }

    /// Returns whether a new request would have to wait for another to end. `may_grow` says whether the host's memory
    /// and the org's quota allow more sandboxes.
    pub fn is_full(&self, may_grow: bool, now: Instant) -> bool {
        if self.growth.is_cpu_bound(now) && !self.waiters.is_empty() {
            return true;
        }
        let has_room_now =
            !self.warm.is_empty() || self.serving.iter().any(|serving| serving.has_room(self.config.concurrency));
        let room_to_come = if may_grow { self.room_in_new_sandboxes() } else { 0 };
        !has_room_now && self.waiters.len() >= room_to_come
    }

    /// Returns whether `slot` is still meant to start a sandbox.
    pub fn is_starting(&self, slot: Slot) -> bool {
        self.starting.iter().any(|&(starting, _)| starting == slot)
    }

    /// Returns whether the sandbox of `slot` keeps requests waiting: every slot holds a draining sandbox, so no request
    /// can be served until one of those ends.
    pub fn is_blocked_by(&self, slot: Slot) -> bool {
        let are_all_draining = self.live.len() == self.used_count() && !self.has_reusable_sandbox();
        let is_serving = self.serving.iter().any(|serving| serving.slot == slot);
        !self.waiters.is_empty() && are_all_draining && is_serving && !self.config.single_use
    }

    /// Counts the sandboxes that have had a request, and are not being destroyed yet.
    pub fn used_count(&self) -> usize {
        self.serving.len() + self.leaving.len()
    }

    /// Returns whether any sandbox is unused, or is known to be doing nothing.
    pub fn has_inactive(&self) -> bool {
        !self.warm.is_empty() || self.serving.iter().chain(&self.leaving).any(Used::is_inactive)
    }

    /// Returns whether any used sandbox takes requests or lingers, and may be doing something.
    pub fn has_active(&self) -> bool {
        let taking_requests = self.serving.iter().filter(|serving| !serving.is_draining);
        taking_requests.chain(&self.leaving).any(|used| !used.is_inactive())
    }

    /// Counts the sandboxes that are being destroyed, or that will be as soon as they have started.
    pub fn exiting(&self) -> usize {
        self.live.len() - self.starting.len() - self.warm.len() - self.used_count()
    }

    /// Gives a warm sandbox away for good. Its slot counts until `Event::Gone`. The demand is recorded in the forecast,
    /// even if no sandbox is ready.
    pub fn take_warm(&mut self, now: Instant) -> Option<S> {
        let was_ready = !self.warm.is_empty();
        self.forecast.record_demand(was_ready, self.config.max, now);
        let sandbox = self.warm.take()?.sandbox;
        self.refills_paused_until.get_or_insert(now + REFILL_DELAY);
        self.refills_deferred_until.get_or_insert(now + LONG_REFILL_DELAY);
        Some(sandbox)
    }

    /// Applies one event, and returns the actions that the pool must carry out, in order.
    pub fn step(&mut self, event: Event<S>, now: Instant) -> Vec<Action<S>> {
        match event {
            Event::Arrived(ticket) | Event::Retried(ticket) if self.is_closed => {
                self.actions.push(Action::Reject(ticket, Rejection::Closed));
            }
            Event::Arrived(ticket) => self.on_arrived(ticket, now),
            Event::Retried(ticket) => self.waiters.push_front(ticket),
            Event::Cancelled(ticket) => self.waiters.retain(|&waiter| waiter != ticket),
            Event::Started(slot, sandbox) => self.on_started(slot, sandbox, now),
            Event::StartFailed(slot) => self.on_start_failed(slot, now),
            Event::StartSkipped(slot) => self.on_start_skipped(slot, now),
            Event::Reclaim(scope) => self.reclaim_one(scope, now),
            Event::Released { slot, is_clean, took } => self.on_released(slot, is_clean, took, now),
            Event::CpuSampled(sample) => {
                self.is_sampling_cpu = false;
                self.growth.on_cpu_sample(sample, self.load(now), now);
            }
            Event::Probed(slot, work) => self.on_probed(slot, work, now),
            Event::Died(slot) => self.on_died(slot, now),
            Event::Gone(slot) => self.free_slot(slot),
            Event::VersionChanged(config) => self.replace_all_sandboxes(config),
            Event::Closed(run_on) => self.on_closed(run_on, now),
            Event::Tick => {}
        }
        self.serve_waiters(now);
        self.scale(now);
        std::mem::take(&mut self.actions)
    }

    /// Serves, queues or rejects a new request. A request for which a sandbox can still be started does not count
    /// against `queue`.
    fn on_arrived(&mut self, ticket: Ticket, now: Instant) {
        self.waiters.push_back(ticket);
        self.serve_waiters(now);
        if self.waiters.len() > self.config.queue + self.room_in_new_sandboxes() {
            self.waiters.pop_back();
            self.actions.push(Action::Reject(ticket, Rejection::QueueFull));
        } else if self.config.single_use {
            // Every request to such a pool needs an unused sandbox.
            let was_served = self.waiters.is_empty();
            self.forecast.record_demand(was_served, self.config.max, now);
        }
    }

    /// Gives a new sandbox to the first waiting request, or keeps it warm. It is retired if it is no longer wanted.
    fn on_started(&mut self, slot: Slot, sandbox: S, now: Instant) {
        let Some(began) = self.finish_starting(slot) else { return self.actions.push(Action::Retire(sandbox)) };
        self.growth.on_started(now - began);
        if let Some(ticket) = self.waiters.pop_front() {
            self.note_if_idle(now);
            self.grant_unused(ticket, slot, sandbox, GrantSource::JustStarted, now);
        } else {
            self.warm.push(slot, sandbox, now);
        }
    }

    /// Backs off, and fails the waiting requests unless another sandbox can serve them later. A failed start for an
    /// earlier version only frees its slot.
    fn on_start_failed(&mut self, slot: Slot, now: Instant) {
        self.free_slot(slot);
        if self.finish_starting(slot).is_some() {
            self.back_off(now);
            if !self.has_reusable_sandbox() {
                self.reject_waiters(Rejection::StartFailed);
            }
        }
    }

    /// Frees the slot. If the start was still wanted, the budget has presumably denied it, so refills are paused.
    fn on_start_skipped(&mut self, slot: Slot, now: Instant) {
        self.free_slot(slot);
        if self.finish_starting(slot).is_some() {
            self.refills_paused_until = Some(now + MEMORY_PRESSURE_DELAY);
        }
    }

    /// Notes that a request has ended. After an unclean end, the request may run on without limit, so its sandbox takes
    /// no more requests and does not linger.
    fn on_released(&mut self, slot: Slot, is_clean: bool, took: Duration, now: Instant) {
        if let Some(serving) = self.serving.iter_mut().find(|serving| serving.slot == slot) {
            self.growth.on_request_ended(took, serving.is_cold(self.config.concurrency), now);
            serving.end_request(now);
            if !is_clean {
                serving.is_draining = true;
                serving.destroy_at_once = Some(Cut::Abandoned);
            }
        }
        // A completed request shows that the function works, so earlier failures no longer lengthen the backoff.
        if is_clean && self.backoff_until.is_none() {
            self.backoff = FIRST_BACKOFF;
        }
    }

    fn on_probed(&mut self, slot: Slot, work: Work, now: Instant) {
        if let Some(used) = self.serving.iter_mut().chain(&mut self.leaving).find(|used| used.slot == slot) {
            used.end_probe(work, now);
        }
    }

    fn on_died(&mut self, slot: Slot, now: Instant) {
        self.serving.retain(|serving| serving.slot != slot);
        self.leaving.retain(|leaving| leaving.slot != slot);
        // A sandbox that dies unused counts as a failed start, or a crashing program would be restarted in a tight
        // loop.
        if self.warm.remove(slot) {
            self.back_off(now);
        }
    }

    fn on_closed(&mut self, run_on: RunOn, now: Instant) {
        self.is_closed = true;
        if run_on != RunOn::Lingering {
            for used in self.serving.iter_mut().chain(&mut self.leaving) {
                let is_seen_working = used.work == Work::Working;
                let is_cut = used.is_idle() && !used.is_terminating && used.may_be_working(now);
                if is_cut && !is_seen_working && !used.linger.is_zero() {
                    self.actions.push(Action::Report(used.sandbox.clone(), Cut::Closed));
                }
                used.linger = Duration::ZERO;
                if run_on == RunOn::NoLonger {
                    used.background = Duration::ZERO;
                }
            }
        }
        self.replace_all_sandboxes(PoolConfig { warm: 0, ..self.config });
        self.reject_waiters(Rejection::Closed);
    }

    /// Retires the warm sandboxes, drains the used ones, disowns the starts under way, and begins afresh with `config`.
    fn replace_all_sandboxes(&mut self, config: PoolConfig) {
        self.trim_warm_to(0);
        for serving in &mut self.serving {
            serving.is_draining = true;
        }
        self.starting.clear();

        self.config = config;
        self.growth.reset();
        self.warm = WarmList::new(config.max);
        self.backoff = FIRST_BACKOFF;
        self.backoff_until = None;
        self.refills_paused_until = None;
    }

    /// Grants sandboxes to the waiting requests in order, while any sandbox can take one. A used sandbox goes before a
    /// warm one.
    fn serve_waiters(&mut self, now: Instant) {
        while let Some(&ticket) = self.waiters.front() {
            self.note_if_idle(now);
            let limit = self.growth.use_limit(self.load(now), now);
            let may_add_one = self.in_rotation(now).count() < limit;
            let concurrency = self.config.concurrency;
            let mut allowed =
                self.serving.iter_mut().filter(|serving| serving.is_in_rotation(concurrency, now)).take(limit);
            if let Some(serving) = allowed.find(|serving| serving.has_room(concurrency)) {
                serving.requests += 1;
                serving.granted_at = now;
                if serving.is_frozen {
                    serving.is_frozen = false;
                    self.actions.push(Action::Thaw(serving.sandbox.clone()));
                }
                let sandbox = serving.sandbox.clone();
                self.actions.push(Action::Grant { ticket, slot: serving.slot, sandbox, source: GrantSource::Reused });
            } else if may_add_one && let Some(WarmSandbox { slot, sandbox, is_frozen }) = self.warm.take() {
                if is_frozen {
                    self.actions.push(Action::Thaw(sandbox.clone()));
                }
                self.grant_unused(ticket, slot, sandbox, GrantSource::Warm, now);
            } else {
                return;
            }
            self.waiters.pop_front();
        }
    }

    /// Call this before a request is granted a sandbox.
    fn note_if_idle(&mut self, now: Instant) {
        if self.serving.iter().all(Used::is_idle) {
            self.growth.on_first_request(self.serving.len(), now);
        }
    }

    /// Gives a sandbox its first request.
    fn grant_unused(&mut self, ticket: Ticket, slot: Slot, sandbox: S, source: GrantSource, now: Instant) {
        self.actions.push(Action::Grant { ticket, slot, sandbox: sandbox.clone(), source });
        // In a pool that reuses sandboxes, it is known only now that this request needed an unused one.
        if !self.config.single_use {
            let was_ready = source == GrantSource::Warm;
            self.forecast.record_demand(was_ready, self.config.max, now);
        }

        self.serving.push(Used::new(slot, sandbox, &self.config, now));
        self.refills_paused_until.get_or_insert(now + REFILL_DELAY);
    }

    /// Returns how many requests would fit in the sandboxes that `max` allows beyond the used ones.
    fn room_in_new_sandboxes(&self) -> usize {
        self.config.max.saturating_sub(self.serving.len()) * self.config.concurrency
    }

    /// Returns whether any used sandbox will take further requests.
    fn has_reusable_sandbox(&self) -> bool {
        self.serving.iter().any(|serving| !serving.is_draining)
    }

    /// Takes `slot` off the list of starts, and returns when it began. Returns `None` if it was not listed, which means
    /// that its start was for an earlier version or that the pool has closed.
    fn finish_starting(&mut self, slot: Slot) -> Option<Instant> {
        let position = self.starting.iter().position(|&(starting, _)| starting == slot)?;
        Some(self.starting.remove(position).1)
    }

    fn free_slot(&mut self, slot: Slot) {
        self.live.retain(|&live| live != slot);
    }

    /// Begins the wait that follows a failed start, and doubles the next such wait.
    fn back_off(&mut self, now: Instant) {
        self.backoff_until = Some(now + self.backoff);
        self.backoff = MAX_BACKOFF.min(self.backoff * 2);
    }

    fn reject_waiters(&mut self, rejection: Rejection) {
        for ticket in self.waiters.drain(..) {
            self.actions.push(Action::Reject(ticket, rejection));
        }
    }
}
