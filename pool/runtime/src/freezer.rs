//! Takes a sandbox's processes off the CPU, with the cgroup freezer or, where the host has none, with signals.

use std::io;

use parking_lot::Mutex;
use rustix::process::Pid;

use crate::cgroup::Cgroup;
use crate::{blocking, process_tree};

/// Freezes and thaws one sandbox.
#[derive(Default)]
pub struct Freezer {
    /// The processes that were stopped by a signal. This stays empty where the cgroup freezer is used.
    stopped: Mutex<Vec<Pid>>,
}

impl Freezer {
    /// Returns a freezer for a sandbox that an earlier server may have left frozen, so that a thaw reaches all of its
    /// processes.
    pub fn adopt(cgroup: &Cgroup, roots: &[Pid]) -> io::Result<Self> {
        if cgroup.enforcement().freezer {
            return Ok(Self::default());
        }
        Ok(Self { stopped: Mutex::new(process_tree::list(roots)?) })
    }

    /// Freezes the cgroup or, without a cgroup freezer, stops `roots` and their descendants.
    pub async fn freeze(&self, cgroup: &Cgroup, roots: Vec<Pid>) -> io::Result<()> {
        if cgroup.enforcement().freezer {
            let cgroup = cgroup.clone();
            return blocking(move || cgroup.freeze()).await;
        }
        let stopped = blocking(move || process_tree::stop(&roots)).await?;
        *self.stopped.lock() = stopped;
        Ok(())
    }

    /// Undoes `freeze`. Thawing a sandbox that is not frozen does no harm.
    pub async fn thaw(&self, cgroup: &Cgroup) -> io::Result<()> {
        if cgroup.enforcement().freezer {
            let cgroup = cgroup.clone();
            return blocking(move || cgroup.thaw()).await;
        }
        let mut stopped = self.stopped.lock();
        process_tree::resume(&std::mem::take(&mut *stopped));
        Ok(())
    }
}
