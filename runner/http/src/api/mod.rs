//! `/v1`: JSON over the operations on functions, sandboxes and keys.

mod builds;
mod commands;
pub mod e2b;
mod files;
mod following;
mod functions;
mod invocations;
mod keys;
mod logs;
mod nodes;
mod openapi;
mod operation;
mod orgs;
mod ports;
mod sandboxes;
mod secrets;
mod snapshots;
mod stats;
mod templates;
mod work;

use std::sync::Arc;
use std::time::{Duration, UNIX_EPOCH};

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use schemars::JsonSchema;
use serde::Serialize;
use serde::de::DeserializeOwned;

use self::operation::Operation;
use super::auth::{
    Caller, {self},
};
use super::body_memory::Reservation;
use super::request_body::Incoming;
use super::{OwnUrl, Readiness, when_ready};
use crate::problem::WithProblems;

/// Between two pieces of a request's body.
const UPLOAD_TIMEOUT: Duration = Duration::from_secs(60);
const NDJSON: &str = "application/x-ndjson";
const MAX_JSON: u64 = 256 << 10;
const MAX_PAGE: usize = 1000;

fn operations() -> Vec<Operation> {
    let address =
        Operation::new("GET /address", address, "The front door, as a client on the server's host reaches it");
    let rest = [templates::operations, orgs::operations, keys::operations, secrets::operations, openapi::operations];
    let inside = [commands::operations, files::operations, ports::operations];
    let rest = rest.into_iter().chain(inside).flat_map(|operations| operations());
    for_dashboard().into_iter().chain(rest).chain([address.gives::<Address>()]).collect()
}

/// None of these answers with what a sandbox wrote, but as a string in JSON.
fn for_dashboard() -> Vec<Operation> {
    let parts = [functions::operations, logs::operations, stats::operations, invocations::operations];
    let more = [sandboxes::operations, snapshots::operations, nodes::operations];
    parts.into_iter().chain(more).flat_map(|operations| operations()).collect()
}

pub fn routes(routes: &mut web::ServiceConfig) {
    serve(routes, operations());
}

pub fn dashboard_routes(routes: &mut web::ServiceConfig) {
    serve(routes, for_dashboard());
}

fn serve(routes: &mut web::ServiceConfig, operations: Vec<Operation>) {
    let scope = web::scope("/v1")
        .configure(|routes| operation::register(routes, operations, || web::to(WithProblems(unknown))));
    routes.service(scope.default_service(web::to(WithProblems(unknown))));
}

async fn admit<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<(&'a Arc<Engine>, Caller)> {
    let engine = when_ready(readiness).await?;
    let caller = auth::identify(engine, request).await?.ok_or_else(auth::key_needed)?;
    caller.may_manage(engine, request).map(|()| (engine, caller))
}

async fn operator<'a>(readiness: &'a Readiness, request: &HttpRequest) -> Result<&'a Arc<Engine>> {
    let (engine, caller) = admit(readiness, request).await?;
    if caller.is_operator { Ok(engine) } else { Err(Code::Unauthorized.because("this needs the operator's key")) }
}

async fn unknown(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    admit(&readiness, &request).await?;
    Err(Code::NotFound.because(format!("there is no route {} {}", request.method(), request.path())))
}

#[derive(Serialize, JsonSchema)]
struct Address {
    url: String,
}

/// For a client on the control socket, which knows no other way to the server.
async fn address(readiness: Readiness, url: web::Data<OwnUrl>, request: HttpRequest) -> Result<HttpResponse> {
    admit(&readiness, &request).await.map(|_| HttpResponse::Ok().json(Address { url: url.0.clone() }))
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
    let mut body = Incoming::new(request, payload, limit, UPLOAD_TIMEOUT).bounded_by("for this route's JSON");
    let mut json = Vec::new();
    while let Some(piece) = body.next().await? {
        json.extend_from_slice(&piece);
    }
    parse_json(&json)
}

/// As `json_body`, for a route whose `limit` is so high that the body must count against the org's share of memory.
async fn large_json_body<T: DeserializeOwned>(
    request: &HttpRequest,
    payload: web::Payload,
    limit: u64,
    reservation: &Reservation,
) -> Result<T> {
    let body = Incoming::new(request, payload, limit, UPLOAD_TIMEOUT).bounded_by("for this route's JSON");
    parse_json(&body.collect(reservation).await?)
}

fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    let json = json.strip_prefix("\u{feff}".as_bytes()).unwrap_or(json).trim_ascii();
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

#[derive(Serialize, JsonSchema)]
#[schemars(rename = "{T}List")]
struct List<T> {
    items: Vec<T>,
    /// To be passed as `after`, if there is more.
    next: Option<String>,
}

/// `items` has one more than `size` if there is a next page.
fn page<T: Serialize>(mut items: Vec<T>, size: usize, cursor: fn(&T) -> &String) -> HttpResponse {
    let next = (items.len() > size).then(|| cursor(&items[size - 1]).clone());
    items.truncate(size);
    HttpResponse::Ok().json(List { items, next })
}

fn whole_list<T: Serialize>(items: impl IntoIterator<Item = T>) -> HttpResponse {
    HttpResponse::Ok().json(List { items: items.into_iter().collect(), next: None })
}
