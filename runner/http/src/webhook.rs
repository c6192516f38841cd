//! Receives the deliveries under `/hooks/`, and answers each as its sender wants. The engine verifies and queues them.

use std::sync::Arc;

use actix_web::http::Method;
use actix_web::{HttpMessage, HttpRequest, HttpResponse, web};
use bytes::Bytes;
use hearth_db::Message;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::functions::Version;
use hearth_engine::orgs::Traffic;
use hearth_engine::triggers::{Delivered, Delivery};
use hearth_model::config::{Repository, Scheme, Webhook};
use hyper::header::HeaderMap;
use serde_json::json;
use tracing::Span;

use crate::app_data::AppData;
use crate::proxy::HeaderSource;
use crate::queued::{accepted, read_request};
use crate::route::{Route, raw_target};
use crate::{auth, headers};

/// TwiML that tells Twilio to do nothing. It reports any other type of content as an error.
const EMPTY_TWIML: &str = r#"<?xml version="1.0" encoding="UTF-8"?><Response/>"#;

/// What is left to do about a delivery that has passed its checks.
pub enum Received {
    /// The sender is to get this response.
    Answered(HttpResponse),
    /// The function is to answer the sender.
    ForFunction(VerifiedDelivery),
}

/// A delivery to a webhook that has `reply = "function"`.
pub struct VerifiedDelivery {
    webhook: Webhook,
    query: String,
    pub body: Bytes,
    pub session: Option<String>,
    pub repository: Option<Repository>,
}

impl VerifiedDelivery {
    pub fn webhook_name(&self) -> &str {
        &self.webhook.name
    }

    /// Returns the path and query to call on a sandbox that runs `version`. An old session may have another path.
    pub fn target_in(&self, version: &Version) -> String {
        let webhooks = &version.record.settings.triggers.webhooks;
        let own = webhooks.iter().find(|webhook| webhook.name == self.webhook.name);
        own.unwrap_or(&self.webhook).target(&self.query)
    }
}

/// Passes a delivery to the engine, which verifies it, and then stores it or answers its sender's challenge.
pub async fn receive(
    engine: &Engine,
    data: &AppData,
    request: &HttpRequest,
    payload: web::Payload,
    route: &Route<'_>,
    version: Arc<Version>,
    span: &Span,
) -> Result<Received> {
    let (path, query) = route.target.split_once('?').unwrap_or((&route.target, ""));
    let webhook = find_webhook(&version, path.trim_matches('/'))?;
    if request.method() != Method::POST {
        return Err(Code::Invalid.because("a webhook takes only POST"));
    }
    let org = version.record.function.org.clone();
    let source = HeaderSource { request, routing: &data.routing, prefix: "", span };

    // The engine decides whether and when the body is read, and whether the delivery counts against the org's rate.
    let read_message = async {
        let (mut stored_headers, body) = read_request(source, payload, data.body_memory.anonymous(&org)).await?;
        headers::set(&mut stored_headers, "hearth-webhook", &webhook.name);
        let mut message = Message::request(request.method().as_str(), &webhook.target(query), &stored_headers, body);
        message.head.query = query.into();
        Ok(message)
    };
    let count_request = || auth::count_request(engine, request, &org, Traffic::Invocations);
    let delivery =
        Delivery { version, webhook: webhook.clone(), url: called_url(source), headers: headers_as_sent(request) };

    let response = match engine.triggers.deliver(delivery, read_message, count_request).await? {
        Delivered::Invocation(id) => acknowledge(webhook.scheme, request, &id),
        Delivered::ForFunction { body, session, repository } => {
            return Ok(Received::ForFunction(VerifiedDelivery {
                webhook,
                query: query.into(),
                body,
                session,
                repository,
            }));
        }
        Delivered::SlackProbe => HttpResponse::Ok().finish(),
        Delivered::Challenge(challenge) => HttpResponse::Ok().json(json!({"challenge": challenge})),
        Delivered::ChallengeResponse(answer) => {
            HttpResponse::NoContent().insert_header(("webhook-challenge-response", answer)).finish()
        }
    };
    Ok(Received::Answered(response))
}

/// Returns the response that tells a sender of this scheme that its delivery has arrived.
fn acknowledge(scheme: Scheme, request: &HttpRequest, id: &str) -> HttpResponse {
    let is_form = request.content_type().eq_ignore_ascii_case("application/x-www-form-urlencoded");
    let mut ok = HttpResponse::Ok();
    ok.insert_header(("hearth-invocation", id));
    match scheme {
        // Slack sends commands and interactions as forms, and would show a body to the user.
        Scheme::Slack if is_form => ok.finish(),
        Scheme::Twilio => ok.content_type("text/xml").body(EMPTY_TWIML),
        Scheme::Linear | Scheme::Shopify => ok.json(json!({"id": id})),
        Scheme::Github | Scheme::Stripe | Scheme::Slack | Scheme::Standard | Scheme::Hmac => accepted(id),
    }
}

/// Returns the version's webhook of this name. The name may be empty if the version has only one webhook.
fn find_webhook(version: &Version, name: &str) -> Result<Webhook> {
    let function = &version.record.function.name;
    match &version.record.settings.triggers.webhooks[..] {
        [only] if name.is_empty() => Ok(only.clone()),
        [] => Err(Code::NotFound.because("the function has no [[webhook]] in its hearth.toml")),
        all => all.iter().find(|webhook| webhook.name == name).cloned().ok_or_else(|| {
            Code::NotFound.because(format!(
                "name one of its webhooks, as /hooks/{function}/NAME; `hearth function show` lists them"
            ))
        }),
    }
}

/// Returns the URL that the sender called. Behind a trusted proxy, that is the proxy's URL.
fn called_url(source: HeaderSource<'_>) -> String {
    let headers = source.sandbox_headers();
    // Each proxy may add to a list, which then begins with what the sender used.
    let first_of = |name| headers.get(name).and_then(|list| list.to_str().ok()?.split(',').next()).unwrap_or_default();
    let [scheme, host, prefix] = ["x-forwarded-proto", "x-forwarded-host", "x-forwarded-prefix"].map(first_of);
    format!("{scheme}://{host}{prefix}{}", raw_target(source.request.head()))
}

/// Returns all of the request's headers. A signature may cover some that the function will not see.
fn headers_as_sent(request: &HttpRequest) -> HeaderMap {
    let mut sent = HeaderMap::new();
    for (name, value) in request.headers() {
        headers::copy_to_request(&mut sent, name.as_str(), value.as_bytes());
    }
    sent
}
