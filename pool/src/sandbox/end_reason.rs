//! This module says why a sandbox ended, in words for the caller whose request it was serving.

use std::time::Duration;

use hearth_link::message::Exit;

use super::hint::FailureHint;
use crate::size::format_size;

/// How long after a broken exchange the host may take to learn that the program or its sandbox has died. Code that sees
/// such a failure waits this long, as the death explains it better.
pub(crate) const EXIT_NOTICE_DELAY: Duration = Duration::from_millis(250);

/// A sandbox that runs out of memory with this many processes is told that it has too many. Each process takes
/// megabytes, so endless forks mostly run out of memory before they reach the limit on processes.
const MANY_PROCESSES: u64 = 32;

/// Why a sandbox ended.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum EndReason {
    /// The program exited or was killed, and the sandbox was to end with it.
    #[error("the program {0}{1}")]
    Exited(Exit, FailureHint),
    #[error("out of memory at {}{}", format_size(*limit), out_of_memory_advice(*processes))]
    OutOfMemory { limit: u64, processes: u64 },
    #[error("too many processes and threads; start fewer")]
    TooManyProcesses,
    #[error("the org's sandboxes have used up their share of the server's disk; write less, or ask the operator")]
    OutOfDiskShare,
    /// The runtime could not start the sandbox, or its guest never connected.
    #[error("the sandbox could not be started: {0}")]
    NotStarted(String),
    /// The sandbox's process or its link failed.
    #[error("the sandbox was lost: {0}")]
    Lost(String),
    /// The sandbox was told to end, its handle was dropped, or the host is closing.
    #[error("the sandbox was suspended, deleted or shut down")]
    Retired,
}

impl EndReason {
    pub(crate) fn is_exceeded_limit(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::TooManyProcesses | Self::OutOfDiskShare)
    }

    /// Returns whether the user's program is at fault, and not the host.
    pub(crate) fn is_caused_by_program(&self) -> bool {
        match self {
            Self::Exited(..) | Self::OutOfMemory { .. } | Self::TooManyProcesses | Self::OutOfDiskShare => true,
            Self::NotStarted(_) | Self::Lost(_) | Self::Retired => false,
        }
    }
}

fn out_of_memory_advice(processes: u64) -> &'static str {
    if processes >= MANY_PROCESSES {
        ", with too many processes; start fewer, or raise `memory`"
    } else {
        "; raise `memory`"
    }
}
