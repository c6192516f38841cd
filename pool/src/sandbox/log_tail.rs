//! This module collects what a sandbox's program prints during one request.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Sandbox;
use super::task::TaskMessage;

/// A position in a sandbox's output.
pub struct LogTail {
    sandbox: Arc<Sandbox>,
    start: u64,
}

impl LogTail {
    /// Returns the position after all that the program has printed so far.
    pub(crate) async fn begin(sandbox: Arc<Sandbox>) -> Self {
        sandbox.flush_log().await;
        Self { start: sandbox.recorder.logged_bytes(), sandbox }
    }

    /// Returns the end of what the program has printed since. That is at most `max_bytes`, and at most 8 KiB.
    pub async fn read(self, max_bytes: usize) -> Vec<u8> {
        self.sandbox.flush_log().await;
        self.sandbox.recorder.tail_since(self.start, max_bytes)
    }
}

impl Sandbox {
    /// Waits briefly until what the program has printed so far is in the log. A paused log is not waited for.
    async fn flush_log(&self) {
        let (flushed, done) = oneshot::channel();
        self.send_to_task(TaskMessage::FlushLog(flushed));
        let _ = done.await;
    }
}
