//! `/v1/invocations`.

use actix_web::{HttpRequest, HttpResponse};
use base64::Engine as _;
use base64::prelude::BASE64_STANDARD;
use hearth_db::{InvocationRecord, InvocationState, Message, NEVER, Trigger};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_model::FunctionKey;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::operation::Operation;
use super::{List, Readiness, admit, auth, in_path, page_size, query, timestamp, when_ready};

const DEFAULT_PAGE: usize = 100;
const LISTED_BODY_BYTES: i32 = 1024;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /invocations", list, "Lists queued invocations, newest first")
            .query::<Filter>()
            .gives::<List<Invocation>>(),
        Operation::new("GET /invocations/{id}", show, "An invocation, with its request and its last response")
            .gives::<Invocation>(),
        Operation::new("DELETE /invocations/{id}", remove, "Deletes one that is not running"),
        Operation::new("POST /invocations/{id}/retry", retry, "Runs a failed one again, or a queued one now")
            .gives::<Invocation>(),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Invocation {
    id: String,
    function: String,
    trigger: &'static str,
    webhook: Option<String>,
    schedule: Option<String>,
    session: Option<String>,
    state: InvocationState,
    attempts: i64,
    error: Option<String>,
    /// Only where one invocation is shown, and until it has succeeded.
    request: Option<Stored>,
    response: Option<Stored>,
    created_at: String,
    next_attempt_at: Option<String>,
    /// The one before it in its session.
    waits_for: Option<String>,
    ended_at: Option<String>,
}

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Message")]
struct Stored {
    #[serde(skip_serializing_if = "Option::is_none")]
    status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    method: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    path: Option<String>,
    /// Each is a text, or a list if it came several times.
    headers: Value,
    body: String,
    /// `utf-8` or `base64`.
    encoding: &'static str,
    bytes: u64,
    truncated: bool,
}

fn describe_message(message: &Message) -> Stored {
    let head = &message.head;
    let headers = message.headers();
    let values = |name| match Vec::from_iter(
        headers.get_all(name).iter().map(|value| String::from_utf8_lossy(value.as_bytes())),
    ) {
        one if one.len() == 1 => json!(one[0]),
        several => json!(several),
    };
    let headers: Value = headers.keys().map(|name| (name.as_str(), values(name))).collect();
    let is_cut = (message.body.len() as u64) < head.body_bytes;
    let (body, encoding) = match str::from_utf8(&message.body) {
        Ok(text) => (text.into(), "utf-8"),
        Err(error) if is_cut && error.error_len().is_none() => {
            (String::from_utf8_lossy(&message.body[..error.valid_up_to()]), "utf-8")
        }
        Err(_) => (BASE64_STANDARD.encode(&message.body).into(), "base64"),
    };
    let (method, path) = head.status.is_none().then(|| (head.method.clone(), head.target.clone())).unzip();
    let status = head.status;
    let body = body.into_owned();
    let bytes = head.body_bytes;
    Stored { status, method, path, headers, body, encoding, bytes, truncated: is_cut }
}

/// With its last response, up to `body_bytes`.
async fn describe(engine: &Engine, record: &InvocationRecord, body_bytes: i32) -> Result<Invocation> {
    let response = engine.triggers.response(&record.id, body_bytes).await?;
    let source = |trigger| (record.trigger == trigger).then(|| record.source.clone());
    let given = |text: &String| Some(text.clone()).filter(|text| !text.is_empty());
    let is_timed = record.state == InvocationState::Queued && record.due_at != NEVER;
    let waits_for = match record.state == InvocationState::Queued && !is_timed {
        true => engine.triggers.first_of_session(&record.function, &record.session).await?,
        false => None,
    };
    Ok(Invocation {
        id: record.id.clone(),
        function: record.function.name.clone(),
        trigger: record.trigger.name(),
        webhook: source(Trigger::Webhook),
        schedule: source(Trigger::Schedule),
        session: given(&record.session),
        state: record.state,
        request: None,
        attempts: record.attempts,
        error: given(&record.error),
        response: response.as_ref().map(describe_message),
        created_at: timestamp(record.created_at),
        next_attempt_at: is_timed.then(|| timestamp(record.due_at)),
        waits_for,
        ended_at: (record.ended_at > 0).then(|| timestamp(record.ended_at)),
    })
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Filter {
    function: Option<String>,
    state: Option<InvocationState>,
    after: String,
    limit: Option<usize>,
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let Filter { function, state, after, limit } = query(&request)?;
    let size = page_size(limit.or(Some(DEFAULT_PAGE)))?;
    if !after.is_empty() && !after.starts_with("inv-") {
        return Err(Code::Invalid.because("`after` is the `next` of the page before"));
    }
    let functions = match function {
        Some(name) => vec![engine.functions.get(&FunctionKey { org: caller.org.clone(), name })?],
        None => engine.functions.list(&caller.org),
    };
    let functions: Vec<_> = functions.iter().map(|function| function.key.clone()).collect();
    let states = state.map_or(InvocationState::ALL.into(), |state| vec![state]);
    let ids = engine.triggers.ids(&functions, &states, &after, size + 1).await?;
    let mut items = Vec::new();
    for id in ids.iter().take(size) {
        if let Some(record) =
            engine.triggers.find(&caller.org, id).await?.filter(|record| states.contains(&record.state))
        {
            items.push(describe(engine, &record, LISTED_BODY_BYTES).await?);
        }
    }
    Ok(HttpResponse::Ok().json(List { items, next: ids.get(size).map(|_| ids[size - 1].clone()) }))
}

/// A key that may only invoke can follow the `Location` that it was given.
async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let engine = when_ready(&readiness).await?;
    let id = in_path(&request, "id");
    let caller = auth::identify(engine, &request).await?.ok_or_else(auth::key_needed)?;
    let record = engine.triggers.get(&caller.org, id).await?;
    match record.trigger {
        Trigger::Async if caller.functions.is_some() => caller.may_invoke(&record.function.name)?,
        _ => caller.may_manage(engine, &request)?,
    }
    let request = engine.triggers.request(id).await?.as_ref().map(describe_message);
    Ok(HttpResponse::Ok().json(Invocation { request, ..describe(engine, &record, i32::MAX).await? }))
}

async fn retry(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let id = in_path(&request, "id");
    engine.triggers.retry(&caller.org, id).await?;
    Ok(HttpResponse::Ok()
        .json(describe(engine, &engine.triggers.get(&caller.org, id).await?, LISTED_BODY_BYTES).await?))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    engine.triggers.remove(&caller.org, in_path(&request, "id")).await?;
    Ok(HttpResponse::NoContent().finish())
}
