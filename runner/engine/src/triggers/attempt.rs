//! Runs one attempt of a queued invocation: sends its stored request to a sandbox, and reads the response.

use std::sync::Arc;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use hearth_db::{Claim, Message, Outcome};
use hearth_pool::{FailureProbe, Lease, Reply, SendError};
use http_body_util::{BodyExt, Full};
use hyper::http::response::Parts;
use hyper::{HeaderMap, Request, Response};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::Span;

use super::{Triggers, outcome};
use crate::calls::{Chain, DEPTH_HEADER};
use crate::error::{Code, ForwardTarget, Result};
use crate::failpoint::hurried;
use crate::functions::{Function, Version};
use crate::invoke::{Call, Exchange, Invoked, Placement, SendFailure, timeout_error, trace_headers};
use crate::sandboxes::{Audience, OutputGate, SandboxHandle};
use crate::telemetry::traces;

const MAX_STORED_RESPONSE_BYTES: usize = 1 << 20;
/// How long a response's body may take, unless the function's `timeout` is longer. Without this limit, an endless body
/// would hold one of the worker's slots for ever.
const WHOLE_BODY_TIMEOUT: Duration = Duration::from_secs(3600);
/// In a session, an attempt waits this many times the function's `timeout`, and at least [`MIN_SESSION_TIMEOUT`].
/// Nothing stops a late request there, and giving up would let the session's next invocation run beside it.
const SESSION_TIMEOUT_FACTOR: u32 = 5;
const MIN_SESSION_TIMEOUT: Duration = Duration::from_secs(30);
/// These headers describe a connection, so they are not stored with a response.
const HOP_BY_HOP_HEADERS: [&str; 3] = ["connection", "keep-alive", "transfer-encoding"];

/// One try at running a claimed invocation.
pub(super) struct Attempt {
    pub triggers: Arc<Triggers>,
    pub function: Arc<Function>,
    pub claim: Claim,
}

impl Attempt {
    /// Runs the attempt. It first waits until its request fits in the function's memory budget, `function_bytes`, and
    /// in its org's share of the host's budget.
    pub async fn run(self, function_bytes: Arc<Semaphore>) -> Outcome {
        let org = self.function.key.org.clone();
        let _function_permit = function_bytes.acquire_many(self.claim.bytes as u32).await;
        let _org_permit = self.triggers.loaded_bytes.acquire_many(&org, self.claim.bytes as usize).await;

        let mut placement = None;
        let result = self.load_and_send(&mut placement).await;
        outcome::conclude(&self.function, self.claim, result, placement)
    }

    /// Loads the stored request, and sends it within a trace span. Sets `placement` if a sandbox was found for it.
    async fn load_and_send(&self, placement: &mut Option<Placement>) -> Result<Message> {
        let claim = &self.claim;
        let Some(stored) = self.triggers.request(&claim.id).await? else {
            return Err(Code::NotFound.because("its request is gone"));
        };

        let span = traces::attempt_span(&self.function.key, &claim.id, claim.trigger.name(), &stored.headers());
        let result = self.send(&stored, &span, placement).await;
        match &result {
            Ok(response) => traces::record_status(&span, response.head.status.unwrap_or_default()),
            Err(error) => traces::record_failure(&span, error.code().name()),
        }
        result
    }

    async fn send(&self, stored: &Message, span: &Span, placement: &mut Option<Placement>) -> Result<Message> {
        let began = Instant::now();
        let session = self.session(stored).await?;
        let depth = stored.headers().get(DEPTH_HEADER).and_then(|depth| depth.to_str().ok()?.parse().ok());
        let chain = &Chain::of_queued_call(depth.unwrap_or_default());
        let call = Call {
            id: &self.claim.id,
            chain,
            function: &self.function,
            session: session.as_ref(),
            is_trusted: true,
            began,
        };
        let exchange = QueuedExchange { attempt: self, stored, span, session: session.as_deref() };

        let Invoked { placement: found, outcome } = self.triggers.invoker.invoke(call, exchange).await;
        *placement = found;
        let mut started = outcome?;
        let gate = std::mem::take(&mut started.gate);
        let (mut head, body) = read_response(started).await?;

        if let Some(session) = &session {
            gate.pass().await?;
            // If this host has lost its lease in the cluster, another host may have taken the session over, and this
            // answer must not count.
            if let Some(cluster) = &self.triggers.cluster {
                cluster.host_lease.check()?;
            }
            for (name, value) in session.take_loss_headers(Audience::Queue) {
                if let Ok(value) = value.try_into() {
                    head.headers.insert(name, value);
                }
            }
        }
        let mut message = Message::new(&head.headers, body.start);
        message.head.status = Some(head.status.as_u16());
        message.head.body_bytes = body.total_bytes;
        Ok(message)
    }

    /// Returns the sandbox of the invocation's session, which is created if it is new. An invocation without a session
    /// has an empty name there, and gets `None`.
    async fn session(&self, stored: &Message) -> Result<Option<Arc<SandboxHandle>>> {
        let function = &self.function.key;
        let name = &self.claim.session;
        if name.is_empty() {
            return Ok(None);
        }
        // The claim has just shown that no other host owns the session, so a cached owner is out of date.
        if let Some(cluster) = &self.triggers.cluster {
            cluster.owners.invalidate(&ForwardTarget::Session(function.clone(), name.clone())).await;
        }
        Ok(Some(self.triggers.sandboxes.session(function, name, stored.head.repository).await?))
    }

    /// Builds the request for a sandbox that runs `version`, from the stored request and this attempt's headers.
    fn build_request(&self, stored: &Message, version: &Version) -> Result<Request<hearth_pool::Body>> {
        let claim = &self.claim;
        let headers = stored.headers();
        // A delivery goes to the path that its webhook has in `version`, which may have changed since it was stored.
        let webhooks = &version.record.settings.triggers.webhooks;
        let webhook_name = headers.get("hearth-webhook");
        let target = match webhook_name.and_then(|name| webhooks.iter().find(|webhook| name == &webhook.name)) {
            Some(webhook) => webhook.target(&stored.head.query),
            None => stored.head.target.clone(),
        };

        let mut request = Request::builder().method(&*stored.head.method).uri(target);
        if let Some(request_headers) = request.headers_mut() {
            *request_headers = headers;
        }
        request = request.header("hearth-invocation", &claim.id).header("hearth-trigger", claim.trigger.name());
        if !claim.session.is_empty() {
            request = request.header("hearth-session", claim.session.as_bytes());
        }
        request = request.header("hearth-attempt", claim.attempt);

        let body = Full::new(stored.body.clone()).map_err(|never| match never {}).boxed_unsync();
        request.body(body).map_err(|error| Code::Invalid.because(error))
    }
}

/// Sends an invocation's stored request to a sandbox.
struct QueuedExchange<'a> {
    attempt: &'a Attempt,
    stored: &'a Message,
    span: &'a Span,
    session: Option<&'a SandboxHandle>,
}

/// A response whose head has arrived, and whose body has yet to be read.
struct StartedResponse {
    response: Response<Reply>,
    gate: OutputGate,
    /// Asks the sandbox why the body failed or is late.
    probe: FailureProbe,
    /// How long the function may be silent while it sends the body.
    timeout: Duration,
}

/// What is kept of a response's body.
struct StoredBody {
    start: Bytes,
    total_bytes: u64,
}

impl Exchange for QueuedExchange<'_> {
    type Response = StartedResponse;

    async fn send(
        &mut self,
        lease: Lease,
        gate: OutputGate,
        placement: &Placement,
    ) -> std::result::Result<StartedResponse, SendFailure> {
        let mut request = self.attempt.build_request(self.stored, &placement.version)?;
        traces::inject(self.span, request.headers_mut());
        let mut timeout = placement.version.record.settings.timeout();
        if self.session.is_some() {
            timeout = MIN_SESSION_TIMEOUT.max(timeout * SESSION_TIMEOUT_FACTOR);
        }

        let probe = lease.failure_probe();
        // The lease must outlive the timeout, so that the sandbox can still be asked why it is late.
        let mut sending = std::pin::pin!(lease.send(request));
        let mut response = match tokio::time::timeout(timeout, &mut sending).await {
            Ok(Ok(response)) => response,
            Ok(Err(error @ SendError::Unreached(_))) => {
                return Err(SendFailure::Retry(Code::FunctionFailed.because(error)));
            }
            Ok(Err(error)) => return Err(Code::FunctionFailed.because(error).into()),
            Err(_) => return Err(timeout_error("did not answer within", timeout, &probe).await.into()),
        };

        remove_forged_headers(response.headers_mut());
        Ok(StartedResponse { response, gate, probe, timeout })
    }

    fn trace_headers(&self) -> HeaderMap {
        let stored = self.stored.headers();
        trace_headers(self.span, |name| Some(stored.get(name)?.as_bytes()))
    }

    fn status(started: &StartedResponse) -> u16 {
        started.response.status().as_u16()
    }
}

/// Removes the `Hearth-` headers that the function set, as only Hearth may set those.
fn remove_forged_headers(headers: &mut HeaderMap) {
    let forged: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with("hearth-")).cloned().collect();
    for name in forged {
        headers.remove(name);
    }
}

/// Reads a response, and keeps the first [`MAX_STORED_RESPONSE_BYTES`] of its body. The rest is read too, because the
/// function's work may not be done until its response has ended.
async fn read_response(started: StartedResponse) -> Result<(Parts, StoredBody)> {
    let StartedResponse { response, probe, timeout, .. } = started;
    let (mut head, mut body) = response.into_parts();
    let began = Instant::now();
    let body_timeout = timeout.max(hurried(WHOLE_BODY_TIMEOUT));

    let mut stored_body = BytesMut::new();
    let mut body_bytes = 0;
    while !body.is_over() && !head.status.is_informational() {
        let piece = match tokio::time::timeout(timeout, body.next_piece()).await {
            Ok(Ok(piece)) => piece.unwrap_or_default(),
            Ok(Err(error)) => {
                return Err(Code::FunctionFailed.because(probe.explain_failure(&error.to_string()).await));
            }
            Err(_) => return Err(timeout_error("was silent for", timeout, &probe).await),
        };
        body_bytes += piece.len() as u64;
        let bytes_to_store = piece.len().min(MAX_STORED_RESPONSE_BYTES - stored_body.len());
        stored_body.extend_from_slice(&piece[..bytes_to_store]);
        if began.elapsed() > body_timeout {
            return Err(timeout_error("had not ended its response after", body_timeout, &probe).await);
        }
    }

    for name in HOP_BY_HOP_HEADERS {
        head.headers.remove(name);
    }
    Ok((head, StoredBody { start: stored_body.freeze(), total_bytes: body_bytes }))
}
