//! Requests that are answered once they are on disk: asynchronous invocations, and `/hooks/`.

use std::sync::Arc;

use actix_web::http::Method;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use hearth_db::{Message, NewInvocation, Room, Trigger};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::functions::Version;
use hearth_engine::orgs::Traffic;
use hearth_engine::triggers::{Delivered, Delivery, MAX_BODY_BYTES};
use hearth_model::FunctionKey;
use hearth_model::config::Webhook;
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HeaderName, HeaderValue};
use serde_json::json;
use tracing::Span;

use super::auth::{
    Identity, {self},
};
use super::body_memory::Reservation;
use super::forward::Forward;
use super::request_body::Incoming;
use super::route::Route;
use super::{RoutingConfig, headers, websocket};

const MAX_KEY_BYTES: usize = 1024;

/// A body, with the memory that is reserved for it.
struct Held(Bytes, #[expect(dead_code, reason = "it is given back as the body is dropped")] Reservation);

impl AsRef<[u8]> for Held {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

async fn receive(forward: &Forward<'_>, payload: web::Payload, reservation: Reservation) -> Result<Message> {
    let request = forward.request;
    let timeout = std::time::Duration::ZERO;
    let incoming = match forward.door.max_body {
        limit @ ..MAX_BODY_BYTES => Incoming::new(request, payload, limit, timeout),
        _ => Incoming::new(request, payload, MAX_BODY_BYTES, timeout).bounded_by("for a request that is queued"),
    };
    let body = incoming.collect(&reservation).await?;
    let mut headers = headers::of_request(forward);
    if !body.is_empty()
        || ["content-length", "transfer-encoding"].iter().any(|name| request.headers().contains_key(*name))
    {
        headers.insert(CONTENT_LENGTH, body.len().into());
    }
    match forward.webhook {
        Some(name) => drop(HeaderValue::try_from(name).map(|name| headers.insert("hearth-webhook", name))),
        // That is about the 202. The stored response is read as JSON.
        None => drop(headers.remove(ACCEPT_ENCODING)),
    }
    Ok(Message::request(
        request.method().as_str(),
        forward.target,
        &headers,
        Bytes::from_owner(Held(body, reservation)),
    ))
}

fn accepted(id: &str) -> HttpResponse {
    let mut response = HttpResponse::Accepted();
    response.insert_header(("location", format!("/v1/invocations/{id}"))).insert_header(("hearth-invocation", id));
    response.json(json!({"id": id}))
}

/// Callers with one scope share their idempotency keys. Only keys of the whole org are trusted with each other's calls.
fn idempotency_scope(caller: Option<&Identity>) -> String {
    match caller.map(Identity::limited_key) {
        None => "public".into(),
        Some(None) => "org".into(),
        Some(Some(key_id)) => format!("key {key_id}"),
    }
}

pub async fn enqueue(
    engine: &Engine,
    function: &FunctionKey,
    forward: &Forward<'_>,
    payload: web::Payload,
    caller: Option<&Identity>,
) -> Result<HttpResponse> {
    let request = forward.request;
    let whole = engine.triggers.room;
    if request.method() == Method::CONNECT || websocket::is_asked(request) {
        return Err(
            Code::Invalid.because("a WebSocket or a CONNECT cannot be queued; leave out `Prefer: respond-async`")
        );
    }
    let keys: Vec<_> = request.headers().get_all("idempotency-key").map(|key| key.as_bytes()).collect();
    if keys.len() > 1 || keys.iter().any(|key| !(1..=MAX_KEY_BYTES).contains(&key.len())) {
        return Err(Code::Invalid.because(format!("give one `Idempotency-Key`, of 1 to {MAX_KEY_BYTES} bytes")));
    }
    // Callers with no key must not crowd out the function's own work.
    let room = match caller {
        Some(_) => whole,
        None => Room { count: (whole.count + 1) / 2, bytes: whole.bytes / 2 },
    };
    let reservation = match caller {
        Some(_) => crate::BodyMemory::of(request).authenticated(&function.org),
        None => crate::BodyMemory::of(request).anonymous(&function.org),
    };
    let mut new = NewInvocation::new(Trigger::Async, "", receive(forward, payload, reservation).await?, room);
    new.session = forward.session.unwrap_or_default().into();
    if let Some(key) = keys.first() {
        new = new.known_by(function, &idempotency_scope(caller), key);
    }
    let mut response = accepted(&engine.triggers.enqueue(function, new).await?.0);
    headers::append(response.headers_mut(), "preference-applied", "respond-async");
    Ok(response)
}

fn webhook_of(version: &Version, name: &str) -> Result<Webhook> {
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

pub async fn deliver(
    engine: &Engine,
    door: &RoutingConfig,
    (request, payload): (&HttpRequest, web::Payload),
    route: &Route<'_>,
    version: Arc<Version>,
    span: &Span,
) -> Result<HttpResponse> {
    let (name, query) = route.target.split_once('?').unwrap_or((&route.target, ""));
    let webhook = webhook_of(&version, name.trim_matches('/'))?;
    if request.method() != Method::POST {
        return Err(Code::Invalid.because("a webhook takes only POST"));
    }
    let target = webhook.target(query);
    let name = webhook.name.clone();
    let forward = Forward {
        request,
        door,
        engine,
        prefix: "",
        target: &target,
        invocation: "",
        session: None,
        webhook: Some(&name),
        span,
    };
    let pair = |(name, value): (&actix_web::http::header::HeaderName, &actix_web::http::header::HeaderValue)| {
        Some((HeaderName::try_from(name.as_str()).ok()?, HeaderValue::try_from(value.as_bytes()).ok()?))
    };
    let org = version.record.function.org.clone();
    let delivery = Delivery { version, webhook, headers: request.headers().iter().filter_map(pair).collect() };
    let message = async {
        let mut message = receive(&forward, payload, crate::BodyMemory::of(request).anonymous(&org)).await?;
        message.head.query = query.into();
        Ok(message)
    };
    let count = || auth::count_request(engine, request, &org, Traffic::Invocations);
    Ok(match engine.triggers.deliver(delivery, message, count).await? {
        Delivered::Invocation(id) => accepted(&id),
        Delivered::Challenge(challenge) => HttpResponse::Ok().json(json!({"challenge": challenge})),
        Delivered::ChallengeResponse(answer) => {
            HttpResponse::NoContent().insert_header(("webhook-challenge-response", answer)).finish()
        }
    })
}
