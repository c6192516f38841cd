//! This module has the inputs and outputs of a pool's state machine. `S` stands for a handle to a sandbox.

use std::time::Duration;

use super::growth::CpuSample;
use crate::budget::ReclaimScope;
use crate::pool::config::PoolConfig;
use crate::sandbox::Work;

/// The number that identifies one sandbox in its pool, from before its start until it is gone. It is never reused.
pub type Slot = u64;
/// The number that identifies one waiting request.
pub type Ticket = u64;

/// Something that has happened to a pool.
#[derive(Debug)]
pub enum Event<S> {
    /// A request wants a sandbox.
    Arrived(Ticket),
    /// A request is back, because its sandbox turned out to be dead. It has already waited once, so it goes first.
    Retried(Ticket),
    /// A waiting request has given up.
    Cancelled(Ticket),
    /// A slot's sandbox is ready.
    Started(Slot, S),
    /// A slot's sandbox could not be started. This frees the slot.
    StartFailed(Slot),
    /// A start was not tried, as the budget denied it or the slot was no longer wanted. This frees the slot.
    StartSkipped(Slot),
    /// The host needs the memory of one sandbox back.
    Reclaim(ReclaimScope),
    /// A request's lease has ended. `is_clean` is false if the request may still be running in the sandbox.
    Released { slot: Slot, is_clean: bool, took: Duration },
    /// An `Action::SampleCpu` has ended with this result.
    CpuSampled(CpuSample),
    /// An `Action::Probe` has ended with this result.
    Probed(Slot, Work),
    /// A slot's sandbox has ended, and is being cleaned up.
    Died(Slot),
    /// Nothing is left of a slot's sandbox in this pool. This frees the slot.
    Gone(Slot),
    /// The pool has switched to a new version, so all of its present sandboxes are out of date.
    VersionChanged(PoolConfig),
    /// The pool takes no more requests. Its used sandboxes may run on this long.
    Closed(RunOn),
    /// Nothing has happened, but time may have passed.
    Tick,
}

/// Something that the pool must do.
#[derive(Debug, PartialEq, Eq)]
pub enum Action<S> {
    /// Start a sandbox for this slot.
    Start(Slot),
    /// Give a waiting request a lease on this sandbox.
    Grant {
        ticket: Ticket,
        slot: Slot,
        sandbox: S,
        source: GrantSource,
    },
    /// Fail a waiting request.
    Reject(Ticket, Rejection),
    Freeze(S),
    Thaw(S),
    /// Find out whether this sandbox is working, given what is known so far.
    Probe(Slot, S, Work),
    /// Measure for a moment how much CPU is free, and how much these sandboxes use.
    SampleCpu(Vec<S>),
    /// Send `SIGTERM` to this sandbox's processes, and destroy it once they have ended.
    Terminate(S),
    /// Destroy this sandbox.
    Retire(S),
    /// Log that this sandbox's work is being cut short.
    Report(S, Cut),
}

/// How long the used sandboxes of a closed pool run before they get `SIGTERM`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum RunOn {
    /// They linger as usual.
    Lingering,
    /// They run only while they are seen to work.
    Working,
    NoLonger,
}

/// Why a sandbox is stopped although it may still have work to do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum Cut {
    #[error("it was still working when `background` ran out; raise `background`, or queue the work")]
    Background,
    #[error("its memory was needed before `linger` ran out")]
    Memory,
    #[error("more than `pool.max` sandboxes were lingering; raise `pool.max`")]
    TooManyLingering,
    #[error("one of its requests timed out or was abandoned")]
    Abandoned,
    #[error("the server is stopping, or the function was removed")]
    Closed,
    #[error("it had not ended 10 s after SIGTERM")]
    Grace,
}

/// Where the sandbox that a request is granted came from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum GrantSource {
    /// The sandbox has been given a request before.
    Reused,
    /// The sandbox was unused and ready.
    Warm,
    /// The sandbox became ready while the request waited.
    JustStarted,
}

/// Why a request gets no sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Rejection {
    QueueFull,
    StartFailed,
    Closed,
}
