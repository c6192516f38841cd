//! Defines the values with which a caller sets up a runtime and describes a sandbox.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The name of the EROFS image in each layer's folder. Only a runtime whose guests have their own kernel uses it.
pub const LAYER_IMAGE: &str = "layer.erofs";

/// What a runtime needs in order to start.
pub struct Options {
    /// A folder with the runtime's programs and the guest, on the same filesystem as `sandboxes`.
    pub toolkit: PathBuf,
    /// A digest of the toolkit's contents.
    pub build: String,
    /// The absolute path of the folder for sandboxes. The runtime owns everything in this folder.
    pub sandboxes: PathBuf,
    /// The cgroup beneath which sandboxes get theirs, by its path in the hierarchy. The default is the server's own.
    pub cgroup: Option<PathBuf>,
}

/// Says which sandbox this is and whom it belongs to. The runtime stores this in the sandbox's folder, so that the next
/// server can identify the sandbox after a crash.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Identity {
    pub id: String,
    pub org: String,
    /// The node that runs the sandbox.
    pub owner: String,
    pub epoch: u64,
}

/// The resources that a sandbox may use.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    pub cpus: f64,
    pub disk_bytes: u64,
}

/// Describes a sandbox to boot or restore. A restore needs the layers that its image was booted with, and limits in
/// which [`crate::Runtime::conflicting_limit`] finds no conflict.
#[derive(Debug, Clone)]
pub struct Spec {
    pub identity: Identity,
    /// The read-only layers of the root filesystem, from the bottom up.
    pub layers: Vec<PathBuf>,
    pub limits: Limits,
    /// A toolkit to use in place of the runtime's own, for an image that was taken with another build.
    pub toolkit: Option<PathBuf>,
    /// The version of the guest that is in the image, or of the guest that is to boot.
    pub guest_version: u16,
    /// What a gVisor sandbox may use beyond its `memory`, until [`crate::Instance::stall_at`] sets another limit.
    pub headroom_bytes: u64,
}
