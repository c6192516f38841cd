//! Controls how much memory and how many cores a sandbox sees.
//!
//! runsc has no flag for either. It takes them from a cgroup that it manages, which an ordinary user may not have, and
//! otherwise from the host. So Hearth makes the host look to runsc like a machine of the sandbox's size.
//!
//! runsc reads the memory at each boot and each restore. It counts the cores only at a boot, and that count is then
//! part of every image of the sandbox.

use std::path::Path;
use std::{fs, io};

use rand::seq::SliceRandom;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::process::Command;

use crate::own_cgroup::host_memory_bytes;
use crate::process_tree;

/// The fewest cores that a sandbox sees. Its threads run on all of the host's cores, and some programs skip their locks
/// if they count only one core.
const MIN_CORES: usize = 2;
/// The most passes over a sandbox's threads when they are unpinned. Each pass finds the threads that were started
/// during the previous pass, and a sandbox that has just booted starts few.
const MAX_UNPIN_PASSES: usize = 16;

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

/// Restricts a booting sandbox to some of the host's cores, until gVisor's kernel has counted them.
pub struct CorePinning {
    host_cores: CpuSet,
}

impl CorePinning {
    /// Makes the command run on only `count` cores. Returns `None`, and leaves the command as it is, if the host has no
    /// more cores than that.
    pub fn apply(command: &mut Command, count: usize) -> Option<Self> {
        let host_cores = sched_getaffinity(None).ok()?;
        let mut candidates: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| host_cores.is_set(core)).collect();
        if candidates.len() <= count {
            return None;
        }

        // A random choice keeps sandboxes that boot together from sharing the same cores.
        candidates.shuffle(&mut rand::rng());
        let mut chosen = CpuSet::new();
        for &core in &candidates[..count] {
            chosen.set(core);
        }
        // SAFETY: the closure makes one system call; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &chosen)?)) };
        Some(Self { host_cores })
    }

    /// Gives all cores back to every thread of `roots` and of their descendants. This call blocks.
    pub fn release(self, roots: &[Pid]) -> io::Result<()> {
        for _ in 0..MAX_UNPIN_PASSES {
            let mut pinned = threads_of_tree(roots)?;
            pinned.retain(|&thread| sched_getaffinity(Some(thread)).is_ok_and(|cores| cores != self.host_cores));
            if pinned.is_empty() {
                break;
            }

            for thread in pinned {
                match sched_setaffinity(Some(thread), &self.host_cores) {
                    // The thread may have ended since it was listed.
                    Ok(()) | Err(Errno::SRCH) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }
}

/// Returns the ids of all threads of `roots` and of their descendants.
fn threads_of_tree(roots: &[Pid]) -> io::Result<Vec<Pid>> {
    let mut threads = Vec::new();
    for pid in process_tree::list(roots)? {
        let Ok(tasks) = fs::read_dir(format!("/proc/{pid}/task")) else { continue };
        threads.extend(tasks.flatten().filter_map(|task| process_tree::pid_of_entry(&task)));
    }
    Ok(threads)
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use tokio::io::{AsyncBufReadExt, BufReader};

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

    #[tokio::test]
    async fn a_process_tree_is_pinned_only_until_it_is_released() {
        let mut command = Command::new("sh");
        // The shell starts a child before it prints its number of cores. Both end when their input does.
        command.args(["-c", "exec 3<&0; cat <&3 & nproc; wait"]).env_remove("OMP_NUM_THREADS");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let Some(pinning) = CorePinning::apply(&mut command, 1) else {
            return crate::report_skipped("it needs two cores");
        };
        let mut shell = command.spawn().unwrap();
        let mut output = BufReader::new(shell.stdout.take().unwrap()).lines();
        assert_eq!(output.next_line().await.unwrap().unwrap(), "1");

        let roots = [Pid::from_raw(shell.id().unwrap() as i32).unwrap()];
        pinning.release(&roots).unwrap();

        let host_cores = sched_getaffinity(None).unwrap();
        let threads = threads_of_tree(&roots).unwrap();
        let cores: Vec<_> = threads.into_iter().filter_map(|thread| sched_getaffinity(Some(thread)).ok()).collect();
        assert!(cores.len() >= 2 && cores.iter().all(|set| *set == host_cores), "{cores:?}");
        shell.wait().await.unwrap();
    }
}
