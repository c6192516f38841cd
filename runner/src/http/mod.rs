//! HTTP, as the server speaks it: the front door, `/v1`, and the dashboard.

mod admin;
mod api;
mod auth;
mod body_memory;
mod connection;
mod forward;
mod headers;
mod invoke;
mod listeners;
mod origin;
mod problem;
mod queued;
mod relay;
mod request_body;
mod response_body;
mod route;
mod tls;
mod websocket;

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use actix_web::web;
use tokio::sync::SetOnce;

pub use self::body_memory::BodyMemory;
pub use self::listeners::{Listeners, bind};
use crate::config::{Door, ServerSettings};
use crate::db::Report;
use crate::error::{Code, Result};
use crate::functions::Functions;
use crate::keys::Keys;
use crate::logs::LogReader;
use crate::sandboxes::Sandboxes;
use crate::triggers::Triggers;

/// How long a request waits for a server that is still starting.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);

pub struct App {
    pub functions: Arc<Functions>,
    pub sandboxes: Arc<Sandboxes>,
    pub triggers: Arc<Triggers>,
    pub keys: Keys,
    pub body_memory: BodyMemory,
    pub log_reader: LogReader,
    /// In a cluster: how this host calls the others.
    pub host_tls: Option<Arc<rustls::ClientConfig>>,
}

impl App {
    /// Fills in what changes as the host works.
    pub fn report(&self, report: &mut Report) {
        let host = &self.functions.services.host;
        let functions = self.functions.all();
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
    tokio::time::timeout(STARTUP_TIMEOUT, readiness.wait()).await.map_err(starting)
}

/// For the requests that Hearth itself makes.
pub fn client_builder() -> reqwest::ClientBuilder {
    reqwest::Client::builder()
        .connect_timeout(Duration::from_secs(15))
        .user_agent(concat!("hearth/", env!("CARGO_PKG_VERSION")))
}
