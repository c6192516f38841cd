//! This module defines how a sandbox's outgoing connections are handed to the gateway, which is outside this crate.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use hearth_link::Stream;
use hearth_link::message::Outbound;

/// The server of one sandbox's outgoing connections.
pub trait Connections: Send + Sync {
    /// Serves one connection to its end.
    fn serve(&self, outbound: Outbound, stream: Stream) -> BoxFuture<'static, ()>;

    fn activity(&self) -> OutboundActivity;
}

/// The state of a sandbox's outgoing requests at one moment.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct OutboundActivity {
    pub has_request_in_flight: bool,
    /// A number that changes whenever a request begins or gets more of its answer.
    pub progress: u64,
}

/// The certificates that sandboxes must trust, in addition to those of their template.
pub struct Roots {
    pub pem: String,
    /// A digest of `pem`. A guest that already has this digest is not sent the certificates again.
    pub digest: String,
}

/// A sandbox's way out to the network.
pub trait Egress: Send + Sync {
    fn roots(&self) -> &Roots;

    /// Returns the server for the sandbox with this id. It is called when the sandbox opens its first connection.
    fn connections_of(self: Arc<Self>, sandbox: &str) -> Box<dyn Connections>;
}
