//! This crate runs the sandboxes of one host. It starts, saves and destroys them, and lends them to requests.
//!
//! - [`Host`] holds what all sandboxes share, and starts a sandbox from a [`LaunchSpec`].
//! - [`Sandbox`] is the handle to one sandbox. It carries HTTP requests, commands and files.
//! - [`Pool`] keeps a function's sandboxes warm, and gives each request a [`Lease`] on one.
//! - [`MemoryLease`] counts a sandbox that is in no pool against the host's memory.
//!
//! A caller may drop any future of this crate at any point without leaking a sandbox, because the steps that must not
//! be interrupted run in a task that belongs to the sandbox.

mod base_snapshot;
mod budget;
mod core_plan;
mod disk_share;
mod egress;
mod host;
mod host_load;
mod launch;
mod log_sink;
mod memory_lease;
mod pool;
mod sandbox;
mod saved_files;
mod size;
mod snapshot_point;
mod spec;
mod start_command;
mod start_queue;
mod startup;

pub use base_snapshot::{SnapshotImage, SnapshotOutcome};
pub use budget::{Quota, QuotaCharge, QuotaUsage};
pub use egress::{Connections, Egress, OutboundActivity, Roots};
pub use hearth_link::message::{Channel, Program};
pub use host::Host;
pub use launch::BootReason;
pub use log_sink::{LogSink, NullLogSink};
pub use memory_lease::MemoryLease;
pub use pool::{
    Cut, FailureProbe, Lease, LeaseError, Origin, Pool, PoolConfig, PoolCounts, Reply, RunOn, SandboxFactory, StartKind,
};
pub use sandbox::{
    Body, CHANGES, CLIENT_CONTEXT_HEADER, Changes, EndReason, Events, FILES, FailureHint, FileOrFolder, IncomingDelta,
    LogTail, MAX_LAMBDA_BODY, RAW_EVENT_HEADER, SOURCE_IP_HEADER, Sandbox, SendError, TERMINATION_GRACE, Work,
    WorkError,
};
pub use saved_files::SavedFiles;
pub use size::format_size;
pub use snapshot_point::{SnapshotPoint, SnapshotSetting, SnapshotTiming};
pub use spec::{ConnectionSetting, LaunchSpec, Pinned, Protocol, SandboxName};
pub use start_command::StartCommand;
pub use startup::StartError;
