//! Sets up the server's own sockets and HTTP clients, so that no wait on the network is without a bound.

use std::net::TcpListener;
use std::time::Duration;

use anyhow::Context;
use socket2::{SockRef, TcpKeepalive};

use crate::failpoint::hurried;

/// How long an idle connection is kept open, and how often TCP probes a silent one.
pub const KEEP_ALIVE: Duration = Duration::from_secs(75);
/// How long a peer may have vanished, or take none of what is sent, before its connection is dropped.
const PEER_DEADLINE: Duration = Duration::from_secs(300);
/// Without this limit the kernel buffers megabytes for a slow caller, whose progress then shows only in such steps.
const MAX_UNSENT_BYTES: u32 = 128 << 10;
/// The standard library's backlog is too short for a burst of connections.
const LISTEN_BACKLOG: i32 = 4096;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);

/// Makes the kernel drop a connection whose peer has vanished or has stopped reading.
pub fn set_timeouts(socket: &SockRef<'_>) -> std::io::Result<()> {
    let probe_every = hurried(KEEP_ALIVE);
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(probe_every).with_interval(probe_every))?;
    socket.set_tcp_user_timeout(Some(hurried(PEER_DEADLINE)))?;
    socket.set_tcp_notsent_lowat(MAX_UNSENT_BYTES)
}

/// Listens on `address`. If that fails, the error tells the user to change `setting`.
pub fn bind(address: &str, setting: &str) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; give another HOST:PORT with {setting}"))?;
    // Accepted connections inherit the listener's options.
    let socket = SockRef::from(&listener);
    set_timeouts(&socket)?;
    socket.listen(LISTEN_BACKLOG)?;
    Ok(listener)
}

/// Returns the starting point for every HTTP client that Hearth uses for itself.
pub fn client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .connect_timeout(CONNECT_TIMEOUT)
        .user_agent(concat!("hearth/", env!("CARGO_PKG_VERSION")))
}
