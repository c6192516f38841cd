//! Serves the three calls of a build: the client registers it, starts it after its uploads, and polls its state.

use actix_web::{HttpRequest, HttpResponse};
use hearth_engine::builds::{BuildState, Stage};
use hearth_model::config::values::{Count, Cpus};
use hearth_templates::image::SandboxDefaults;
use serde::Deserialize;
use serde_json::{Value, json};

use super::instructions::BuildBody;
use super::{DEFAULT_TAG, with_tags};
use crate::api::e2b::describe::precise_timestamp;
use crate::api::e2b::error::{Result, refuse_option};
use crate::api::e2b::extract::KeyHolder;
use crate::api::input::{JsonBody, path_param, query};

const MIB: u64 = 1 << 20;
const MAX_INSTRUCTIONS_BYTES: u64 = 2 << 20;
const MAX_LINES_PER_ANSWER: usize = 1000;

/// The body of a request that registers a build.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct NewBuild {
    /// `NAME` or `NAME:TAG`.
    #[serde(alias = "alias")]
    name: String,
    #[serde(default)]
    tags: Vec<String>,
    cpu_count: Option<Cpus>,
    #[serde(rename = "memoryMB")]
    memory_mb: Option<Count<64, { 1 << 20 }>>,
    min_free_disk_mb: Option<Count<0, { 1 << 20 }>>,
    // Hearth cannot honour the remaining options. They are parsed so that the error can name them.
    max_cpu_count: Option<Value>,
    #[serde(rename = "maxMemoryMB")]
    max_memory_mb: Option<Value>,
}

pub async fn register(KeyHolder { engine, org }: KeyHolder, body: JsonBody<NewBuild>) -> Result<HttpResponse> {
    let mut new = body.read().await?;
    refuse_option("maxCpuCount", new.max_cpu_count.is_some())?;
    refuse_option("maxMemoryMB", new.max_memory_mb.is_some())?;
    let mut parts = new.name.splitn(2, ':');
    let name = parts.next().unwrap_or_default();
    new.tags.extend(parts.map(String::from));
    if new.tags.is_empty() {
        new.tags.push(DEFAULT_TAG.into());
    }

    let limits = SandboxDefaults {
        memory_bytes: new.memory_mb.map(|count| count.0 as u64 * MIB),
        millicpus: new.cpu_count.map(Cpus::thousandths),
        // A template's own files take none of a sandbox's disk.
        disk_bytes: new.min_free_disk_mb.filter(|count| count.0 > 0).map(|count| count.0 as u64 * MIB),
        ..SandboxDefaults::default()
    };
    engine.check_storage(&org).await?;
    let build = engine.builds.add_background_build(&org, with_tags(name, &new.tags)?, limits).await?;
    Ok(HttpResponse::Accepted().json(json!({
        "templateID": name,
        "buildID": build.id,
        "public": false,
        "names": [name],
        "aliases": [name],
        "tags": new.tags,
    })))
}

pub async fn start(
    KeyHolder { engine, org }: KeyHolder,
    request: HttpRequest,
    body: JsonBody<BuildBody>,
) -> Result<HttpResponse> {
    let build = engine.builds.background_build(&org, path_param(&request, "build"))?;
    let body = body.read_up_to(MAX_INSTRUCTIONS_BYTES).await?;
    let no_cache = body.force;
    engine.start_background_build(build, body.into_instructions()?, no_cache);
    Ok(HttpResponse::Accepted().finish())
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct StatusQuery {
    #[serde(default)]
    logs_offset: usize,
    limit: Option<usize>,
}

pub async fn status(KeyHolder { engine, org }: KeyHolder, request: HttpRequest) -> Result<HttpResponse> {
    let build = engine.builds.background_build(&org, path_param(&request, "build"))?;
    let StatusQuery { logs_offset, limit } = query(&request)?;
    // The state is read first, so that a build which has ended has all of its lines.
    let state = build.state();
    let lines = build.log_lines(logs_offset, limit.unwrap_or(usize::MAX).min(MAX_LINES_PER_ANSWER));
    let entries: Vec<Value> = lines
        .into_iter()
        .map(|line| json!({"timestamp": precise_timestamp(line.at), "level": "info", "message": line.text}))
        .collect();

    let mut answer =
        json!({"templateID": path_param(&request, "id"), "buildID": build.id, "logs": [], "logEntries": entries});
    answer["status"] = match state {
        BuildState::Waiting => "waiting",
        BuildState::Running => "building",
        BuildState::Succeeded => "ready",
        BuildState::Failed(stage, error) => {
            answer["reason"] = json!({"message": error.to_string(), "step": step_name(stage)});
            "error"
        }
    }
    .into();
    Ok(HttpResponse::Ok().json(answer))
}

/// Returns the name from which an SDK finds the line of the user's code that made a step.
fn step_name(stage: Stage) -> String {
    match stage {
        Stage::Source => "base".into(),
        Stage::Instruction(index) => (index + 1).to_string(),
        Stage::StartCommand => "finalize".into(),
    }
}
