//! This module passes a sandbox's outgoing connections to its [`Egress`], and gives the guest the certificates to
//! trust.
//!
//! A connection needs no credentials, because the link on which it arrives shows which sandbox it comes from.

use std::io;
use std::sync::{Arc, OnceLock};

use hearth_link::Link;
use hearth_link::message::{self, Outbound, Request};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

use crate::egress::{Connections, Egress, Roots};

/// The server of a sandbox's connections, once the sandbox has opened one.
pub(super) type SharedConnections = Arc<OnceLock<Box<dyn Connections>>>;

/// Serves each stream that the guest opens. Returns when the link is closed, which also aborts every open connection.
pub(super) async fn serve_connections(egress: Arc<dyn Egress>, sandbox: String, link: Link, server: SharedConnections) {
    let mut connections = JoinSet::new();
    while let Some((stream, purpose)) = link.accept().await {
        // The set keeps each finished task until it is joined.
        while connections.try_join_next().is_some() {}

        let Ok(outbound) = Outbound::decode(&purpose) else { continue };
        let server = server.get_or_init(|| egress.clone().connections_of(&sandbox));
        connections.spawn(server.serve(outbound, stream));
    }
}

/// Sends the certificates to the guest, and waits until it has installed them.
pub(super) async fn send_roots(link: &Link, roots: &Roots) -> io::Result<()> {
    let mut stream = link.open(&Request::Trust { digest: roots.digest.clone() }.encode()?)?;
    stream.write_all(roots.pem.as_bytes()).await?;
    stream.shutdown().await?;
    message::read(&mut stream).await
}
