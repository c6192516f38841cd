//! Serves `/v1/secrets`. No response ever holds a secret's value, not even in an error.

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::SecretRecord;
use hearth_engine::error::{Code, Result};
use hearth_gateway::Patterns;
use hearth_model::clock::rfc3339;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::extract::{Caller, ReadyEngine};
use super::input::{JsonBody, path_after, query};
use super::operation::Operation;
use super::output::no_content;
use super::paging::{List, page_size};

/// The body's limit leaves room for the largest value, however that value is escaped.
const MAX_BODY_BYTES: u64 = 1 << 20;
/// How many segments `/v1/secrets` has.
const PREFIX_SEGMENTS: usize = 2;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /secrets", list, "Lists the secrets, without their values.")
            .query::<ListQuery>()
            .returns::<List<Secret>>(),
        Operation::new("GET /secrets/{name:.+}", show, "Returns a secret, without its value.").returns::<Secret>(),
        Operation::new("PUT /secrets/{name:.+}", set, "Sets a secret.")
            .audited("secret.set")
            .takes::<NewSecret>()
            .returns::<Secret>(),
        Operation::new("DELETE /secrets/{name:.+}", remove, "Deletes a secret.").audited("secret.delete"),
    ]
}

fn name_in_path(request: &HttpRequest) -> Result<String> {
    path_after(request, PREFIX_SEGMENTS).ok_or_else(|| Code::Invalid.because("a secret's name is UTF-8, with no NUL"))
}

/// A secret, without its value.
#[derive(Serialize, JsonSchema)]
struct Secret {
    name: String,
    /// The hosts to which the secret may be sent. An empty list sets no limit.
    hosts: Vec<String>,
    updated_at: String,
}

fn describe(secret: &SecretRecord) -> Secret {
    let hosts = serde_json::from_str(&secret.hosts).unwrap_or_default();
    Secret { name: secret.name.clone(), hosts, updated_at: rfc3339(secret.updated_at) }
}

/// The query of the list of secrets.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ListQuery {
    /// The `next` of the previous page.
    after: Option<String>,
    /// The most secrets to return, from 1 to 1000.
    limit: Option<usize>,
}

async fn list(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let ListQuery { after, limit } = query(&request)?;
    let size = page_size(limit)?;
    let records = engine.secrets.list(&caller.org, &after.unwrap_or_default(), size as i64 + 1).await?;
    let secrets: Vec<_> = records.iter().map(describe).collect();
    Ok(HttpResponse::Ok().json(List::page(secrets, size, |secret| &secret.name)))
}

async fn show(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let name = name_in_path(&request)?;
    match engine.secrets.record(&caller.org, &name).await? {
        Some(secret) => Ok(HttpResponse::Ok().json(describe(&secret))),
        None => Err(Code::NotFound.because(format!("there is no secret {name:?}"))),
    }
}

/// A secret's new value.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewSecret {
    #[schemars(with = "String")]
    value: Option<Value>,
    /// The hosts to which the secret may be sent. If this is left out, the secret keeps the hosts that it had.
    hosts: Option<Patterns>,
}

/// Returns the value and the hosts in the body of a request that sets a secret.
///
/// serde's errors quote a value that has the wrong type or is in the wrong place, which could put the secret in a
/// response. The body's shape is therefore checked here, and serde can complain only about `hosts`.
fn parse_new_secret(body: Value) -> Result<(String, Option<Patterns>)> {
    let wrong_shape = || Code::Invalid.because(r#"the body is {"value": "TEXT"}, with an optional list of "hosts""#);
    let fields = body.as_object().ok_or_else(wrong_shape)?;
    if fields.keys().any(|name| name != "value" && name != "hosts") {
        return Err(wrong_shape());
    }

    let secret = NewSecret::deserialize(body).map_err(|error| Code::Invalid.because(format!("`hosts`: {error}")))?;
    match secret.value {
        Some(Value::String(value)) => Ok((value, secret.hosts)),
        _ => Err(wrong_shape()),
    }
}

async fn set(engine: ReadyEngine, caller: Caller, request: HttpRequest, body: JsonBody<Value>) -> Result<HttpResponse> {
    let name = name_in_path(&request)?;
    let (value, hosts) = parse_new_secret(body.read_up_to(MAX_BODY_BYTES).await?)?;
    let secret = engine.functions.set_secret(caller.org, name, value, hosts).await?;
    Ok(HttpResponse::Ok().json(describe(&secret)))
}

async fn remove(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let name = name_in_path(&request)?;
    engine.triggers.check_secret_is_unused(&caller.org, &name).await?;
    engine.functions.remove_secret(&caller.org, &name).await?;
    Ok(no_content())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_error_for_a_misplaced_value_does_not_quote_it() {
        for body in [json!("12345"), json!({"value": 12345}), json!({"12345": "x"})] {
            let error = parse_new_secret(body).unwrap_err();
            assert!(!error.to_string().contains("12345"), "{error}");
        }
    }
}
