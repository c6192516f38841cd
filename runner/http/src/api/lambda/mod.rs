//! Serves AWS Lambda's Invoke API, with which AWS's SDKs give a handler an event of their own.
//!
//! | Module | Its job |
//! |---|---|
//! | `signature` | Checks the request's signature. |
//! | `options` | Reads the function's name and the options from the request. |
//! | `run` | Sends the event to a sandbox. |
//! | `answer` | Turns the handler's result into a response, whole or streamed. |
//! | `error` | Turns a refusal into a response. |

mod answer;
mod error;
mod options;
mod run;
mod signature;

use std::time::SystemTime;

use actix_web::{HttpRequest, HttpResponse, web};
use bytes::Bytes;
use hearth_db::{Message, NewInvocation, Trigger};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::functions::Function;
use hearth_engine::orgs::Traffic;
use hearth_engine::telemetry::traces;
use hearth_model::FunctionKey;
use hearth_pool::MAX_LAMBDA_BODY;
use serde::de::IgnoredAny;

use self::options::{InvocationType, Options};
use self::run::Event;
use self::signature::Signature;
use crate::app_data::{AppData, when_ready};
use crate::auth::Identity;
use crate::client_info::ClientInfo;
use crate::headers;
use crate::request_body::{BodyReader, MIN_CALLER_TIMEOUT};

/// The header that gives an invocation's id to AWS's SDKs.
const REQUEST_ID_HEADER: &str = "x-amzn-requestid";

/// How the caller wants the handler's result.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Delivery {
    Whole,
    Streamed,
}

pub fn routes(config: &mut web::ServiceConfig) {
    let invoke = |data, request, payload| handle(data, request, payload, Delivery::Whole);
    let invoke_streamed = |data, request, payload| handle(data, request, payload, Delivery::Streamed);
    config
        .route("/2015-03-31/functions/{name}/invocations", web::post().to(invoke))
        .route("/2021-11-15/functions/{name}/response-streaming-invocations", web::post().to(invoke_streamed))
        // Each route of Lambda's API begins with a date.
        .route(r"/{date:\d{4}-\d\d-\d\d}/{rest:.*}", web::to(async || error::unsupported_operation()));
}

async fn handle(
    data: web::Data<AppData>,
    request: HttpRequest,
    payload: web::Payload,
    delivery: Delivery,
) -> HttpResponse {
    let id = hearth_db::invocation_id();
    let outcome = invoke(&data, &request, payload, delivery, &id).await;
    let mut response = outcome.unwrap_or_else(|error| error::response(&error));
    // The response to a queued event already names the invocation that was stored.
    if !response.headers().contains_key(REQUEST_ID_HEADER) {
        headers::append(response.headers_mut(), REQUEST_ID_HEADER, &id);
    }
    response
}

/// An error means that no handler has seen the event.
async fn invoke(
    data: &AppData,
    request: &HttpRequest,
    payload: web::Payload,
    delivery: Delivery,
    id: &str,
) -> Result<HttpResponse> {
    let engine = when_ready(&data.engine_cell).await?;
    let signature = Signature::of(request)?;
    signature.check_time(SystemTime::now())?;
    let key = engine.keys.find_by_id(signature.key_id).await?.ok_or_else(signature::wrong_credentials)?;
    let options = Options::of(request, delivery)?;
    let function = engine.functions.get(&FunctionKey { org: key.org.clone(), name: options.function.clone() });

    // A request can be forwarded to another host only before much of its body has been read.
    if let Ok(function) = &function
        && options.invocation_type == InvocationType::RequestResponse
        && ClientInfo::of(request).hops == 0
    {
        engine.check_best_host_for(function)?;
    }

    // The signature covers the body, so until that has been read, the caller may be anyone.
    let unchecked_memory = data.body_memory.anonymous(&key.org);
    let body = body_reader(data, request, payload).collect(&unchecked_memory).await?;
    signature.check(request, &body, &engine.secrets.aws_secret_of_key(&key.id))?;
    let memory = data.body_memory.authenticated(&key.org);
    memory.resize(body.len())?;
    drop(unchecked_memory);

    let caller = Identity::of(&key);
    caller.may_invoke(&options.function)?;
    let function = function?;
    // A host that has forwarded the request could not count it, because it had not checked the signature.
    engine.orgs.count_request(&key.org, Traffic::Invocations)?;

    let header = |name| request.headers().get(name)?.to_str().ok();
    let span = traces::invoke_span(&function.key, id, request.method().as_str(), header);
    let payload = memory.attach_to(check_json(body)?);
    let event = Event { id, payload, options: &options, caller: &caller, span: &span };
    event.check_allowed(&function.current_version())?;

    match options.invocation_type {
        InvocationType::DryRun => Ok(HttpResponse::NoContent().finish()),
        InvocationType::Event => enqueue(engine, &function, event).await,
        InvocationType::RequestResponse => {
            let run = event.run(engine, &function).await?;
            let result_memory = data.body_memory.authenticated(&key.org);
            match delivery {
                Delivery::Whole => Ok(answer::whole(run, result_memory).await),
                Delivery::Streamed => Ok(answer::streamed(run, result_memory)),
            }
        }
    }
}

fn body_reader(data: &AppData, request: &HttpRequest, payload: web::Payload) -> BodyReader {
    if data.routing.max_body < MAX_LAMBDA_BODY {
        return BodyReader::new(request, payload, data.routing.max_body, MIN_CALLER_TIMEOUT);
    }
    BodyReader::new(request, payload, MAX_LAMBDA_BODY, MIN_CALLER_TIMEOUT).bounded_by("of a Lambda handler")
}

/// Returns the event in a request's body. As on Lambda, an empty body stands for an empty object.
fn check_json(body: Bytes) -> Result<Bytes> {
    if body.is_empty() {
        return Ok(Bytes::from_static(b"{}"));
    }
    let text =
        str::from_utf8(&body).map_err(|error| Code::Invalid.because(format!("the payload is not UTF-8: {error}")))?;
    match serde_json::from_str::<IgnoredAny>(text) {
        Ok(_) => Ok(body),
        Err(error) => Err(Code::Invalid.because(format!("the payload is not JSON: {error}"))),
    }
}

async fn enqueue(engine: &Engine, function: &Function, event: Event<'_>) -> Result<HttpResponse> {
    let message = Message::request("POST", "/", &event.sandbox_headers(), event.payload);
    let no_source = "";
    let invocation = NewInvocation::new(Trigger::Async, no_source, message, engine.triggers.backlog_limit);
    let (id, _) = engine.triggers.enqueue(&function.key, invocation).await?;
    Ok(HttpResponse::Accepted().insert_header((REQUEST_ID_HEADER, id)).finish())
}
