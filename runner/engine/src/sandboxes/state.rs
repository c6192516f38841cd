//! The states of a kept sandbox.

use std::sync::Arc;

use hearth_db::{RecordedState, SandboxRecord};
use hearth_pool::{MemoryLease, Sandbox};

use super::file_log::FileLog;
use crate::services::Services;

/// What a sandbox holds on this host for as long as its processes exist.
#[derive(Clone)]
pub(super) struct Live {
    pub sandbox: Arc<Sandbox>,
    /// The sandbox's part of the host's memory budget, which is given back when this is dropped.
    pub memory: Arc<MemoryLease>,
    pub files: Arc<FileLog>,
}

impl Live {
    /// Takes charge of processes that have just started under `record`. See [`FileLog::new`] for the last two arguments.
    pub fn new(
        services: &Arc<Services>,
        sandbox: Arc<Sandbox>,
        memory: Arc<MemoryLease>,
        record: &SandboxRecord,
        last_delta: i64,
        continues_log: bool,
    ) -> Self {
        Self { files: FileLog::new(services, &sandbox, record, last_delta, continues_log), sandbox, memory }
    }
}

/// The state of a kept sandbox on the host that owns it.
///
/// ```text
///            ┌─────────────────── use ───────────────────┐
///            ▼                                           │
///         Running ── idle, or asked ──▶ Draining ──▶ Paused
///          ▲   ▲                         │    │          │
///          │   └─── busy, or save fails ─┘    │ save     │ save
///          │                                  ▼          │
///          ├─────────── use ─────────── Suspended ◀──────┘
///          │
///          └─────────── use ─────────── Failed ◀── the sandbox dies in any live state
///
/// Starting ──▶ Running, Paused or Failed
/// any state ── another host owns it ──▶ Leaving ── clean-up ──▶ Gone
/// any state ── delete ──▶ Deleted
/// ```
///
/// Only the actor changes the state, with one exception: whoever learns that the sandbox is no longer this host's makes
/// it `Leaving` at once, so that no more requests get in.
pub(super) enum SandboxState {
    /// The sandbox has just been created, or was left running by an earlier server, and its actor has yet to be given
    /// its processes. Nobody else can see it yet.
    Starting,
    /// Requests may use the sandbox.
    Running(Live),
    /// The processes still run, but new requests have to wait for the actor, which is about to pause, save or end them.
    Draining(Live),
    /// The processes are frozen, and still hold their memory.
    Paused(Live),
    /// The sandbox exists only as its last snapshot.
    Suspended,
    /// The sandbox died, for this reason. Its next use goes back to what was last saved.
    Failed(String),
    /// The sandbox is no longer this host's, and the actor has yet to clean up. `was` is its state apart from that.
    Leaving { live: Option<Live>, was: RecordedState },
    /// The sandbox is no longer this host's, and the actor has ended. Its new owner can be looked up.
    Gone,
    /// The sandbox was deleted, and the actor has ended.
    Deleted,
}

impl SandboxState {
    pub fn live(&self) -> Option<&Live> {
        match self {
            Self::Running(live) | Self::Draining(live) | Self::Paused(live) => Some(live),
            Self::Leaving { live, .. } => live.as_ref(),
            Self::Starting | Self::Suspended | Self::Failed(_) | Self::Gone | Self::Deleted => None,
        }
    }

    /// Returns the state as the database and the API show it. The database refuses this host's writes for a sandbox
    /// that it no longer owns, so the last three states are never stored.
    pub fn recorded(&self) -> RecordedState {
        match self {
            Self::Starting | Self::Running(_) | Self::Draining(_) => RecordedState::Running,
            Self::Paused(_) => RecordedState::Paused,
            Self::Suspended => RecordedState::Suspended,
            Self::Failed(_) => RecordedState::Failed,
            Self::Leaving { was, .. } => *was,
            Self::Gone | Self::Deleted => RecordedState::Suspended,
        }
    }

    /// Returns whether this host has lost the sandbox or given it away.
    pub fn has_left(&self) -> bool {
        matches!(self, Self::Leaving { .. } | Self::Gone)
    }

    /// Returns this state as it is once the sandbox is no longer this host's.
    pub fn leaving(&self) -> Self {
        Self::Leaving { live: self.live().cloned(), was: self.recorded() }
    }

    /// Returns the state that results from trying to go to `next`. A sandbox that has left never comes back, even if
    /// the actor was in the middle of waking it: its processes are then kept only to be destroyed.
    pub fn after_attempting(&self, next: Self) -> Self {
        match (self, next) {
            (Self::Gone, _) => Self::Gone,
            (Self::Deleted, _) => Self::Deleted,
            (_, next @ (Self::Gone | Self::Deleted)) => next,
            (Self::Leaving { .. }, next) => next.leaving(),
            (_, next) => next,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::SandboxState::*;
    use super::*;

    #[test]
    fn a_leaving_sandbox_stays_leaving_when_its_save_ends() {
        assert!(matches!(Starting.leaving().after_attempting(Suspended), Leaving { .. }));
    }

    #[test]
    fn a_leaving_sandbox_is_shown_in_the_state_that_it_had() {
        assert_eq!(Failed("killed".into()).leaving().recorded(), RecordedState::Failed);
    }

    #[test]
    fn a_leaving_sandbox_is_gone_after_its_clean_up() {
        assert!(matches!(Suspended.leaving().after_attempting(Gone), Gone));
    }

    #[test]
    fn a_gone_sandbox_does_not_leave_a_second_time() {
        assert!(matches!(Gone.after_attempting(Gone.leaving()), Gone));
    }

    #[test]
    fn a_deleted_sandbox_is_not_looked_for_on_another_host() {
        assert!(!Deleted.after_attempting(Deleted.leaving()).has_left());
    }
}
