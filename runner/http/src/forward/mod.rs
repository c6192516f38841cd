//! The middleware that every route gains in a cluster. It does two jobs.
//!
//! - A handler that cannot serve a request on this host fails with a [`ForwardTarget`]. The middleware then forwards
//!   the request to the host that can serve it.
//! - A kept sandbox's response reaches the caller only while this host holds its lease. See [`lease_check`].

mod connection_pool;
mod exchange;
mod lease_check;
mod replay_body;

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use actix_web::body::{BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::http::ConnectionType;
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use hearth_engine::Engine;
use hearth_engine::cluster::{Cluster, HostLease};
use hearth_engine::error::{Code, Error, ForwardTarget, Result};
use hearth_engine::sandboxes::Location;
use tokio::time::{Instant, sleep};

pub use self::connection_pool::ConnectionPool;
use self::exchange::{ChunkStream, HostExchange};
pub use self::lease_check::require_host_lease;
use self::lease_check::{LeaseBoundBody, LeaseRequirement};
use self::replay_body::ReplayBody;
use crate::app_data::{EngineCell, when_ready};
use crate::client_info::ClientInfo;
use crate::headers;
use crate::problem::{self, HttpError};

/// A request is forwarded at most this many times, so that it cannot circle among hosts that disagree.
const MAX_HOPS: u8 = 6;
/// The pause between two attempts to reach the owner of a sandbox.
const RETRY_DELAY: Duration = Duration::from_millis(200);
/// The response header that names the host that handled the request.
const NODE_HEADER: &str = "hearth-node";

/// Runs the handler, and forwards the request if the handler asks for that. Outside a cluster it only runs the handler.
pub async fn middleware(
    mut request: ServiceRequest,
    next: Next<BoxBody>,
    is_in_cluster: bool,
) -> actix_web::Result<ServiceResponse> {
    let engine_cell = if is_in_cluster { request.app_data::<EngineCell>().cloned() } else { None };
    let engine = match &engine_cell {
        // A probe must not wait for the server to start.
        Some(engine_cell) if ["/healthz", "/readyz"].contains(&request.path()) => engine_cell.get(),
        Some(engine_cell) => Some(when_ready(engine_cell).await.map_err(HttpError)?),
        None => None,
    };
    let Some(engine) = engine else { return next.call(request).await };
    let Some(cluster) = engine.cluster() else { return next.call(request).await };
    // A host that has been without its lease for longer than `cluster.grace` refuses all but the liveness probe.
    if request.path() != "/healthz" {
        cluster.check_grace().map_err(HttpError)?;
    }

    let request_body = ReplayBody::new(request.take_payload());
    request.set_payload(Payload::Stream { payload: Box::pin(request_body.clone()) });
    let lease_requirement = LeaseRequirement::attach_to(&request);
    let (request, mut response) = tokio::select! {
        biased;
        response = next.call(request) => response?.into_parts(),
        () = lease_requirement.violated(&cluster.host_lease) => return Err(HttpError(HostLease::lost_error()).into()),
    };

    // If the request cannot be forwarded, the caller gets the handler's response, which says to try again.
    let target = response.extensions_mut().remove::<ForwardTarget>();
    if let Some(target) = target
        && ClientInfo::of(&request).hops < MAX_HOPS
        && let Some(chunks) = request_body.clone().rewind()
    {
        // Boxing keeps this large future out of the future of every request that is served here.
        let outcome = Box::pin(forward(engine, cluster, &request, chunks, &target)).await;
        response = outcome.unwrap_or_else(|error| problem::response(&error));
    } else if lease_requirement.is_set() {
        cluster.host_lease.check().map_err(HttpError)?;
        response = response.map_body(|_, body| LeaseBoundBody::new(body, cluster.host_lease.clone()).boxed());
    }
    request_body.stop_copying();

    set_cluster_headers(cluster, &mut response);
    Ok(ServiceResponse::new(request, response))
}

fn set_cluster_headers(cluster: &Cluster, response: &mut HttpResponse) {
    if !response.headers().contains_key(NODE_HEADER) {
        headers::append(response.headers_mut(), NODE_HEADER, &cluster.node);
    }
    // A host that is stopping closes each connection after its response, so that callers have none to lose when it
    // exits.
    if cluster.is_stopping() && !response.head().upgrade() {
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
}

/// Sends the request to the host that `target` stands for, and returns that host's response.
///
/// Nothing is sent until a host has been reached, so it is safe to keep trying. If a sandbox's owner has died, the
/// attempts go on until its lease ends and another host can take over. They stop after twice the length of a lease, and
/// a request for one named host gets only one attempt.
async fn forward(
    engine: &Engine,
    cluster: &Arc<Cluster>,
    request: &HttpRequest,
    chunks: impl ChunkStream,
    target: &ForwardTarget,
) -> Result<HttpResponse> {
    let pool = request.app_data::<Rc<ConnectionPool>>().ok_or_else(|| target.clone())?;
    let tls = engine.host_tls().ok_or_else(|| target.clone())?;
    let began = Instant::now();
    // Only the first host uses its cache of owners, because stale caches on two hosts could point at each other.
    let mut may_use_cache = ClientInfo::of(request).hops == 0;

    loop {
        let node = choose_host(engine, cluster, target, may_use_cache).await?;
        let cause = match pool.take(tls, &node, || cluster.address_of(&node)).await {
            Ok(connection) => {
                engine.count_forwarded();
                let exchange =
                    HostExchange { cluster: cluster.clone(), pool: pool.clone(), node: node.clone(), connection };
                let outcome = exchange.run(request, chunks).await;
                if !outcome.as_ref().is_ok_and(|response| was_handled_by(response, &node)) {
                    cluster.owners.invalidate(target).await;
                }
                return outcome;
            }
            Err(cause) => cause,
        };

        cluster.mark_unreachable(&node);
        if matches!(target, ForwardTarget::Host(_)) || began.elapsed() > 2 * cluster.settings.lease {
            return Err(report_unreachable(cluster, &node, &cause));
        }
        // If any host will do, the next one can be tried at once.
        let has_alternative = matches!(target, ForwardTarget::HostWithRoom(_)) && node != cluster.node;
        if !has_alternative {
            sleep(RETRY_DELAY).await;
        }
        may_use_cache = false;
    }
}

/// Returns the id of the host to forward to.
async fn choose_host(
    engine: &Engine,
    cluster: &Arc<Cluster>,
    target: &ForwardTarget,
    may_use_cache: bool,
) -> Result<String> {
    let node = match target {
        ForwardTarget::Host(node) => Some(node.clone()),
        ForwardTarget::HostWithRoom(function) => cluster.host_with_room(function.as_ref()),
        _ if may_use_cache && let Some(owner) = cluster.known_owner(target).await => Some(owner),
        _ => match engine.sandboxes.locate(cluster, target).await? {
            Location::OtherHost(owner) => Some(owner),
            Location::Here(_) | Location::Nowhere => None,
        },
    };
    // A handler cannot be called twice, so if the request is for this host after all, this host forwards it to itself.
    Ok(node.unwrap_or_else(|| cluster.node.clone()))
}

/// Returns whether `node` handled the request itself, and did not forward it further.
fn was_handled_by(response: &HttpResponse, node: &str) -> bool {
    response.headers().get(NODE_HEADER).is_some_and(|handler| handler == node)
}

/// Logs the details for the operator, and returns the error for the caller.
fn report_unreachable(cluster: &Cluster, node: &str, cause: &std::io::Error) -> Error {
    let address = cluster.address_of(node).unwrap_or_default();
    tracing::warn!(
        "{node} cannot be reached at {address}: {cause}; check its `cluster.listen` and `cluster.advertise`"
    );
    Code::Unavailable.because(format!("the host {node} cannot be reached from this one"))
}
