//! Sends one request to another host and returns its response, streaming both ways. The other host applies all of the
//! function's limits and timeouts, so none is applied here.

use std::cell::Cell;
use std::fmt::Display;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::error::PayloadError;
use actix_web::http::{ConnectionType, Method, StatusCode, Version};
use actix_web::{HttpRequest, HttpResponse};
use bytes::{Bytes, BytesMut};
use futures_util::{Stream, StreamExt, TryStreamExt, stream};
use hearth_engine::cluster::Cluster;
use hearth_engine::error::{Code, Error};
use http_body_util::{BodyExt, Empty, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::header::{HeaderMap, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::connection_pool::{ConnectionPool, ForwardBody, HostConnection};
use crate::client_info::{self, ClientInfo};
use crate::response_body::{self, BodySender, StreamError, StreamedBody};
use crate::websocket::{self, READ_BUFFER_BYTES};
use crate::{headers, route};

/// How long a caller may leave the response unread. The other host has given up by then, unless the function's
/// `timeout` is longer.
const CALLER_TIMEOUT: Duration = Duration::from_secs(300);
/// Room for the headers that forwarding adds, so that the map does not have to grow.
const ADDED_HEADERS: usize = 4;

/// The chunks of a caller's body, or of the caller's side of a WebSocket.
pub trait ChunkStream: Stream<Item = Result<Bytes, PayloadError>> + Unpin + 'static {}
impl<T: Stream<Item = Result<Bytes, PayloadError>> + Unpin + 'static> ChunkStream for T {}

/// A connection to another host that has been taken from the pool for one request.
pub struct HostExchange {
    pub cluster: Arc<Cluster>,
    /// The pool that the connection goes back to, if the exchange ends cleanly.
    pub pool: Rc<ConnectionPool>,
    /// The other host's id.
    pub node: String,
    pub connection: HostConnection,
}

impl HostExchange {
    /// Sends the request, and returns the response as soon as its head has arrived.
    pub async fn run(mut self, request: &HttpRequest, chunks: impl ChunkStream) -> Result<HttpResponse, Error> {
        let mut outgoing_headers = headers_for_host(request);
        // A request without a body counts as sent. `framed_body` clears this while there is a body to send.
        let is_body_sent = Rc::new(Cell::new(true));
        let mut caller_socket = None;
        let body = if websocket::is_handshake(request) {
            websocket::set_handshake_headers(&mut outgoing_headers);
            caller_socket = Some(chunks);
            empty_body()
        } else {
            framed_body(request, chunks, &mut outgoing_headers, is_body_sent.clone()).await
        };
        let mut outgoing = hyper::Request::builder()
            .method(request.method().as_str())
            .uri(route::raw_target(request.head()))
            .body(body)
            .map_err(|error| Code::Invalid.because(error))?;
        *outgoing.headers_mut() = outgoing_headers;

        let mut upstream = tokio::select! {
            biased;
            outcome = self.connection.send_request(outgoing) => outcome.map_err(host_lost)?,
            () = self.cluster.wait_until_lost(&self.node) => return Err(host_lost("its lease has ended")),
        };
        let mut response = HttpResponse::new(StatusCode::from_u16(upstream.status().as_u16()).unwrap_or_default());
        headers::copy_to_response(&upstream, response.headers_mut(), |_| true);
        response.head_mut().set_camel_case_headers(true);

        if let Some(caller_socket) = caller_socket
            && upstream.status() == hyper::StatusCode::SWITCHING_PROTOCOLS
        {
            let upgrade = hyper::upgrade::on(&mut upstream);
            let produce = |sender| self.tunnel(upgrade, caller_socket, sender);
            let body = StreamedBody::spawn(BodySize::Stream, CALLER_TIMEOUT, produce, |_| {});
            response.head_mut().set_connection_type(ConnectionType::Upgrade);
            return Ok(response.set_body(body).map_into_boxed_body());
        }

        let size = response_body::declared_size(&upstream);
        let produce = |sender| self.download(upstream.into_body(), is_body_sent, sender);
        let body = StreamedBody::spawn(size, CALLER_TIMEOUT, produce, |_| {});
        let mut response = response.set_body(body).map_into_boxed_body();
        headers::set_framing(request, &mut response);
        Ok(response)
    }

    /// Copies the response's body to the caller. The connection is used again only if the whole request was sent too.
    async fn download(
        self,
        mut body: hyper::body::Incoming,
        is_request_sent: Rc<Cell<bool>>,
        to_caller: BodySender,
    ) -> Result<(), StreamError> {
        while !body.is_end_stream() {
            let frame = tokio::select! {
                biased;
                frame = body.frame() => frame,
                () = to_caller.caller_left() => return Err(StreamError::Caller),
                () = self.cluster.wait_until_lost(&self.node) => return Err(StreamError::upstream("the host was lost")),
            };
            let Some(frame) = frame else { break };
            if let Ok(chunk) = frame.map_err(StreamError::upstream)?.into_data() {
                to_caller.send(Some(chunk)).await?;
            }
        }
        if is_request_sent.get() {
            self.pool.put_back(self.node, self.connection);
        }
        to_caller.send(None).await
    }

    /// Copies a WebSocket's bytes both ways, until the other host closes it or the caller leaves.
    async fn tunnel(
        self,
        upgrade: OnUpgrade,
        mut from_caller: impl ChunkStream,
        to_caller: BodySender,
    ) -> Result<(), StreamError> {
        let connection = upgrade.await.map_err(StreamError::upstream)?;
        let (mut from_host, mut to_host) = tokio::io::split(TokioIo::new(connection));

        let copy_to_host = async {
            while let Some(Ok(chunk)) = from_caller.next().await {
                if to_host.write_all(&chunk).await.is_err() || to_host.flush().await.is_err() {
                    break;
                }
            }
            let _ = to_host.shutdown().await;
            // The other host may still have bytes to send.
            to_caller.caller_left().await;
        };
        let copy_to_caller = async {
            let mut buffer = BytesMut::with_capacity(READ_BUFFER_BYTES);
            while from_host.read_buf(&mut buffer).await.map_err(StreamError::upstream)? > 0 {
                to_caller.send(Some(buffer.split().freeze())).await?;
                buffer.reserve(READ_BUFFER_BYTES);
            }
            to_caller.send(None).await
        };
        tokio::select! {
            outcome = copy_to_caller => outcome,
            () = copy_to_host => Err(StreamError::Caller),
            () = self.cluster.wait_until_lost(&self.node) => Err(StreamError::upstream("the host was lost")),
        }
    }
}

fn host_lost(cause: impl Display) -> Error {
    Code::Unavailable.because(format!("the host that had the request was lost, perhaps after it ran: {cause}"))
}

/// Returns all of the caller's headers except those of the connection. The other host checks them, keys included, as if
/// it had been called directly.
fn headers_for_host(request: &HttpRequest) -> HeaderMap {
    let mut outgoing = HeaderMap::with_capacity(request.headers().len() + ADDED_HEADERS);
    for (name, value) in request.headers() {
        let name = name.as_str();
        let is_for_this_hop =
            headers::HOP_BY_HOP.contains(&name) || name == "expect" || headers::has_token(request, "connection", name);
        if !is_for_this_hop {
            headers::copy_to_request(&mut outgoing, name, value.as_bytes());
        }
    }
    headers::set(&mut outgoing, "host", route::authority(request.head()).unwrap_or_default());
    headers::set(&mut outgoing, client_info::HEADER, ClientInfo::of(request).into_header_value());
    headers::join_cookies(request, &mut outgoing);
    outgoing
}

/// Returns the body for the other host, and sets the header that says where it ends. `is_sent` is false until hyper has
/// taken all of the body.
async fn framed_body(
    request: &HttpRequest,
    chunks: impl ChunkStream,
    outgoing_headers: &mut HeaderMap,
    is_sent: Rc<Cell<bool>>,
) -> ForwardBody {
    let mut chunks = chunks.peekable();
    let length = headers::content_length(request);
    if let Some(length) = length {
        outgoing_headers.insert("content-length", length.into());
        if length == 0 {
            return empty_body();
        }
    } else {
        let has_body = if headers::is_chunked(request) {
            true
        } else if request.version() == Version::HTTP_2 {
            // On HTTP/2 only the stream shows whether there is a body. It is waited for only where a body is unlikely.
            let is_body_unlikely = [Method::GET, Method::HEAD, Method::DELETE].contains(request.method());
            !is_body_unlikely || Pin::new(&mut chunks).peek().await.is_some()
        } else {
            false
        };
        if !has_body {
            return empty_body();
        }
        outgoing_headers.insert("transfer-encoding", HeaderValue::from_static("chunked"));
    }

    // hyper stops polling a body of known length at its last byte, so the bytes are counted to notice that end.
    is_sent.set(false);
    let mut bytes_left = length;
    let counted = stream::poll_fn(move |cx| {
        let chunk = ready!(chunks.poll_next_unpin(cx));
        if let Some(left) = &mut bytes_left
            && let Some(Ok(bytes)) = &chunk
        {
            *left = left.saturating_sub(bytes.len() as u64);
        }
        is_sent.set(chunk.is_none() || bytes_left == Some(0));
        Poll::Ready(chunk)
    });
    Box::pin(StreamBody::new(counted.map_ok(Frame::data)))
}

fn empty_body() -> ForwardBody {
    Box::pin(Empty::new().map_err(|never| match never {}))
}
