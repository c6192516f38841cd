//! Runs the commands that the host asks for, and keeps the list of them.
//!
//! A command outlives the stream that started it, and it runs on when the sandbox is restored from a snapshot. The host
//! can find it again by its pid.

mod command;
mod output_buffer;
mod subscription;
mod terminal;

use std::cell::RefCell;
use std::io;
use std::rc::Rc;

use hearth_link::Stream;
use hearth_link::exec::{CommandInfo, Exec};
use tokio::sync::watch;

use self::command::Command;
use self::subscription::Subscription;
use crate::error::is_unknown_user;
use crate::processes::Processes;
use crate::reply::{send_refusal, send_result};

const MAX_RUNNING: usize = 256;
/// How many commands stay in the list after they have ended.
const MAX_ENDED: usize = 32;

/// All commands of the sandbox.
#[derive(Default)]
pub struct Commands {
    /// The commands that the host can find, oldest first.
    listed: RefCell<Vec<Rc<Command>>>,
    /// The commands whose pipes are still open. A command's children may write to them long after it has ended.
    supervised: RefCell<Vec<Rc<Command>>>,
    /// Notified each time that a command ends.
    ended: watch::Sender<()>,
}

impl Commands {
    /// Starts a command and replies with its pid. The stream then carries the command's stdin and, unless the command
    /// runs in the background, its events.
    pub async fn run(self: &Rc<Self>, processes: &Processes, exec: Exec, stream: &mut Stream) -> io::Result<()> {
        processes.until_resumed().await;
        let command = match self.start(processes, &exec) {
            Ok(command) => command,
            Err(error) if is_unknown_user(&error) => return send_refusal(stream, error).await,
            // Any other error loses its kind, because a caller would take "not found" to mean the sandbox.
            Err(error) => return send_refusal(stream, io::Error::other(error.to_string())).await,
        };
        let subscription = if exec.is_background { None } else { Some(Subscription::from_oldest(&command)) };
        send_result(stream, Ok(command.pid)).await?;

        let (mut from_host, mut to_host) = tokio::io::split(stream);
        let forward_stdin = async {
            // A command need not read its input, so whatever it does not take is discarded.
            let closes_stdin = !exec.keeps_stdin;
            if command.write_stdin(&mut from_host, closes_stdin).await.is_err() {
                let _ = tokio::io::copy(&mut from_host, &mut tokio::io::sink()).await;
            }
        };
        let Some(subscription) = subscription else {
            forward_stdin.await;
            return Ok(());
        };
        // The end of stdin must not end the stream, which goes on until the command's last event.
        let forward_stdin_then_wait = async {
            forward_stdin.await;
            std::future::pending().await
        };
        tokio::select! {
            sent = subscription.send_events(&mut to_host) => sent?,
            never = forward_stdin_then_wait => never,
        }

        // The host has seen this command's end, so it has no need to find the command again.
        self.listed.borrow_mut().retain(|other| !Rc::ptr_eq(other, &command));
        Ok(())
    }

    /// Sends a command's events, beginning with the oldest output that is kept.
    pub async fn attach(&self, pid: u32, stream: &mut Stream) -> io::Result<()> {
        match self.find(pid) {
            Ok(command) => accept_and_send_events(Subscription::from_oldest(&command), stream).await,
            Err(error) => send_refusal(stream, error).await,
        }
    }

    /// Sends a running command's events from now on.
    pub async fn follow(&self, pid: u32, stream: &mut Stream) -> io::Result<()> {
        match self.find_running(pid) {
            Ok(command) => accept_and_send_events(Subscription::from_now(&command), stream).await,
            Err(error) => send_refusal(stream, error).await,
        }
    }

    pub fn find(&self, pid: u32) -> io::Result<Rc<Command>> {
        let found = self.listed.borrow().iter().find(|command| command.pid == pid).cloned();
        found.ok_or_else(|| io::Error::new(io::ErrorKind::NotFound, format!("there is no command with the pid {pid}")))
    }

    fn find_running(&self, pid: u32) -> io::Result<Rc<Command>> {
        let command = self.find(pid)?;
        if command.has_ended() {
            return Err(io::Error::new(io::ErrorKind::NotFound, format!("the command with the pid {pid} has ended")));
        }
        Ok(command)
    }

    pub fn list(&self) -> Vec<CommandInfo> {
        self.listed.borrow().iter().map(|command| command.describe()).collect()
    }

    /// Waits until no command [is busy](Command::is_busy).
    pub async fn until_none_is_busy(&self) {
        let is_any_busy = || self.listed.borrow().iter().any(|command| command.is_busy());
        let _ = self.ended.subscribe().wait_for(|()| !is_any_busy()).await;
    }

    /// Spawns the task of each existing command again. Tasks end with their incarnation, so each new incarnation calls
    /// this.
    pub async fn supervise_all(self: Rc<Self>) {
        for command in self.supervised.borrow().iter() {
            self.supervise(command.clone());
        }
    }

    /// Starts a command, lists it, and spawns the task that reads its output.
    fn start(self: &Rc<Self>, processes: &Processes, exec: &Exec) -> io::Result<Rc<Command>> {
        let running = self.listed.borrow().iter().filter(|command| !command.has_ended()).count();
        if running >= MAX_RUNNING {
            return Err(io::Error::other(format!("{MAX_RUNNING} commands are running already; end one")));
        }
        let command = Rc::new(Command::start(processes, exec)?);

        // The kernel may have reused the pid of a command that has ended.
        self.listed.borrow_mut().retain(|other| other.pid != command.pid);
        self.listed.borrow_mut().push(command.clone());
        self.supervised.borrow_mut().push(command.clone());
        self.supervise(command.clone());
        Ok(command)
    }

    /// Spawns the task that reads a command's output until its pipes close.
    fn supervise(self: &Rc<Self>, command: Rc<Command>) {
        let commands = self.clone();
        tokio::task::spawn_local(async move {
            command.record_until_exit().await;
            commands.forget_oldest_ended();
            commands.ended.send_replace(());

            command.discard_later_output().await;
            commands.supervised.borrow_mut().retain(|other| !Rc::ptr_eq(other, &command));
        });
    }

    /// Removes ended commands from the list, oldest first, until `MAX_ENDED` are left.
    fn forget_oldest_ended(&self) {
        let mut listed = self.listed.borrow_mut();
        let ended = listed.iter().filter(|command| command.has_ended()).count();
        let mut excess = ended.saturating_sub(MAX_ENDED);
        listed.retain(|command| {
            if excess > 0 && command.has_ended() {
                excess -= 1;
                return false;
            }
            true
        });
    }
}

async fn accept_and_send_events(subscription: Subscription, stream: &mut Stream) -> io::Result<()> {
    send_result(stream, Ok(())).await?;
    subscription.send_events(stream).await
}
