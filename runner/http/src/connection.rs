//! A middleware for every route, which works around two ways in which actix treats a request's connection.
//!
//! - On HTTP/2, actix goes on with a request whose caller has left. The middleware drops the handler and the response's
//!   body instead, as actix does on HTTP/1.
//! - If a handler drops a chunked body, actix reads that body to its end, which may never come. The middleware holds on
//!   to the body until the response has ended, and actix then closes the connection.

use std::cell::RefCell;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use actix_web::HttpMessage;
use actix_web::body::{BodySize, BoxBody, MessageBody};
use actix_web::dev::{Payload, ServiceRequest, ServiceResponse};
use actix_web::error::PayloadError;
use actix_web::http::Version;
use actix_web::middleware::Next;
use bytes::Bytes;
use futures_util::future::LocalBoxFuture;
use futures_util::{FutureExt, Stream, StreamExt};
use hearth_engine::error::Code;

use crate::problem::HttpError;

/// How often an HTTP/2 request is checked for a caller who has left.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
const CALLER_LEFT: &str = "the caller has left";

pub async fn middleware(mut request: ServiceRequest, next: Next<BoxBody>) -> actix_web::Result<ServiceResponse> {
    let version = request.version();
    if version != Version::HTTP_2 && !request.headers().contains_key("transfer-encoding") {
        return next.call(request).await;
    }

    let payload = SharedPayload::new(request.take_payload());
    request.set_payload(Payload::Stream { payload: Box::pin(payload.clone()) });
    let mut caller_left = payload.hold_until_caller_leaves(version).boxed_local();
    let response = tokio::select! {
        biased;
        response = next.call(request) => response?,
        () = &mut caller_left => return Err(HttpError(Code::Invalid.because(CALLER_LEFT)).into()),
    };
    Ok(response.map_body(|_, body| WatchedBody { body, caller_left }.boxed()))
}

/// A request's body that both the handler and the middleware hold.
#[derive(Clone)]
struct SharedPayload(Rc<RefCell<PayloadState>>);

struct PayloadState {
    payload: Payload,
    /// Whether the handler has read the body to its end, or to an error.
    has_ended: bool,
}

impl SharedPayload {
    fn new(payload: Payload) -> Self {
        Self(Rc::new(RefCell::new(PayloadState { payload, has_ended: false })))
    }

    /// Keeps the body alive, and returns when an HTTP/2 caller has left. On HTTP/1 this never returns, because actix
    /// itself drops the request.
    async fn hold_until_caller_leaves(self, version: Version) {
        if version != Version::HTTP_2 {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if self.is_reset() {
                return;
            }
        }
    }

    /// Returns whether the caller has reset the HTTP/2 stream. A body that has ended yields an error after a reset, but
    /// wakes no task for it, so this has to be polled. A body that has not ended is left for the handler to read.
    fn is_reset(&self) -> bool {
        let mut state = self.0.borrow_mut();
        state.has_ended && matches!(state.payload.next().now_or_never(), Some(Some(Err(_))))
    }
}

impl Stream for SharedPayload {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let mut state = self.0.borrow_mut();
        let chunk = ready!(state.payload.poll_next_unpin(cx));
        state.has_ended = !matches!(chunk, Some(Ok(_)));
        Poll::Ready(chunk)
    }
}

/// A response body that fails when the caller leaves.
struct WatchedBody {
    body: BoxBody,
    /// This future also keeps the request's body alive.
    caller_left: LocalBoxFuture<'static, ()>,
}

impl MessageBody for WatchedBody {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Self::Error>>> {
        if let Poll::Ready(chunk) = Pin::new(&mut self.body).poll_next(cx) {
            return Poll::Ready(chunk);
        }
        ready!(self.caller_left.poll_unpin(cx));
        Poll::Ready(Some(Err(CALLER_LEFT.into())))
    }
}
