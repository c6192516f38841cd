//! `/v1/orgs`.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::KeyRecord;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_gateway::Patterns;
use hearth_model::config::is_label;
use hearth_model::config::values::{Count, Size};
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::operation::Operation;
use super::{List, MAX_JSON, Readiness, admit, in_path, json_body, operator, whole_list};

const MAX_ARN: usize = 2048;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /orgs", list, "Lists the orgs").gives::<List<Org>>(),
        Operation::new("POST /orgs", found, "Makes an org, and its first key").takes::<NewOrg>().creates::<Founded>(),
        Operation::new("GET /orgs/{name}", show, "An org, with its quotas and what it uses").gives::<Org>(),
        Operation::new("PATCH /orgs/{name}", amend, "Changes its egress, its role in AWS or its quotas")
            .takes::<OrgChange>()
            .gives::<Org>(),
    ]
}

#[derive(Serialize, JsonSchema)]
struct Org {
    name: String,
    egress: OrgEgress,
    aws_role: Option<String>,
    quotas: Quotas,
    usage: Usage,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OrgEgress {
    allow: Option<Patterns>,
    deny: Option<Patterns>,
}

/// Null is no limit.
#[derive(Serialize, JsonSchema)]
struct Quotas {
    sandboxes: Option<u64>,
    memory: Option<String>,
    storage: Option<String>,
    request_rate: Option<u64>,
}

/// All but `stored_bytes` are of the host that answers.
#[derive(Serialize, JsonSchema)]
struct Usage {
    /// Live ones, pooled or kept.
    sandboxes: u64,
    /// The sum of their `memory`.
    memory_bytes: u64,
    /// What they hold.
    memory_used_bytes: u64,
    stored_bytes: i64,
    /// That its functions have answered, since the host started.
    requests: u64,
}

#[derive(Serialize, JsonSchema)]
struct Founded {
    name: String,
    api_key: String,
}

async fn describe(engine: &Engine, name: &str) -> Result<Org> {
    let settings = engine.orgs.settings(name);
    let usage = engine.org_usage(name).await?;
    let hearth_db::Quotas { sandboxes, memory, storage, request_rate } = settings.quotas;
    Ok(Org {
        name: name.into(),
        egress: OrgEgress { allow: Some(settings.egress.allow), deny: Some(settings.egress.deny) },
        aws_role: settings.aws_role,
        quotas: Quotas { sandboxes, memory: memory.map(format_size), storage: storage.map(format_size), request_rate },
        usage: Usage {
            sandboxes: usage.sandboxes,
            memory_bytes: usage.memory_bytes,
            memory_used_bytes: usage.memory_used_bytes,
            stored_bytes: usage.stored_bytes,
            requests: usage.requests,
        },
    })
}

/// An org sees itself, and the operator all.
async fn meant<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a Engine, String)> {
    let (engine, caller) = admit(readiness, request).await?;
    let name = in_path(request, "name").to_owned();
    match name == caller.org || caller.is_operator && engine.orgs.names().await?.contains(&name) {
        true => Ok((engine, name)),
        false => Err(Code::NotFound.because(format!("there is no org {name:?}"))),
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let engine = operator(&readiness, &request).await?;
    let mut orgs = Vec::new();
    for name in engine.orgs.names().await? {
        orgs.push(describe(engine, &name).await?);
    }
    Ok(whole_list(orgs))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, name) = meant(&readiness, &request).await?;
    Ok(HttpResponse::Ok().json(describe(engine, &name).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewOrg {
    name: String,
}

async fn found(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let engine = operator(&readiness, &request).await?;
    let NewOrg { name } = json_body(&request, payload, MAX_JSON).await?;
    if !is_label(&name) {
        return Err(Code::Invalid.because(
            "an org's name is up to 63 lower-case letters, digits and hyphens, with no hyphen at either end",
        ));
    }
    let key = engine.keys.create(&KeyRecord::new(&name, "first"), true).await?;
    Ok(HttpResponse::Created().json(Founded { name, api_key: key }))
}

/// Tells a null from a field that is left out.
fn given<'a, D: Deserializer<'a>, T: Deserialize<'a>>(field: D) -> std::result::Result<Option<Option<T>>, D::Error> {
    Option::deserialize(field).map(Some)
}

/// What is left out stays, and a null removes the quota.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct QuotaChange {
    #[serde(deserialize_with = "given")]
    sandboxes: Option<Option<Count<1, 1_000_000>>>,
    #[serde(deserialize_with = "given")]
    memory: Option<Option<Size<{ 64 << 20 }>>>,
    #[serde(deserialize_with = "given")]
    storage: Option<Option<Size<0>>>,
    #[serde(deserialize_with = "given")]
    request_rate: Option<Option<Count<1, 1_000_000>>>,
}

impl QuotaChange {
    fn apply(self, quotas: &mut hearth_db::Quotas) {
        let count = |given: Option<Count<_, _>>| given.map(|count| count.0 as u64);
        quotas.sandboxes = self.sandboxes.map_or(quotas.sandboxes, count);
        quotas.memory = self.memory.map_or(quotas.memory, |given| given.map(|size| size.0));
        quotas.storage = self.storage.map_or(quotas.storage, |given| given.map(|size| size.0));
        quotas.request_rate = self.request_rate.map_or(quotas.request_rate, count);
    }
}

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct OrgChange {
    egress: OrgEgress,
    #[serde(deserialize_with = "given")]
    aws_role: Option<Option<String>>,
    quotas: QuotaChange,
}

async fn amend(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    operator(&readiness, &request).await?;
    let (engine, name) = meant(&readiness, &request).await?;
    let OrgChange { egress: OrgEgress { allow, deny }, aws_role, quotas } =
        json_body(&request, payload, MAX_JSON).await?;
    let is_role = |arn: &String| {
        arn.starts_with("arn:")
            && arn.contains(":role/")
            && arn.len() <= MAX_ARN
            && arn.bytes().all(|byte| byte.is_ascii_graphic())
    };
    if !aws_role.iter().flatten().all(is_role) {
        return Err(
            Code::Invalid.because("`aws_role` is an ARN such as \"arn:aws:iam::123456789012:role/NAME\", or null")
        );
    }
    let change = move |settings: &mut hearth_db::OrgSettings| {
        allow.into_iter().for_each(|allow| settings.egress.allow = allow);
        deny.into_iter().for_each(|deny| settings.egress.deny = deny);
        aws_role.into_iter().for_each(|role| settings.aws_role = role);
        quotas.apply(&mut settings.quotas);
    };
    engine.change_org(name.clone(), change).await?;
    Ok(HttpResponse::Ok().json(describe(engine, &name).await?))
}
