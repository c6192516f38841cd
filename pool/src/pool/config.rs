//! This module has the settings of a pool, and the counts that a pool reports.

use std::time::Duration;

use serde::Serialize;

/// The sizes and limits of one pool.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct PoolConfig {
    /// The least number of unused sandboxes to keep ready. With 0, no sandbox is started ahead of a request.
    pub warm: usize,
    /// The most sandboxes at once, including those that are being started or destroyed. As many again may linger
    /// after their last requests.
    pub max: usize,
    /// The most requests that may wait, beyond those for which a sandbox can still be started.
    pub queue: usize,
    /// The most requests that one sandbox serves at once. It is at least 1.
    pub concurrency: usize,
    /// Whether each sandbox is destroyed after one request.
    pub single_use: bool,
    /// How long a used sandbox runs after its last request or work.
    pub linger: Duration,
    /// The longest that its own work keeps a sandbox running after its last request.
    pub background: Duration,
}

/// How many sandboxes and waiting requests a pool has at one moment.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize)]
pub struct PoolCounts {
    /// The sandboxes that are unused and ready.
    pub warm: usize,
    /// The sandboxes that are serving a request.
    pub busy: usize,
    /// All sandboxes, including those that linger, and those that are being started or destroyed.
    pub live: usize,
    /// The requests that are waiting for a sandbox.
    pub queued: usize,
}
