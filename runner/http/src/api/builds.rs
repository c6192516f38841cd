//! Holds what the routes that deploy a function or build a template share: receiving the uploaded archive, and running
//! the build while the caller follows its output.

use std::path::Path;
use std::pin::pin;
use std::time::Duration;

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::AuditOutcome;
use hearth_engine::Engine;
use hearth_engine::builds::{BuildLog, BuildOptions};
use hearth_engine::error::{Code, Result};
use hearth_engine::storage::{ARCHIVE, Scratch};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::input::{UPLOAD_TIMEOUT, query};
use super::output::{NDJSON, StreamResult, error_line, send_line, streamed, wants_ndjson};
use crate::audit::Audit;
use crate::request_body::BodyReader;
use crate::response_body::{BodySender, StreamError};

/// How often a silent build sends an empty object, so that no proxy takes the connection for dead.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(20);
const MAX_UNSENT_LINES: usize = 256;

/// The query of a request that builds a template.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildQuery {
    /// The release to build on, as `/v1/sources` returned it. A Dockerfile takes one for each image, with commas between.
    source: Option<String>,
    /// Whether to build anew even if an earlier build could be reused.
    no_cache: bool,
}

/// Returns the build's options from the request's query.
pub fn options(request: &HttpRequest) -> Result<BuildOptions> {
    let BuildQuery { source, no_cache } = query(request)?;
    Ok(BuildOptions { source, no_cache, ..BuildOptions::default() })
}

/// Saves the request's body, which is an archive of a function's code or of a recipe. Returns the temporary folder that
/// holds the archive.
pub async fn receive_upload(
    engine: &Engine,
    org: &str,
    request: &HttpRequest,
    payload: web::Payload,
    max_bytes: u64,
) -> Result<Scratch> {
    let folder = engine.upload_folder(org)?;
    save_archive(BodyReader::new(request, payload, max_bytes, UPLOAD_TIMEOUT), &folder).await?;
    Ok(folder)
}

/// Writes `body` to the file in `folder` where the engine looks for an uploaded archive.
pub async fn save_archive(mut body: BodyReader, folder: &Path) -> Result<()> {
    let mut file = tokio::fs::File::create(folder.join(ARCHIVE)).await?;
    while let Some(piece) = body.next().await? {
        file.write_all(&piece).await?;
    }
    Ok(file.flush().await?)
}

/// Runs `build`, and responds with its result. A caller who accepts NDJSON also gets the build's output as it comes.
///
/// The build runs on the engine's runtime and not on this HTTP worker's. It is cancelled if the caller leaves.
pub async fn run_and_respond<F: Future<Output = Result<Value>> + Send + 'static>(
    engine: &Engine,
    request: &HttpRequest,
    mut options: BuildOptions,
    build: impl FnOnce(BuildOptions) -> F,
) -> Result<HttpResponse> {
    let is_streamed = wants_ndjson(request);
    let (line_sender, lines) = mpsc::channel(MAX_UNSENT_LINES);
    options.build_log = BuildLog::new(is_streamed.then_some(line_sender));

    let audit = Audit::take_from(request);
    let build = Box::pin(build(options));
    let task = AbortOnDropHandle::new(engine.spawn(async move {
        let outcome = build.await;
        audit.finish(if outcome.is_ok() { AuditOutcome::Done } else { AuditOutcome::Failed }).await;
        outcome
    }));
    let outcome = async { task.await.unwrap_or_else(|error| Err(Code::Unavailable.because(error))) };
    if is_streamed {
        Ok(streamed(request, NDJSON, UPLOAD_TIMEOUT, |sender| stream_build(lines, outcome, sender)))
    } else {
        Ok(HttpResponse::Ok().json(outcome.await?))
    }
}

/// Sends a line for each line of the build's output, and then a last line with its result or its error.
async fn stream_build(
    mut lines: mpsc::Receiver<String>,
    outcome: impl Future<Output = Result<Value>>,
    sender: BodySender,
) -> StreamResult {
    let mut outcome = pin!(outcome);
    let outcome = loop {
        let line = tokio::select! {
            // The output has priority, so that all of it is sent before the result.
            biased;
            Some(line) = lines.recv() => json!({"output": line}),
            outcome = &mut outcome => break outcome,
            () = sender.caller_left() => return Err(StreamError::Caller),
            () = sleep(HEARTBEAT_INTERVAL) => json!({}),
        };
        send_line(&sender, line).await?;
    };

    let last_line = match outcome {
        Ok(result) => json!({"result": result}),
        Err(error) => error_line(&error),
    };
    send_line(&sender, last_line).await?;
    sender.send(None).await
}
