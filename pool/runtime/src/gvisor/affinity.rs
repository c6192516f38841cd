//! Sets which of the host's cores a sandbox's threads may run on.

use std::io;

use rand::seq::SliceRandom;
use rustix::io::Errno;
use rustix::process::Pid;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};
use tokio::process::Command;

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

/// Moves every thread of `roots` and of their descendants to the same core. This call blocks.
pub fn hold_to_one_core(roots: &[Pid]) -> io::Result<()> {
    let Some(core) = choose_cores(1) else { return Ok(()) };
    set_cores(roots, &core)
}

/// Gives all cores back to every thread of `roots` and of their descendants. This call blocks.
pub fn allow_all_cores(roots: &[Pid]) -> io::Result<()> {
    set_cores(roots, &sched_getaffinity(None)?)
}

/// Chooses `count` of the host's cores, unless the host has no more than that. The choice is random, so that sandboxes
/// seldom get the same cores.
fn choose_cores(count: usize) -> Option<CpuSet> {
    let host_cores = sched_getaffinity(None).ok()?;
    let mut candidates: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&core| host_cores.is_set(core)).collect();
    if candidates.len() <= count {
        return None;
    }
    candidates.shuffle(&mut rand::rng());
    let mut chosen = CpuSet::new();
    for &core in &candidates[..count] {
        chosen.set(core);
    }
    Some(chosen)
}

fn set_cores(roots: &[Pid], cores: &CpuSet) -> io::Result<()> {
    for _ in 0..MAX_PASSES {
        let mut threads = threads_of_tree(roots)?;
        threads.retain(|&thread| sched_getaffinity(Some(thread)).is_ok_and(|current| current != *cores));
        if threads.is_empty() {
            break;
        }

        for thread in threads {
            match sched_setaffinity(Some(thread), cores) {
                // The thread may have ended since it was listed.
                Ok(()) | Err(Errno::SRCH) => {}
                Err(error) => return Err(error.into()),
            }
        }
    }
    Ok(())
}

/// Returns the ids of all threads of `roots` and of their descendants.
fn threads_of_tree(roots: &[Pid]) -> io::Result<Vec<Pid>> {
    let threads_unless_gone = |process| process_tree::threads(process).unwrap_or_default();
    Ok(process_tree::list(roots)?.into_iter().flat_map(threads_unless_gone).collect())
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

    fn cores_of_threads(roots: &[Pid]) -> Vec<CpuSet> {
        threads_of_tree(roots).unwrap().into_iter().map(|thread| sched_getaffinity(Some(thread)).unwrap()).collect()
    }

    #[tokio::test]
    async fn a_process_tree_has_few_cores_only_until_it_is_released() {
        let mut command = Command::new("sh");
        if !start_on_cores(&mut command, 1) {
            return crate::report_skipped("it needs two cores");
        }
        let (_shell, roots) = start_tree(command).await;
        assert!(cores_of_threads(&roots).iter().all(|cores| cores.count() == 1));

        allow_all_cores(&roots).unwrap();
        assert_eq!(cores_of_threads(&roots), [sched_getaffinity(None).unwrap(); 2]);
    }

    #[tokio::test]
    async fn all_of_a_process_tree_is_held_to_the_same_core() {
        let (_shell, roots) = start_tree(Command::new("sh")).await;
        hold_to_one_core(&roots).unwrap();
        let [parent, child] = cores_of_threads(&roots)[..] else { panic!("the tree has two threads") };
        assert_eq!((parent.count(), child), (1, parent));
    }
}
