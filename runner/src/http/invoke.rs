//! `ANY /fn/{name}/...`: takes a request to a sandbox, and brings its response back.

use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use hearth_pool::{Lease, LeaseError, StartError, format_size};
use humantime::format_duration;
use tokio::time::{Instant, timeout};
use tracing::Instrument;

use super::forward::{Failure, Forward};
use super::route::Route;
use super::{App, Door, Readiness, auth, headers, when_ready};
use crate::config::check_session_name;
use crate::db::{DEFAULT_ORG, FunctionKey};
use crate::error::{Code, Error, Result};
use crate::functions::{Function, Version};
use crate::sandboxes::Kept;

/// A short `timeout` is meant for the function, not for the wait in which its sandbox starts.
const MIN_QUEUE_PATIENCE: Duration = Duration::from_secs(30);
/// For a request that never reached the function.
const MAX_TRIES: usize = 3;

struct Invocation<'a> {
    id: &'a str,
    app: &'a App,
    door: &'a Door,
    request: &'a HttpRequest,
    route: Route<'a>,
    function: &'a Function,
    has_key: bool,
    began: Instant,
}

/// Where a request was sent.
struct Attempt {
    version: Arc<Version>,
    sandbox: String,
    start: &'static str,
    sent: Instant,
}

pub async fn handle(
    readiness: Readiness,
    door: web::Data<Door>,
    request: HttpRequest,
    payload: web::Payload,
) -> HttpResponse {
    let id = super::invocation_id();
    let span = tracing::info_span!("invocation", id);
    let outcome = invoke(&readiness, &door, &request, payload, &id).instrument(span).await;
    let mut response = outcome.unwrap_or_else(|error| error.error_response());
    headers::append(response.headers_mut(), "hearth-invocation", &id);
    response.head_mut().set_camel_case_headers(true);
    response
}

async fn invoke(
    readiness: &Readiness,
    door: &Door,
    request: &HttpRequest,
    payload: web::Payload,
    id: &str,
) -> Result<HttpResponse> {
    let began = Instant::now();
    let no_route =
        || Code::NotFound.because("there is no such route; functions are at /fn/NAME, and the API is at /v1");
    let route = Route::of(request.head(), &door.domain).ok_or_else(no_route)?;
    let app = when_ready(readiness).await?;
    let caller = auth::identify(app, request).await?;
    let org = match (caller.as_ref().map(|caller| &*caller.org), route.org) {
        (Some(own), Some(named)) if own != named => {
            return Err(Code::NotFound.because(format!("this key is not for the org {named:?}")));
        }
        (own, named) => own.or(named).unwrap_or(DEFAULT_ORG),
    };
    let function = app.functions.get(&FunctionKey { org: org.into(), name: route.name.clone() })?;
    let invocation =
        Invocation { id, app, door, request, route, function: &function, has_key: caller.is_some(), began };
    Ok(invocation.run(payload).await.unwrap_or_else(|error| invocation.refuse(&error, None)))
}

impl Invocation<'_> {
    async fn run(&self, payload: web::Payload) -> Result<HttpResponse> {
        let current = self.function.pool.source();
        self.admit(&current)?;
        // Running it as a plain one would silently give the caller something else than it asked for.
        if headers::request_lists(self.request, "prefer", "respond-async") {
            return Err(Code::Invalid.because("`Prefer: respond-async` is not built yet; leave it out"));
        }
        let (Self { request, door, id, route, app, .. }, session) = (self, self.session_name()?);
        let host = &app.functions.services.host;
        let forward =
            Forward { request, door, host, prefix: route.prefix, target: &route.target, invocation: id, session };
        let (function, patience) = (current.record.function.clone(), current.record.settings.timeout());
        drop(current);
        let (mut body, tunnel) = forward.take_body(payload, patience).await?;
        let session = match session {
            Some(name) => Some(app.sandboxes.session(&function, name).await?),
            None => None,
        };
        let mut tries = 1;
        loop {
            let (lease, version) = match &session {
                Some(kept) => self.enter(kept).await?,
                None => self.lease(patience.max(MIN_QUEUE_PATIENCE), tries > 1).await?,
            };
            // A deploy may have made the function private during the wait.
            self.admit(&version)?;
            let (patience, sandbox) = (version.record.settings.timeout(), lease.sandbox_id().to_owned());
            let attempt = Attempt { version, sandbox, start: lease.start().as_str(), sent: Instant::now() };
            let spare = body.try_clone().filter(|_| tries < MAX_TRIES);
            let outcome = match (forward.exchange(lease, body, patience).await, spare) {
                (Ok(answer), _) => {
                    let (version, sandbox) = (attempt.version.clone(), attempt.sandbox.clone());
                    forward.respond(answer, tunnel, patience, move |cause| version.note(&sandbox, cause))
                }
                (Err(Failure { is_unreached: true, .. }), Some(spare)) => {
                    (body, tries) = (spare, tries + 1);
                    continue;
                }
                (Err(failure), _) => Err(failure.error),
            };
            let outcome = outcome.inspect(|response| self.count(&attempt, response.status().as_u16()));
            let has_restarted = outcome.is_ok() && session.as_ref().is_some_and(|kept| kept.take_restarted());
            let mut response = outcome.unwrap_or_else(|error| self.refuse(&error, Some(&attempt)));
            self.sign(&attempt, &mut response);
            if has_restarted {
                headers::append(response.headers_mut(), "hearth-restarted", "true");
            }
            session.inspect(|kept| headers::tell_recovery(kept, true, &mut response));
            return Ok(response);
        }
    }

    fn admit(&self, version: &Version) -> Result<()> {
        if self.has_key || version.record.settings.public { Ok(()) } else { Err(auth::key_needed()) }
    }

    fn session_name(&self) -> Result<Option<&str>> {
        let mut names = self.request.headers().get_all("hearth-session");
        let Some(name) = names.next() else { return Ok(None) };
        if !self.has_key {
            return Err(auth::key_needed());
        }
        let name = str::from_utf8(name.as_bytes()).ok().filter(|_| names.next().is_none());
        let name = name.ok_or_else(|| Code::Invalid.because("give one `Hearth-Session`, in UTF-8"))?;
        check_session_name(name).map(|()| Some(name)).map_err(|cause| Code::Invalid.because(cause))
    }

    async fn enter(&self, kept: &Arc<Kept>) -> Result<(Lease, Arc<Version>)> {
        let version = async || {
            self.app.sandboxes.version_of(kept).await?.ok_or_else(|| Code::NotFound.because("the function is gone"))
        };
        let before = version().await?;
        let slot = kept.slot(&before.record.settings, before.record.settings.timeout().max(MIN_QUEUE_PATIENCE)).await?;
        let visit = kept.enter().await?;
        // It may have been upgraded meanwhile.
        Ok((Lease::of_kept(visit.sandbox.clone(), visit.start, None, (visit, slot)), version().await?))
    }

    async fn lease(&self, patience: Duration, is_retry: bool) -> Result<(Lease, Arc<Version>)> {
        let pool = &self.function.pool;
        let Ok(outcome) = timeout(patience, pool.lease(is_retry)).await else {
            let waited = format_duration(patience);
            return Err(Code::Overloaded.because(match pool.is_short_of_memory() {
                true => {
                    let limit = format_size(self.app.functions.services.host.memory().1);
                    format!("no sandbox came free in {waited}, and the host has no memory for another within {limit}; raise the server's `limits.memory`")
                }
                false => format!("no sandbox came free in {waited}; raise `pool.max`"),
            }));
        };
        // Callers may be strangers, so the host's troubles and the program's output stay in the logs.
        outcome.map_err(|error| match error {
            LeaseError::QueueFull => Code::Overloaded.because(
                "every sandbox is busy and the queue is full; raise `pool.max`, `concurrency` or `pool.queue`",
            ),
            LeaseError::Closed => Code::NotFound.because("the function has been removed"),
            LeaseError::Start(StartError::Host(cause)) if self.has_key => Code::Unavailable.because(cause),
            LeaseError::Start(StartError::Host(_)) => {
                Code::Unavailable.because("no sandbox could be started; the function's log says why")
            }
            LeaseError::Start(error) => Code::FunctionFailed.because(format!("the function did not start: {error}")),
        })
    }

    fn count(&self, attempt: &Attempt, status: u16) {
        let (metrics, start) = (&self.function.journal.metrics, attempt.start);
        let class = ["1xx", "2xx", "3xx", "4xx", "5xx"][usize::from(status.min(599) / 100 - 1)];
        metrics.responses.with_label_values(&[start, class]).inc();
        metrics.response_seconds.with_label_values(&[start]).observe(self.began.elapsed().as_secs_f64());
        tracing::debug!(function = self.route.name, sandbox = attempt.sandbox, start, status, "answered");
    }

    /// Says which sandbox had the request, whatever came of it.
    fn sign(&self, attempt: &Attempt, response: &mut HttpResponse) {
        let (headers, millis) = (response.headers_mut(), |span: Duration| span.as_secs_f64() * 1000.0);
        let (wait, function) = (millis(attempt.sent - self.began), millis(attempt.sent.elapsed()));
        headers::append(headers, "server-timing", format!("wait;dur={wait:.2}, function;dur={function:.2}"));
        headers::append(headers, "hearth-sandbox", &attempt.sandbox);
        headers::append(headers, "hearth-version", attempt.version.record.number.to_string());
        headers::append(headers, "hearth-start", attempt.start);
    }

    fn refuse(&self, error: &Error, attempt: Option<&Attempt>) -> HttpResponse {
        let (code, status) = error.code.name_and_status();
        self.function.journal.metrics.errors.with_label_values(&[code]).inc();
        match attempt {
            Some(Attempt { version, sandbox, .. }) if status >= 500 => {
                version.note(sandbox, &format!("{} failed: {error}", self.id))
            }
            None if status >= 500 && self.function.journal.may_warn() => {
                tracing::warn!(function = self.route.name, code, detail = error.detail, "failed")
            }
            _ => tracing::debug!(function = self.route.name, code, detail = error.detail, "refused"),
        }
        error.error_response()
    }
}
