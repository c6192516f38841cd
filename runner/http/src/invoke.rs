//! `ANY /fn/{name}/...`: takes a request to a sandbox, and brings its response back.

use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Error, ForwardTarget, Result};
use hearth_engine::functions::{Function, Version};
use hearth_engine::invoke::{Call, Exchange, Invoked, Placement, SendFailure, take_recovery_headers};
use hearth_engine::orgs::Traffic;
use hearth_engine::telemetry::traces;
use hearth_model::config::check_session_name;
use hearth_model::{DEFAULT_ORG, FunctionKey};
use hearth_pool::Lease;
use tokio::time::Instant;
use tracing::{Instrument, Span};

use super::auth::Identity;
use super::forward::{Failure, Forward};
use super::origin::Origin;
use super::request_body::Outgoing;
use super::route::Route;
use super::{Readiness, RoutingConfig, auth, headers, queued, relay, when_ready};

struct Invocation<'a> {
    id: &'a str,
    engine: &'a Engine,
    door: &'a RoutingConfig,
    request: &'a HttpRequest,
    route: Route<'a>,
    function: &'a Function,
    /// `None` if the request has no key.
    caller: Option<&'a Identity>,
    span: Span,
    began: Instant,
}

pub async fn handle(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> HttpResponse {
    let id = hearth_db::invocation_id();
    // This span puts the id on the request's log lines, until the response's body has ended.
    let span = tracing::info_span!("invocation", id);
    let outcome = invoke(&readiness, &door, &request, payload, &id).instrument(span).await;
    let mut response = outcome.unwrap_or_else(|error| crate::problem::response(&error));
    // One that was queued has its own.
    if !response.headers().contains_key("hearth-invocation") {
        headers::append(response.headers_mut(), "hearth-invocation", &id);
    }
    response.head_mut().set_camel_case_headers(true);
    response
}

async fn invoke(
    readiness: &Readiness,
    door: &RoutingConfig,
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
    let engine = when_ready(readiness).await?;
    let caller = auth::identify(engine, request).await?;
    let org = match (caller.as_ref().map(|caller| &*caller.org), route.org) {
        (Some(own), Some(named)) if own != named => {
            return Err(Code::NotFound.because(format!("this key is not for the org {named:?}")));
        }
        (own, named) => own.or(named).unwrap_or(DEFAULT_ORG),
    };
    caller.iter().try_for_each(|caller| caller.may_invoke(&route.name))?;
    let function = engine.functions.get(&FunctionKey { org: org.into(), name: route.name.clone() })?;
    let header = |name| request.headers().get(name)?.to_str().ok();
    let span = traces::invoke_span(&function.key, id, request.method().as_str(), header);
    let invocation =
        Invocation { id, engine, door, request, route, function: &function, caller: caller.as_ref(), began, span };
    let response = invocation.run(payload).await.unwrap_or_else(|error| invocation.refuse(&error, None));
    record_response(&invocation.span, &response);
    Ok(response)
}

fn record_response(span: &Span, response: &HttpResponse) {
    if span.is_disabled() {
        return;
    }
    if response.extensions().contains::<ForwardTarget>() {
        span.record("hearth.forwarded", "true");
        return;
    }
    let header = |name| response.headers().get(name).and_then(|value| value.to_str().ok());
    span.record("hearth.start", header("hearth-start"));
    span.record("hearth.sandbox", header("hearth-sandbox"));
    span.record("error.type", header("hearth-error"));
    traces::record_status(span, response.status().as_u16());
}

impl Invocation<'_> {
    async fn run(&self, payload: web::Payload) -> Result<HttpResponse> {
        let current = self.function.current_version();
        let Self { request, door, id, route, engine, .. } = self;
        if route.is_hook {
            return Box::pin(queued::deliver(engine, door, (request, payload), route, current, &self.span)).await;
        }
        self.admit(&current)?;
        let prefix = route.prefix;
        let session = self.session_name()?;
        // Only a call that is admitted counts, so that nobody without a key can use up the rate of those with one.
        let traffic = if self.caller.is_some() { Traffic::Invocations } else { Traffic::Public };
        auth::count_request(engine, request, &current.record.function.org, traffic)?;
        let forward = Forward {
            request,
            door,
            engine,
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
            return Box::pin(queued::enqueue(engine, &function, &forward, payload, self.caller)).await;
        }
        // A request that another host has forwarded stays here.
        if session.is_none() && Origin::of(request).hops == 0 {
            engine.check_best_host_for(self.function)?;
        }
        let (body, tunnel) = forward.take_body(payload, timeout, max_body).await?;
        let session = match session {
            Some(name) => Some(relay::fenced(request, engine.sandboxes.session(&function, name).await?)),
            None => None,
        };
        let call = Call {
            function: self.function,
            session: session.as_ref(),
            is_trusted: self.caller.is_some(),
            began: self.began,
        };
        let exchange = FromCaller { invocation: self, forward: &forward, body: Some(body), tunnel };
        let Invoked { placement, outcome } = engine.invoke(call, exchange).await;
        let Some(placement) = placement else { return outcome };

        let has_answered = outcome.is_ok();
        let mut response = match outcome {
            Ok(response) => {
                self.log_answer(&placement, response.status().as_u16());
                response
            }
            Err(error) => self.refuse(&error, Some(&placement)),
        };
        self.sign(&placement, &mut response);
        if let Some(session) = &session {
            for (name, value) in take_recovery_headers(session, has_answered) {
                headers::append(response.headers_mut(), name, value);
            }
        }
        Ok(response)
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

    fn log_answer(&self, placement: &Placement, status: u16) {
        let start = placement.start.as_str();
        tracing::debug!(function = self.route.name, sandbox = placement.sandbox, start, status, "answered");
    }

    /// Says which sandbox had the request, whatever came of it.
    fn sign(&self, placement: &Placement, response: &mut HttpResponse) {
        let headers = response.headers_mut();
        let millis = |span: Duration| span.as_secs_f64() * 1000.0;
        let wait = millis(placement.sent_at - self.began);
        let function = millis(placement.sent_at.elapsed());
        headers::append(headers, "server-timing", format!("wait;dur={wait:.2}, function;dur={function:.2}"));
        headers::append(headers, "hearth-sandbox", &placement.sandbox);
        headers::append(headers, "hearth-version", placement.version.record.number.to_string());
        headers::append(headers, "hearth-start", placement.start.as_str());
    }

    fn refuse(&self, error: &Error, placement: Option<&Placement>) -> HttpResponse {
        if error.is_forward() {
            return crate::problem::response(error);
        }
        let code = error.code().name();
        let status = error.code().http_status();
        self.function.telemetry.metrics.errors.with_label_values(&[code]).inc();
        match placement {
            Some(Placement { version, sandbox, .. }) if status >= 500 => {
                version.note(sandbox, &format!("{} failed: {error}", self.id))
            }
            None if status >= 500 && self.function.telemetry.may_warn() => {
                tracing::warn!(function = self.route.name, code, detail = error.to_string(), "failed")
            }
            _ => tracing::debug!(function = self.route.name, code, detail = error.to_string(), "refused"),
        }
        crate::problem::response(error)
    }
}

/// Streams a waiting caller's request to a sandbox.
struct FromCaller<'a> {
    invocation: &'a Invocation<'a>,
    forward: &'a Forward<'a>,
    /// This is `None` once a body that cannot be sent twice has been sent.
    body: Option<Outgoing>,
    /// The caller's side of a WebSocket.
    tunnel: Option<web::Payload>,
}

impl Exchange for FromCaller<'_> {
    type Response = HttpResponse;

    /// A deploy may have made the function private while the request waited.
    fn admit(&self, version: &Version) -> Result<()> {
        self.invocation.admit(version)
    }

    async fn send(&mut self, lease: Lease, placement: &Placement) -> std::result::Result<HttpResponse, SendFailure> {
        let body = self.body.take().expect("a request is sent again only if its body was kept");
        self.body = body.try_clone();
        let timeout = placement.version.record.settings.timeout();
        match self.forward.exchange(lease, body, timeout).await {
            Ok(answer) => {
                let version = placement.version.clone();
                let sandbox = placement.sandbox.clone();
                let report_cut = move |cause: &str| version.note(&sandbox, cause);
                Ok(self.forward.respond(answer, self.tunnel.take(), timeout, report_cut)?)
            }
            Err(Failure { error, is_unreached: true }) if self.body.is_some() => Err(SendFailure::Retry(error)),
            Err(Failure { error, .. }) => Err(SendFailure::Final(error)),
        }
    }

    fn status(response: &HttpResponse) -> u16 {
        response.status().as_u16()
    }
}
