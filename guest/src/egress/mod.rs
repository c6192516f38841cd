//! The only way out: a proxy on loopback, and a resolver and a redirect rule for programs that ignore proxies. Each
//! connection becomes a stream to the host, which decides everything.

mod names;
mod redirect;
pub mod trust;

use std::cell::RefCell;
use std::io;
use std::net::{Ipv4Addr, SocketAddr, SocketAddrV4};
use std::rc::Rc;
use std::time::Duration;

use hearth_link::message::Outbound;
use hearth_link::{Link, PROXY_PORT, REDIRECT_PORT};
use rustix::net::sockopt;
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::time::{sleep, timeout};

use self::names::Names;
use crate::{Step, relay};

const BACKLOG: i32 = 1024;
/// For a program that still writes when the far end has answered and left.
const LINGER: Duration = Duration::from_secs(2);

/// Defaults for every program. Each client reads another of them.
pub fn variables() -> impl Iterator<Item = (&'static str, String)> {
    let groups = [
        ("HTTP_PROXY HTTPS_PROXY http_proxy https_proxy", format!("http://127.0.0.1:{PROXY_PORT}")),
        ("NO_PROXY no_proxy", "localhost,127.0.0.1,::1,0.0.0.0,sandbox".into()),
        (
            "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE GIT_SSL_CAINFO PIP_CERT AWS_CA_BUNDLE GRPC_DEFAULT_SSL_ROOTS_FILE_PATH",
            trust::ALL_ROOTS.into(),
        ),
        ("NODE_EXTRA_CA_CERTS", trust::ADDED_ROOTS.into()),
    ];
    groups.into_iter().flat_map(|(names, value)| names.split(' ').map(move |name| (name, value.clone())))
}

/// It outlasts incarnations, as programs keep the addresses that they were given.
pub struct Egress {
    proxy: std::net::TcpListener,
    redirected: std::net::TcpListener,
    resolver: std::net::UdpSocket,
    names: RefCell<Names>,
    /// Of each redirected connection that is open: the address that the program dialled, and its own.
    open: RefCell<Vec<(SocketAddrV4, SocketAddr)>>,
}

impl Egress {
    pub fn listen() -> io::Result<Self> {
        let listen = |port| {
            let listener = std::net::TcpListener::bind((Ipv4Addr::LOCALHOST, port))?;
            rustix::net::listen(&listener, BACKLOG)?;
            listener.set_nonblocking(true).map(|()| listener)
        };
        let resolver = std::net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 53)).step("listen for look-ups")?;
        resolver.set_nonblocking(true)?;
        let (names, open) = Default::default();
        Ok(Self { proxy: listen(PROXY_PORT)?, redirected: listen(REDIRECT_PORT)?, resolver, names, open })
    }

    /// Call this in each new incarnation, before user code goes on. gVisor's restore loses the rule, and with it the way
    /// to the connections that it had redirected.
    pub fn renew(&self) -> io::Result<()> {
        let open = self.open.take();
        if self.names.borrow().is_empty() || redirect::is_installed()? {
            return Ok(());
        }
        open.into_iter().for_each(|(dialled, program)| drop(redirect::reset(dialled, program)));
        redirect::install(REDIRECT_PORT)
    }

    pub async fn keep_resolving(self: Rc<Self>) -> io::Result<()> {
        let socket = UdpSocket::from_std(self.resolver.try_clone()?)?;
        let mut query = [0; 512];
        loop {
            let Ok((length, asker)) = socket.recv_from(&mut query).await else { continue };
            // Only now, because the rule has the kernel track every connection, a function's requests included.
            if self.names.borrow().is_empty() && !redirect::is_installed().unwrap_or(false) {
                let _ = redirect::install(REDIRECT_PORT).inspect_err(|error| eprintln!("hearth-guest: {error}"));
            }
            let answer = self.names.borrow_mut().answer(&query[..length]);
            if let Some(answer) = answer {
                let _ = socket.send_to(&answer, asker).await;
            }
        }
    }

    pub async fn keep_accepting(self: Rc<Self>, link: Link) -> io::Result<()> {
        let proxy = TcpListener::from_std(self.proxy.try_clone()?)?;
        let redirected = TcpListener::from_std(self.redirected.try_clone()?)?;
        loop {
            let (accepted, is_redirected) = tokio::select! {
                accepted = proxy.accept() => (accepted, false),
                accepted = redirected.accept() => (accepted, true),
            };
            match accepted {
                Ok((socket, program)) => drop(tokio::task::spawn_local(self.clone().carry(
                    link.clone(),
                    socket,
                    is_redirected.then_some(program),
                ))),
                Err(_) => sleep(relay::PROBE_EVERY).await,
            }
        }
    }

    async fn carry(
        self: Rc<Self>,
        link: Link,
        socket: TcpStream,
        redirected_from: Option<SocketAddr>,
    ) -> io::Result<()> {
        // However it is dropped, the program gets a reset, and cannot take half a response for a whole one.
        sockopt::set_socket_linger(&socket, Some(Duration::ZERO))?;
        socket.set_nodelay(true)?;
        let Some(program) = redirected_from else { return join(&link, &Outbound::Proxy, socket).await };
        let dialled = sockopt::ip_original_dst(&socket)?;
        let host = self.names.borrow().name_of(*dialled.ip()).ok_or(io::ErrorKind::NotFound)?;
        self.open.borrow_mut().push((dialled, program));
        let outcome = join(&link, &Outbound::Direct { host, port: dialled.port() }, socket).await;
        self.open.borrow_mut().retain(|pair| *pair != (dialled, program));
        outcome
    }
}

async fn join(link: &Link, purpose: &Outbound, mut socket: TcpStream) -> io::Result<()> {
    let (mut from_host, mut to_host) = tokio::io::split(link.open(&serde_json::to_vec(purpose)?)?);
    let (mut from_program, mut to_program) = socket.split();
    let outward = async {
        if relay::copy(&mut from_program, &mut to_host).await?.is_err() {
            let _ = timeout(LINGER, tokio::io::copy(&mut from_program, &mut tokio::io::sink())).await;
        }
        io::Result::Ok(())
    };
    let inward = async { relay::copy(&mut from_host, &mut to_program).await? };
    tokio::try_join!(outward, inward)?;
    Ok(sockopt::set_socket_linger(&socket, None)?)
}
