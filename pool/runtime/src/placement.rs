//! Names the host's cores, and the ways in which a sandbox can be pinned to them.

use rustix::thread::{CpuSet, sched_getaffinity};

/// Which of the host's cores a sandbox's threads run on. Each number is one of [`host_cores`].
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Placement {
    Anywhere,
    OneCore(usize),
    /// The sandbox's kernel runs on one core, and its programs on another.
    TwoCores {
        kernel: usize,
        programs: usize,
    },
}

/// Returns the numbers of the cores that the server may use.
pub fn host_cores() -> Vec<usize> {
    let allowed = sched_getaffinity(None).unwrap_or_default();
    (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).collect()
}
