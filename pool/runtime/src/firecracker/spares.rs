//! Starts and jails a few Firecracker processes ahead of need, so that a new sandbox does not have to wait for one.

use std::path::PathBuf;

use tokio::sync::{Mutex, mpsc};

use super::vmm::Vmm;
use crate::Error;
use crate::cgroup::Cgroup;

const SPARE_COUNT: usize = 2;

/// The state of the task that starts spares.
enum Supply {
    /// No sandbox has been asked for yet, so no task runs.
    NotStarted,
    /// The task sends spares to this channel, and closes it if a spare fails to start.
    Started(mpsc::Receiver<Vmm>),
    /// The runtime has closed, and no more spares are started.
    Closed,
}

/// Hands out Firecracker processes that have no guest yet.
pub struct SpareVmms {
    sandboxes: PathBuf,
    toolkit: PathBuf,
    parent_cgroup: Cgroup,
    supply: Mutex<Supply>,
}

impl SpareVmms {
    pub fn new(sandboxes: PathBuf, toolkit: PathBuf, parent_cgroup: Cgroup) -> Self {
        Self { sandboxes, toolkit, parent_cgroup, supply: Mutex::new(Supply::NotStarted) }
    }

    /// Returns a live spare, or starts a new process if no spare is ready.
    pub async fn take(&self) -> Result<Vmm, Error> {
        while let Some(vmm) = self.next_ready().await {
            if vmm.process.is_some() && vmm.liveness().is_alive() {
                return Ok(vmm);
            }
            vmm.discard().await;
        }
        Vmm::start(&self.sandboxes, &self.toolkit, &self.parent_cgroup).await
    }

    /// Returns a spare if one is ready. Starts the refill task if that task is not running and has left no spare.
    async fn next_ready(&self) -> Option<Vmm> {
        let mut supply = self.supply.lock().await;
        match &mut *supply {
            Supply::Closed => None,
            Supply::Started(ready) if !ready.is_closed() || !ready.is_empty() => ready.try_recv().ok(),
            Supply::Started(_) | Supply::NotStarted => {
                *supply = Supply::Started(self.spawn_refill_task());
                None
            }
        }
    }

    /// Spawns a task that keeps the returned channel full of spares.
    ///
    /// The task ends silently at its first failure. The next sandbox then starts a process of its own, which reports
    /// the cause.
    fn spawn_refill_task(&self) -> mpsc::Receiver<Vmm> {
        let (sender, receiver) = mpsc::channel(SPARE_COUNT);
        let sandboxes = self.sandboxes.clone();
        let toolkit = self.toolkit.clone();
        let parent_cgroup = self.parent_cgroup.clone();
        tokio::spawn(async move {
            while let Ok(permit) = sender.reserve().await
                && let Ok(vmm) = Vmm::start(&sandboxes, &toolkit, &parent_cgroup).await
            {
                permit.send(vmm);
            }
        });
        receiver
    }

    /// Destroys all spares, and starts no more.
    pub async fn close(&self) {
        let mut supply = self.supply.lock().await;
        let Supply::Started(mut ready) = std::mem::replace(&mut *supply, Supply::Closed) else { return };
        ready.close();
        // This also waits for a spare that is still starting, because the task holds a permit of the channel for it.
        while let Some(vmm) = ready.recv().await {
            vmm.discard().await;
        }
    }
}
