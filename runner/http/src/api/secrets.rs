//! `/v1/secrets`. No route gives a value back.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::SecretRecord;
use hearth_engine::error::{Code, Result};
use hearth_gateway::Patterns;
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::operation::Operation;
use super::{List, Readiness, admit, json_body, page, page_size, query, timestamp};

/// Room for the largest value, however it is escaped.
const MAX_JSON: u64 = 1 << 20;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /secrets", list, "Lists the secrets, without their values")
            .query::<Paging>()
            .gives::<List<Secret>>(),
        Operation::new("GET /secrets/{name:.+}", show, "A secret, without its value").gives::<Secret>(),
        Operation::new("PUT /secrets/{name:.+}", set, "Sets a secret").takes::<NewSecret>().gives::<Secret>(),
        Operation::new("DELETE /secrets/{name:.+}", remove, "Deletes a secret"),
    ]
}

/// From the raw path, as actix decodes only some of it.
fn name(request: &HttpRequest) -> Result<String> {
    let name = percent_decode_str(request.path().splitn(4, '/').last().unwrap_or_default()).decode_utf8().ok();
    name.filter(|name| !name.contains('\0'))
        .map(Into::into)
        .ok_or_else(|| Code::Invalid.because("a secret's name is UTF-8, with no NUL"))
}

#[derive(Serialize, JsonSchema)]
struct Secret {
    name: String,
    hosts: Vec<String>,
    updated_at: String,
}

fn describe(secret: &SecretRecord) -> Secret {
    let hosts = serde_json::from_str(&secret.hosts).unwrap_or_default();
    Secret { name: secret.name.clone(), hosts, updated_at: timestamp(secret.updated_at) }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Paging {
    after: Option<String>,
    limit: Option<usize>,
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let Paging { after, limit } = query(&request)?;
    let size = page_size(limit)?;
    let secrets = engine.secrets.list(&caller.org, &after.unwrap_or_default(), size as i64 + 1).await?;
    Ok(page(secrets.iter().map(describe).collect(), size, |secret| &secret.name))
}

async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let name = name(&request)?;
    let secret = engine.secrets.record(&caller.org, &name).await?;
    let secret = secret.ok_or_else(|| Code::NotFound.because(format!("there is no secret {name:?}")))?;
    Ok(HttpResponse::Ok().json(describe(&secret)))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSecret {
    #[schemars(with = "String")]
    value: Option<Value>,
    hosts: Option<Patterns>,
}

async fn set(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let name = name(&request)?;
    // serde would quote a value that is of the wrong type, or in the wrong place.
    let wrong = || Code::Invalid.because(r#"the body is {"value": "TEXT"}, with an optional list of "hosts""#);
    let body: Value = json_body(&request, payload, MAX_JSON).await?;
    let is_known = |key: &String| ["value", "hosts"].contains(&&**key);
    body.as_object().filter(|fields| fields.keys().all(is_known)).ok_or_else(wrong)?;
    let NewSecret { value: Some(Value::String(value)), hosts } =
        NewSecret::deserialize(body).map_err(|error| Code::Invalid.because(format!("`hosts`: {error}")))?
    else {
        return Err(wrong());
    };
    Ok(HttpResponse::Ok().json(describe(&engine.functions.set_secret(caller.org, name, value, hosts).await?)))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    engine.functions.remove_secret(&caller.org, &name(&request)?).await?;
    Ok(HttpResponse::NoContent().finish())
}
