//! The thread that writes buffered lines to the disk, so that the threads that serve requests never wait for it.

use std::sync::mpsc::{
    Sender, {self},
};
use std::sync::{Arc, LazyLock};

use tokio::sync::oneshot;

use super::Log;

enum Task {
    Flush(Arc<Log>),
    /// Is answered once all earlier tasks are done.
    Confirm(oneshot::Sender<()>),
}

/// A log is added only when its buffer gets its first line, so the queue is short and the logs take turns.
static QUEUE: LazyLock<Sender<Task>> = LazyLock::new(|| {
    let (queue, tasks) = mpsc::channel();
    let work = move || {
        for task in tasks {
            match task {
                Task::Flush(log) => drop(log.flushed()),
                Task::Confirm(done) => drop(done.send(())),
            }
        }
    };
    if let Err(error) = std::thread::Builder::new().name("log-writer".into()).spawn(work) {
        tracing::warn!("functions' logs reach the disk only when they are read: {error}");
    }
    queue
});

pub(super) fn flush_soon(log: Arc<Log>) {
    let _ = QUEUE.send(Task::Flush(log));
}

/// Returns once every line that has been logged so far is in its file.
pub async fn flush_all() {
    let (done, confirmation) = oneshot::channel();
    let _ = QUEUE.send(Task::Confirm(done));
    let _ = confirmation.await;
}
