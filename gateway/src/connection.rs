//! One connection of a sandbox, from its first byte: admitted and then passed through or read, or else refused.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use hudsucker::Body;
use hudsucker::certificate_authority::CertificateAuthority;
use hyper::body::Incoming;
use hyper::header::{CONNECTION, HeaderValue};
use hyper::server::conn::{http1, http2};
use hyper::service::service_fn;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioExecutor, TokioIo};
use parking_lot::Mutex;
use tokio::io::{AsyncBufReadExt, BufReader, copy_bidirectional_with_sizes};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;
use tokio_rustls::server::TlsStream;

use crate::dial::{DEADLINE, Route};
use crate::exchange::{self, Switch};
use crate::io::{Activity, Io, Observed};
use crate::pattern::Host;
use crate::refusal::Refusal;
use crate::upstream::{CONNECTION_WINDOW, STREAM_WINDOW, Upstream};
use crate::{Decision, Destination, Gate, Outcome};

/// A client that has said nothing by then may be waiting for the server to speak.
const FIRST_WORD: Duration = Duration::from_secs(1);
/// For a refused connection to be told why.
const PARTING: Duration = Duration::from_secs(5);
const MAX_HTTP2_STREAMS: u32 = 100;
const MAX_HEAD: usize = 128 << 10;
const PIECE: usize = 32 << 10;
const TLS_HANDSHAKE: u8 = 0x16;

struct Connection {
    gate: Arc<Gate>,
    /// Why it has no slot, in which case all that it asks for is refused.
    too_many: Option<String>,
    /// The last that it was admitted to.
    route: Mutex<Option<Arc<Route>>>,
    /// For requests to the proxy, the last one's.
    upstream: Mutex<Option<Arc<Upstream>>>,
    /// What it becomes once its last response has been sent.
    sequel: Mutex<Option<Sequel>>,
}

enum Sequel {
    Tunnel(OnUpgrade, Far),
    WebSocket(Switch),
}

/// The far end of a tunnel.
enum Far {
    Connected(TcpStream),
    /// It has a credential, so nothing is dialled until a request has passed.
    Intercepted(Arc<Upstream>),
}

impl Gate {
    /// For a client that speaks to an HTTP proxy. Dropping the future ends all of it.
    pub async fn serve_proxy(self: Arc<Self>, stream: impl Io) {
        self.attend(stream, async |connection, stream| {
            let asked = connection.clone();
            serve_http(stream, false, move |request| asked.clone().answer_as_proxy(request)).await;
            connection.go_on().await;
        })
        .await;
    }

    /// For a client that believes it is connected to this host.
    pub async fn serve_direct(self: Arc<Self>, host: String, port: u16, stream: impl Io) {
        self.attend(stream, async move |connection, stream| {
            let Some(destination) = Destination::new(&host, port) else {
                return drop(connection.refuse(None, None, not_a_host()));
            };
            match connection.open(destination.clone()).await {
                Ok(far) => connection.clone().join(stream, far).await,
                Err(refusal) => {
                    let refusal = connection.refuse(Some(&destination), None, refusal);
                    let _ = timeout(PARTING, connection.explain(stream, &destination, refusal)).await;
                }
            }
            connection.go_on().await;
        })
        .await;
    }

    async fn attend(self: Arc<Self>, stream: impl Io, work: impl AsyncFnOnce(Arc<Connection>, Observed<Activity>)) {
        let slot = self.connection_slot();
        let too_many = slot.as_ref().err().cloned();
        let activity = Activity::new();
        let mut changes = self.gateway.changes.subscribe();
        let (route, upstream, sequel) = Default::default();
        let connection = Arc::new(Connection { gate: self.clone(), too_many, route, upstream, sequel });
        let until_denied = async {
            while changes.changed().await.is_ok() {
                let route = connection.route.lock().clone();
                if let Some(route) = route
                    && let Err(refusal) = self.confirm(&self.tenant.policy(), &route)
                {
                    return drop(connection.refuse(Some(&route.destination), None, refusal));
                }
            }
        };
        tokio::select! {
            () = work(connection.clone(), Observed { stream: Box::new(stream), observer: activity.clone() }) => {}
            () = until_denied => {}
            () = activity.until_idle() => {}
            () = sleep(PARTING), if slot.is_err() => {}
        }
    }
}

fn not_a_host() -> Refusal {
    Refusal::denied("this is not a host and a port; the gateway takes CONNECT HOST:PORT, and http:// or https:// URLs")
}

impl Connection {
    /// Records it.
    fn refuse(&self, destination: Option<&Destination>, request: Option<String>, refusal: Refusal) -> Refusal {
        let destination = destination.map_or("-".into(), Destination::to_string);
        self.gate.tenant.record(Decision {
            destination,
            request,
            rule: refusal.detail.clone(),
            outcome: refusal.outcome,
        });
        refusal
    }

    async fn admit(&self, destination: Destination) -> Result<(Route, String), Refusal> {
        if let Some(cause) = &self.too_many {
            return Err(Refusal::denied(cause.clone()));
        }
        self.gate.admit(destination).await
    }

    fn upstream(&self, route: Route, is_tls: bool) -> Arc<Upstream> {
        let upstream = Arc::new(Upstream::new(self.gate.clone(), route, is_tls));
        *self.route.lock() = Some(upstream.route().clone());
        upstream
    }

    async fn open(&self, destination: Destination) -> Result<Far, Refusal> {
        let (route, rule) = self.admit(destination).await?;
        if self.gate.tenant.policy().credentials(&route.destination).next().is_some() {
            return Ok(Far::Intercepted(self.upstream(route, true)));
        }
        let route = self.route.lock().insert(Arc::new(route)).clone();
        let outcome = Outcome::Allowed;
        self.gate.tenant.record(Decision { destination: route.destination.to_string(), request: None, rule, outcome });
        self.gate.connect(&route).await.map(Far::Connected)
    }

    async fn answer_as_proxy(self: Arc<Self>, mut request: Request<Incoming>) -> Response<Body> {
        let is_tunnel = request.method() == Method::CONNECT;
        let scheme = request.uri().scheme_str();
        let is_tls = matches!(scheme, Some("https" | "wss"));
        let default_port = if is_tls { Some(443) } else { matches!(scheme, Some("http" | "ws")).then_some(80) };
        let authority = request.uri().authority().filter(|_| is_tunnel || default_port.is_some());
        let Some(destination) = authority.and_then(|authority| Destination::parse(authority.as_str(), default_port))
        else {
            return self.refuse(None, None, not_a_host()).response();
        };
        if is_tunnel {
            return match self.open(destination.clone()).await {
                Ok(far) => {
                    *self.sequel.lock() = Some(Sequel::Tunnel(hyper::upgrade::on(&mut request), far));
                    Response::new(Body::empty())
                }
                Err(refusal) => self.refuse(Some(&destination), None, refusal).response(),
            };
        }
        let last = self.upstream.lock().take();
        let upstream = match last.filter(|last| last.route().destination == destination && last.is_tls() == is_tls) {
            Some(last) => last,
            None => match self.admit(destination.clone()).await {
                Ok((route, _)) => self.upstream(route, is_tls),
                Err(refusal) => {
                    return self.refuse(Some(&destination), Some(exchange::describe(&request)), refusal).response();
                }
            },
        };
        *self.upstream.lock() = Some(upstream.clone());
        self.forward(upstream, request, true).await
    }

    async fn forward(
        self: Arc<Self>,
        upstream: Arc<Upstream>,
        request: Request<Incoming>,
        sni_agrees: bool,
    ) -> Response<Body> {
        let destination = &upstream.route().destination;
        let described = exchange::describe(&request);
        let exchange = async {
            if !sni_agrees {
                return Err(Refusal::denied(format!(
                    "the connection is to {destination}, and TLS must name that host too"
                )));
            }
            exchange::check_host(&request, destination, upstream.is_tls())?;
            self.gate.exchange(&upstream, request).await
        };
        match exchange.await {
            Ok((response, switch)) => {
                *self.sequel.lock() = switch.map(Sequel::WebSocket);
                response
            }
            Err(refusal) => self.refuse(Some(destination), Some(described), refusal).response(),
        }
    }

    async fn go_on(self: &Arc<Self>) {
        self.upstream.lock().take();
        while let Some(sequel) = { self.sequel.lock().take() } {
            match sequel {
                Sequel::Tunnel(near, far) => {
                    let Ok(near) = near.await else { return };
                    self.clone().join(TokioIo::new(near), far).await;
                }
                Sequel::WebSocket([near, far]) => {
                    let Ok((near, far)) = tokio::try_join!(near, far) else { return };
                    relay(TokioIo::new(near), TokioIo::new(far)).await;
                }
            }
        }
    }

    async fn join(self: Arc<Self>, near: impl Io, far: Far) {
        let upstream = match far {
            Far::Connected(far) => return relay(near, far).await,
            Far::Intercepted(upstream) => upstream,
        };
        let destination = &upstream.route().destination;
        let near = match self.accept_tls(near, destination, true).await {
            Ok(near) => near,
            Err(error) => {
                let detail = format!(
                    "TLS with the sandbox's client failed: {error}. {destination} has a credential, so the client must \
                     speak TLS and trust $SSL_CERT_FILE; or remove the rule"
                );
                return drop(self.refuse(Some(destination), None, Refusal::denied(detail)));
            }
        };
        let sni_agrees = match near.get_ref().1.server_name() {
            Some(name) => Destination::new(name, destination.port).as_ref() == Some(destination),
            None => matches!(destination.host, Host::Address(_)),
        };
        let is_http2 = near.get_ref().1.alpn_protocol() == Some(b"h2");
        serve_http(near, is_http2, move |request| self.clone().forward(upstream.clone(), request, sni_agrees)).await;
    }

    async fn accept_tls<S: Io>(
        &self,
        stream: S,
        destination: &Destination,
        offers_http2: bool,
    ) -> std::io::Result<TlsStream<S>> {
        let authority = destination.to_string().parse().map_err(std::io::Error::other)?;
        let mut config = self.gate.gateway.authority.gen_server_config(&authority).await;
        if !offers_http2 {
            Arc::make_mut(&mut config).alpn_protocols.clear();
        }
        timeout(DEADLINE, TlsAcceptor::from(config).accept(stream)).await?
    }

    /// A client that ignores proxies can be told only in its own protocol. Any other than HTTP gets a reset.
    async fn explain(&self, stream: impl Io, destination: &Destination, refusal: Refusal) {
        let mut stream = BufReader::new(stream);
        // The next request must be judged anew. That is also why this offers no HTTP/2.
        let answer = move |_| {
            let mut response = refusal.response();
            response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            std::future::ready(response)
        };
        match timeout(FIRST_WORD, stream.fill_buf()).await {
            Ok(Ok([TLS_HANDSHAKE, ..])) if !self.gate.tenant.policy().must_not_read(destination) => {
                let Ok(stream) = self.accept_tls(stream, destination, false).await else { return };
                serve_http(stream, false, answer).await;
            }
            Ok(Ok(start)) if memchr::memmem::find(start, b" HTTP/1.").is_some() => {
                serve_http(stream, false, answer).await
            }
            _ => {}
        }
    }
}

async fn relay(mut near: impl Io, mut far: impl Io) {
    let _ = copy_bidirectional_with_sizes(&mut near, &mut far, PIECE, PIECE).await;
}

/// Returns when the connection ends, or has switched to another protocol.
async fn serve_http<F>(stream: impl Io, is_http2: bool, answer: impl Fn(Request<Incoming>) -> F)
where
    F: Future<Output = Response<Body>> + Send + 'static,
{
    let service = service_fn(move |request| futures_util::FutureExt::map(answer(request), Ok::<_, Infallible>));
    let stream = TokioIo::new(stream);
    let _ = if is_http2 {
        let mut server = http2::Builder::new(TokioExecutor::new());
        server.initial_stream_window_size(STREAM_WINDOW).initial_connection_window_size(CONNECTION_WINDOW);
        server.max_concurrent_streams(MAX_HTTP2_STREAMS).max_header_list_size(MAX_HEAD as u32).auto_date_header(false);
        server.serve_connection(stream, service).await
    } else {
        let mut server = http1::Builder::new();
        server.preserve_header_case(true).title_case_headers(true).max_buf_size(MAX_HEAD).auto_date_header(false);
        server.serve_connection(stream, service).with_upgrades().await
    };
}
