//! User processes: reaps them and every orphan, counts them, and holds them all still for a capture.

use std::cell::RefCell;
use std::collections::HashMap;
use std::process::Command;
use std::rc::Rc;
use std::{fs, io};

use hearth_link::message::Exit;
use rustix::process::{Pid, Resource, Signal, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::Step;
use crate::cage::Cage;

pub struct Processes {
    /// On gVisor there is none: the host enforces the limits, and signals do the halting.
    pub cage: Option<Cage>,
    /// Those whose end is waited for.
    children: RefCell<HashMap<Pid, watch::Sender<Option<Exit>>>>,
    /// While halted: the processes that were already stopped, and must stay so.
    halted: watch::Sender<Option<Vec<Pid>>>,
}

#[derive(Clone)]
pub struct Child {
    /// Also that of its process group.
    pub pid: Pid,
    exit: watch::Receiver<Option<Exit>>,
}

impl Child {
    pub fn exit_now(&self) -> Option<Exit> {
        *self.exit.borrow()
    }

    pub async fn exit(mut self) -> Exit {
        loop {
            if let Some(exit) = self.exit_now() {
                return exit;
            }
            if self.exit.changed().await.is_err() {
                return std::future::pending().await;
            }
        }
    }
}

impl Processes {
    pub fn new(cage: Option<Cage>) -> Self {
        Self { cage, children: RefCell::default(), halted: watch::Sender::default() }
    }

    pub async fn keep_watching_memory(self: Rc<Self>) -> io::Result<()> {
        let Some(cage) = &self.cage else { return Ok(()) };
        cage.keep_watching().await
    }

    pub async fn keep_reaping(self: Rc<Self>) -> io::Result<()> {
        let mut deaths = signal(SignalKind::child())?;
        loop {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if let Some(child) = self.children.borrow_mut().remove(&pid) {
                    let killed = || Exit::Signal(status.terminating_signal().unwrap_or_default());
                    child.send_replace(Some(status.exit_status().map_or_else(killed, Exit::Code)));
                }
            }
            deaths.recv().await;
        }
    }

    pub fn spawn(&self, mut command: Command) -> io::Result<Child> {
        self.cage.iter().for_each(|cage| cage.admit(&mut command));
        let child = command.spawn().step(&format!("run `{}`", command.get_program().display()))?;
        let (sender, receiver) = watch::channel(None);
        self.children.borrow_mut().insert(Pid::from_child(&child), sender);
        Ok(Child { pid: Pid::from_child(&child), exit: receiver })
    }

    pub async fn halt(&self) -> io::Result<()> {
        if let Some(cage) = &self.cage {
            self.halted.send_replace(Some(Vec::new()));
            return cage.freeze().await;
        }
        self.halted.send_modify(|halted| {
            halted.get_or_insert_with(|| all().filter(|&pid| is_stopped(pid)).collect());
        });
        signal_all(Signal::STOP);
        Ok(())
    }

    /// What would start a process or change a file waits for this first.
    pub async fn until_proceeding(&self) {
        let _ = self.halted.subscribe().wait_for(Option::is_none).await;
    }

    /// The limit on processes and threads, if nine tenths of it are in use: some end as soon as a fork fails.
    pub fn limit_if_reached(&self) -> Option<u64> {
        let limit = rustix::process::getrlimit(Resource::Nproc).current?;
        let threads = |pid| fs::read_dir(format!("/proc/{pid}/task")).map_or(0, Iterator::count) as u64;
        (self.cage.as_ref().map_or_else(|| all().map(threads).sum(), Cage::tasks) >= limit / 10 * 9).then_some(limit)
    }

    /// Undoes `halt`.
    pub fn proceed(&self) {
        match self.halted.send_replace(None).as_deref() {
            None => {}
            Some(_) if let Some(cage) = &self.cage => cage.thaw(),
            Some([]) => signal_all(Signal::CONT),
            Some(stopped_before) => {
                for pid in all().filter(|pid| !stopped_before.contains(pid)).collect::<Vec<_>>() {
                    let _ = rustix::process::kill_process(pid, Signal::CONT);
                }
            }
        }
    }
}

/// In one step, so that no process forks out of it or sees another in a different state.
fn signal_all(signal: Signal) {
    // SAFETY: `kill` takes no pointer. The guest is PID 1 of its own kernel, so -1 means this sandbox's processes.
    unsafe { libc::kill(-1, signal.as_raw()) };
}

pub fn signal_session(leader: Pid, signal: Signal) {
    for pid in all().filter(|&pid| rustix::process::getsid(Some(pid)) == Ok(leader)) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}

fn all() -> impl Iterator<Item = Pid> {
    let entries = fs::read_dir("/proc").into_iter().flatten().flatten();
    entries.filter_map(|entry| Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)).filter(|pid| !pid.is_init())
}

fn is_stopped(pid: Pid) -> bool {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit(|&byte| byte == b')').next().is_some_and(|fields| fields.starts_with(b" T"))
}
