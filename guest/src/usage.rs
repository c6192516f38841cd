//! Tells the host how much CPU and disk the user's processes use, and kills the one that takes too much memory.

use std::io;
use std::time::Duration;

use hearth_link::message::Usage;
use rustix::process::Signal;
use tokio::time::sleep;

use crate::processes::{EXIT_POLL_INTERVAL, Processes};
use crate::procfs;
use crate::root::Disk;

/// The unit in which `/proc` gives CPU time.
const TICK: Duration = Duration::from_millis(10);

/// Waits for `window`, and returns the CPU time that the user's processes have used meanwhile.
pub async fn measure_cpu(window: Duration) -> Duration {
    let before = procfs::cpu_ticks();
    sleep(window).await;
    duration_of(procfs::cpu_ticks().saturating_sub(before))
}

pub fn so_far(disk: &Disk) -> Usage {
    Usage { cpu_time: duration_of(procfs::cpu_ticks()), disk_bytes: disk.used_bytes() }
}

fn duration_of(ticks: u64) -> Duration {
    TICK * u32::try_from(ticks).unwrap_or(u32::MAX)
}

/// Kills the process with the most memory, unless it has less than `min_bytes`, and waits until it has let go of that
/// memory. Returns whether a process was killed.
pub async fn kill_largest(processes: &Processes, min_bytes: u64) -> io::Result<bool> {
    // A process that is filling memory in one long system call stops as that call returns. Otherwise it could free the
    // memory, or end, before it had been measured. Reading its size waits for the call, even after the halt's timeout.
    let halt = processes.halt_briefly().await?;
    let sizes = procfs::processes().map(|process| (procfs::resident_bytes(process), process));
    let Some((bytes, process)) = sizes.max_by_key(|(bytes, _)| *bytes) else { return Ok(false) };
    if bytes < min_bytes.max(1) {
        return Ok(false);
    }
    let _ = rustix::process::kill_process(process, Signal::KILL);
    drop(halt);

    while procfs::resident_bytes(process) > 0 {
        sleep(EXIT_POLL_INTERVAL).await;
    }
    Ok(true)
}
