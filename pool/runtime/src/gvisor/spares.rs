//! One spare for each of the shapes that were restored last.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::spare::{Shape, Spare};
use crate::Error;
use crate::cgroup::Cgroup;

const MAX_SPARES: usize = 8;
/// So that the sandbox that was just restored has the CPU for its first request.
const DELAY: Duration = Duration::from_millis(100);
/// Spares may not work on this host at all.
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(600);

type Coming = JoinHandle<Option<Spare>>;

pub struct Spares {
    sandboxes: PathBuf,
    toolkit: PathBuf,
    parent: Cgroup,
    /// Oldest first.
    shelf: Mutex<Vec<(Shape, Coming)>>,
    failed_at: Mutex<Option<Instant>>,
    closing: CancellationToken,
    tasks: TaskTracker,
}

impl Spares {
    pub fn new(sandboxes: PathBuf, toolkit: PathBuf, parent: Cgroup) -> Arc<Self> {
        let (shelf, failed_at, closing, tasks) = Default::default();
        Arc::new(Self { sandboxes, toolkit, parent, shelf, failed_at, closing, tasks })
    }

    /// Waits for one that is under way, which is sooner than a start from nothing.
    pub async fn take(&self, shape: Shape) -> Option<Spare> {
        let (_, coming) = self.shelf.lock().extract_if(.., |(other, _)| *other == shape).next()?;
        let spare = coming.await.ok()??;
        if spare.is_alive() {
            return Some(spare);
        }
        self.tasks.spawn(spare.clear());
        None
    }

    pub fn restock(self: &Arc<Self>, shape: Shape) {
        let all = self.clone();
        self.tasks.spawn(async move {
            all.closing.run_until_cancelled(tokio::time::sleep(DELAY)).await;
            let is_paused = all.failed_at.lock().is_some_and(|at| at.elapsed() < PAUSE_AFTER_FAILURE);
            let mut shelf = all.shelf.lock();
            if is_paused || all.closing.is_cancelled() || shelf.iter().any(|(other, _)| *other == shape) {
                return;
            }
            if shelf.len() == MAX_SPARES {
                all.tasks.spawn(discard(shelf.remove(0).1));
            }
            shelf.push((shape, tokio::spawn(all.clone().make(shape))));
        });
    }

    async fn make(self: Arc<Self>, shape: Shape) -> Option<Spare> {
        let spare = Spare::start(&self.sandboxes, &self.toolkit, &self.parent, shape).await;
        spare.inspect_err(|error| self.pause(error)).ok()
    }

    pub fn pause(&self, cause: &Error) {
        let minutes = PAUSE_AFTER_FAILURE.as_secs() / 60;
        tracing::info!("for {minutes} minutes, no sandbox is created ahead, so restores are slower: {cause}");
        *self.failed_at.lock() = Some(Instant::now());
    }

    pub async fn close(&self) {
        self.closing.cancel();
        for (_, coming) in self.shelf.lock().drain(..) {
            self.tasks.spawn(discard(coming));
        }
        self.tasks.close();
        self.tasks.wait().await;
    }
}

async fn discard(coming: Coming) {
    if let Ok(Some(spare)) = coming.await {
        spare.clear().await;
    }
}
