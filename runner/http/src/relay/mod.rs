//! What every route gains in a cluster. A handler that cannot do a request here fails with an `ForwardTarget`, and the request
//! then goes to the host that can. What a kept sandbox answers passes only while this host has its lease.

mod connection_pool;
mod hop;
mod replay_body;

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::http::ConnectionType;
use actix_web::middleware::Next;
use actix_web::{HttpMessage, HttpRequest, HttpResponse};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use hearth_engine::Engine;
use hearth_engine::cluster::{Cluster, HostLease};
use hearth_engine::error::{Code, ForwardTarget, Result};
use hearth_engine::sandboxes::{Location, SandboxHandle};
use tokio::time::{Instant, sleep};

pub use self::connection_pool::ConnectionPool;
use self::hop::{Hop, Pieces};
use self::replay_body::ReplayBody;
use super::origin::Origin;
use super::{Readiness, headers};
use crate::problem::HttpError;

const MAX_HOPS: u8 = 6;
const RETRY_AFTER: Duration = Duration::from_millis(200);
const NODE: &str = "hearth-node";

/// Set once the request is for a kept sandbox of this host.
#[derive(Clone, Default)]
struct Fence(Rc<std::cell::Cell<bool>>);

pub fn fenced(request: &HttpRequest, kept: Arc<SandboxHandle>) -> Arc<SandboxHandle> {
    request.extensions().get::<Fence>().inspect(|fence| fence.0.set(true));
    kept
}

pub async fn attend(
    mut request: ServiceRequest,
    next: Next<BoxBody>,
    is_in_cluster: bool,
) -> actix_web::Result<ServiceResponse> {
    let readiness = request.app_data::<Readiness>().filter(|_| is_in_cluster).cloned();
    let engine = match &readiness {
        Some(readiness) if ["/healthz", "/readyz"].contains(&request.path()) => readiness.get(),
        Some(readiness) => Some(super::when_ready(readiness).await.map_err(HttpError)?),
        None => None,
    };
    let Some((engine, cluster)) = engine.and_then(|engine| Some((engine, engine.cluster()?))) else {
        return next.call(request).await;
    };
    if request.path() != "/healthz" {
        cluster.check_grace().map_err(HttpError)?;
    }
    let tape = ReplayBody::new(request.take_payload());
    let fence = Fence::default();
    request.set_payload(Payload::Stream { payload: Box::pin(tape.clone()) });
    request.extensions_mut().insert(fence.clone());
    let fall = async {
        loop {
            cluster.host_lease.end().await;
            if fence.0.get() {
                return;
            }
        }
    };
    let (request, mut response) = tokio::select! {
        biased;
        response = next.call(request) => response?.into_parts(),
        () = fall => return Err(HttpError(HostLease::refusal()).into()),
    };
    let target = response.extensions_mut().remove::<ForwardTarget>();
    if let Some(target) = target
        && Origin::of(&request).hops < MAX_HOPS
        && let Some(pieces) = tape.clone().rewind()
    {
        let outcome = Box::pin(pass_on(engine, cluster, &request, pieces, &target)).await;
        response = outcome.unwrap_or_else(|error| crate::problem::response(&error));
    } else if fence.0.get() {
        cluster.host_lease.check().map_err(HttpError)?;
        response = response.map_body(|_, body| Fenced::new(body, cluster.host_lease.clone()).boxed());
    }
    tape.stop_copying();
    if !response.headers().contains_key(NODE) {
        headers::append(response.headers_mut(), NODE, &cluster.node);
    }
    // So that callers have no connection to lose when it goes.
    if cluster.is_stopping() && !response.head().upgrade() {
        response.head_mut().set_connection_type(ConnectionType::Close);
    }
    Ok(ServiceResponse::new(request, response))
}

/// Nothing is sent until a host has been reached, so a dead owner is simply waited out.
async fn pass_on(
    engine: &Engine,
    cluster: &Arc<Cluster>,
    request: &HttpRequest,
    pieces: impl Pieces,
    target: &ForwardTarget,
) -> Result<HttpResponse> {
    let (lines, tls) = request.app_data::<Rc<ConnectionPool>>().zip(engine.host_tls()).ok_or_else(|| target.clone())?;
    // What other hosts remember may point back here.
    let began = Instant::now();
    let mut may_recall = Origin::of(request).hops == 0;
    loop {
        let node = match target {
            ForwardTarget::Host(node) => Some(node.clone()),
            ForwardTarget::HostWithRoom(function) => cluster.host_with_room(function.as_ref()),
            _ if may_recall && let Some(owner) = cluster.known_owner(target).await => Some(owner),
            _ => match engine.sandboxes.locate(cluster, target).await? {
                Location::OtherHost(owner) => Some(owner),
                Location::Here(_) | Location::Nowhere => None,
            },
        };
        // A handler cannot be called twice, so a request that is for this host after all comes in again.
        let node = node.unwrap_or_else(|| cluster.node.clone());
        let cause = match lines.take(tls, &node, || cluster.address_of(&node)).await {
            Ok(line) => {
                engine.count_forwarded();
                let hop = Hop { cluster: cluster.clone(), lines: lines.clone(), node: node.clone(), line };
                let outcome = hop.exchange(request, pieces).await;
                if !outcome.as_ref().is_ok_and(|response| response.headers().get(NODE).is_some_and(|it| *it == node)) {
                    cluster.owners.invalidate(target).await;
                }
                return outcome;
            }
            Err(cause) => cause,
        };
        cluster.shun(&node);
        if matches!(target, ForwardTarget::Host(_)) || began.elapsed() > 2 * cluster.settings.lease {
            let address = cluster.address_of(&node).unwrap_or_default();
            tracing::warn!(
                "{node} cannot be reached at {address}: {cause}; check its `cluster.listen` and `cluster.advertise`"
            );
            return Err(Code::Unavailable.because(format!("the host {node} cannot be reached from this one")));
        } else if !matches!(target, ForwardTarget::HostWithRoom(_)) || node == cluster.node {
            sleep(RETRY_AFTER).await;
        }
        may_recall = false;
    }
}

/// A body that breaks off when the lease does.
struct Fenced {
    body: BoxBody,
    host_lease: Arc<HostLease>,
    end: LocalBoxFuture<'static, ()>,
}

impl Fenced {
    fn new(body: BoxBody, host_lease: Arc<HostLease>) -> Self {
        Self { body, host_lease: host_lease.clone(), end: async move { host_lease.end().await }.boxed_local() }
    }
}

impl MessageBody for Fenced {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<std::result::Result<Bytes, Self::Error>>> {
        let piece = Pin::new(&mut self.body).poll_next(cx);
        if piece.is_pending() {
            ready!(self.end.poll_unpin(cx));
        } else if self.host_lease.holds() {
            return piece;
        }
        Poll::Ready(Some(Err(HostLease::refusal().into())))
    }
}
