//! This module describes a sandbox that is to be started: what it runs, under which limits, and under which name.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use hearth_link::message::Program;
use hearth_runtime::Limits;
use serde::{Deserialize, Serialize};

use crate::egress::Egress;
use crate::log_sink::LogSink;
use crate::sandbox::IdleTolerance;
use crate::start_command::StartCommand;

/// The path of a layer, toolkit or image. Its files stay on disk for as long as this value is held.
pub type Pinned = Arc<dyn AsRef<Path> + Send + Sync>;

/// Returns the path that `pinned` keeps on disk.
pub(crate) fn path_of(pinned: &Pinned) -> &Path {
    (**pinned).as_ref()
}

/// The setting `connection`, which says how requests reach a pooled sandbox's program.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ConnectionSetting {
    /// A busy connection becomes direct.
    #[default]
    Auto,
    /// Every connection is direct, if the program can take it.
    Direct,
    Relay,
}

/// Everything that is needed to start a sandbox for one version of a function, or for a template.
#[derive(Clone)]
pub struct LaunchSpec {
    pub org: String,
    /// The read-only layers of the root filesystem, from the bottom up.
    pub layers: Vec<Pinned>,
    pub limits: Limits,
    /// The build of the runtime and the guest to use, if it is not the host's own.
    pub toolkit: Option<Pinned>,
    pub program: Program,
    pub protocol: Protocol,
    /// Whether the account `user` may run commands as root.
    pub has_sudo: bool,
    /// What a sandbox with no program starts instead.
    pub start_command: Option<StartCommand>,
    pub connection: ConnectionSetting,
    /// How long the program may take to start listening, and to answer each `warmup` or `after_restore` request.
    pub timeout: Duration,
    /// The paths that get a GET request once the program has started.
    pub warmup: Vec<String>,
    /// The path that gets a POST request in each copy of a snapshot.
    pub after_restore: Option<String>,
    pub logs: Arc<dyn LogSink>,
    /// The way out to the network. With `None`, the sandbox can make no outgoing connection.
    pub egress: Option<Arc<dyn Egress>>,
    /// All sandboxes of this spec share what they learn about the program.
    pub habits: Arc<ProgramHabits>,
}

/// What has been learned about how a program treats its connections.
#[derive(Default)]
pub struct ProgramHabits {
    /// Whether it supports HTTP keep-alive. This is set once it has served two requests on one connection.
    pub(crate) keeps_alive: AtomicBool,
    /// Whether it has been seen to leave a connection open after a response, as a full HTTP/1.1 server does. This is
    /// weaker evidence than `keeps_alive`, but a session whose requests are far apart can give it.
    pub(crate) leaves_connections_open: AtomicBool,
    pub(crate) idle_tolerance: IdleTolerance,
}

/// How requests reach a sandbox's program.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Protocol {
    /// The program keeps running, and serves HTTP on this port.
    Http { port: u16 },
    /// The program is run once for each request.
    Stdio,
    /// The program keeps running, and asks Lambda's Runtime API for events. It is told the function's name and timeout.
    Lambda { name: String, timeout: Duration },
    /// There is no program.
    None,
}

impl Protocol {
    /// Returns whether the program keeps running between requests.
    pub(crate) fn is_long_running(&self) -> bool {
        matches!(self, Self::Http { .. } | Self::Lambda { .. })
    }
}

/// The name of one run of a sandbox. A kept sandbox keeps its id, and gets a higher epoch each time that it is started.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct SandboxName {
    pub id: String,
    pub epoch: u64,
}

impl SandboxName {
    /// Returns a random name for a new sandbox. All ids have the same length, because runsc matches ids by prefix.
    pub fn fresh() -> Self {
        Self { id: format!("sb-{:016x}", rand::random::<u64>()), epoch: 1 }
    }
}
