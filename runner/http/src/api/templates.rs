//! Serves `/v1/templates`: building, tagging, showing and removing templates.

use actix_web::{HttpRequest, HttpResponse, web};
use hearth_db::Release;
use hearth_engine::builds::{BuildLog, ListedTemplate};
use hearth_engine::error::{Code, Result};
use hearth_model::clock::rfc3339;
use hearth_model::config::{RoutingConfig, TemplateRef};
use hearth_templates::builtin::Builtin;
use hearth_templates::image::Defaults;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::builds::{self, BuildQuery};
use super::extract::{Caller, ReadyEngine};
use super::input::{JsonBody, path_param};
use super::operation::Operation;
use super::output::{NDJSON, no_content};
use super::paging::{List, whole_list};
use crate::audit::Audit;

pub fn operations() -> Vec<Operation> {
    vec![
        Operation::new("GET /templates", list, "Lists the templates and their tags.").returns::<List<TemplateInfo>>(),
        Operation::new("GET /templates/{name}", show, "Returns the release that NAME or NAME:TAG stands for.")
            .returns::<TemplateInfo>(),
        Operation::new("PUT /templates/{name}", build, "Builds a template from a tar of a recipe and its files.")
            .audited("template.build")
            .query::<BuildQuery>()
            .takes_bytes()
            .returns::<TemplateInfo>()
            .returns_bytes(NDJSON),
        Operation::new("DELETE /templates/{name}", remove, "Removes one tag of a template, or all of its tags.")
            .audited("template.delete"),
        Operation::new("POST /templates/{name}/tags", add_tag, "Gives a template's release another name.")
            .audited("template.tag")
            .takes::<NewTag>()
            .returns::<TemplateInfo>(),
        Operation::new("POST /templates/{name}/rebuild", rebuild, "Builds a built-in template again.")
            .audited("template.build")
            .query::<BuildQuery>()
            .returns::<TemplateInfo>()
            .returns_bytes(NDJSON),
    ]
}

/// The template that a function or a sandbox was started from.
#[derive(Serialize, JsonSchema)]
pub struct TemplateInUse {
    pub name: String,
    /// The id of the release that the name stood for at that time.
    pub release: String,
}

/// One tag of a template, with the release that the tag stands for.
#[derive(Serialize, JsonSchema)]
#[schemars(rename = "Template")]
struct TemplateInfo {
    name: String,
    tag: String,
    builtin: bool,
    /// The release's id. It is null for a built-in template that has not been built yet.
    release: Option<String>,
    /// The id of the release that this release was built on.
    parent: Option<String>,
    layer_bytes: Option<i64>,
    /// The template's `env`, `workdir`, `user` and `command`, and under `sandbox` its defaults for sandboxes.
    #[schemars(with = "Option<serde_json::Map<String, Value>>")]
    defaults: Option<Defaults>,
    created_at: Option<String>,
}

fn describe(ListedTemplate { name, tag, release, is_builtin }: ListedTemplate) -> TemplateInfo {
    let release = release.as_ref();
    TemplateInfo {
        name,
        tag,
        builtin: is_builtin,
        release: release.map(|release| release.id.clone()),
        parent: release.and_then(|release| release.parent.clone()),
        layer_bytes: release.map(|release| release.bytes),
        defaults: release.map(|release| release.defaults.clone()),
        created_at: release.map(|release| rfc3339(release.created_at)),
    }
}

/// Describes one of the org's own templates.
fn describe_own(template: &TemplateRef, release: Release) -> TemplateInfo {
    let name = template.name.clone();
    describe(ListedTemplate { name, tag: template.tag().into(), release: Some(release), is_builtin: false })
}

fn template_in_path(request: &HttpRequest) -> Result<TemplateRef> {
    path_param(request, "name").parse().map_err(|cause| Code::Invalid.because(cause))
}

async fn list(engine: ReadyEngine, caller: Caller) -> Result<HttpResponse> {
    let tags = engine.builds.list(&caller.org).await?;
    Ok(whole_list(tags.into_iter().map(describe)))
}

async fn show(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let wanted = template_in_path(&request)?;
    let is_wanted = |listed: &ListedTemplate| listed.name == wanted.name && listed.tag == wanted.tag();
    // The list has every template that `find` would build. For any other name, its error suggests what was meant.
    let info = match engine.builds.list(&caller.org).await?.into_iter().find(is_wanted) {
        Some(listed) => describe(listed),
        None => describe_own(&wanted, engine.builds.find(&caller.org, &wanted, &BuildLog::default()).await?),
    };
    Ok(HttpResponse::Ok().json(info))
}

async fn build(
    engine: ReadyEngine,
    caller: Caller,
    routing: web::Data<RoutingConfig>,
    request: HttpRequest,
    payload: web::Payload,
) -> Result<HttpResponse> {
    let template = template_in_path(&request)?;
    engine.check_storage(&caller.org).await?;
    let options = builds::options(&request)?;
    let upload = builds::receive_upload(&engine, &caller.org, &request, payload, routing.max_body).await?;

    let engine_for_build = engine.clone();
    builds::run_and_respond(&engine, &request, options, async move |options| {
        let release = engine_for_build.build_template(&caller.org, &template, upload, &options).await?;
        Ok(json!(describe_own(&template, release)))
    })
    .await
}

async fn rebuild(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    let name = template_in_path(&request)?.name;
    if Builtin::named(&name).is_none() {
        return Err(Code::Invalid.because("only a built-in template is built without its recipe"));
    }
    if !caller.is_operator {
        return Err(
            Code::Unauthorized.because("every org shares a built-in template, so this needs the operator's key")
        );
    }
    let options = builds::options(&request)?;

    let engine_for_build = engine.clone();
    builds::run_and_respond(&engine, &request, options, async move |options| {
        let release = engine_for_build.rebuild_builtin_template(&name, &options).await?;
        Ok(json!(describe(ListedTemplate { name, tag: "latest".into(), release: Some(release), is_builtin: true })))
    })
    .await
}

/// Another name for a release.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct NewTag {
    /// The new name, as `NAME` or `NAME:TAG`.
    name: TemplateRef,
}

async fn add_tag(
    engine: ReadyEngine,
    caller: Caller,
    request: HttpRequest,
    body: JsonBody<NewTag>,
) -> Result<HttpResponse> {
    let existing = template_in_path(&request)?;
    let new = body.read().await?.name;
    let release = engine.tag_template(&caller.org, &existing, &new).await?;
    Audit::of(&request).add_created(&new.to_string());
    Ok(HttpResponse::Ok().json(describe_own(&new, release)))
}

async fn remove(engine: ReadyEngine, caller: Caller, request: HttpRequest) -> Result<HttpResponse> {
    engine.remove_template(&caller.org, &template_in_path(&request)?).await?;
    Ok(no_content())
}
