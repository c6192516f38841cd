//! Serves the code interpreter's `POST /execute`. Its other routes are proxied like those of any port.

use std::sync::Arc;

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::sandboxes::SandboxHandle;
use hearth_model::config::values::Env;
use serde::Deserialize;

use super::error::Result;
use super::process::add_e2b_variables;
use crate::api::input::JsonBody;
use crate::api::interpreter::{Execution, MAX_CODE_BYTES, OnFailure, Submission, sandbox_variables};
use crate::body_memory::BodyMemory;
use crate::headers;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ExecuteRequest {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<Env>,
}

pub async fn execute(
    sandbox: &Arc<SandboxHandle>,
    body_memory: &BodyMemory,
    request: &HttpRequest,
    body: JsonBody<ExecuteRequest>,
) -> Result<HttpResponse> {
    let input_memory = body_memory.authenticated(&sandbox.record().org);
    let ExecuteRequest { code, context_id, language, env_vars } =
        body.read_large(MAX_CODE_BYTES, &input_memory).await?;
    let mut sandbox_env = sandbox_variables(sandbox);
    add_e2b_variables(&mut sandbox_env, sandbox);

    let submission = Submission { code, context_id, language, env_vars: env_vars.unwrap_or_default().0, sandbox_env };
    let no_time_limit = None;
    // The SDKs ask whether the sandbox is still there only if the stream breaks off.
    let mut response =
        Execution::start(sandbox, &submission).await?.stream(request, no_time_limit, OnFailure::BreakOff);
    headers::report_recovery(sandbox, &mut response);
    Ok(response)
}
