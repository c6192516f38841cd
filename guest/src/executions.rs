//! The commands that the host has started. They outlive the streams that follow them, and incarnations too.

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use hearth_link::Stream;
use hearth_link::exec::{Exec, Listed};
use tokio::sync::watch;

use crate::execution::{Execution, Listener};
use crate::processes::Processes;
use crate::serve::reply;

const MAX_RUNNING: usize = 256;
const MAX_ENDED: usize = 32;

#[derive(Default)]
pub struct Executions {
    /// Oldest first.
    listed: RefCell<Vec<Rc<Execution>>>,
    /// Those whose pipes are open: what they left behind may write long after their end.
    followed: RefCell<Vec<Rc<Execution>>>,
    changed: watch::Sender<()>,
}

impl Executions {
    /// Tasks end with their incarnation, so each new one calls this.
    pub async fn follow_all(self: Rc<Self>) {
        self.followed.borrow().iter().for_each(|execution| self.follow(execution.clone()));
    }

    fn follow(self: &Rc<Self>, execution: Rc<Execution>) {
        let all = self.clone();
        tokio::task::spawn_local(async move {
            execution.record().await;
            all.forget_the_oldest();
            all.changed.send_replace(());
            execution.discard_the_rest().await;
            all.followed.borrow_mut().retain(|other| !Rc::ptr_eq(other, &execution));
        });
    }

    fn forget_the_oldest(&self) {
        let mut listed = self.listed.borrow_mut();
        let mut excess = listed.iter().filter(|execution| execution.has_ended()).count().saturating_sub(MAX_ENDED);
        listed.retain(|execution| {
            let goes = excess > 0 && execution.has_ended();
            excess -= usize::from(goes);
            !goes
        });
    }

    fn start(self: &Rc<Self>, processes: &Processes, exec: &Exec) -> io::Result<Rc<Execution>> {
        if self.listed.borrow().iter().filter(|execution| !execution.has_ended()).count() >= MAX_RUNNING {
            return Err(io::Error::other(format!("{MAX_RUNNING} commands are running already; end one")));
        }
        let execution = Rc::new(Execution::start(processes, exec)?);
        self.listed.borrow_mut().retain(|other| other.pid != execution.pid);
        self.listed.borrow_mut().push(execution.clone());
        self.followed.borrow_mut().push(execution.clone());
        self.follow(execution.clone());
        Ok(execution)
    }

    pub async fn run(self: &Rc<Self>, processes: &Processes, exec: Exec, stream: &mut Stream) -> io::Result<()> {
        processes.until_proceeding().await;
        let execution = match self.start(processes, &exec) {
            Ok(execution) => execution,
            // Not "not found", which would be taken for the sandbox.
            Err(error) => return reply::<()>(stream, Err(io::Error::other(error.to_string()))).await,
        };
        let listener = (!exec.is_background).then(|| execution.listen());
        reply(stream, Ok(execution.pid)).await?;
        let (mut input, mut output) = tokio::io::split(stream);
        let feed = async {
            // A command need not read its input.
            if execution.feed(&mut input, !exec.keeps_stdin).await.is_err() {
                let _ = tokio::io::copy(&mut input, &mut tokio::io::sink()).await;
            }
        };
        let Some(listener) = listener else {
            feed.await;
            return Ok(());
        };
        tokio::select! {
            told = listener.tell(&mut output) => told?,
            never = async { feed.await; std::future::pending().await } => never,
        }
        self.listed.borrow_mut().retain(|other| !Rc::ptr_eq(other, &execution));
        Ok(())
    }

    pub fn find(&self, pid: u32) -> io::Result<Rc<Execution>> {
        let found = self.listed.borrow().iter().find(|execution| execution.pid == pid).cloned();
        found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, format!("there is no command with the pid {pid}")))
    }

    /// From now on.
    pub fn follow_running(&self, pid: u32) -> io::Result<Listener> {
        let ended = || io::Error::new(io::ErrorKind::NotFound, format!("the command with the pid {pid} has ended"));
        let mut listener = Some(self.find(pid)?).filter(|execution| !execution.has_ended()).ok_or_else(ended)?.listen();
        listener.catch_up();
        Ok(listener)
    }

    pub fn list(&self) -> Vec<Listed> {
        self.listed.borrow().iter().map(|execution| execution.describe()).collect()
    }

    pub async fn until_none_runs(&self) {
        let none_runs = |(): &()| self.listed.borrow().iter().all(|execution| !execution.is_at_work());
        let _ = self.changed.subscribe().wait_for(none_runs).await;
    }
}
