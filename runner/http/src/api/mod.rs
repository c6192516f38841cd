//! The management API under `/v1`, the routes for E2B's SDKs in [`e2b`], those for AWS's in [`lambda`], and [`mcp`].
//!
//! Each resource has a module whose `operations` function lists its routes. This file joins those lists into one table,
//! from which both the router and the OpenAPI document are built.
//!
//! A handler is a thin adapter: it parses the request, calls the engine, and describes the result. Its arguments say
//! who may call it; see [`extract`]. The helpers that handlers share are in [`input`], [`output`], [`paging`] and
//! [`guest`].

mod address;
mod audit;
mod aws_credentials;
mod builds;
mod commands;
pub mod e2b;
mod extract;
mod files;
mod functions;
mod guest;
mod history;
mod input;
mod interpreter;
mod invocations;
mod keys;
pub mod lambda;
mod logs;
pub mod mcp;
mod nodes;
mod openapi;
mod operation;
mod orgs;
mod output;
mod paging;
mod ports;
mod sandboxes;
mod secrets;
mod snapshots;
mod sources;
mod stats;
mod subscriptions;
mod templates;

use actix_web::{HttpRequest, HttpResponse, Route, web};
use hearth_engine::error::{Code, Result};

pub use self::extract::{Caller, FunctionInPath, ReadyEngine};
pub use self::input::JsonBody;
use self::operation::Operation;
use crate::problem::WithProblems;

/// Adds all of `/v1` to a listener.
pub fn routes(config: &mut web::ServiceConfig) {
    serve(config, all_operations());
}

/// Adds the part of `/v1` that the dashboard calls to the admin listener.
pub fn dashboard_routes(config: &mut web::ServiceConfig) {
    serve(config, dashboard_operations());
}

fn all_operations() -> Vec<Operation> {
    let mut operations = dashboard_operations();
    operations.extend(templates::operations());
    operations.extend(sources::operations());
    operations.extend(orgs::operations());
    operations.extend(keys::operations());
    operations.extend(aws_credentials::operations());
    operations.extend(secrets::operations());
    operations.extend(openapi::operations(all_operations));
    operations.extend(interpreter::operations());
    operations.extend(ports::operations());
    operations.extend(address::operations());
    operations
}

/// Returns the operations that are safe to serve on the dashboard's origin. Each needs a key in a header, which a link
/// or a `<script>` cannot send, and none lets a sandbox choose its media type.
fn dashboard_operations() -> Vec<Operation> {
    let mut operations = functions::operations();
    operations.extend(logs::operations());
    operations.extend(stats::operations());
    operations.extend(invocations::operations());
    operations.extend(sandboxes::operations());
    operations.extend(snapshots::operations());
    operations.extend(nodes::operations());
    operations.extend(audit::operations());
    operations.extend(history::operations());
    operations.extend(subscriptions::operations());
    operations.extend(commands::operations());
    operations.extend(files::operations());
    operations
}

fn serve(config: &mut web::ServiceConfig, operations: Vec<Operation>) {
    let scope = web::scope("/v1").configure(|config| operation::register(config, operations, fallback_route));
    config.service(scope.default_service(fallback_route()));
}

fn fallback_route() -> Route {
    web::to(WithProblems(unknown_route))
}

/// Answers 404. Taking a [`Caller`] means that a request without a key gets 401 first, as it does on the real routes.
async fn unknown_route(_: Caller, request: HttpRequest) -> Result<HttpResponse> {
    Err(Code::NotFound.because(format!("there is no route {} {}", request.method(), request.path())))
}
