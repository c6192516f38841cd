//! This module is a model of a pool's sandboxes and requests. The model changes only as the state machine's actions
//! say, and checks the pool's invariants after every event.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use tokio::time::Instant;

use crate::budget::ReclaimScope;
use crate::pool::config::PoolConfig;
use crate::pool::state::{
    Action, CpuSample, Cut, Event, GrantSource, PoolState, RETIRE_AFTER, Rejection, Slot, Ticket,
};
use crate::sandbox::Work;

/// One thing that can happen to a pool. A `usize` chooses among the sandboxes, requests or leases that the step fits.
#[derive(Debug, Clone, Copy)]
pub enum Step {
    Arrive,
    Retry,
    /// A warm sandbox is given away for good.
    TakeWarm,
    Cancel(usize),
    Reclaim(ReclaimScope),
    FinishStart(usize),
    FailStart(usize),
    SkipStart(usize),
    Release(usize),
    /// A lease ends while its request may still be running.
    Abandon(usize),
    FinishProbe(usize, Work),
    FinishSample(CpuSample),
    /// The processes of a sandbox that has had `SIGTERM` end.
    Exit(usize),
    Kill(usize),
    /// The last trace of an ended sandbox is removed.
    CleanUp(usize),
    Deploy(PoolConfig),
    Wait(Duration),
}

#[derive(Debug, Default, PartialEq)]
pub enum Status {
    #[default]
    Starting,
    Running,
    Frozen,
    Terminating,
    Ended,
}

const CORES: usize = 1;
const ALIVE: &[Status] = &[Status::Running, Status::Frozen, Status::Terminating];

#[derive(Debug, Default)]
pub struct FakeSandbox {
    pub status: Status,
    version: u32,
    current_requests: usize,
    total_requests: usize,
    has_abandoned_request: bool,
}

pub struct Model {
    /// The state machine under test. A sandbox's handle is its slot.
    pub state: PoolState<Slot>,
    pub config: PoolConfig,
    pub sandboxes: BTreeMap<Slot, FakeSandbox>,
    /// The slot of each lease that has not ended.
    pub leases: Vec<Slot>,
    pub grants: Vec<GrantSource>,
    pub rejections: Vec<Rejection>,
    pub cuts: Vec<Cut>,
    /// The slot of each probe that has not ended.
    probes: Vec<Slot>,
    is_sampling_cpu: bool,
    version: u32,
    now: Instant,
    waiting: VecDeque<Ticket>,
    last_ticket: Ticket,
}

impl Model {
    pub fn new(config: PoolConfig) -> Self {
        let mut model = Self {
            state: PoolState::new(config, CORES),
            config,
            sandboxes: BTreeMap::new(),
            leases: Vec::new(),
            grants: Vec::new(),
            rejections: Vec::new(),
            cuts: Vec::new(),
            probes: Vec::new(),
            is_sampling_cpu: false,
            version: 0,
            now: Instant::now(),
            waiting: VecDeque::new(),
            last_ticket: 0,
        };
        model.send(Event::Tick);
        model
    }

    /// Gives the state machine an event, carries out its actions, and checks the invariants.
    pub fn send(&mut self, event: Event<Slot>) {
        for action in self.state.step(event, self.now) {
            self.carry_out(action);
        }
        self.check_invariants();
    }

    fn check_invariants(&self) {
        let counts = self.state.counts();
        assert_eq!(counts.live, self.sandboxes.len());
        assert_eq!(counts.queued, self.waiting.len());

        let is_exiting = |sandbox: &&FakeSandbox| {
            sandbox.status == Status::Ended || (sandbox.status == Status::Starting && sandbox.version != self.version)
        };
        assert_eq!(self.state.exiting(), self.sandboxes.values().filter(is_exiting).count());

        assert!(self.state.leaving.len() <= self.config.max, "too many sandboxes linger");
        assert!(self.state.next_deadline().is_none_or(|deadline| deadline > self.now), "the timer would spin");
        if !self.waiting.is_empty() {
            assert!(
                counts.warm == 0 || counts.busy > CORES,
                "a request waits beside an unused sandbox and a free core"
            );
            assert!(!self.sandboxes.is_empty(), "a request waits for nothing");
        }
    }

    fn carry_out(&mut self, action: Action<Slot>) {
        match action {
            Action::Start(slot) => {
                self.sandboxes.insert(slot, FakeSandbox { version: self.version, ..FakeSandbox::default() });
                assert!(self.sandboxes.len() - self.state.leaving.len() <= self.config.max);
            }
            Action::Freeze(slot) => self.change_status(slot, &[Status::Running], Status::Frozen),
            Action::Thaw(slot) => self.change_status(slot, &[Status::Frozen], Status::Running),
            Action::Probe(slot, ..) => {
                self.change_status(slot, &[Status::Running], Status::Running);
                assert!(!self.probes.contains(&slot), "probed twice at once");
                self.probes.push(slot);
            }
            Action::SampleCpu(_) => {
                assert!(!std::mem::replace(&mut self.is_sampling_cpu, true), "sampled twice at once")
            }
            Action::Terminate(slot) => {
                self.change_status(slot, &[Status::Running, Status::Frozen], Status::Terminating)
            }
            Action::Retire(slot) => self.change_status(slot, ALIVE, Status::Ended),
            Action::Report(_, cut) => self.cuts.push(cut),
            Action::Grant { ticket, slot, source, .. } => self.grant(ticket, slot, source),
            Action::Reject(ticket, rejection) => {
                if rejection == Rejection::QueueFull {
                    assert!(self.waiting.len() > self.config.queue, "rejected too early");
                }
                self.waiting.retain(|&waiter| waiter != ticket);
                self.rejections.push(rejection);
            }
        }
    }

    fn change_status(&mut self, slot: Slot, allowed_before: &[Status], status: Status) {
        let sandbox = self.sandboxes.get_mut(&slot).unwrap();
        assert!(allowed_before.contains(&sandbox.status), "{sandbox:?} became {status:?}");
        assert_eq!(sandbox.current_requests, 0, "{sandbox:?} became {status:?}");
        sandbox.status = status;
    }

    fn grant(&mut self, ticket: Ticket, slot: Slot, source: GrantSource) {
        assert_eq!(self.waiting.pop_front(), Some(ticket), "served out of turn");
        let sandbox = self.sandboxes.get_mut(&slot).unwrap();
        assert_eq!(sandbox.status, Status::Running);
        assert_eq!(sandbox.version, self.version);
        assert!(!sandbox.has_abandoned_request);
        assert_eq!(source == GrantSource::Reused, sandbox.total_requests > 0);

        sandbox.current_requests += 1;
        sandbox.total_requests += 1;
        assert!(sandbox.current_requests <= self.config.concurrency);
        assert!(sandbox.total_requests == 1 || !self.config.single_use);
        self.leases.push(slot);
        self.grants.push(source);
    }

    /// Chooses one of the sandboxes that have any of these statuses.
    fn pick(&self, statuses: &[Status], choice: usize) -> Option<Slot> {
        let mut slots = Vec::new();
        for (&slot, sandbox) in &self.sandboxes {
            if statuses.contains(&sandbox.status) {
                slots.push(slot);
            }
        }
        Some(slots[choice.checked_rem(slots.len())?])
    }

    /// Takes a step. Returns `None`, and changes nothing, if the step is not possible now.
    pub fn try_step(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Arrive => {
                self.last_ticket += 1;
                self.waiting.push_back(self.last_ticket);
                self.send(Event::Arrived(self.last_ticket));
            }
            Step::Retry => {
                self.last_ticket += 1;
                self.waiting.push_front(self.last_ticket);
                self.send(Event::Retried(self.last_ticket));
            }
            Step::TakeWarm => {
                let slot = self.state.take_warm(self.now)?;
                self.sandboxes.remove(&slot);
                self.send(Event::Gone(slot));
            }
            Step::Cancel(choice) => {
                let ticket = self.waiting.remove(choice.checked_rem(self.waiting.len())?)?;
                self.send(Event::Cancelled(ticket));
            }
            Step::Reclaim(scope) => self.send(Event::Reclaim(scope)),
            Step::FinishStart(choice) => {
                let slot = self.pick(&[Status::Starting], choice)?;
                self.sandboxes.get_mut(&slot)?.status = Status::Running;
                self.send(Event::Started(slot, slot));
            }
            Step::FailStart(choice) => {
                let slot = self.pick(&[Status::Starting], choice)?;
                self.sandboxes.remove(&slot);
                self.send(Event::StartFailed(slot));
            }
            Step::SkipStart(choice) => {
                let slot = self.pick(&[Status::Starting], choice)?;
                self.sandboxes.remove(&slot);
                self.send(Event::StartSkipped(slot));
            }
            Step::Release(choice) | Step::Abandon(choice) => {
                let is_clean = matches!(step, Step::Release(_));
                let slot = self.leases.swap_remove(choice.checked_rem(self.leases.len())?);
                if let Some(sandbox) = self.sandboxes.get_mut(&slot) {
                    sandbox.current_requests -= 1;
                    sandbox.has_abandoned_request |= !is_clean;
                }
                self.send(Event::Released {
                    slot,
                    is_clean,
                    took: Duration::from_millis(choice as u64).saturating_mul(20),
                });
            }
            Step::FinishProbe(choice, work) => {
                let slot = self.probes.remove(choice.checked_rem(self.probes.len())?);
                self.send(Event::Probed(slot, work));
            }
            Step::FinishSample(sample) => {
                std::mem::take(&mut self.is_sampling_cpu).then_some(())?;
                self.send(Event::CpuSampled(sample));
            }
            Step::Kill(choice) | Step::Exit(choice) => {
                let slot = self.pick(if let Step::Kill(_) = step { ALIVE } else { &[Status::Terminating] }, choice)?;
                self.sandboxes.get_mut(&slot)?.status = Status::Ended;
                self.send(Event::Died(slot));
            }
            Step::CleanUp(choice) => {
                let slot = self.pick(&[Status::Ended], choice)?;
                self.send(Event::Died(slot));
                self.sandboxes.remove(&slot);
                self.send(Event::Gone(slot));
            }
            Step::Deploy(config) => {
                self.config = config;
                self.version += 1;
                self.send(Event::VersionChanged(config));
            }
            Step::Wait(duration) => self.wait(duration),
        }
        Some(())
    }

    /// Takes steps that must all be possible.
    pub fn play(&mut self, steps: &[Step]) {
        for &step in steps {
            self.try_step(step).expect("the step is not possible");
        }
    }

    /// Lets time pass, with a tick at each deadline on the way.
    pub fn wait(&mut self, duration: Duration) {
        let until = self.now + duration;
        while let Some(deadline) = self.state.next_deadline()
            && deadline <= until
        {
            self.now = deadline;
            self.send(Event::Tick);
        }
        self.now = until;
    }

    /// Lets every start, request and clean-up that is under way succeed, and then waits for `pause`. Does so ten times.
    pub fn run_rounds(&mut self, pause: Duration) {
        let progress = [Step::FinishStart(0), Step::Release(0), Step::Exit(0), Step::CleanUp(0)];
        for _ in 0..10 {
            while progress.iter().any(|&step| self.try_step(step).is_some()) {}
            for _ in 0..self.probes.len() {
                self.play(&[Step::FinishProbe(0, Work::Quiet)]);
            }
            while progress.iter().any(|&step| self.try_step(step).is_some()) {}
            self.wait(pause);
        }
    }

    /// Runs until nothing is under way and all timers have run out.
    pub fn run_until_quiet(&mut self) {
        self.run_rounds(RETIRE_AFTER);
    }
}
