//! Serves the control plane's routes for templates and their tags. `builds` and `uploads` have those that build one.
//!
//! A template's id is its name. E2B's tag `default` is Hearth's `latest`, and E2B's `base` is Hearth's `agent-base`.

pub mod builds;
mod instructions;
pub mod uploads;

use actix_web::{HttpRequest, HttpResponse};
use hearth_db::Release;
use hearth_engine::Engine;
use hearth_engine::builds::{ListedTemplate, as_uuid, build_order, is_build_id};
use hearth_engine::error::{Code, Error};
use hearth_engine::sandboxes::default_limits;
use hearth_model::config::TemplateRef;
use hearth_templates::builtin::AGENT_BASE;
use serde::Deserialize;
use serde_json::{Value, json};

use super::describe::{ENVD_VERSION, precise_timestamp};
use super::error::Result;
use super::extract::KeyHolder;
use crate::api::input::{JsonBody, path_param};
use crate::api::output::no_content;
use crate::audit::Audit;

const DEFAULT_TAG: &str = "default";
const MAX_TAGS_AT_ONCE: usize = 100;

/// Parses `NAME[:TAG]`, and translates E2B's names.
pub fn parse_template(text: &str) -> std::result::Result<TemplateRef, Error> {
    let mut template: TemplateRef = text.parse().map_err(|cause| Code::Invalid.because(cause))?;
    if template.name == "base" {
        template.name = AGENT_BASE.into();
    }
    if template.tag() == DEFAULT_TAG {
        template.tag = Some("latest".into());
    }
    Ok(template)
}

/// Returns a template's name with each of these tags.
fn with_tags(name: &str, tags: &[String]) -> Result<Vec<TemplateRef>> {
    if name == "base" {
        return Err(Code::Conflict.because("`base` is built in; choose another name").into());
    }
    if tags.len() > MAX_TAGS_AT_ONCE {
        return Err(Code::Invalid.because(format!("give up to {MAX_TAGS_AT_ONCE} tags at once")).into());
    }
    tags.iter().map(|tag| Ok(parse_template(&format!("{name}:{tag}"))?)).collect()
}

/// Returns the name that E2B has for a template.
pub fn shown_template(name: &str) -> &str {
    if name == AGENT_BASE { "base" } else { name }
}

fn shown_tag(tag: &str) -> &str {
    if tag == "latest" { DEFAULT_TAG } else { tag }
}

/// Returns the tags of the template that the path's `{id}` names, or only the one tag if it names that too.
async fn tags_in_path(engine: &Engine, org: &str, request: &HttpRequest) -> Result<Vec<ListedTemplate>> {
    let name = path_param(request, "id");
    let not_found = || Code::NotFound.because(format!("there is no template {name:?}"));
    let wanted = parse_template(name).map_err(|_| not_found())?;
    let mut tags = engine.builds.list(org).await?;
    tags.retain(|listed| listed.name == wanted.name && wanted.tag.as_ref().is_none_or(|tag| *tag == listed.tag));
    if tags.is_empty() { Err(not_found().into()) } else { Ok(tags) }
}

/// Describes a template, given all of its tags.
fn describe(tags: &[ListedTemplate]) -> Value {
    let name = tags.first().map(|listed| &listed.name);
    let times = || tags.iter().flat_map(|listed| &listed.release).map(|release| release.created_at);
    let latest = tags.iter().find(|listed| listed.tag == "latest").and_then(|listed| listed.release.as_ref());
    let mut described = json!({
        "templateID": name,
        "names": [name],
        "aliases": [name],
        "envdVersion": ENVD_VERSION,
        "public": false,
        "isDefault": tags.iter().any(|listed| listed.is_builtin),
        "createdAt": precise_timestamp(times().min().unwrap_or_default()),
        "updatedAt": precise_timestamp(times().max().unwrap_or_default()),
        "createdBy": null,
        "lastSpawnedAt": null,
        "spawnCount": 0,
        "buildCount": tags.iter().filter(|listed| is_build_id(&listed.tag)).count(),
        "buildStatus": "ready",
    });
    if let Some(release) = latest {
        described["defaultBuild"] = describe_release(release, tags);
    }
    // A list has these fields at the top, even for a template with no default tag.
    if let Some(release) = latest.or_else(|| tags.iter().find_map(|listed| listed.release.as_ref())) {
        let build = describe_release(release, tags);
        for field in ["buildID", "cpuCount", "memoryMB", "diskSizeMB"] {
            described[field] = build[field].clone();
        }
    }
    described
}

fn describe_release(release: &Release, tags: &[ListedTemplate]) -> Value {
    let limits = default_limits(&release.defaults);
    let time = precise_timestamp(release.created_at);
    json!({
        "buildID": build_id(release, tags),
        "status": "ready",
        "createdAt": time,
        "updatedAt": time,
        "finishedAt": time,
        "cpuCount": limits.cpus.ceil() as u64,
        "memoryMB": limits.memory_bytes >> 20,
        "diskSizeMB": limits.disk_bytes >> 20,
    })
}

/// Lists the org's own templates, all on one page.
pub async fn list(KeyHolder { engine, org }: KeyHolder) -> Result<HttpResponse> {
    let mut tags = engine.builds.list(&org).await?;
    tags.retain(|listed| !listed.is_builtin);
    let templates: Vec<Value> = tags.chunk_by(|one, other| one.name == other.name).map(describe).collect();
    Ok(HttpResponse::Ok().json(templates))
}

/// Answers both the question whether a name exists, and the one for its details.
pub async fn show(KeyHolder { engine, org }: KeyHolder, request: HttpRequest) -> Result<HttpResponse> {
    Ok(HttpResponse::Ok().json(describe(&tags_in_path(&engine, &org, &request).await?)))
}

/// Deletes a snapshot, or else a template. To E2B, a snapshot is a template.
pub async fn delete(KeyHolder { engine, org }: KeyHolder, request: HttpRequest) -> Result<HttpResponse> {
    let name = path_param(&request, "id");
    if let Err(error) = engine.sandboxes.snapshot(&org, name).await {
        if error.code() != Code::NotFound {
            return Err(error.into());
        }
        engine.remove_template(&org, &parse_template(name).map_err(|_| error)?).await?;
        return Ok(no_content());
    }
    if tags_in_path(&engine, &org, &request).await.is_ok_and(|tags| tags.iter().any(|listed| !listed.is_builtin)) {
        let advice = "delete the snapshot by its id, or use `hearth template rm`";
        return Err(Code::Conflict.because(format!("{name:?} names a snapshot and a template; {advice}")).into());
    }
    engine.sandboxes.delete_snapshot(&org, name).await?;
    Ok(no_content())
}

/// Returns the id of the newest build that has made a release. A release of a recipe has none, and gives its own id.
fn build_id(release: &Release, tags: &[ListedTemplate]) -> String {
    let of_release = tags.iter().filter(|listed| listed.release.as_ref().is_some_and(|tagged| tagged.id == release.id));
    let newest = of_release.map(|listed| &listed.tag).filter(|tag| is_build_id(tag)).max_by_key(|id| build_order(id));
    newest.cloned().unwrap_or_else(|| as_uuid(&release.id))
}

pub async fn list_tags(KeyHolder { engine, org }: KeyHolder, request: HttpRequest) -> Result<HttpResponse> {
    let tags = tags_in_path(&engine, &org, &request).await?;
    let mut described = Vec::new();
    for ListedTemplate { tag, release, .. } in &tags {
        if let Some(release) = release
            && !is_build_id(tag)
        {
            let created_at = precise_timestamp(release.created_at);
            described
                .push(json!({"tag": shown_tag(tag), "buildID": build_id(release, &tags), "createdAt": created_at}));
        }
    }
    Ok(HttpResponse::Ok().json(described))
}

/// The body of a request that adds or removes tags.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TagChange {
    #[serde(alias = "target")]
    name: String,
    tags: Vec<String>,
}

pub async fn add_tags(
    KeyHolder { engine, org }: KeyHolder,
    audit: Audit,
    body: JsonBody<TagChange>,
) -> Result<HttpResponse> {
    let TagChange { name, tags } = body.read().await?;
    audit.set_target(&name);
    let source = parse_template(&name)?;
    let mut release = None;
    for target in with_tags(shown_template(&source.name), &tags)? {
        release = Some(engine.tag_template(&org, &source, &target).await?);
        audit.add_created(&target.to_string());
        audit.mark_partly_done();
    }
    let release = release.ok_or_else(|| Code::Invalid.because("`tags` is empty"))?;
    let mut all_tags = engine.builds.list(&org).await?;
    all_tags.retain(|listed| listed.name == source.name);
    Ok(HttpResponse::Created().json(json!({"tags": tags, "buildID": build_id(&release, &all_tags)})))
}

pub async fn remove_tags(
    KeyHolder { engine, org }: KeyHolder,
    audit: Audit,
    body: JsonBody<TagChange>,
) -> Result<HttpResponse> {
    let TagChange { name, tags } = body.read().await?;
    audit.set_target(&name);
    for target in with_tags(&name, &tags)? {
        engine.remove_template(&org, &target).await?;
        audit.mark_partly_done();
    }
    Ok(no_content())
}
