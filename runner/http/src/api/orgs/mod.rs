//! Serves `/v1/orgs`. The operator creates and changes orgs, and an org can look at itself.

mod change;

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::KeyRecord;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_model::config::is_label;
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use self::change::{OrgChange, OrgEgress};
use super::extract::{Caller, Operator, ReadyEngine};
use super::input::{JsonBody, path_param};
use super::operation::Operation;
use super::paging::{List, whole_list};
use crate::audit::Audit;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /orgs", list, "Lists the orgs.").returns::<List<Org>>(),
        Operation::new("POST /orgs", create, "Creates an org and its first key.")
            .audited("org.create")
            .takes::<NewOrg>()
            .creates::<CreatedOrg>(),
        Operation::new("GET /orgs/{name}", show, "Returns an org, with its quotas and its usage.").returns::<Org>(),
        Operation::new("PATCH /orgs/{name}", update, "Changes an org's egress, its AWS role or its quotas.")
            .audited("org.update")
            .takes::<OrgChange>()
            .returns::<Org>(),
    ]
}

/// An org, which is a tenant with its own functions, sandboxes, secrets and keys.
#[derive(Serialize, JsonSchema)]
struct Org {
    name: String,
    egress: OrgEgress,
    /// The ARN of the org's role in AWS.
    aws_role: Option<String>,
    quotas: QuotasInfo,
    usage: Usage,
}

/// An org's quotas. A null means that there is no limit.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Quotas")]
struct QuotasInfo {
    sandboxes: Option<u64>,
    memory: Option<String>,
    storage: Option<String>,
    request_rate: Option<u64>,
}

/// What an org uses. Every figure except `stored_bytes` covers only the host that answers.
#[derive(Serialize, JsonSchema)]
struct Usage {
    /// The sandboxes that are in memory, whether they are pooled or kept.
    sandboxes: u64,
    /// The sum of those sandboxes' `memory` limits.
    memory_bytes: u64,
    /// The memory that those sandboxes actually hold.
    memory_used_bytes: u64,
    stored_bytes: i64,
    /// The requests that the org's functions have answered since the host started.
    requests: u64,
}

async fn describe(engine: &Engine, name: &str) -> Result<Org> {
    let settings = engine.orgs.settings(name);
    let usage = engine.org_usage(name).await?;
    Ok(Org {
        name: name.into(),
        egress: OrgEgress { allow: Some(settings.egress.allow), deny: Some(settings.egress.deny) },
        aws_role: settings.aws_role,
        quotas: QuotasInfo {
            sandboxes: settings.quotas.sandboxes,
            memory: settings.quotas.memory.map(format_size),
            storage: settings.quotas.storage.map(format_size),
            request_rate: settings.quotas.request_rate,
        },
        usage: Usage {
            sandboxes: usage.sandboxes,
            memory_bytes: usage.memory_bytes,
            memory_used_bytes: usage.memory_used_bytes,
            stored_bytes: usage.stored_bytes,
            requests: usage.requests,
        },
    })
}

async fn list(engine: ReadyEngine, _: Operator) -> Result<HttpResponse> {
    let mut orgs = Vec::new();
    for name in engine.orgs.names().await? {
        orgs.push(describe(&engine, &name).await?);
    }
    Ok(whole_list(orgs))
}

async fn show(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let name = path_param(&request, "name");
    caller.check_can_see(&engine, name).await?;
    Ok(HttpResponse::Ok().json(describe(&engine, name).await?))
}

/// The org to create.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewOrg {
    /// Up to 63 lower-case letters, digits and hyphens, with no hyphen at either end.
    name: String,
}

/// An org that has just been created.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Founded")]
struct CreatedOrg {
    name: String,
    /// The org's first key. It is returned only this once.
    api_key: String,
}

async fn create(engine: ReadyEngine, _: Operator, audit: Audit, body: JsonBody<NewOrg>) -> Result<HttpResponse> {
    let NewOrg { name } = body.read().await?;
    if !is_label(&name) {
        return Err(Code::Invalid.because(
            "an org's name is up to 63 lower-case letters, digits and hyphens, with no hyphen at either end",
        ));
    }
    audit.set_target(&name);
    audit.move_to_org(&name).await?;
    let creates_org = true;
    let api_key = engine.keys.create(&KeyRecord::new(&name, "first"), creates_org).await?;
    Ok(HttpResponse::Created().json(CreatedOrg { name, api_key }))
}

async fn update(
    engine: ReadyEngine,
    Operator(operator): Operator,
    request: HttpRequest,
    body: JsonBody<OrgChange>,
) -> Result<HttpResponse> {
    let name = path_param(&request, "name");
    operator.check_can_see(&engine, name).await?;
    Audit::of(&request).move_to_org(name).await?;
    let change = body.read().await?;
    change.check()?;
    engine.change_org(name.into(), move |settings| change.apply(settings)).await?;
    Ok(HttpResponse::Ok().json(describe(&engine, name).await?))
}
