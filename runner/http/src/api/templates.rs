//! `/v1/templates`, and `/v1/sources`, where a client uploads what a recipe or a function begins from.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::Release;
use hearth_engine::builds::{BuildLog, is_builtin};
use hearth_engine::error::{Code, Result};
use hearth_model::config::TemplateRef;
use hearth_templates::archive::ROOT_BOUNDS;
use hearth_templates::image::{Defaults, own_architecture};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::builds::{
    BuildQuery, narrated, receive, {self},
};
use super::operation::Operation;
use super::{
    List, MAX_JSON, NDJSON, Readiness, UPLOAD_TIMEOUT, admit, in_path, json_body, query, timestamp, whole_list,
};
use crate::RoutingConfig;
use crate::request_body::Incoming;

const MAX_SOURCE: u64 = ROOT_BOUNDS.bytes / 4;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /templates", list, "Lists the templates and their tags").gives::<List<Template>>(),
        Operation::new("GET /templates/{name}", show, "The release that NAME or NAME:TAG stands for")
            .gives::<Template>(),
        Operation::new("PUT /templates/{name}", build, "Builds a recipe, from a tar with it and its files")
            .query::<BuildQuery>()
            .takes_bytes()
            .gives::<Template>()
            .gives_bytes(NDJSON),
        Operation::new("DELETE /templates/{name}", remove, "Removes a tag, or all of a template's"),
        Operation::new("POST /templates/{name}/tags", tag, "Gives its release another name")
            .takes::<NewTag>()
            .gives::<Template>(),
        Operation::new("POST /templates/{name}/rebuild", rebuild, "Builds a built-in template again")
            .query::<BuildQuery>()
            .gives::<Template>()
            .gives_bytes(NDJSON),
        Operation::new("GET /sources", platform, "Which images the server can use").gives::<Platform>(),
        Operation::new("GET /sources/{key:[0-9a-f]{32}}", find_source, "The release of a source, if it is known")
            .gives::<Source>(),
        Operation::new("PUT /sources/{key:[0-9a-f]{32}}", add_source, "Uploads a root, as a tar")
            .query::<SourceQuery>()
            .takes_bytes()
            .gives::<Source>(),
    ]
}

fn named(request: &HttpRequest) -> Result<TemplateRef> {
    in_path(request, "name").parse().map_err(|cause| Code::Invalid.because(cause))
}

#[derive(Serialize, JsonSchema)]
struct Template {
    name: String,
    tag: String,
    builtin: bool,
    /// Null for a built-in one that has yet to be built.
    release: Option<String>,
    parent: Option<String>,
    layer_bytes: Option<i64>,
    /// `env`, `workdir`, `user` and `command`.
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    defaults: Option<Defaults>,
    created_at: Option<String>,
}

#[derive(Serialize, JsonSchema)]
struct Platform {
    architecture: String,
}

#[derive(Serialize, JsonSchema)]
struct Source {
    release: Option<String>,
}

fn describe(name: &str, tag: &str, release: Option<&Release>) -> Template {
    Template {
        name: name.into(),
        tag: tag.into(),
        builtin: is_builtin(name),
        release: release.map(|release| release.id.clone()),
        parent: release.and_then(|release| release.parent.clone()),
        layer_bytes: release.map(|release| release.bytes),
        defaults: release.map(|release| release.defaults.clone()),
        created_at: release.map(|release| timestamp(release.created_at)),
    }
}

async fn list(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let all = engine.builds.list(&caller.org).await?;
    Ok(whole_list(all.iter().map(|(name, tag, release)| describe(name, tag, release.as_ref()))))
}

/// It builds nothing.
async fn show(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let wanted = named(&request)?;
    let mut all = engine.builds.list(&caller.org).await?.into_iter();
    let release = match all.find(|(name, tag, _)| (name, &**tag) == (&wanted.name, wanted.tag())) {
        Some((.., release)) => release,
        None => Some(engine.builds.find(&caller.org, &wanted, &BuildLog::default()).await?),
    };
    Ok(HttpResponse::Ok().json(describe(&wanted.name, wanted.tag(), release.as_ref())))
}

async fn build(
    readiness: Readiness,
    door: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let target = named(&request)?;
    engine.check_storage(&caller.org).await?;
    let options = builds::options(&request)?;
    let upload = receive(engine, &caller.org, &request, payload, door.max_body).await?;
    let builder = engine.clone();
    narrated(engine, &request, options, async move |options| {
        let release = builder.build_template(&caller.org, &target, upload, &options).await?;
        Ok(json!(describe(&target.name, target.tag(), Some(&release))))
    })
    .await
}

async fn rebuild(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let TemplateRef { name, .. } = named(&request)?;
    if !is_builtin(&name) {
        return Err(Code::Invalid.because("only a built-in template is built without its recipe"));
    }
    if !caller.is_operator {
        return Err(
            Code::Unauthorized.because("every org shares a built-in template, so this needs the operator's key")
        );
    }
    let builder = engine.clone();
    narrated(engine, &request, builds::options(&request)?, async move |options| {
        let release = builder.rebuild_builtin_template(&name, &options).await?;
        Ok(json!(describe(&name, "latest", Some(&release))))
    })
    .await
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewTag {
    name: TemplateRef,
}

async fn tag(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let source = named(&request)?;
    let NewTag { name: target } = json_body(&request, payload, MAX_JSON).await?;
    let release = engine.tag_template(&caller.org, &source, &target).await?;
    Ok(HttpResponse::Ok().json(describe(&target.name, target.tag(), Some(&release))))
}

async fn remove(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    engine.remove_template(&caller.org, &named(&request)?).await?;
    Ok(HttpResponse::NoContent().finish())
}

async fn platform(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    admit(&readiness, &request)
        .await
        .map(|_| HttpResponse::Ok().json(Platform { architecture: own_architecture().into() }))
}

async fn find_source(readiness: Readiness, request: HttpRequest) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let release = engine.builds.cached_source(&caller.org, in_path(&request, "key")).await?;
    Ok(HttpResponse::Ok().json(Source { release: release.map(|release| release.id) }))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SourceQuery {
    defaults: Option<String>,
}

async fn add_source(readiness: Readiness, request: HttpRequest, payload: web::Payload) -> Result<HttpResponse> {
    let (engine, caller) = admit(&readiness, &request).await?;
    let SourceQuery { defaults } = query(&request)?;
    let defaults = Some(defaults.as_deref().unwrap_or("{}")).filter(|json| !json.contains("\\u0000"));
    let defaults: Defaults = defaults.and_then(|json| serde_json::from_str(json).ok()).ok_or_else(|| {
        Code::Invalid.because("`defaults` is JSON, with any of `env`, `workdir`, `user` and `command`, and no NUL")
    })?;
    let upload = engine.source_folder(&caller.org).await?;
    engine.check_storage(&caller.org).await?;
    let body = match engine.builds.disk_room(&caller.org).await? {
        room if room.bytes < MAX_SOURCE => {
            Incoming::new(&request, payload, room.bytes, UPLOAD_TIMEOUT).bounded_by(room.explanation)
        }
        _ => Incoming::new(&request, payload, MAX_SOURCE, UPLOAD_TIMEOUT).bounded_by("for a source"),
    };
    builds::save_archive(body, &upload).await?;
    let release = engine.builds.add_release(&caller.org, in_path(&request, "key"), None, defaults, upload).await?;
    Ok(HttpResponse::Ok().json(Source { release: Some(release.id) }))
}
