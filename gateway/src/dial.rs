//! Opens the TCP connection for an admitted [`Route`], directly or through the operator's upstream proxy.

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::time::Duration;

use futures_util::future::select_ok;
use socket2::{SockRef, TcpKeepalive};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};

use crate::address::{self, AddressClass};
use crate::gateway::SandboxGateway;
use crate::refusal::Refusal;
use crate::route::Route;
use crate::settings::UpstreamProxy;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(15);
/// The delay before the next address is tried. The earlier attempts carry on meanwhile.
const NEXT_ATTEMPT_DELAY: Duration = Duration::from_millis(250);
const TCP_KEEPALIVE: Duration = Duration::from_secs(60);
const MAX_PROXY_HEAD_BYTES: usize = 16 << 10;
/// The position of the status code in a line such as `HTTP/1.1 200 OK`.
const STATUS_CODE_BYTES: Range<usize> = 9..12;

impl SandboxGateway {
    /// Connects to a route's destination.
    pub(crate) async fn connect(&self, route: &Route) -> Result<TcpStream, Refusal> {
        let connected = match timeout(CONNECT_TIMEOUT, self.connect_without_timeout(route)).await {
            Ok(connected) => connected,
            Err(_) => Err(io::Error::other(format!("no answer within {} s", CONNECT_TIMEOUT.as_secs()))),
        };
        connected.map_err(|error| Refusal::upstream_failed(format!("cannot connect to {}: {error}", route.destination)))
    }

    async fn connect_without_timeout(&self, route: &Route) -> io::Result<TcpStream> {
        let settings = &self.shared.settings;
        // Destinations in `gateway.hosts`, and private addresses, are never sent to the proxy.
        let proxy = match &settings.upstream_proxy {
            Some(proxy) if !settings.hosts.contains_key(&route.destination) => Some(proxy),
            _ => None,
        };
        if let Some(proxy) = proxy
            && route.is_resolved_by_proxy()
        {
            return self.open_proxy_tunnel(proxy, route.destination.to_string()).await;
        }

        let connect_to = async |address: SocketAddr| match proxy {
            Some(proxy) if address::classify(address.ip()) == AddressClass::Public => {
                self.open_proxy_tunnel(proxy, address.to_string()).await
            }
            _ => open_socket(address).await,
        };
        first_to_connect(route.addresses().iter().map(|&address| connect_to(address))).await
    }

    /// Connects to the upstream proxy itself. The operator chose its address, so no policy applies.
    pub(crate) async fn connect_to_proxy(&self, proxy: &UpstreamProxy) -> io::Result<TcpStream> {
        let connect = async {
            let addresses = self.resolve(&proxy.endpoint).await?;
            first_to_connect(addresses.into_iter().map(open_socket)).await
        };
        let connected = timeout(CONNECT_TIMEOUT, connect).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        connected.map_err(|error| io::Error::other(format!("`gateway.upstream_proxy` cannot be reached: {error}")))
    }

    /// Asks the upstream proxy for a tunnel to `target`, which is `HOST:PORT`.
    async fn open_proxy_tunnel(&self, proxy: &UpstreamProxy, target: String) -> io::Result<TcpStream> {
        let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
        if let Some(authorization) = proxy.authorization.as_ref().and_then(|value| value.to_str().ok()) {
            request += &format!("Proxy-Authorization: {authorization}\r\n");
        }
        request += "\r\n";

        let mut socket = self.connect_to_proxy(proxy).await?;
        socket.write_all(request.as_bytes()).await?;

        // The response is read byte by byte, because whatever follows its head belongs to the tunnel.
        let mut head = Vec::new();
        while !head.ends_with(b"\r\n\r\n") && head.len() < MAX_PROXY_HEAD_BYTES {
            head.push(socket.read_u8().await?);
        }
        match status_code(&head) {
            Some(200..300) if head.len() < MAX_PROXY_HEAD_BYTES => Ok(socket),
            status => Err(io::Error::other(format!("`gateway.upstream_proxy` answered {}", status.unwrap_or(0)))),
        }
    }
}

fn status_code(response_head: &[u8]) -> Option<u16> {
    let digits = str::from_utf8(response_head.get(STATUS_CODE_BYTES)?).ok()?;
    digits.parse().ok()
}

async fn open_socket(address: SocketAddr) -> io::Result<TcpStream> {
    let socket = TcpStream::connect(address).await?;
    socket.set_nodelay(true)?;
    SockRef::from(&socket).set_tcp_keepalive(&TcpKeepalive::new().with_time(TCP_KEEPALIVE))?;
    Ok(socket)
}

/// Starts the attempts `NEXT_ATTEMPT_DELAY` apart. Returns the first connection that is made, or else the last error.
async fn first_to_connect(
    attempts: impl Iterator<Item = impl Future<Output = io::Result<TcpStream>>>,
) -> io::Result<TcpStream> {
    let mut staggered = Vec::new();
    let mut delay = Duration::ZERO;
    for attempt in attempts {
        staggered.push(Box::pin(async move {
            // Even a sleep of zero may wait for the timer's next tick, so the first attempt has none.
            if !delay.is_zero() {
                sleep(delay).await;
            }
            attempt.await
        }));
        delay += NEXT_ATTEMPT_DELAY;
    }

    // `select_ok` panics on an empty list.
    if staggered.is_empty() {
        return Err(io::Error::other("it has no address"));
    }
    let (socket, _unfinished) = select_ok(staggered).await?;
    Ok(socket)
}
