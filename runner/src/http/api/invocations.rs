//! `/v1/invocations`.

use actix_web::{HttpRequest, HttpResponse, web};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{App, Readiness, admit, in_path, page_size, query, resource, timestamp};
use crate::db::{FunctionKey, InvocationRecord, InvocationState, Message, NEVER, Trigger};
use crate::error::{Code, Result};

const DEFAULT_PAGE: usize = 100;
const LISTED_BODY_BYTES: i32 = 1024;

pub fn routes(routes: &mut web::ServiceConfig) {
    routes
        .service(resource("/invocations").get(list))
        .service(resource("/invocations/{id}").get(show).delete(remove))
        .service(resource("/invocations/{id}/retry").post(retry));
}

fn describe_message(message: &Message) -> Value {
    let (head, headers) = (&message.head, message.headers());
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
    let mut described =
        json!({"headers": headers, "body": body, "encoding": encoding, "bytes": head.body_bytes, "truncated": is_cut});
    match head.status {
        Some(status) => described["status"] = status.into(),
        None => (described["method"], described["path"]) = (json!(head.method), json!(head.target)),
    }
    described
}

/// With its last response, up to `body_bytes`.
async fn describe(app: &App, record: &InvocationRecord, body_bytes: i32) -> Result<Value> {
    let response = app.functions.services.db.message(&record.id, "response", body_bytes).await?;
    let (source, given) = (
        |trigger| (record.trigger == trigger).then_some(&record.source),
        |text: &String| json!(Some(text).filter(|text| !text.is_empty())),
    );
    let is_timed = record.state == InvocationState::Queued && record.due_at != NEVER;
    let waits_for = match record.state == InvocationState::Queued && !is_timed {
        true => app.functions.services.db.first_of_session(&record.function, &record.session).await?,
        false => None,
    };
    Ok(json!({
        "id": record.id,
        "function": record.function.name,
        "trigger": record.trigger.name(),
        "webhook": source(Trigger::Webhook),
        "schedule": source(Trigger::Schedule),
        "session": given(&record.session),
        "state": record.state.name(),
        "attempts": record.attempts,
        "error": given(&record.error),
        "response": response.as_ref().map(describe_message),
        "created_at": timestamp(record.created_at),
        "next_attempt_at": is_timed.then(|| timestamp(record.due_at)),
        "waits_for": waits_for,
        "ended_at": (record.ended_at > 0).then(|| timestamp(record.ended_at)),
    }))
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    #[derive(Default, Deserialize)]
    #[serde(default, deny_unknown_fields)]
    struct Options {
        function: Option<String>,
        state: Option<InvocationState>,
        after: String,
        limit: Option<usize>,
    }
    let ((app, caller), Options { function, state, after, limit }) =
        (admit(&readiness, &request).await?, query(&request)?);
    let (db, size) = (&app.functions.services.db, page_size(limit.or(Some(DEFAULT_PAGE)))?);
    if !after.is_empty() && !after.starts_with("inv-") {
        return Err(Code::Invalid.because("`after` is the `next` of the page before"));
    }
    let functions = match function {
        Some(name) => vec![app.functions.get(&FunctionKey { org: caller.org.clone(), name })?],
        None => app.functions.list(&caller.org),
    };
    let functions: Vec<_> = functions.iter().map(|function| function.pool.source().record.function.clone()).collect();
    let states = state.map_or(InvocationState::ALL.into(), |state| vec![state]);
    let (ids, mut items) = (db.invocation_ids(&functions, &states, &after, size + 1).await?, Vec::new());
    for id in ids.iter().take(size) {
        if let Some(record) = db.invocation(&caller.org, id).await?.filter(|record| states.contains(&record.state)) {
            items.push(describe(app, &record, LISTED_BODY_BYTES).await?);
        }
    }
    Ok(HttpResponse::Ok().json(json!({"items": items, "next": ids.get(size).map(|_| &ids[size - 1])})))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let ((app, caller), id) = (admit(&readiness, &request).await?, in_path(&request, "id"));
    let mut shown = describe(app, &app.triggers.get(&caller.org, id).await?, i32::MAX).await?;
    shown["request"] =
        json!(app.functions.services.db.message(id, "request", i32::MAX).await?.as_ref().map(describe_message));
    Ok(HttpResponse::Ok().json(shown))
}

async fn retry(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let ((app, caller), id) = (admit(&readiness, &request).await?, in_path(&request, "id"));
    app.triggers.retry(&caller.org, id).await?;
    Ok(HttpResponse::Ok().json(describe(app, &app.triggers.get(&caller.org, id).await?, LISTED_BODY_BYTES).await?))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, caller) = admit(&readiness, &request).await?;
    app.triggers.remove(&caller.org, in_path(&request, "id")).await?;
    Ok(HttpResponse::NoContent().finish())
}
