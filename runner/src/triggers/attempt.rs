//! One attempt of a queued invocation, and what follows from it.

use std::sync::Arc;
use std::time::Duration;

use bytes::BytesMut;
use hearth_pool::{Inquiry, Reply, SendError};
use http_body_util::{BodyExt, Full};
use humantime::format_duration;
use hyper::{HeaderMap, Request, Response, StatusCode};
use tokio::sync::Semaphore;
use tokio::time::Instant;

use super::Triggers;
use crate::cluster::Errand;
use crate::db::{self, Claim, Message, Outcome, Verdict};
use crate::error::{Code, Error, Result};
use crate::failpoint::hurried;
use crate::functions::{Function, Version};
use crate::sandboxes::{Kept, MAX_TRIES};
use crate::traces::Span;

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

/// The sandbox that had the request.
type Place = (Arc<Version>, String);

impl Attempt {
    pub async fn run(self, loaded: Arc<Semaphore>) -> Outcome {
        let org = self.function.pool.source().record.function.org.clone();
        let _of_function = loaded.acquire_many(self.claim.bytes as u32).await;
        let _of_org = self.all.attempt_bytes.acquire_many(&org, self.claim.bytes as usize).await;
        let mut place = None;
        let result = self.exchange(&mut place).await;
        judge(&self.function, self.claim, result, place)
    }

    async fn exchange(&self, place: &mut Option<Place>) -> Result<Message> {
        let stored = self.all.db().message(&self.claim.id, "request", i32::MAX).await?;
        let stored = stored.ok_or_else(|| Code::NotFound.because("its request is gone"))?;
        let claim = &self.claim;
        let key = self.function.pool.source().record.function.clone();
        let span = Span::consuming(|| format!("attempt {}", key.name), &stored.headers());
        span.describe(|| {
            [("hearth.org", &*key.org), ("hearth.invocation", &claim.id), ("hearth.trigger", claim.trigger.name())]
        });
        let outcome = self.send(&stored, &span, place).await;
        match &outcome {
            Ok(response) => span.answered(response.head.status.unwrap_or_default()),
            Err(error) => span.failed(error.code.name_and_status().0),
        }
        outcome
    }

    async fn send(&self, stored: &Message, span: &Span, place: &mut Option<Place>) -> Result<Message> {
        let Self { all, function, claim } = self;
        let began = Instant::now();
        let session = match &*claim.session {
            "" => None,
            name => {
                let key = function.pool.source().record.function.clone();
                // The claim has just shown that no other host holds it.
                if let Some(cluster) = &all.functions.services.cluster {
                    cluster.owners.invalidate(&Errand::Session(key.clone(), name.into())).await;
                }
                Some(all.sandboxes.session(&key, name).await?)
            }
        };
        let mut tries = 1;
        loop {
            let (lease, version) = all.sandboxes.lease(function, session.as_ref(), tries > 1, true).await?;
            let mut request = self.request(stored, &version)?;
            let inquiry = lease.inquiry();
            let start = lease.start();
            span.pass_on(request.headers_mut());
            let timeout = match (version.record.settings.timeout(), &session) {
                (timeout, None) => timeout,
                (timeout, Some(_)) => MIN_SESSION_TIMEOUT.max(timeout * SESSION_TIMEOUT_FACTOR),
            };
            *place = Some((version, lease.sandbox_id().into()));
            let mut sending = std::pin::pin!(lease.send(request));
            match tokio::time::timeout(timeout, &mut sending).await {
                Ok(Ok(mut response)) => {
                    session.iter().try_for_each(|_| all.functions.services.egress.tenure.check())?;
                    sign(response.headers_mut(), session.as_deref());
                    function.journal.metrics.count_response(start, response.status().as_u16(), began.elapsed());
                    return read(response, &inquiry, timeout).await;
                }
                Ok(Err(SendError::Unreached(_))) if tries < MAX_TRIES => tries += 1,
                Ok(Err(error)) => return Err(Code::FunctionFailed.because(error)),
                Err(_) => return Err(late("did not answer within", timeout, &inquiry).await),
            }
        }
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

/// Only Hearth's own headers are Hearth's.
fn sign(headers: &mut HeaderMap, session: Option<&Kept>) {
    let forged: Vec<_> = headers.keys().filter(|name| name.as_str().starts_with("hearth-")).cloned().collect();
    forged.into_iter().for_each(|name| drop(headers.remove(name)));
    let Some(kept) = session else { return };
    let news = [
        ("hearth-recovered", kept.take_recovered(true)),
        ("hearth-restarted", kept.take_restarted().then(|| "true".into())),
    ];
    for (name, value) in news {
        value.and_then(|value| value.try_into().ok()).map(|value| headers.insert(name, value));
    }
}

async fn late(what: &str, timeout: Duration, inquiry: &Inquiry) -> Error {
    let waited = format_duration(timeout);
    let advice = inquiry.hint().await.or_else("; raise `timeout`");
    Code::Timeout.because(format!("the function {what} {waited}{advice}"))
}

/// What is not kept is still read, as the function's work may not be done before its answer is.
async fn read(response: Response<Reply>, inquiry: &Inquiry, timeout: Duration) -> Result<Message> {
    let (mut head, mut reply) = response.into_parts();
    let began = Instant::now();
    let mut kept = BytesMut::new();
    let mut bytes = 0;
    let deadline = timeout.max(hurried(BODY_DEADLINE));
    while !reply.is_over() && !head.status.is_informational() {
        let piece = match tokio::time::timeout(timeout, reply.next_piece()).await {
            Ok(Ok(piece)) => piece.unwrap_or_default(),
            Ok(Err(error)) => return Err(Code::FunctionFailed.because(inquiry.cause_or(&error.to_string()).await)),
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
pub fn judge(function: &Function, claim: Claim, result: Result<Message>, place: Option<Place>) -> Outcome {
    let current = function.pool.source();
    let failures = claim.failures + 1;
    let retry = &current.record.settings.triggers.retry;
    let again = |asked| match failures < retry.attempts {
        true => Verdict::RetryAt(db::now() + retry.wait(failures, asked, rand::random())),
        false => Verdict::Failed,
    };
    let (verdict, mut error) = match &result {
        Err(error) if error.code == Code::Overloaded => {
            (Verdict::PutBackUntil(db::now() + AFTER_OVERLOAD_MILLIS), error.to_string())
        }
        Err(error) if error.errand.is_some() => {
            (Verdict::PutBackUntil(db::now() + AFTER_MOVE_MILLIS), error.to_string())
        }
        Err(error) => (again(None), error.to_string()),
        Ok(response) => {
            let status = response.head.status.and_then(|status| StatusCode::from_u16(status).ok()).unwrap_or_default();
            let asked = || response.headers().get("retry-after")?.to_str().ok()?.parse().ok().map(Duration::from_secs);
            match status.as_u16() {
                200..300 => (Verdict::Succeeded, String::new()),
                429 | 500.. => (again(asked()), format!("the function answered {status}")),
                _ => (Verdict::Failed, format!("the function answered {status}, which is not tried again")),
            }
        }
    };
    let (version, sandbox) = place.unwrap_or_else(|| (current.clone(), "-".into()));
    let Claim { id, attempt, .. } = &claim;
    if !error.is_empty() && !claim.session.is_empty() && version.record.number != current.record.number {
        let own = version.record.number;
        let newest = current.record.number;
        error +=
            &format!(" (its session runs version {own}, and not {newest}; see `hearth sandbox upgrade {sandbox}`)");
    }
    let outcome = match verdict {
        Verdict::Succeeded => "succeeded",
        Verdict::PutBackUntil(_) => "put_back",
        Verdict::RetryAt(_) => {
            version.tell_owner(&sandbox, &format!("{id} will be tried again after attempt {attempt}: {error}"));
            "retried"
        }
        Verdict::Failed => {
            version.note(&sandbox, &format!("{id} has failed for good at attempt {attempt}: {error}"));
            "failed"
        }
    };
    function.journal.metrics.attempts.with_label_values(&[claim.trigger.name(), outcome]).inc();
    Outcome { claim, verdict, error, response: result.ok() }
}
