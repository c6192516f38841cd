//! Handles the requests that are answered as soon as they are stored: asynchronous invocations, and webhook deliveries
//! under `/hooks/`. The engine's queue runs them later.

use std::sync::Arc;

use actix_web::http::Method;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use hearth_db::{BacklogLimit, Message, NewInvocation, Trigger};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::functions::Version;
use hearth_engine::orgs::Traffic;
use hearth_engine::triggers::{Delivered, Delivery, MAX_BODY_BYTES};
use hearth_model::FunctionKey;
use hearth_model::config::Webhook;
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HeaderMap};
use serde_json::json;
use tracing::Span;

use crate::app_data::AppData;
use crate::auth::{self, Identity};
use crate::body_memory::{BodyMemory, Reservation};
use crate::proxy::{HeaderSource, ProxyRequest};
use crate::request_body::{BodyReader, MIN_CALLER_TIMEOUT};
use crate::route::Route;
use crate::{headers, websocket};

const MAX_IDEMPOTENCY_KEY_BYTES: usize = 1024;

/// Stores a request that has `Prefer: respond-async`, and answers 202.
pub async fn enqueue(
    proxy: &ProxyRequest<'_>,
    payload: web::Payload,
    function: &FunctionKey,
    caller: Option<&Identity>,
    body_memory: &BodyMemory,
) -> Result<HttpResponse> {
    let ProxyRequest { request, engine, .. } = *proxy;
    if request.method() == Method::CONNECT || websocket::is_handshake(request) {
        return Err(
            Code::Invalid.because("a WebSocket or a CONNECT cannot be queued; leave out `Prefer: respond-async`")
        );
    }
    let idempotency_key = idempotency_key(request)?;

    // Callers without a key may fill only half of the queue, so that they cannot crowd out the function's own work.
    let whole_queue = engine.triggers.backlog_limit;
    let backlog_limit = match caller {
        Some(_) => whole_queue,
        None => BacklogLimit { count: (whole_queue.count + 1) / 2, bytes: whole_queue.bytes / 2 },
    };
    let reservation = match caller {
        Some(_) => body_memory.authenticated(&function.org),
        None => body_memory.anonymous(&function.org),
    };

    let (mut stored_headers, body) = read_request(proxy.header_source(), payload, reservation).await?;
    // The caller's `Accept-Encoding` applies to the 202. The function's response is stored, and later read as JSON.
    stored_headers.remove(ACCEPT_ENCODING);
    let message = Message::request(request.method().as_str(), proxy.target, &stored_headers, body);

    let no_source = "";
    let mut invocation = NewInvocation::new(Trigger::Async, no_source, message, backlog_limit);
    invocation.session = proxy.session.unwrap_or_default().into();
    if let Some(key) = idempotency_key {
        invocation = invocation.with_dedupe_key(function, &idempotency_scope(caller), key);
    }
    let (id, _) = engine.triggers.enqueue(function, invocation).await?;

    let mut response = accepted(&id);
    headers::append(response.headers_mut(), "preference-applied", "respond-async");
    Ok(response)
}

/// Returns the request's `Idempotency-Key`, if it has one.
fn idempotency_key(request: &HttpRequest) -> Result<Option<&[u8]>> {
    let mut keys = request.headers().get_all("idempotency-key");
    let Some(key) = keys.next() else { return Ok(None) };
    if keys.next().is_some() || !(1..=MAX_IDEMPOTENCY_KEY_BYTES).contains(&key.len()) {
        let detail = format!("give one `Idempotency-Key`, of 1 to {MAX_IDEMPOTENCY_KEY_BYTES} bytes");
        return Err(Code::Invalid.because(detail));
    }
    Ok(Some(key.as_bytes()))
}

/// Returns the scope within which callers share idempotency keys. Keys of the whole org are trusted with each other's
/// calls, but a key that is limited to some functions has a scope of its own.
fn idempotency_scope(caller: Option<&Identity>) -> String {
    let Some(caller) = caller else { return "public".into() };
    match caller.limited_key() {
        Some(key_id) => format!("key {key_id}"),
        None => "org".into(),
    }
}

/// Passes a webhook's delivery to the engine, which verifies and stores it, or answers its sender's challenge.
pub async fn deliver_webhook(
    engine: &Engine,
    data: &AppData,
    request: &HttpRequest,
    payload: web::Payload,
    route: &Route<'_>,
    version: Arc<Version>,
    span: &Span,
) -> Result<HttpResponse> {
    let (path, query) = route.target.split_once('?').unwrap_or((&route.target, ""));
    let webhook = find_webhook(&version, path.trim_matches('/'))?;
    if request.method() != Method::POST {
        return Err(Code::Invalid.because("a webhook takes only POST"));
    }
    let target = webhook.target(query);
    let webhook_name = webhook.name.clone();
    let org = version.record.function.org.clone();

    // The engine decides whether and when the body is read, and whether the delivery counts against the org's rate.
    let read_message = async {
        let source = HeaderSource { request, routing: &data.routing, prefix: "", span };
        let (mut stored_headers, body) = read_request(source, payload, data.body_memory.anonymous(&org)).await?;
        headers::set(&mut stored_headers, "hearth-webhook", &webhook_name);
        let mut message = Message::request(request.method().as_str(), &target, &stored_headers, body);
        message.head.query = query.into();
        Ok(message)
    };
    let count_request = || auth::count_request(engine, request, &org, Traffic::Invocations);

    // The signature is checked against the headers as they were sent, including those that the function will not see.
    let mut sent_headers = HeaderMap::new();
    for (name, value) in request.headers() {
        headers::copy_to_request(&mut sent_headers, name.as_str(), value.as_bytes());
    }
    let delivery = Delivery { version, webhook, headers: sent_headers };

    let response = match engine.triggers.deliver(delivery, read_message, count_request).await? {
        Delivered::Invocation(id) => accepted(&id),
        Delivered::Challenge(challenge) => HttpResponse::Ok().json(json!({"challenge": challenge})),
        Delivered::ChallengeResponse(answer) => {
            HttpResponse::NoContent().insert_header(("webhook-challenge-response", answer)).finish()
        }
    };
    Ok(response)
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

/// Reads the whole request, and returns the headers and the body to store. The body keeps `reservation` until it is
/// dropped.
async fn read_request(
    source: HeaderSource<'_>,
    payload: web::Payload,
    reservation: Reservation,
) -> Result<(HeaderMap, Bytes)> {
    let request = source.request;
    let reader = if source.routing.max_body < MAX_BODY_BYTES {
        BodyReader::new(request, payload, source.routing.max_body, MIN_CALLER_TIMEOUT)
    } else {
        BodyReader::new(request, payload, MAX_BODY_BYTES, MIN_CALLER_TIMEOUT).bounded_by("for a request that is queued")
    };
    let bytes = reader.collect(&reservation).await?;

    let mut stored_headers = source.sandbox_headers();
    let is_declared = request.headers().contains_key("content-length") || headers::is_chunked(request);
    if is_declared || !bytes.is_empty() {
        stored_headers.insert(CONTENT_LENGTH, bytes.len().into());
    }
    Ok((stored_headers, reservation.attach_to(bytes)))
}

/// Returns the 202 response for a stored invocation.
fn accepted(id: &str) -> HttpResponse {
    HttpResponse::Accepted()
        .insert_header(("location", format!("/v1/invocations/{id}")))
        .insert_header(("hearth-invocation", id))
        .json(json!({"id": id}))
}

#[cfg(test)]
mod tests {
    use actix_web::test::TestRequest;

    use super::*;

    fn is_accepted(keys: &[&str]) -> bool {
        let mut request = TestRequest::post();
        for &key in keys {
            request = request.append_header(("idempotency-key", key));
        }
        idempotency_key(&request.to_http_request()).is_ok()
    }

    #[test]
    fn a_request_may_have_only_one_idempotency_key() {
        assert!(is_accepted(&["a"]));
        assert!(!is_accepted(&["a", "b"]));
    }

    #[test]
    fn an_idempotency_key_has_a_bounded_length() {
        assert!(!is_accepted(&[""]));
        assert!(is_accepted(&[&"a".repeat(MAX_IDEMPOTENCY_KEY_BYTES)]));
        assert!(!is_accepted(&[&"a".repeat(MAX_IDEMPOTENCY_KEY_BYTES + 1)]));
    }
}
