//! Drives the timers through single cases, and through random histories.

use proptest::prelude::*;

use super::*;

#[derive(Debug, Clone, Copy)]
enum Step {
    BeginUse,
    EndUse,
    BackgroundCommands(bool),
    Pause,
    Die,
    StoreIsUp(bool),
    Wait(i64),
}

/// Does what the actor does, and keeps its own account of what has happened to check the timers against.
struct Model {
    activity: Activity,
    state: RecordedState,
    timers: Timers,
    saves_when_idle: bool,
    now: i64,
    uses: usize,
    has_commands: bool,
    last_use: i64,
    /// The time of the first use since the last snapshot or death.
    unsaved_since: Option<i64>,
    store_up_since: Option<i64>,
    is_deleted: bool,
}

impl Model {
    /// `millis` has the four timers, in the order that `Timers::with` takes them.
    fn new(millis: [Option<i64>; 4], saves_when_idle: bool) -> Self {
        Self {
            activity: Activity::new(RecordedState::Running, 0),
            state: RecordedState::Running,
            timers: Timers::SESSION.with(millis.map(|millis| Some(Timer(millis)))),
            saves_when_idle,
            now: 0,
            uses: 0,
            has_commands: false,
            last_use: 0,
            unsaved_since: Some(0),
            store_up_since: Some(0),
            is_deleted: false,
        }
    }

    fn apply(&mut self, event: Event) {
        self.activity.apply(event, self.state, self.now);
    }

    fn set_state(&mut self, state: RecordedState) {
        self.activity.change_state(self.state, state, self.now);
        self.state = state;
    }

    fn next_action(&self) -> Option<Scheduled> {
        let policy = Policy { timers: self.timers, saves_when_idle: self.saves_when_idle, background_millis: 0 };
        self.activity.next_action(self.state, &policy, self.now)
    }

    fn is_in_use(&self) -> bool {
        self.uses > 0 || (self.has_commands && self.state == RecordedState::Running)
    }

    fn note_use(&mut self) {
        self.last_use = self.now;
        self.unsaved_since.get_or_insert(self.now);
    }

    fn end_processes(&mut self, state: RecordedState) {
        for _ in 0..std::mem::take(&mut self.uses) {
            self.apply(Event::UseEnded);
        }
        self.set_state(state);
        self.has_commands = false;
        self.unsaved_since = None;
    }

    fn assert_is_not_early(&self, action: Action) {
        let has_idled_for = |timer: Timer| !self.is_in_use() && self.now - self.last_use >= timer.0.unwrap();
        match action {
            Action::Pause => {
                let is_saved = self.unsaved_since.is_none() || self.activity.retry_at > 0;
                assert!(has_idled_for(self.timers.pause_after) && (is_saved || !self.saves_when_idle));
            }
            Action::Suspend => assert!(has_idled_for(self.timers.suspend_after) && self.state.is_live()),
            Action::Delete => assert!(has_idled_for(self.timers.delete_after)),
            Action::Checkpoint => assert!(self.state.is_live() && self.unsaved_since.is_some(), "nothing to save"),
        }
    }

    fn assert_no_work_is_overdue_for_saving(&self) {
        if !self.is_deleted
            && let Some(unsaved_since) = self.unsaved_since
            && let Some(every) = self.timers.checkpoint_every.0
            && let Some(store_up_since) = self.store_up_since
        {
            let deadline = (unsaved_since + every).max(store_up_since + MAX_BACKOFF_MILLIS);
            assert!(self.now <= deadline, "work has been unsaved for too long");
        }
    }

    fn perform(&mut self, action: Action) {
        self.assert_is_not_early(action);
        match action {
            Action::Pause => self.set_state(RecordedState::Paused),
            Action::Delete => self.is_deleted = true,
            _ if self.store_up_since.is_none() => self.apply(Event::ActionFailed),
            Action::Suspend => {
                self.apply(Event::Saved { taken_at: self.now });
                self.end_processes(RecordedState::Suspended);
            }
            Action::Checkpoint => {
                self.apply(Event::Saved { taken_at: self.now });
                self.unsaved_since = self.is_in_use().then_some(self.now);
            }
        }
    }

    fn wait(&mut self, millis: i64) {
        if !self.is_in_use() {
            self.apply(Event::Probed { work: Work::Quiet, background_millis: 0 });
        }
        let until = self.now + millis;
        let mut actions_at_this_instant = 0;
        while !self.is_deleted
            && let Some(Scheduled { at, action }) = self.next_action()
            && at <= until
        {
            actions_at_this_instant = if at == self.now { actions_at_this_instant + 1 } else { 0 };
            assert!(actions_at_this_instant < 4, "the actor would spin");
            self.now = at;
            self.perform(action);
        }
        self.now = until;
        if self.is_in_use() {
            self.note_use();
        }
        self.assert_no_work_is_overdue_for_saving();
    }

    /// Steps that cannot happen in the current state are passed over.
    fn take(&mut self, step: Step) {
        match step {
            _ if self.is_deleted => {}
            Step::BeginUse => {
                self.set_state(RecordedState::Running);
                self.apply(Event::UseBegan);
                self.uses += 1;
                self.note_use();
            }
            Step::EndUse if self.uses > 0 => {
                self.apply(Event::UseEnded);
                self.uses -= 1;
            }
            Step::BackgroundCommands(are_running)
                if self.state == RecordedState::Running && (self.uses > 0 || !are_running) =>
            {
                self.apply(Event::BackgroundCommands { are_running });
                self.has_commands = are_running;
            }
            Step::Pause if self.state.is_live() => self.set_state(RecordedState::Paused),
            Step::Die if self.state.is_live() => self.end_processes(RecordedState::Failed),
            Step::StoreIsUp(true) => _ = self.store_up_since.get_or_insert(self.now),
            Step::StoreIsUp(false) => self.store_up_since = None,
            Step::Wait(millis) => self.wait(millis),
            _ => {}
        }
    }
}

fn any_step() -> impl Strategy<Value = Step> {
    prop_oneof![
        3 => Just(Step::BeginUse),
        5 => Just(Step::EndUse),
        2 => any::<bool>().prop_map(Step::BackgroundCommands),
        1 => prop_oneof![Just(Step::Pause), Just(Step::Die)],
        1 => any::<bool>().prop_map(Step::StoreIsUp),
        5 => prop_oneof![0..2000i64, 0..100_000i64].prop_map(Step::Wait),
    ]
}

fn any_timers() -> impl Strategy<Value = [Option<i64>; 4]> {
    prop::array::uniform4(prop::option::of(500..50_000i64))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 2000,
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        ..ProptestConfig::default()
    })]

    /// The model checks this at every step.
    #[test]
    fn every_action_comes_on_time(timers in any_timers(), saves_when_idle: bool, steps in prop::collection::vec(any_step(), 0..100)) {
        let mut model = Model::new(timers, saves_when_idle);
        for step in steps {
            model.take(step);
        }
    }

    #[test]
    fn an_unused_sandbox_reaches_the_last_state_that_its_timers_allow(
        timers in any_timers(),
        saves_when_idle: bool,
        steps in prop::collection::vec(any_step(), 0..100),
    ) {
        let mut model = Model::new(timers, saves_when_idle);
        let all_use_ends = [Step::EndUse; 100].into_iter().chain([Step::BackgroundCommands(false)]);
        for step in steps.into_iter().chain(all_use_ends).chain([Step::StoreIsUp(true), Step::Wait(200_000)]) {
            model.take(step);
        }
        let timers = model.timers;
        prop_assert_eq!(model.is_deleted, timers.delete_after.0.is_some());
        prop_assert!(model.is_deleted || timers.suspend_after.0.is_none() || !model.state.is_live());
        prop_assert!(model.is_deleted || timers.pause_after.0.is_none() || model.state != RecordedState::Running);
    }
}

#[test]
fn a_session_that_the_queue_needs_is_deleted_later() {
    let timers = Timers { delete_after: Timer(Some(1000)), ..Timers::SESSION };
    let mut activity = Activity::new(RecordedState::Suspended, 0);
    activity.apply(Event::NeededByQueue, RecordedState::Suspended, 1000);
    let next = activity.next_action(RecordedState::Suspended, &Policy { timers, ..POLICY }, 1000);
    assert_eq!(next, Some(Scheduled { at: 1000 + KEEP_FOR_QUEUE_MILLIS, action: Action::Delete }));
}

#[test]
fn a_sandbox_whose_save_just_failed_is_not_offered_for_suspension() {
    let mut activity = Activity::new(RecordedState::Running, 0);
    activity.apply(Event::ActionFailed, RecordedState::Running, 500);
    assert_eq!(activity.idle_since(RecordedState::Running, 500), None);
    assert_eq!(activity.idle_since(RecordedState::Running, 500 + FIRST_BACKOFF_MILLIS), Some(0));
}

const POLICY: Policy = Policy { timers: Timers::SESSION, saves_when_idle: true, background_millis: 60_000 };

/// Returns a running sandbox that was last used at the time 0, and that a probe has found to do `work` at `now`.
fn probed(work: Work, now: i64) -> Activity {
    let mut activity = Activity::new(RecordedState::Running, 0);
    activity.apply(Event::Probed { work, background_millis: POLICY.background_millis }, RecordedState::Running, now);
    activity
}

fn next(activity: &Activity, now: i64) -> (Action, i64) {
    let scheduled = activity.next_action(RecordedState::Running, &POLICY, now).unwrap();
    (scheduled.action, scheduled.at)
}

#[test]
fn an_idle_sandbox_is_saved_after_a_few_seconds() {
    assert_eq!(next(&probed(Work::Quiet, 1000), 1000), (Action::Checkpoint, SAVE_AFTER_MILLIS));
}

#[test]
fn the_save_of_an_idle_sandbox_lets_waiting_starts_go_first() {
    let mut activity = probed(Work::Quiet, 1000);
    activity.apply(Event::StartsAreWaiting, RecordedState::Running, 3000);
    assert_eq!(next(&activity, 3000), (Action::Checkpoint, 4000));
}

#[test]
fn a_save_that_would_queue_is_tried_again_a_second_later() {
    let mut activity = probed(Work::Quiet, 1000);
    activity.apply(Event::CapturesAreWaiting, RecordedState::Running, 90_000);
    assert_eq!(next(&activity, 90_000), (Action::Checkpoint, 91_000));
}

#[test]
fn waiting_starts_put_a_save_off_for_at_most_a_minute() {
    let mut activity = probed(Work::Quiet, 1000);
    activity.apply(Event::StartsAreWaiting, RecordedState::Running, 60_000);
    assert_eq!(next(&activity, 60_000), (Action::Checkpoint, 60_000));
}

#[test]
fn a_slow_save_puts_off_both_the_next_save_and_the_pause() {
    let mut activity = probed(Work::Quiet, 1000);
    let quiet = Event::Probed { work: Work::Quiet, background_millis: 0 };
    for event in [Event::Saved { taken_at: 3000 }, Event::UseBegan, Event::UseEnded, quiet] {
        activity.apply(event, RecordedState::Running, 8000);
    }
    assert_eq!(next(&activity, 8000), (Action::Checkpoint, 3000 + 20 * 5000));
}

#[test]
fn a_working_sandbox_is_only_checkpointed_at_its_interval() {
    assert_eq!(next(&probed(Work::Working, 50_000), 50_000), (Action::Checkpoint, 300_000));
}

#[test]
fn work_counts_only_until_background_has_run_out() {
    assert_eq!(probed(Work::Working, 70_000).idle_since(RecordedState::Running, 70_000), Some(60_000));
}

#[test]
fn a_working_sandbox_is_not_offered_for_suspension() {
    assert_eq!(probed(Work::Working, 1000).idle_since(RecordedState::Running, 1000), None);
}
