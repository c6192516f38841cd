//! Measures how much CPU time the host has free, and how much a sandbox has used.

use std::fs;
use std::sync::Arc;
use std::time::Duration;

use crate::cgroup::Cgroup;
use crate::process::Process;

/// The columns of `/proc/stat` that count idle time: `idle` and `iowait`.
const IDLE_COLUMNS: std::ops::Range<usize> = 3..5;

/// Returns the idle time of the cores that the server may use, added up since the host's start.
pub fn idle_cpu_time() -> Duration {
    let allowed_cores = rustix::thread::sched_getaffinity(None).unwrap_or_default();
    let mut ticks = 0;
    for line in fs::read_to_string("/proc/stat").unwrap_or_default().lines() {
        if let Some((name, columns)) = line.split_once(' ')
            && let Some(Ok(core)) = name.strip_prefix("cpu").map(str::parse)
            && core < rustix::thread::CpuSet::MAX_CPU
            && allowed_cores.is_set(core)
        {
            ticks += sum_columns(columns, IDLE_COLUMNS);
        }
    }
    duration_of(ticks)
}

/// Returns the CPU time that the server's own process has used so far.
pub fn server_cpu_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Measures one sandbox.
#[derive(Clone)]
pub struct CpuMeter {
    pub(crate) cgroup: Cgroup,
    pub(crate) processes: Vec<Arc<Process>>,
}

impl CpuMeter {
    /// Returns the CPU time that the sandbox has used so far. Without a cgroup, only its main processes count. On gVisor,
    /// that leaves out what its programs compute between their system calls.
    pub fn used(&self) -> Duration {
        let of_main_processes = || duration_of(self.processes.iter().map(|process| used_ticks(process)).sum());
        self.cgroup.cpu_time().unwrap_or_else(of_main_processes)
    }
}

fn used_ticks(process: &Process) -> u64 {
    /// The columns `utime` and `stime`, counted from the end of the process's name.
    const TIME_COLUMNS: std::ops::Range<usize> = 11..13;
    let stat = fs::read_to_string(format!("/proc/{}/stat", process.pid)).unwrap_or_default();
    stat.rsplit_once(')').map_or(0, |(_, columns)| sum_columns(columns, TIME_COLUMNS))
}

fn sum_columns(line: &str, columns: std::ops::Range<usize>) -> u64 {
    let chosen = line.split_whitespace().take(columns.end).skip(columns.start);
    chosen.filter_map(|number| number.parse::<u64>().ok()).sum()
}

fn duration_of(ticks: u64) -> Duration {
    Duration::from_secs(ticks) / rustix::param::clock_ticks_per_second() as u32
}
