//! `/v1`: JSON over the operations on functions, sandboxes and keys.

mod builds;
mod commands;
pub mod e2b;
mod files;
mod functions;
mod invocations;
mod keys;
mod logs;
mod nodes;
mod orgs;
mod ports;
mod sandboxes;
mod secrets;
mod snapshots;
mod templates;
mod work;

use std::time::{Duration, UNIX_EPOCH};

use actix_web::{HttpRequest, HttpResponse, Resource, web};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::auth::{self, Caller};
use super::request_body::Incoming;
use super::{App, OwnUrl, Readiness, when_ready};
use crate::error::{Code, Result};

/// Between two pieces of a request's body.
const UPLOAD_PATIENCE: Duration = Duration::from_secs(60);
const NDJSON: &str = "application/x-ndjson";
const MAX_JSON: u64 = 256 << 10;
const MAX_PAGE: usize = 1000;

pub fn routes(routes: &mut web::ServiceConfig) {
    let scope = web::scope("/v1").configure(functions::routes).configure(keys::routes).configure(snapshots::routes);
    let scope = scope
        .configure(templates::routes)
        .configure(logs::routes)
        .configure(invocations::routes)
        .configure(nodes::routes)
        .configure(orgs::routes)
        .configure(secrets::routes)
        .configure(sandboxes::routes)
        .configure(commands::routes)
        .configure(files::routes)
        .configure(ports::routes)
        .service(resource("/address").get(address));
    routes.service(scope.default_service(web::to(unknown)));
}

fn resource(path: &str) -> Resource {
    web::resource(path).default_service(web::to(unknown))
}

async fn admit<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a App, Caller)> {
    let app = when_ready(readiness).await?;
    Ok((app, auth::identify(app, request).await?.ok_or_else(auth::key_needed)?))
}

async fn operator<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<&'a App> {
    let (app, caller) = admit(readiness, request).await?;
    if caller.is_operator { Ok(app) } else { Err(Code::Unauthorized.because("this needs the operator's key")) }
}

async fn unknown(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    admit(&readiness, &request).await?;
    Err(Code::NotFound.because(format!("there is no route {} {}", request.method(), request.path())))
}

/// For a client on the control socket, which knows no other way to the server.
async fn address(readiness: Readiness, url: web::Data<OwnUrl>, request: HttpRequest) -> Result<HttpResponse> {
    admit(&readiness, &request).await.map(|_| HttpResponse::Ok().json(json!({"url": url.0})))
}

fn in_path<'a>(request: &'a HttpRequest, name: &str) -> &'a str {
    // PostgreSQL takes no NUL, and no name has one.
    request.match_info().get(name).filter(|text| !text.contains('\0')).unwrap_or_default()
}

fn query<T: DeserializeOwned>(request: &HttpRequest) -> Result<T> {
    if request.query_string().contains("%00") {
        return Err(Code::Invalid.because("the query holds a NUL"));
    }
    web::Query::from_query(request.query_string())
        .map(web::Query::into_inner)
        .map_err(|error| Code::Invalid.because(error))
}

/// An empty body is `{}`.
async fn json_body<T: DeserializeOwned>(request: &HttpRequest, payload: web::Payload, limit: u64) -> Result<T> {
    let (mut body, mut json) =
        (Incoming::new(request, payload, limit, UPLOAD_PATIENCE).bounded_by("for this route's JSON"), Vec::new());
    while let Some(piece) = body.next().await? {
        json.extend_from_slice(&piece);
    }
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&json).trim_ascii();
    let mut json = serde_json::Deserializer::from_slice(if json.is_empty() { b"{}" } else { json });
    let value = serde_path_to_error::deserialize(&mut json)
        .map_err(|error| Code::Invalid.because(format!("the body's JSON is wrong: {error}")))?;
    json.end().map(|()| value).map_err(|error| Code::Invalid.because(format!("the body's JSON is wrong: {error}")))
}

fn timestamp(millis: i64) -> String {
    humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(millis.unsigned_abs())).to_string()
}

fn page_size(limit: Option<usize>) -> Result<usize> {
    let limit = Some(limit.unwrap_or(MAX_PAGE)).filter(|limit| (1..=MAX_PAGE).contains(limit));
    limit.ok_or_else(|| Code::Invalid.because(format!("`limit` is from 1 to {MAX_PAGE}; page on with `after`")))
}

/// `items` has one more than `size` if there is a next page.
fn page(items: Vec<Value>, size: usize) -> HttpResponse {
    page_by("id", items, size)
}

fn page_by(key: &str, mut items: Vec<Value>, size: usize) -> HttpResponse {
    let next = (items.len() > size).then(|| items[size - 1][key].clone());
    items.truncate(size);
    HttpResponse::Ok().json(json!({"items": items, "next": next}))
}

fn whole_list(items: impl IntoIterator<Item = Value>) -> HttpResponse {
    page(items.into_iter().collect(), usize::MAX)
}
