//! This module has a sandbox that a pool has used, and says how long it runs on after its last request.
//!
//! An idle sandbox is probed for work. It runs until `linger` after its last request or work, and work counts for up to
//! `background` after that request.

use std::time::Duration;

use tokio::time::Instant;

use super::event::{Cut, Slot};
use crate::pool::config::PoolConfig;
use crate::sandbox::Work;

/// How long a sandbox is idle before it is first probed, so that a steady stream of requests causes no probe.
const PROBE_AFTER: Duration = Duration::from_secs(1);

/// A request that has run for this long is a long one.
const LONG_REQUEST: Duration = Duration::from_secs(1);

/// This many first requests of a sandbox, times its `concurrency`, are slowed by page faults and compilation.
const COLD_REQUESTS: u64 = 3;

/// A sandbox that has been given at least one request.
pub(super) struct Used<S> {
    pub slot: Slot,
    pub sandbox: S,
    /// The number of requests that the sandbox is serving now.
    pub requests: usize,
    ended_requests: u64,
    /// When it was last given a request.
    pub granted_at: Instant,
    pub is_frozen: bool,
    /// Whether the sandbox takes no more requests.
    pub is_draining: bool,
    /// Whether the sandbox is destroyed as soon as it has no request, and why if that may cut its work short.
    pub destroy_at_once: Option<Cut>,
    /// Whether its processes have been sent `SIGTERM`.
    pub is_terminating: bool,
    pub work: Work,
    pub linger: Duration,
    pub background: Duration,
    /// When the last request ended. This has a meaning only while `requests` is 0.
    idle_since: Instant,
    /// When the last request or the last work that counts ended.
    pub active_at: Instant,
    /// When the probe that is under way began.
    probing_since: Option<Instant>,
}

impl<S> Used<S> {
    /// Returns a sandbox that has its first request.
    pub fn new(slot: Slot, sandbox: S, config: &PoolConfig, now: Instant) -> Self {
        Self {
            slot,
            sandbox,
            requests: 1,
            ended_requests: 0,
            granted_at: now,
            is_frozen: false,
            is_draining: config.single_use,
            destroy_at_once: None,
            is_terminating: false,
            work: Work::Unknown,
            linger: config.linger,
            background: config.background,
            idle_since: now,
            active_at: now,
            probing_since: None,
        }
    }

    pub fn has_room(&self, concurrency: usize) -> bool {
        !self.is_draining && self.requests < concurrency
    }

    /// Returns whether the sandbox counts towards the pool's limit: it takes requests, and long ones have not filled it.
    pub fn is_in_rotation(&self, concurrency: usize, now: Instant) -> bool {
        !self.is_draining && (self.requests < concurrency || now - self.granted_at < LONG_REQUEST)
    }

    pub fn is_cold(&self, concurrency: usize) -> bool {
        self.ended_requests < COLD_REQUESTS * concurrency as u64
    }

    /// Returns whether the sandbox has a request, or has just had one.
    pub fn is_in_use(&self, now: Instant) -> bool {
        !self.is_idle() || now - self.idle_since < PROBE_AFTER
    }

    pub fn is_idle(&self) -> bool {
        self.requests == 0
    }

    /// Returns whether the sandbox is known to be doing nothing, or is ending anyway.
    pub fn is_inactive(&self) -> bool {
        self.is_idle() && (self.is_frozen || self.is_terminating || self.work == Work::Quiet)
    }

    /// Returns whether destroying the sandbox now could cut short work that it is entitled to finish.
    pub fn may_be_working(&self, now: Instant) -> bool {
        !self.is_frozen && (self.work == Work::Working || now < self.active_at + self.linger)
    }

    pub fn end_request(&mut self, now: Instant) {
        self.requests -= 1;
        self.ended_requests += 1;
        self.idle_since = now;
        self.active_at = now;
        self.work = Work::Unknown;
    }

    fn runs_idle(&self) -> bool {
        self.is_idle() && !self.is_frozen && !self.is_terminating
    }

    /// Returns when the sandbox should next be probed, unless it needs no probe or has one under way.
    pub fn probe_at(&self) -> Option<Instant> {
        let needs_probe = self.runs_idle() && self.probing_since.is_none();
        needs_probe.then(|| self.idle_since + PROBE_AFTER.min(self.linger))
    }

    pub fn begin_probe(&mut self, now: Instant) {
        self.probing_since = Some(now);
    }

    /// Takes a probe's result, unless a request has come since that probe began.
    pub fn end_probe(&mut self, work: Work, now: Instant) {
        let began_at = self.probing_since.take();
        if !self.runs_idle() || began_at.is_none_or(|began_at| began_at < self.idle_since) {
            return;
        }
        self.work = work;
        if work == Work::Working {
            self.active_at = now.min(self.idle_since + self.background);
        }
    }

    /// Returns when the sandbox has run long enough, unless that depends on a request or a probe.
    pub fn runs_until(&self) -> Option<Instant> {
        let lingers_until = self.active_at + self.linger;
        match self.work {
            _ if !self.runs_idle() => None,
            Work::Unknown if !self.background.is_zero() => None,
            Work::Unknown | Work::Quiet => Some(lingers_until),
            Work::Working => Some(lingers_until.max(self.idle_since + self.background)),
        }
    }
}
