//! These tests run a pool's state machine under simulated load, on a host whose cores are shared by all that runs.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use super::CONFIG;
use crate::pool::config::PoolConfig;
use crate::pool::cpu_sample::SAMPLE_TIME;
use crate::pool::state::growth::MIN_STALL;
use crate::pool::state::{Action, CpuSample, Event, PoolState, Slot};

const CORES: usize = 2;
const CALLERS: usize = 32;
const STEP: Duration = Duration::from_micros(100);
const START_CPU_TIME: Duration = Duration::from_millis(100);
/// How much longer each sandbox's first and second requests take.
const COLD_DELAYS: [Duration; 2] = [Duration::from_millis(30), Duration::from_millis(100)];
const DEFAULT_CONFIG: PoolConfig = PoolConfig { warm: 2, max: 32, queue: 1000, ..CONFIG };

/// What each request does: it computes, and then waits for an upstream.
#[derive(Clone, Copy)]
struct Function {
    computes: Duration,
    waits: Duration,
}

const QUICK: Function = Function { computes: Duration::from_micros(300), waits: Duration::ZERO };
const HEAVY: Function = Function { computes: Duration::from_millis(50), waits: Duration::ZERO };
const SLEEPY: Function = Function { computes: Duration::from_micros(300), waits: Duration::from_secs(60) };
const QUERYING: Function = Function { computes: Duration::from_micros(100), waits: Duration::from_millis(20) };

/// A start or a request, with what it has yet to do.
struct Job {
    began: Instant,
    left: Function,
    is_start: bool,
}

/// A sample of the CPU that is under way, with the time that has been free and the pool's own so far.
struct Sampling {
    began: Instant,
    free: Duration,
    own: Duration,
}

struct Simulation {
    state: PoolState<Slot>,
    now: Instant,
    function: Function,
    /// How many threads of other pools want a core all the time.
    neighbours: usize,
    /// How much of a core a sandbox uses while its request waits.
    waiting_percent: u32,
    jobs: BTreeMap<Slot, Job>,
    grants: BTreeMap<Slot, usize>,
    sampling: Option<Sampling>,
    last_ticket: u64,
}

impl Simulation {
    /// Returns a pool whose warm sandboxes are ready, and to which `callers` have just sent a request each. A caller
    /// sends its next request as soon as it has an answer.
    fn new(function: Function, callers: usize, neighbours: usize) -> Self {
        let mut simulation = Self {
            state: PoolState::new(DEFAULT_CONFIG, CORES),
            now: Instant::now(),
            function,
            neighbours: 0,
            waiting_percent: 0,
            jobs: BTreeMap::new(),
            grants: BTreeMap::new(),
            sampling: None,
            last_ticket: 0,
        };
        simulation.send(Event::Tick);
        simulation.run(Duration::from_secs(2));
        simulation.neighbours = neighbours;
        for _ in 0..callers {
            simulation.call();
        }
        simulation
    }

    fn call(&mut self) {
        self.last_ticket += 1;
        self.send(Event::Arrived(self.last_ticket));
    }

    fn send(&mut self, event: Event<Slot>) {
        for action in self.state.step(event, self.now) {
            match action {
                Action::Start(slot) => {
                    let left = Function { computes: START_CPU_TIME, waits: Duration::ZERO };
                    self.jobs.insert(slot, Job { began: self.now, left, is_start: true });
                }
                Action::Grant { slot, .. } => {
                    let grants = self.grants.entry(slot).or_default();
                    let mut left = self.function;
                    left.waits += COLD_DELAYS.get(*grants).copied().unwrap_or_default();
                    *grants += 1;
                    self.jobs.insert(slot, Job { began: self.now, left, is_start: false });
                }
                Action::SampleCpu(_) => {
                    self.sampling = Some(Sampling { began: self.now, free: Duration::ZERO, own: Duration::ZERO });
                }
                _ => {}
            }
        }
    }

    fn run(&mut self, duration: Duration) -> &mut Self {
        for _ in 0..duration.as_micros() / STEP.as_micros() {
            self.now += STEP;
            self.share_out_cpu();
            self.finish_jobs();
            if let Some(Sampling { began, free, own }) = self.sampling.take_if(|it| self.now - it.began >= SAMPLE_TIME)
            {
                let share = |time: Duration| time.div_duration_f64((self.now - began) * CORES as u32);
                self.send(Event::CpuSampled(CpuSample { free_share: share(free), own_share: share(own) }));
            }
            if self.state.next_deadline().is_some_and(|deadline| deadline <= self.now) {
                self.send(Event::Tick);
            }
        }
        self
    }

    fn share_out_cpu(&mut self) {
        let computing = self.neighbours + self.jobs.values().filter(|job| !job.left.computes.is_zero()).count();
        let slice = STEP * CORES as u32 / computing.max(CORES) as u32;
        let mut own = Duration::ZERO;
        for job in self.jobs.values_mut() {
            if job.left.computes.is_zero() {
                job.left.waits = job.left.waits.saturating_sub(STEP);
                own += STEP * self.waiting_percent / 100;
            } else {
                job.left.computes = job.left.computes.saturating_sub(slice);
                own += if job.is_start { Duration::ZERO } else { slice };
            }
        }
        if let Some(sampling) = &mut self.sampling {
            sampling.free += STEP * CORES.saturating_sub(computing) as u32;
            sampling.own += own;
        }
    }

    fn finish_jobs(&mut self) {
        let is_done = |_: &Slot, job: &mut Job| (job.left.computes + job.left.waits).is_zero();
        for (slot, job) in self.jobs.extract_if(.., is_done).collect::<Vec<_>>() {
            if job.is_start {
                self.send(Event::Started(slot, slot));
            } else {
                self.send(Event::Released { slot, is_clean: true, took: self.now - job.began });
                self.call();
            }
        }
    }

    fn run_seconds(&mut self, seconds: f64) -> crate::PoolCounts {
        self.run(Duration::from_secs_f64(seconds)).state.counts()
    }
}

#[test]
fn a_quick_function_gets_one_sandbox_more_than_there_are_cores() {
    assert_eq!(Simulation::new(QUICK, CALLERS, 0).run_seconds(5.0).live, CORES + 1);
}

#[test]
fn a_function_that_fills_the_cpu_ends_up_using_few_sandboxes() {
    assert_eq!(Simulation::new(HEAVY, CALLERS, 0).run_seconds(10.0).busy, CORES + 1);
}

#[test]
fn a_function_that_sleeps_is_scaled_out_as_fast_as_sandboxes_can_start() {
    let starts = (CALLERS - DEFAULT_CONFIG.warm) as u32;
    let shortest_possible = START_CPU_TIME * starts / CORES as u32;
    assert_eq!(
        Simulation::new(SLEEPY, CALLERS, 0).run_seconds((MIN_STALL + shortest_possible).as_secs_f64()).busy,
        CALLERS
    );
}

#[test]
fn a_function_with_short_waits_for_an_upstream_gets_a_sandbox_for_each_caller() {
    assert_eq!(Simulation::new(QUERYING, CALLERS, 0).run_seconds(5.0).queued, 0);
}

#[test]
fn neighbours_that_fill_the_cpu_do_not_keep_a_pool_small() {
    assert_eq!(Simulation::new(QUERYING, CALLERS, 4).run_seconds(20.0).queued, 0);
}

#[test]
fn sandboxes_that_only_wait_are_not_left_idle_on_a_busy_host() {
    let mut simulation = Simulation::new(Function { waits: Duration::from_millis(500), ..SLEEPY }, CALLERS, 4);
    simulation.waiting_percent = 3;
    simulation.run_seconds(8.0);
    assert!((0..30).all(|_| simulation.run_seconds(0.1).busy == CALLERS));
}

#[test]
fn a_pool_that_was_held_back_grows_when_its_upstream_becomes_slow() {
    let mut simulation = Simulation::new(QUICK, CALLERS, 0);
    simulation.run_seconds(2.0);
    simulation.function = SLEEPY;
    assert_eq!(simulation.run_seconds(2.0).busy, CALLERS);
}

#[test]
fn a_grown_pool_uses_few_sandboxes_when_its_function_becomes_quick() {
    let mut simulation = Simulation::new(QUERYING, CALLERS, 0);
    simulation.run_seconds(5.0);
    simulation.function = QUICK;
    assert_eq!(simulation.run_seconds(3.0).busy, CORES + 1);
}

#[test]
fn requests_that_compute_for_long_do_not_keep_another_waiting() {
    let endless = Function { computes: Duration::from_secs(60), waits: Duration::ZERO };
    let mut simulation = Simulation::new(endless, CORES + 1, 0);
    simulation.run_seconds(2.0);
    simulation.call();
    assert_eq!(simulation.run_seconds(0.3).queued, 0);
}

#[test]
fn long_streams_do_not_use_up_the_limit() {
    const STREAMS: usize = 20;
    let mut simulation = Simulation::new(SLEEPY, STREAMS, 0);
    simulation.run_seconds(3.0);
    simulation.function = QUICK;
    for _ in 0..CALLERS {
        simulation.call();
    }
    simulation.run_seconds(3.0);
    assert!((0..10).all(|_| simulation.run_seconds(0.1).busy == STREAMS + CORES + 1));
}

#[test]
fn a_pool_that_fills_the_cpu_is_full_although_it_is_below_its_max() {
    let mut simulation = Simulation::new(QUICK, CALLERS, 0);
    simulation.run_seconds(1.0);
    let may_grow = true;
    assert!(simulation.state.is_full(may_grow, simulation.now));
}
