//! Keeps one worker's idle connections to other hosts. A connection carries one request at a time, and is used again.

use std::cell::RefCell;
use std::collections::HashMap;
use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use actix_web::error::PayloadError;
use bytes::Bytes;
use hyper::client::conn::http1::{Builder, SendRequest};
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::time::{Instant, timeout};
use tokio_rustls::TlsConnector;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long an idle connection may be used again. This is well short of the other host's keep-alive, so that the host
/// never closes a connection that is about to be used.
const IDLE_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_PER_HOST: usize = 256;
const MAX_RESPONSE_HEADERS: usize = 512;

/// The body of a request to another host.
pub type ForwardBody = Pin<Box<dyn hyper::body::Body<Data = Bytes, Error = PayloadError>>>;
/// An HTTP/1.1 connection to another host.
pub type HostConnection = SendRequest<ForwardBody>;

#[derive(Default)]
pub struct ConnectionPool {
    /// The idle connections by host id. In each list, the most recently used connection is last.
    idle: RefCell<HashMap<String, Vec<IdleConnection>>>,
}

struct IdleConnection {
    connection: HostConnection,
    since: Instant,
}

impl IdleConnection {
    fn is_fresh(&self) -> bool {
        self.since.elapsed() < IDLE_TIMEOUT
    }
}

impl ConnectionPool {
    /// Returns an idle connection to the host, or opens a new one. `look_up_address` is called only for a new one.
    pub async fn take(
        &self,
        tls: &Arc<ClientConfig>,
        node: &str,
        look_up_address: impl FnOnce() -> Option<String>,
    ) -> io::Result<HostConnection> {
        while let Some(mut connection) = self.pop_fresh(node) {
            if connection.ready().await.is_ok() {
                return Ok(connection);
            }
        }
        self.drop_unused_hosts();

        let address = look_up_address().ok_or(io::ErrorKind::NotFound)?;
        timeout(CONNECT_TIMEOUT, connect(tls, node, address)).await?
    }

    /// Keeps a connection for another request. Call this only after both the request and the response have ended. The
    /// connection is closed if the host has enough idle connections already.
    pub fn put_back(&self, node: String, connection: HostConnection) {
        let mut idle = self.idle.borrow_mut();
        let connections = idle.entry(node).or_default();
        if connections.len() < MAX_IDLE_PER_HOST {
            connections.push(IdleConnection { connection, since: Instant::now() });
        }
    }

    /// Removes the host's most recently used connection, and returns it unless it has been idle for too long.
    fn pop_fresh(&self, node: &str) -> Option<HostConnection> {
        let newest = self.idle.borrow_mut().get_mut(node)?.pop()?;
        if newest.is_fresh() { Some(newest.connection) } else { None }
    }

    /// Closes the connections to each host whose newest connection has been idle for too long.
    fn drop_unused_hosts(&self) {
        self.idle.borrow_mut().retain(|_, connections| connections.last().is_some_and(IdleConnection::is_fresh));
    }
}

/// Opens a connection to `address`, where the certificate must be for the host `node`.
async fn connect(tls: &Arc<ClientConfig>, node: &str, address: String) -> io::Result<HostConnection> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    hearth_engine::net::set_timeouts(&(&socket).into())?;

    let server_name = node.to_owned().try_into().map_err(io::Error::other)?;
    let stream = TlsConnector::from(tls.clone()).connect(server_name, socket).await?;

    let handshake = Builder::new().max_headers(MAX_RESPONSE_HEADERS).handshake(TokioIo::new(stream)).await;
    let (connection, driver) = handshake.map_err(io::Error::other)?;
    // This task does the connection's reading and writing, and ends when the connection closes.
    actix_web::rt::spawn(driver.with_upgrades());
    Ok(connection)
}
