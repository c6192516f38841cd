//! The memory and the cores that a sandbox sees.
//!
//! runsc has no flag for either. It takes them from a cgroup that it manages, which an ordinary user may not have, and
//! otherwise from the machine. So runsc is shown a machine of the sandbox's size.
//!
//! The memory is read at each boot and each restore. The cores are read at a boot, and are then part of every snapshot.

use std::path::Path;
use std::{fs, io};

use rand::seq::SliceRandom;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::process::Command;

use crate::process;

/// A sandbox's threads run on all of the host's cores, and some programs drop their locks if they count only one.
const MIN_CORES: usize = 2;
/// Each pass finds the threads that were started during the one before. A sandbox that has just booted starts few.
const MAX_PASSES: usize = 16;

/// Writes what `show_memory` needs into a sandbox's folder.
pub fn prepare(folder: &Path, memory_bytes: u64) -> io::Result<()> {
    let host = rustix::system::sysinfo();
    let shown_bytes = memory_bytes.min(host.totalram * u64::from(host.mem_unit));
    fs::write(folder.join("meminfo"), format!("MemTotal: {} kB\n", shown_bytes / 1024))?;
    fs::create_dir(folder.join("proc"))
}

/// The command must run in the sandbox's folder, and have entered a mount namespace of its own by then.
pub fn show_memory(command: &mut Command) {
    let mount = || {
        // runsc mounts a new /proc in a user namespace. Linux allows that only if some /proc has no file covered.
        rustix::mount::mount_bind_recursive(c"/proc", c"proc")?;
        Ok(rustix::mount::mount_bind(c"meminfo", c"/proc/meminfo")?)
    };
    // SAFETY: `mount` only makes system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(mount) };
}

/// How many cores a sandbox sees if it boots with this limit.
pub fn cores(cpus: f64) -> usize {
    cores_among(sched_getaffinity(None).map_or(usize::MAX, |host| host.count() as usize), cpus)
}

fn cores_among(host_cores: usize, cpus: f64) -> usize {
    (cpus.ceil() as usize).max(MIN_CORES).min(host_cores)
}

/// Holds a booting sandbox to some of the host's cores, until gVisor's kernel has counted them.
pub struct Pinning {
    host: CpuSet,
}

impl Pinning {
    /// Gives `None`, and leaves the command alone, if the host has no more than `cores`.
    pub fn apply(command: &mut Command, cores: usize) -> Option<Self> {
        let host = sched_getaffinity(None).ok()?;
        let mut numbers: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&number| host.is_set(number)).collect();
        if numbers.len() <= cores {
            return None;
        }
        // A random choice keeps sandboxes that boot together from sharing the same cores.
        numbers.shuffle(&mut rand::rng());
        let mut chosen = CpuSet::new();
        numbers[..cores].iter().for_each(|&number| chosen.set(number));
        // SAFETY: the closure makes one system call; it neither allocates nor takes a lock.
        unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &chosen)?)) };
        Some(Self { host })
    }

    /// Gives all cores back to every thread of `roots` and of the processes beneath them. Blocks.
    pub fn release(self, roots: &[Pid]) -> io::Result<()> {
        for _ in 0..MAX_PASSES {
            let mut pinned = threads_beneath(roots)?;
            pinned.retain(|&thread| sched_getaffinity(Some(thread)).is_ok_and(|cores| cores != self.host));
            if pinned.is_empty() {
                break;
            }
            for thread in pinned {
                match sched_setaffinity(Some(thread), &self.host) {
                    Ok(()) | Err(Errno::SRCH) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(())
    }
}

fn threads_beneath(roots: &[Pid]) -> io::Result<Vec<Pid>> {
    let threads_of = |pid| fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let id_of = |entry: fs::DirEntry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?);
    Ok(process::trees(roots)?.into_iter().flat_map(threads_of).filter_map(id_of).collect())
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use tokio::io::{AsyncBufReadExt, BufReader};

    use super::*;

    #[test]
    fn the_cores_are_the_limit_rounded_up_from_two_to_those_of_the_host() {
        assert_eq!([0.1, 1.0, 2.5, 8.0, 100.0].map(|cpus| cores_among(16, cpus)), [2, 2, 3, 8, 16]);
        assert_eq!(cores_among(1, 4.0), 1);
    }

    #[tokio::test]
    async fn a_process_counts_its_own_cores_at_its_start_and_its_tree_then_gets_all() {
        let mut command = Command::new("sh");
        // The child is there before the count is printed, and both end when their input does.
        command.args(["-c", "exec 3<&0; cat <&3 & nproc; wait"]).env_remove("OMP_NUM_THREADS");
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let Some(pinning) = Pinning::apply(&mut command, 1) else {
            return crate::report_skipped("it needs two cores");
        };
        let mut shell = command.spawn().unwrap();
        let mut output = BufReader::new(shell.stdout.take().unwrap()).lines();
        assert_eq!(output.next_line().await.unwrap().unwrap(), "1");

        let roots = [Pid::from_raw(shell.id().unwrap() as i32).unwrap()];
        pinning.release(&roots).unwrap();
        let threads = threads_beneath(&roots).unwrap();
        let cores: Vec<_> = threads.into_iter().filter_map(|thread| sched_getaffinity(Some(thread)).ok()).collect();
        assert!(cores.len() >= 2 && cores.iter().all(|set| *set == sched_getaffinity(None).unwrap()), "{cores:?}");
        shell.wait().await.unwrap();
    }
}
