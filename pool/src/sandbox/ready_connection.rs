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
use crate::spec::Protocol;

/// Some servers look for overdue connections only now and then. Node does so at this interval, the longest known. A
/// connection that is still open may therefore have been overdue for this long.
const MAX_SWEEP_INTERVAL: Duration = Duration::from_secs(30);
/// How long a program that is not busy gets to close a connection that has ended. A pause may wait this long.
const PROMPT_CLOSE_TIMEOUT: Duration = Duration::from_millis(50);
/// The same for a program that may be serving a request.
const SLOW_CLOSE_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a program gets to clean up after it has closed a connection. What is left at the freeze would delay the next
/// request.
const CLEAN_UP_TIME: Duration = Duration::from_millis(5);
/// How long a program that is running gets to act on its overdue timers.
const OVERDUE_TIMERS_WAIT: Duration = Duration::from_millis(200);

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

    /// Records that the program has kept a connection of this age open.
    fn record_kept_open(&self, age: Duration) {
        let mut tolerance = self.0.lock();
        *tolerance = age.saturating_sub(MAX_SWEEP_INTERVAL).max(*tolerance);
    }

    /// Forgets what was learned, because the program has given up on a connection that it should have tolerated.
    pub(super) fn withdraw(&self) {
        *self.0.lock() = Duration::ZERO;
    }
}

impl Sandbox {
    /// Works like [`Self::freeze`], but first opens a ready connection if the program can take one. The sandbox must be
    /// running.
    pub async fn pause(&self) {
        self.note_if_left_open();
        self.close_unused_connections();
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
        // A program that closes a later connection has had the time to accept this one, and is not blocked by it.
        if !is_closed_in_reply(connect(&self.link, port)?, PROMPT_CLOSE_TIMEOUT).await {
            return None;
        }
        sleep(CLEAN_UP_TIME).await;
        Some(ready)
    }

    /// Takes the ready connection, if there is one and a request may be sent on it.
    pub(super) fn take_ready_connection(&self) -> Option<Stream> {
        let is_tolerated = |ready: &mut ReadyConnection| self.habits.idle_tolerance.covers(ready.opened_at.elapsed());
        let mut ready = self.ready_connection.lock().take_if(is_tolerated)?;
        if !ready.is_untouched() {
            self.habits.idle_tolerance.withdraw();
            return None;
        }
        Some(ready.stream)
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
            sleep(OVERDUE_TIMERS_WAIT).await;
            // After another pause, the slot holds another connection.
            let unused = slot.lock().take_if(|ready| ready.opened_at == opened_at);
            if let Some(unused) = unused
                && is_kept_open(unused, &link, port).await
            {
                habits.idle_tolerance.record_kept_open(age);
            }
        });
    }
}

/// Returns whether a program that has just woken keeps `unused` open. One that is busy or halted runs no timers, so it
/// must also show that it is responsive.
async fn is_kept_open(mut unused: ReadyConnection, link: &Link, port: u16) -> bool {
    let Some(other) = connect(link, port) else { return false };
    if !is_closed_in_reply(other, SLOW_CLOSE_TIMEOUT).await {
        return false;
    }
    sleep(OVERDUE_TIMERS_WAIT).await;
    // Another worker may have closed the other connection, so the one that holds this connection must respond too.
    unused.is_untouched() && is_closed_in_reply(unused.stream, PROMPT_CLOSE_TIMEOUT).await
}

fn connect(link: &Link, port: u16) -> Option<Stream> {
    link.open(&Request::Connect(port).encode().ok()?).ok()
}

/// Ends a connection with nothing sent, and returns whether the program does the same within `max_wait`.
async fn is_closed_in_reply(mut stream: Stream, max_wait: Duration) -> bool {
    let _ = stream.shutdown().await;
    matches!(timeout(max_wait, stream.read(&mut [0])).await, Ok(Ok(0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the tolerance after connections of these ages, in seconds, were kept open.
    fn after(ages: &[u64]) -> IdleTolerance {
        let tolerance = IdleTolerance::default();
        for &seconds in ages {
            tolerance.record_kept_open(Duration::from_secs(seconds));
        }
        tolerance
    }

    #[test]
    fn a_short_pause_proves_no_more_than_holds_for_any_idle_connection() {
        assert!(after(&[29]).covers(MAX_IDLE_TIME / 2));
        assert!(!after(&[29]).covers(MAX_IDLE_TIME));
    }

    #[test]
    fn the_longest_pause_proves_its_length_less_one_sweep() {
        assert!(after(&[100, 40]).covers(Duration::from_secs(69)));
        assert!(!after(&[100, 40]).covers(Duration::from_secs(70)));
    }
}
