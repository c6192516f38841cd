//! `/v1/keys`.

use actix_web::{HttpRequest, HttpResponse, web};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{App, Caller, MAX_JSON, Readiness, admit, in_path, json_body, query, resource, timestamp, whole_list};
use crate::db::KeyRecord;
use crate::error::{Code, Result};

const MAX_NAME: usize = 200;

pub fn routes(routes: &mut web::ServiceConfig) {
    routes.service(resource("/keys").get(list).post(create)).service(resource("/keys/{id}").delete(revoke));
}

/// The caller's org, or the one that the operator names with `?org=`.
async fn meant_org(app: &App, caller: &Caller, request: &HttpRequest) -> Result<String> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        org: Option<String>,
    }
    match query::<Options>(request)?.org {
        None => Ok(caller.org.clone()),
        Some(org)
            if org == caller.org || caller.is_operator && app.functions.services.db.orgs().await?.contains(&org) =>
        {
            Ok(org)
        }
        Some(org) => Err(Code::NotFound.because(format!("there is no org {org:?}"))),
    }
}

fn describe(key: &KeyRecord) -> Value {
    json!({"id": key.id, "org": key.org, "name": key.name, "operator": key.is_operator, "created_at": timestamp(key.created_at)})
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, caller) = admit(&readiness, &request).await?;
    let keys = app.functions.services.db.keys(&meant_org(app, &caller, &request).await?).await?;
    Ok(whole_list(keys.iter().map(describe)))
}

async fn create(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Options {
        name: Option<String>,
    }
    let (app, caller) = admit(&readiness, &request).await?;
    let name = json_body::<Options>(&request, payload, MAX_JSON).await?.name.unwrap_or_default();
    if name.len() > MAX_NAME || name.contains(char::is_control) {
        return Err(Code::Invalid.because(format!("a key's `name` is one line of up to {MAX_NAME} bytes")));
    }
    let record = KeyRecord::new(&meant_org(app, &caller, &request).await?, &name);
    let mut created = describe(&record);
    created["api_key"] = app.keys.create(&record, false).await?.into();
    Ok(HttpResponse::Created().json(created))
}

async fn revoke(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (app, caller) = admit(&readiness, &request).await?;
    app.keys.revoke(&meant_org(app, &caller, &request).await?, in_path(&request, "id")).await?;
    Ok(HttpResponse::NoContent().finish())
}
