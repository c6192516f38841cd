//! Halts user processes on gVisor, which has no cgroup freezer, by tracing their threads.
//!
//! `SIGSTOP` would be simpler, but programs can tell: parents get `SIGCHLD`, handlers of `SIGCONT` run, and a blocking
//! call fails with `EINTR`. A traced thread stops unseen, and its call can be [restarted](restart).

mod restart;

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, WaitStatus};

use crate::procfs;

/// How long a halt waits for threads to stop. A thread that waits in `vfork` reports no stop until its child goes on,
/// but it runs no code meanwhile either.
const STOP_TIMEOUT: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A wait status holds the number of a `ptrace` event, if there is one, from this bit up.
const PTRACE_EVENT_SHIFT: u32 = 16;
const NO_SIGNAL: libc::c_int = 0;

/// Halts and resumes all user threads.
#[derive(Default)]
pub struct Tracer {
    /// This is `None` while the threads run.
    current_halt: RefCell<Option<Halt>>,
}

/// The progress of one halt.
#[derive(Default)]
struct Halt {
    /// Every thread that this halt has tried to stop.
    seen: HashSet<Pid>,
    /// The threads that have been asked to stop, and have not stopped yet.
    stopping: HashSet<Pid>,
    /// The threads that have stopped, each with the signal that it was about to receive, or `NO_SIGNAL`.
    stopped: HashMap<Pid, libc::c_int>,
    /// The processes that were sent `SIGSTOP` instead, because a debugger is already tracing them.
    signalled: HashSet<Pid>,
}

impl Tracer {
    /// Stops every user thread, and waits up to `STOP_TIMEOUT` for that. The reaper must call [`Self::on_stop`] and
    /// [`Self::on_exit`] meanwhile.
    pub async fn halt(&self) {
        self.current_halt.borrow_mut().get_or_insert_default();
        let deadline = Instant::now() + STOP_TIMEOUT;
        // A thread may create more threads until it has stopped, so this repeats until no new one is found.
        while self.stop_new_threads() {
            while self.is_any_thread_stopping() && Instant::now() < deadline {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    /// Asks each thread that the halt has not seen yet to stop. Returns whether there were any.
    fn stop_new_threads(&self) -> bool {
        let mut current_halt = self.current_halt.borrow_mut();
        let Some(halt) = current_halt.as_mut() else { return false };

        let new_threads: Vec<_> = procfs::threads().filter(|thread| halt.seen.insert(thread.id)).collect();
        for thread in &new_threads {
            if ptrace(libc::PTRACE_SEIZE as _, thread.id, 0) {
                ptrace(libc::PTRACE_INTERRUPT as _, thread.id, 0);
                halt.stopping.insert(thread.id);
            } else if thread.is_traced_by_user() && halt.signalled.insert(thread.process) {
                let _ = rustix::process::kill_process(thread.process, Signal::STOP);
            }
        }
        !new_threads.is_empty()
    }

    fn is_any_thread_stopping(&self) -> bool {
        self.current_halt.borrow().as_ref().is_some_and(|halt| !halt.stopping.is_empty())
    }

    /// Notes that a thread has exited, so that a halt does not wait for it.
    pub fn on_exit(&self, thread: Pid) {
        if let Some(halt) = self.current_halt.borrow_mut().as_mut() {
            halt.stopping.remove(&thread);
        }
    }

    /// Notes that a traced thread has stopped, and arranges for its interrupted system call to be restarted.
    pub fn on_stop(&self, thread: Pid, status: WaitStatus) {
        // A stop that is no `ptrace` event has intercepted a signal, which the thread must still receive.
        let is_ptrace_event = status.as_raw() >> PTRACE_EVENT_SHIFT != 0;
        let signal = if is_ptrace_event { NO_SIGNAL } else { status.stopping_signal().unwrap_or(NO_SIGNAL) };

        restart::restart_interrupted_call(thread);
        match self.current_halt.borrow_mut().as_mut() {
            Some(halt) => {
                halt.stopping.remove(&thread);
                halt.stopped.insert(thread, signal);
            }
            // The thread has stopped only after the halt was over.
            None => detach(thread, signal),
        }
    }

    /// Undoes [`Self::halt`].
    pub fn resume(&self) {
        let Some(halt) = self.current_halt.take() else { return };
        for (thread, signal) in halt.stopped {
            detach(thread, signal);
        }
        for process in halt.signalled {
            let _ = rustix::process::kill_process(process, Signal::CONT);
        }
    }
}

/// Lets a traced thread go on, and delivers `signal` to it. A thread that the user had stopped stays stopped.
fn detach(thread: Pid, signal: libc::c_int) {
    ptrace(libc::PTRACE_DETACH as _, thread, signal);
}

/// Makes a `ptrace` request whose data is a number. Returns whether it succeeded.
fn ptrace(request: libc::c_long, thread: Pid, data: libc::c_int) -> bool {
    // SAFETY: none of the requests that are made through this function reads or writes the guest's memory.
    unsafe { libc::syscall(libc::SYS_ptrace, request, thread.as_raw_pid() as libc::c_long, 0usize, data as usize) == 0 }
}
