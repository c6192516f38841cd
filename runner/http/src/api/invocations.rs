//! Serves `/v1/invocations`: the asynchronous calls, webhook deliveries and scheduled runs in the functions' queues.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::{InvocationState, Trigger};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::triggers::InvocationInfo;
use hearth_model::FunctionKey;
use schemars::JsonSchema;
use serde::Deserialize;

use super::extract::{AnyKey, Caller, ReadyEngine};
use super::input::{path_param, query};
use super::operation::Operation;
use super::output::no_content;
use super::paging::{List, page_size};

const DEFAULT_PAGE_SIZE: usize = 100;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /invocations", list, "Lists the invocations that went through a queue, newest first.")
            .query::<InvocationFilter>()
            .returns::<List<InvocationInfo>>(),
        Operation::new("GET /invocations/{id}", show, "Returns an invocation, with its request and its last response.")
            .returns::<InvocationInfo>(),
        Operation::new("DELETE /invocations/{id}", remove, "Deletes an invocation that is not running.")
            .audited("invocation.delete"),
        Operation::new("POST /invocations/{id}/retry", retry, "Runs a failed invocation again, or a waiting one now.")
            .audited("invocation.retry")
            .returns::<InvocationInfo>(),
    ]
}

/// The query of the list of invocations.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct InvocationFilter {
    function: Option<String>,
    state: Option<InvocationState>,
    /// The state that the invocation's callback must be in. It cannot be combined with `state`.
    callback: Option<InvocationState>,
    /// The `next` of the previous page.
    after: String,
    /// The most invocations to return, from 1 to 1000. The default is 100.
    limit: Option<usize>,
}

async fn list(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let InvocationFilter { function, state, callback, after, limit } = query(&request)?;
    let size = page_size(limit.or(Some(DEFAULT_PAGE_SIZE)))?;
    if !after.is_empty() && !after.starts_with("inv-") {
        return Err(Code::Invalid.because("`after` is the `next` of the page before"));
    }
    if state.is_some() && callback.is_some() {
        return Err(Code::Invalid.because("give `state` or `callback`, and not both"));
    }
    let is_one_function = function.is_some();
    let functions = functions_to_list(&engine, &caller.org, function)?;
    let states = match state {
        Some(state) => vec![state],
        None => InvocationState::ALL.into(),
    };

    let ids = match callback {
        Some(callback) => {
            let function = functions.first().filter(|_| is_one_function);
            engine.triggers.ids_by_callback(&caller.org, function, callback, &after, size + 1).await?
        }
        None => engine.triggers.ids(&functions, &states, &after, size + 1).await?,
    };
    let page = List::page(ids, size, |id| id);
    let mut items = Vec::new();
    for id in &page.items {
        // The invocation may have been deleted, or may have changed its state, since its id was read.
        if let Some(record) = engine.triggers.find(&caller.org, id).await?
            && states.contains(&record.state)
        {
            items.push(engine.triggers.describe_briefly(&record).await?);
        }
    }
    Ok(HttpResponse::Ok().json(List { items, next: page.next }))
}

/// Returns the function that the query names, or else all of the org's functions.
fn functions_to_list(engine: &Engine, org: &str, name: Option<String>) -> Result<Vec<FunctionKey>> {
    let functions = match name {
        Some(name) => vec![engine.functions.get(&FunctionKey { org: org.into(), name })?],
        None => engine.functions.list(org),
    };
    Ok(functions.iter().map(|function| function.key.clone()).collect())
}

/// Shows one invocation. An invoke-only key can see the asynchronous calls of its functions, so that it can follow the
/// `Location` that such a call returns.
async fn show(engine: ReadyEngine, AnyKey(identity): AnyKey, request: HttpRequest) -> Result<HttpResponse> {
    let record = engine.triggers.get(&identity.org, path_param(&request, "id")).await?;
    let is_invoke_only = identity.functions.is_some();
    if is_invoke_only && record.trigger == Trigger::Async {
        identity.may_invoke(&record.function.name)?;
    } else {
        identity.admit_to_api(&engine, &request)?;
    }
    Ok(HttpResponse::Ok().json(engine.triggers.describe_in_full(&record).await?))
}

async fn retry(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let id = path_param(&request, "id");
    engine.triggers.retry(&caller.org, id).await?;
    let record = engine.triggers.get(&caller.org, id).await?;
    Ok(HttpResponse::Ok().json(engine.triggers.describe_briefly(&record).await?))
}

async fn remove(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    engine.triggers.remove(&caller.org, path_param(&request, "id")).await?;
    Ok(no_content())
}
