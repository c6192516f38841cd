//! One exchange between a caller and a server in a sandbox.

use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::http::{ConnectionType, Method, StatusCode};
use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Error, Result};
use hearth_pool::{FailureProbe, Lease, Reply, SendError};
use humantime::format_duration;
use tokio::time::sleep;
use tracing::Span;

use super::request_body::{Incoming, Outgoing, Upload};
use super::response_body::{
    Relayed, {self},
};
use super::{RoutingConfig, headers, websocket};

pub struct Forward<'a> {
    pub request: &'a HttpRequest,
    pub door: &'a RoutingConfig,
    pub engine: &'a Engine,
    /// What was taken off the front of the target.
    pub prefix: &'a str,
    pub target: &'a str,
    pub invocation: &'a str,
    pub session: Option<&'a str>,
    pub webhook: Option<&'a str>,
    pub span: &'a Span,
}

/// A response whose head has come.
pub struct Answer {
    response: hyper::Response<Reply>,
    inquiry: FailureProbe,
    upload: Upload,
}

pub struct Failure {
    pub error: Error,
    /// The program saw nothing of the request.
    pub is_unreached: bool,
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self { error, is_unreached: false }
    }
}

impl Forward<'_> {
    /// The second is the caller's side of a WebSocket.
    pub async fn take_body(
        &self,
        payload: web::Payload,
        timeout: Duration,
        lambda_limit: Option<u64>,
    ) -> Result<(Outgoing, Option<web::Payload>)> {
        if self.request.method() == Method::CONNECT {
            Err(Code::Invalid.because("CONNECT is not forwarded; use a WebSocket"))
        } else if websocket::is_asked(self.request) {
            Ok((Outgoing::Handshake, Some(payload)))
        } else if let Some(limit) = lambda_limit.filter(|&limit| limit < self.door.max_body) {
            let body = Incoming::new(self.request, payload, limit, timeout).bounded_by("of a Lambda handler");
            Ok((body.gather().await?, None))
        } else {
            Ok((Incoming::new(self.request, payload, self.door.max_body, timeout).gather().await?, None))
        }
    }

    pub async fn exchange(
        &self,
        lease: Lease,
        body: Outgoing,
        timeout: Duration,
    ) -> std::result::Result<Answer, Failure> {
        let mut headers = headers::for_function(self);
        let (body, mut upload) = body.into_body(&mut headers);
        let request = hyper::Request::builder().method(self.request.method().as_str()).uri(self.target).body(body);
        let mut request = request.map_err(|error| Code::Invalid.because(error))?;
        *request.headers_mut() = headers;

        let inquiry = lease.failure_probe();
        let mut sending = std::pin::pin!(lease.send(request));
        // The function's time starts anew with each piece of the body, and stands still while the caller is slow.
        let outcome = loop {
            tokio::select! {
                biased;
                outcome = &mut sending => break outcome,
                () = upload.advanced() => upload.check()?,
                () = sleep(timeout), if !upload.awaits_caller() => {
                    let waited = format_duration(timeout);
                    let advice = inquiry.hint().await.or_else("; raise `timeout`");
                    return Err(Code::Timeout.because(format!("the function did not answer within {waited}{advice}")).into());
                }
            }
        };
        let error = match outcome {
            Ok(response) => return Ok(Answer { response, inquiry, upload }),
            Err(error) => error,
        };
        // A function that got half a body is not to blame for what follows.
        upload.check()?;
        if self.engine.is_closing() {
            return Err(Code::Unavailable.because("the server is stopping").into());
        }
        Err(Failure {
            is_unreached: matches!(error, SendError::Unreached(_)),
            error: Code::FunctionFailed.because(error),
        })
    }

    /// `report` is told if the program cuts the body off.
    pub fn respond(
        &self,
        answer: Answer,
        tunnel: Option<web::Payload>,
        timeout: Duration,
        report: impl FnOnce(&str) + 'static,
    ) -> Result<HttpResponse> {
        let Answer { response: mut answer, inquiry, upload } = answer;
        let is_upgrade = answer.status() == 101 && tunnel.is_some();
        let status = StatusCode::from_u16(answer.status().as_u16()).ok();
        let status = status.filter(|status| is_upgrade || !status.is_informational()).ok_or_else(|| {
            Code::FunctionFailed.because(format!("the function answered {}, which was not asked for", answer.status()))
        })?;
        let mut response = HttpResponse::new(status);
        headers::for_caller(&answer, response.headers_mut());
        let size = if is_upgrade { BodySize::Stream } else { response_body::size_of(&answer) };
        let body = match tunnel.filter(|_| is_upgrade) {
            Some(caller) => {
                let upgrade = hyper::upgrade::on(&mut answer);
                Relayed::spawn(
                    size,
                    timeout,
                    |outlet| websocket::relay(upgrade, answer.into_body(), caller, outlet),
                    report,
                )
            }
            None => Relayed::spawn(
                size,
                timeout,
                |outlet| response_body::relay(answer.into_body(), inquiry, upload, outlet),
                report,
            ),
        };
        let mut response = response.set_body(body).map_into_boxed_body();
        match is_upgrade {
            true => response.head_mut().set_connection_type(ConnectionType::Upgrade),
            false => headers::frame_for(self.request, &mut response),
        }
        Ok(response)
    }
}
