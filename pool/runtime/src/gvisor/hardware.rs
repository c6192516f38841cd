//! Controls how much memory and how many cores a sandbox sees.
//!
//! runsc has no flag for either. It takes them from a cgroup that it manages, which an ordinary user may not have, and
//! otherwise from the host. So Hearth makes the host look to runsc like a machine of the sandbox's size.
//!
//! runsc reads the memory at each boot and each restore. It counts the cores only at a boot, and that count is then
//! part of every image of the sandbox.

use std::path::Path;
use std::{fs, io};

use rustix::thread::sched_getaffinity;
use tokio::process::Command;

use crate::parent_cgroup::host_memory_bytes;

/// The fewest cores that a sandbox sees. Its threads run on all of the host's cores, and some programs skip their locks
/// if they count only one core.
const MIN_CORES: usize = 2;

/// Writes the file and the mount point that [`mount_meminfo`] needs into a sandbox's folder.
pub fn write_meminfo(folder: &Path, memory_bytes: u64) -> io::Result<()> {
    let shown_bytes = memory_bytes.min(host_memory_bytes());
    fs::write(folder.join("meminfo"), format!("MemTotal: {} kB\n", shown_bytes / 1024))?;
    fs::create_dir(folder.join("proc"))
}

/// Makes the command see the sandbox's `meminfo` as `/proc/meminfo`. The command must run in the sandbox's folder. Call
/// `confine` on it first, so that these mounts are made in a mount namespace of its own.
pub fn mount_meminfo(command: &mut Command) {
    let mount = || {
        // runsc mounts a new /proc in a user namespace. Linux allows that only if some mount of /proc has no file
        // covered, so an uncovered copy is kept.
        rustix::mount::mount_bind_recursive(c"/proc", c"proc")?;
        rustix::mount::mount_bind(c"meminfo", c"/proc/meminfo")?;
        Ok(())
    };
    // SAFETY: `mount` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(mount) };
}

/// Returns how many cores a sandbox sees if it boots with this CPU limit.
pub fn cores(cpus: f64) -> usize {
    let host_cores = match sched_getaffinity(None) {
        Ok(cores) => cores.count() as usize,
        Err(_) => usize::MAX,
    };
    cores_among(host_cores, cpus)
}

fn cores_among(host_cores: usize, cpus: f64) -> usize {
    (cpus.ceil() as usize).max(MIN_CORES).min(host_cores)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpu_limit_is_rounded_up_to_whole_cores() {
        assert_eq!(cores_among(16, 2.5), 3);
        assert_eq!(cores_among(16, 8.0), 8);
    }

    #[test]
    fn a_small_cpu_limit_still_shows_two_cores() {
        assert_eq!(cores_among(16, 0.1), 2);
        assert_eq!(cores_among(16, 1.0), 2);
    }

    #[test]
    fn a_sandbox_sees_no_more_cores_than_the_host_has() {
        assert_eq!(cores_among(16, 100.0), 16);
        assert_eq!(cores_among(1, 4.0), 1);
    }
}
