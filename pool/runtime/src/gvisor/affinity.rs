//! Sets which of the host's cores a sandbox's threads may run on.

use std::io;

use rand::seq::SliceRandom;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::process::Command;

use crate::placement::{Placement, host_cores};
use crate::process_tree;

/// The most passes over a sandbox's threads. Each pass finds the threads that were started during the previous one.
const MAX_PASSES: usize = 16;

/// Makes the command run on only `count` cores. Returns false, and leaves the command as it is, if the host has no more
/// cores than that.
pub fn start_on_cores(command: &mut Command, count: usize) -> bool {
    let Some(cores) = choose_cores(count) else { return false };
    // SAFETY: the closure makes one system call; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(move || Ok(sched_setaffinity(None, &cores)?)) };
    true
}

/// Moves the threads of a sandbox to the cores of `placement`. `kernel_processes` are the sentry and the gofer, and
/// their descendants run the sandbox's programs. This call blocks.
pub fn place(kernel_processes: &[Pid], placement: Placement) -> io::Result<()> {
    let (kernel_cores, program_cores) = match placement {
        Placement::Anywhere => (set_of(&host_cores()), set_of(&host_cores())),
        Placement::OneCore(core) => (set_of(&[core]), set_of(&[core])),
        Placement::TwoCores { kernel, programs } => (set_of(&[kernel]), set_of(&[programs])),
    };
    for _ in 0..MAX_PASSES {
        let mut has_moved_any = false;
        for process in process_tree::list(kernel_processes)? {
            let cores = if kernel_processes.contains(&process) { &kernel_cores } else { &program_cores };
            has_moved_any |= move_threads(process, cores)?;
        }
        if !has_moved_any {
            break;
        }
    }
    Ok(())
}

/// Moves all threads of `process` to `cores`, and returns whether any was elsewhere.
fn move_threads(process: Pid, cores: &CpuSet) -> io::Result<bool> {
    let mut threads = process_tree::threads(process).unwrap_or_default();
    threads.retain(|&thread| sched_getaffinity(Some(thread)).is_ok_and(|current| current != *cores));
    for &thread in &threads {
        match sched_setaffinity(Some(thread), cores) {
            // The thread may have ended since it was listed.
            Ok(()) | Err(Errno::SRCH) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(!threads.is_empty())
}

/// Chooses `count` of the host's cores, unless the host has no more than that. The choice is random, so that sandboxes
/// seldom get the same cores.
fn choose_cores(count: usize) -> Option<CpuSet> {
    let mut candidates = host_cores();
    if candidates.len() <= count {
        return None;
    }
    candidates.shuffle(&mut rand::rng());
    Some(set_of(&candidates[..count]))
}

fn set_of(cores: &[usize]) -> CpuSet {
    let mut set = CpuSet::new();
    for &core in cores {
        set.set(core);
    }
    set
}

#[cfg(test)]
mod tests {
    use std::process::Stdio;

    use tokio::io::AsyncReadExt;
    use tokio::process::Child;

    use super::*;

    /// Starts a shell with one child. Both end when their input does.
    async fn start_tree(mut shell: Command) -> (Child, [Pid; 1]) {
        shell.args(["-c", "exec 3<&0; cat <&3 & echo; wait"]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut shell = shell.spawn().unwrap();
        shell.stdout.as_mut().unwrap().read_u8().await.unwrap();
        let roots = [Pid::from_raw(shell.id().unwrap() as i32).unwrap()];
        (shell, roots)
    }

    /// Returns the cores of the shell, and then those of its child.
    fn cores_of_threads(roots: &[Pid]) -> Vec<CpuSet> {
        process_tree::list(roots).unwrap().into_iter().map(|pid| sched_getaffinity(Some(pid)).unwrap()).collect()
    }

    #[tokio::test]
    async fn a_process_tree_has_few_cores_only_until_it_is_released() {
        let mut command = Command::new("sh");
        if !start_on_cores(&mut command, 1) {
            return crate::report_skipped("it needs two cores");
        }
        let (_shell, roots) = start_tree(command).await;
        assert!(cores_of_threads(&roots).iter().all(|cores| cores.count() == 1));

        place(&roots, Placement::Anywhere).unwrap();
        assert_eq!(cores_of_threads(&roots), [sched_getaffinity(None).unwrap(); 2]);
    }

    #[tokio::test]
    async fn one_core_takes_the_whole_process_tree() {
        let core = host_cores()[0];
        let (_shell, roots) = start_tree(Command::new("sh")).await;
        place(&roots, Placement::OneCore(core)).unwrap();
        assert_eq!(cores_of_threads(&roots), [set_of(&[core]); 2]);
    }

    #[tokio::test]
    async fn two_cores_keep_the_kernel_apart_from_its_descendants() {
        let [kernel, programs, ..] = host_cores()[..] else { return crate::report_skipped("it needs two cores") };
        let (_shell, roots) = start_tree(Command::new("sh")).await;
        place(&roots, Placement::TwoCores { kernel, programs }).unwrap();
        assert_eq!(cores_of_threads(&roots), [set_of(&[kernel]), set_of(&[programs])]);
    }
}
