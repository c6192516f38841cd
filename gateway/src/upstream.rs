//! The HTTP client for one connection of one sandbox. It can reach only that connection's route.

use std::error::Error;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::header::PROXY_AUTHORIZATION;
use hyper::{Request, Response, Uri};
use hyper_util::client::legacy::Client;
use hyper_util::client::legacy::connect::{Connected, Connection};
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rustls::pki_types::ServerName;
use tokio::time::timeout;

use crate::Gate;
use crate::dial::{DEADLINE, Route, UpstreamProxy};
use crate::io::{Io, Observed, Observer};
use crate::refusal::Refusal;
use crate::slots::Slot;

const IDLE_KEPT_FOR: Duration = Duration::from_secs(30);
const MAX_IDLE: usize = 8;
const MAX_HEADERS: usize = 200;
/// Of HTTP/2: what may lie unread for one stream, and for all of a connection's.
pub(crate) const STREAM_WINDOW: u32 = 512 << 10;
pub(crate) const CONNECTION_WINDOW: u32 = 2 << 20;

pub(crate) struct Upstream {
    connector: Connector,
    client: Client<Connector, Incoming>,
}

#[derive(Clone)]
struct Connector {
    gate: Arc<Gate>,
    route: Arc<Route>,
    is_tls: bool,
    is_for_upgrade: bool,
}

struct Facts {
    is_http2: bool,
    is_proxy: bool,
    _slot: Slot,
}

impl Observer for Facts {}

impl Connection for Observed<Facts> {
    fn connected(&self) -> Connected {
        let connected = Connected::new().proxy(self.observer.is_proxy);
        if self.observer.is_http2 { connected.negotiated_h2() } else { connected }
    }
}

impl Connector {
    /// Most proxies refuse a tunnel to port 80, and want the request itself.
    fn plain_proxy(&self) -> Option<&UpstreamProxy> {
        let applies = !self.is_tls && !self.is_for_upgrade && self.route.is_left_to_the_proxy();
        self.gate.gateway.settings.upstream_proxy.as_ref().filter(|_| applies)
    }

    async fn connect(self) -> Result<TokioIo<Observed<Facts>>, String> {
        let destination = &self.route.destination;
        let dialer = &self.gate.gateway.dialer;
        let slot = self.gate.upstream_slot()?;
        let socket = match self.plain_proxy() {
            Some(proxy) => self.gate.connect_to_proxy(proxy).await.map_err(|error| error.to_string())?,
            None => self.gate.connect(&self.route).await.map_err(|refusal| refusal.detail)?,
        };
        let (stream, is_http2): (Box<dyn Io>, _) = if self.is_tls {
            let name = ServerName::try_from(destination.bare_host()).map_err(|error| error.to_string())?;
            let tls = if self.is_for_upgrade { &dialer.tls_for_upgrades } else { &dialer.tls };
            let secured = timeout(DEADLINE, tls.connect(name, socket)).await.unwrap_or_else(|late| Err(late.into()));
            let secured = secured.map_err(|error| {
                let is_unknown = error.to_string().contains("UnknownIssuer");
                let advice =
                    if is_unknown { "; the operator can add its authority to `gateway.extra_roots`" } else { "" };
                format!("TLS with {destination} failed: {error}{advice}")
            })?;
            let is_http2 = secured.get_ref().1.alpn_protocol() == Some(b"h2");
            (Box::new(secured), is_http2)
        } else {
            (Box::new(socket), false)
        };
        Ok(TokioIo::new(Observed {
            stream,
            observer: Facts { is_http2, is_proxy: self.plain_proxy().is_some(), _slot: slot },
        }))
    }

    fn client(self) -> Client<Self, Incoming> {
        let mut builder = Client::builder(TokioExecutor::new());
        builder.pool_timer(TokioTimer::new()).pool_idle_timeout(IDLE_KEPT_FOR).pool_max_idle_per_host(MAX_IDLE);
        builder.http2_initial_stream_window_size(STREAM_WINDOW).http2_initial_connection_window_size(CONNECTION_WINDOW);
        builder
            .http1_max_headers(MAX_HEADERS)
            .http1_preserve_header_case(true)
            .http1_title_case_headers(true)
            .build(self)
    }
}

impl tower_service::Service<Uri> for Connector {
    type Response = TokioIo<Observed<Facts>>;
    type Error = String;
    type Future = BoxFuture<'static, Result<Self::Response, String>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), String>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().connect())
    }
}

impl Upstream {
    /// It connects when it is first used.
    pub fn new(gate: Arc<Gate>, route: Route, is_tls: bool) -> Self {
        let connector = Connector { gate, route: Arc::new(route), is_tls, is_for_upgrade: false };
        Self { client: connector.clone().client(), connector }
    }

    pub fn route(&self) -> &Arc<Route> {
        &self.connector.route
    }

    pub fn is_tls(&self) -> bool {
        self.connector.is_tls
    }

    pub async fn send(&self, mut request: Request<Incoming>, is_upgrade: bool) -> Result<Response<Incoming>, Refusal> {
        let response = if is_upgrade {
            Connector { is_for_upgrade: true, ..self.connector.clone() }.client().request(request)
        } else {
            let account = self.connector.plain_proxy().and_then(|proxy| proxy.authorization.clone());
            request.headers_mut().extend(account.map(|account| (PROXY_AUTHORIZATION, account)));
            self.client.request(request)
        };
        response.await.map_err(|error| match error.source() {
            Some(cause) if error.is_connect() => Refusal::failed(cause.to_string()),
            // No deeper: there, HTTP/2 quotes what the upstream said.
            cause => {
                Refusal::failed(format!("{} did not answer: {}", self.route().destination, cause.unwrap_or(&error)))
            }
        })
    }
}
