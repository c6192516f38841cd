//! The sandboxes of one host: how one is started, captured and ended, and the warm pools that lend them to requests.
//!
//! Every future here may be dropped at any point. Slow steps run in the task that owns the sandbox.

mod base_snapshot;
mod budget;
mod disk_share;
mod host;
mod launch;
mod pool;
mod quota;
mod resident;
mod sandbox;
mod snapshot_point;
mod starts;

pub use base_snapshot::{Baked, BaseImage};
pub use hearth_link::message::{Channel, Program};
pub use host::{Host, Pinned};
pub use launch::{Blueprint, Name, Origin, Protocol, StartError};
pub use pool::{Census, Inquiry, Lease, LeaseError, Pool, Reply, Rules, SandboxFactory, Start};
pub use quota::{Claim, Held, Quota};
pub use resident::MemoryLease;
pub use sandbox::{
    Body, Carrier, Changes, Egress, End, Events, FILES, Found, Hint, LogSink, MAX_LAMBDA_BODY, Roots, Sandbox,
    SendError, Unheard, WorkError, format_size,
};
pub use snapshot_point::{SnapshotPoint, SnapshotSetting, Taken};
