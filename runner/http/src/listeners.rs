//! The sockets: the front door; the control socket and the one for other hosts, which serve the same routes; and the
//! admin listener.

use std::fs;
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::dev::{ServerHandle, ServiceRequest};
use actix_web::{HttpServer, guard, middleware, web};
use anyhow::Context;
use hearth_engine::Engine;
use hearth_engine::data_dir::DataDir;
use hearth_engine::failpoint::hurried;
use hearth_engine::net::{KEEP_ALIVE, bind};
use hearth_model::config::ServerSettings;
use rustix::process::{Resource, getrlimit};
use tokio::sync::SetOnce;

use super::{OwnUrl, Readiness, RoutingConfig, admin, api, connection, invoke, origin, relay, route, tls};
use crate::BodyMemory;

/// How long requests in flight may take after SIGTERM.
const DRAIN_SECONDS: u64 = 120;
const REQUEST_HEAD_DEADLINE: Duration = Duration::from_secs(10);
/// After an answer to a request that was not read to its end, the rest is discarded for this long: a close with unread
/// bytes is a reset, which can destroy that answer.
const LINGER: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS_FOR_A_WORKER: u64 = 25_600;
const MAX_HTTP2_STREAMS: u32 = 256;
const MAX_HEAD_BYTES: u32 = 128 << 10;

/// What each of a listener's workers is made from.
#[derive(Clone)]
struct Routes {
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    url: web::Data<OwnUrl>,
    body_memory: Arc<BodyMemory>,
    is_in_cluster: bool,
}

enum Sockets {
    Front(TcpListener, Option<rustls::ServerConfig>, UnixListener),
    Hosts(TcpListener, rustls::ServerConfig),
}

impl Routes {
    fn share(&self, routes: &mut web::ServiceConfig) {
        routes.app_data(self.readiness.clone()).app_data(self.door.clone()).app_data(self.url.clone());
        routes.app_data(self.body_memory.clone());
        routes.app_data(Rc::new(relay::ConnectionPool::default()));
    }

    fn serve(self, sockets: Sockets) -> std::io::Result<ServerHandle> {
        let is_for_hosts = matches!(sockets, Sockets::Hosts(..));
        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        let server = HttpServer::new(move || {
            let domain = self.door.domain.clone();
            let by_host = guard::fn_guard(move |request| route::function_by_host(request.head(), &domain).is_some());
            let app = actix_web::App::new();
            if is_for_hosts { app.app_data(origin::FromHost) } else { app }
                .configure(|routes| self.share(routes))
                .wrap(middleware::from_fn({
                    let is_in_cluster = self.is_in_cluster;
                    move |request, next| relay::attend(request, next, is_in_cluster)
                }))
                .wrap(middleware::from_fn(connection::attend))
                .configure(|routes| api::e2b::data_plane(routes, self.door.domain.clone()))
                .service(web::scope("").guard(by_host).default_service(web::to(invoke::handle)))
                .configure(admin::probes)
                .configure(api::routes)
                .configure(api::e2b::control_plane)
                .default_service(web::to(invoke::handle))
        })
        .on_connect(origin::note_peer)
        .workers(workers)
        .max_connections(connections_for_each(workers))
        // This bounds the TLS handshakes under way. Were it lower, a few silent callers would keep all others out.
        .max_connection_rate(connections_for_each(workers))
        // Otherwise a client that has left would hold its sandbox until the function next writes.
        .h1_allow_half_closed(false)
        .h2_max_concurrent_streams(MAX_HTTP2_STREAMS)
        .h2_max_header_list_size(MAX_HEAD_BYTES)
        .keep_alive(hurried(KEEP_ALIVE))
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
    pub fn start(settings: &ServerSettings, data: &DataDir, ready: Arc<SetOnce<Arc<Engine>>>) -> anyhow::Result<Self> {
        let tls = settings.tls.as_ref().map(tls::server_config).transpose()?;
        let front = bind(&settings.listen, "--listen")?;
        let admin = bind(&settings.admin_listen, "--admin-listen")?;
        let addresses = (front.local_addr()?, admin.local_addr()?);
        let control = data.control_socket().and_then(|socket| {
            // The data dir's lock is held, so a socket that is there has no server.
            let _ = fs::remove_file(&socket.path);
            UnixListener::bind(&socket.path)
        });
        let routes = Routes {
            readiness: ready.into(),
            door: web::Data::new(settings.routing.clone()),
            url: web::Data::new(OwnUrl::new(settings, addresses.0)),
            body_memory: Arc::new(BodyMemory::new()),
            is_in_cluster: settings.cluster.is_some(),
        };
        let for_admin = routes.clone();
        let control = control.context("cannot make the control socket")?;
        let front = routes.clone().serve(Sockets::Front(front, tls, control))?;

        let admin = HttpServer::new(move || {
            let is_in_cluster = for_admin.is_in_cluster;
            actix_web::App::new()
                .configure(|routes| for_admin.share(routes))
                .configure(admin::routes)
                .service(
                    web::scope("")
                        .wrap(middleware::from_fn(move |mut request: ServiceRequest, next| {
                            // Another host would take some names for a function's.
                            request.headers_mut().remove("host");
                            relay::attend(request, next, is_in_cluster)
                        }))
                        .configure(api::dashboard_routes),
                )
                .wrap(admin::safe_headers())
        })
        .workers(1)
        .max_connections(connections_for_each(1))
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

/// Callers get half of the open files at most, as sandboxes, the gateway and the database need theirs.
fn connections_for_each(workers: usize) -> usize {
    let files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (files / 2 / workers as u64).clamp(1, MAX_CONNECTIONS_FOR_A_WORKER) as usize
}
