//! Decides when a kept sandbox is paused, saved, suspended or deleted.
//!
//! This module does no I/O and reads no clock, so a test can drive it through any history. Times are milliseconds since
//! the Unix epoch.

#[cfg(test)]
mod tests;

use hearth_db::RecordedState;
use hearth_model::config::{AtEnd, Durable, SandboxSettings, Term, Timer, Timers};
use hearth_pool::Work;

const FIRST_BACKOFF_MILLIS: i64 = 1000;
const MAX_BACKOFF_MILLIS: i64 = 60_000;
/// How long a deletion is put off each time that a queued invocation is found to need the session.
const KEEP_FOR_QUEUE_MILLIS: i64 = 5000;
/// How long a sandbox is idle before its memory is saved, unless it is to be paused sooner.
const SAVE_AFTER_MILLIS: i64 = 3000;
/// Saving an idle sandbox takes at most one part in this many of its time.
const SAVE_PACE: i64 = 20;
/// How long a save is put off each time that starts or other saves are found to be waiting.
const YIELD_MILLIS: i64 = 1000;
/// A sandbox that has been idle for this long is saved even if starts are waiting.
const MAX_YIELD_TO_STARTS_MILLIS: i64 = 60_000;
/// How long a sandbox is idle before it is first probed for work, unless a timer is shorter.
const PROBE_AFTER_MILLIS: i64 = 1000;

/// The settings that the timers depend on.
#[derive(Debug, Clone, Copy)]
pub struct Policy {
    pub timers: Timers,
    /// Whether the memory is saved when the sandbox goes idle, and before it is paused.
    pub saves_when_idle: bool,
    pub background_millis: i64,
}

impl Policy {
    pub fn of(settings: &SandboxSettings) -> Self {
        Self {
            timers: settings.timers,
            saves_when_idle: settings.durable != Durable::None,
            background_millis: settings.background_millis as i64,
        }
    }
}

/// What a timer has the actor do. If two are due at once, the one that is listed first is done, as it makes the other
/// needless.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Action {
    Delete,
    Suspend,
    Pause,
    /// Saves the sandbox, and lets it run on.
    Checkpoint,
}

/// An action and its time. The earlier of two compares as the smaller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Scheduled {
    pub at: i64,
    pub action: Action,
}

#[derive(Debug, Clone, Copy)]
pub enum Event {
    UseBegan,
    UseEnded,
    /// Says whether any command is running that no request waits for.
    BackgroundCommands {
        are_running: bool,
    },
    /// A probe that began after the last use has ended. Work counts for up to `background_millis` after that use.
    Probed {
        work: Work,
        background_millis: i64,
    },
    /// A full snapshot was stored, which holds everything that happened before `taken_at`.
    Saved {
        taken_at: i64,
    },
    /// An action that needs the store or the database has failed.
    ActionFailed,
    /// A queued invocation still needs the session, although the session looks idle.
    NeededByQueue,
    /// A save is due, but other sandboxes are waiting for the CPU in order to start.
    StartsAreWaiting,
    /// A save is due, but another of the org's sandboxes is already waiting for its turn to be captured.
    CapturesAreWaiting,
}

/// How a sandbox has been used and saved, as far as its timers depend on that.
#[derive(Debug, Clone)]
pub struct Activity {
    /// How many requests are using the sandbox.
    pub uses: usize,
    pub has_background_commands: bool,
    /// When the sandbox was last busy, or did work that counts.
    pub active_at: i64,
    /// When the sandbox was last busy.
    used_at: i64,
    /// Counts the events at which the sandbox was busy. A probe's result is out of date if this has changed.
    pub use_count: u64,
    pub work: Work,
    /// Until when the sandbox's work counts. This has a meaning only while `work` is `Working`.
    works_until: i64,
    /// The sandbox is not saved for being idle before this time.
    next_save_at: i64,
    /// No timer saves the sandbox before this time.
    saves_yield_until: i64,
    /// When the oldest activity began that no snapshot holds.
    unsaved_since: Option<i64>,
    /// After a failure, nothing that needs the store or the database is tried before this time. It is 0 if nothing has
    /// failed since the last save.
    retry_at: i64,
    /// How long the next failure puts things off. It doubles with each failure.
    backoff_millis: i64,
    /// The idle timer deletes nothing before this time. It is 0 until a queued invocation has needed the session.
    keep_until: i64,
}

impl Activity {
    pub fn new(state: RecordedState, active_at: i64) -> Self {
        Self {
            uses: 0,
            has_background_commands: false,
            active_at,
            used_at: active_at,
            use_count: 0,
            work: Work::Unknown,
            works_until: 0,
            next_save_at: 0,
            saves_yield_until: 0,
            unsaved_since: state.is_live().then_some(active_at),
            retry_at: 0,
            backoff_millis: FIRST_BACKOFF_MILLIS,
            keep_until: 0,
        }
    }

    /// Returns whether a request or a background command is using the sandbox. A paused sandbox's commands are frozen,
    /// so they do not make it busy.
    pub fn is_busy(&self, state: RecordedState) -> bool {
        (state.is_live() && self.uses > 0) || (state == RecordedState::Running && self.has_background_commands)
    }

    /// Returns whether the sandbox is known to be doing work of its own, which keeps it awake.
    pub fn is_working(&self, now: i64) -> bool {
        self.work == Work::Working && now < self.works_until
    }

    pub fn has_unsaved_activity(&self) -> bool {
        self.unsaved_since.is_some()
    }

    /// Returns since when the sandbox has been idle, if it could be suspended now to free its memory.
    pub fn idle_since(&self, state: RecordedState, now: i64) -> Option<i64> {
        let can_be_suspended = state.is_live() && !self.is_busy(state) && !self.is_working(now) && self.retry_at <= now;
        can_be_suspended.then_some(self.active_at)
    }

    pub fn apply(&mut self, event: Event, state: RecordedState, now: i64) {
        let was_busy = self.is_busy(state);
        match event {
            Event::UseBegan => self.uses += 1,
            Event::UseEnded => self.uses -= 1,
            Event::BackgroundCommands { are_running } => self.has_background_commands = are_running,
            Event::Probed { work, background_millis } => self.on_probed(work, background_millis, now),
            Event::Saved { taken_at } => {
                self.next_save_at = taken_at + (now - taken_at) * SAVE_PACE;
                self.unsaved_since = (self.active_at > taken_at).then_some(taken_at);
                self.retry_at = 0;
                self.backoff_millis = FIRST_BACKOFF_MILLIS;
            }
            Event::ActionFailed => {
                self.retry_at = now + self.backoff_millis;
                self.backoff_millis = MAX_BACKOFF_MILLIS.min(self.backoff_millis * 2);
            }
            Event::NeededByQueue => self.keep_until = now + KEEP_FOR_QUEUE_MILLIS,
            Event::CapturesAreWaiting => self.saves_yield_until = now + YIELD_MILLIS,
            Event::StartsAreWaiting => {
                let put_off_until = (now + YIELD_MILLIS).min(self.active_at + MAX_YIELD_TO_STARTS_MILLIS);
                self.next_save_at = self.next_save_at.max(put_off_until);
            }
        }
        self.update_times(was_busy, state, now);
    }

    fn on_probed(&mut self, work: Work, background_millis: i64, now: i64) {
        self.work = work;
        if work == Work::Working {
            self.works_until = self.used_at + background_millis;
            let worked_at = now.min(self.works_until);
            if worked_at > self.active_at {
                self.active_at = worked_at;
                self.unsaved_since.get_or_insert(worked_at);
            }
        }
    }

    pub fn change_state(&mut self, from: RecordedState, to: RecordedState, now: i64) {
        // Waking counts as activity. Otherwise a sandbox that was resumed by hand would be suspended again at once.
        let has_woken = from != RecordedState::Running && to == RecordedState::Running;
        self.update_times(self.is_busy(from) || has_woken, to, now);
    }

    /// Moves `active_at` to `now` if the sandbox was or is busy. One that is not live has no unsaved work or commands.
    fn update_times(&mut self, was_active: bool, state: RecordedState, now: i64) {
        if was_active || self.is_busy(state) {
            self.active_at = now;
            self.used_at = now;
            self.use_count += 1;
            self.work = Work::Unknown;
            self.unsaved_since.get_or_insert(now);
        }
        if state != RecordedState::Running {
            self.work = Work::Quiet;
        }
        if !state.is_live() {
            self.unsaved_since = None;
            self.has_background_commands = false;
        }
    }

    /// Returns from when on the sandbox should be probed for work, or `None` if no result could change anything.
    pub fn probe_at(&self, state: RecordedState, policy: &Policy, now: i64) -> Option<i64> {
        let may_begin_work = now < self.used_at + policy.background_millis;
        if state != RecordedState::Running || self.is_busy(state) || (self.work == Work::Quiet && !may_begin_work) {
            return None;
        }
        let Timers { pause_after, suspend_after, delete_after, .. } = policy.timers;
        let idle_timers = [pause_after, suspend_after, delete_after].into_iter().filter_map(|timer| timer.0);
        Some(self.used_at + idle_timers.fold(PROBE_AFTER_MILLIS, i64::min))
    }

    /// Returns what is to be done next if nothing happens meanwhile. Its time is never before `now`.
    pub fn next_action(&self, state: RecordedState, policy: &Policy, now: i64) -> Option<Scheduled> {
        let timers = &policy.timers;
        let awaits_probe = state == RecordedState::Running && self.work == Work::Unknown;
        let is_idle = !self.is_busy(state) && !self.is_working(now) && !awaits_probe;
        let when_idle_for = |timer: Timer| match timer.0 {
            Some(millis) if is_idle => Some(self.active_at + millis),
            _ => None,
        };
        let schedule = |action, at: i64| Scheduled { at: at.max(now), action };

        let mut candidates = Vec::new();
        if let Some(at) = when_idle_for(timers.delete_after) {
            candidates.push(schedule(Action::Delete, at.max(self.retry_at).max(self.keep_until)));
        }
        if state.is_live()
            && let Some(at) = when_idle_for(timers.suspend_after)
        {
            candidates.push(schedule(Action::Suspend, at.max(self.retry_at)));
        }
        let may_save_at = self.retry_at.max(self.saves_yield_until);
        let awaits_save = policy.saves_when_idle && self.has_unsaved_activity();
        if awaits_save && is_idle {
            let at = self.active_at + timers.pause_after.0.unwrap_or(SAVE_AFTER_MILLIS).min(SAVE_AFTER_MILLIS);
            candidates.push(schedule(Action::Checkpoint, at.max(self.next_save_at).max(may_save_at)));
        }
        // A sandbox that cannot be saved is paused all the same.
        let has_failed = self.retry_at > 0;
        if state == RecordedState::Running
            && (!awaits_save || has_failed)
            && let Some(at) = when_idle_for(timers.pause_after)
        {
            candidates.push(schedule(Action::Pause, at));
        }
        if let Some(unsaved_since) = self.unsaved_since
            && let Some(millis) = timers.checkpoint_every.0
        {
            candidates.push(schedule(Action::Checkpoint, (unsaved_since + millis).max(may_save_at)));
        }
        candidates.into_iter().min()
    }

    /// Returns what the end of `term` calls for. That is done however busy the sandbox is.
    pub fn action_at_end_of(&self, term: Term, now: i64) -> Option<Scheduled> {
        let action = if term.at_end == AtEnd::Delete { Action::Delete } else { Action::Suspend };
        Some(Scheduled { at: term.ends_at?.max(self.retry_at).max(now), action })
    }

    /// Returns when the wait after a failure ends, which is when `idle_since` can change without any event.
    pub fn backoff_ends_at(&self, now: i64) -> Option<i64> {
        (self.retry_at > now).then_some(self.retry_at)
    }
}
