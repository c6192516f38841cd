//! The front door's handler, for `/fn/NAME/...`, `/hooks/NAME` and a function's own host name. It finds the function,
//! checks the caller, and then either queues the request or proxies it to a sandbox.
//!
//! This is the hot path of every call. The futures of the rarer branches are boxed, which keeps the handler's own
//! future small.

mod exchange;

use std::sync::Arc;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::calls::{Chain, SandboxCaller};
use hearth_engine::error::{Code, Error, ForwardTarget, Result};
use hearth_engine::functions::{Function, Version};
use hearth_engine::invoke::{Call, Invoked, Placement};
use hearth_engine::orgs::Traffic;
use hearth_engine::sandboxes::{Audience, SandboxHandle};
use hearth_engine::telemetry::traces;
use hearth_model::config::check_session_name;
use hearth_model::{DEFAULT_ORG, FunctionKey};
use tokio::time::Instant;
use tracing::{Instrument, Span};

use self::exchange::ProxyExchange;
use crate::app_data::{AppData, when_ready};
use crate::auth::{self, Identity};
use crate::client_info::ClientInfo;
use crate::proxy::{ProxyBody, ProxyRequest};
use crate::route::Route;
use crate::webhook::{self, Received};
use crate::{forward, headers, problem, queued};

/// Answers a call to a function. Every response, even an error, carries an invocation id.
pub async fn handle(data: web::Data<AppData>, request: HttpRequest, payload: web::Payload) -> HttpResponse {
    let id = hearth_db::invocation_id();
    // This span puts the id on the request's log lines, until the response's body has ended.
    let span = tracing::info_span!("invocation", id);
    let outcome = invoke(&data, &request, payload, &id).instrument(span).await;

    let mut response = outcome.unwrap_or_else(|error| problem::response(&error));
    // The response to a queued request already names the invocation that was stored.
    if !response.headers().contains_key("hearth-invocation") {
        headers::append(response.headers_mut(), "hearth-invocation", &id);
    }
    response.head_mut().set_camel_case_headers(true);
    response
}

/// Finds the caller and the function, and runs the invocation. An error means that it failed before the function was
/// found, so no function's metrics have counted it.
async fn invoke(data: &AppData, request: &HttpRequest, payload: web::Payload, id: &str) -> Result<HttpResponse> {
    let began = Instant::now();
    let Some(route) = Route::of(request.head(), &data.routing.domain) else {
        return Err(Code::NotFound.because(
            "there is no such route; functions are at /fn/NAME, their webhooks at /hooks/NAME, and the API is at /v1",
        ));
    };
    let engine = when_ready(&data.engine_cell).await?;

    let caller = auth::identify(engine, request).await?;
    let caller = caller.as_ref();
    let org = choose_org(caller.map(|caller| caller.org.as_str()), route.org)?;
    let key = FunctionKey { org: org.into(), name: route.name.clone() };
    let log_for_calling_sandbox = |error: &Error| {
        if let Some(sandbox) = caller.and_then(|caller| caller.sandbox.as_ref()) {
            engine.log_refusal(sandbox, &key.name, error);
        }
    };
    if let Some(caller) = caller {
        caller.may_invoke(&route.name).inspect_err(log_for_calling_sandbox)?;
    }
    let function = engine.functions.get(&key).inspect_err(log_for_calling_sandbox)?;

    let header = |name| request.headers().get(name)?.to_str().ok();
    let span = traces::invoke_span(&function.key, id, request.method().as_str(), header);
    let invocation = Invocation { id, engine, data, request, route, function: &function, caller, began, span };
    let response = match invocation.run(payload).await.inspect_err(log_for_calling_sandbox) {
        Ok(response) => response,
        Err(error) => invocation.error_response(&error, None),
    };
    record_response(&invocation.span, &response);
    Ok(response)
}

/// Returns the org whose function is called. A key's org and an org in the path must agree.
fn choose_org<'a>(of_key: Option<&'a str>, in_path: Option<&'a str>) -> Result<&'a str> {
    if let Some(of_key) = of_key
        && let Some(in_path) = in_path
        && of_key != in_path
    {
        return Err(Code::NotFound.because(format!("this key is not for the org {in_path:?}")));
    }
    Ok(of_key.or(in_path).unwrap_or(DEFAULT_ORG))
}

/// Records the outcome in the invocation's trace span.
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

/// One call to a function that has been found.
struct Invocation<'a> {
    id: &'a str,
    engine: &'a Engine,
    data: &'a AppData,
    request: &'a HttpRequest,
    route: Route<'a>,
    function: &'a Function,
    /// This is `None` if the request has no key, and is not from a sandbox.
    caller: Option<&'a Identity>,
    /// The span that is exported as a trace.
    span: Span,
    began: Instant,
}

impl Invocation<'_> {
    /// Admits the request, and queues it or proxies it.
    async fn run(&self, payload: web::Payload) -> Result<HttpResponse> {
        let Self { request, data, route, engine, .. } = self;
        let version = self.function.current_version();
        if route.is_hook {
            // Boxing keeps this large future out of the future of every other call.
            return Box::pin(self.receive_delivery(payload, version)).await;
        }

        self.admit(&version)?;
        let session_name = self.session_name()?;
        // Only an admitted call is counted, so that callers without a key cannot use up the rate of those with one.
        let traffic = if self.caller.is_some() { Traffic::Invocations } else { Traffic::Public };
        auth::count_request(engine, request, &version.record.function.org, traffic)?;

        let timeout = version.record.settings.timeout();
        let lambda_limit = version.record.settings.max_body();
        // A deploy may replace this version while the request waits, and the request must not keep it alive.
        drop(version);

        let proxy = self.proxy_request(session_name);
        if headers::has_token(request, "prefer", "respond-async") {
            // This is boxed for the same reason as the webhook's future.
            return Box::pin(queued::enqueue(&proxy, payload, &self.function.key, self.caller, &data.body_memory))
                .await;
        }
        queued::refuse_queue_headers(request)?;
        if let Some(sandbox) = self.calling_sandbox() {
            sandbox.chain.check_depth()?;
        }
        self.check_host(session_name)?;

        let (body, caller_socket) = proxy.take_body(payload, timeout, lambda_limit).await?;
        self.call(ProxyExchange { invocation: self, proxy, body: Some(body), caller_socket, delivery: None }).await
    }

    /// Verifies a webhook's delivery, and then acknowledges it or has the function answer it.
    async fn receive_delivery(&self, payload: web::Payload, version: Arc<Version>) -> Result<HttpResponse> {
        let Self { engine, data, request, route, span, .. } = self;
        let delivery = match webhook::receive(engine, data, request, payload, route, version, span).await? {
            Received::Answered(response) => return Ok(response),
            Received::ForFunction(delivery) => delivery,
        };
        // A forwarded delivery is verified on each host, and counted on the first.
        if ClientInfo::of(request).hops == 0 {
            self.function.telemetry.metrics.deliveries.with_label_values(&["called"]).inc();
        }
        let session_name = delivery.session.as_deref();
        self.check_host(session_name)?;

        let proxy =
            ProxyRequest { prefix: "", webhook: Some(delivery.webhook_name()), ..self.proxy_request(session_name) };
        let body = Some(ProxyBody::Buffered { bytes: delivery.body.clone(), is_declared: true });
        self.call(ProxyExchange { invocation: self, proxy, body, caller_socket: None, delivery: Some(&delivery) }).await
    }

    /// Fails with a `ForwardTarget` if another host's pool should take the call. A request that has already been
    /// forwarded stays here.
    fn check_host(&self, session_name: Option<&str>) -> Result<()> {
        if session_name.is_none() && ClientInfo::of(self.request).hops == 0 {
            self.engine.check_best_host_for(self.function)?;
        }
        Ok(())
    }

    /// Sends the request to a sandbox of the pool, or to the session that it names.
    async fn call(&self, exchange: ProxyExchange<'_>) -> Result<HttpResponse> {
        let from_outside = Chain::default();
        let chain = self.calling_sandbox().map_or(&from_outside, |sandbox| &sandbox.chain);
        let session = match exchange.proxy.session {
            Some(name) => {
                let repository = exchange.delivery.and_then(|delivery| delivery.repository);
                let session = self.engine.session_for(chain, self.function, name, repository).await?;
                Some(forward::require_host_lease(self.request, session))
            }
            None => None,
        };
        let call = Call {
            id: self.id,
            chain,
            function: self.function,
            session: session.as_ref(),
            is_trusted: self.caller.is_some_and(|caller| caller.sandbox.is_none()),
            began: self.began,
        };
        let invoked = self.engine.invoke(call, exchange).await;
        self.finish(invoked, session.as_deref())
    }

    /// Checks that the caller may call this path of this version.
    fn admit(&self, version: &Version) -> Result<()> {
        let settings = &version.record.settings;
        let has_key_of_whole_org = self.caller.is_some_and(|caller| caller.functions.is_none());
        if has_key_of_whole_org {
            return Ok(());
        }
        if !settings.public && self.caller.is_none() {
            return Err(auth::key_needed());
        }
        // The function trusts that a request for a webhook's path has had its signature checked.
        if let Some(webhook) = settings.triggers.webhooks.iter().find(|webhook| webhook.guards(&self.route.target)) {
            if self.calling_sandbox().is_some() {
                return Err(
                    Code::Forbidden.because("a webhook has this path, so a sandbox cannot call it; use another")
                );
            }
            let hook_path = format!("/hooks/{}/{}", self.route.name, webhook.name);
            return Err(Code::Unauthorized.because(format!(
                "a webhook has this path, so it needs a key of the whole org; senders use {hook_path}"
            )));
        }
        Ok(())
    }

    /// Returns the name in `Hearth-Session`, if the request has that header. Only a caller with a key, or a sandbox,
    /// may send it.
    fn session_name(&self) -> Result<Option<&str>> {
        let mut values = self.request.headers().get_all("hearth-session");
        let Some(value) = values.next() else { return Ok(None) };
        if self.caller.is_none() {
            return Err(auth::key_needed());
        }

        let is_repeated = values.next().is_some();
        let name = match str::from_utf8(value.as_bytes()) {
            Ok(name) if !is_repeated => name,
            _ => return Err(Code::Invalid.because("give one `Hearth-Session`, in UTF-8")),
        };
        check_session_name(name).map_err(|cause| Code::Invalid.because(cause))?;
        if let Some(sandbox) = self.calling_sandbox() {
            sandbox.check_may_name_session(name)?;
        }
        Ok(Some(name))
    }

    fn calling_sandbox(&self) -> Option<&SandboxCaller> {
        self.caller?.sandbox.as_deref()
    }

    fn proxy_request<'a>(&'a self, session: Option<&'a str>) -> ProxyRequest<'a> {
        ProxyRequest {
            request: self.request,
            routing: &self.data.routing,
            engine: self.engine,
            prefix: self.route.prefix,
            target: &self.route.target,
            invocation: self.id,
            session,
            webhook: None,
            span: &self.span,
        }
    }

    /// Logs the outcome, and adds Hearth's headers to the response. Fails if no sandbox was sent the request.
    fn finish(&self, invoked: Invoked<HttpResponse>, session: Option<&SandboxHandle>) -> Result<HttpResponse> {
        let Invoked { placement, outcome } = invoked;
        let Some(placement) = placement else { return outcome };

        let has_answer = outcome.is_ok();
        let mut response = match outcome {
            Ok(response) => {
                let start = placement.start.as_str();
                let status = response.status().as_u16();
                tracing::debug!(function = self.route.name, sandbox = placement.sandbox, start, status, "answered");
                response
            }
            Err(error) => self.error_response(&error, Some(&placement)),
        };

        self.add_placement_headers(&placement, &mut response);
        if let Some(session) = session {
            for (name, value) in session.take_loss_headers(Audience::Caller { has_answer }) {
                headers::append(response.headers_mut(), name, value);
            }
        }
        Ok(response)
    }

    /// Adds the headers that say which sandbox was sent the request, and how long the wait and the function took.
    fn add_placement_headers(&self, placement: &Placement, response: &mut HttpResponse) {
        let millis = |duration: Duration| duration.as_secs_f64() * 1000.0;
        let wait = millis(placement.sent_at - self.began);
        let function = millis(placement.sent_at.elapsed());

        let headers = response.headers_mut();
        headers::append(headers, "server-timing", format!("wait;dur={wait:.2}, function;dur={function:.2}"));
        headers::append(headers, "hearth-sandbox", &placement.sandbox);
        headers::append(headers, "hearth-version", placement.version.record.number.to_string());
        headers::append(headers, "hearth-start", placement.start.as_str());
    }

    /// Counts and logs an error, and returns its response. A request that is to be forwarded has not failed, so it is
    /// neither counted nor logged.
    fn error_response(&self, error: &Error, placement: Option<&Placement>) -> HttpResponse {
        if error.is_forward() {
            return problem::response(error);
        }
        let code = error.code().name();
        self.function.telemetry.metrics.count_error(error.code());

        let is_server_error = error.code().http_status() >= 500;
        match placement {
            Some(Placement { version, sandbox, .. }) if is_server_error => {
                version.log_warning(sandbox, &format!("{} failed: {error}", self.id))
            }
            None if is_server_error && self.function.telemetry.may_warn() => {
                tracing::warn!(function = self.route.name, code, detail = error.to_string(), "failed")
            }
            _ => tracing::debug!(function = self.route.name, code, detail = error.to_string(), "refused"),
        }
        problem::response(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_cannot_call_a_function_of_another_org() {
        assert_eq!(choose_org(Some("acme"), Some("other")).unwrap_err().code(), Code::NotFound);
    }

    #[test]
    fn a_call_that_names_no_org_is_for_the_default_org() {
        assert_eq!(choose_org(None, None).unwrap(), DEFAULT_ORG);
    }
}
