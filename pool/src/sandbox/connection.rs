//! This module has one HTTP/1.1 connection into a sandbox. It is either direct, or runs over a stream of the link, which
//! the guest relays to a port inside the sandbox.

use std::io;

use hearth_link::{Stream, StreamHandle};
use hyper::Response;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Handle;
use tokio::time::Instant;

use super::body::Body;
use super::direct_stream::DirectStream;
use super::driver::Driver;

const MAX_RESPONSE_HEADERS: usize = 500;

/// A response, and its connection if it came over HTTP. Give the connection to `Sandbox::return_connection` once the
/// response's body has been read.
pub(crate) type ResponseAndConnection = (Response<Body>, Option<Connection>);

/// An HTTP client connection to a port inside a sandbox.
pub(crate) struct Connection {
    pub(super) sender: http1::SendRequest<Body>,
    pub(super) driver: Driver,
    transport: Transport,
    /// How many responses have been read to their end.
    pub(super) request_count: u32,
    /// When the connection was opened, or its last response ended.
    pub(super) last_used: Instant,
    /// Whether the connection may carry another request after the current one.
    pub(super) is_reusable: bool,
}

enum Transport {
    Relayed(StreamHandle),
    Direct(DirectStream),
}

impl Connection {
    /// Sets up an HTTP client on `stream`. This sends nothing, and does not wait for the guest.
    pub(super) async fn relayed(stream: Stream) -> io::Result<Self> {
        Self::over(Transport::Relayed(stream.handle()), stream).await
    }

    pub(super) async fn direct(stream: DirectStream) -> io::Result<Self> {
        Self::over(Transport::Direct(stream.clone()), stream).await
    }

    async fn over(
        transport: Transport,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    ) -> io::Result<Self> {
        let mut builder = http1::Builder::new();
        builder.title_case_headers(true).max_headers(MAX_RESPONSE_HEADERS);
        let (sender, connection) = builder.handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
        let driver = Driver::new(connection.with_upgrades());
        Ok(Self { sender, driver, transport, request_count: 0, last_used: Instant::now(), is_reusable: true })
    }

    pub(super) fn is_direct(&self) -> bool {
        matches!(self.transport, Transport::Direct(_))
    }

    /// Returns whether this is a direct connection that was last used on `runtime`.
    pub(super) fn is_on(&self, runtime: &Handle) -> bool {
        matches!(&self.transport, Transport::Direct(stream) if stream.is_on(runtime))
    }

    /// Prepares an idle connection for a request of a task on `runtime`.
    pub(super) fn reuse_on(&self, runtime: &Handle) {
        if let Transport::Direct(stream) = &self.transport {
            stream.reuse_on(runtime);
        }
    }

    /// Closes the sending half, so that the program sees its client leave. The response can still be read. The
    /// connection is not used again.
    pub fn hang_up(&mut self) {
        self.is_reusable = false;
        match &self.transport {
            Transport::Relayed(stream) => stream.finish(),
            Transport::Direct(stream) => stream.finish(),
        }
    }
}
