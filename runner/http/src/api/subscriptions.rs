//! Serves `/v1/subscriptions`: the URLs to which an org's events are sent. It also serves the secret that signs
//! callbacks.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::{CallbackTarget, EventType, Subscription, Undelivered};
use hearth_engine::Engine;
use hearth_engine::error::Result;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Caller, ReadyEngine};
use super::input::{JsonBody, path_param};
use super::operation::Operation;
use super::output::no_content;
use super::paging::{List, whole_list};

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /subscriptions", list, "Lists the subscriptions.").returns::<List<SubscriptionInfo>>(),
        Operation::new("GET /subscriptions/{name}", show, "Returns a subscription.").returns::<SubscriptionInfo>(),
        Operation::new("PUT /subscriptions/{name}", set, "Subscribes a URL to the org's events.")
            .audited("subscription.set")
            .takes::<NewSubscription>()
            .returns::<SubscriptionInfo>(),
        Operation::new("DELETE /subscriptions/{name}", remove, "Deletes a subscription, with its undelivered events.")
            .audited("subscription.delete"),
        Operation::new("POST /subscriptions/{name}/retry", retry, "Sends a subscription's undelivered events now."),
        Operation::new("GET /callback-secret", default_secret, "Returns the secret that signs callbacks by default.")
            .returns::<CallbackSecret>(),
    ]
}

/// A URL that gets some of the org's events.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Subscription")]
struct SubscriptionInfo {
    name: String,
    url: String,
    events: Vec<EventType>,
    /// The name of the secret that signs the events. It is null for the org's default.
    secret: Option<String>,
    /// The events that are being sent, or will be tried again.
    pending: i64,
    /// The events that have failed for good.
    failed: i64,
    /// Why the newest undelivered event did not arrive.
    error: Option<String>,
}

/// A subscription's settings.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSubscription {
    url: String,
    /// The default is all types.
    events: Option<Vec<EventType>>,
    /// The name of the secret that signs the events.
    secret: Option<String>,
}

/// The secret that signs the callbacks and events that name no other.
#[derive(Serialize, JsonSchema)]
struct CallbackSecret {
    value: String,
}

async fn describe(engine: &Engine, org: &str, subscription: Subscription) -> Result<SubscriptionInfo> {
    let Subscription { name, target, events } = subscription;
    let Undelivered { pending, failed, last_error } = engine.triggers.undelivered_events(org, &name).await?;
    Ok(SubscriptionInfo { name, url: target.url, events, secret: target.secret, pending, failed, error: last_error })
}

async fn list(engine: ReadyEngine, caller: Caller) -> Result<HttpResponse> {
    let mut items = Vec::new();
    for subscription in engine.triggers.subscriptions(&caller.org).await? {
        items.push(describe(&engine, &caller.org, subscription).await?);
    }
    Ok(whole_list(items))
}

async fn show(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let subscription = engine.triggers.subscription(&caller.org, path_param(&request, "name")).await?;
    Ok(HttpResponse::Ok().json(describe(&engine, &caller.org, subscription).await?))
}

async fn set(
    engine: ReadyEngine,
    caller: Caller,
    request: HttpRequest,
    body: JsonBody<NewSubscription>,
) -> Result<HttpResponse> {
    let NewSubscription { url, events, secret } = body.read().await?;
    let mut chosen = EventType::ALL.to_vec();
    chosen.retain(|event| events.as_ref().is_none_or(|events| events.contains(event)));

    let name = path_param(&request, "name").into();
    let subscription = Subscription { name, target: CallbackTarget { url, secret }, events: chosen };
    engine.triggers.set_subscription(&caller.org, &subscription).await?;
    Ok(HttpResponse::Ok().json(describe(&engine, &caller.org, subscription).await?))
}

async fn remove(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    engine.triggers.remove_subscription(&caller.org, path_param(&request, "name")).await?;
    Ok(no_content())
}

async fn retry(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    engine.triggers.retry_events(&caller.org, path_param(&request, "name")).await?;
    Ok(no_content())
}

async fn default_secret(engine: ReadyEngine, caller: Caller) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(CallbackSecret { value: engine.secrets.default_callback_secret(&caller.org) }))
}
