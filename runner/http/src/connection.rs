//! Mends two of actix's ways with a request's connection, for every route.
//!
//! - On HTTP/2 it goes on with a request whose caller has left. Here that drops the handler and the body, as on HTTP/1.
//! - It reads a chunked body that the handler has dropped to its end, which may never come. Here the body is held until
//!   the response is over, and actix then closes the connection.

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

const LOOK_EVERY: Duration = Duration::from_millis(250);

pub async fn attend(mut request: ServiceRequest, next: Next<BoxBody>) -> actix_web::Result<ServiceResponse> {
    let is_http2 = request.version() == Version::HTTP_2;
    if !is_http2 && !request.headers().contains_key("transfer-encoding") {
        return next.call(request).await;
    }
    let payload = Shared(Rc::new(RefCell::new(Reading { payload: request.take_payload(), is_over: false })));
    request.set_payload(Payload::Stream { payload: Box::pin(payload.clone()) });
    let mut departure = payload.departure(is_http2).boxed_local();
    let response = tokio::select! {
        biased;
        response = next.call(request) => response?,
        () = &mut departure => return Err(crate::problem::HttpError(Code::Invalid.because("the caller has left")).into()),
    };
    Ok(response.map_body(|_, body| Attended { body, departure }.boxed()))
}

struct Reading {
    payload: Payload,
    is_over: bool,
}

#[derive(Clone)]
struct Shared(Rc<RefCell<Reading>>);

impl Shared {
    /// A finished HTTP/2 body yields an error once its stream is reset, but wakes nobody for that.
    async fn departure(self, can_tell: bool) {
        if !can_tell {
            return std::future::pending().await;
        }
        loop {
            tokio::time::sleep(LOOK_EVERY).await;
            let reading = &mut *self.0.borrow_mut();
            if reading.is_over && matches!(reading.payload.next().now_or_never(), Some(Some(Err(_)))) {
                return;
            }
        }
    }
}

impl Stream for Shared {
    type Item = Result<Bytes, PayloadError>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let reading = &mut *self.0.borrow_mut();
        let piece = ready!(reading.payload.poll_next_unpin(cx));
        reading.is_over = !matches!(piece, Some(Ok(_)));
        Poll::Ready(piece)
    }
}

struct Attended {
    body: BoxBody,
    /// Also holds the request's body.
    departure: LocalBoxFuture<'static, ()>,
}

impl MessageBody for Attended {
    type Error = Box<dyn std::error::Error>;

    fn size(&self) -> BodySize {
        self.body.size()
    }

    fn poll_next(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Bytes, Self::Error>>> {
        match Pin::new(&mut self.body).poll_next(cx) {
            Poll::Pending => self.departure.poll_unpin(cx).map(|()| Some(Err("the caller has left".into()))),
            piece => piece,
        }
    }
}
