//! `ANY /fn/{name}/...`: takes a request to a sandbox, and brings its response back.

use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, ResponseError, web};
use hearth_pool::Start;
use tokio::time::Instant;
use tracing::Instrument;

use super::auth::Caller;
use super::forward::{Failure, Forward};
use super::origin::Origin;
use super::route::Route;
use super::{App, Door, Readiness, auth, headers, queued, relay, when_ready};
use crate::cluster::Errand;
use crate::config::check_session_name;
use crate::db::{DEFAULT_ORG, FunctionKey};
use crate::error::{Code, Error, Result};
use crate::functions::{Function, Version};
use crate::orgs::Traffic;
use crate::sandboxes::MAX_TRIES;
use crate::traces::Span;

struct Invocation<'a> {
    id: &'a str,
    app: &'a App,
    door: &'a Door,
    request: &'a HttpRequest,
    route: Route<'a>,
    function: &'a Function,
    /// `None` if the request has no key.
    caller: Option<&'a Caller>,
    span: Span,
    began: Instant,
}

/// Where a request was sent.
struct Attempt {
    version: Arc<Version>,
    sandbox: String,
    start: Start,
    sent: Instant,
}

pub async fn handle(
    readiness: Readiness,
    door: web::Data<Door>,
    request: HttpRequest,
    payload: web::Payload,
) -> HttpResponse {
    let id = crate::db::invocation_id();
    let span = tracing::info_span!("invocation", id);
    let outcome = invoke(&readiness, &door, &request, payload, &id).instrument(span).await;
    let mut response = outcome.unwrap_or_else(|error| error.error_response());
    // One that was queued has its own.
    if !response.headers().contains_key("hearth-invocation") {
        headers::append(response.headers_mut(), "hearth-invocation", &id);
    }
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
    let no_route = || {
        Code::NotFound.because(
            "there is no such route; functions are at /fn/NAME, their webhooks at /hooks/NAME, and the API is at /v1",
        )
    };
    let route = Route::of(request.head(), &door.domain).ok_or_else(no_route)?;
    let app = when_ready(readiness).await?;
    let caller = auth::identify(app, request).await?;
    let org = match (caller.as_ref().map(|caller| &*caller.org), route.org) {
        (Some(own), Some(named)) if own != named => {
            return Err(Code::NotFound.because(format!("this key is not for the org {named:?}")));
        }
        (own, named) => own.or(named).unwrap_or(DEFAULT_ORG),
    };
    caller.iter().try_for_each(|caller| caller.may_invoke(&route.name))?;
    let function = app.functions.get(&FunctionKey { org: org.into(), name: route.name.clone() })?;
    let span = Span::serving(|| format!("invoke {}", route.name), |name| request.headers().get(name)?.to_str().ok());
    span.describe(|| {
        [("hearth.org", org), ("hearth.invocation", id), ("http.request.method", request.method().as_str())]
    });
    let invocation =
        Invocation { id, app, door, request, route, function: &function, caller: caller.as_ref(), began, span };
    let response = invocation.run(payload).await.unwrap_or_else(|error| invocation.refuse(&error, None));
    if response.extensions().contains::<Errand>() {
        invocation.span.describe(|| [("hearth.forwarded", "true")]);
    } else {
        let told = |name| response.headers().get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        invocation.span.describe(|| {
            [
                ("hearth.start", told("hearth-start")),
                ("hearth.sandbox", told("hearth-sandbox")),
                ("error.type", told("hearth-error")),
            ]
        });
        invocation.span.answered(response.status().as_u16());
    }
    Ok(response)
}

impl Invocation<'_> {
    async fn run(&self, payload: web::Payload) -> Result<HttpResponse> {
        let current = self.function.pool.source();
        let Self { request, door, id, route, app, .. } = self;
        if route.is_hook {
            return Box::pin(queued::deliver(app, door, (request, payload), route, current, &self.span)).await;
        }
        self.admit(&current)?;
        let host = &app.functions.services.host;
        let prefix = route.prefix;
        let session = self.session_name()?;
        // Only a call that is admitted counts, so that nobody without a key can use up the rate of those with one.
        let traffic = if self.caller.is_some() { Traffic::Invocations } else { Traffic::Public };
        auth::count(app, request, &current.record.function.org, traffic)?;
        let forward = Forward {
            request,
            door,
            host,
            prefix,
            target: &route.target,
            invocation: id,
            session,
            webhook: None,
            span: &self.span,
        };
        let function = current.record.function.clone();
        let timeout = current.record.settings.timeout();
        let max_body = current.record.settings.max_body();
        drop(current);
        if headers::request_lists(request, "prefer", "respond-async") {
            return Box::pin(queued::enqueue(app, &function, &forward, payload, self.caller)).await;
        }
        if session.is_none() {
            self.spill(&function)?;
        }
        let (mut body, tunnel) = forward.take_body(payload, timeout, max_body).await?;
        let session = match session {
            Some(name) => Some(relay::fenced(request, app.sandboxes.session(&function, name).await?)),
            None => None,
        };
        let mut tries = 1;
        loop {
            let (lease, version) =
                app.sandboxes.lease(self.function, session.as_ref(), tries > 1, self.caller.is_some()).await?;
            // A deploy may have made the function private during the wait.
            self.admit(&version)?;
            let timeout = version.record.settings.timeout();
            let sandbox = lease.sandbox_id().to_owned();
            let attempt = Attempt { version, sandbox, start: lease.start(), sent: Instant::now() };
            let spare = body.try_clone().filter(|_| tries < MAX_TRIES);
            let outcome = match (forward.exchange(lease, body, timeout).await, spare) {
                (Ok(answer), _) => {
                    let version = attempt.version.clone();
                    let sandbox = attempt.sandbox.clone();
                    forward.respond(answer, tunnel, timeout, move |cause| version.note(&sandbox, cause))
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

    /// Fails with an errand if another host should take a stateless call. One that was passed here stays.
    fn spill(&self, key: &FunctionKey) -> Result<()> {
        let Some(cluster) = &self.app.functions.services.cluster else { return Ok(()) };
        let wants_to = (cluster.is_draining() || self.function.pool.is_full()) && Origin::of(self.request).hops == 0;
        match wants_to && cluster.host_with_room(Some(key)).is_some() {
            true => Err(Errand::Room(Some(key.clone())).into()),
            false => Ok(()),
        }
    }

    fn admit(&self, version: &Version) -> Result<()> {
        let settings = &version.record.settings;
        match () {
            () if self.caller.is_some_and(|caller| caller.functions.is_none()) => Ok(()),
            () if !settings.public && self.caller.is_none() => Err(auth::key_needed()),
            () if let Some(webhook) = settings.triggers.webhooks.iter().find(|it| it.guards(&self.route.target)) => {
                let place = format!("/hooks/{}/{}", self.route.name, webhook.name);
                Err(Code::Unauthorized.because(format!(
                    "a webhook has this path, so it needs a key of the whole org; senders use {place}"
                )))
            }
            () => Ok(()),
        }
    }

    fn session_name(&self) -> Result<Option<&str>> {
        let mut names = self.request.headers().get_all("hearth-session");
        let Some(name) = names.next() else { return Ok(None) };
        if self.caller.is_none() {
            return Err(auth::key_needed());
        }
        let name = str::from_utf8(name.as_bytes()).ok().filter(|_| names.next().is_none());
        let name = name.ok_or_else(|| Code::Invalid.because("give one `Hearth-Session`, in UTF-8"))?;
        check_session_name(name).map(|()| Some(name)).map_err(|cause| Code::Invalid.because(cause))
    }

    fn count(&self, attempt: &Attempt, status: u16) {
        self.function.journal.metrics.count_response(attempt.start, status, self.began.elapsed());
        let start = attempt.start.as_str();
        tracing::debug!(function = self.route.name, sandbox = attempt.sandbox, start, status, "answered");
    }

    /// Says which sandbox had the request, whatever came of it.
    fn sign(&self, attempt: &Attempt, response: &mut HttpResponse) {
        let headers = response.headers_mut();
        let millis = |span: Duration| span.as_secs_f64() * 1000.0;
        let wait = millis(attempt.sent - self.began);
        let function = millis(attempt.sent.elapsed());
        headers::append(headers, "server-timing", format!("wait;dur={wait:.2}, function;dur={function:.2}"));
        headers::append(headers, "hearth-sandbox", &attempt.sandbox);
        headers::append(headers, "hearth-version", attempt.version.record.number.to_string());
        headers::append(headers, "hearth-start", attempt.start.as_str());
    }

    fn refuse(&self, error: &Error, attempt: Option<&Attempt>) -> HttpResponse {
        if error.errand.is_some() {
            return error.error_response();
        }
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
