//! The state that the handlers of all listeners share.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use actix_web::web;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_model::config::{CertificateSource, RoutingConfig, ServerSettings};
use tokio::sync::SetOnce;

use crate::admin::{CallSlots, SignInLinks};
use crate::api::mcp::MessageSlots;
use crate::body_memory::BodyMemory;
use crate::own_client::OwnClient;
use crate::tls::Certificates;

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

/// All of the shared state. A handler can extract the whole as `web::Data<AppData>`, or a `web::Data` field by its type.
pub struct AppData {
    pub engine_cell: EngineCell,
    pub routing: web::Data<RoutingConfig>,
    pub own_url: web::Data<OwnUrl>,
    pub body_memory: web::Data<BodyMemory>,
    /// This is `None` if the front door speaks plain HTTP.
    pub certificates: Option<Arc<Certificates>>,
    pub own_client: OwnClient,
    pub mcp_slots: MessageSlots,
    pub call_slots: CallSlots,
    pub sign_in_links: SignInLinks,
}

impl AppData {
    /// Makes the state, and each of its `web::Data` fields, available to the handlers of one worker.
    pub fn register(data: &web::Data<Self>, config: &mut web::ServiceConfig) {
        config
            .app_data(data.clone())
            .app_data(data.engine_cell.clone())
            .app_data(data.routing.clone())
            .app_data(data.own_url.clone())
            .app_data(data.body_memory.clone());
    }
}

/// The URL at which a client on this host reaches the front door.
pub struct OwnUrl(pub String);

impl OwnUrl {
    /// Returns the URL for a front door that is bound to the address `front`.
    pub fn new(settings: &ServerSettings, front: SocketAddr) -> Self {
        let Some(tls) = &settings.tls else { return Self(format!("http://{}", reachable_address(front))) };
        // The certificate is valid for a name, and not for an address.
        let domain = &settings.routing.domain;
        let mut name = &format!("api.{domain}");
        if let CertificateSource::Acme(acme) = tls
            && !acme.names.contains(name)
        {
            // Any other name beneath the domain belongs to a function.
            name = acme.names.iter().find(|listed| !listed.ends_with(&format!(".{domain}"))).unwrap_or(name);
        }
        Self(format!("https://{name}:{}", front.port()))
    }
}

/// Returns the address at which a client on this host reaches a listener that is bound to `address`.
pub fn reachable_address(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(if address.is_ipv4() { Ipv4Addr::LOCALHOST.into() } else { Ipv6Addr::LOCALHOST.into() });
    }
    address
}
