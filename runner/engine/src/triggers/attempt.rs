//! One attempt of a queued invocation, and what follows from it.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use hearth_db::{AttemptResult, Claim, Message, MessageKind, Outcome};
use hearth_model::clock;
use hearth_pool::{FailureProbe, Lease, Reply, SendError};
use http_body_util::{BodyExt, Full};
use humantime::format_duration;
use hyper::{HeaderMap, Request, Response, StatusCode};
use tokio::sync::Semaphore;
use tokio::time::Instant;
use tracing::Span;

use super::Triggers;
use crate::error::{Code, Error, ForwardTarget, Result};
use crate::failpoint::hurried;
use crate::functions::{Function, Version};
use crate::invoke::{Call, Exchange, Invoked, Placement, SendFailure, take_recovery_headers};
use crate::sandboxes::SandboxHandle;
use crate::telemetry::traces;

const MAX_RESPONSE_BYTES: usize = 1 << 20;
/// For a whole response's body, unless `timeout` is longer. An endless one would hold its place for ever.
const BODY_DEADLINE: Duration = Duration::from_secs(3600);
/// Nothing ends a late request in a session, and the next must not run beside it. So it is waited for well past `timeout`.
const SESSION_TIMEOUT_FACTOR: u32 = 5;
const MIN_SESSION_TIMEOUT: Duration = Duration::from_secs(30);
const AFTER_OVERLOAD_MILLIS: i64 = 1000;
const AFTER_MOVE_MILLIS: i64 = 100;

pub struct Attempt {
    pub all: Arc<Triggers>,
    pub function: Arc<Function>,
    pub claim: Claim,
}

impl Attempt {
    pub async fn run(self, loaded: Arc<Semaphore>) -> Outcome {
        let org = self.function.key.org.clone();
        let _of_function = loaded.acquire_many(self.claim.bytes as u32).await;
        let _of_org = self.all.attempt_bytes.acquire_many(&org, self.claim.bytes as usize).await;
        let mut place = None;
        let result = self.exchange(&mut place).await;
        judge(&self.function, self.claim, result, place)
    }

    async fn exchange(&self, place: &mut Option<Placement>) -> Result<Message> {
        let stored = self.all.db.message(&self.claim.id, MessageKind::Request, i32::MAX).await?;
        let stored = stored.ok_or_else(|| Code::NotFound.because("its request is gone"))?;
        let claim = &self.claim;
        let span = traces::attempt_span(&self.function.key, &claim.id, claim.trigger.name(), &stored.headers());
        let outcome = self.send(&stored, &span, place).await;
        match &outcome {
            Ok(response) => traces::record_status(&span, response.head.status.unwrap_or_default()),
            Err(error) => traces::record_failure(&span, error.code().name()),
        }
        outcome
    }

    async fn send(&self, stored: &Message, span: &Span, place: &mut Option<Placement>) -> Result<Message> {
        let began = Instant::now();
        let session = self.session().await?;
        let call = Call { function: &self.function, session: session.as_ref(), is_trusted: true, began };
        let replay = Replay { attempt: self, stored, span, session: session.as_deref() };
        let Invoked { placement, outcome } = self.all.invoker.invoke(call, replay).await;
        *place = placement;
        let Answer { response, inquiry, timeout } = outcome?;
        read(response, &inquiry, timeout).await
    }

    /// Returns the sandbox of the invocation's session, if it names one.
    async fn session(&self) -> Result<Option<Arc<SandboxHandle>>> {
        let function = &self.function.key;
        let name = &self.claim.session;
        if name.is_empty() {
            return Ok(None);
        }
        // The claim has just shown that no other host holds the session, whatever this host remembers.
        if let Some(cluster) = &self.all.cluster {
            cluster.owners.invalidate(&ForwardTarget::Session(function.clone(), name.clone())).await;
        }
        Ok(Some(self.all.sandboxes.session(function, name).await?))
    }

    /// A delivery goes to its webhook's path in the version that runs it.
    fn request(&self, stored: &Message, version: &Version) -> Result<Request<hearth_pool::Body>> {
        let claim = &self.claim;
        let headers = stored.headers();
        let head = &stored.head;
        let mut webhooks = version.record.settings.triggers.webhooks.iter();
        let webhook = headers.get("hearth-webhook").and_then(|name| webhooks.find(|webhook| name == &webhook.name));
        let target = webhook.map_or(head.target.clone(), |webhook| webhook.target(&head.query));
        let mut request = Request::builder().method(&*head.method).uri(target);
        request.headers_mut().into_iter().zip([headers]).for_each(|(own, stored)| *own = stored);
        request = request.header("hearth-invocation", &claim.id).header("hearth-trigger", claim.trigger.name());
        if !claim.session.is_empty() {
            request = request.header("hearth-session", claim.session.as_bytes());
        }
        let body = Full::new(stored.body.clone()).map_err(|never| match never {}).boxed_unsync();
        request.header("hearth-attempt", claim.attempt).body(body).map_err(|error| Code::Invalid.because(error))
    }
}

/// Sends an invocation's stored request to a sandbox.
struct Replay<'a> {
    attempt: &'a Attempt,
    stored: &'a Message,
    span: &'a Span,
    session: Option<&'a SandboxHandle>,
}

/// A response whose head has come.
struct Answer {
    response: Response<Reply>,
    inquiry: FailureProbe,
    /// How long the function may be silent while it sends the body.
    timeout: Duration,
}

impl Exchange for Replay<'_> {
    type Response = Answer;

    async fn send(&mut self, lease: Lease, placement: &Placement) -> std::result::Result<Answer, SendFailure> {
        let mut request = self.attempt.request(self.stored, &placement.version)?;
        traces::inject(self.span, request.headers_mut());
        let mut timeout = placement.version.record.settings.timeout();
        if self.session.is_some() {
            timeout = MIN_SESSION_TIMEOUT.max(timeout * SESSION_TIMEOUT_FACTOR);
        }

        let inquiry = lease.failure_probe();
        // The lease must outlive the timeout, so that the sandbox can still be asked why it is late.
        let mut sending = std::pin::pin!(lease.send(request));
        let mut response = match tokio::time::timeout(timeout, &mut sending).await {
            Ok(Ok(response)) => response,
            Ok(Err(error @ SendError::Unreached(_))) => {
                return Err(SendFailure::Retry(Code::FunctionFailed.because(error)));
            }
            Ok(Err(error)) => return Err(Code::FunctionFailed.because(error).into()),
            Err(_) => return Err(late("did not answer within", timeout, &inquiry).await.into()),
        };

        remove_forged_headers(response.headers_mut());
        if let Some(session) = self.session {
            // Without the lease, another host may have taken the session over, and this answer must not count.
            if let Some(cluster) = &self.attempt.all.cluster {
                cluster.host_lease.check()?;
            }
            for (name, value) in take_recovery_headers(session, true) {
                if let Ok(value) = value.try_into() {
                    response.headers_mut().insert(name, value);
                }
            }
        }
        Ok(Answer { response, inquiry, timeout })
    }

    fn status(answer: &Answer) -> u16 {
        answer.response.status().as_u16()
    }
}

/// Removes the `Hearth-` headers that the function set, as only Hearth may set those.
fn remove_forged_headers(headers: &mut HeaderMap) {
    let forged: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with("hearth-")).cloned().collect();
    for name in forged {
        headers.remove(name);
    }
}

async fn late(what: &str, timeout: Duration, inquiry: &FailureProbe) -> Error {
    let waited = format_duration(timeout);
    let advice = inquiry.hint().await.or_else("; raise `timeout`");
    Code::Timeout.because(format!("the function {what} {waited}{advice}"))
}

/// What is not kept is still read, as the function's work may not be done before its answer is.
async fn read(response: Response<Reply>, inquiry: &FailureProbe, timeout: Duration) -> Result<Message> {
    let (mut head, mut reply) = response.into_parts();
    let began = Instant::now();
    let mut kept = BytesMut::new();
    let mut bytes = 0;
    let deadline = timeout.max(hurried(BODY_DEADLINE));
    while !reply.is_over() && !head.status.is_informational() {
        let piece = match tokio::time::timeout(timeout, reply.next_piece()).await {
            Ok(Ok(piece)) => piece.unwrap_or_default(),
            Ok(Err(error)) => {
                return Err(Code::FunctionFailed.because(inquiry.explain_failure(&error.to_string()).await));
            }
            Err(_) => return Err(late("was silent for", timeout, inquiry).await),
        };
        bytes += piece.len() as u64;
        kept.extend_from_slice(&piece[..piece.len().min(MAX_RESPONSE_BYTES - kept.len())]);
        if began.elapsed() > deadline {
            return Err(late("had not ended its response after", deadline, inquiry).await);
        }
    }
    ["connection", "keep-alive", "transfer-encoding"].into_iter().for_each(|name| drop(head.headers.remove(name)));
    let mut response = Message::new(&head.headers, kept.freeze());
    (response.head.status, response.head.body_bytes) = (Some(head.status.as_u16()), bytes);
    Ok(response)
}

/// Also counts it, and tells the function's owner of a failure.
pub fn judge(function: &Function, claim: Claim, result: Result<Message>, place: Option<Placement>) -> Outcome {
    let current = function.current_version();
    let failures = claim.failures + 1;
    let retry = &current.record.settings.triggers.retry;
    let again = |asked| match failures < retry.attempts {
        true => AttemptResult::RetryAt(clock::now() + retry.wait(failures, asked, rand::random())),
        false => AttemptResult::Failed,
    };
    let (verdict, mut error) = match &result {
        Err(error) if error.code() == Code::Overloaded => {
            (AttemptResult::PutBackUntil(clock::now() + AFTER_OVERLOAD_MILLIS), error.to_string())
        }
        Err(error) if error.is_forward() => {
            (AttemptResult::PutBackUntil(clock::now() + AFTER_MOVE_MILLIS), error.to_string())
        }
        Err(error) => (again(None), error.to_string()),
        Ok(response) => {
            let status = response.head.status.and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or_default();
            let asked = || response.headers().get("retry-after")?.to_str().ok()?.parse().ok().map(Duration::from_secs);
            match status.as_u16() {
                200..300 => (AttemptResult::Succeeded, String::new()),
                429 | 500.. => (again(asked()), format!("the function answered {status}")),
                _ => (AttemptResult::Failed, format!("the function answered {status}, which is not tried again")),
            }
        }
    };
    let (version, sandbox) = match place {
        Some(placement) => (placement.version, placement.sandbox),
        None => (current.clone(), "-".into()),
    };
    let Claim { id, attempt, .. } = &claim;
    if !error.is_empty() && !claim.session.is_empty() && version.record.number != current.record.number {
        let own = version.record.number;
        let newest = current.record.number;
        error +=
            &format!(" (its session runs version {own}, and not {newest}; see `hearth sandbox upgrade {sandbox}`)");
    }
    let outcome = match verdict {
        AttemptResult::Succeeded => "succeeded",
        AttemptResult::PutBackUntil(_) => "put_back",
        AttemptResult::RetryAt(_) => {
            version.tell_owner(&sandbox, &format!("{id} will be tried again after attempt {attempt}: {error}"));
            "retried"
        }
        AttemptResult::Failed => {
            version.note(&sandbox, &format!("{id} has failed for good at attempt {attempt}: {error}"));
            "failed"
        }
    };
    function.telemetry.metrics.attempts.with_label_values(&[claim.trigger.name(), outcome]).inc();
    Outcome { claim, result: verdict, error, response: result.ok() }
}
