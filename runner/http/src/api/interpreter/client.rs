//! Sends requests to the code interpreter inside a sandbox. Its answers are not trusted.

use std::sync::Arc;

use bytes::Bytes;
use hearth_engine::error::{Code, Error, Result};
use hearth_engine::sandboxes::{SandboxHandle, UseGuard};
use hearth_pool::{Lease, Reply, SendError};
use hearth_templates::builtin::CODE_INTERPRETER;
use http_body_util::{BodyExt, Full};
use hyper::{Method, Request, StatusCode};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;

use crate::api::guest::STEP_TIMEOUT;

pub const INTERPRETER_PORT: u16 = 49999;
/// The bound on any answer but the output of code.
const MAX_ANSWER_BYTES: usize = 256 << 10;

fn failed(cause: impl std::fmt::Display) -> Error {
    Code::FunctionFailed.because(format!("the code interpreter failed: {cause}"))
}

/// Sends a request, and returns the JSON of its answer.
pub async fn ask<T: DeserializeOwned>(
    sandbox: &Arc<SandboxHandle>,
    method: Method,
    path: &str,
    body: Option<&impl Serialize>,
) -> Result<T> {
    let guard = sandbox.enter().await?;
    let answer = read_answer(send(&guard, method, path, body).await?).await?;
    guard.gate().pass().await?;
    serde_json::from_slice(&answer).map_err(failed)
}

/// Sends a request, and returns the body of a successful response.
pub async fn send(guard: &UseGuard, method: Method, path: &str, body: Option<&impl Serialize>) -> Result<Reply> {
    let json = body.map(serde_json::to_vec).transpose().map_err(failed)?.unwrap_or_default();
    let request = Request::builder().method(method).uri(path).header("host", "localhost");
    let body = Full::new(Bytes::from(json)).map_err(|never| match never {}).boxed_unsync();
    let request = request.header("content-type", "application/json").body(body).map_err(failed)?;

    let lease = Lease::of_kept(guard.sandbox.clone(), guard.start, Some(INTERPRETER_PORT), guard.clone());
    let response = match timeout(STEP_TIMEOUT, lease.send(request)).await.map_err(failed)? {
        Ok(response) => response,
        Err(SendError::Unreached(_)) if guard.sandbox.is_alive() => {
            return Err(Code::Conflict.because(format!(
                "no code interpreter is running in this sandbox; create one from the template {CODE_INTERPRETER}. \
                 A template on top of that one must keep `sudo /root/.jupyter/start-up.sh` in any start command of \
                 its own. If the interpreter was killed, it is back in a few seconds"
            )));
        }
        Err(error) => return Err(failed(error)),
    };

    let code = match response.status() {
        StatusCode::OK => return Ok(response.into_body()),
        StatusCode::BAD_REQUEST => Code::Invalid,
        StatusCode::NOT_FOUND => Code::NotFound,
        StatusCode::CONFLICT => Code::Conflict,
        _ => Code::FunctionFailed,
    };
    Err(code.because(String::from_utf8_lossy(&read_answer(response.into_body()).await?)))
}

async fn read_answer(mut reply: Reply) -> Result<Vec<u8>> {
    let read = async {
        let mut answer = Vec::new();
        while let Some(piece) = reply.next_piece().await.map_err(failed)? {
            answer.extend_from_slice(&piece);
            if answer.len() > MAX_ANSWER_BYTES {
                return Err(failed("its answer is too long"));
            }
        }
        Ok(answer)
    };
    timeout(STEP_TIMEOUT, read).await.map_err(failed)?
}
