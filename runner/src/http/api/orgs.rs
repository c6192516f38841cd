//! `/v1/orgs`.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_gateway::Patterns;
use hearth_pool::format_size;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};

use super::operation::Operation;
use super::{App, List, MAX_JSON, Readiness, admit, in_path, json_body, operator, whole_list};
use crate::config::is_label;
use crate::config::values::{Count, Size};
use crate::db::{self, KeyRecord};
use crate::error::{Code, Result};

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

async fn describe(app: &App, name: &str) -> Result<Org> {
    let services = &app.functions.services;
    let settings = services.egress.orgs.settings(name);
    let held = services.host.held_by(name);
    let db::Quotas { sandboxes, memory, storage, request_rate } = settings.quotas;
    Ok(Org {
        name: name.into(),
        egress: OrgEgress { allow: Some(settings.egress.allow), deny: Some(settings.egress.deny) },
        aws_role: settings.aws_role,
        quotas: Quotas { sandboxes, memory: memory.map(format_size), storage: storage.map(format_size), request_rate },
        usage: Usage {
            sandboxes: held.sandboxes,
            memory_bytes: held.reserved,
            memory_used_bytes: held.used,
            stored_bytes: services.db.stored_bytes(name).await?,
            requests: app
                .functions
                .list(name)
                .iter()
                .map(|function| function.journal.metrics.tally().responses())
                .sum(),
        },
    })
}

/// An org sees itself, and the operator all.
async fn meant<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a App, String)> {
    let (app, caller) = admit(readiness, request).await?;
    let name = in_path(request, "name").to_owned();
    match name == caller.org || caller.is_operator && app.functions.services.db.orgs().await?.contains(&name) {
        true => Ok((app, name)),
        false => Err(Code::NotFound.because(format!("there is no org {name:?}"))),
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let app = operator(&readiness, &request).await?;
    let mut orgs = Vec::new();
    for name in app.functions.services.db.orgs().await? {
        orgs.push(describe(app, &name).await?);
    }
    Ok(whole_list(orgs))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, name) = meant(&readiness, &request).await?;
    Ok(HttpResponse::Ok().json(describe(app, &name).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewOrg {
    name: String,
}

async fn found(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let app = operator(&readiness, &request).await?;
    let NewOrg { name } = json_body(&request, payload, MAX_JSON).await?;
    if !is_label(&name) {
        return Err(Code::Invalid.because(
            "an org's name is up to 63 lower-case letters, digits and hyphens, with no hyphen at either end",
        ));
    }
    let key = app.keys.create(&KeyRecord::new(&name, "first"), true).await?;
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
    fn apply(self, quotas: &mut db::Quotas) {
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
    let (app, name) = meant(&readiness, &request).await?;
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
    let egress = app.functions.services.egress.clone();
    let org = name.clone();
    let change = async move {
        let changed = egress.orgs.change(&org, |settings| {
            allow.into_iter().for_each(|allow| settings.egress.allow = allow);
            deny.into_iter().for_each(|deny| settings.egress.deny = deny);
            aws_role.into_iter().for_each(|role| settings.aws_role = role);
            quotas.apply(&mut settings.quotas);
        });
        changed.await.map(|()| egress.reconsider())
    };
    app.functions.services.see_through(change).await?;
    Ok(HttpResponse::Ok().json(describe(app, &name).await?))
}
