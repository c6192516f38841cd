//! Runs background work, and waits for it when the server stops.

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use crate::error::{Code, Result};

/// The server's background tasks. Clones share one set of tasks.
///
/// They all run on the main runtime, because an HTTP worker's own runtime ends before the server has shut down.
#[derive(Clone)]
pub struct Tasks {
    /// This is cancelled when the server stops, after the host has destroyed its sandboxes.
    pub closing: CancellationToken,
    tracker: TaskTracker,
    main_runtime: Handle,
}

impl Tasks {
    /// Call this on the main runtime.
    pub fn new() -> Self {
        Self { closing: CancellationToken::new(), tracker: TaskTracker::new(), main_runtime: Handle::current() }
    }

    /// Starts `work`. The server does not stop until it has ended.
    pub fn spawn<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> JoinHandle<T> {
        self.tracker.spawn_on(work, &self.main_runtime)
    }

    /// Starts a loop that never ends by itself, and drops it when the server stops.
    pub fn spawn_until_closing(&self, work: impl Future<Output = ()> + Send + 'static) {
        self.spawn(self.closing.clone().run_until_cancelled_owned(Box::pin(work)));
    }

    /// Returns the result of `work`, which runs to its end even if the caller stops waiting. This keeps a client that
    /// disconnects from leaving a change half made.
    pub async fn run_detached<T: Send + 'static>(
        &self,
        work: impl Future<Output = Result<T>> + Send + 'static,
    ) -> Result<T> {
        self.spawn(work).await.unwrap_or_else(|panic| Err(Code::Unavailable.because(panic)))
    }

    /// Drops the endless loops, and waits for all other tasks.
    pub async fn close(&self) {
        self.closing.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// Runs work that blocks on a thread of its own, so that it does not hold up requests.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|error| match error.try_into_panic() {
        Ok(panic) => std::panic::resume_unwind(panic),
        Err(_) => std::panic::resume_unwind(Box::new("the runtime has shut down")),
    })
}
