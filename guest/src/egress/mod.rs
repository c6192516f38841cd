//! Carries the outbound connections of programs to the host, which decides what to allow.
//!
//! A sandbox has no network apart from loopback, and there are two ways out of it:
//!
//! - Most programs obey `HTTP_PROXY`, and connect to the guest's proxy port.
//! - For the others, the [`resolver`] gives each name a made-up address, and a [`redirect`] rule sends connections to
//!   those addresses to the guest.
//!
//! Either way, each connection becomes a stream of the link. [`trust`] makes programs trust the host's certificates.

mod redirect;
mod reset;
mod resolver;
pub mod trust;

use std::cell::RefCell;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::rc::Rc;
use std::time::Duration;

use hearth_link::message::Outbound;
use hearth_link::{Link, PROXY_PORT, REDIRECT_PORT};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use self::reset::RedirectedConnection;
use self::resolver::Resolver;
use crate::error::Context;
use crate::relay::{self, CopyError};

const LISTEN_BACKLOG: i32 = 1024;
const DNS_PORT: u16 = 53;
const MAX_DNS_QUERY_BYTES: usize = 512;
/// For how long a program may go on writing after the far end has answered and closed the connection.
const DISCARD_TIMEOUT: Duration = Duration::from_secs(2);

/// Returns the variables that point programs at the proxy and at the trusted certificates. Each setting has several
/// names, because different clients read different ones.
pub fn default_variables() -> Vec<(&'static str, String)> {
    let mut variables = Vec::new();
    for name in ["HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy"] {
        variables.push((name, format!("http://127.0.0.1:{PROXY_PORT}")));
    }
    for name in ["NO_PROXY", "no_proxy"] {
        variables.push((name, "localhost,127.0.0.1,::1,0.0.0.0,sandbox".into()));
    }
    for name in [
        "SSL_CERT_FILE",
        "CURL_CA_BUNDLE",
        "REQUESTS_CA_BUNDLE",
        "GIT_SSL_CAINFO",
        "PIP_CERT",
        "AWS_CA_BUNDLE",
        "GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
    ] {
        variables.push((name, trust::ALL_ROOTS_FILE.into()));
    }
    variables.push(("NODE_EXTRA_CA_CERTS", trust::ADDED_ROOTS_FILE.into()));
    variables
}

/// The sockets of the proxy, the redirect and the resolver. This outlives incarnations, because programs keep the
/// addresses that they were given.
pub struct Egress {
    proxy_listener: std::net::TcpListener,
    redirect_listener: std::net::TcpListener,
    dns_socket: std::net::UdpSocket,
    resolver: RefCell<Resolver>,
    /// The redirected connections that are open.
    redirected: RefCell<Vec<RedirectedConnection>>,
}

impl Egress {
    pub fn listen() -> io::Result<Self> {
        let dns_socket = std::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, DNS_PORT)).context("listen for look-ups")?;
        dns_socket.set_nonblocking(true)?;
        Ok(Self {
            proxy_listener: listen_on(PROXY_PORT)?,
            redirect_listener: listen_on(REDIRECT_PORT)?,
            dns_socket,
            resolver: RefCell::default(),
            redirected: RefCell::default(),
        })
    }

    /// Installs the redirect rule again if it has been lost, which happens in each restore on gVisor. The connections
    /// that the old rule had redirected can no longer be reached, so they are reset.
    ///
    /// Call this in each new incarnation, before user code resumes.
    pub fn after_restore(&self) -> io::Result<()> {
        let old_connections = self.redirected.take();
        if self.resolver.borrow().is_empty() || redirect::is_installed()? {
            return Ok(());
        }
        reset::reset_all(&old_connections);
        redirect::install(REDIRECT_PORT)
    }

    /// Answers DNS queries for as long as the incarnation lasts.
    pub async fn serve_dns(self: Rc<Self>) -> io::Result<()> {
        let socket = UdpSocket::from_std(self.dns_socket.try_clone()?)?;
        let mut query = [0; MAX_DNS_QUERY_BYTES];
        loop {
            let Ok((length, client)) = socket.recv_from(&mut query).await else { continue };

            // The rule is not installed until the first lookup, because it makes the kernel track every connection,
            // including those of the function's requests.
            if self.resolver.borrow().is_empty()
                && !redirect::is_installed().unwrap_or(false)
                && let Err(error) = redirect::install(REDIRECT_PORT)
            {
                eprintln!("hearth-guest: {error}");
            }

            let response = self.resolver.borrow_mut().answer(&query[..length]);
            if let Some(response) = response {
                let _ = socket.send_to(&response, client).await;
            }
        }
    }

    /// Forwards each new outbound connection to the host, for as long as the incarnation lasts.
    pub async fn accept_connections(self: Rc<Self>, link: Link) -> io::Result<()> {
        let proxy_listener = TcpListener::from_std(self.proxy_listener.try_clone()?)?;
        let redirect_listener = TcpListener::from_std(self.redirect_listener.try_clone()?)?;
        loop {
            let spawned = tokio::select! {
                accepted = proxy_listener.accept() => {
                    accepted.map(|(socket, _)| spawn_local(forward_proxied(link.clone(), socket)))
                }
                accepted = redirect_listener.accept() => accepted.map(|(socket, program)| {
                    spawn_local(self.clone().forward_redirected(link.clone(), socket, program))
                }),
            };
            if spawned.is_err() {
                sleep(relay::RETRY_INTERVAL).await;
            }
        }
    }

    /// Forwards a connection that a program has made to one of the resolver's addresses.
    async fn forward_redirected(self: Rc<Self>, link: Link, socket: TcpStream, program: SocketAddr) -> io::Result<()> {
        configure(&socket)?;
        let dialled = sockopt::ip_original_dst(&socket)?;
        let host = self.resolver.borrow().name_of(*dialled.ip()).ok_or(io::ErrorKind::NotFound)?;

        let connection = RedirectedConnection { dialled, program };
        self.redirected.borrow_mut().push(connection);
        let outcome = forward(&link, &Outbound::Direct { host, port: dialled.port() }, socket).await;
        self.redirected.borrow_mut().retain(|other| *other != connection);
        outcome
    }
}

fn listen_on(port: u16) -> io::Result<std::net::TcpListener> {
    let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
    // The socket already listens. Listening again only sets its backlog.
    rustix::net::listen(&listener, LISTEN_BACKLOG)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// Forwards a connection that a program has made to the proxy port.
async fn forward_proxied(link: Link, socket: TcpStream) -> io::Result<()> {
    configure(&socket)?;
    forward(&link, &Outbound::Proxy, socket).await
}

/// Sets the options of a newly accepted socket. With a linger of zero, the program gets a reset however the socket is
/// dropped, so it cannot mistake half a response for a whole one.
fn configure(socket: &TcpStream) -> io::Result<()> {
    sockopt::set_socket_linger(socket, Some(Duration::ZERO))?;
    socket.set_nodelay(true)
}

/// Opens a stream to the host, and copies between it and `socket` until both directions have ended.
async fn forward(link: &Link, destination: &Outbound, mut socket: TcpStream) -> io::Result<()> {
    let stream = link.open(&serde_json::to_vec(destination)?)?;
    let (mut from_host, mut to_host) = tokio::io::split(stream);
    let (mut from_program, mut to_program) = socket.split();

    let outbound = async {
        match relay::copy(&mut from_program, &mut to_host).await {
            Ok(()) => Ok(()),
            Err(CopyError::Read(error)) => Err(error),
            // The far end may answer without reading everything, and its answer must still reach the program.
            Err(CopyError::Write(_)) => {
                let _ = timeout(DISCARD_TIMEOUT, tokio::io::copy(&mut from_program, &mut tokio::io::sink())).await;
                Ok(())
            }
        }
    };
    let inbound = async { relay::copy(&mut from_host, &mut to_program).await.map_err(io::Error::from) };
    tokio::try_join!(outbound, inbound)?;

    // Everything has arrived, so the socket may close normally.
    Ok(sockopt::set_socket_linger(&socket, None)?)
}
