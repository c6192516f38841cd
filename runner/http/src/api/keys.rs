//! Serves `/v1/keys`, where an org creates and revokes its API keys. The operator can do so for any org.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::KeyRecord;
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_model::clock::rfc3339;
use hearth_model::config::check_name;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::extract::{Caller, ReadyEngine};
use super::input::{JsonBody, path_param, query};
use super::operation::Operation;
use super::output::no_content;
use super::paging::{List, whole_list};
use crate::audit::Audit;

const MAX_NAME_BYTES: usize = 200;
/// How many functions an invoke-only key can list.
const MAX_FUNCTIONS: usize = 100;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /keys", list, "Lists an org's keys.").query::<OrgQuery>().returns::<List<Key>>(),
        Operation::new("POST /keys", create, "Creates a key.")
            .audited("key.create")
            .query::<OrgQuery>()
            .takes::<NewKey>()
            .creates::<Key>(),
        Operation::new("DELETE /keys/{id}", revoke, "Revokes a key.").audited("key.revoke").query::<OrgQuery>(),
    ]
}

/// The query of every route for keys.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OrgQuery {
    /// The org whose keys to manage. The default is the caller's own, and only the operator can name another.
    org: Option<String>,
}

/// Returns the org whose keys the request is about.
async fn target_org(engine: &Engine, caller: Caller, request: &HttpRequest) -> Result<String> {
    let Some(org) = query::<OrgQuery>(request)?.org else { return Ok(caller.org) };
    caller.check_can_see(engine, &org).await?;
    Audit::of(request).move_to_org(&org).await?;
    Ok(org)
}

/// An API key.
#[derive(Serialize, JsonSchema)]
struct Key {
    id: String,
    org: String,
    name: String,
    /// Whether this is the operator's key.
    operator: bool,
    /// The functions that an invoke-only key may call. This is null for a key of the whole org.
    functions: Option<Vec<String>>,
    created_at: String,
    /// The key itself. It is returned only once, when the key is created.
    #[serde(skip_serializing_if = "Option::is_none")]
    api_key: Option<String>,
}

fn describe(record: KeyRecord) -> Key {
    Key {
        id: record.id,
        org: record.org,
        name: record.name,
        operator: record.is_operator,
        functions: record.functions,
        created_at: rfc3339(record.created_at),
        api_key: None,
    }
}

async fn list(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let org = target_org(&engine, caller, &request).await?;
    let records = engine.keys.list(&org).await?;
    Ok(whole_list(records.into_iter().map(describe)))
}

/// The key to create.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewKey {
    /// A note on what the key is for.
    name: Option<String>,
    /// With this list, the key can invoke these functions and do nothing else.
    functions: Option<Vec<String>>,
}

impl NewKey {
    fn check(&self) -> Result<()> {
        if let Some(functions) = &self.functions {
            if !(1..=MAX_FUNCTIONS).contains(&functions.len()) {
                let detail = format!("`functions` has 1 to {MAX_FUNCTIONS} names; leave it out for a full key");
                return Err(Code::Invalid.because(detail));
            }
            for function in functions {
                check_name(function).map_err(|cause| Code::Invalid.because(cause))?;
            }
        }
        if let Some(name) = &self.name
            && (name.len() > MAX_NAME_BYTES || name.contains(char::is_control))
        {
            return Err(Code::Invalid.because(format!("a key's `name` is one line of up to {MAX_NAME_BYTES} bytes")));
        }
        Ok(())
    }
}

async fn create(
    engine: ReadyEngine,
    caller: Caller,
    request: HttpRequest,
    body: JsonBody<NewKey>,
) -> Result<HttpResponse> {
    let new_key = body.read().await?;
    new_key.check()?;
    let org = target_org(&engine, caller, &request).await?;

    let name = new_key.name.unwrap_or_default();
    let record = KeyRecord { functions: new_key.functions, ..KeyRecord::new(&org, &name) };
    Audit::of(&request).set_target(&record.id);
    let creates_org = false;
    let api_key = engine.keys.create(&record, creates_org).await?;
    Ok(HttpResponse::Created().json(Key { api_key: Some(api_key), ..describe(record) }))
}

async fn revoke(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let org = target_org(&engine, caller, &request).await?;
    engine.keys.revoke(&org, path_param(&request, "id")).await?;
    Ok(no_content())
}
