//! This module defines how a sandbox's outgoing connections are handed to the gateway, which is outside this crate.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use hearth_link::Stream;
use hearth_link::message::Outbound;

/// A function that serves one sandbox's outgoing connections. It is called once for each connection.
pub type ConnectionHandler = Box<dyn Fn(Outbound, Stream) -> BoxFuture<'static, ()> + Send>;

/// The certificates that sandboxes must trust, in addition to those of their template.
pub struct Roots {
    pub pem: String,
    /// A digest of `pem`. A guest that already has this digest is not sent the certificates again.
    pub digest: String,
}

/// A sandbox's way out to the network.
pub trait Egress: Send + Sync {
    fn roots(&self) -> &Roots;

    /// Returns the handler for the sandbox with this id. It is called when the sandbox opens its first connection.
    fn connection_handler(self: Arc<Self>, sandbox: &str) -> ConnectionHandler;
}
