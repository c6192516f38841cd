//! What the routes that build something share: an upload, and output that a caller can follow.

use std::path::Path;
use std::time::Duration;

use actix_web::body::BodySize;
use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::builds::{BuildLog, BuildOptions};
use hearth_engine::error::{Code, Result};
use hearth_engine::storage::{ARCHIVE, Scratch};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::io::AsyncWriteExt;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use super::{NDJSON, UPLOAD_TIMEOUT, query};
use crate::headers;
use crate::request_body::Incoming;
use crate::response_body::{Cut, Outlet, Relayed};

/// So that no proxy takes a quiet build for a dead connection.
const HEARTBEAT: Duration = Duration::from_secs(20);
const MAX_UNSENT_LINES: usize = 256;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct BuildQuery {
    source: Option<String>,
    no_cache: bool,
}

pub fn options(request: &HttpRequest) -> Result<BuildOptions> {
    query(request).map(|BuildQuery { source, no_cache }| BuildOptions { source, no_cache, ..BuildOptions::default() })
}

/// Returns a folder with the body in it, which is a function's code or a recipe.
pub async fn receive(
    engine: &Engine,
    org: &str,
    request: &HttpRequest,
    payload: web::Payload,
    limit: u64,
) -> Result<Scratch> {
    let upload = engine.upload_folder(org)?;
    save_archive(Incoming::new(request, payload, limit, UPLOAD_TIMEOUT), &upload).await?;
    Ok(upload)
}

pub async fn save_archive(mut body: Incoming, folder: &Path) -> Result<()> {
    let mut file = tokio::fs::File::create(folder.join(ARCHIVE)).await?;
    while let Some(piece) = body.next().await? {
        file.write_all(&piece).await?;
    }
    Ok(file.flush().await?)
}

/// `work` runs on the main runtime, and is dropped if the caller leaves.
pub async fn narrated<F: Future<Output = Result<Value>> + Send + 'static>(
    engine: &Engine,
    request: &HttpRequest,
    mut options: BuildOptions,
    work: impl FnOnce(BuildOptions) -> F,
) -> Result<HttpResponse> {
    let is_followed = headers::request_lists(request, "accept", NDJSON);
    let (build_log, mut lines) = mpsc::channel(MAX_UNSENT_LINES);
    options.build_log = BuildLog::new(is_followed.then_some(build_log));
    let task = AbortOnDropHandle::new(engine.spawn(Box::pin(work(options))));
    let mut outcome = Box::pin(async { task.await.unwrap_or_else(|error| Err(Code::Unavailable.because(error))) });
    if !is_followed {
        return outcome.await.map(|value| HttpResponse::Ok().json(value));
    }
    let tell = async move |outlet: Outlet| loop {
        let (line, is_last) = tokio::select! {
            biased;
            Some(line) = lines.recv() => (json!({"output": line}), false),
            outcome = &mut outcome => match outcome {
                Ok(value) => (json!({"result": value}), true),
                Err(error) => (json!({"error": {"code": error.code().name(), "detail": error.to_string()}}), true),
            },
            () = outlet.caller_left() => return Err(Cut::Caller),
            () = tokio::time::sleep(HEARTBEAT) => (json!({}), false),
        };
        outlet.send(Some(format!("{line}\n").into())).await?;
        if is_last {
            return outlet.send(None).await;
        }
    };
    let mut response =
        HttpResponse::Ok().content_type(NDJSON).body(Relayed::spawn(BodySize::Stream, UPLOAD_TIMEOUT, tell, |_| {}));
    headers::frame_for(request, &mut response);
    Ok(response)
}
