//! This module opens a connection to a program just before its sandbox is paused. The request that resumes the sandbox
//! then need not wait until the program has accepted one.
//!
//! The sandbox's clock runs on during a pause, and a program may time out a connection on which nothing has come. It
//! would do that just as it wakes, when the request is on its way, and nobody could tell whether that request had run.
//! So a ready connection is used only up to an age that the program is known to tolerate. An older one is merely
//! watched. If the program keeps it open, it has shown that it tolerates more.

use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_util::FutureExt;
use hearth_link::message::Request;
use hearth_link::{Link, Stream};
use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::time::{Instant, sleep, timeout};

use super::Sandbox;
use super::http::MAX_IDLE_TIME;
use crate::spec::{ProgramHabits, Protocol};

/// Some servers look for overdue connections only now and then. Node does so at this interval, the longest known. A
/// connection that is still open may therefore have been overdue for this long.
const MAX_SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// How long a program gets to close a probe before a pause. A request that arrives meanwhile waits too.
const PROBE_TIMEOUT_AT_PAUSE: Duration = Duration::from_millis(50);
/// The same after a thaw, when the program may be serving a request, and nothing waits for the probe.
const PROBE_TIMEOUT_AFTER_THAW: Duration = Duration::from_secs(1);
/// How long a program gets to clean up after a probe. What is left at the freeze would delay the next request.
const CLEAN_UP_TIME: Duration = Duration::from_millis(5);
/// How long a program that has woken gets to run its overdue timers, both before a probe and after it.
const TIMER_TIME: Duration = Duration::from_millis(200);

/// A connection that the program has accepted, and on which nothing has been sent.
pub(super) struct ReadyConnection {
    stream: Stream,
    opened_at: Instant,
}

impl ReadyConnection {
    /// Returns false if the program has closed the connection or written to it, as Node writes a 408.
    fn is_untouched(&mut self) -> bool {
        self.stream.read(&mut [0]).now_or_never().is_none()
    }
}

/// For how long a program is known to keep a connection open on which nothing has been sent.
#[derive(Default)]
pub(crate) struct IdleTolerance(Mutex<Duration>);

impl IdleTolerance {
    fn covers(&self, age: Duration) -> bool {
        age < MAX_IDLE_TIME.max(*self.0.lock())
    }

    /// Records whether the program has kept a connection of this age open.
    fn record(&self, age: Duration, was_kept_open: bool) {
        let mut tolerance = self.0.lock();
        if was_kept_open {
            *tolerance = age.saturating_sub(MAX_SWEEP_INTERVAL).max(*tolerance);
        } else if age < *tolerance {
            *tolerance = Duration::ZERO;
        }
    }
}

impl Sandbox {
    /// Freezes a running sandbox, with a connection ready for its next request if its program can take one.
    pub async fn pause(&self) {
        self.close_idle_connections();
        let ready = self.open_ready_connection().await;
        self.freeze();
        *self.ready_connection.lock() = ready;
    }

    async fn open_ready_connection(&self) -> Option<ReadyConnection> {
        let Protocol::Http { port } = self.protocol else { return None };
        // A hand-written accept loop, which closes each connection, might take an empty one for a request.
        if !self.habits.leaves_connections_open.load(Ordering::Relaxed) {
            return None;
        }
        let ready = ReadyConnection { stream: connect(&self.link, port)?, opened_at: Instant::now() };
        // A program that closes a later connection has accepted this one, and is not blocked by it.
        if !closes_probe(&self.link, port, PROBE_TIMEOUT_AT_PAUSE).await {
            return None;
        }
        sleep(CLEAN_UP_TIME).await;
        Some(ready)
    }

    /// Takes the ready connection, if there is one and a request may be sent on it.
    pub(super) fn take_ready_connection(&self) -> Option<Stream> {
        let is_tolerated = |ready: &mut ReadyConnection| self.habits.idle_tolerance.covers(ready.opened_at.elapsed());
        let mut ready = self.ready_connection.lock().take_if(is_tolerated)?;
        ready.is_untouched().then_some(ready.stream)
    }

    /// Call this at each thaw. If no request takes the ready connection, this learns from it, and then closes it.
    pub(super) fn watch_ready_connection(&self) {
        let Protocol::Http { port } = self.protocol else { return };
        let Some(opened_at) = self.ready_connection.lock().as_ref().map(|ready| ready.opened_at) else { return };
        let age = opened_at.elapsed();
        let slot = self.ready_connection.clone();
        let link = self.link.clone();
        let habits = self.habits.clone();
        self.host.spawn(async move {
            sleep(TIMER_TIME).await;
            // After another pause, the slot holds another connection.
            let unused = slot.lock().take_if(|ready| ready.opened_at == opened_at);
            if let Some(unused) = unused {
                learn_from(unused, age, &link, port, &habits).await;
            }
        });
    }
}

/// Records whether the program keeps `unused` open, which was `age` old when the program woke.
async fn learn_from(mut unused: ReadyConnection, age: Duration, link: &Link, port: u16, habits: &ProgramHabits) {
    // A program that is busy or halted runs no timers, so an open connection would prove nothing.
    if closes_probe(link, port, PROBE_TIMEOUT_AFTER_THAW).await {
        sleep(TIMER_TIME).await;
        habits.idle_tolerance.record(age, unused.is_untouched());
    }
}

fn connect(link: &Link, port: u16) -> Option<Stream> {
    link.open(&Request::Connect(port).encode().ok()?).ok()
}

/// Opens a connection that ends with nothing sent, and returns whether the program closes or answers it in time.
async fn closes_probe(link: &Link, port: u16, max_wait: Duration) -> bool {
    let Some(mut probe) = connect(link, port) else { return false };
    let _ = probe.shutdown().await;
    matches!(timeout(max_wait, probe.read(&mut [0])).await, Ok(Ok(_)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the tolerance after connections of these ages, in seconds, were kept open or not.
    fn after(observations: &[(u64, bool)]) -> IdleTolerance {
        let tolerance = IdleTolerance::default();
        for &(seconds, was_kept_open) in observations {
            tolerance.record(Duration::from_secs(seconds), was_kept_open);
        }
        tolerance
    }

    fn whole_seconds_covered(tolerance: &IdleTolerance) -> usize {
        (1..1000).filter(|&seconds| tolerance.covers(Duration::from_secs(seconds) - MAX_IDLE_TIME / 2)).count()
    }

    #[test]
    fn an_unknown_program_is_trusted_only_as_long_as_with_any_idle_connection() {
        assert!(after(&[]).covers(MAX_IDLE_TIME / 2));
        assert!(!after(&[]).covers(MAX_IDLE_TIME));
    }

    #[test]
    fn a_connection_that_was_kept_open_proves_its_age_less_one_sweep() {
        assert_eq!(whole_seconds_covered(&after(&[(29, true)])), 0);
        assert_eq!(whole_seconds_covered(&after(&[(100, true)])), 70);
    }

    #[test]
    fn a_shorter_pause_or_a_close_after_a_longer_one_takes_nothing_away() {
        assert_eq!(whole_seconds_covered(&after(&[(100, true), (40, true), (200, false)])), 70);
    }

    #[test]
    fn a_close_within_the_tolerance_withdraws_it() {
        assert_eq!(whole_seconds_covered(&after(&[(100, true), (40, false)])), 0);
    }
}
