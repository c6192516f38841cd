//! Firecracker processes that are started and jailed ahead of the sandboxes that will need them.

use std::path::PathBuf;

use tokio::sync::{Mutex, mpsc};

use super::monitor::Monitor;
use crate::cgroup::Cgroup;
use crate::{Error, Pulse};

const SPARES: usize = 2;

enum Supply {
    /// Until the first sandbox is wanted.
    Unopened,
    Open(mpsc::Receiver<Monitor>),
    Closed,
}

pub struct Spares {
    sandboxes: PathBuf,
    toolkit: PathBuf,
    parent: Cgroup,
    supply: Mutex<Supply>,
}

impl Spares {
    pub fn new(sandboxes: PathBuf, toolkit: PathBuf, parent: Cgroup) -> Self {
        Self { sandboxes, toolkit, parent, supply: Mutex::new(Supply::Unopened) }
    }

    /// Starts one if none is ready.
    pub async fn take(&self) -> Result<Monitor, Error> {
        while let Some(monitor) = self.next_ready().await {
            if monitor.process.is_some() && Pulse(monitor.process.as_slice().into()).is_alive() {
                return Ok(monitor);
            }
            monitor.clear().await;
        }
        Monitor::start(&self.sandboxes, &self.toolkit, &self.parent).await
    }

    async fn next_ready(&self) -> Option<Monitor> {
        let mut supply = self.supply.lock().await;
        match &mut *supply {
            Supply::Open(ready) if !ready.is_closed() || !ready.is_empty() => return ready.try_recv().ok(),
            Supply::Closed => return None,
            Supply::Open(_) | Supply::Unopened => {}
        }
        let (shelf, ready) = mpsc::channel(SPARES);
        let sandboxes = self.sandboxes.clone();
        let toolkit = self.toolkit.clone();
        let parent = self.parent.clone();
        // A failure ends this until the next sandbox is wanted, whose own start then shows the cause.
        tokio::spawn(async move {
            while let Ok(place) = shelf.reserve().await
                && let Ok(monitor) = Monitor::start(&sandboxes, &toolkit, &parent).await
            {
                place.send(monitor);
            }
        });
        *supply = Supply::Open(ready);
        None
    }

    pub async fn close(&self) {
        if let Supply::Open(mut ready) = std::mem::replace(&mut *self.supply.lock().await, Supply::Closed) {
            ready.close();
            // This also waits for one whose place is reserved.
            while let Some(monitor) = ready.recv().await {
                monitor.clear().await;
            }
        }
    }
}
