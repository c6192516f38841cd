//! This module has one HTTP/1.1 connection into a sandbox. It runs over a stream of the link, which the guest joins to
//! a port inside the sandbox.

use std::io;

use hearth_link::{Stream, StreamHandle};
use hyper::Response;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::time::Instant;

use super::body::Body;
use super::driver::Driver;

const MAX_RESPONSE_HEADERS: usize = 500;

/// A response, and its connection if it came over HTTP. Give the connection to `Sandbox::return_connection` once the
/// response's body has been read.
pub(crate) type ResponseAndConnection = (Response<Body>, Option<Connection>);

/// An HTTP client connection to a port inside a sandbox.
pub(crate) struct Connection {
    pub(super) sender: http1::SendRequest<Body>,
    pub(super) driver: Driver,
    stream: StreamHandle,
    /// When the connection was opened, or its last response ended.
    pub(super) last_used: Instant,
    /// Whether the connection may carry another request after the current one.
    pub(super) is_reusable: bool,
}

impl Connection {
    /// Sets up an HTTP client on `stream`. This sends nothing, and does not wait for the guest.
    pub(super) async fn over(stream: Stream) -> io::Result<Self> {
        let handle = stream.handle();
        let mut builder = http1::Builder::new();
        builder.title_case_headers(true).max_headers(MAX_RESPONSE_HEADERS);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        let driver = Driver::new(connection.with_upgrades());
        Ok(Self { sender, driver, stream: handle, last_used: Instant::now(), is_reusable: true })
    }

    /// Closes the sending half, so that the program sees its client leave. The response can still be read. The
    /// connection is not used again.
    pub fn hang_up(&mut self) {
        self.is_reusable = false;
        self.stream.finish();
    }
}
