//! Lambda's Runtime API, on loopback: the program asks for events, and posts their results.

mod api;
mod wire;

use std::cell::{OnceCell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::io;
use std::net::Ipv4Addr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use hearth_link::lambda::{Invocation, MAX_PAYLOAD, Outcome};
use hearth_link::{RUNTIME_API_PORT, Stream};
use rustix::process::Signal;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::sync::{mpsc, watch};
use tokio::task::spawn_local;

use self::wire::Connection;
use crate::function::Function;
use crate::serve::send;
use crate::{Step, relay};

const MAX_CONNECTIONS: usize = 64;

struct Event {
    invocation: Invocation,
    payload: Vec<u8>,
    parts: mpsc::Sender<Part>,
}

/// Of a result.
enum Part {
    Begun(Outcome),
    Piece(Vec<u8>),
    /// With the handler's error.
    Ended(Option<String>),
}

#[derive(Default)]
struct State {
    queued: VecDeque<Event>,
    /// By id: those that the program has, and has not begun to answer. Each with its deadline.
    taken: HashMap<String, (Instant, mpsc::Sender<Part>)>,
    awaiting_event: usize,
    awaiting_restore: usize,
    /// The restore hooks may run.
    is_restored: bool,
    /// Why the program will take no event.
    failure: Option<String>,
}

/// Counts a request that waits.
struct Waiting<'a>(&'a Lambda, fn(&mut State) -> &mut usize);

impl<'a> Waiting<'a> {
    fn new(lambda: &'a Lambda, count: fn(&mut State) -> &mut usize) -> Self {
        lambda.state.send_modify(|state| *count(state) += 1);
        Self(lambda, count)
    }
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.state.send_modify(|state| *self.1(state) -= 1);
    }
}

/// It outlasts incarnations, with its connections.
#[derive(Default)]
pub struct Lambda {
    listener: OnceCell<std::net::TcpListener>,
    connections: RefCell<Vec<Rc<Connection>>>,
    state: watch::Sender<State>,
}

impl Lambda {
    pub fn listen(self: &Rc<Self>) -> io::Result<()> {
        let listener =
            std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, RUNTIME_API_PORT)).step("serve the Runtime API")?;
        listener.set_nonblocking(true)?;
        self.listener.get_or_init(|| listener);
        spawn_local(self.clone().keep_serving());
        Ok(())
    }

    /// Tasks end with their incarnation, so each new one calls this.
    pub async fn keep_serving(self: Rc<Self>) -> io::Result<()> {
        let Some(listener) = self.listener.get() else { return Ok(()) };
        let listener = TcpListener::from_std(listener.try_clone()?)?;
        self.connections.borrow().iter().for_each(|connection| self.attend(connection.clone()));
        loop {
            match listener.accept().await.and_then(|(socket, _)| Connection::new(socket)).map(Rc::new) {
                Ok(connection) if self.connections.borrow().len() < MAX_CONNECTIONS => {
                    self.connections.borrow_mut().push(connection.clone());
                    self.attend(connection);
                }
                _ => tokio::time::sleep(relay::PROBE_EVERY).await,
            }
        }
    }

    fn attend(self: &Rc<Self>, connection: Rc<Connection>) {
        let lambda = self.clone();
        spawn_local(async move {
            let _ = lambda.converse(&connection).await;
            lambda.connections.borrow_mut().retain(|other| !Rc::ptr_eq(other, &connection));
        });
    }

    async fn until(&self, holds: impl FnMut(&State) -> bool) {
        let _ = self.state.subscribe().wait_for(holds).await;
    }

    /// Cancel safe. One whose caller has left is passed over.
    async fn next_event(&self) -> Event {
        loop {
            self.until(|state| !state.queued.is_empty()).await;
            let mut next = None;
            self.state.send_modify(|state| {
                next = state.queued.pop_front().filter(|event| !event.parts.is_closed());
                if let Some(Event { invocation, parts, .. }) = &next {
                    let deadline = Instant::now() + Duration::from_millis(invocation.timeout_millis);
                    // Any other is of a runtime that has gone on without an answer.
                    state.taken.retain(|_, (_, parts)| !parts.is_closed());
                    state.taken.insert(invocation.id.clone(), (deadline, parts.clone()));
                }
            });
            if let Some(event) = next {
                return event;
            }
        }
    }

    fn conclude(&self, id: &str) -> Option<mpsc::Sender<Part>> {
        let mut parts = None;
        self.state.send_modify(|state| parts = state.taken.remove(id).map(|(_, parts)| parts));
        parts
    }

    async fn failure(&self) -> io::Error {
        self.until(|state| state.failure.is_some()).await;
        io::Error::other(self.state.borrow().failure.clone().unwrap_or_default())
    }

    /// Returns once the program waits: for an event, or, unless this `is_copy`, for its restore.
    pub async fn await_runtime(&self, is_copy: bool) -> io::Result<()> {
        self.state.send_modify(|state| state.is_restored |= is_copy);
        tokio::select! {
            biased;
            error = self.failure() => Err(error),
            () = self.until(|state| state.awaiting_event > 0 || !is_copy && state.awaiting_restore > 0) => Ok(()),
        }
    }

    /// As on Lambda, a program is started again once it has ended, or has overrun an event's deadline.
    async fn await_program(&self, function: &Function) -> io::Result<()> {
        loop {
            if function.revive().await? {
                self.state.send_modify(|state| (state.failure, state.taken) = Default::default());
            }
            let program = function.server()?;
            let mut changes = self.state.subscribe();
            let deadline = {
                let state = changes.borrow_and_update();
                if state.awaiting_event > state.queued.len() {
                    return Ok(());
                }
                state.taken.values().map(|(deadline, _)| *deadline).min()
            };
            tokio::select! {
                biased;
                error = self.failure() => return Err(error),
                exit = program.clone().exit() => if deadline.is_none() {
                    return Err(io::Error::other(format!("the program {exit}")));
                },
                _ = changes.changed() => {}
                () = tokio::time::sleep_until(deadline.unwrap_or_else(Instant::now).into()), if deadline.is_some() => {
                    let _ = rustix::process::kill_process_group(program.pid, Signal::KILL);
                    program.exit().await;
                }
            }
        }
    }

    pub async fn invoke(&self, function: &Function, invocation: Invocation, stream: &mut Stream) -> io::Result<()> {
        let mut payload = Vec::new();
        let (sender, mut parts) = mpsc::channel(1);
        stream.take(MAX_PAYLOAD as u64).read_to_end(&mut payload).await?;
        // No snapshot was taken of a program that gets here first.
        self.state.send_modify(|state| state.is_restored = true);
        self.await_program(function).await?;
        self.state.send_modify(|state| state.queued.push_back(Event { invocation, payload, parts: sender }));
        let program = function.server()?;
        loop {
            let part = tokio::select! {
                biased;
                part = parts.recv() => part.ok_or_else(|| io::Error::other("the program broke its answer off"))?,
                exit = program.clone().exit() => return Err(io::Error::other(format!("the program {exit}"))),
            };
            match part {
                Part::Begun(failed @ Outcome::Failed(_)) => return send(stream, failed).await,
                Part::Begun(outcome) => send(stream, outcome).await?,
                Part::Piece(piece) => stream.write_all(&piece).await?,
                Part::Ended(None) => return Ok(()),
                Part::Ended(Some(cause)) => return Err(io::Error::other(format!("the handler failed: {cause}"))),
            }
        }
    }
}
