//! The state that the host's invocations share with the program's requests to the Runtime API.
//!
//! An event is first queued. It is in progress from when the program takes it until the program begins its result.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::time::{Duration, Instant};

use hearth_link::StreamReset;
use hearth_link::lambda::{Invocation, Outcome};
use tokio::sync::{mpsc, watch};

use super::error::RuntimeError;

/// An event that the program has yet to take.
pub struct QueuedEvent {
    pub invocation: Invocation,
    pub payload: Vec<u8>,
    /// The channel to the event's caller. It is closed once that caller has left.
    pub result_sender: mpsc::Sender<ResultPart>,
}

/// An event that the program has taken, and has not begun to answer.
pub struct EventInProgress {
    pub deadline: Instant,
    result_sender: mpsc::Sender<ResultPart>,
}

/// One part of an event's result, on its way from the program to the host.
pub enum ResultPart {
    /// The handler has failed before it began a result. No other part follows.
    Failed(RuntimeError),
    Start(Outcome),
    Chunk(Vec<u8>),
    /// The result is over. It has an error if the handler failed while it was streaming.
    End {
        error: Option<RuntimeError>,
    },
}

/// The events, and what the program is doing.
#[derive(Default)]
pub struct State {
    pub queued: VecDeque<QueuedEvent>,
    /// The events that are in progress, by invocation id.
    pub in_progress: HashMap<String, EventInProgress>,
    /// How many of the program's requests are waiting for an event.
    pub awaiting_event: usize,
    /// How many of the program's requests are waiting for a restore.
    pub awaiting_restore: usize,
    /// Whether the program may run its restore hooks.
    pub is_restored: bool,
    /// The program's own report of why it cannot take events.
    pub failure: Option<StreamReset>,
}

/// A [`State`] whose changes tasks can wait for.
#[derive(Default)]
pub struct SharedState(watch::Sender<State>);

impl SharedState {
    /// Changes the state, and wakes every task that waits for a change.
    pub fn update(&self, change: impl FnOnce(&mut State)) {
        self.0.send_modify(change);
    }

    pub fn subscribe(&self) -> watch::Receiver<State> {
        self.0.subscribe()
    }

    /// Waits until `condition` holds.
    pub async fn until(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.subscribe().wait_for(condition).await;
    }

    /// Waits until the program reports that it cannot take events, and returns that report.
    pub async fn failure(&self) -> io::Error {
        loop {
            self.until(|state| state.failure.is_some()).await;
            if let Some(failure) = self.0.borrow().failure.clone() {
                return failure.into();
            }
        }
    }

    /// Waits for the next event, and marks it as in progress. An event whose caller has left is skipped. This is cancel
    /// safe.
    pub async fn take_next_event(&self) -> QueuedEvent {
        loop {
            self.until(|state| !state.queued.is_empty()).await;
            let mut taken = None;
            self.update(|state| taken = state.take_first_event());
            if let Some(event) = taken {
                return event;
            }
        }
    }

    /// Marks an event as no longer in progress, and returns the channel for its result. Returns `None` if no such event
    /// is in progress.
    pub fn begin_result(&self, invocation_id: &str) -> Option<mpsc::Sender<ResultPart>> {
        let mut event = None;
        self.update(|state| event = state.in_progress.remove(invocation_id));
        event.map(|event| event.result_sender)
    }

    /// Adds one to the count that `counter` selects, until the guard is dropped.
    pub fn count_waiting(&self, counter: fn(&mut State) -> &mut usize) -> WaitingGuard<'_> {
        self.update(|state| *counter(state) += 1);
        WaitingGuard { state: self, counter }
    }
}

impl State {
    /// Removes the first queued event. Returns it as in progress, unless its caller has left.
    fn take_first_event(&mut self) -> Option<QueuedEvent> {
        let event = self.queued.pop_front()?;
        if event.result_sender.is_closed() {
            return None;
        }

        // The program has moved on, so it will never answer earlier events whose callers have left.
        self.in_progress.retain(|_, earlier| !earlier.result_sender.is_closed());

        let deadline = Instant::now() + Duration::from_millis(event.invocation.timeout_millis);
        let in_progress = EventInProgress { deadline, result_sender: event.result_sender.clone() };
        self.in_progress.insert(event.invocation.id.clone(), in_progress);
        Some(event)
    }
}

/// Counts one of the program's requests as waiting, for as long as it exists.
pub struct WaitingGuard<'a> {
    state: &'a SharedState,
    counter: fn(&mut State) -> &mut usize,
}

impl Drop for WaitingGuard<'_> {
    fn drop(&mut self) {
        self.state.update(|state| *(self.counter)(state) -= 1);
    }
}
