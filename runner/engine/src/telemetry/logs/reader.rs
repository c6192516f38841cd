//! Reads logs on threads that may block, and shares those threads fairly between orgs.

use std::io;
use std::sync::Arc;

use hearth_fair::{FairSemaphore, Share};

use super::entry::{Entry, Page, Position};
use super::log::Log;

/// Each read takes a thread, and may hold a whole log in memory.
const MAX_READS: usize = 8;

pub struct LogReader {
    pub(super) threads: FairSemaphore,
}

impl LogReader {
    pub(crate) fn new() -> Self {
        Self { threads: FairSemaphore::new(MAX_READS, Share::Half) }
    }

    /// Returns up to `limit` entries at `position` that are `wanted`.
    pub async fn read(
        &self,
        org: &str,
        log: Arc<Log>,
        position: Position,
        limit: usize,
        wanted: impl Fn(&Entry) -> bool + Send + 'static,
    ) -> io::Result<Page> {
        let permit = self.threads.acquire(org).await;
        crate::blocking(move || {
            // The thread keeps the permit, because it reads on even if the caller leaves.
            let _permit = permit;
            log.read(position, limit, wanted)
        })
        .await
    }
}
