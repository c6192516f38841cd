//! One exchange with another host, streaming both ways. That host applies every limit and deadline of the function's.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::error::PayloadError;
use actix_web::http::{ConnectionType, Method, StatusCode, Version};
use actix_web::{HttpRequest, HttpResponse};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use hearth_engine::cluster::Cluster;
use hearth_engine::error::{Code, Result};
use http_body_util::{BodyExt, Empty, StreamBody};
use hyper::body::{Body as _, Frame, Incoming};
use hyper::header::HeaderValue;
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::connection_pool::{Body, ConnectionPool, Line};
use crate::response_body::{
    Cut, Outlet, Relayed, {self},
};
use crate::{headers, websocket};

/// For a caller who takes nothing. The other host has given up by then, unless a function's `timeout` is longer.
const CALLER_TIMEOUT: Duration = Duration::from_secs(300);
const PIECE: usize = 16 << 10;

pub trait Pieces: Stream<Item = std::result::Result<Bytes, PayloadError>> + Unpin + 'static {}
impl<T: Stream<Item = std::result::Result<Bytes, PayloadError>> + Unpin + 'static> Pieces for T {}

pub struct Hop {
    pub cluster: Arc<Cluster>,
    pub lines: Rc<ConnectionPool>,
    pub node: String,
    pub line: Line,
}

fn broke(error: impl ToString) -> Cut {
    Cut::Function(error.to_string())
}

impl Hop {
    pub async fn exchange(mut self, request: &HttpRequest, pieces: impl Pieces) -> Result<HttpResponse> {
        let mut headers = headers::for_host(request);
        let is_sent = Rc::new(Cell::new(true));
        let (body, tunnel): (Body, _) = if websocket::is_asked(request) {
            headers.insert("connection", HeaderValue::from_static("Upgrade"));
            headers.insert("upgrade", HeaderValue::from_static("websocket"));
            (Box::pin(Empty::new().map_err(|never| match never {})), Some(pieces))
        } else {
            (frame(request, pieces, &mut headers, is_sent.clone()).await, None)
        };
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let outgoing = hyper::Request::builder().method(request.method().as_str()).uri(target).body(body);
        let mut outgoing = outgoing.map_err(|error| Code::Invalid.because(error))?;
        *outgoing.headers_mut() = headers;

        let lost = |cause: &dyn std::fmt::Display| {
            Code::Unavailable.because(format!("the host that had the request was lost, perhaps after it ran: {cause}"))
        };
        let mut answer = tokio::select! {
            biased;
            answer = self.line.send_request(outgoing) => answer.map_err(|error| lost(&error))?,
            () = self.cluster.loss_of(&self.node) => return Err(lost(&"its lease has ended")),
        };
        let mut response = HttpResponse::new(StatusCode::from_u16(answer.status().as_u16()).unwrap_or_default());
        headers::copy_back(&answer, response.headers_mut(), |_| true);
        response.head_mut().set_camel_case_headers(true);
        if let Some(caller) = tunnel.filter(|_| answer.status() == 101) {
            let upgrade = hyper::upgrade::on(&mut answer);
            let body =
                Relayed::spawn(BodySize::Stream, CALLER_TIMEOUT, |out| self.splice(upgrade, caller, out), |_| {});
            response.head_mut().set_connection_type(ConnectionType::Upgrade);
            return Ok(response.set_body(body).map_into_boxed_body());
        }
        let size = response_body::size_of(&answer);
        let body = Relayed::spawn(size, CALLER_TIMEOUT, |out| self.pass_back(answer.into_body(), is_sent, out), |_| {});
        let mut response = response.set_body(body).map_into_boxed_body();
        headers::frame_for(request, &mut response);
        Ok(response)
    }

    async fn pass_back(
        self,
        mut body: Incoming,
        is_sent: Rc<Cell<bool>>,
        outlet: Outlet,
    ) -> std::result::Result<(), Cut> {
        while !body.is_end_stream() {
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame,
                () = outlet.caller_left() => return Err(Cut::Caller),
                () = self.cluster.loss_of(&self.node) => return Err(broke("the host was lost")),
            };
            let Some(frame) = frame else { break };
            if let Ok(piece) = frame.map_err(broke)?.into_data() {
                outlet.send(Some(piece)).await?;
            }
        }
        if is_sent.get() {
            self.lines.put_back(self.node, self.line);
        }
        outlet.send(None).await
    }

    async fn splice(self, upgrade: OnUpgrade, mut caller: impl Pieces, outlet: Outlet) -> std::result::Result<(), Cut> {
        let (mut from_host, mut to_host) = tokio::io::split(TokioIo::new(upgrade.await.map_err(broke)?));
        let inward = async {
            while let Some(Ok(piece)) = caller.next().await
                && to_host.write_all(&piece).await.is_ok()
                && to_host.flush().await.is_ok()
            {}
            let _ = to_host.shutdown().await;
            outlet.caller_left().await;
        };
        let outward = async {
            let mut piece = BytesMut::with_capacity(PIECE);
            while from_host.read_buf(&mut piece).await.map_err(broke)? > 0 {
                outlet.send(Some(piece.split().freeze())).await?;
                piece.reserve(PIECE);
            }
            outlet.send(None).await
        };
        tokio::select! {
            outcome = outward => outcome,
            () = inward => Err(Cut::Caller),
            () = self.cluster.loss_of(&self.node) => Err(broke("the host was lost")),
        }
    }
}

/// Sets the header that says where the body ends. `is_sent` is false until all of it has been taken.
async fn frame(
    request: &HttpRequest,
    pieces: impl Pieces,
    headers: &mut hyper::HeaderMap,
    is_sent: Rc<Cell<bool>>,
) -> Body {
    let mut pieces = pieces.peekable();
    let is_chunked = request.headers().contains_key("transfer-encoding");
    let length = request.headers().get("content-length").filter(|_| !is_chunked);
    let length = length.and_then(|length| length.to_str().ok()?.trim().parse::<u64>().ok());
    // On HTTP/2, only the stream shows whether there is a body.
    let may_have_more = request.version() == Version::HTTP_2 && length.is_none();
    let is_bare = [Method::GET, Method::HEAD, Method::DELETE].contains(request.method());
    let has_unknown_length =
        is_chunked || may_have_more && !(is_bare && std::pin::Pin::new(&mut pieces).peek().await.is_none());
    match length {
        Some(length) => drop(headers.insert("content-length", length.into())),
        None if has_unknown_length => drop(headers.insert("transfer-encoding", HeaderValue::from_static("chunked"))),
        None => {}
    }
    if !has_unknown_length && length.unwrap_or(0) == 0 {
        return Box::pin(Empty::new().map_err(|never| match never {}));
    }
    is_sent.set(false);
    let mut left = length;
    let counted = stream::poll_fn(move |cx| {
        let piece = std::task::ready!(pieces.poll_next_unpin(cx));
        left = left.map(|left| left.saturating_sub(piece.iter().flatten().map(|bytes| bytes.len() as u64).sum()));
        is_sent.set(piece.is_none() || left == Some(0));
        Poll::Ready(piece)
    });
    Box::pin(StreamBody::new(counted.map_ok(Frame::data)))
}
