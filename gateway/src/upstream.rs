//! The HTTP client that forwards a sandbox's requests. Each connection of a sandbox has a client of its own, which can
//! reach only that connection's route. No upstream connection is therefore shared between two policies.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::header::PROXY_AUTHORIZATION;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::client::legacy::{Client, ResponseFuture};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::{InvalidDnsNameError, ServerName};
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::destination::{Destination, Scheme};
use crate::gateway::SandboxGateway;
use crate::io::{Io, Observed, Observer};
use crate::mitm::Body;
use crate::refusal::Refusal;
use crate::route::Route;
use crate::settings::UpstreamProxy;
use crate::slots::{LimitReached, Slot};
use crate::tls::{self, ALPN_HTTP2, HANDSHAKE_TIMEOUT};

const IDLE_CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_IDLE_CONNECTIONS: usize = 8;
const MAX_RESPONSE_HEADERS: usize = 200;
/// The most unread bytes that one HTTP/2 stream may buffer.
pub(crate) const HTTP2_STREAM_WINDOW: u32 = 512 << 10;
/// The most unread bytes that all streams of an HTTP/2 connection may buffer together.
pub(crate) const HTTP2_CONNECTION_WINDOW: u32 = 2 << 20;

/// An HTTP client for one route.
pub(crate) struct Upstream {
    connector: Connector,
    client: Client<Connector, Body>,
}

impl Upstream {
    /// Creates a client, which connects only when it sends its first request.
    pub fn new(gateway: Arc<SandboxGateway>, route: Route, scheme: Scheme) -> Self {
        let connector = Connector { gateway, route: Arc::new(route), scheme, is_for_websocket: false };
        Self { client: connector.clone().into_client(), connector }
    }

    pub fn route(&self) -> &Arc<Route> {
        &self.connector.route
    }

    pub fn destination(&self) -> &Destination {
        &self.connector.route.destination
    }

    pub fn scheme(&self) -> Scheme {
        self.connector.scheme
    }

    /// Sends an ordinary request, on an idle connection if there is one. A request that goes straight to the upstream
    /// proxy gets that proxy's credentials.
    pub async fn send(&self, mut request: Request<Body>) -> Result<Response<Incoming>, Refusal> {
        if let Some(proxy) = self.connector.forwarding_proxy()
            && let Some(authorization) = &proxy.authorization
        {
            request.headers_mut().insert(PROXY_AUTHORIZATION, authorization.clone());
        }
        self.await_response(self.client.request(request)).await
    }

    /// Sends a WebSocket's opening request, on an HTTP/1.1 connection of its own.
    pub async fn send_websocket(&self, request: Request<Incoming>) -> Result<Response<Incoming>, Refusal> {
        let connector = Connector { is_for_websocket: true, ..self.connector.clone() };
        let response = connector.into_client().request(request.map(Body::from));
        self.await_response(response).await
    }

    /// Waits for a response's head, and turns a failure into a refusal that is safe to show to the sandbox.
    async fn await_response(&self, response: ResponseFuture) -> Result<Response<Incoming>, Refusal> {
        response.await.map_err(|error| match error.source() {
            Some(cause) if error.is_connect() => Refusal::upstream_failed(cause.to_string()),
            // Only the first cause is shown. Deeper HTTP/2 errors quote the server, which could reveal a secret.
            cause => {
                Refusal::no_response(format!("{} did not answer: {}", self.destination(), cause.unwrap_or(&error)))
            }
        })
    }
}

/// Why no upstream connection could be opened. The message is shown to the sandbox.
#[derive(Debug, thiserror::Error)]
enum ConnectError {
    #[error(transparent)]
    Limit(#[from] LimitReached),
    #[error(transparent)]
    Proxy(io::Error),
    #[error("{}", .0.detail)]
    Dial(Refusal),
    #[error(transparent)]
    ServerName(#[from] InvalidDnsNameError),
    #[error("TLS with {0} failed: {1}; the operator can add its authority to `gateway.extra_roots`")]
    UnknownIssuer(Destination, io::Error),
    #[error("TLS with {0} failed: {1}")]
    Handshake(Destination, io::Error),
}

/// Opens connections for hyper's client. It always dials its route, whichever URI a request has.
#[derive(Clone)]
struct Connector {
    gateway: Arc<SandboxGateway>,
    route: Arc<Route>,
    scheme: Scheme,
    is_for_websocket: bool,
}

impl Connector {
    fn into_client(self) -> Client<Self, Body> {
        Client::builder(TokioExecutor::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_CONNECTION_TIMEOUT)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .http2_initial_stream_window_size(HTTP2_STREAM_WINDOW)
            .http2_initial_connection_window_size(HTTP2_CONNECTION_WINDOW)
            .http1_max_headers(MAX_RESPONSE_HEADERS)
            .http1_preserve_header_case(true)
            .http1_title_case_headers(true)
            .build(self)
    }

    /// Returns the upstream proxy if requests are to be sent to it directly, without a tunnel. That is done for plain
    /// HTTP, because most proxies refuse a tunnel to port 80.
    fn forwarding_proxy(&self) -> Option<&UpstreamProxy> {
        if self.scheme == Scheme::Http && !self.is_for_websocket && self.route.is_resolved_by_proxy() {
            self.gateway.shared.settings.upstream_proxy.as_ref()
        } else {
            None
        }
    }

    async fn connect(self) -> Result<TokioIo<Observed<ConnectionInfo>>, ConnectError> {
        let slot = self.gateway.upstream_slot()?;
        let proxy = self.forwarding_proxy();
        let socket: Box<dyn Io> = match proxy {
            Some(proxy) => Box::new(self.gateway.connect_to_proxy(proxy).await.map_err(ConnectError::Proxy)?),
            None if self.route.destination.is_front_door() => {
                Box::new(self.gateway.connect_to_front_door().await.map_err(ConnectError::Dial)?)
            }
            None => Box::new(self.gateway.connect(&self.route).await.map_err(ConnectError::Dial)?),
        };

        let mut info = ConnectionInfo { is_http2: false, is_to_proxy: proxy.is_some(), _slot: slot };
        let stream: Box<dyn Io> = match self.scheme {
            Scheme::Http => socket,
            Scheme::Https => {
                let clients = &self.gateway.shared.tls_clients;
                let client = if self.is_for_websocket { &clients.http1_only } else { &clients.any_http };
                let stream = start_tls(client, &self.route.destination, socket).await?;
                let (_, session) = stream.get_ref();
                info.is_http2 = session.alpn_protocol() == Some(ALPN_HTTP2);
                Box::new(stream)
            }
        };
        Ok(TokioIo::new(Observed { stream, observer: info }))
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Observed<ConnectionInfo>>;
    type Error = ConnectError;
    type Future = BoxFuture<'static, Result<Self::Response, ConnectError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), ConnectError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().connect())
    }
}

/// Performs the TLS handshake, and verifies that the server is `destination`.
async fn start_tls<S: Io>(
    client: &TlsConnector,
    destination: &Destination,
    socket: S,
) -> Result<TlsStream<S>, ConnectError> {
    let name = ServerName::try_from(destination.host_without_brackets())?;
    match timeout(HANDSHAKE_TIMEOUT, client.connect(name, socket)).await {
        Ok(Ok(stream)) => Ok(stream),
        Ok(Err(error)) if tls::is_unknown_issuer(&error) => {
            Err(ConnectError::UnknownIssuer(destination.clone(), error))
        }
        Ok(Err(error)) => Err(ConnectError::Handshake(destination.clone(), error)),
        Err(elapsed) => Err(ConnectError::Handshake(destination.clone(), elapsed.into())),
    }
}

/// What hyper needs to know about an upstream connection. It also holds the slot until the connection closes.
struct ConnectionInfo {
    is_http2: bool,
    is_to_proxy: bool,
    _slot: Slot,
}

impl Observer for ConnectionInfo {}

impl Connection for Observed<ConnectionInfo> {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.observer.is_to_proxy);
        if self.observer.is_http2 { connected.negotiated_h2() } else { connected }
    }
}

#[cfg(test)]
mod tests {
    use rustls::RootCertStore;
    use rustls::pki_types::CertificateDer;
    use rustls::pki_types::pem::PemObject;
    use tokio_rustls::TlsAcceptor;

    use super::*;
    use crate::authority::{Authority, AuthorityKeys};
    use crate::mitm::CertificateAuthority;
    use crate::tls::TlsClients;

    /// Returns the error of a handshake with a server whose certificate is for `api.test` and is signed by `keys`.
    async fn handshake_error(keys: &AuthorityKeys, roots: RootCertStore, host: &str) -> String {
        let config = Authority::new(keys).unwrap().gen_server_config(&"api.test".parse().unwrap()).await;
        let (client_end, server_end) = tokio::io::duplex(64 << 10);
        tokio::spawn(TlsAcceptor::from(config).accept(server_end));

        let client = TlsClients::new(roots).unwrap().any_http;
        start_tls(&client, &Destination::new(host, 443).unwrap(), client_end).await.unwrap_err().to_string()
    }

    #[tokio::test(start_paused = true)]
    async fn an_unknown_issuer_gets_advice_on_extra_roots() {
        let keys = AuthorityKeys::generate().unwrap();
        let error = handshake_error(&keys, RootCertStore::empty(), "api.test").await;
        assert!(error.starts_with("TLS with api.test:443 failed: "), "{error}");
        assert!(error.ends_with("; the operator can add its authority to `gateway.extra_roots`"), "{error}");
    }

    #[tokio::test(start_paused = true)]
    async fn a_certificate_for_another_name_gets_no_advice_on_extra_roots() {
        let keys = AuthorityKeys::generate().unwrap();
        let mut roots = RootCertStore::empty();
        roots.add(CertificateDer::from_pem_slice(keys.certificate.as_bytes()).unwrap()).unwrap();

        let error = handshake_error(&keys, roots, "other.test").await;
        assert!(error.starts_with("TLS with other.test:443 failed: "), "{error}");
        assert!(!error.contains("extra_roots"), "{error}");
    }
}
