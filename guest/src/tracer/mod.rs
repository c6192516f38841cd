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

/// A thread that waits in `vfork` reports no stop until its child goes on. It runs no code meanwhile either.
const STOP_TIMEOUT: Duration = Duration::from_millis(200);
const POLL_INTERVAL: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Tracer {
    halt: RefCell<Option<Halt>>,
}

#[derive(Default)]
struct Halt {
    /// The threads that have been dealt with.
    seen: HashSet<Pid>,
    /// Those that have been told to stop, and have not yet.
    stopping: HashSet<Pid>,
    /// Those that have stopped, each with the signal that it was about to take, or 0.
    stopped: HashMap<Pid, libc::c_int>,
    /// The processes that a debugger traces already. Only `SIGSTOP` can halt those.
    signalled: HashSet<Pid>,
}

impl Tracer {
    /// The reaper must pass each stop and exit on meanwhile.
    pub async fn halt(&self) {
        self.halt.borrow_mut().get_or_insert_default();
        let is_waiting = || self.halt.borrow().as_ref().is_some_and(|halt| !halt.stopping.is_empty());
        let deadline = Instant::now() + STOP_TIMEOUT;
        // Until a thread has stopped, it may make more.
        while self.halt.borrow_mut().as_mut().is_some_and(Halt::stop_new_threads) {
            while is_waiting() && Instant::now() < deadline {
                tokio::time::sleep(POLL_INTERVAL).await;
            }
        }
    }

    pub fn on_exit(&self, thread: Pid) {
        if let Some(halt) = self.halt.borrow_mut().as_mut() {
            halt.stopping.remove(&thread);
        }
    }

    pub fn on_stop(&self, thread: Pid, status: WaitStatus) {
        let is_ptrace_event = status.as_raw() >> 16 != 0;
        let signal = status.stopping_signal().filter(|_| !is_ptrace_event).unwrap_or(0);
        restart::restart_interrupted_call(thread);
        match self.halt.borrow_mut().as_mut() {
            Some(halt) => {
                halt.stopping.remove(&thread);
                halt.stopped.insert(thread, signal);
            }
            // It has stopped only after the halt was over.
            None => detach(thread, signal),
        }
    }

    pub fn proceed(&self) {
        let Some(halt) = self.halt.take() else { return };
        for (thread, signal) in halt.stopped {
            detach(thread, signal);
        }
        for process in halt.signalled {
            let _ = rustix::process::kill_process(process, Signal::CONT);
        }
    }
}

impl Halt {
    /// Returns whether there were any.
    fn stop_new_threads(&mut self) -> bool {
        let new: Vec<_> = procfs::threads().filter(|thread| self.seen.insert(thread.id)).collect();
        for thread in &new {
            if request(libc::PTRACE_SEIZE as _, thread.id, 0) {
                request(libc::PTRACE_INTERRUPT as _, thread.id, 0);
                self.stopping.insert(thread.id);
            } else if thread.is_traced_by_user() && self.signalled.insert(thread.process) {
                let _ = rustix::process::kill_process(thread.process, Signal::STOP);
            }
        }
        !new.is_empty()
    }
}

/// A thread that the user had stopped stays so.
fn detach(thread: Pid, signal: libc::c_int) {
    request(libc::PTRACE_DETACH as _, thread, signal);
}

/// Makes a `ptrace` request whose data is a number. Returns whether it succeeded.
fn request(kind: libc::c_long, thread: Pid, data: libc::c_int) -> bool {
    // SAFETY: none of the requests that are made through this function reads or writes the guest's memory.
    unsafe { libc::syscall(libc::SYS_ptrace, kind, thread.as_raw_pid() as libc::c_long, 0usize, data as usize) == 0 }
}
