//! When a kept sandbox is paused, saved, suspended or deleted. No I/O and no clock: times are milliseconds that go in.
//!
//! ```text
//! running ⇄ paused ──▶ suspended ──▶ deleted
//!    ▲ ╰───────┴─────▶ failed
//!    ╰── any use, from any state
//! ```

use hearth_db::State;
use hearth_model::config::{AtEnd, Term, Timer, Timers};

const FIRST_BACKOFF: i64 = 1000;
const MAX_BACKOFF: i64 = 60_000;
const ASK_QUEUE_EVERY: i64 = 5000;

/// Of two that are due at once, the earlier here is done, which makes the other needless.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Chore {
    Delete,
    Suspend,
    Pause,
    Checkpoint,
}

#[derive(Debug, Clone, Copy)]
pub enum Event {
    Entered,
    Left,
    /// Whether a command is running that nobody waits for.
    Commands(bool),
    Became(State),
    /// A full snapshot holds all that happened before this time.
    Saved(i64),
    SaveFailed,
    /// A queued invocation still needs it.
    Awaited,
}

#[derive(Debug, Clone)]
pub struct Life {
    pub state: State,
    pub visits: usize,
    pub has_commands: bool,
    pub active_at: i64,
    /// The start of the first activity that no snapshot holds.
    unsaved_since: Option<i64>,
    /// For chores that need the store or the database.
    not_before: i64,
    backoff: i64,
    needed_until: i64,
}

impl Life {
    pub fn new(state: State, active_at: i64) -> Self {
        let unsaved_since = state.is_live().then_some(active_at);
        Self {
            state,
            visits: 0,
            has_commands: false,
            active_at,
            unsaved_since,
            not_before: 0,
            backoff: FIRST_BACKOFF,
            needed_until: 0,
        }
    }

    pub fn is_busy(&self) -> bool {
        self.state.is_live() && self.visits > 0 || self.state == State::Running && self.has_commands
    }

    /// Since when it could have made way for another, if it can.
    pub fn idle_since(&self, now: i64) -> Option<i64> {
        (self.state.is_live() && !self.is_busy() && self.not_before <= now).then_some(self.active_at)
    }

    pub fn step(&mut self, event: Event, now: i64) {
        let was_busy = self.is_busy();
        match event {
            Event::Entered => self.visits += 1,
            Event::Left => self.visits -= 1,
            Event::Commands(has) => self.has_commands = has,
            Event::Became(state) => self.state = state,
            Event::Saved(began) => {
                self.unsaved_since = (self.active_at > began).then_some(began);
                (self.not_before, self.backoff) = (0, FIRST_BACKOFF);
            }
            Event::Awaited => self.needed_until = now + ASK_QUEUE_EVERY,
            Event::SaveFailed => {
                (self.not_before, self.backoff) = (now + self.backoff, MAX_BACKOFF.min(self.backoff * 2))
            }
        }
        if was_busy || self.is_busy() || matches!(event, Event::Became(State::Running)) {
            self.active_at = now;
            self.unsaved_since.get_or_insert(now);
        }
        if !self.state.is_live() {
            (self.unsaved_since, self.has_commands) = (None, false);
        }
    }

    /// What is to be done next if nothing happens, and when, which is never before `now`.
    pub fn next_chore(&self, timers: &Timers, now: i64) -> Option<(i64, Chore)> {
        let after_idling = |timer: Timer| timer.0.filter(|_| !self.is_busy()).map(|span| self.active_at + span);
        let patiently = |at: Option<i64>| at.map(|at| at.max(self.not_before));
        let chores = [
            (patiently(after_idling(timers.delete_after)).map(|at| at.max(self.needed_until)), Chore::Delete),
            (patiently(after_idling(timers.suspend_after)).filter(|_| self.state.is_live()), Chore::Suspend),
            (after_idling(timers.pause_after).filter(|_| self.state == State::Running), Chore::Pause),
            (
                patiently(self.unsaved_since.zip(timers.checkpoint_every.0).map(|(since, span)| since + span)),
                Chore::Checkpoint,
            ),
        ];
        chores.into_iter().filter_map(|(at, chore)| Some((at?.max(now), chore))).min()
    }

    /// What the end of a term calls for, however busy the sandbox is.
    pub fn end_of(&self, term: Term, now: i64) -> Option<(i64, Chore)> {
        let chore = if term.at_end == AtEnd::Delete { Chore::Delete } else { Chore::Suspend };
        Some((term.ends_at?.max(self.not_before).max(now), chore))
    }

    /// When `idle_since` may change by itself.
    pub fn backoff_ends(&self, now: i64) -> Option<i64> {
        (self.not_before > now).then_some(self.not_before)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[derive(Debug, Clone, Copy)]
    enum Step {
        Visit,
        Leave,
        Commands(bool),
        Pause,
        Die,
        Store(bool),
        Wait(i64),
    }

    /// Does what the keeper does, and knows for itself what has happened.
    struct World {
        life: Life,
        timers: Timers,
        now: i64,
        visits: usize,
        has_commands: bool,
        last_use: i64,
        /// The first use since the last snapshot or death.
        at_risk_since: Option<i64>,
        store_up_since: Option<i64>,
        is_deleted: bool,
    }

    impl World {
        fn tell(&mut self, event: Event) {
            self.life.step(event, self.now);
        }

        fn is_in_use(&self) -> bool {
            self.visits > 0 || self.has_commands && self.life.state == State::Running
        }

        fn note_use(&mut self) {
            self.last_use = self.now;
            self.at_risk_since.get_or_insert(self.now);
        }

        fn stop(&mut self, state: State) {
            (0..std::mem::take(&mut self.visits)).for_each(|_| self.tell(Event::Left));
            self.tell(Event::Became(state));
            (self.has_commands, self.at_risk_since) = (false, None);
        }

        fn do_chore(&mut self, chore: Chore) {
            let Timers { pause_after, suspend_after, delete_after, .. } = self.timers;
            let idled = |timer: Timer| !self.is_in_use() && self.now - self.last_use >= timer.0.unwrap();
            match chore {
                Chore::Pause => assert!(idled(pause_after)),
                Chore::Suspend => assert!(idled(suspend_after) && self.life.state.is_live()),
                Chore::Delete => assert!(idled(delete_after)),
                Chore::Checkpoint => {
                    assert!(self.life.state.is_live() && self.at_risk_since.is_some(), "nothing to save")
                }
            }
            match chore {
                Chore::Pause => self.tell(Event::Became(State::Paused)),
                Chore::Delete => self.is_deleted = true,
                _ if self.store_up_since.is_none() => self.tell(Event::SaveFailed),
                Chore::Suspend => {
                    self.tell(Event::Saved(self.now));
                    self.stop(State::Suspended);
                }
                Chore::Checkpoint => {
                    self.tell(Event::Saved(self.now));
                    self.at_risk_since = self.is_in_use().then_some(self.now);
                }
            }
        }

        fn wait(&mut self, span: i64) {
            let until = self.now + span;
            let mut at_one_instant = 0;
            while let Some((at, chore)) =
                self.life.next_chore(&self.timers, self.now).filter(|&(at, _)| at <= until && !self.is_deleted)
            {
                at_one_instant = if at == self.now { at_one_instant + 1 } else { 0 };
                assert!(at_one_instant < 4, "the keeper would spin");
                self.now = at;
                self.do_chore(chore);
            }
            self.now = until;
            if self.is_in_use() {
                self.note_use();
            }
            if let (Some(risk), Some(every), Some(up), false) =
                (self.at_risk_since, self.timers.checkpoint_every.0, self.store_up_since, self.is_deleted)
            {
                assert!(self.now <= (risk + every).max(up + MAX_BACKOFF), "work has been unsaved for too long");
            }
        }

        fn act(&mut self, step: Step) {
            match step {
                Step::Visit => {
                    self.tell(Event::Became(State::Running));
                    self.tell(Event::Entered);
                    self.visits += 1;
                    self.note_use();
                }
                Step::Leave if self.visits > 0 => {
                    self.tell(Event::Left);
                    self.visits -= 1;
                }
                Step::Commands(has) if self.life.state == State::Running && (self.visits > 0 || !has) => {
                    self.tell(Event::Commands(has));
                    self.has_commands = has;
                }
                Step::Pause if self.life.state.is_live() => self.tell(Event::Became(State::Paused)),
                Step::Die if self.life.state.is_live() => self.stop(State::Failed),
                Step::Store(is_up) => self.store_up_since = is_up.then_some(self.store_up_since.unwrap_or(self.now)),
                Step::Wait(span) => self.wait(span),
                _ => {}
            }
        }
    }

    fn step() -> impl Strategy<Value = Step> {
        prop_oneof![
            3 => Just(Step::Visit),
            5 => Just(Step::Leave),
            2 => any::<bool>().prop_map(Step::Commands),
            1 => prop_oneof![Just(Step::Pause), Just(Step::Die)],
            1 => any::<bool>().prop_map(Step::Store),
            5 => prop_oneof![0..2000i64, 0..100_000i64].prop_map(Step::Wait),
        ]
    }

    proptest! {
        #![proptest_config(ProptestConfig { cases: 2000, rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn nothing_is_stopped_early_or_left_unsaved_and_all_comes_to_rest(
            spans in prop::array::uniform4(prop::option::of(500..50_000i64)),
            steps in prop::collection::vec(step(), 0..100),
        ) {
            let timers = Timers::SESSION.with(spans.map(|span| Some(Timer(span))));
            let life = Life::new(State::Running, 0);
            let mut world = World { life, timers, now: 0, visits: 0, has_commands: false, last_use: 0, at_risk_since: Some(0), store_up_since: Some(0), is_deleted: false };
            let ending = [Step::Leave; 100].into_iter().chain([Step::Commands(false), Step::Store(true), Step::Wait(200_000)]);
            for step in steps.into_iter().chain(ending) {
                if !world.is_deleted {
                    world.act(step);
                }
            }
            prop_assert_eq!(world.is_deleted, timers.delete_after.0.is_some());
            prop_assert!(world.is_deleted || timers.suspend_after.0.is_none() || !world.life.state.is_live());
            prop_assert!(world.is_deleted || timers.pause_after.0.is_none() || world.life.state != State::Running);
        }
    }
}
