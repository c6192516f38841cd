//! Stops a kept sandbox's response when this host loses its lease.
//!
//! Another host may then restore the sandbox from a snapshot. Whatever the copy on this host went on to answer would
//! describe state that is lost, so no caller may see it.

use std::cell::Cell;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::ServiceRequest;
use actix_web::{HttpMessage, HttpRequest};
use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::LocalBoxFuture;
use hearth_engine::cluster::HostLease;
use hearth_engine::sandboxes::SandboxHandle;

/// Marks the request as one for a kept sandbox of this host, so that it fails if the host's lease ends. Returns `kept`.
/// Outside a cluster this does nothing.
pub fn require_host_lease(request: &HttpRequest, kept: Arc<SandboxHandle>) -> Arc<SandboxHandle> {
    if let Some(requirement) = request.extensions().get::<LeaseRequirement>() {
        requirement.0.set(true);
    }
    kept
}

/// A flag that a handler sets with [`require_host_lease`], and that the middleware reads.
#[derive(Clone, Default)]
pub struct LeaseRequirement(Rc<Cell<bool>>);

impl LeaseRequirement {
    /// Puts a new flag in the request's extensions, and returns a handle to it.
    pub fn attach_to(request: &ServiceRequest) -> Self {
        let requirement = Self::default();
        request.extensions_mut().insert(requirement.clone());
        requirement
    }

    pub fn is_set(&self) -> bool {
        self.0.get()
    }

    /// Waits until the lease ends at a time when the request requires it.
    pub async fn violated(&self, host_lease: &HostLease) {
        loop {
            host_lease.next_lapse().await;
            if self.is_set() {
                return;
            }
        }
    }
}

/// A response body that fails when the host's lease ends.
pub struct LeaseBoundBody {
    body: BoxBody,
    host_lease: Arc<HostLease>,
    lease_ended: LocalBoxFuture<'static, ()>,
}

impl LeaseBoundBody {
    pub fn new(body: BoxBody, host_lease: Arc<HostLease>) -> Self {
        let watched_lease = host_lease.clone();
        let lease_ended = async move { watched_lease.next_lapse().await }.boxed_local();
        Self { body, host_lease, lease_ended }
    }
}

impl MessageBody for LeaseBoundBody {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Self::Error>>> {
        match Pin::new(&mut self.body).poll_next(cx) {
            Poll::Ready(chunk) if self.host_lease.is_held() => return Poll::Ready(chunk),
            Poll::Ready(_) => {}
            Poll::Pending => ready!(self.lease_ended.poll_unpin(cx)),
        }
        Poll::Ready(Some(Err(HostLease::lost_error().into())))
    }
}
