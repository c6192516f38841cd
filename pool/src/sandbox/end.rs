//! Why a sandbox or a request in it failed, in words for the caller.

use std::fmt;
use std::time::Duration;

use hearth_link::Link;
use hearth_link::message::{Exit, LimitsReached, Request};
use hearth_runtime::Limits;

/// A sandbox in trouble may be too busy to answer.
const HINT_TIMEOUT: Duration = Duration::from_secs(2);
/// Each process takes megabytes, so endless forks mostly run out of memory before they reach the limit on processes.
const CROWD: u64 = 32;
const TOO_MANY: &str = ", with too many processes; start fewer, or raise `memory`";

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
pub enum End {
    #[error("the program {0}{1}")]
    Exited(Exit, Hint),
    #[error("out of memory at {}{}", format_size(*limit), if *processes >= CROWD { TOO_MANY } else { "; raise `memory`" })]
    OutOfMemory { limit: u64, processes: u64 },
    #[error("too many processes and threads; start fewer")]
    TooManyProcesses,
    #[error("the org's sandboxes have used up their share of the server's disk; write less, or ask the operator")]
    OutOfDiskShare,
    #[error("the sandbox could not be started: {0}")]
    NotStarted(String),
    #[error("the sandbox was lost: {0}")]
    Lost(String),
    #[error("the sandbox was suspended, deleted or shut down")]
    Retired,
}

impl End {
    pub(crate) fn is_for_a_limit(&self) -> bool {
        matches!(self, Self::OutOfMemory { .. } | Self::TooManyProcesses | Self::OutOfDiskShare)
    }
}

/// A limit that the sandbox was at. It reads as the rest of a sentence, or as nothing.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Hint {
    None,
    DiskFull {
        bytes: u64,
    },
    Processes {
        limit: u64,
    },
    Swarm {
        processes: u64,
    },
    LogFlood,
    /// A kept sandbox outlives its program.
    Exited(Exit),
    OutOfMemory {
        bytes: u64,
    },
}

impl Hint {
    pub(super) async fn ask(link: &Link, limits: &Limits) -> Self {
        match tokio::time::timeout(HINT_TIMEOUT, super::ask(link, &Request::LimitsReached)).await {
            Ok(Ok(LimitsReached { is_out_of_memory: true, .. })) => Self::OutOfMemory { bytes: limits.memory_bytes },
            Ok(Ok(LimitsReached { disk_is_full: true, .. })) => Self::DiskFull { bytes: limits.disk_bytes },
            Ok(Ok(LimitsReached { process_limit: Some(limit), .. })) => Self::Processes { limit },
            Ok(Ok(LimitsReached { exit: Some(exit), .. })) => Self::Exited(exit),
            _ => Self::None,
        }
    }

    /// `advice` is for when the sandbox is at no limit.
    pub fn or_else(self, advice: &str) -> String {
        if self == Self::None { advice.into() } else { self.to_string() }
    }
}

impl fmt::Display for Hint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::DiskFull { bytes } => write!(f, ", and its disk is full at {}; raise `disk`", format_size(*bytes)),
            Self::Processes { limit } => {
                write!(f, ", and it has too many processes and threads (the limit is {limit}); start fewer")
            }
            Self::Swarm { processes } => {
                write!(f, ", and it may have too many processes (about {processes}); start fewer, or raise `cpus`")
            }
            Self::Exited(exit) => write!(f, ", as it {exit}"),
            Self::OutOfMemory { bytes } => {
                write!(f, ", as it was out of memory at {}; raise `memory`", format_size(*bytes))
            }
            Self::LogFlood => write!(f, ", and it is flooding its log; print less"),
        }
    }
}

/// `512MiB`, as users write it.
pub fn format_size(bytes: u64) -> String {
    let binary = [(1 << 40, "TiB"), (1 << 30, "GiB"), (1 << 20, "MiB")];
    let units = binary.into_iter().chain([(1_000_000_000, "GB"), (1_000_000, "MB"), (1 << 10, "KiB")]);
    let unit = units.into_iter().find(|(size, _)| bytes > 0 && bytes.is_multiple_of(*size));
    unit.map_or_else(|| format!("{bytes}B"), |(size, unit)| format!("{}{unit}", bytes / size))
}
