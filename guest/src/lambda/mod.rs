//! Serves AWS Lambda's Runtime API on loopback, for functions that were written for Lambda.
//!
//! The program, which Lambda calls a runtime, asks for the next event over HTTP and then posts its result. This file is
//! the host's side, which queues an event and relays the result. [`api`] is the program's side. The two sides meet in
//! [`state`].

mod api;
mod error;
mod http;
mod state;

use std::cell::{OnceCell, RefCell};
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::Instant;

use hearth_link::lambda::{Invocation, MAX_PAYLOAD, Outcome};
use hearth_link::message::Exit;
use hearth_link::{RUNTIME_API_PORT, Stream, StreamReset};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::mpsc;
use tokio::task::spawn_local;

use self::http::Connection;
use self::state::{QueuedEvent, ResultPart, SharedState};
use crate::error::Context;
use crate::function::Function;
use crate::relay;
use crate::reply::send;

const MAX_CONNECTIONS: usize = 64;

/// The Runtime API's server. It outlives incarnations, and so do its connections.
#[derive(Default)]
pub struct Lambda {
    listener: OnceCell<std::net::TcpListener>,
    connections: RefCell<Vec<Rc<Connection>>>,
    state: SharedState,
}

impl Lambda {
    /// Opens the Runtime API's port, and starts to serve it.
    pub fn listen(self: &Rc<Self>) -> io::Result<()> {
        let address = (Ipv4Addr::LOCALHOST, RUNTIME_API_PORT);
        let listener = std::net::TcpListener::bind(address).context("serve the Runtime API")?;
        listener.set_nonblocking(true)?;
        self.listener.get_or_init(|| listener);
        spawn_local(self.clone().accept_connections());
        Ok(())
    }

    /// Serves the connections that are open, and accepts new ones. Returns at once unless [`Self::listen`] was called.
    ///
    /// Tasks end with their incarnation, so each new incarnation calls this.
    pub async fn accept_connections(self: Rc<Self>) -> io::Result<()> {
        let Some(listener) = self.listener.get() else { return Ok(()) };
        let listener = TcpListener::from_std(listener.try_clone()?)?;
        for connection in self.connections.borrow().iter() {
            self.spawn_connection_task(connection.clone());
        }

        loop {
            let accepted = listener.accept().await.and_then(|(socket, _)| Connection::new(socket));
            match accepted {
                Ok(connection) if self.connections.borrow().len() < MAX_CONNECTIONS => {
                    let connection = Rc::new(connection);
                    self.connections.borrow_mut().push(connection.clone());
                    self.spawn_connection_task(connection);
                }
                // Either the accept has failed, or there are too many connections and this one is closed.
                _ => tokio::time::sleep(relay::RETRY_INTERVAL).await,
            }
        }
    }

    fn spawn_connection_task(self: &Rc<Self>, connection: Rc<Connection>) {
        let lambda = self.clone();
        spawn_local(async move {
            let _ = api::serve_connection(&lambda.state, &connection).await;
            lambda.connections.borrow_mut().retain(|other| !Rc::ptr_eq(other, &connection));
        });
    }

    /// Waits until the program has started and is idle. Fails if the program reports that it cannot start.
    ///
    /// Before a snapshot, a program is idle once it asks either for an event or for its restore. In a copy of the
    /// snapshot, the program is first allowed to run its restore hooks, and is idle once it asks for an event.
    pub async fn await_runtime(&self, is_copy: bool) -> io::Result<()> {
        self.state.update(|state| state.is_restored |= is_copy);
        let idle = self.state.until(|state| state.awaiting_event > 0 || (!is_copy && state.awaiting_restore > 0));
        tokio::select! {
            biased;
            error = self.state.failure() => Err(error),
            () = idle => Ok(()),
        }
    }

    /// Reads an event from `stream`, gives it to the program, and writes the program's result to `stream`.
    pub async fn invoke(&self, function: &Function, invocation: Invocation, stream: &mut Stream) -> io::Result<()> {
        let mut payload = Vec::new();
        stream.take(MAX_PAYLOAD as u64).read_to_end(&mut payload).await?;

        // If no snapshot was taken of this program, it may still be waiting for a restore that will never come.
        self.state.update(|state| state.is_restored = true);
        self.await_free_runtime(function).await?;

        let (result_sender, mut result_parts) = mpsc::channel(1);
        self.state.update(|state| state.queued.push_back(QueuedEvent { invocation, payload, result_sender }));

        let program = function.server()?;
        loop {
            let part = tokio::select! {
                biased;
                part = result_parts.recv() => part.ok_or_else(|| io::Error::other("the program broke its answer off"))?,
                exit = program.clone().wait() => return Err(program_exited(exit)),
            };
            match part {
                ResultPart::Failed(error) => {
                    send(stream, Outcome::Failed(error.to_string())).await?;
                    return stream.write_all(error.to_json().as_bytes()).await;
                }
                ResultPart::Start(outcome) => send(stream, outcome).await?,
                ResultPart::Chunk(chunk) => stream.write_all(&chunk).await?,
                ResultPart::End { error: None } => return Ok(()),
                ResultPart::End { error: Some(cause) } => {
                    return Err(io::Error::other(format!("the handler failed: {cause}")));
                }
            }
        }
    }

    /// Waits until the program has asked for more events than are queued. As on Lambda, the program is started again if
    /// it has ended, or if it overruns the deadline of an earlier event.
    async fn await_free_runtime(&self, function: &Function) -> io::Result<()> {
        loop {
            if function.restart_if_ended().await? {
                self.state.update(|state| {
                    state.failure = None;
                    state.in_progress.clear();
                });
            }
            let program = function.server()?;

            let mut changes = self.state.subscribe();
            let deadline = {
                let state = changes.borrow_and_update();
                if state.awaiting_event > state.queued.len() {
                    return Ok(());
                }
                state.in_progress.values().map(|event| event.deadline).min()
            };

            tokio::select! {
                biased;
                error = self.state.failure() => return Err(error),
                // An exit during an earlier event is that event's failure, and the next iteration restarts the program.
                // After any other exit, the host learns that the program never saw this event, and sends it again.
                _ = program.clone().wait() => if deadline.is_none() {
                    return Err(StreamReset::not_connected().into());
                },
                _ = changes.changed() => {}
                () = sleep_until_or_forever(deadline) => {
                    let _ = rustix::process::kill_process_group(program.pid, Signal::KILL);
                    program.wait().await;
                }
            }
        }
    }
}

fn program_exited(exit: Exit) -> io::Error {
    io::Error::other(format!("the program {exit}"))
}

async fn sleep_until_or_forever(deadline: Option<Instant>) {
    match deadline {
        Some(deadline) => tokio::time::sleep_until(deadline.into()).await,
        None => std::future::pending().await,
    }
}
