//! The client with which the server calls its own routes, for MCP's tools and for the dashboard.

use std::time::Duration;

use hearth_engine::data_dir::{DataDir, SocketPath};

/// This is shorter than the time after which the server closes an idle connection.
const MAX_IDLE: Duration = Duration::from_secs(2);

/// A client of the control socket. Its requests are forwarded within a cluster like any others.
///
/// Every request must carry its caller's key, because one without a key acts as the operator.
pub struct OwnClient {
    pub http: reqwest::Client,
    _socket: SocketPath,
}

impl OwnClient {
    pub fn new(data_dir: &DataDir) -> anyhow::Result<Self> {
        let socket = data_dir.control_socket()?;
        let builder = hearth_engine::net::client_builder().redirect(reqwest::redirect::Policy::none());
        let http = builder.tls_certs_only([]).pool_idle_timeout(MAX_IDLE).unix_socket(socket.path.clone()).build()?;
        Ok(Self { http, _socket: socket })
    }
}
