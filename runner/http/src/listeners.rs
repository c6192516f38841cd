//! Opens the server's sockets, and gives each its routes and middleware.
//!
//! The front door, the control socket and the listener for other hosts all serve the same routes. The admin listener
//! serves the probes, the metrics and the dashboard. The internal socket serves `hearth.internal`.

use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, io};

use actix_web::dev::{Server, ServerHandle, ServiceRequest};
use actix_web::http::header::{self, HeaderValue};
use actix_web::{App, HttpServer, guard, middleware, web};
use anyhow::Context;
use hearth_engine::Engine;
use hearth_engine::data_dir::{DataDir, SocketPath};
use hearth_engine::failpoint::hurried;
use hearth_engine::net::{KEEP_ALIVE, bind};
use hearth_model::config::ServerSettings;
use rustix::process::{Resource, getrlimit};
use tokio::sync::SetOnce;

use crate::app_data::{AppData, OwnUrl, reachable_address};
use crate::body_memory::BodyMemory;
use crate::client_info::ClientInfo;
use crate::own_client::OwnClient;
use crate::{admin, api, client_info, connection, forward, internal, invoke, route, tls};

/// How long requests in flight may take once the listeners are told to stop.
const DRAIN_SECONDS: u64 = 120;
/// How long a caller has for the TLS handshake, and again for the head of its request.
const REQUEST_HEAD_TIMEOUT: Duration = Duration::from_secs(10);
/// After the response to a request that was not read to its end, the rest is read and discarded for this long. Closing
/// a socket with unread bytes resets the connection, which can destroy the response before the caller has read it.
const LINGER: Duration = Duration::from_secs(5);
const MAX_CONNECTIONS_PER_WORKER: u64 = 25_600;
const MAX_HTTP2_STREAMS: u32 = 256;
const MAX_HTTP2_HEADER_BYTES: u32 = 128 << 10;

/// The server's running listeners.
pub struct Listeners {
    /// The front door's scheme, `http` or `https`.
    pub scheme: &'static str,
    /// The address of the front door.
    pub front: SocketAddr,
    /// The address of the admin listener.
    pub admin: SocketAddr,
    factory: ServerFactory,
    /// The servers that take calls and API requests.
    main_servers: Vec<ServerHandle>,
    admin_server: ServerHandle,
    internal_server: ServerHandle,
}

impl Listeners {
    /// Opens the front door, the Unix sockets and the admin listener. Requests wait until `engine_cell` is set.
    pub fn start(
        settings: &ServerSettings,
        data_dir: &DataDir,
        engine_cell: Arc<SetOnce<Arc<Engine>>>,
    ) -> anyhow::Result<Self> {
        let front_socket = bind(&settings.listen, "--listen")?;
        let certificates = Arc::new(tls::Certificates::default());
        let tls_config_for = |source| tls::server_config(source, data_dir, certificates.clone());
        let tls = settings.tls.as_ref().map(tls_config_for).transpose()?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let admin_socket = bind(&settings.admin_listen, "--admin-listen")?;
        let front = front_socket.local_addr()?;
        let admin = admin_socket.local_addr()?;
        let control_socket = bind_unix_socket(data_dir.control_socket()?).context("cannot make the control socket")?;
        let internal_socket =
            bind_unix_socket(data_dir.internal_socket()?).context("cannot make the internal socket")?;

        let data = web::Data::new(AppData {
            engine_cell: engine_cell.into(),
            routing: web::Data::new(settings.routing.clone()),
            own_url: web::Data::new(OwnUrl::new(settings, front)),
            body_memory: web::Data::new(BodyMemory::new()),
            certificates: tls.is_some().then_some(certificates),
            own_client: OwnClient::new(data_dir)?,
            mcp_slots: api::mcp::MessageSlots::new(),
            call_slots: admin::CallSlots::new(),
            sign_in_links: admin::SignInLinks::new(data_dir.api_key()),
        });
        let factory = ServerFactory { data, is_in_cluster: settings.cluster.is_some() };
        let front_server = factory.clone().serve_main(Sockets::Callers { front_socket, tls, control_socket })?;
        let admin_server = factory.clone().serve_admin(admin_socket)?;
        let internal_server = factory.clone().serve_main(Sockets::Internal(internal_socket))?;
        Ok(Self { scheme, front, admin, factory, main_servers: vec![front_server], admin_server, internal_server })
    }

    /// Returns the URL at which a client on this host reaches the front door.
    pub fn front_url(&self) -> &str {
        &self.factory.data.own_url.0
    }

    /// Returns a URL that signs one browser in to the dashboard, as the operator.
    pub fn sign_in_link(&self) -> String {
        let token = self.factory.data.sign_in_links.issue(Instant::now());
        format!("http://{}/#/sign-in/{token}", reachable_address(self.admin))
    }

    /// Serves the front door's routes to the other hosts of a cluster.
    pub fn admit_hosts(&mut self, socket: TcpListener, tls: rustls::ServerConfig) -> io::Result<()> {
        let server = self.factory.clone().serve_main(Sockets::Cluster { socket, tls })?;
        self.main_servers.push(server);
        Ok(())
    }

    /// Stops accepting connections, and waits for the requests in flight. The admin listener stops last, and at once.
    pub async fn drain(&self) {
        let waits_for_requests = true;
        for server in &self.main_servers {
            server.stop(waits_for_requests).await;
        }
        let waits_for_admin_requests = false;
        self.admin_server.stop(waits_for_admin_requests).await;
    }

    /// Stops serving `hearth.internal`. Call this only once the sandboxes have finished their work, which may need it.
    pub async fn stop_internal(&self) {
        let waits_for_requests = false;
        self.internal_server.stop(waits_for_requests).await;
    }
}

fn bind_unix_socket(socket: SocketPath) -> io::Result<UnixListener> {
    // This process holds the data dir's lock, so any socket that is already there belongs to a server that has exited.
    let _ = fs::remove_file(&socket.path);
    UnixListener::bind(&socket.path)
}

/// The sockets of one server that takes calls to functions.
enum Sockets {
    Callers { front_socket: TcpListener, tls: Option<rustls::ServerConfig>, control_socket: UnixListener },
    Cluster { socket: TcpListener, tls: rustls::ServerConfig },
    Internal(UnixListener),
}

/// Starts actix servers that share one [`AppData`].
#[derive(Clone)]
struct ServerFactory {
    data: web::Data<AppData>,
    is_in_cluster: bool,
}

impl ServerFactory {
    /// Starts a server for calls to functions and for the API.
    fn serve_main(self, sockets: Sockets) -> io::Result<ServerHandle> {
        let is_in_cluster = self.is_in_cluster;
        let is_cluster_listener = matches!(sockets, Sockets::Cluster { .. });
        let is_internal = matches!(sockets, Sockets::Internal(_));
        let make_app = move || {
            let mut app = App::new();
            // Either scope answers all of a sandbox's requests, so that none can reach the routes below.
            if is_internal {
                app = app.app_data(client_info::InternalListener).service(internal::routes());
            }
            if is_cluster_listener {
                let is_from_sandbox =
                    guard::fn_guard(|request| ClientInfo::of_forwarded(request.head()).sandbox.is_some());
                app = app.app_data(client_info::ClusterListener).service(internal::routes().guard(is_from_sandbox));
            }
            // The middleware that is added last runs first.
            app.configure(|config| self.register_data(config))
                .wrap(middleware::from_fn(move |request, next| forward::middleware(request, next, is_in_cluster)))
                .wrap(middleware::from_fn(connection::middleware))
                .configure(|config| {
                    if !is_internal {
                        main_routes(config, &self.data.routing.domain);
                    }
                })
                .default_service(web::to(invoke::handle))
        };

        let workers = std::thread::available_parallelism().map_or(1, usize::from);
        let max_connections = max_connections_per_worker(workers);
        let server = HttpServer::new(make_app)
            .on_connect(client_info::on_connect)
            .workers(workers)
            .max_connections(max_connections)
            // This bounds the TLS handshakes under way. If it were lower, a few silent callers could keep all others
            // out.
            .max_connection_rate(max_connections)
            // With half-closed connections, a caller who has left would hold a sandbox until the function next writes.
            .h1_allow_half_closed(false)
            .h2_max_concurrent_streams(MAX_HTTP2_STREAMS)
            .h2_max_header_list_size(MAX_HTTP2_HEADER_BYTES)
            // `hurried` lets a test shorten the timeout.
            .keep_alive(hurried(KEEP_ALIVE))
            .client_request_timeout(REQUEST_HEAD_TIMEOUT)
            .tls_handshake_timeout(REQUEST_HEAD_TIMEOUT)
            .client_disconnect_timeout(LINGER)
            .shutdown_timeout(DRAIN_SECONDS)
            .tcp_nodelay(true)
            .disable_signals();

        let server = match sockets {
            Sockets::Callers { front_socket, tls: Some(tls), control_socket } => {
                server.listen_rustls_0_23(front_socket, tls)?.listen_uds(control_socket)?
            }
            Sockets::Callers { front_socket, tls: None, control_socket } => {
                server.listen(front_socket)?.listen_uds(control_socket)?
            }
            Sockets::Cluster { socket, tls } => server.listen_rustls_0_23(socket, tls)?,
            Sockets::Internal(socket) => server.listen_uds(socket)?,
        };
        Ok(spawn(server.run()))
    }

    /// Starts the admin listener's server.
    fn serve_admin(self, socket: TcpListener) -> io::Result<ServerHandle> {
        let is_in_cluster = self.is_in_cluster;
        let make_app = move || {
            let forwarding = middleware::from_fn(move |mut request: ServiceRequest, next| {
                // A forwarded request reaches the main routes, where some host names would select a function.
                request.headers_mut().insert(header::HOST, HeaderValue::from_static("localhost"));
                forward::middleware(request, next, is_in_cluster)
            });
            App::new()
                .configure(|config| self.register_data(config))
                .configure(admin::routes)
                .service(web::scope("").wrap(forwarding).configure(api::dashboard_routes))
                .wrap(admin::security_headers())
        };

        let server = HttpServer::new(make_app)
            .workers(1)
            .max_connections(max_connections_per_worker(1))
            // A terminal's shell ends as soon as its browser has left.
            .h1_allow_half_closed(false)
            .tcp_nodelay(true)
            .disable_signals()
            .listen(socket)?;
        Ok(spawn(server.run()))
    }

    /// Gives one worker the shared state, and a pool of its own for connections to other hosts.
    fn register_data(&self, config: &mut web::ServiceConfig) {
        AppData::register(&self.data, config);
        config.app_data(Rc::new(forward::ConnectionPool::default()));
    }
}

/// Adds the main routes. Routes by host name come first, so that every path of such a host belongs to its sandbox.
fn main_routes(config: &mut web::ServiceConfig, domain: &str) {
    let guard_domain = domain.to_owned();
    // The default service would take `/fn/` too, but only after every other route's pattern had been tried.
    let is_call = guard::fn_guard(move |request| {
        request.head().uri.path().starts_with("/fn/")
            || route::function_by_host(request.head(), &guard_domain).is_some()
    });
    config
        .configure(|config| api::e2b::data_plane(config, domain.to_owned()))
        .service(web::scope("").guard(is_call).default_service(web::to(invoke::handle)))
        .configure(admin::probes)
        .configure(api::routes)
        .configure(api::e2b::control_plane)
        .configure(api::lambda::routes)
        .configure(api::mcp::routes);
}

/// Runs a server in the background, and returns the handle that stops it.
fn spawn(server: Server) -> ServerHandle {
    let handle = server.handle();
    tokio::spawn(server);
    handle
}

/// Shares half of the limit on open files among the workers. Sandboxes, the gateway and the database need the rest.
fn max_connections_per_worker(workers: usize) -> usize {
    let max_files = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    (max_files / 2 / workers as u64).clamp(1, MAX_CONNECTIONS_PER_WORKER) as usize
}
