//! The thread that writes buffered entries to the disk, so that the threads which serve requests never wait for it.

use std::sync::LazyLock;
use std::sync::mpsc::{self, Sender};

use tokio::sync::oneshot;

type Task = Box<dyn FnOnce() + Send>;

/// A log adds a task only when its buffer gets its first entry. So the queue stays short, and the logs take turns.
static QUEUE: LazyLock<Sender<Task>> = LazyLock::new(|| {
    let (queue, tasks) = mpsc::channel::<Task>();
    let run_tasks = move || {
        for task in tasks {
            task();
        }
    };
    if let Err(error) = std::thread::Builder::new().name("log-writer".into()).spawn(run_tasks) {
        tracing::warn!("functions' logs reach the disk only when they are read: {error}");
    }
    queue
});

/// Runs `task` on the writer's thread, after all earlier tasks.
pub(super) fn run_soon(task: impl FnOnce() + Send + 'static) {
    let _ = QUEUE.send(Box::new(task));
}

/// Returns once every entry that has been logged so far is in its file.
pub async fn flush_all() {
    let (done, is_done) = oneshot::channel();
    run_soon(move || _ = done.send(()));
    let _ = is_done.await;
}
