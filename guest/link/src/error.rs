//! The two ways in which a link fails: a [`StreamReset`] ends one stream, and a [`Violation`] ends the whole link.

use std::fmt::Display;
use std::io;

// A reset carries only text, and guests in stored snapshots send these words, so they must never change.
const NOT_CONNECTED: &str = "nothing accepts connections on the port";
const RUN_FAILED: &str = "the program ";
const RUNTIME_FAILED: &str = "the runtime reports that ";
/// The ways in which an [`Exit`](crate::message::Exit) shows `SIGKILL`: directly, or as the exit code of a shell.
const KILLED: [&str; 2] = ["signal 9", "code 137"];

/// The peer broke the protocol, so the link cannot continue.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("the other end of the link {0}")]
pub struct Violation(pub(crate) &'static str);

/// The reason why a stream ended early. The text may come from the peer. [`ResetKind`] tells reasons apart.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct StreamReset(pub String);

impl StreamReset {
    /// Returns the reason of the kind [`ResetKind::NotConnected`].
    pub fn not_connected() -> Self {
        Self(NOT_CONNECTED.into())
    }

    /// Returns a reason of the kind [`ResetKind::RunFailed`]. `what_happened` completes "the program ...".
    pub fn run_failed(what_happened: impl Display) -> Self {
        Self(format!("{RUN_FAILED}{what_happened}"))
    }

    /// Returns a reason of the kind [`ResetKind::RuntimeFailed`]. `report` completes "the runtime reports that ...".
    pub fn runtime_failed(report: impl Display) -> Self {
        Self(format!("{RUNTIME_FAILED}{report}"))
    }

    pub(crate) fn link_closed() -> Self {
        Self("the link to the sandbox is closed".into())
    }
}

impl From<StreamReset> for io::Error {
    fn from(reset: StreamReset) -> Self {
        io::Error::new(io::ErrorKind::ConnectionReset, reset)
    }
}

/// The reasons for a reset that the host acts on.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ResetKind {
    /// No byte has reached the program. A `Connect` or a `Serve` found nothing listening, or the runtime ended before it
    /// took the event of an `Invoke`.
    NotConnected,
    /// The program of a `Run` has failed, or could not be started. `was_killed` means that `SIGKILL` ended it.
    RunFailed {
        was_killed: bool,
    },
    /// A program that uses Lambda's Runtime API has reported why it cannot take events. It exits next.
    RuntimeFailed,
    Other,
}

impl ResetKind {
    /// Classifies the text of a reset. This is the only place that may depend on a guest's wording.
    pub fn of(reason: &str) -> Self {
        if reason == NOT_CONNECTED {
            Self::NotConnected
        } else if reason.starts_with(RUN_FAILED) {
            Self::RunFailed { was_killed: KILLED.iter().any(|words| reason.contains(words)) }
        } else if reason.starts_with(RUNTIME_FAILED) {
            Self::RuntimeFailed
        } else {
            Self::Other
        }
    }
}
