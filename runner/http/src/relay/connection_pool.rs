//! One worker's connections to other hosts. Each carries one exchange at a time, and is used again.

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

const CONNECT_DEADLINE: Duration = Duration::from_secs(3);
/// Well short of the other end's keep-alive, so that it never closes one that is about to be used.
const IDLE_FOR: Duration = Duration::from_secs(30);
/// To each host.
const MAX_IDLE: usize = 256;
const MAX_HEADERS: usize = 512;

pub type Body = Pin<Box<dyn hyper::body::Body<Data = Bytes, Error = PayloadError>>>;
pub type Line = SendRequest<Body>;

#[derive(Default)]
pub struct ConnectionPool(RefCell<HashMap<String, Vec<(Line, Instant)>>>);

impl ConnectionPool {
    /// `address` is looked up only for a new connection.
    pub async fn take(
        &self,
        tls: &Arc<ClientConfig>,
        node: &str,
        address: impl FnOnce() -> Option<String>,
    ) -> io::Result<Line> {
        while let Some((mut line, _)) = self.pop(node).filter(|(_, since)| since.elapsed() < IDLE_FOR) {
            if line.ready().await.is_ok() {
                return Ok(line);
            }
        }
        self.0.borrow_mut().retain(|_, idle| idle.last().is_some_and(|(_, since)| since.elapsed() < IDLE_FOR));
        let connect = async {
            let socket = TcpStream::connect(address().ok_or(io::ErrorKind::NotFound)?).await?;
            socket.set_nodelay(true)?;
            hearth_engine::net::set_timeouts(&(&socket).into())?;
            let name = node.to_owned().try_into().map_err(io::Error::other)?;
            let stream = TlsConnector::from(tls.clone()).connect(name, socket).await?;
            let opened = Builder::new().max_headers(MAX_HEADERS).handshake(TokioIo::new(stream)).await;
            let (line, connection) = opened.map_err(io::Error::other)?;
            actix_web::rt::spawn(connection.with_upgrades());
            Ok(line)
        };
        timeout(CONNECT_DEADLINE, connect).await?
    }

    fn pop(&self, node: &str) -> Option<(Line, Instant)> {
        self.0.borrow_mut().get_mut(node)?.pop()
    }

    /// Once both the request and the response are over.
    pub fn put_back(&self, node: String, line: Line) {
        let mut all = self.0.borrow_mut();
        let idle = all.entry(node).or_default();
        if idle.len() < MAX_IDLE {
            idle.push((line, Instant::now()));
        }
    }
}
