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
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_model::config::{RoutingConfig, ServerSettings};
use tokio::sync::SetOnce;

use self::body_memory::BodyMemory;
pub use self::listeners::Listeners;

/// How long a request waits for a server that is still starting.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);

/// The front door, as a client on this host reaches it.
struct OwnUrl(String);

impl OwnUrl {
    fn new(settings: &ServerSettings, mut front: SocketAddr) -> Self {
        if settings.tls.is_some() {
            // A certificate is for a name.
            return Self(format!("https://api.{}:{}", settings.routing.domain, front.port()));
        } else if front.ip().is_unspecified() {
            front.set_ip(if front.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
        }
        Self(format!("http://{front}"))
    }
}

/// Set once the server can run a sandbox.
type Readiness = web::Data<SetOnce<Arc<Engine>>>;

async fn when_ready(readiness: &Readiness) -> Result<&Arc<Engine>> {
    if let Some(engine) = readiness.get() {
        return Ok(engine);
    }
    let starting = |_| Code::Unavailable.because("the server is still starting; its output shows what it is doing");
    tokio::time::timeout(STARTUP_TIMEOUT, readiness.wait()).await.map_err(starting)
}
