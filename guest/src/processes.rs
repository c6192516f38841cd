//! Manages the user's processes: spawns them, reaps them and every orphan, and halts them all for a snapshot.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io;
use std::process::Command;
use std::rc::Rc;
use std::time::Duration;

use hearth_link::message::Exit;
use rustix::process::{Pid, Resource, Signal, WaitId, WaitIdOptions, WaitOptions, WaitStatus};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::cgroup::Cgroup;
use crate::error::Context;
use crate::procfs;
use crate::tracer::Tracer;

/// How often the guest looks whether a process that it has signalled has ended.
pub const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// All processes of the sandbox, apart from the guest.
pub struct Processes {
    /// Only a microVM has a cgroup. On gVisor the host enforces the limits, and `tracer` halts the processes.
    pub cgroup: Option<Cgroup>,
    /// The running processes that the guest itself has spawned, each with the channel that announces its exit.
    children: RefCell<HashMap<Pid, watch::Sender<Option<Exit>>>>,
    tracer: Tracer,
    is_halted: watch::Sender<bool>,
    /// Whether the host has asked for a halt, and not yet for its end.
    is_halted_for_host: Cell<bool>,
    /// How many [`BriefHalt`]s exist.
    brief_halts: Cell<usize>,
}

/// A process that the guest has spawned.
#[derive(Clone)]
pub struct Child {
    /// The id of the process, and also of its process group.
    pub pid: Pid,
    exit: watch::Receiver<Option<Exit>>,
}

impl Child {
    /// Returns how the process ended, or `None` while it runs.
    pub fn try_wait(&self) -> Option<Exit> {
        *self.exit.borrow()
    }

    /// Waits until the process has ended.
    pub async fn wait(mut self) -> Exit {
        loop {
            if let Some(exit) = self.try_wait() {
                return exit;
            }
            if self.exit.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}

impl Processes {
    pub fn new(cgroup: Option<Cgroup>) -> Self {
        Self {
            cgroup,
            children: RefCell::default(),
            tracer: Tracer::default(),
            is_halted: watch::Sender::new(false),
            is_halted_for_host: Cell::new(false),
            brief_halts: Cell::new(0),
        }
    }

    /// Starts a process, inside the cgroup if there is one. Its exit is noticed only while `run_reaper` runs.
    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        if let Some(cgroup) = &self.cgroup {
            cgroup.join_on_spawn(&mut command);
        }
        let process = command.spawn().context(&format!("run `{}`", command.get_program().display()))?;

        let pid = Pid::from_child(&process);
        let (sender, receiver) = watch::channel(None);
        self.children.borrow_mut().insert(pid, sender);
        Ok(Child { pid, exit: receiver })
    }

    /// Collects every exit, and every stop of a traced thread, for as long as the incarnation lasts.
    pub async fn run_reaper(self: Rc<Self>) -> io::Result<()> {
        let mut child_signals = signal(SignalKind::child())?;
        loop {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if status.stopped() {
                    self.tracer.on_stop(pid, status);
                } else {
                    self.on_exit(pid, status);
                }
            }
            child_signals.recv().await;
        }
    }

    /// Tells the tracer of an exit and, if the guest itself spawned the process, tells its [`Child`].
    fn on_exit(&self, pid: Pid, status: WaitStatus) {
        self.tracer.on_exit(pid);
        let Some(sender) = self.children.borrow_mut().remove(&pid) else { return };
        let exit = match status.exit_status() {
            Some(code) => Exit::Code(code),
            None => Exit::Signal(status.terminating_signal().unwrap_or_default()),
        };
        sender.send_replace(Some(exit));
    }

    /// Records each out-of-memory kill in a microVM. On gVisor this returns at once.
    pub async fn watch_memory(self: Rc<Self>) -> io::Result<()> {
        let Some(cgroup) = &self.cgroup else { return Ok(()) };
        cgroup.watch_oom_kills().await
    }

    /// Stops every user process until [`Self::resume`].
    pub async fn halt(&self) -> io::Result<()> {
        self.is_halted_for_host.set(true);
        self.stop_all().await
    }

    /// Undoes [`Self::halt`]. Does nothing unless the processes are halted.
    pub fn resume(&self) {
        self.is_halted_for_host.set(false);
        self.resume_after_last_halt();
    }

    /// Halts the processes until the result is dropped. Halts may overlap, and the processes go on after the last one.
    pub async fn halt_briefly(&self) -> io::Result<BriefHalt<'_>> {
        self.brief_halts.update(|count| count + 1);
        let halt = BriefHalt(self);
        self.stop_all().await?;
        Ok(halt)
    }

    pub fn is_halted(&self) -> bool {
        *self.is_halted.borrow()
    }

    async fn stop_all(&self) -> io::Result<()> {
        self.is_halted.send_replace(true);
        match &self.cgroup {
            Some(cgroup) => cgroup.freeze().await?,
            None => self.tracer.halt().await,
        }
        Ok(())
    }

    fn resume_after_last_halt(&self) {
        if !self.is_halted() || self.is_halted_for_host.get() || self.brief_halts.get() > 0 {
            return;
        }
        self.is_halted.send_replace(false);
        match &self.cgroup {
            Some(cgroup) => cgroup.thaw(),
            None => self.tracer.resume(),
        }
    }

    /// Waits while the processes are halted. Call this before starting a process or changing a file, so that nothing
    /// changes during a snapshot.
    pub async fn until_resumed(&self) {
        let _ = self.is_halted.subscribe().wait_for(|is_halted| !is_halted).await;
    }

    /// Returns the limit on processes and threads if nine tenths of it are in use. The margin is needed because some
    /// processes exit as soon as a fork fails.
    pub fn limit_if_reached(&self) -> Option<u64> {
        let limit = rustix::process::getrlimit(Resource::Nproc).current?;
        let in_use = match &self.cgroup {
            Some(cgroup) => cgroup.task_count(),
            None => procfs::threads().count() as u64,
        };
        (in_use >= limit / 10 * 9).then_some(limit)
    }
}

/// Keeps the processes halted until it is dropped.
pub struct BriefHalt<'a>(&'a Processes);

impl Drop for BriefHalt<'_> {
    fn drop(&mut self) {
        self.0.brief_halts.update(|count| count - 1);
        self.0.resume_after_last_halt();
    }
}

/// Asks every user process to end, and waits until all have. The host decides how long that may take.
pub async fn terminate_all() {
    // The id -1 stands for every process but the guest.
    // SAFETY: the call takes no pointer.
    unsafe { libc::kill(-1, libc::SIGTERM) };
    // Each orphan becomes the guest's child, so no process is left once the guest has no child.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    while rustix::process::waitid(WaitId::All, peek).is_ok() {
        tokio::time::sleep(EXIT_POLL_INTERVAL).await;
    }
}

/// Sends `signal` to every process in the Unix session that `leader` leads.
pub fn signal_session(leader: Pid, signal: Signal) {
    for pid in procfs::processes() {
        if rustix::process::getsid(Some(pid)) == Ok(leader) {
            let _ = rustix::process::kill_process(pid, signal);
        }
    }
}
