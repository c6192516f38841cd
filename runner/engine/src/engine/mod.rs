//! The running server as one value, which the HTTP layer calls.

mod fill_cache;
mod follow;
mod gauges;
mod hosts;
mod operations;
mod start;
mod stop;
mod templates;

use std::sync::Arc;

use hearth_pool::Pinned;
use prometheus::Registry;

pub use self::hosts::{NodeSummary, unenforced_limits};
pub use self::operations::OrgUsage;
use crate::audit::AuditLog;
use crate::builds::Builds;
use crate::data_dir::SocketPath;
use crate::functions::Functions;
use crate::history::History;
use crate::invoke::Invoker;
use crate::keys::Keys;
use crate::orgs::Orgs;
use crate::sandboxes::Sandboxes;
use crate::secrets::Secrets;
use crate::services::Services;
use crate::telemetry::logs::LogReader;
use crate::telemetry::metrics::HostMetrics;
use crate::triggers::Triggers;

/// A started server, without its listeners.
///
/// An operation that concerns one part is a method of that part, as in `engine.functions.get(..)`. An operation that
/// spans several parts is a method of the engine. The database, the store and the host are not reachable from outside.
pub struct Engine {
    pub functions: Arc<Functions>,
    pub sandboxes: Arc<Sandboxes>,
    pub triggers: Arc<Triggers>,
    pub builds: Arc<Builds>,
    pub orgs: Arc<Orgs>,
    pub secrets: Arc<Secrets>,
    pub keys: Keys,
    pub audit: AuditLog,
    pub history: History,
    pub log_reader: LogReader,
    invoker: Arc<Invoker>,
    services: Arc<Services>,
    registry: Registry,
    host_metrics: HostMetrics,
    /// The TLS settings with which this host calls the other hosts of its cluster.
    host_tls: Option<Arc<rustls::ClientConfig>>,
    /// Holding this keeps the runtime's programs on the disk.
    _toolkit: Pinned,
    /// Holding this keeps the gateway's path to the front door valid.
    _internal_socket: SocketPath,
}
