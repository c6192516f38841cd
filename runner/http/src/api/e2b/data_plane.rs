//! Routes a request for one sandbox to its commands, its files, its code interpreter, or to a server on one of its ports.

use actix_web::http::Method;
use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::error::Code;
use hearth_model::config::RoutingConfig;

use super::address::ENVD_PORT;
use super::call::Call;
use super::error::{E2bError, Result};
use super::extract::OpenedSandbox;
use super::{connect, file_transfer, filesystem, process, run_code};
use crate::api::input::JsonBody;
use crate::api::interpreter::INTERPRETER_PORT;
use crate::api::output::no_content;
use crate::api::ports::{PortRequest, proxy_to_port};
use crate::body_memory::BodyMemory;
use crate::headers;

/// Answers a request to the data plane. A paused sandbox is refused, unless it resumes on use.
pub async fn handle(
    OpenedSandbox { engine, sandbox, port }: OpenedSandbox,
    routing: web::Data<RoutingConfig>,
    body_memory: web::Data<BodyMemory>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    // This renews the term of a sandbox that resumes on use.
    let is_in_term = sandbox.ensure_term().await?;
    if !is_in_term {
        return Err(E2bError::sandbox_paused());
    }

    if port == INTERPRETER_PORT && request.method() == Method::POST && request.path() == "/execute" {
        return run_code::execute(&sandbox, &body_memory, &request, JsonBody::new(request.clone(), payload)).await;
    }
    if port != ENVD_PORT {
        let target = request.uri().path_and_query().map_or("/", |target| target.as_str());
        let port_request = PortRequest { request: &request, payload, port, prefix: "", target };
        return Ok(proxy_to_port(&engine, &routing, &sandbox, port_request).await?);
    }
    if request.path() == "/health" {
        return Ok(no_content());
    }
    let call = Call::begin(engine, request.clone(), sandbox.clone(), &body_memory).await?;
    let mut response = handle_envd(&request, call, payload).await?;
    headers::report_recovery(&sandbox, &mut response);
    Ok(response)
}

/// Serves the routes that E2B's envd has.
async fn handle_envd(request: &HttpRequest, call: Call, payload: web::Payload) -> Result<HttpResponse> {
    match (request.method(), request.path()) {
        (&Method::GET, "/files") => file_transfer::download(call).await,
        (&Method::POST, "/files") => file_transfer::upload(call, payload).await.map_err(E2bError::for_upload),
        (&Method::POST, path) if let Some(method) = path.strip_prefix("/process.Process/") => {
            Ok(connect::into_response(request, process::handle(method, call, payload).await))
        }
        (&Method::POST, path) if let Some(method) = path.strip_prefix("/filesystem.Filesystem/") => {
            Ok(connect::into_response(request, filesystem::handle(method, call, payload).await))
        }
        _ => Err(E2bError::unsupported_route(request)),
    }
}

/// Explains why a signed URL cannot work. With `E2B_SANDBOX_URL` set, the SDKs sign URLs that name no sandbox.
pub async fn refuse_url_without_sandbox() -> Result<HttpResponse> {
    Err(Code::Invalid.because(format!("this URL names no sandbox; send it to the host {ENVD_PORT}-ID.DOMAIN")).into())
}
