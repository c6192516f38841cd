//! Serves one connection of a sandbox, from its first byte to its last.
//!
//! A client either uses the gateway as an HTTP proxy (`proxy`), or believes that it is connected to the destination
//! (`direct`). Both can lead to a tunnel. If the destination has no credential, the tunnel's bytes are relayed unread.
//! Otherwise the gateway intercepts: it terminates TLS and forwards each request itself.

mod direct;
mod proxy;
mod server;
#[cfg(test)]
mod tests;

use std::sync::Arc;
use std::time::Duration;

use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use self::server::{HttpVersion, serve_http};
use crate::activity::TunnelClient;
use crate::decision::{Decision, Outcome};
use crate::destination::{Destination, Host, Scheme};
use crate::exchange::{self, Forwarded, WebSocketUpgrade};
use crate::gateway::SandboxGateway;
use crate::io::{IdleTimer, Io, Observed};
use crate::mitm::{Body, CertificateAuthority};
use crate::refusal::Refusal;
use crate::route::Route;
use crate::slots::LimitReached;
use crate::tls::{ALPN_HTTP2, HANDSHAKE_TIMEOUT};
use crate::upstream::Upstream;

/// How long a refused connection stays open, so that its client can learn the reason.
const REFUSAL_TIMEOUT: Duration = Duration::from_secs(5);
const RELAY_BUFFER_BYTES: usize = 32 << 10;

/// The state of one connection that a sandbox has opened.
struct Connection {
    gateway: Arc<SandboxGateway>,
    /// The limit that left this connection without a slot. If it is set, every destination is refused.
    over_limit: Option<LimitReached>,
    /// The route that was admitted last. It is checked again whenever a policy changes.
    route: Mutex<Option<Arc<Route>>>,
    /// The client that forwarded the last proxy request. The next request reuses it if the destination is the same.
    last_upstream: Mutex<Option<Arc<Upstream>>>,
    /// What the connection becomes once its last HTTP response has been sent.
    pending_upgrade: Mutex<Option<Upgrade>>,
}

/// A protocol that takes over a connection from HTTP.
enum Upgrade {
    Tunnel { client: OnUpgrade, target: TunnelTarget },
    WebSocket(WebSocketUpgrade),
}

/// Where a tunnel's bytes go.
enum TunnelTarget {
    /// The bytes are relayed unread to this socket.
    Relayed(TcpStream),
    /// The destination has a credential, so the gateway reads the requests. Nothing is dialled until a request passes.
    Intercepted(Arc<Upstream>),
    /// The gateway reads the requests, which come without TLS, so that it can say whose they are.
    FrontDoor(Arc<Upstream>),
}

impl SandboxGateway {
    /// Runs `serve` on a new connection until it finishes, a changed policy denies the route, or the connection has
    /// been idle for too long. A connection that is over a limit ends after [`REFUSAL_TIMEOUT`].
    async fn run_connection(
        self: Arc<Self>,
        stream: impl Io,
        serve: impl AsyncFnOnce(Arc<Connection>, Observed<IdleTimer>),
    ) {
        let slot = self.connection_slot();
        let idle_timer = IdleTimer::new();
        let policy_changes = self.shared.policy_changes.subscribe();
        let connection = Arc::new(Connection {
            gateway: self.clone(),
            over_limit: slot.as_ref().err().copied(),
            route: Mutex::new(None),
            last_upstream: Mutex::new(None),
            pending_upgrade: Mutex::new(None),
        });
        let stream = Observed { stream: Box::new(stream), observer: idle_timer.clone() };

        tokio::select! {
            () = serve(connection.clone(), stream) => {}
            () = connection.wait_until_denied(policy_changes) => {}
            () = idle_timer.expired() => {}
            // A connection without a slot stays open only to be given the reason.
            () = sleep(REFUSAL_TIMEOUT), if slot.is_err() => {}
        }
    }
}

impl Connection {
    /// Returns once a changed policy no longer allows this connection's route.
    async fn wait_until_denied(&self, mut policy_changes: watch::Receiver<()>) {
        while policy_changes.changed().await.is_ok() {
            let route = self.route.lock().clone();
            if let Some(route) = route
                && let Err(refusal) = self.gateway.recheck(&self.gateway.tenant.policy(), &route)
            {
                self.log_refusal(Some(&route.destination), None, &refusal);
                return;
            }
        }
    }

    /// Logs a refusal. `destination` is `None` if the client named no valid one, and `request` if no request was read.
    fn log_refusal(&self, destination: Option<&Destination>, request: Option<String>, refusal: &Refusal) {
        self.gateway.tenant.record(Decision {
            destination: destination.map_or_else(|| "-".into(), Destination::to_string),
            request,
            rule: refusal.detail.clone(),
            outcome: refusal.outcome,
        });
    }

    /// Logs a refusal, and returns the response that reports it to the client.
    fn refuse(&self, destination: Option<&Destination>, request: Option<String>, refusal: &Refusal) -> Response<Body> {
        self.log_refusal(destination, request, refusal);
        refusal.response()
    }

    /// Admits a destination, unless this connection is over a limit. Returns the route and the rule that allows it.
    async fn admit(&self, destination: Destination) -> Result<(Route, String), Refusal> {
        if let Some(limit) = self.over_limit {
            return Err(Refusal::denied(limit.to_string()));
        }
        self.gateway.admit(destination).await
    }

    /// Creates the HTTP client for a route, and makes that route this connection's current route.
    fn new_upstream(&self, route: Route, scheme: Scheme) -> Arc<Upstream> {
        let upstream = Arc::new(Upstream::new(self.gateway.clone(), route, scheme));
        *self.route.lock() = Some(upstream.route().clone());
        upstream
    }

    /// Admits a tunnel's destination, and connects to it unless the tunnel is to be intercepted. A relayed tunnel is
    /// logged here, whereas an intercepted one is logged request by request.
    async fn open_tunnel(&self, destination: Destination) -> Result<TunnelTarget, Refusal> {
        let _connecting = self.gateway.activity.begin_request();
        let (route, rule) = self.admit(destination).await?;
        if route.destination.is_front_door() {
            return Ok(TunnelTarget::FrontDoor(self.new_upstream(route, Scheme::Http)));
        }
        let has_credential = self.gateway.tenant.policy().credentials(&route.destination).next().is_some();
        if has_credential {
            return Ok(TunnelTarget::Intercepted(self.new_upstream(route, Scheme::Https)));
        }

        let route = Arc::new(route);
        *self.route.lock() = Some(route.clone());
        self.gateway.tenant.record(Decision {
            destination: route.destination.to_string(),
            request: None,
            rule,
            outcome: Outcome::Allowed,
        });
        self.gateway.connect(&route).await.map(TunnelTarget::Relayed)
    }

    async fn run_tunnel(self: Arc<Self>, client: impl Io, target: TunnelTarget) {
        match target {
            TunnelTarget::Relayed(server) => self.relay(client, server).await,
            TunnelTarget::Intercepted(upstream) => self.intercept(client, upstream).await,
            TunnelTarget::FrontDoor(upstream) => {
                let handle = move |request| {
                    let connection = self.clone();
                    let upstream = upstream.clone();
                    async move { connection.forward(&upstream, request).await }
                };
                serve_http(client, HttpVersion::Http1, handle).await;
            }
        }
    }

    /// Copies bytes in both directions until both have ended, or either stream fails.
    async fn relay(&self, client: impl Io, mut server: impl Io) {
        let mut client = TunnelClient::new(client, self.gateway.activity.clone());
        let _ = copy_bidirectional_with_sizes(&mut client, &mut server, RELAY_BUFFER_BYTES, RELAY_BUFFER_BYTES).await;
    }

    /// Poses as the destination's TLS server, and forwards each request that the client sends.
    async fn intercept(self: Arc<Self>, client: impl Io, upstream: Arc<Upstream>) {
        let destination = upstream.destination();
        let client = match self.accept_tls(client, destination, HttpVersion::Http2).await {
            Ok(client) => client,
            Err(error) => {
                let refusal = Refusal::denied(format!(
                    "TLS with the sandbox's client failed: {error}. {destination} has a credential, so the client must \
                     speak TLS and trust $SSL_CERT_FILE; or remove the rule"
                ));
                self.log_refusal(Some(destination), None, &refusal);
                return;
            }
        };

        let (_, session) = client.get_ref();
        let server_name_check = check_server_name(session.server_name(), destination);
        let version = if session.alpn_protocol() == Some(ALPN_HTTP2) { HttpVersion::Http2 } else { HttpVersion::Http1 };
        let handle = move |request| {
            let connection = self.clone();
            let upstream = upstream.clone();
            let server_name_check = server_name_check.clone();
            async move {
                match server_name_check {
                    Ok(()) => connection.forward(&upstream, request).await,
                    Err(refusal) => {
                        connection.refuse(Some(upstream.destination()), Some(exchange::describe(&request)), &refusal)
                    }
                }
            }
        };
        serve_http(client, version, handle).await;
    }

    /// Performs the server's side of a TLS handshake, with a certificate for `destination`.
    async fn accept_tls<S: Io>(
        &self,
        stream: S,
        destination: &Destination,
        highest_version: HttpVersion,
    ) -> std::io::Result<TlsStream<S>> {
        let host_and_port = destination.to_string().parse().map_err(std::io::Error::other)?;
        let mut config = self.gateway.shared.authority.gen_server_config(&host_and_port).await;
        if highest_version == HttpVersion::Http1 {
            // A client that is offered no protocol uses HTTP/1.
            Arc::make_mut(&mut config).alpn_protocols.clear();
        }
        timeout(HANDSHAKE_TIMEOUT, TlsAcceptor::from(config).accept(stream)).await?
    }

    /// Forwards one request. Returns the destination's response, or the gateway's refusal. A WebSocket that the
    /// response accepts becomes the pending upgrade.
    async fn forward(&self, upstream: &Upstream, request: Request<Incoming>) -> Response<Body> {
        let description = exchange::describe(&request);
        match self.gateway.exchange(upstream, request).await {
            Ok(Forwarded { response, websocket }) => {
                *self.pending_upgrade.lock() = websocket.map(Upgrade::WebSocket);
                response
            }
            Err(refusal) => self.refuse(Some(upstream.destination()), Some(description), &refusal),
        }
    }

    /// Runs the protocols that take over after HTTP has ended. There can be two in turn, because a request inside an
    /// intercepted tunnel may open a WebSocket.
    async fn run_upgrades(self: &Arc<Self>) {
        // No more proxy requests can come, so the idle connections of their client are closed.
        *self.last_upstream.lock() = None;

        while let Some(upgrade) = self.take_pending_upgrade() {
            match upgrade {
                Upgrade::Tunnel { client, target } => {
                    let Ok(client) = client.await else { return };
                    self.clone().run_tunnel(TokioIo::new(client), target).await;
                }
                Upgrade::WebSocket(WebSocketUpgrade { client, server }) => {
                    let Ok((client, server)) = tokio::try_join!(client, server) else { return };
                    self.relay(TokioIo::new(client), TokioIo::new(server)).await;
                }
            }
        }
    }

    /// Takes the pending upgrade. As a function of its own, this releases the lock before the caller's loop body runs.
    fn take_pending_upgrade(&self) -> Option<Upgrade> {
        self.pending_upgrade.lock().take()
    }
}

/// Fails unless the server name (SNI) in a client's handshake is the destination's. A client sends no name when it
/// connects to an IP address.
fn check_server_name(server_name: Option<&str>, destination: &Destination) -> Result<(), Refusal> {
    let is_destination = match server_name {
        Some(name) => Destination::new(name, destination.port).as_ref() == Some(destination),
        None => matches!(destination.host, Host::Address(_)),
    };
    if !is_destination {
        return Err(Refusal::denied(format!("the connection is to {destination}, and TLS must name that host too")));
    }
    Ok(())
}

fn invalid_destination() -> Refusal {
    Refusal::denied("this is not a host and a port; the gateway takes CONNECT HOST:PORT, and http:// or https:// URLs")
}
