//! A function's warm pool: carries out what its ledger decides.

mod fill;
mod forecast;
mod lease;
mod ledger;
mod shelf;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot, watch};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use self::fill::Footprint;
use self::lease::Holder;
pub use self::lease::{Inquiry, Lease, Reply, Start};
use self::ledger::{Action, Event, Ledger, Refusal, Slot, Ticket};
pub use self::ledger::{Census, Rules};
use crate::{Claim, End, Host, Origin, Sandbox, StartError};

/// One version of a function: where a pool gets its sandboxes.
#[async_trait]
pub trait SandboxFactory: Send + Sync + 'static {
    fn rules(&self) -> Rules;

    fn claim(&self) -> Claim;

    /// After a failure, no sandbox is left.
    async fn start(self: Arc<Self>) -> Result<(Sandbox, Origin), StartError>;

    /// A sandbox ended without being told to.
    fn mourn(&self, sandbox: &str, end: &End);
}

#[derive(Debug, thiserror::Error)]
pub enum LeaseError {
    #[error("the queue is full")]
    QueueFull,
    #[error(transparent)]
    Start(StartError),
    #[error("the pool is closed")]
    Closed,
}

struct Member<V> {
    sandbox: Arc<Sandbox>,
    origin: Origin,
    source: Arc<V>,
    /// It has been given away.
    taken: CancellationToken,
}

/// With the version that the sandbox runs.
type Answer<V> = Result<(Lease, Arc<V>), LeaseError>;

struct State<V: SandboxFactory> {
    ledger: Ledger<Arc<Member<V>>>,
    source: Arc<V>,
    waiters: HashMap<Ticket, oneshot::Sender<Answer<V>>>,
    next_ticket: Ticket,
    last_failure: Option<StartError>,
    /// When the timer task will next wake by itself.
    alarm: Option<Instant>,
    memory: Footprint,
    last_request: Instant,
}

pub struct Pool<V: SandboxFactory> {
    host: Arc<Host>,
    state: Mutex<State<V>>,
    alarm_moved: Arc<Notify>,
    has_waiters: watch::Sender<bool>,
}

impl<V: SandboxFactory> Pool<V> {
    /// Starts to fill at once. It lives until `close`.
    pub fn open(host: Arc<Host>, source: Arc<V>) -> Arc<Self> {
        let ledger = Ledger::new(source.rules());
        let state = State {
            ledger,
            source,
            waiters: HashMap::new(),
            next_ticket: 0,
            last_failure: None,
            alarm: None,
            memory: Footprint::default(),
            last_request: Instant::now(),
        };
        let pool = Arc::new(Self {
            host,
            state: Mutex::new(state),
            alarm_moved: Arc::default(),
            has_waiters: watch::Sender::new(false),
        });
        pool.host.budget.join(Arc::<Self>::downgrade(&pool));
        let timer = Self::keep_time(Arc::downgrade(&pool), pool.alarm_moved.clone());
        pool.host.spawn(pool.host.closing.clone().run_until_cancelled_owned(timer));
        pool.apply(|_| Event::Tick);
        pool
    }

    pub fn source(&self) -> Arc<V> {
        self.state.lock().source.clone()
    }

    /// Whether a start has lately had to wait for the host's memory.
    pub fn is_short_of_memory(&self) -> bool {
        self.state.lock().memory.is_wanting()
    }

    /// Whether a start is waiting because its org's quota is all in use.
    pub fn is_over_quota(&self) -> bool {
        self.state.lock().memory.refusal() == Some(crate::budget::Refusal::OverQuota)
    }

    pub fn is_full(&self) -> bool {
        let state = self.state.lock();
        state.ledger.is_full(state.memory.refusal().is_none())
    }

    pub fn census(&self) -> Census {
        self.state.lock().ledger.census()
    }

    /// Requests in a sandbox finish there. All others, the waiting ones included, get the new version.
    pub fn switch_to(self: &Arc<Self>, source: Arc<V>) {
        self.apply(|state| {
            state.source = source;
            Event::Revised(state.source.rules())
        });
    }

    /// Refuses all that wait. Requests in a sandbox finish.
    pub fn close(self: &Arc<Self>) {
        self.apply(|_| Event::Closed);
    }

    /// Waits in turn for room in a sandbox. A caller that gives up loses its place and nothing else. `is_retry` is for a
    /// request that has had its turn, but never reached the function.
    pub async fn lease(self: &Arc<Self>, mut is_retry: bool) -> Answer<V> {
        loop {
            let (lease, source) = self.wait_in_line(is_retry).await?;
            match lease.unless_dead() {
                Some(lease) => return Ok((lease, source)),
                None => is_retry = true,
            }
        }
    }

    /// An unused sandbox that is ready now, to keep. The pool makes another.
    pub fn take(self: &Arc<Self>) -> Option<(Arc<Sandbox>, Start, Arc<V>)> {
        loop {
            let mut taken = None;
            self.apply(|state| {
                state.last_request = Instant::now();
                taken = state.ledger.take_unused(state.last_request);
                Event::Tick
            });
            let member = taken?;
            if member.sandbox.is_alive() {
                member.taken.cancel();
                member.sandbox.thaw();
                return Some((
                    member.sandbox.clone(),
                    Start::of(ledger::Found::OnShelf, member.origin),
                    member.source.clone(),
                ));
            }
        }
    }

    async fn wait_in_line(self: &Arc<Self>, is_retry: bool) -> Answer<V> {
        struct Place<'a, V: SandboxFactory>(&'a Arc<Pool<V>>, Option<Ticket>);
        impl<V: SandboxFactory> Drop for Place<'_, V> {
            fn drop(&mut self) {
                if let Some(ticket) = self.1 {
                    self.0.apply(|state| {
                        state.waiters.remove(&ticket);
                        Event::Left(ticket)
                    });
                }
            }
        }
        let (sender, answer) = oneshot::channel();
        let mut place = Place(self, None);
        self.apply(|state| {
            state.next_ticket += 1;
            state.waiters.insert(state.next_ticket, sender);
            state.last_request = Instant::now();
            let ticket = *place.1.insert(state.next_ticket);
            if is_retry { Event::Returned(ticket) } else { Event::Arrived(ticket) }
        });
        let answer = answer.await.unwrap_or(Err(LeaseError::Closed));
        place.1 = None;
        answer
    }

    /// Orders go to sandboxes under the lock, so that they arrive in the order in which they were decided.
    fn apply(self: &Arc<Self>, event: impl FnOnce(&mut State<V>) -> Event<Arc<Member<V>>>) {
        let mut answers = Vec::new();
        let mut state = self.state.lock();
        let event = event(&mut state);
        for action in state.ledger.step(event, Instant::now()) {
            match action {
                Action::Start(_) if self.host.is_closing() => {}
                Action::Start(slot) => drop(self.host.spawn(self.clone().fill(slot, state.source.clone()))),
                Action::Freeze(member) => member.sandbox.freeze(),
                Action::Thaw(member) => member.sandbox.thaw(),
                Action::Retire(member) => member.sandbox.retire(),
                Action::Grant { ticket, slot, sandbox: member, found } => {
                    let seat = Seat { pool: self.clone(), slot, is_single_use: member.source.rules().single_use };
                    let lease = Lease::new(member.sandbox.clone(), Start::of(found, member.origin), Arc::new(seat));
                    answers.push((state.waiters.remove(&ticket), Ok((lease, member.source.clone()))));
                }
                Action::Refuse(ticket, why) => {
                    let error = match why {
                        Refusal::QueueFull => LeaseError::QueueFull,
                        Refusal::StartFailed => {
                            state.last_failure.clone().map_or(LeaseError::Closed, LeaseError::Start)
                        }
                        Refusal::Closed => LeaseError::Closed,
                    };
                    answers.push((state.waiters.remove(&ticket), Err(error)));
                }
            }
        }
        if let Some(deadline) = state.ledger.deadline()
            && state.alarm.is_none_or(|alarm| deadline < alarm)
        {
            state.alarm = Some(deadline);
            self.alarm_moved.notify_one();
        }
        let has_waiters = !state.waiters.is_empty();
        self.has_waiters.send_if_modified(|had| std::mem::replace(had, has_waiters) != has_waiters);
        drop(state);
        // Outside the lock: a lease that nobody takes is dropped, which comes back here.
        for (waiter, answer) in answers {
            let _ = waiter.map(|waiter| waiter.send(answer));
        }
    }

    async fn keep_time(pool: Weak<Self>, alarm_moved: Arc<Notify>) {
        while let Some(alarm) = pool.upgrade().map(|pool| pool.state.lock().alarm) {
            let moved = alarm_moved.notified();
            match alarm {
                None => moved.await,
                Some(alarm) => {
                    if tokio::time::timeout_at(alarm, moved).await.is_err()
                        && let Some(pool) = pool.upgrade()
                    {
                        pool.apply(|state| {
                            state.alarm = None;
                            Event::Tick
                        });
                    }
                }
            }
        }
    }
}

struct Seat<V: SandboxFactory> {
    pool: Arc<Pool<V>>,
    slot: Slot,
    is_single_use: bool,
}

impl<V: SandboxFactory> Holder for Seat<V> {
    fn release(&self, clean: bool) {
        self.pool.apply(|_| Event::Released { slot: self.slot, clean });
    }

    fn wants_proof(&self) -> bool {
        !self.is_single_use
    }

    fn is_in_the_way(&self) -> bool {
        self.pool.state.lock().ledger.is_held_up_by(self.slot)
    }
}

impl<V: SandboxFactory> Drop for Pool<V> {
    fn drop(&mut self) {
        // So that the timer task sees that it is no longer needed.
        self.alarm_moved.notify_one();
    }
}
