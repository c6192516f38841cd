//! Takes a sandbox's processes off the CPU: by the cgroup freezer, or else by signals.

use std::io;

use parking_lot::Mutex;
use rustix::process::Pid;

use crate::cgroup::Cgroup;
use crate::{blocking, process};

/// Holds what signals have frozen.
#[derive(Default)]
pub struct Freezer(Mutex<Vec<Pid>>);

impl Freezer {
    /// For a sandbox that an earlier server may have left frozen.
    pub fn adopt(cgroup: &Cgroup, roots: &[Pid]) -> io::Result<Self> {
        Ok(Self(if cgroup.enforcement().freezer { Vec::new() } else { process::trees(roots)? }.into()))
    }

    pub async fn set(&self, frozen: bool, cgroup: &Cgroup, roots: Vec<Pid>) -> io::Result<()> {
        if cgroup.enforcement().freezer {
            let cgroup = cgroup.clone();
            return blocking(move || cgroup.set_frozen(frozen)).await;
        }
        if frozen {
            let stopped = blocking(move || process::stop_trees(&roots)).await?;
            *self.0.lock() = stopped;
        } else {
            process::continue_trees(&std::mem::take(&mut *self.0.lock()));
        }
        Ok(())
    }
}
