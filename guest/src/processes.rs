//! User processes: reaps them and every orphan, counts them, and holds them all still for a capture.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::process::Command;
use std::rc::Rc;

use hearth_link::message::Exit;
use rustix::process::{Pid, Resource, Signal, WaitOptions};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::watch;

use crate::cage::Cage;
use crate::tracer::Tracer;
use crate::{Step, procfs};

pub struct Processes {
    /// On gVisor there is none: the host enforces the limits, and the tracer does the halting.
    pub cage: Option<Cage>,
    /// Those whose end is waited for.
    children: RefCell<HashMap<Pid, watch::Sender<Option<Exit>>>>,
    tracer: Tracer,
    is_halted: watch::Sender<bool>,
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
        Self { cage, children: RefCell::default(), tracer: Tracer::default(), is_halted: watch::Sender::new(false) }
    }

    pub async fn keep_watching_memory(self: Rc<Self>) -> io::Result<()> {
        let Some(cage) = &self.cage else { return Ok(()) };
        cage.keep_watching().await
    }

    pub async fn keep_reaping(self: Rc<Self>) -> io::Result<()> {
        let mut deaths = signal(SignalKind::child())?;
        loop {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                if status.stopped() {
                    self.tracer.on_stop(pid, status);
                    continue;
                }
                self.tracer.on_exit(pid);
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
        self.is_halted.send_replace(true);
        match &self.cage {
            Some(cage) => cage.freeze().await?,
            None => self.tracer.halt().await,
        }
        Ok(())
    }

    /// What would start a process or change a file waits for this first.
    pub async fn until_proceeding(&self) {
        let _ = self.is_halted.subscribe().wait_for(|is_halted| !is_halted).await;
    }

    /// The limit on processes and threads, if nine tenths of it are in use: some end as soon as a fork fails.
    pub fn limit_if_reached(&self) -> Option<u64> {
        let limit = rustix::process::getrlimit(Resource::Nproc).current?;
        let threads = self.cage.as_ref().map_or_else(|| procfs::threads().count() as u64, Cage::tasks);
        (threads >= limit / 10 * 9).then_some(limit)
    }

    /// Undoes `halt`.
    pub fn proceed(&self) {
        if !self.is_halted.send_replace(false) {
            return;
        }
        match &self.cage {
            Some(cage) => cage.thaw(),
            None => self.tracer.proceed(),
        }
    }
}

pub fn signal_session(leader: Pid, signal: Signal) {
    for pid in procfs::processes().filter(|&pid| rustix::process::getsid(Some(pid)) == Ok(leader)) {
        let _ = rustix::process::kill_process(pid, signal);
    }
}
