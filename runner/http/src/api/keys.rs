//! `/v1/keys`.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::KeyRecord;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_model::config::check_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::operation::Operation;
use super::{Caller, List, MAX_JSON, Readiness, admit, in_path, json_body, query, timestamp, whole_list};

const MAX_NAME: usize = 200;
const MAX_FUNCTIONS: usize = 100;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /keys", list, "Lists an org's keys").query::<WhichOrg>().gives::<List<Key>>(),
        Operation::new("POST /keys", create, "Makes a key").query::<WhichOrg>().takes::<NewKey>().creates::<Key>(),
        Operation::new("DELETE /keys/{id}", revoke, "Revokes a key").query::<WhichOrg>(),
    ]
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct WhichOrg {
    org: Option<String>,
}

/// The caller's org, or the one that the operator names with `?org=`.
async fn meant_org(engine: &Engine, caller: &Caller, request: &HttpRequest) -> Result<String> {
    match query::<WhichOrg>(request)?.org {
        None => Ok(caller.org.clone()),
        Some(org) if org == caller.org || caller.is_operator && engine.orgs.names().await?.contains(&org) => Ok(org),
        Some(org) => Err(Code::NotFound.because(format!("there is no org {org:?}"))),
    }
}

#[derive(Serialize, JsonSchema)]
struct Key {
    id: String,
    org: String,
    name: String,
    operator: bool,
    /// If it may only invoke these.
    functions: Option<Vec<String>>,
    created_at: String,
    /// Only as it is made.
    #[serde(skip_serializing_if = "Option::is_none")]
    api_key: Option<String>,
}

fn describe(key: &KeyRecord) -> Key {
    let KeyRecord { id, org, name, is_operator, functions, created_at } = key.clone();
    Key { id, org, name, operator: is_operator, functions, created_at: timestamp(created_at), api_key: None }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let keys = engine.keys.list(&meant_org(engine, &caller, &request).await?).await?;
    Ok(whole_list(keys.iter().map(describe)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewKey {
    name: Option<String>,
    /// The key may then only invoke these.
    functions: Option<Vec<String>>,
}

async fn create(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let NewKey { name, functions } = json_body(&request, payload, MAX_JSON).await?;
    if functions.as_ref().is_some_and(|names| !(1..=MAX_FUNCTIONS).contains(&names.len())) {
        return Err(
            Code::Invalid.because(format!("`functions` has 1 to {MAX_FUNCTIONS} names; leave it out for a full key"))
        );
    }
    functions.iter().flatten().try_for_each(|name| check_name(name)).map_err(|cause| Code::Invalid.because(cause))?;
    let name = name.unwrap_or_default();
    if name.len() > MAX_NAME || name.contains(char::is_control) {
        return Err(Code::Invalid.because(format!("a key's `name` is one line of up to {MAX_NAME} bytes")));
    }
    let record = KeyRecord { functions, ..KeyRecord::new(&meant_org(engine, &caller, &request).await?, &name) };
    let api_key = Some(engine.keys.create(&record, false).await?);
    Ok(HttpResponse::Created().json(Key { api_key, ..describe(&record) }))
}

async fn revoke(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    engine.keys.revoke(&meant_org(engine, &caller, &request).await?, in_path(&request, "id")).await?;
    Ok(HttpResponse::NoContent().finish())
}
