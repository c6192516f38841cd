//! The listeners: the front door, the control socket, which serves the same routes, and the admin listener.

mod api;
mod auth;
mod connection;
mod forward;
mod headers;
mod invoke;
mod origin;
mod problem;
mod queued;
mod relay;
mod request_body;
mod response_body;
mod route;
mod tls;
mod websocket;

use std::fs;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::ServerHandle;
use actix_web::{HttpResponse, HttpServer, guard, middleware, web};
use anyhow::Context;
use socket2::{SockRef, TcpKeepalive};
use tokio::sync::SetOnce;

use crate::config::{Door, ServerSettings};
use crate::data_dir::DataDir;
use crate::db::Report;
use crate::error::{Code, Result};
use crate::functions::Functions;
use crate::keys::Keys;
use crate::sandboxes::Sandboxes;
use crate::triggers::Triggers;

/// How long requests in flight may take after SIGTERM.
const DRAIN_SECONDS: u64 = 120;
/// How long a request waits for a server that is still starting.
const STARTUP_PATIENCE: Duration = Duration::from_secs(30);
const KEEP_ALIVE: Duration = Duration::from_secs(75);
const REQUEST_HEAD_DEADLINE: Duration = Duration::from_secs(10);
/// After an answer to a request that was not read to its end, the rest is discarded for this long: a close with unread
/// bytes is a reset, which can destroy that answer.
const LINGER: Duration = Duration::from_secs(5);
/// For a peer that has vanished, or that takes none of what is sent.
const PEER_DEADLINE: Duration = Duration::from_secs(300);
/// Left to itself, the kernel holds megabytes for a slow caller, and its progress shows only in steps of that size.
const MAX_UNSENT_BYTES: u32 = 128 << 10;
const MAX_HTTP2_STREAMS: u32 = 256;
const MAX_HEAD_BYTES: u32 = 128 << 10;

pub struct App {
    pub functions: Arc<Functions>,
    pub sandboxes: Arc<Sandboxes>,
    pub triggers: Arc<Triggers>,
    pub keys: Keys,
    /// In a cluster: how this host calls the others.
    pub host_tls: Option<Arc<rustls::ClientConfig>>,
}

impl App {
    /// Fills in what changes as the host works.
    pub fn report(&self, report: &mut Report) {
        let (host, functions) = (&self.functions.services.host, self.functions.all());
        report.fingerprint.get_or_insert_with(|| host.runtime().fingerprint().clone());
        (report.memory_used, report.memory_limit) = host.memory();
        report.live_sandboxes = self.sandboxes.states().into_iter().filter(|state| state.is_live()).count();
        let full = functions.iter().filter(|function| function.pool.is_full()).map(|function| function.pool.source());
        report.full =
            full.map(|version| (version.record.function.org.clone(), version.record.function.name.clone())).collect();
    }
}

/// The front door, as a client on this host reaches it.
struct OwnUrl(String);

impl OwnUrl {
    fn new(settings: &ServerSettings, mut front: SocketAddr) -> Self {
        if settings.tls.is_some() {
            // A certificate is for a name.
            return Self(format!("https://api.{}:{}", settings.door.domain, front.port()));
        } else if front.ip().is_unspecified() {
            front.set_ip(if front.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        Self(format!("http://{front}"))
    }
}

/// Set once the server can run a sandbox.
type Readiness = web::Data<SetOnce<App>>;

async fn when_ready(readiness: &Readiness) -> Result<&App> {
    if let Some(app) = readiness.get() {
        return Ok(app);
    }
    let starting = |_| Code::Unavailable.because("the server is still starting; its output shows what it is doing");
    tokio::time::timeout(STARTUP_PATIENCE, readiness.wait()).await.map_err(starting)
}

/// What each of a listener's workers is made from.
#[derive(Clone)]
struct Routes {
    readiness: Readiness,
    door: web::Data<Door>,
    url: web::Data<OwnUrl>,
    is_in_cluster: bool,
}

enum Sockets {
    Front(TcpListener, Option<rustls::ServerConfig>, UnixListener),
    Hosts(TcpListener, rustls::ServerConfig),
}

impl Routes {
    fn serve(self, sockets: Sockets) -> std::io::Result<ServerHandle> {
        let is_for_hosts = matches!(sockets, Sockets::Hosts(..));
        let server = HttpServer::new(move || {
            let domain = self.door.domain.clone();
            let by_host = guard::fn_guard(move |request| route::function_by_host(request.head(), &domain).is_some());
            let app = actix_web::App::new();
            if is_for_hosts { app.app_data(origin::FromHost) } else { app }
                .app_data(self.readiness.clone())
                .app_data(self.door.clone())
                .app_data(self.url.clone())
                .app_data(Rc::new(relay::Lines::default()))
                .wrap(middleware::from_fn({
                    let is_in_cluster = self.is_in_cluster;
                    move |request, next| relay::attend(request, next, is_in_cluster)
                }))
                .wrap(middleware::from_fn(connection::attend))
                .configure(|routes| api::e2b::data_plane(routes, self.door.domain.clone()))
                .service(web::scope("").guard(by_host).default_service(web::to(invoke::handle)))
                .configure(probes)
                .configure(api::routes)
                .configure(api::e2b::control_plane)
                .default_service(web::to(invoke::handle))
        })
        .on_connect(origin::note_peer)
        // Otherwise a client that has left would hold its sandbox until the function next writes.
        .h1_allow_half_closed(false)
        .h2_max_concurrent_streams(MAX_HTTP2_STREAMS)
        .h2_max_header_list_size(MAX_HEAD_BYTES)
        .keep_alive(KEEP_ALIVE)
        .client_request_timeout(REQUEST_HEAD_DEADLINE)
        .tls_handshake_timeout(REQUEST_HEAD_DEADLINE)
        .client_disconnect_timeout(LINGER)
        .shutdown_timeout(DRAIN_SECONDS)
        .tcp_nodelay(true)
        .disable_signals();
        let server = match sockets {
            Sockets::Front(front, Some(tls), control) => server.listen_rustls_0_23(front, tls)?.listen_uds(control)?,
            Sockets::Front(front, None, control) => server.listen(front)?.listen_uds(control)?,
            Sockets::Hosts(listener, tls) => server.listen_rustls_0_23(listener, tls)?,
        };
        let server = server.run();
        let handle = server.handle();
        tokio::spawn(server);
        Ok(handle)
    }
}

pub struct Listeners {
    pub scheme: &'static str,
    pub front: SocketAddr,
    pub admin: SocketAddr,
    routes: Routes,
    for_requests: Vec<ServerHandle>,
    for_admin: ServerHandle,
}

impl Listeners {
    pub fn start(settings: &ServerSettings, data: &DataDir, ready: Arc<SetOnce<App>>) -> anyhow::Result<Self> {
        let tls = settings.tls.as_ref().map(tls::server_config).transpose()?;
        let (front, admin) = (bind(&settings.listen, "--listen")?, bind(&settings.admin_listen, "--admin-listen")?);
        let addresses = (front.local_addr()?, admin.local_addr()?);
        let control = data.control_socket().and_then(|socket| {
            // The data dir's lock is held, so a socket that is there has no server.
            let _ = fs::remove_file(&socket.path);
            UnixListener::bind(&socket.path)
        });
        let routes = Routes {
            readiness: ready.into(),
            door: web::Data::new(settings.door.clone()),
            url: web::Data::new(OwnUrl::new(settings, addresses.0)),
            is_in_cluster: settings.cluster.is_some(),
        };
        let (for_admin, control) = (routes.readiness.clone(), control.context("cannot make the control socket")?);
        let front = routes.clone().serve(Sockets::Front(front, tls, control))?;

        let admin = HttpServer::new(move || {
            actix_web::App::new()
                .app_data(for_admin.clone())
                .configure(probes)
                .route("/metrics", web::get().to(metrics))
        })
        .workers(1)
        .disable_signals()
        .listen(admin)?
        .run();

        let for_admin = admin.handle();
        tokio::spawn(admin);
        let scheme = if settings.tls.is_some() { "https" } else { "http" };
        Ok(Self { scheme, front: addresses.0, admin: addresses.1, routes, for_requests: vec![front], for_admin })
    }

    /// Serves the same routes to the other hosts of a cluster.
    pub fn admit_hosts(&mut self, listener: TcpListener, tls: rustls::ServerConfig) -> std::io::Result<()> {
        self.routes.clone().serve(Sockets::Hosts(listener, tls)).map(|handle| self.for_requests.push(handle))
    }

    /// Takes no more connections, and waits for the requests in flight.
    pub async fn drain(&self) {
        for listener in &self.for_requests {
            listener.stop(true).await;
        }
        self.for_admin.stop(false).await;
    }
}

fn bound_waits(socket: &SockRef<'_>) -> std::io::Result<()> {
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEP_ALIVE))?;
    socket.set_tcp_user_timeout(Some(PEER_DEADLINE))?;
    socket.set_tcp_notsent_lowat(MAX_UNSENT_BYTES)
}

pub fn bind(address: &str, flag: &str) -> anyhow::Result<TcpListener> {
    let listener = TcpListener::bind(address)
        .with_context(|| format!("cannot listen on {address}; give another HOST:PORT with {flag}"))?;
    // Connections inherit these.
    let socket = SockRef::from(&listener);
    bound_waits(&socket)?;
    // The standard library's backlog is too short for a burst.
    socket.listen(4096)?;
    Ok(listener)
}

fn probes(routes: &mut web::ServiceConfig) {
    let ready = async |readiness: Readiness| match readiness.get() {
        Some(app) => match &app.functions.services.cluster {
            Some(cluster) if cluster.is_draining() => Err(Code::Unavailable.because("this host is draining")),
            cluster => cluster.iter().try_for_each(|cluster| cluster.check_grace()).map(|()| "ready\n"),
        },
        None => Err(Code::Unavailable.because("the server is still starting")),
    };
    routes.route("/healthz", web::to(async || "alive\n")).route("/readyz", web::to(ready));
}

async fn metrics(readiness: Readiness) -> Result<HttpResponse> {
    let app = when_ready(&readiness).await?;
    app.triggers.measure().await;
    let text =
        app.functions.render_metrics(&app.sandboxes.states()).map_err(|error| Code::Unavailable.because(error))?;
    Ok(HttpResponse::Ok().content_type(prometheus::TEXT_FORMAT).body(text))
}

/// For the requests that Hearth itself makes.
pub fn client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .connect_timeout(Duration::from_secs(15))
        .user_agent(concat!("hearth/", env!("CARGO_PKG_VERSION")))
}
