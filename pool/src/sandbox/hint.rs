//! This module has the hints that are added to error messages. A program that fails at one of its sandbox's limits can
//! seldom say so itself, so the hint names that limit and what to do about it.

use std::fmt;
use std::time::Duration;

use hearth_link::Link;
use hearth_link::message::{Exit, LimitsReached, Request};
use hearth_runtime::Limits;
use tokio::time::timeout;

use super::guest;
use crate::size::format_size;

/// How long the guest gets to report on its limits. A sandbox in trouble may be too busy to answer.
const HINT_TIMEOUT: Duration = Duration::from_secs(2);

/// A likely cause of a failure. It is displayed as the rest of a sentence, so it can be appended to any message.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FailureHint {
    /// No cause is known. This is displayed as nothing.
    None,
    /// The sandbox's disk, of this size, is full.
    DiskFull { bytes: u64 },
    /// The sandbox is at or near its limit on processes and threads.
    ProcessLimit { limit: u64 },
    /// No limit is reached, but the sandbox has so many processes that they may keep it from answering.
    ManyProcesses { processes: u64 },
    /// The program prints more than the log takes.
    LogFlood,
    /// The program has ended, in a kept sandbox that outlives it.
    Exited(Exit),
    /// A process was killed because the sandbox reached its memory limit of this size.
    OutOfMemory { bytes: u64 },
}

impl FailureHint {
    /// Asks the guest which limit it has reached. A guest that does not answer gives no hint.
    pub(super) async fn from_guest(link: &Link, limits: &Limits) -> Self {
        let Ok(Ok(reached)) = timeout(HINT_TIMEOUT, guest::ask(link, &Request::LimitsReached)).await else {
            return Self::None;
        };
        match reached {
            LimitsReached { is_out_of_memory: true, .. } => Self::OutOfMemory { bytes: limits.memory_bytes },
            LimitsReached { disk_is_full: true, .. } => Self::DiskFull { bytes: limits.disk_bytes },
            LimitsReached { process_limit: Some(limit), .. } => Self::ProcessLimit { limit },
            LimitsReached { exit: Some(exit), .. } => Self::Exited(exit),
            _ => Self::None,
        }
    }

    /// Returns the hint as text, or `advice` if no cause is known.
    pub fn or_else(self, advice: &str) -> String {
        if self == Self::None { advice.into() } else { self.to_string() }
    }
}

impl fmt::Display for FailureHint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => Ok(()),
            Self::DiskFull { bytes } => write!(f, ", and its disk is full at {}; raise `disk`", format_size(*bytes)),
            Self::ProcessLimit { limit } => {
                write!(f, ", and it has too many processes and threads (the limit is {limit}); start fewer")
            }
            Self::ManyProcesses { processes } => {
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
