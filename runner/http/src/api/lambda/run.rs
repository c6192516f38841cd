//! Sends an event to a sandbox of the function's pool, and reads the handler's result.

use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared};
use hearth_engine::Engine;
use hearth_engine::calls::Chain;
use hearth_engine::error::{Code, Result};
use hearth_engine::functions::{Function, Version};
use hearth_engine::invoke::{Call, Exchange, Invoked, Placement, SendFailure, timeout_error, trace_headers};
use hearth_engine::sandboxes::OutputGate;
use hearth_engine::telemetry::traces;
use hearth_model::config::Protocol;
use hearth_pool::{CLIENT_CONTEXT_HEADER, FailureProbe, Lease, RAW_EVENT_HEADER, Reply, SendError};
use http_body_util::{BodyExt, Full};
use hyper::{HeaderMap, Request, Response};
use tokio::time::{Instant, timeout};
use tracing::Span;

use super::options::{InvocationType, Options};
use crate::auth::Identity;
use crate::headers;

/// How much of an invocation's log its caller can get. This is Lambda's own limit.
const MAX_LOG_BYTES: usize = 4 << 10;

/// A future that reads the end of an invocation's log when it is first awaited.
pub type LogReading = Shared<BoxFuture<'static, Vec<u8>>>;

/// An event whose caller has proved who it is.
pub struct Event<'a> {
    /// The invocation's id.
    pub id: &'a str,
    pub payload: Bytes,
    pub options: &'a Options,
    pub caller: &'a Identity,
    /// The span that is exported as a trace.
    pub span: &'a Span,
}

/// What came of an event that may have reached its handler.
pub struct Run {
    /// This is an error if the handler gave neither a result nor an error of its own, as after a crash.
    pub output: Result<Output>,
    /// This is `None` unless the caller has asked for the log.
    pub log_tail: Option<LogReading>,
}

/// A handler's result or error, which has yet to be read.
pub struct Output {
    response: Response<Reply>,
    probe: FailureProbe,
    /// How long the handler may be silent.
    timeout: Duration,
}

impl Event<'_> {
    /// Checks that the caller may give this version an event.
    pub fn check_allowed(&self, version: &Version) -> Result<()> {
        let settings = &version.record.settings;
        if settings.protocol != Protocol::Lambda {
            let name = &self.options.function;
            return Err(Code::Invalid.because(format!("{name} is not a Lambda handler; call it at /fn/{name}")));
        }
        if self.caller.limited_key().is_none() {
            return Ok(());
        }
        // The caller writes the whole event, so it could imitate one that the handler trusts to come from Hearth.
        if !settings.triggers.webhooks.is_empty() || !settings.triggers.schedules.is_empty() {
            let detail = "this function has a webhook or a schedule, so an event for it needs a key of the whole org";
            return Err(Code::Unauthorized.because(detail));
        }
        if self.options.wants_log {
            return Err(Code::Unauthorized.because("this key may not read logs; leave out `LogType`, or use another"));
        }
        Ok(())
    }

    /// Returns the headers of the request that carries the event to a sandbox.
    pub fn sandbox_headers(&self) -> HeaderMap {
        let mut outgoing = HeaderMap::new();
        let is_queued = self.options.invocation_type == InvocationType::Event;
        headers::set(&mut outgoing, RAW_EVENT_HEADER, if is_queued { "Event" } else { "RequestResponse" });
        // As on Lambda, a queued event has no client context.
        if let Some(client_context) = &self.options.client_context
            && !is_queued
        {
            headers::set(&mut outgoing, CLIENT_CONTEXT_HEADER, client_context);
        }
        traces::inject(self.span, &mut outgoing);
        outgoing
    }

    /// Runs the handler until its output begins. This fails only if no handler can have seen the event, because AWS's
    /// SDKs send a request again after such a failure.
    pub async fn run(self, engine: &Engine, function: &Function) -> Result<Run> {
        let mut log_tail = None;
        let chain = &Chain::default();
        let call = Call { id: self.id, chain, function, session: None, is_trusted: true, began: Instant::now() };
        let exchange = EventExchange { event: &self, log_tail: &mut log_tail };
        let Invoked { placement, outcome } = engine.invoke(call, exchange).await;

        let error = match outcome {
            Ok(output) => {
                traces::record_status(self.span, output.response.status().as_u16());
                return Ok(Run { output: Ok(output), log_tail });
            }
            Err(error) => error,
        };
        function.telemetry.metrics.count_error(error.code());
        traces::record_failure(self.span, error.code().name());
        match placement {
            Some(Placement { version, sandbox, .. }) => {
                version.log_warning(&sandbox, &format!("{} failed: {error}", self.id));
            }
            // Lambda, too, counts a runtime that does not start as an error of the function.
            None if error.code() == Code::FunctionFailed => {}
            None => return Err(error),
        }
        Ok(Run { output: Err(error), log_tail })
    }
}

/// Sends an event to each sandbox that the engine leases for it.
struct EventExchange<'a> {
    event: &'a Event<'a>,
    log_tail: &'a mut Option<LogReading>,
}

impl Exchange for EventExchange<'_> {
    type Response = Output;

    fn admit(&self, version: &Version) -> Result<()> {
        self.event.check_allowed(version)
    }

    /// `_gate` needs no wait, because a pooled sandbox's gate is always open.
    async fn send(
        &mut self,
        lease: Lease,
        _gate: OutputGate,
        placement: &Placement,
    ) -> std::result::Result<Output, SendFailure> {
        let body = Full::new(self.event.payload.clone()).map_err(|never| match never {}).boxed_unsync();
        let mut request = Request::new(body);
        *request.headers_mut() = self.event.sandbox_headers();
        headers::set(request.headers_mut(), "hearth-invocation", self.event.id);
        if self.event.options.wants_log {
            *self.log_tail = Some(lease.begin_log_tail().await.read(MAX_LOG_BYTES).boxed().shared());
        }

        let limit = placement.version.record.settings.timeout();
        let probe = lease.failure_probe();
        // The lease must outlive the timeout, so that the sandbox can still be asked why it is late.
        let mut sending = std::pin::pin!(lease.send(request));
        match timeout(limit, &mut sending).await {
            Ok(Ok(mut response)) => {
                // The log must be read before the sandbox can take another event, and print for that.
                if let Some(log_tail) = self.log_tail.clone() {
                    response.body_mut().await_before_end(log_tail.map(drop));
                }
                Ok(Output { response, probe, timeout: limit })
            }
            Ok(Err(error @ SendError::Unreached(_))) => Err(SendFailure::Retry(Code::FunctionFailed.because(error))),
            Ok(Err(error)) => Err(Code::FunctionFailed.because(error).into()),
            Err(_) => Err(timeout_error("did not answer within", limit, &probe).await.into()),
        }
    }

    fn trace_headers(&self) -> HeaderMap {
        trace_headers(self.event.span, |_| None)
    }

    fn status(output: &Output) -> u16 {
        output.response.status().as_u16()
    }
}

impl Output {
    /// Returns whether this is the handler's error, as a JSON object, and not its result.
    pub fn is_error(&self) -> bool {
        !self.response.status().is_success()
    }

    /// Returns the next piece, or `None` at the end.
    pub async fn next_piece(&mut self) -> Result<Option<Bytes>> {
        match timeout(self.timeout, self.response.body_mut().next_piece()).await {
            Ok(Ok(piece)) => Ok(piece),
            Ok(Err(error)) => Err(Code::FunctionFailed.because(self.probe.explain_failure(&error.to_string()).await)),
            Err(_) => Err(timeout_error("was silent for", self.timeout, &self.probe).await),
        }
    }
}
