//! The state that the handlers of all listeners share.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use actix_web::web;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_model::config::{RoutingConfig, ServerSettings};
use tokio::sync::SetOnce;

use crate::api::mcp::McpState;
use crate::body_memory::BodyMemory;

/// How long a request waits for a server that is still starting.
const STARTUP_TIMEOUT: Duration = Duration::from_secs(30);

/// Holds the engine once the server can run a sandbox. The listeners open before that, so the cell starts out empty.
pub type EngineCell = web::Data<SetOnce<Arc<Engine>>>;

/// Returns the engine, and waits for it if the server is still starting.
pub async fn when_ready(engine_cell: &EngineCell) -> Result<&Arc<Engine>> {
    if let Some(engine) = engine_cell.get() {
        return Ok(engine);
    }
    tokio::time::timeout(STARTUP_TIMEOUT, engine_cell.wait())
        .await
        .map_err(|_| Code::Unavailable.because("the server is still starting; its output shows what it is doing"))
}

/// All of the shared state. A handler can extract the whole as `web::Data<AppData>`, or any one field by its type.
pub struct AppData {
    pub engine_cell: EngineCell,
    pub routing: web::Data<RoutingConfig>,
    pub own_url: web::Data<OwnUrl>,
    pub body_memory: web::Data<BodyMemory>,
    pub mcp: web::Data<McpState>,
}

impl AppData {
    /// Makes the state, and each of its fields, available to the handlers of one worker.
    pub fn register(data: &web::Data<Self>, config: &mut web::ServiceConfig) {
        config
            .app_data(data.clone())
            .app_data(data.engine_cell.clone())
            .app_data(data.routing.clone())
            .app_data(data.own_url.clone())
            .app_data(data.body_memory.clone())
            .app_data(data.mcp.clone());
    }
}

/// The URL at which a client on this host reaches the front door.
pub struct OwnUrl(pub String);

impl OwnUrl {
    /// Returns the URL for a front door that is bound to the address `front`.
    pub fn new(settings: &ServerSettings, mut front: SocketAddr) -> Self {
        if settings.tls.is_some() {
            // The certificate is valid for a name, and not for an address.
            return Self(format!("https://api.{}:{}", settings.routing.domain, front.port()));
        }
        if front.ip().is_unspecified() {
            let loopback = if front.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() };
            front.set_ip(loopback);
        }
        Self(format!("http://{front}"))
    }
}
