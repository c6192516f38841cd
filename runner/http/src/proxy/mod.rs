//! Proxies one request to a server in a sandbox, and streams the response back to the caller.
//!
//! A handler builds a [`ProxyRequest`] and calls three of its methods in turn: `take_body` before it leases a sandbox,
//! `exchange` with the lease, and `respond` with the result.

mod download;
mod request_headers;
mod tunnel;
mod upload;

use std::io;
use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::http::{ConnectionType, Method, StatusCode};
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Error, Result};
use hearth_engine::sandboxes::OutputGate;
use hearth_model::config::RoutingConfig;
use hearth_pool::{FailureProbe, Lease, Reply, SendError};
use humantime::format_duration;
use tokio::time::sleep;
use tracing::Span;

pub use self::request_headers::HeaderSource;
pub use self::upload::ProxyBody;
use self::upload::Upload;
use crate::request_body::BodyReader;
use crate::response_body::{self, StreamedBody};
use crate::{headers, websocket};

const SHORT_BODY_BYTES: u64 = 64 << 10;
const SHORT_BODY_TIMEOUT: Duration = Duration::from_millis(20);

/// A caller's request, with all that is needed to send it to a sandbox.
#[derive(Clone, Copy)]
pub struct ProxyRequest<'a> {
    pub request: &'a HttpRequest,
    pub routing: &'a RoutingConfig,
    pub engine: &'a Engine,
    /// The part of the caller's path that selected the sandbox, such as `/fn/NAME`. It is empty if the path played no
    /// part in that.
    pub prefix: &'a str,
    /// The path and query that the sandbox sees.
    pub target: &'a str,
    /// The invocation's id.
    pub invocation: &'a str,
    /// The session's name, if the call is to a session.
    pub session: Option<&'a str>,
    /// The webhook's name, if the request is a delivery that has been verified.
    pub webhook: Option<&'a str>,
    /// The span whose trace context the sandbox is given.
    pub span: &'a Span,
}

/// A sandbox's response. Its head has passed the gate, and its body has yet to be read.
pub struct SandboxResponse {
    response: hyper::Response<Reply>,
    /// The pieces of the body that were read before the head passed the gate.
    first_pieces: Vec<io::Result<Bytes>>,
    /// The gate that the body's end has yet to pass.
    gate: OutputGate,
    probe: FailureProbe,
    /// The request's body may still be streaming when the response begins.
    upload: Upload,
}

impl SandboxResponse {
    /// Waits until the response's head has passed the gate.
    ///
    /// If that takes a commit, a short body gets a moment to arrive first. One commit then serves both the head and the
    /// end, and its failure is still a status and not a broken body.
    async fn through_gate(
        mut response: hyper::Response<Reply>,
        mut gate: OutputGate,
        probe: FailureProbe,
        upload: Upload,
    ) -> Result<Self> {
        let mut first_pieces = Vec::new();
        if !gate.is_open() {
            let is_short = matches!(response_body::declared_size(&response), BodySize::Sized(..=SHORT_BODY_BYTES));
            if is_short {
                let body = response.body_mut();
                let read_body = async {
                    while !body.is_over() && first_pieces.last().is_none_or(io::Result::is_ok) {
                        first_pieces.extend(body.next_piece().await.transpose());
                    }
                };
                let _ = tokio::time::timeout(SHORT_BODY_TIMEOUT, read_body).await;
            }
            gate.pass().await?;
            if response.body().is_over() {
                gate = OutputGate::default();
            }
        }
        Ok(Self { response, first_pieces, gate, probe, upload })
    }
}

/// Says why no response came from a sandbox.
pub struct ProxyFailure {
    pub error: Error,
    /// Whether it is certain that the program saw nothing of the request.
    pub is_unreached: bool,
}

impl From<Error> for ProxyFailure {
    fn from(error: Error) -> Self {
        Self { error, is_unreached: false }
    }
}

impl ProxyRequest<'_> {
    /// Prepares the request's body for [`Self::exchange`]. For a WebSocket, this also returns the caller's side of the
    /// connection, which [`Self::respond`] needs. `lambda_limit` is the size limit of a Lambda function's body, which
    /// applies if it is below the server's limit. A `CONNECT` is refused.
    pub async fn take_body(
        &self,
        payload: web::Payload,
        timeout: Duration,
        lambda_limit: Option<u64>,
    ) -> Result<(ProxyBody, Option<web::Payload>)> {
        if self.request.method() == Method::CONNECT {
            return Err(Code::Invalid.because("CONNECT is not forwarded; use a WebSocket"));
        }
        if websocket::is_handshake(self.request) {
            return Ok((ProxyBody::Handshake, Some(payload)));
        }

        let reader = match lambda_limit {
            Some(limit) if limit < self.routing.max_body => {
                BodyReader::new(self.request, payload, limit, timeout).bounded_by("of a Lambda handler")
            }
            _ => BodyReader::new(self.request, payload, self.routing.max_body, timeout),
        };
        Ok((ProxyBody::buffer(reader).await?, None))
    }

    /// Sends the request to the leased sandbox, and waits until the head of its response has passed `gate`.
    pub async fn exchange(
        &self,
        lease: Lease,
        gate: OutputGate,
        body: ProxyBody,
        timeout: Duration,
    ) -> std::result::Result<SandboxResponse, ProxyFailure> {
        let (request, mut upload) = self.build_request(body)?;
        let probe = lease.failure_probe();
        let mut sending = std::pin::pin!(lease.send(request));

        // The timeout restarts with each chunk of the body, and does not run while the caller is the slow side.
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut sending => break outcome,
                () = upload.progressed() => upload.check()?,
                () = sleep(timeout), if !upload.is_waiting_for_caller() => {
                    let waited = format_duration(timeout);
                    let advice = probe.hint().await.or_else("; raise `timeout`");
                    let detail = format!("the function did not answer within {waited}{advice}");
                    return Err(Code::Timeout.because(detail).into());
                }
            }
        };
        let error = match outcome {
            Ok(response) => return Ok(SandboxResponse::through_gate(response, gate, probe, upload).await?),
            Err(error) => error,
        };

        // The function is not to blame if the caller sent only part of the body, or if the server is stopping.
        upload.check()?;
        if self.engine.is_closing() {
            return Err(Code::Unavailable.because("the server is stopping").into());
        }
        let is_unreached = matches!(error, SendError::Unreached(_));
        Err(ProxyFailure { error: Code::FunctionFailed.because(error), is_unreached })
    }

    /// Returns the response for the caller, whose body streams from the sandbox. `report` is called with a message if
    /// the program cuts that body off.
    pub fn respond(
        &self,
        sandbox_response: SandboxResponse,
        caller_socket: Option<web::Payload>,
        timeout: Duration,
        report: impl FnOnce(&str) + 'static,
    ) -> Result<HttpResponse> {
        let SandboxResponse { response: mut upstream, mut first_pieces, gate, probe, upload } = sandbox_response;
        let is_upgrade = upstream.status() == hyper::StatusCode::SWITCHING_PROTOCOLS && caller_socket.is_some();
        let status = match StatusCode::from_u16(upstream.status().as_u16()) {
            Ok(status) if is_upgrade || !status.is_informational() => status,
            _ => {
                let detail = format!("the function answered {}, which was not asked for", upstream.status());
                return Err(Code::FunctionFailed.because(detail));
            }
        };
        let mut response = HttpResponse::new(status);
        headers::copy_to_response(&upstream, response.headers_mut(), |name| !request_headers::is_reserved(name));

        if let Some(caller_socket) = caller_socket
            && is_upgrade
        {
            let upgrade = hyper::upgrade::on(&mut upstream);
            let produce = |sender| tunnel::run(upgrade, upstream.into_body(), gate, caller_socket, sender);
            let body = StreamedBody::spawn(BodySize::Stream, timeout, produce, report);
            response.head_mut().set_connection_type(ConnectionType::Upgrade);
            return Ok(response.set_body(body).map_into_boxed_body());
        }

        let size = response_body::declared_size(&upstream);
        let whole_body = download::take_if_whole(&mut first_pieces, upstream.body_mut(), size, &gate);
        let mut response = match whole_body {
            Some(body) => response.set_body(body).map_into_boxed_body(),
            None => {
                let produce = |sender| download::run(first_pieces, upstream.into_body(), gate, probe, upload, sender);
                response.set_body(StreamedBody::spawn(size, timeout, produce, report)).map_into_boxed_body()
            }
        };
        headers::set_framing(self.request, &mut response);
        Ok(response)
    }

    /// Returns what the headers for the sandbox are made from.
    pub fn header_source(&self) -> HeaderSource<'_> {
        HeaderSource { request: self.request, routing: self.routing, prefix: self.prefix, span: self.span }
    }

    /// Builds the request for the sandbox, and starts to stream its body if that is not buffered.
    fn build_request(&self, body: ProxyBody) -> Result<(hyper::Request<hearth_pool::Body>, Upload)> {
        let mut outgoing_headers = self.header_source().sandbox_headers();
        headers::set(&mut outgoing_headers, "hearth-invocation", self.invocation);
        headers::set(&mut outgoing_headers, "hearth-trigger", if self.webhook.is_some() { "webhook" } else { "http" });
        if let Some(webhook) = self.webhook {
            headers::set(&mut outgoing_headers, "hearth-webhook", webhook);
        }
        headers::set(&mut outgoing_headers, "hearth-attempt", "1");
        if let Some(session) = self.session {
            headers::set(&mut outgoing_headers, "hearth-session", session);
        }

        let (body, upload) = body.start(&mut outgoing_headers);
        let mut request = hyper::Request::builder()
            .method(self.request.method().as_str())
            .uri(self.target)
            .body(body)
            .map_err(|error| Code::Invalid.because(error))?;
        *request.headers_mut() = outgoing_headers;
        Ok((request, upload))
    }
}
