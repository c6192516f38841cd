//! This module keeps the connections that are kept alive from shutting out a new one.
//!
//! Some programs serve one connection at a time, as Python's `HTTPServer` does, or only a few. Such a program accepts no
//! other until the host closes one. The host cannot tell that from a slow handler. So for as long as a new connection
//! has had no response, it now and then closes another. That costs any other program only a few new connections.

use std::convert::Infallible;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::Sandbox;

/// A sandbox closes at most one connection in this time, however many requests wait.
const CLOSE_INTERVAL: Duration = Duration::from_millis(100);

/// What one sandbox remembers about the connections that it closes for the sake of new ones.
#[derive(Default)]
pub(super) struct Crowding {
    last_close_at: Mutex<Option<Instant>>,
    /// Whether the next connection to finish a response is closed, because none was idle.
    closes_next: AtomicBool,
}

impl Crowding {
    /// Returns whether a connection that has just finished a response must be closed.
    pub fn take_pending_close(&self) -> bool {
        self.closes_next.swap(false, Ordering::Relaxed)
    }
}

impl Sandbox {
    /// Waits for the first response on a new connection, and meanwhile closes other connections one by one.
    pub(super) async fn await_first_response<T>(&self, response: impl Future<Output = T>) -> T {
        let outcome = tokio::select! {
            biased;
            outcome = response => outcome,
            never = self.close_connections_one_by_one() => match never {},
        };
        // Otherwise a slow request would have its own connection closed. Any other request that waits asks again.
        self.crowding.take_pending_close();
        outcome
    }

    async fn close_connections_one_by_one(&self) -> Infallible {
        loop {
            sleep(CLOSE_INTERVAL).await;
            self.close_one_connection_if_due();
        }
    }

    fn close_one_connection_if_due(&self) {
        let mut last_close_at = self.crowding.last_close_at.lock();
        if last_close_at.is_some_and(|at| at.elapsed() < CLOSE_INTERVAL) {
            return;
        }
        *last_close_at = Some(Instant::now());

        let mut idle = self.idle_connections.lock();
        if idle.is_empty() {
            self.crowding.closes_next.store(true, Ordering::Relaxed);
        } else {
            idle.remove(0);
        }
    }
}
