//! What a sandbox sends out. The link that a stream comes on is all the proof of whose it is.

use std::io;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use hearth_link::message::{self, Outbound, Request};
use hearth_link::{Link, Stream};
use tokio::io::AsyncWriteExt;
use tokio::task::JoinSet;

/// Serves one connection of one sandbox.
pub type Carrier = Box<dyn Fn(Outbound, Stream) -> BoxFuture<'static, ()> + Send>;

/// The certificates that sandboxes are to trust, beside their template's.
pub struct Roots {
    pub pem: String,
    pub digest: String,
}

pub trait Egress: Send + Sync {
    fn roots(&self) -> &Roots;

    /// Called at a sandbox's first connection.
    fn carrier(self: Arc<Self>, sandbox: &str) -> Carrier;
}

/// Returns when the link is closed, and that ends every connection.
pub(super) async fn carry_all(egress: Arc<dyn Egress>, sandbox: String, link: Link) {
    let mut carrier = None;
    let mut connections = JoinSet::new();
    while let Some((stream, purpose)) = link.accept().await {
        while connections.try_join_next().is_some() {}
        if let Ok(outbound) = Outbound::decode(&purpose) {
            connections.spawn(carrier.get_or_insert_with(|| egress.clone().carrier(&sandbox))(outbound, stream));
        }
    }
}

pub(super) async fn send_roots(link: &Link, roots: &Roots) -> io::Result<()> {
    let mut stream = link.open(&Request::Trust { digest: roots.digest.clone() }.encode()?)?;
    stream.write_all(roots.pem.as_bytes()).await?;
    stream.shutdown().await?;
    message::read(&mut stream).await
}
