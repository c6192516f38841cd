//! Serves the routes that run code in a sandbox's code interpreter, and that manage its contexts.
//!
//! The interpreter is an HTTP server inside the sandbox, whose source is in `templates/interpreter`.

mod client;
mod execution;
mod outcome;

use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::error::{Code, Result};
use hearth_model::config::values::{DurationSetting, Env};
use hyper::Method;
use schemars::JsonSchema;
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

pub use self::client::INTERPRETER_PORT;
use self::client::ask;
pub use self::execution::{Execution, OnFailure, Submission, sandbox_variables};
use self::outcome::CodeOutcome;
use super::extract::SandboxInPath;
use super::input::{JsonBody, path_param};
use super::operation::Operation;
use super::output::{NDJSON, no_content, wants_ndjson, with_recovery_header};
use super::paging::{List, whole_list};
use crate::body_memory::BodyMemory;

pub const MAX_CODE_BYTES: u64 = 32 << 20;
/// The time limit of code that has no `timeout`, unless its output is streamed.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("POST /sandboxes/{id}/run", run, "Runs code in a sandbox's code interpreter.")
            .takes::<RunRequest>()
            .returns::<CodeOutcome>()
            .returns_bytes(NDJSON),
        Operation::new("GET /sandboxes/{id}/contexts", list_contexts, "Lists a code interpreter's contexts.")
            .returns::<List<Context>>(),
        Operation::new("POST /sandboxes/{id}/contexts", create_context, "Creates a context, with a kernel of its own.")
            .takes::<NewContext>()
            .creates::<Context>(),
        Operation::new("DELETE /sandboxes/{id}/contexts/{context}", remove_context, "Removes a context."),
        Operation::new(
            "POST /sandboxes/{id}/contexts/{context}/restart",
            restart_context,
            "Ends a context's kernel, so that its next code starts with no variables.",
        ),
    ]
}

/// Code to run.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Code")]
struct RunRequest {
    code: String,
    /// The language in whose default context the code runs. The default is `python`.
    language: Option<String>,
    /// The id of the context to run in, instead of a language.
    context: Option<String>,
    /// Variables for this code alone.
    env: Option<Env>,
    /// When to interrupt the code. The default is 10 minutes, but streamed code has no default.
    timeout: Option<DurationSetting>,
}

async fn run(
    SandboxInPath(sandbox): SandboxInPath,
    body_memory: web::Data<BodyMemory>,
    request: HttpRequest,
    body: JsonBody<RunRequest>,
) -> Result<HttpResponse> {
    let org = sandbox.record().org;
    let input_memory = body_memory.authenticated(&org);
    let RunRequest { code, language, context, env, timeout } = body.read_large(MAX_CODE_BYTES, &input_memory).await?;
    let time_limit = timeout.map(|timeout| timeout.0);
    let env_vars = env.unwrap_or_default().0;
    let submission =
        Submission { code, context_id: context, language, env_vars, sandbox_env: sandbox_variables(&sandbox) };

    let respond = async {
        let execution = Execution::start(&sandbox, &submission).await?;
        if wants_ndjson(&request) {
            return Ok(execution.stream(&request, time_limit, OnFailure::SendError));
        }
        let output_memory = body_memory.authenticated(&org);
        let outcome = CodeOutcome::collect(execution, time_limit.unwrap_or(DEFAULT_TIMEOUT), &output_memory).await?;
        Ok(HttpResponse::Ok().json(outcome))
    };
    with_recovery_header(&sandbox, respond.await)
}

/// A kernel, with the variables that code has defined in it.
#[derive(Deserialize, Serialize, JsonSchema)]
struct Context {
    id: String,
    language: String,
    cwd: String,
}

/// A context to create.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewContext {
    /// The default is `python`.
    language: Option<String>,
    /// The working folder. The default is `/home/user`.
    cwd: Option<String>,
}

async fn list_contexts(SandboxInPath(sandbox): SandboxInPath) -> Result<HttpResponse> {
    let contexts: Vec<Context> = ask(&sandbox, Method::GET, "/contexts", None::<&()>).await?;
    Ok(whole_list(contexts))
}

async fn create_context(SandboxInPath(sandbox): SandboxInPath, body: JsonBody<NewContext>) -> Result<HttpResponse> {
    let context: Context = ask(&sandbox, Method::POST, "/contexts", Some(&body.read().await?)).await?;
    Ok(HttpResponse::Created().json(context))
}

async fn remove_context(SandboxInPath(sandbox): SandboxInPath, request: HttpRequest) -> Result<HttpResponse> {
    let _: IgnoredAny = ask(&sandbox, Method::DELETE, &context_path(&request)?, None::<&()>).await?;
    Ok(no_content())
}

async fn restart_context(SandboxInPath(sandbox): SandboxInPath, request: HttpRequest) -> Result<HttpResponse> {
    let _: IgnoredAny =
        ask(&sandbox, Method::POST, &format!("{}/restart", context_path(&request)?), None::<&()>).await?;
    Ok(no_content())
}

/// Returns the interpreter's path for the context in the request's path.
fn context_path(request: &HttpRequest) -> Result<String> {
    let id = path_param(request, "context");
    if !id.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-') {
        return Err(Code::NotFound.because(format!("there is no context {id:?}")));
    }
    Ok(format!("/contexts/{id}"))
}
