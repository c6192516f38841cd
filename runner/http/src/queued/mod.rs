//! Stores an asynchronous call, and answers as soon as it is stored. The engine's queue runs it later.

mod options;

use actix_web::http::Method;
use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use hearth_db::{BacklogLimit, CallbackTarget, CallingSandbox, Message, NewInvocation, Trigger};
use hearth_engine::Engine;
use hearth_engine::calls::DEPTH_HEADER;
use hearth_engine::error::{Code, Result};
use hearth_engine::triggers::MAX_BODY_BYTES;
use hearth_model::FunctionKey;
use hearth_model::clock::{self, rfc3339};
use hyper::header::{ACCEPT_ENCODING, CONTENT_LENGTH, HeaderMap};
use serde_json::json;

pub use self::options::refuse_queue_headers;
use crate::auth::{self, Identity};
use crate::body_memory::{BodyMemory, Reservation};
use crate::proxy::{HeaderSource, ProxyRequest};
use crate::request_body::{BodyReader, MIN_CALLER_TIMEOUT};
use crate::{headers, websocket};

/// A call that is delayed by this long begins a new chain, so that an alarm can set the next one for ever.
const NEW_CHAIN_AFTER_MILLIS: i64 = 1000;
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
    let now = clock::now();
    let delayed_until = options::delayed_until(request, now)?;
    // A stranger could otherwise hold the function's room for delayed calls for a year.
    if delayed_until.is_some() && caller.is_none() {
        return Err(auth::key_needed());
    }
    let begins_new_chain = delayed_until.is_some_and(|time| time - now >= NEW_CHAIN_AFTER_MILLIS);
    let sandbox = caller.and_then(|caller| caller.sandbox.as_ref());
    if !begins_new_chain && let Some(sandbox) = sandbox {
        sandbox.chain.check_depth()?;
    }
    let callback = options::callback(request)?;
    if let Some(target) = &callback {
        check_callback(engine, caller, target).await?;
    }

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
    if begins_new_chain {
        stored_headers.remove(DEPTH_HEADER);
    }
    if let Some(time) = delayed_until {
        headers::set(&mut stored_headers, "hearth-scheduled-at", rfc3339(time));
    }
    let message = Message::request(request.method().as_str(), proxy.target, &stored_headers, body);

    let no_source = "";
    let mut invocation = NewInvocation::new(Trigger::Async, no_source, message, backlog_limit);
    invocation.session = proxy.session.unwrap_or_default().into();
    invocation.delayed_until = delayed_until;
    invocation.callback = callback;
    invocation.caller = sandbox.map(|sandbox| CallingSandbox {
        function: sandbox.function.clone(),
        session: sandbox.session.clone().unwrap_or_default(),
    });
    if let Some(key) = idempotency_key {
        invocation = invocation.with_dedupe_key(function, &idempotency_scope(caller), key);
    }
    let (id, _) = engine.triggers.enqueue(function, invocation).await?;

    let mut response = accepted(&id);
    headers::append(response.headers_mut(), "preference-applied", "respond-async");
    Ok(response)
}

async fn check_callback(engine: &Engine, caller: Option<&Identity>, target: &CallbackTarget) -> Result<()> {
    let caller = caller.ok_or_else(auth::key_needed)?;
    // A callback is under the org's rules alone, so a sandbox could use it to get past its function's `[egress]`.
    if caller.sandbox.is_some() {
        return Err(Code::Forbidden
            .because("a sandbox cannot ask for a callback; have the called function queue a call with its result"));
    }
    let has_key_of_whole_org = caller.functions.is_none();
    engine.triggers.check_callback(&caller.org, target, has_key_of_whole_org).await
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
/// calls, but a key that is limited to some functions has a scope of its own. So has each function's pool, and each of
/// its sessions.
fn idempotency_scope(caller: Option<&Identity>) -> String {
    let Some(caller) = caller else { return "public".into() };
    if let Some(sandbox) = &caller.sandbox {
        // As JSON, a session's name cannot run on into the key that follows it.
        return json!([sandbox.function, sandbox.session]).to_string();
    }
    match caller.limited_key() {
        Some(key_id) => format!("key {key_id}"),
        None => "org".into(),
    }
}

/// Reads the whole request, and returns the headers and the body to store. The body keeps `reservation` until it is
/// dropped.
pub async fn read_request(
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
pub fn accepted(id: &str) -> HttpResponse {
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
