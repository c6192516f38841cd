//! The ledger, against a model of the world that follows only its actions.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use proptest::prelude::*;
use tokio::time::Instant;

use super::forecast::REVISE_EVERY;
use super::ledger::*;
use super::shelf::SETTLE_FOR;

const RULES: Rules = Rules { warm: 1, max: 2, queue: 1, concurrency: 1, single_use: false };

#[derive(Debug, Default, PartialEq)]
enum Life {
    #[default]
    Starting,
    Running,
    Frozen,
    Ended,
}

#[derive(Debug, Default)]
struct Sandbox {
    life: Life,
    version: u32,
    requests: usize,
    served: usize,
    spoiled: bool,
}

struct World {
    ledger: Ledger<Slot>,
    rules: Rules,
    version: u32,
    now: Instant,
    sandboxes: BTreeMap<Slot, Sandbox>,
    waiting: VecDeque<Ticket>,
    tickets: Ticket,
    leases: Vec<Slot>,
    grants: Vec<Found>,
    refusals: Vec<Refusal>,
}

impl World {
    fn new(rules: Rules) -> Self {
        let mut world = Self {
            ledger: Ledger::new(rules),
            rules,
            version: 0,
            now: Instant::now(),
            sandboxes: BTreeMap::new(),
            waiting: VecDeque::new(),
            tickets: 0,
            leases: Vec::new(),
            grants: Vec::new(),
            refusals: Vec::new(),
        };
        world.tell(Event::Tick);
        world
    }

    fn tell(&mut self, event: Event<Slot>) {
        for action in self.ledger.step(event, self.now) {
            self.obey(action);
        }
        let census = self.ledger.census();
        assert_eq!((census.live, census.queued), (self.sandboxes.len(), self.waiting.len()));
        let is_leaving = |sandbox: &&Sandbox| {
            sandbox.life == Life::Ended || sandbox.life == Life::Starting && sandbox.version != self.version
        };
        assert_eq!(self.ledger.leaving(), self.sandboxes.values().filter(is_leaving).count());
        assert!(self.ledger.deadline().is_none_or(|deadline| deadline > self.now), "the timer would spin");
        assert!(self.waiting.is_empty() || census.warm == 0, "a request waits beside an unused sandbox");
        let is_hopeless = self.sandboxes.is_empty() && !self.waiting.is_empty();
        assert!(!is_hopeless, "a request waits for nothing");
    }

    fn obey(&mut self, action: Action<Slot>) {
        let mut change = |slot, allowed: &[Life], life| {
            let sandbox = self.sandboxes.get_mut(&slot).unwrap();
            assert!(allowed.contains(&sandbox.life) && sandbox.requests == 0, "{sandbox:?} became {life:?}");
            sandbox.life = life;
        };
        match action {
            Action::Start(slot) => {
                self.sandboxes.insert(slot, Sandbox { version: self.version, ..Sandbox::default() });
                assert!(self.sandboxes.len() <= self.rules.max);
            }
            Action::Freeze(slot) => change(slot, &[Life::Running], Life::Frozen),
            Action::Thaw(slot) => change(slot, &[Life::Frozen], Life::Running),
            Action::Retire(slot) => change(slot, &[Life::Running, Life::Frozen], Life::Ended),
            Action::Grant { ticket, slot, found, .. } => {
                assert_eq!(self.waiting.pop_front(), Some(ticket), "served out of turn");
                let sandbox = self.sandboxes.get_mut(&slot).unwrap();
                assert!(sandbox.life == Life::Running && sandbox.version == self.version && !sandbox.spoiled);
                assert_eq!(found == Found::Serving, sandbox.served > 0);
                sandbox.requests += 1;
                sandbox.served += 1;
                assert!(sandbox.requests <= self.rules.concurrency && (sandbox.served == 1 || !self.rules.single_use));
                self.leases.push(slot);
                self.grants.push(found);
            }
            Action::Refuse(ticket, why) => {
                assert!(why != Refusal::QueueFull || self.waiting.len() > self.rules.queue, "refused too early");
                self.waiting.retain(|&waiter| waiter != ticket);
                self.refusals.push(why);
            }
        }
    }

    fn pick(&self, lives: &[Life], choice: usize) -> Option<Slot> {
        let found: Vec<_> = self.sandboxes.iter().filter(|(_, sandbox)| lives.contains(&sandbox.life)).collect();
        found.get(choice % found.len().max(1)).map(|(slot, _)| **slot)
    }

    fn act(&mut self, step: Step) -> Option<()> {
        match step {
            Step::Arrive => {
                self.tickets += 1;
                self.waiting.push_back(self.tickets);
                self.tell(Event::Arrived(self.tickets));
            }
            Step::Return => {
                self.tickets += 1;
                self.waiting.push_front(self.tickets);
                self.tell(Event::Returned(self.tickets));
            }
            Step::Squeeze(working) => self.tell(Event::Squeezed { working }),
            Step::SkipStart(choice) => {
                let slot = self.pick(&[Life::Starting], choice)?;
                self.sandboxes.remove(&slot);
                self.tell(Event::StartSkipped(slot));
            }
            Step::Leave(choice) => {
                let ticket = self.waiting.remove(choice % self.waiting.len().max(1))?;
                self.tell(Event::Left(ticket));
            }
            Step::Start(choice) => {
                let slot = self.pick(&[Life::Starting], choice)?;
                self.sandboxes.get_mut(&slot)?.life = Life::Running;
                self.tell(Event::Started(slot, slot));
            }
            Step::FailStart(choice) => {
                let slot = self.pick(&[Life::Starting], choice)?;
                self.sandboxes.remove(&slot);
                self.tell(Event::StartFailed(slot));
            }
            Step::Release(choice, clean) => {
                let slot = self.leases.swap_remove(choice.checked_rem(self.leases.len())?);
                if let Some(sandbox) = self.sandboxes.get_mut(&slot) {
                    sandbox.requests -= 1;
                    sandbox.spoiled |= !clean;
                }
                self.tell(Event::Released { slot, clean });
            }
            Step::Kill(choice) => {
                let slot = self.pick(&[Life::Running, Life::Frozen], choice)?;
                self.sandboxes.get_mut(&slot)?.life = Life::Ended;
                self.tell(Event::Died(slot));
            }
            Step::Clear(choice) => {
                let slot = self.pick(&[Life::Ended], choice)?;
                self.tell(Event::Died(slot));
                self.sandboxes.remove(&slot);
                self.tell(Event::Gone(slot));
            }
            Step::Deploy(rules) => {
                (self.rules, self.version) = (rules, self.version + 1);
                self.tell(Event::Revised(rules));
            }
            Step::Wait(time) => {
                let until = self.now + time;
                while let Some(deadline) = self.ledger.deadline().filter(|&deadline| deadline <= until) {
                    self.now = deadline;
                    self.tell(Event::Tick);
                }
                self.now = until;
            }
        }
        Some(())
    }

    /// Lets all that is under way succeed, and all timers run out.
    fn settle(&mut self) {
        for _ in 0..10 {
            while [Step::Start(0), Step::Release(0, true), Step::Clear(0)]
                .into_iter()
                .any(|step| self.act(step).is_some())
            {}
            self.act(Step::Wait(RETIRE_AFTER));
        }
    }

    fn play(&mut self, steps: &[Step]) {
        steps.iter().for_each(|&step| self.act(step).expect("the step is not possible"));
    }
}

#[derive(Debug, Clone, Copy)]
enum Step {
    Arrive,
    Return,
    Squeeze(bool),
    SkipStart(usize),
    Leave(usize),
    Start(usize),
    FailStart(usize),
    Release(usize, bool),
    Kill(usize),
    Clear(usize),
    Deploy(Rules),
    Wait(Duration),
}

fn rules() -> impl Strategy<Value = Rules> {
    (0..4usize, 1..6usize, 0..5usize, 1..4usize, any::<bool>()).prop_map(
        |(warm, max, queue, concurrency, single_use)| Rules {
            warm: warm.min(max),
            max,
            queue,
            concurrency: if single_use { 1 } else { concurrency },
            single_use,
        },
    )
}

fn step() -> impl Strategy<Value = Step> {
    let choice = || 0..16usize;
    prop_oneof![
        8 => Just(Step::Arrive),
        1 => prop_oneof![Just(Step::Return), any::<bool>().prop_map(Step::Squeeze), choice().prop_map(Step::SkipStart)],
        1 => choice().prop_map(Step::Leave),
        6 => choice().prop_map(Step::Start),
        1 => choice().prop_map(Step::FailStart),
        6 => (choice(), prop::bool::weighted(0.8)).prop_map(|(choice, clean)| Step::Release(choice, clean)),
        1 => choice().prop_map(Step::Kill),
        4 => choice().prop_map(Step::Clear),
        1 => rules().prop_map(Step::Deploy),
        3 => prop_oneof![0..100u64, 0..100_000u64].prop_map(|millis| Step::Wait(Duration::from_millis(millis))),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn no_history_breaks_a_rule_or_loses_a_slot(rules in rules(), steps in prop::collection::vec(step(), 0..200)) {
        let mut world = World::new(rules);
        for step in steps {
            world.act(step);
        }
        world.settle();
        let warm = world.rules.warm;
        prop_assert_eq!(world.ledger.census(), Census { warm, live: warm, busy: 0, queued: 0 });
        prop_assert!(world.sandboxes.values().all(|sandbox| sandbox.life == Life::Frozen));
        world.tell(Event::Closed);
        world.settle();
        prop_assert_eq!(world.ledger.census(), Census::default());
    }
}

#[test]
fn requests_take_the_shelf_then_a_new_sandbox_then_the_queue_and_then_are_refused() {
    let mut world = World::new(RULES);
    world.play(&[Step::Start(0), Step::Arrive, Step::Arrive, Step::Arrive, Step::Arrive]);
    assert_eq!(world.refusals, [Refusal::QueueFull]);
    world.play(&[Step::Start(0), Step::Release(0, true)]);
    assert_eq!(world.grants, [Found::OnShelf, Found::JustStarted, Found::Serving]);
}

#[test]
fn failed_refills_back_off_but_a_caller_gets_a_try_and_its_failure() {
    let mut world = World::new(RULES);
    let wait = |millis| Step::Wait(Duration::from_millis(millis));
    world.play(&[Step::FailStart(0), wait(250), Step::FailStart(0), wait(499)]);
    assert_eq!(world.ledger.census().live, 0);
    world.play(&[Step::Arrive, Step::FailStart(0)]);
    assert_eq!(world.refusals, [Refusal::StartFailed]);
}

#[test]
fn a_used_sandbox_is_frozen_when_it_rests() {
    let mut world = World::new(Rules { warm: 0, ..RULES });
    world.play(&[Step::Arrive, Step::Start(0), Step::Release(0, true), Step::Wait(FREEZE_AFTER)]);
    assert_eq!(world.sandboxes[&1].life, Life::Frozen);
}

#[test]
fn a_pool_that_has_run_out_is_ready_for_such_bursts_while_they_last() {
    // Gives the misses, and the unused sandboxes a little later.
    let burst = |world: &mut World, size: usize| {
        world.play(&vec![Step::Arrive; size]);
        for _ in 0..10 {
            while [Step::Start(0), Step::Release(0, true), Step::Clear(0)].iter().any(|&it| world.act(it).is_some()) {}
            world.act(Step::Wait(REVISE_EVERY * 7 / 100));
        }
        let misses = world.grants.drain(..).filter(|&found| found != Found::OnShelf).count();
        (misses, world.ledger.census().warm)
    };
    let rules = Rules { max: 8, queue: 100, single_use: true, ..RULES };
    let mut world = World::new(rules);
    let outcomes = [0, 5, 5, 3, 3, 3, 20, 0, 1, 0].map(|size| burst(&mut world, size));
    assert_eq!(outcomes, [(0, 1), (4, 5), (0, 5), (0, 3), (0, 3), (0, 3), (17, 8), (0, 8), (0, 1), (0, 1)]);
    assert_eq!(burst(&mut World::new(Rules { warm: 0, ..rules }), 5), (5, 0));
}

#[test]
fn a_new_copy_runs_for_a_moment_and_one_that_has_done_so_is_taken_first() {
    let mut world = World::new(Rules { warm: 2, ..RULES });
    world.play(&[Step::Start(0), Step::Wait(SETTLE_FOR), Step::Start(0)]);
    assert_eq!([&world.sandboxes[&1].life, &world.sandboxes[&2].life], [&Life::Frozen, &Life::Running]);
    world.play(&[Step::Arrive, Step::Arrive]);
    assert_eq!(world.leases, [1, 2]);
}
