//! Serves `/v1/sources`. A source is a root file system, such as an image's, on which a recipe or a function is built.
//!
//! The client computes a key for its source, asks whether the server has that key, and uploads the source if not. It
//! then names the resulting release in its build.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_engine::Engine;
use hearth_engine::error::{Code, Result};
use hearth_engine::storage::Scratch;
use hearth_templates::archive::ROOT_BOUNDS;
use hearth_templates::image::{Defaults, own_architecture};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::builds::save_archive;
use super::extract::{Caller, ReadyEngine};
use super::input::{UPLOAD_TIMEOUT, path_param, query};
use super::operation::Operation;
use crate::request_body::BodyReader;

const MAX_SOURCE_BYTES: u64 = ROOT_BOUNDS.bytes / 4;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /sources", show_platform, "Returns the platform whose images the server can run.")
            .returns::<Platform>(),
        Operation::new("GET /sources/{key:[0-9a-f]{32}}", show, "Returns a source's release, if the server has it.")
            .returns::<SourceInfo>(),
        Operation::new("PUT /sources/{key:[0-9a-f]{32}}", upload, "Uploads a root file system as a tar.")
            .query::<UploadQuery>()
            .takes_bytes()
            .returns::<SourceInfo>(),
    ]
}

/// The platform whose images the server can run.
#[derive(Serialize, JsonSchema)]
struct Platform {
    architecture: String,
}

async fn show_platform(_: Caller) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(Platform { architecture: own_architecture().into() }))
}

/// A root file system on which a template or a function can be built.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Source")]
struct SourceInfo {
    /// The id of the source's release. It is null if the source has not been uploaded.
    release: Option<String>,
}

async fn show(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let release = engine.builds.cached_source(&caller.org, path_param(&request, "key")).await?;
    Ok(HttpResponse::Ok().json(SourceInfo { release: release.map(|release| release.id) }))
}

/// The query of a request that uploads a source.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct UploadQuery {
    /// A JSON object with any of the source's `env`, `workdir`, `user` and `command`.
    defaults: Option<String>,
}

fn parse_defaults(json: &str) -> Result<Defaults> {
    let has_nul = json.contains("\\u0000");
    match serde_json::from_str::<Defaults>(json) {
        Ok(defaults) if !has_nul && defaults.sandbox == Default::default() => Ok(defaults),
        _ => {
            Err(Code::Invalid
                .because("`defaults` is JSON, with any of `env`, `workdir`, `user` and `command`, and no NUL"))
        }
    }
}

async fn upload(
    engine: ReadyEngine,
    caller: Caller,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let UploadQuery { defaults } = query(&request)?;
    let defaults = parse_defaults(defaults.as_deref().unwrap_or("{}"))?;

    let folder = receive_source(&engine, &caller.org, &request, payload).await?;
    let release = engine.builds.add_release(&caller.org, path_param(&request, "key"), None, defaults, folder).await?;
    Ok(HttpResponse::Ok().json(SourceInfo { release: Some(release.id) }))
}

/// Saves a request's body, which may be as large as an image, in a temporary folder.
pub async fn receive_source(
    engine: &Engine,
    org: &str,
    request: &HttpRequest,
    payload: web::Payload,
) -> Result<Scratch> {
    // This waits for the org's earlier upload, so the free disk space is measured only afterwards.
    let folder = engine.source_folder(org).await?;
    engine.check_storage(org).await?;
    let free_space = engine.builds.disk_room(org).await?;
    let body = if free_space.bytes < MAX_SOURCE_BYTES {
        BodyReader::new(request, payload, free_space.bytes, UPLOAD_TIMEOUT).bounded_by(free_space.explanation)
    } else {
        BodyReader::new(request, payload, MAX_SOURCE_BYTES, UPLOAD_TIMEOUT).bounded_by("for a source")
    };
    save_archive(body, &folder).await?;
    Ok(folder)
}
